"""What ``flush`` and ``move`` share: they change the chosen calls, several in each request."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import click

from celery_dlock._admin.survey import Survey
from celery_dlock._admission.transitions import Move
from celery_dlock._admission.waiter import Waiter
from celery_dlock._cli.choosing import Unstarted, read_again, unstarted_in
from celery_dlock._cli.terminal import say, warn
from celery_dlock.backends import Name

#: A try fails only if a worker has changed the waiter since it was read.
_TRIES = 8
#: About how many bytes of messages one request carries.
_BYTES = 256 * 1024


class Words(NamedTuple):
    question: str
    progress: str
    done: str
    #: As in "can't be moved".
    failed: str
    #: What becomes of those.
    fate: str


class Planned(NamedTuple):
    call: Unstarted
    move: Move


class Job(ABC):
    #: The most calls in one request.
    at_once: int

    def __init__(self, survey: Survey, words: Words) -> None:
        self._app, self._store, self._words = survey.app, survey.store, words
        self._ask = survey.store.gate.lines.link.ask
        self._chosen: list[Waiter] = []
        #: The task ids of the calls that were changed, and how many calls could not be.
        self._done: list[str] = []
        self._left = 0
        #: The lines that may be able to go on afterwards.
        self._changed: set[Name] = set()

    def run(self, *, yes: bool) -> None:
        """Preview, confirm, change and report."""
        words = self._words
        self._preview()
        if self._chosen:
            if not yes:
                click.confirm(f"{words.question} {len(self._chosen)}?", abort=True)
            try:
                self._change_all()
            finally:
                self._report()
            for line in sorted(self._changed):
                self._store.gate.lines.try_to_advance([line])
        if self._left:
            raise click.ClickException(f"{self._left} could not be {words.failed}, {words.fate}.")

    @abstractmethod
    def _preview(self) -> None: ...

    @abstractmethod
    def _plan(self, known: Waiter, call: Unstarted) -> Move | None:
        """``None`` to leave the call alone. Raises `ValueError` if it can't be changed."""

    @abstractmethod
    def _carry_out(self, plans: Sequence[Planned]) -> Sequence[int]:
        """Returns the stamp of each move."""

    def _report(self) -> None:
        say(f"{self._words.done} {len(self._done)} of {len(self._chosen)}.")

    def _change_all(self) -> None:
        total, label = len(self._chosen), self._words.progress
        start, count = 0, 1  # A message's size is known only once it has been read.
        with click.progressbar(length=total, label=label, show_pos=True, file=sys.stderr) as bar:
            while some := self._chosen[start : start + count]:
                largest = self._change(some)
                bar.update(len(some))
                start, count = start + count, max(min(_BYTES // largest, self.at_once), 1)

    def _change(self, waiters: Sequence[Waiter]) -> int:
        """Returns the size of the largest message."""
        largest = 1
        for _ in range(_TRIES):
            view, plans = read_again(self._store, waiters), {}
            for known in waiters:
                with self._refusing(known):
                    if (call := unstarted_in(view, known)) and (move := self._plan(known, call)):
                        plans[known], largest = Planned(call, move), max(largest, len(call.packed))
            listed, step = list(plans.values()), max(_BYTES // largest, 1)
            parts = (listed[start : start + step] for start in range(0, len(listed), step))
            stamps = [stamp for part in parts for stamp in self._carry_out(part)]
            if not (waiters := [x for x, stamp in zip(plans, stamps, strict=True) if not stamp]):
                break
        for known in waiters:
            self._refuse(known, "workers kept changing it")
        return largest

    @contextmanager
    def _refusing(self, waiter: Waiter) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self._refuse(waiter, error)

    def _refuse(self, waiter: Waiter, reason: object) -> None:
        self._left += 1
        warn(f"{waiter.task_name}[{waiter.task_id}] can't be {self._words.failed}: {reason}")
