"""Gives waiting calls another queue or task name. Each changes in one batch, or not at all."""

import time
from collections import Counter
from collections.abc import Sequence

from celery_dlock._admin.survey import Survey
from celery_dlock._admission import changes, rules, transitions
from celery_dlock._admission.rules import Lack
from celery_dlock._admission.transitions import Move
from celery_dlock._admission.waiter import UNKNOWN_TASK, Waiter
from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._celery.results import Results
from celery_dlock._cli.choosing import Choice, Unstarted
from celery_dlock._cli.job import Job, Planned, Words
from celery_dlock._cli.terminal import say, warn
from celery_dlock._core import markers
from celery_dlock._core.call import attempt_of, tag_of
from celery_dlock._core.holders import Caller
from celery_dlock._core.ids import digest, token
from celery_dlock.backends._step import Batch, Put

_WORDS = Words("Move", "Moving", "Moved", "moved", "and wait as before")


class Moving(Job):
    at_once = 25

    def __init__(self, survey: Survey, choice: Choice, queue: str | None, task: str | None) -> None:
        super().__init__(survey, _WORDS)
        self._choice, self._queue, self._task = choice, queue, task
        found = [x.stored for x in choice.among(survey) if x.stored and x.state != "running"]
        self._chosen = [waiter for waiter in found if survey.is_ours(waiter.broker)]
        self._foreign = Counter(
            x.broker for x in found if x.broker and not survey.is_ours(x.broker)
        )

    def _preview(self) -> None:
        for (queue, task), count in Counter((x.queue, x.task_name) for x in self._chosen).items():
            new = f"{self._task or task} for queue {self._queue or queue}"
            say(f"{count} waiting of {task} for queue {queue}: to {new}")
        for broker, count in self._foreign.items():
            warn(f"{count} are left alone, as they came from another broker, {broker}.")
        if self._task and self._task not in self._app.tasks:
            warn(f"this app has no task named {self._task}.")
        if not self._chosen:
            say("No such call is waiting.")

    def _plan(self, known: Waiter, call: Unstarted) -> Move | None:
        if not self._choice.fits(call.waiter):
            return None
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
        anew = {x[:2] for x in stored if isinstance(x, Put)}  # These rows need no other change.
        done = [x for x in done if x[:2] not in anew]
        batch = Batch([*guards, *[changes.is_absent(new)] * (new.id != old.id)], [*done, *stored])
        self._changed |= set(new.lines) if old.turn or not old.lines else set()
        return Move(batch, old, new)

    def _carry_out(self, plans: Sequence[Planned]) -> Sequence[int]:
        stamps, _ = self._ask([move.batch for _, move in plans])
        self._done += [x.call.waiter.task_id for x, ok in zip(plans, stamps, strict=True) if ok]
        return stamps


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
