"""Races between two processes that look at the same line, played step by step."""

from celery_dlock._core.needs import Need
from celery_dlock._runtime import runtime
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
