"""Bugs to plant in the package, each with the check that must catch it."""

from typing import NamedTuple
from unittest.mock import patch

from celery_dlock._celery.calls.sending import OutgoingCall
from celery_dlock._celery.calls.waiting import Waiting
from celery_dlock._conditions import debounce, join, rate
from celery_dlock._conditions.dedupe import Dedupe
from celery_dlock._core.call import Call
from celery_dlock._core.header import Header
from celery_dlock._leases import locker, rates
from celery_dlock._leases.lease import HeldLease
from celery_dlock._leases.locker import Locker
from celery_dlock._leases.renewer import Renewer
from celery_dlock._waitlist import advance
from celery_dlock._waitlist.dispatch import Dispatcher
from celery_dlock._waitlist.line import Line
from celery_dlock._waitlist.sweep import Sweep
from celery_dlock._waitlist.waiter import WaiterInfo
from celery_dlock.backends._record import Record


class Bug(NamedTuple):
    check: str
    #: The kinds of call that show it, or the name of a small case.
    kinds: tuple | str
    owner: object
    name: str
    #: Is called in place of the real function, with that as its first argument.
    instead: object

    def planted(self):
        real = getattr(self.owner, self.name)
        is_property = isinstance(real, property)

        def fake(*args, **terms):
            return self.instead(real, *args, **terms)

        return patch.object(self.owner, self.name, property(fake) if is_property else fake)


def _returns(value):
    return lambda *_, **__: value


def _claims(**changes):
    return lambda real, *args: [(need, claim._replace(**changes)) for need, claim in real(*args)]


def _restarting_fence(real, record, *args, **terms):
    record.fence = record.fence if record.leases else 0
    return real(record, *args, **terms)


def _removing_first(real, dispatcher, name, waiter, publish, wake):
    def remove_and_publish(*args):
        dispatcher.remove(waiter.info.needs, waiter.info.id)
        publish(*args)

    return real(dispatcher, name, waiter, remove_and_publish, wake)


def _parking_blindly(real, line, *args, **terms):
    blind = Line(line._env, line._backend, line.dispatcher.find_courier)
    blind.advance = _returns(None)
    return real(blind, *args, **terms)


def _parking_first(real, line, info, message, rank, **terms):
    return real(line, info, message, rank or 2**52 - int(info.sent * 1e6), **terms)


def _copying(real, waiting, message):
    """The copy has the header that it came with. One that had waited would leave a done marker."""
    if not waiting._header.waits:
        waiting._publish(message, waiting._pause())
    return real(waiting, message)


def _oldest_wins(_, info):
    return -info.sent, info.task_id


BUGS = {
    "a key admits one too many": Bug("exclusion", ("queue",), Call, "claims", _claims(limit=2)),
    "a reader ignores a writer": Bug(
        "exclusion", ("reader", "queue"), locker, "clashes", _returns(False)
    ),
    "no lease is renewed": Bug("exclusion", ("retry",), Renewer, "add", _returns(None)),
    "a holder is not told": Bug("loss", ("queue",), HeldLease, "is_lost", _returns(False)),
    "a free key forgets its fence": Bug("fences", ("queue",), Record, "acquire", _restarting_fence),
    "a rate ignores its pause": Bug("pauses", ("rate",), rate, "_paused", _returns(None)),
    "a start is not counted": Bug("rates", ("rate",), rates, "book", lambda _, b, state, s: state),
    "an entry is removed before it is published": Bug(
        "outcomes", ("queue",), Dispatcher, "send", _removing_first
    ),
    "a waiter parks and does not look": Bug("draining", ("queue",), Line, "park", _parking_blindly),
    "a release wakes no one": Bug("draining", ("queue",), Line, "wake", _returns(None)),
    "the sweep does nothing": Bug("draining", ("queue",), Sweep, "run", _returns(None)),
    "a message is sent back twice": Bug("repeats", ("retry",), Waiting, "_send_back", _copying),
    "a call is skipped for any holder": Bug(
        "rivals", "skip-transfer", Locker, "holders_run", _returns(True)
    ),
    "the oldest call supersedes": Bug("rivals", ("coalesce",), WaiterInfo, "order", _oldest_wins),
    "a reservation outlasts the start": Bug(
        "draining", ("dedupe",), Dedupe, "before_starting", _returns(None)
    ),
    "an old result is joined": Bug(
        "rivals", ("join",), join, "_is_news", lambda _, call, pointer: bool(pointer)
    ),
    "a retry goes last": Bug("order", ("ordered",), OutgoingCall, "earlier", _returns(Header(""))),
    "the newest waiter goes first": Bug("fairness", ("queue",), Line, "park", _parking_first),
    "nothing is kept for a waiter": Bug(
        "starvation", ("transfer", "hold"), advance, "_keeps_place", _returns(False)
    ),
    "a turn passes every line": Bug(
        "starvation", ("ordered-rate",), Call, "may_pass", lambda _, call, need: call.header.turn
    ),
    "a new call sets no timer": Bug("debounce", ("debounce",), debounce, "_set", _returns(None)),
}
