"""A pool child passes its timers to the main process, since it may soon be replaced."""

import os
import pickle
import select

from celery_dlock._admission.lines import Lines
from celery_dlock._admission.state import View
from celery_dlock._celery.worker.inbox import Inbox
from celery_dlock.backends import Name


class ChildTimers:
    """Make it before the pool forks."""

    def __init__(self, lines: Lines) -> None:
        self._lines, self._inbox, self._pid = lines, Inbox(), os.getpid()
        lines.link.known.pass_timer = self._pass_on

    def receive(self) -> None:
        select.select([self._inbox], [], [], 1)
        for data in self._inbox.receive():
            self._lines.advance_later(*pickle.loads(data))

    def _pass_on(self, lines: tuple[Name, ...], seconds: float, view: View | None) -> bool:
        return os.getpid() != self._pid and self._inbox.send(pickle.dumps((lines, seconds, view)))
