import math
import threading
from types import SimpleNamespace

import pytest

from celery_dlock import BackendUnavailable
from celery_dlock._base.clock import Clock
from celery_dlock._core.environment import Environment
from celery_dlock._core.holders import Caller
from celery_dlock._core.needs import Need
from celery_dlock._leases.beginnings import Beginnings
from celery_dlock._leases.lease import HeldLease, Holding
from celery_dlock._leases.renewer import Renewer
from celery_dlock._process.runtime import runtime


def test_the_end_of_a_call_does_not_wait_for_what_an_outage_has_left():
    renewer, made = Renewer(Clock()), []
    queued, over = threading.Event(), threading.Event()
    renewer.later(lambda: queued.wait(10), 60)
    for _ in range(100):
        renewer.last(lambda: made.append("undo"), 60)
    renewer.later(lambda: made.append("end"), 60)
    renewer.last(over.set, 60)
    queued.set()
    assert over.wait(10)
    assert made == ["end"] + 100 * ["undo"]


def test_a_request_that_keeps_failing_holds_up_no_other():
    def fail():
        if not over.is_set():
            raise BackendUnavailable("this key can't be read")

    renewer, over = Renewer(Clock()), threading.Event()
    renewer.later(fail, 60)
    renewer.last(over.set, 60)
    assert over.wait(10)


class Backlog:
    """A renewer with no thread, whose requests each take a tenth of a second on its clock."""

    def __init__(self):
        self.time, self.made = 0.0, []
        self.renewer = Renewer(self)
        self.renewer._wake_by = lambda _: None

    def now(self):
        return self.time

    def undo(self):
        self.time += 0.1
        self.made.append("undo")

    def work_through(self, undoings):
        for _ in range(undoings):
            self.renewer.last(self.undo, 60)
        while self.made.count("undo") < undoings:
            self.time = max(self.time, min(self.renewer.tick(), 60))


def test_a_lease_that_is_acquired_during_a_backlog_of_requests_is_renewed_in_time():
    backlog = Backlog()
    store = SimpleNamespace(release=None, renew=lambda *_: backlog.made.append("renew") or [True])
    env = Environment(store, backlog, runtime.events, None)
    held = HeldLease(env, Need("k"), 1, Holding("me", Caller(), 3, math.inf), 0)
    backlog.renewer.last(lambda: backlog.renewer.add(held), 60)
    backlog.work_through(100)
    assert backlog.made.index("renew") <= 11
    assert held.is_trusted(backlog.time)


def test_a_timed_request_that_comes_during_a_backlog_is_made_in_time():
    backlog = Backlog()
    backlog.renewer.last(lambda: backlog.renewer.once(lambda: backlog.made.append("look"), 0.2), 60)
    backlog.work_through(100)
    assert backlog.made.index("look") <= 3


def test_an_end_that_fails_just_before_the_store_returns_does_not_wait_for_the_backlog():
    def end():
        if not backlog.made:
            raise BackendUnavailable("away")
        backlog.made.append("end")

    backlog = Backlog()
    backlog.renewer.later(end, 60)
    backlog.work_through(100)
    assert backlog.made.index("end") <= 3


def test_a_start_is_told_only_once_its_own_body_has_lasted_for_a_while():
    """The timer of an earlier, brief body must not cost the next one a request."""
    told, backlog = [], Backlog()
    beginnings = Beginnings(SimpleNamespace(begin=told.append), backlog.renewer, backlog)
    beginnings.add(SimpleNamespace(closed=True), "brief")
    backlog.time = 0.008
    beginnings.add(SimpleNamespace(closed=False, inherited=False), "long")
    backlog.time = 0.011
    assert backlog.renewer.tick() == pytest.approx(0.018)
    assert not told
    backlog.time = 0.019
    assert backlog.renewer.tick() == math.inf
    assert told == [["long"]]
