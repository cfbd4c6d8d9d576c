"""A live, read-only page of an app's keys, as a WSGI app."""

import json
import shlex
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from urllib.parse import urlencode

from celery import Celery

from celery_dlock._admin import backlog, checkup, commands, overview, whereabouts, wording
from celery_dlock._admin.overview import SORTS, VIEWS, Query, Watch
from celery_dlock._core.ids import digest
from celery_dlock._keys.limits import LONGEST_KEY
from celery_dlock.errors import BackendUnavailable, ConfigurationError, DlockError

try:
    from flask import Flask, Response, render_template, request
except ImportError as error:
    raise ConfigurationError("the page needs Flask: pip install 'celery-dlock[web]'") from error

__all__ = ["create_app"]

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'self'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_DEFAULTS = {"q": "", **Query()._asdict()}
_GAUGES = {
    "dlock_waiting": ("waiting", "Calls that wait in the store"),
    "dlock_oldest_wait_seconds": ("oldest", "How long the oldest of them has waited"),
}


def create_app(app: Celery, *, command: str | None = None) -> Flask:
    """The page for this Celery app. It has no login of its own, and works under any path.

    ``command`` starts each command that the page offers, as ``"celery -A proj"`` does.
    """
    page, watch = Flask(__name__), Watch(app)
    celery = command or f"celery -A {shlex.quote(app.main or 'proj')}"
    page.config["DLOCK_COMMAND"] = f"{celery} dlock"
    page.jinja_options = {"trim_blocks": True, "lstrip_blocks": True, "finalize": _printable}

    @page.get("/")
    def index() -> Response:
        query = _query()
        try:
            body, status = _render(app, watch, query, page.config["DLOCK_COMMAND"]), 200
        except BackendUnavailable as error:
            body, status = _render_problem(query, "The store can't be reached.", error), 503
        except _Refused as error:
            body, status = _render_problem(Query(), "The search is too long.", error), 400
        except DlockError as error:
            body, status = _render_problem(query, "The app's settings are wrong.", error), 500
        return Response(body, status, _HEADERS)

    @page.get("/backlog.json")
    def backlog_json() -> Response:
        return _backlog(app, _as_json, "application/json")

    @page.get("/metrics")
    def metrics() -> Response:
        return _backlog(app, _as_gauges, "text/plain; version=0.0.4; charset=utf-8")

    return page


def _backlog(app: Celery, write: Callable[[Sequence[backlog.Row]], str], kind: str) -> Response:
    """A failure is never an empty backlog, on which an autoscaler would stop all workers."""
    try:
        rows = backlog.read(checkup.store_of(app))
    except DlockError as error:
        status = 503 if isinstance(error, BackendUnavailable) else 500
        return Response(wording.escape(str(error)), status, _HEADERS, mimetype="text/plain")
    return Response(write(rows), 200, _HEADERS, content_type=kind)


def _as_json(rows: Sequence[backlog.Row]) -> str:
    return json.dumps([asdict(row) for row in rows])


def _as_gauges(rows: Sequence[backlog.Row]) -> str:
    def label(text: str) -> str:
        return json.dumps(wording.escape(text), ensure_ascii=False)

    lines = []
    for name, (field, meaning) in _GAUGES.items():
        lines += [f"# HELP {name} {meaning}", f"# TYPE {name} gauge"]
        for row in rows:
            labels = f"queue={label(row.queue)},task={label(row.task)}"
            lines.append(f"{name}{{{labels}}} {getattr(row, field)}")
    return "\n".join(lines) + "\n"


class _Refused(DlockError):
    pass


def _query() -> Query:
    given = request.args
    view, sort = given.get("view", "").lower(), given.get("sort", "").lower()
    return Query(
        text=given.get("q", "").strip(),
        view=view if view in VIEWS else "all",
        page=given.get("page", 1, type=int),
        key=given.get("key", ""),
        sort=sort if sort in SORTS else Query().sort,
    )


def _render(app: Celery, watch: Watch, query: Query, dlock: str) -> str:
    if max(len(query.text), len(query.key)) > LONGEST_KEY:
        raise _Refused(f"No key has more than {LONGEST_KEY} characters.")
    store = checkup.store_of(app)
    return render_template(
        "keys.html",
        query=query,
        found=watch.look(store, query),
        store=store,
        say=wording,
        told=whereabouts.told,
        link=_link,
        digest=digest,
        matches=overview.matcher(query.text) if query.text else lambda name: False,
        commands=partial(commands.for_key, dlock, can_pause=store.capabilities.waitlist),
    )


def _render_problem(query: Query, title: str, error: Exception) -> str:
    return render_template("problem.html", query=query, title=title, error=str(error))


def _link(**fields: object) -> str:
    """Relative, so that it also works behind a proxy that strips a prefix."""
    given = {name: value for name, value in fields.items() if value != _DEFAULTS[name]}
    return "?" + urlencode(given, errors="replace")


def _printable(value: object) -> object:
    """Jinja escapes markup. This shows the characters that would hide or reorder text."""
    return wording.escape(value) if type(value) is str else value
