"""Gives waiting calls another queue or task name. Each changes in one batch, or not at all."""

import sys
import time
from collections import Counter

import click

from celery_dlock._admin.survey import Survey
from celery_dlock._admission import changes, rules, transitions
from celery_dlock._admission.rules import Lack
from celery_dlock._admission.waiter import UNKNOWN_TASK, Waiter
from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._celery.results import Results
from celery_dlock._cli.choosing import TRIES, Choice, Unstarted, read_again
from celery_dlock._cli.terminal import say, warn
from celery_dlock._core import markers
from celery_dlock._core.call import attempt_of, tag_of
from celery_dlock._core.holders import Caller
from celery_dlock._core.ids import digest, token
from celery_dlock.backends import Name
from celery_dlock.backends._step import Batch


class Moving:
    def __init__(self, survey: Survey, choice: Choice, queue: str | None, task: str | None) -> None:
        self._app, self._store, self._choice = survey.app, survey.store, choice
        self._queue, self._task = queue, task
        found = [x.stored for x in choice.among(survey) if x.stored and x.state != "running"]
        self.chosen = [waiter for waiter in found if survey.is_ours(waiter.broker)]
        self._foreign = Counter(
            x.broker for x in found if x.broker and not survey.is_ours(x.broker)
        )
        self.left = self._moved = 0
        self._changed: set[Name] = set()

    def preview(self) -> None:
        for (queue, task), count in Counter((x.queue, x.task_name) for x in self.chosen).items():
            new = f"{self._task or task} for queue {self._queue or queue}"
            say(f"{count} waiting of {task} for queue {queue}: to {new}")
        for broker, count in self._foreign.items():
            warn(f"{count} are left alone, as they came from another broker, {broker}.")
        if self._task and self._task not in self._app.tasks:
            warn(f"this app has no task named {self._task}.")
        if not self.chosen:
            say("No such call is waiting.")

    def run(self) -> None:
        try:
            with click.progressbar(
                self.chosen, label="Moving", show_pos=True, file=sys.stderr
            ) as bar:
                for waiter in bar:
                    self._move(waiter)
        finally:
            say(f"Moved {self._moved} of {len(self.chosen)}.")
        for line in sorted(self._changed):
            self._store.gate.lines.try_to_advance([line])

    def _move(self, known: Waiter) -> None:
        try:
            for _ in range(TRIES):
                call = read_again(self._store, known)
                if not (call and self._choice.fits(call.waiter)) or self._rewrite(call):
                    return
            raise ValueError("workers kept changing it")
        except ValueError as error:
            self.left += 1
            warn(f"{known.task_name}[{known.task_id}] can't be moved: {error}")

    def _rewrite(self, call: Unstarted) -> bool:
        """Returns false if the waiter has changed since it was read."""
        old, message = call.waiter, call.message
        new, (guards, done) = _back_in_line(old), transitions.removal(old, *call.guards).batch
        if self._queue:
            new, message = new._replace(queue=self._queue), message.for_queue(self._queue)
        if self._task and self._task != old.task_name:
            new, message = _renamed(new, message, self._task)
            if call.is_sent:  # To a worker, the copy in the broker is now another call.
                lifetime = Results(self._app.Task()).marker_lifetime + changes.LONGEST_STAY
                done = [*done, *changes.marked(call.marker, markers.done(lifetime))]
                message = message.amended(sending=token())
        due_in = changes.stay_seconds(new, time.time()) if new.lines else 0
        stored = changes.stored(new, message.pack().decode(), due_in)
        batch = Batch([*guards, *[changes.is_absent(new)] * (new.id != old.id)], [*done, *stored])
        (stamp,), _ = self._store.gate.lines.link.ask([batch])
        self._moved += bool(stamp)
        self._changed |= set(new.lines) if old.turn or not old.lines else set()
        return bool(stamp)


def _back_in_line(waiter: Waiter) -> Waiter:
    """One whose message was sent is woken anew, unless it was sent in order to be ended."""
    if waiter.reason not in ("", "due", UNKNOWN_TASK):
        return changes.renewed(waiter, misses=0)
    lines = waiter.lines
    if waiter.turn or not lines:
        lines = rules.lines_for(waiter, [Lack(waiter.stages[0])])
    return changes.renewed(waiter, lines=lines, turn="", handed=False, misses=0, reason="")


def _renamed(waiter: Waiter, message: StoredMessage, name: str) -> tuple[Waiter, StoredMessage]:
    """It gets a new id, so that a worker which drops the old message leaves this one alone."""
    if "task" not in message.headers:
        raise ValueError("under message protocol 1, the task's name is in the body")
    tag = tag_of(Caller(name, waiter.task_id), attempt_of(message.headers))
    id = waiter.id[:4] + digest(f"{waiter.id} {name}")  # An ordered retry sorts by the first four.
    renamed = waiter._replace(id=id, task_name=name, tag=tag)
    return renamed, message._replace(headers={**message.headers, "task": name})
