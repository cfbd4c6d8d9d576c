"""Races between two processes that look at the same line, played step by step."""

from unittest.mock import Mock

import pytest

from celery_dlock._core.holders import Caller
from celery_dlock._core.ids import token
from celery_dlock._core.needs import Need
from celery_dlock._runtime import runtime
from celery_dlock._admission.listener import Listener
from celery_dlock._waitlist.waiter import NO_MESSAGE, WaiterInfo
from celery_dlock.backends import Claim, Name, open_backend


def test_no_turn_is_kept_for_a_listener_that_leaves_while_it_is_moved(monkeypatch):
    backend, first, second = open_backend("memory://"), Name("a"), Name("b")
    line, park = runtime.store_on(backend, lambda _: None).line, backend.waitlist.park
    needs = Need(first.key), Need(second.key)
    info = WaiterInfo("", "task", "id", limit=1, turn=600, id="ab12", needs=needs, listens=True)
    backend.acquire(second, Claim("holder", 600))
    park(first, info.id, info.wrap(NO_MESSAGE), due=600, room=1)

    def park_too_late(*args, **terms):
        backend.waitlist.remove(first, info.id)
        backend.release(second, "holder")
        park(*args, **terms)
        line.wake(second)
        assert [tenure.owner for tenure in backend.inspect(second)] == [info.id]

    monkeypatch.setattr(backend.waitlist, "park", park_too_late)
    line.wake(first)
    assert (backend.inspect(first), backend.inspect(second)) == ([], [])
    assert line.is_empty(second)


@pytest.mark.parametrize("sender", ["parks", "wakes"])
def test_a_line_goes_on_once_a_superseded_call_has_left_another_line(sender):
    """The newer call parks on its free key while the older one is being sent from its timer."""
    backend, published = open_backend("memory://", prefix=token()), []
    key, timer = Need("k"), Need("k", "timer", "debounce")
    older = WaiterInfo("broker", "task", "older", 1, 600, "ab", 1, id="ab01", needs=(timer, key))
    newer = older._replace(task_id="newer", sent=2, id="ab02", needs=(key, timer))

    def publish(message, wake):
        published.append((message, wake.reason))
        if message == b"older":
            line.wake(key.name)  # Another process, which finds that the older one is being sent.

    line = runtime.store_on(backend, lambda _: publish).line
    backend.waitlist.park(key.name, newer.id, newer.wrap(b"newer"), due=600, room=9)
    if sender == "parks":
        line.park(older, b"older")
    else:
        backend.waitlist.park(timer.name, older.id, older.wrap(b"older"), due=600, room=9)
        line.wake(timer.name)
    assert published == [(b"older", "superseded"), (b"newer", "turn")]


def test_a_late_entry_of_a_listener_that_has_left_does_not_spread():
    backend, first, second = open_backend("memory://", prefix=token()), Name("a"), Name("b")
    store = runtime.store_on(backend, lambda _: None)
    backend.acquire(first, Claim("holder", 600))
    needs = Need(first.key), Need(second.key)
    listener = Listener(store.env, store.line, Caller("task", "id"), needs, nested=False)
    listener.look(1)
    (entry,) = backend.waitlist.first(first, 9)
    listener.leave(acquired=False)

    backend.waitlist.park(second, f"{entry.id}00", entry.data, due=600, room=1, rank=entry.rank)
    store.line.wake(second)
    backend.waitlist.remove(second, f"{entry.id}00")  # As the slow process that added it would.
    assert backend.waitlist.names() == []


def test_no_turn_is_tried_for_a_waiter_that_another_process_is_sending(monkeypatch):
    """Each turn that is taken back wakes its other line, for as long as the sender is stuck."""
    backend, needs = open_backend("memory://", prefix=token()), (Need("k"), Need("k", "timer", "t"))
    line = runtime.store_on(backend, lambda _: Mock()).line
    info = WaiterInfo("broker", "task", "id", 1, 600, "ab", id="ab01", needs=needs)
    for need in needs:
        backend.waitlist.park(need.name, info.id, info.wrap(b"message"), due=600, room=1, rank=1)
    backend.acquire(Name("k", f"send.{info.id}"), Claim("stuck", 600))
    monkeypatch.setattr(line, "wake_later", timers := Mock())
    line.wake(needs[0].name)
    assert not timers.called
