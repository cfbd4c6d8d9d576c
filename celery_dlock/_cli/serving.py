"""Serves the page to this host only."""

import logging
import shlex
import socket

import click
from celery import Celery

from celery_dlock._cli.terminal import say

_LOOPBACK = "127.0.0.1"


def serve(app: Celery, port: int, app_option: object) -> None:
    # Only now, since every `celery` command imports this module, and Flask is an extra.
    from celery_dlock.web import create_app

    name = isinstance(app_option, str) and app_option  # Celery 5.3 has made an app of it.
    page = create_app(app, command=f"celery -A {shlex.quote(name)}" if name else None)
    # Or a site that points its own name at 127.0.0.1 could read the page through a browser.
    page.config["TRUSTED_HOSTS"] = [_LOOPBACK, "localhost"]
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise click.ClickException(f"{error.strerror}. Choose another --port.") from None
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.WARNING)  # Not a line for each refresh.
    with listener:
        server = make_server(_LOOPBACK, port, page, threaded=True, fd=listener.fileno())
        port = listener.getsockname()[1]  # The system chooses one for 0.
        say(f"The page is at http://{_LOOPBACK}:{port}/ until you press Ctrl-C.")
        server.serve_forever()
