"""``lock_collect``: one run for the call that has the key, and for the calls behind it.

These calls are ordered, so their senders park them. The first one is woken as usual. It reads the
messages of the others, and ends each of them through Celery's own tracer once the body has ended.

A call that can't be collected, for whatever reason, ends the collection. It is then the next to be
woken, so the order holds, and a worker treats its message as it would any other.
"""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, cast

from celery.exceptions import Ignore
from kombu.serialization import loads, prepare_accept_content

from celery_dlock._admission import collecting
from celery_dlock._admission.waiter import Waiter
from celery_dlock._base.values import LONGEST
from celery_dlock._celery.broker.messages import ReceivedMessage, StoredMessage
from celery_dlock._celery.calls.common import Execution, execution_of
from celery_dlock._celery.internals.workflows import run_traced
from celery_dlock._celery.types import TaskRequest
from celery_dlock._conditions.base import Body, Outgoing
from celery_dlock._core import markers
from celery_dlock._core.call import attempt_of
from celery_dlock._core.collected import Collected
from celery_dlock._core.events import Event, logger
from celery_dlock._core.header import Header
from celery_dlock._keys.maker import Args, Kwargs
from celery_dlock._leases.lease import Lease, parts_of
from celery_dlock.backends import Name
from celery_dlock.backends._step import Batch
from celery_dlock.errors import BackendUnavailable, TaskSkipped


class _Member(NamedTuple):
    """A call that the run stands for."""

    waiter: Waiter
    marker: Name
    message: StoredMessage
    #: Its arguments, its keyword arguments, and the rest of its workflow.
    payload: tuple[Args, Kwargs, Any]


