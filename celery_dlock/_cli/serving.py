"""Serves the page to this host only."""

import logging
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path

import click
from click.core import ParameterSource

from celery_dlock._admin.commands import quoted
from celery_dlock._cli.terminal import say

_LOOPBACK = "127.0.0.1"
_SECRET = re.compile(r"@|passw|secret|token", re.IGNORECASE)
#: For a URL that the page must not show. A shell that lacks the variable runs nothing.
_VARIABLES = {"-b": "BROKER_URL", "--result-backend": "RESULT_BACKEND", "--store": "STORE_URL"}


def serve(ctx: click.Context, port: int) -> None:
    # Only now, since every `celery` command imports this module, and Flask is an extra.
    from celery_dlock.web import create_app

    page = create_app(ctx.obj.app)
    page.config["DLOCK_COMMAND"] = _command(ctx)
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


def _command(ctx: click.Context) -> str:
    """With each option of this one that may have chosen the store."""
    root, ours = ctx.find_root(), (ctx.parent or ctx).params
    app = root.params.get("app")  # Celery 5.3 has made an app of it.
    has_moved = root.get_parameter_source("workdir") not in (None, ParameterSource.DEFAULT)
    celery = {
        "--workdir": has_moved and str(Path.cwd()),
        "-A": app if isinstance(app, str) else ctx.obj.app.main,
        "--loader": root.params.get("loader"),
        "--config": root.params.get("config"),
        # Celery puts these two options into the environment, where a user may also have set them.
        "-b": os.environ.get("CELERY_BROKER_URL"),
        "--result-backend": os.environ.get("CELERY_RESULT_BACKEND"),
    }
    dlock = {"--store": ours.get("store"), "--prefix": ours.get("prefix")}
    return f"celery{_spelt(celery)} dlock{_spelt(dlock)}"


def _spelt(options: Mapping[str, object]) -> str:
    def word(flag: str, value: str) -> str | None:
        is_secret = flag in _VARIABLES and _SECRET.search(value)
        return f'"${{{_VARIABLES[flag]}:?}}"' if is_secret else quoted(value)

    return "".join(f" {flag} {word(flag, str(value))}" for flag, value in options.items() if value)
