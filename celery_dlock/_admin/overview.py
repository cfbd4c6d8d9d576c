"""One page of keys, and how often the store is read for it."""

import fnmatch
import math
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from celery import Celery

from celery_dlock._admin import backlog, whereabouts
from celery_dlock._admin.facts import Detail, Summary
from celery_dlock._admin.lists import FRONT
from celery_dlock._admin.lookup import Found, Lookup
from celery_dlock._admin.survey import Caller, Survey
from celery_dlock._admin.wording import escape
from celery_dlock._process.store import Store
from celery_dlock.errors import DlockError

PAGE = 25
#: How many waiters of a key are read: among other keys, and when it is alone on the page.
_FEW, _MANY = FRONT, 500
#: A reading is used for this many times as long as it took, within these bounds in seconds.
_REST, _SHORTEST, _LONGEST = 10, 1.0, 60.0

VIEWS: dict[str, Callable[[Survey, str], bool]] = {
    "all": lambda survey, key: True,
    "held": lambda survey, key: any(x.state != "pause" for x in survey.holders(key)),
    "waiting": lambda survey, key: bool(_waiting(survey.summary(key))),
    "paused": lambda survey, key: any(x.state == "pause" for x in survey.holders(key)),
    "rates": lambda survey, key: survey.kind(key) in ("rate", "quota"),
}
#: The first is the default.
SORTS: dict[str, Callable[[Summary], float]] = {
    "waiters": lambda key: -_waiting(key),
    "wait": lambda key: key.since or math.inf,
    "name": lambda key: 0,
}


class Query(NamedTuple):
    #: A part of a key, a task's name or a task id, or else a glob for the whole of one.
    text: str = ""
    view: str = "all"
    page: int = 1
    #: Only this key.
    key: str = ""
    sort: str = "waiters"


@dataclass(frozen=True)
class Overview:
    keys: list[tuple[Summary, Detail]]
    #: By view: how many keys match.
    counts: dict[str, int]
    page: int
    pages: int
    #: About the call whose id was searched for.
    answer: Found
    backlog: list[backlog.Row]
    #: Unix time.
    read_at: float


class Watch:
    """All viewers share one reading, so more of them cost the store little more."""

    def __init__(self, app: Celery) -> None:
        self._app, self._lock = app, threading.Lock()
        self._survey: Survey | None = None
        self._answers: dict[Query, Overview] = {}
        self._failure: DlockError | None = None
        self._began = self._read_at = self._spent = 0.0

    def look(self, store: Store, query: Query) -> Overview:
        with self._lock:
            survey = self._current(store)
            if self._failure:  # Or each request in turn would wait for the store's timeout.
                raise self._failure.with_traceback(None)
            if query not in self._answers:
                started = time.monotonic()
                try:
                    self._answers[query] = _overview(survey, query, self._read_at)
                except DlockError as error:
                    self._failure, self._began, self._spent = error, time.monotonic(), 0
                    raise
                self._spent += time.monotonic() - started
            return self._answers[query]

    def _current(self, store: Store) -> Survey:
        lifetime = self._spent + min(max(_REST * self._spent, _SHORTEST), _LONGEST)
        is_old = time.monotonic() - self._began > lifetime
        if self._survey is None or self._survey.store is not store or is_old:
            self._survey, self._answers, self._failure = Survey(self._app, store), {}, None
            self._began, self._read_at, self._spent = time.monotonic(), time.time(), 0.0
        return self._survey


def matcher(text: str) -> Callable[[str | None], bool]:
    """A name also matches as the page shows it, with escapes."""
    glob, part = re.compile(fnmatch.translate(text), re.IGNORECASE), text.casefold()
    task_id = whereabouts.id_in(part)

    def matches(name: str) -> bool:
        return part in name.casefold() or task_id == name.casefold() or bool(glob.match(name))

    return lambda name: bool(name and (matches(name) or matches(escape(name))))


def _waiting(key: Summary) -> int:
    return key.waiting + key.retrying


def _overview(survey: Survey, query: Query, read_at: float) -> Overview:
    found, answer = _search(survey, query)
    views = {view: [key for key in found if has(survey, key)] for view, has in VIEWS.items()}
    worst, paused = SORTS[query.sort], set(views["paused"] if query.sort != "name" else ())
    keys = sorted(
        map(survey.summary, views[query.view]),
        key=lambda x: (x.key != query.text, worst(x), x.key not in paused, x.key),
    )
    pages = max(math.ceil(len(keys) / PAGE), 1)
    page, most = (
        min(max(query.page, 1), pages),
        _MANY if query.key or found == [query.text] else _FEW,
    )
    shown = [(x, survey.detail(x.key, most)) for x in keys[(page - 1) * PAGE :][:PAGE]]
    counts = {view: len(each) for view, each in views.items()}
    return Overview(shown, counts, page, pages, answer, survey.backlog, read_at)


def _search(survey: Survey, query: Query) -> tuple[list[str], Found]:
    if query.key or not query.text:
        return [query.key] if query.key else survey.in_use, Found()
    matches = matcher(query.text)

    def is_wanted(who: Caller) -> bool:
        return matches(who.task_name) or matches(who.task_id)

    keys = {*filter(matches, survey.in_use), *survey.keys_with(is_wanted)}
    if not keys and survey.remembered(query.text):
        return [query.text], Found()
    return list(keys), Lookup(survey).by_id(query.text, ask_results=not keys)