class Collection:
    """``first`` is the call that is to run, as it has waited.

    It needs no lease: while that call is at the front of the line, none behind it is woken.
    """

    def __init__(self, execution: Execution, first: Waiter) -> None:
        self._execution, self._first, self._task = execution, first, execution.task
        self._collected = cast(Collected, execution.call.options.collect)
        self._link = execution.store.gate.lines.link
        self._received = ReceivedMessage.of(execution.request.properties)
        self._covered = execution.call.header.covers
        self._members: list[_Member] = []
        #: Another call was ahead of it, so it has collected none.
        self.was_behind = False
        # What a step of an exclusive workflow sends becomes a step too, so it runs alone.
        if self._received.headers.get("task") == self._task.name:
            self._gather()

    def run(self, lease: Lease, body: Body) -> object:
        """After a retry, a rejection or the loss of the lease, the calls wait for the next run."""
        self._execution.collected_until = max(
            [self._covered, *(x.waiter.rank for x in self._members)]
        )
        try:
            value = self._execution.run_body(lease, self._for_all(body))
        except Ignore:
            self._end_all(lease, self._skip)
            raise
        except Exception as error:
            if self._execution.locking.results.is_final(error):
                self._end_all(lease, partial(_raise, error, error.__traceback__))
            raise
        self._end_all(lease, lambda: value)
        return value

    def _for_all(self, body: Body) -> Body:
        request = self._execution.request
        calls: list[tuple[Args, Kwargs]] = [(request.args, request.kwargs)]
        calls += [x.payload[:2] for x in self._members if x.waiter.rank > self._covered]
        items = [item for call in calls for item in self._collected.items(*call)]
        args, kwargs = self._collected.replaced(*calls[-1], items)
        return partial(cast("partial[object]", body).func, *args, **kwargs)

    def _gather(self) -> None:
        fitting = iter(list(self._fitting()))
        while waiters := list(islice(fitting, collecting.PAGE)):
            members: list[_Member] = []
            messages, is_whole = collecting.messages_of(self._link, waiters), True
            for member in map(self._read, waiters, messages):
                if member is None:
                    is_whole = False
                    break
                if not self._is_revoked(member):  # A worker ends it as such, in its turn.
                    members.append(member)
            taken = collecting.take(self._link, [member[:2] for member in members])
            self._members += members[:taken]
            if not is_whole or taken < len(members):
                return

    def _fitting(self) -> Iterator[Waiter]:
        first, request = self._first, self._execution.request
        room = self._collected.most - self._collected.count(request.args, request.kwargs)
        if room <= 0 and not self._covered:
            return
        line = collecting.in_line(self._link, first)
        if self._covered:
            line = self._past_other_tasks(line)
        if next((waiter.id for waiter in line), "") != first.id:
            self.was_behind = True
            return
        for waiter in line:
            if 0 < waiter.until <= time.time():
                continue
            is_covered = waiter.rank <= self._covered
            room -= 0 if is_covered else waiter.items
            if not (waiter.items and _is_alike(waiter, first) and (is_covered or room >= 0)):
                return
            yield waiter

    def _past_other_tasks(self, line: Iterator[Waiter]) -> Iterator[Waiter]:
        """An older or more urgent call may have stepped in before those that a retry covers.

        They end with the retry all the same, or they would run again. No further call passes it.
        """
        has_passed = False
        for waiter in line:
            if waiter.task_name != self._first.task_name:
                has_passed = True
            elif has_passed and waiter.rank > self._covered:
                return
            else:
                yield waiter

    def _read(self, waiter: Waiter, packed: bytes) -> _Member | None:
        accept = prepare_accept_content(self._task.app.conf.accept_content)
        try:
            message = StoredMessage.unpack(packed)
            content = message.body, message.content_type, message.content_encoding
            args, kwargs, embedded = loads(*content, accept=accept)
            if not self._is_for_this_run(message.headers, args, kwargs):
                return None
        except Exception:  # A serializer or a key function may raise anything.
            return None
        sending = Header.read(message.headers, waiter.task_id).sending
        marker = markers.name_of(waiter.home.key, waiter.tag, sending)
        return _Member(waiter, marker, message, (args, kwargs, embedded))

    def _is_for_this_run(self, headers: dict[str, Any], args: Args, kwargs: Kwargs) -> bool:
        call, name = self._execution.call, self._task.name
        options = call.options
        self._collected.items(args, kwargs)
        needs = options.needs.of_call(args, kwargs, call.keys, headers) if options.needs else ()
        return (
            headers["task"] == name
            and not any(attempt_of(headers))
            and (options.keys(args, kwargs, headers), needs) == (call.keys, call.needs)
            and options.peers(name, headers) == options.peers(name, self._execution.headers)
        )

    def _is_revoked(self, member: _Member) -> bool:
        known, results = self._received.revocations, self._execution.locking.results
        if known and known.include(member.message.headers):
            return True
        return results.is_revoked(member.waiter.task_id)

    def _end_all(self, lease: Lease, outcome: Body) -> None:
        """The calls leave the line a page at a time, and the last ones as the key is released."""
        if not self._members or lease.lost:
            return
        held, batches = parts_of(lease)[0], list[Batch]()
        try:
            for number, member in enumerate(self._members):
                if number and not number % collecting.PAGE:
                    batches = self._apply(batches)
                batches.append(self._end(member, outcome))
        finally:
            held.with_release += tuple(batches)

    def _apply(self, batches: Sequence[Batch]) -> list[Batch]:
        """Returns those that are still to be applied."""
        try:
            self._link.ask(batches)
        except BackendUnavailable:
            return list(batches)
        return []

    def _end(self, member: _Member, outcome: Body) -> Batch:
        call, waiter = self._execution.call, member.waiter
        waited = min(max(time.time() - waiter.since, 0), LONGEST)
        reason = f"call {call.caller.task_id} has run for it, on key {call.key!r}"
        caller = waiter.task_name, waiter.task_id
        event = Event("conflict", call.key, *caller, waited, "collected", None, reason)
        self._execution.store.events.emit(event)
        request = _request_of(member.message, self._execution.request.hostname)
        try:
            run_traced(
                self._task, request, (member.payload, None, None), lambda *_, **__: outcome()
            )
        except Exception:  # The other calls still need their results.
            logger.exception("Ending the collected call %s[%s] failed", *caller)
        lifetime = self._execution.locking.results.marker_lifetime + waited
        return collecting.ending(waiter, member.marker, markers.done(lifetime))

    def _skip(self) -> None:
        call = self._execution.call
        reason = f"call {call.caller.task_id} has run for it, and was ignored or replaced"
        request = cast(TaskRequest, self._task.request)
        raise self._execution.locking.results.store_skipped(request, TaskSkipped(reason, call.key))


def label(call: Outgoing, running: TaskRequest) -> None:
    """A retry collects the same calls again. If it is given a list, they add nothing to that."""
    collected, execution = cast(Collected, call.options.collect), execution_of(running)
    if not call.has_id:
        collected.items(call.args, call.kwargs)
    covers = call.earlier.covers
    if execution and running.id == call.header.id:
        own = collected.given(running.args, running.kwargs)
        if collected.given(call.args, call.kwargs) is not own:
            covers = execution.collected_until
    call.header = call.header._replace(covers=covers)


def _is_alike(waiter: Waiter, first: Waiter) -> bool:
    route = waiter.task_name, waiter.broker, waiter.queue
    is_free = not (waiter.turn or waiter.not_before)
    return is_free and route == (first.task_name, first.broker, first.queue)


def _request_of(message: StoredMessage, hostname: str | None) -> dict[str, Any]:
    """As a worker's main process would make it."""
    properties, (exchange, routing_key, _) = message.properties, message.route
    route = {"exchange": exchange, "routing_key": routing_key}
    return {
        **message.headers,
        "properties": properties,
        "reply_to": properties.get("reply_to"),
        "correlation_id": properties.get("correlation_id"),
        "hostname": hostname,
        "delivery_info": {**route, "priority": properties.get("priority"), "redelivered": False},
    }


def _raise(error: Exception, traceback: Any) -> None:
    raise error.with_traceback(traceback)  # Or it would grow with each call.
