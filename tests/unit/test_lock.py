import contextvars
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import greenlet
import pytest

from celery_dlock import BackendUnavailable, Lock, LockLost, LockNotHeld, LockTimeout
from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.testing import dlock  # noqa: F401
from tests.support.waiting import until
from tests.unit.helpers import held_elsewhere, is_free


@pytest.fixture
def backend():
    return open_backend("memory://")


def failing(backend, monkeypatch, method, times, *, after=False):
    """Make the next calls fail, before they reach the store or after. Returns all calls made."""
    original, calls = getattr(backend, method), []

    def flaky(*args, **kwargs):
        calls.append(args)
        fails = len(calls) <= times
        result = None if fails and not after else original(*args, **kwargs)
        if fails:
            raise BackendUnavailable("away")
        return result

    monkeypatch.setattr(backend, method, flaky)
    return calls


def losses(told):
    return [event for event in told if event.kind == "lost"]


def test_re_entry_is_counted(app):
    lock = Lock("k")
    with lock as outer, Lock("k", wait=0) as inner:
        assert lock.acquire(blocking=False)
        lock.release()
        assert (lock.acquired, inner.fence, is_free("k")) == (True, outer.fence, False)
    assert (lock.acquired, lock.holders(), outer.lost) == (False, [], False)
    with pytest.raises(LockNotHeld):
        lock.release()
    with pytest.raises(LockNotHeld):
        outer.check()


def test_re_entry_knows_another_spelling_of_the_store(tmp_path):
    with Lock("k", backend=f"sqlite:///{tmp_path}/db") as outer:
        with Lock("k", backend=f"SQLite:///{tmp_path}/./db", wait=0) as inner:
            assert inner.fence == outer.fence
        assert not is_free("k", backend=f"sqlite:///{tmp_path}/db")


def test_another_thread_or_greenlet_is_another_owner(app):
    with (lock := Lock("k")), ThreadPoolExecutor(1) as other:
        assert other.submit(contextvars.copy_context().run, lock.acquire, False).result() is False
        assert greenlet.greenlet(lock.acquire).switch(False) is False
        assert isinstance(other.submit(lock.release).exception(), LockNotHeld)


def test_waiting_ends_as_it_was_told_to(app):
    with held_elsewhere("k"):
        assert Lock("k").acquire(timeout=0.02) is False
        with pytest.raises(LockTimeout, match="held by a Lock") as raised, Lock("k", wait="0.02"):
            pass
        with pytest.raises(ValueError, match="non-blocking"):
            Lock("k").acquire(blocking=False, timeout=1)
    assert raised.value.key == "k"


def test_a_limit_admits_that_many(app):
    with held_elsewhere("k", limit=2):
        assert is_free("k", limit=2)
        with held_elsewhere("k", limit=2):
            assert not is_free("k", limit=2)


def hold_past_the_ttl(url):
    assert not Lock("parent's", backend=url).acquire(blocking=False)
    with Lock("child's", backend=url, ttl=1) as lease:
        time.sleep(1.5)
        lease.check()


def test_a_forked_child_inherits_no_lock_and_renews_its_own(tmp_path):
    url = f"sqlite:///{tmp_path}/db"
    with Lock("parent's", backend=url) as lease:
        child = multiprocessing.get_context("fork").Process(target=hold_past_the_ttl, args=(url,))
        child.start()
        child.join()
        assert (child.exitcode, lease.lost) == (0, False)


def test_renewal_goes_on_after_one_fails(app, dlock, monkeypatch, told):  # noqa: F811
    """On the fixture's clock, since a pause of this process would rightly end the lease."""
    calls = failing(dlock._store.backend, monkeypatch, "renew", 1)
    with Lock("k", ttl=1.5) as lease:
        dlock.advance(2.2)
        assert (len(calls), lease.lost) == (5, False)
    assert losses(told) == []


def test_a_release_that_overtakes_a_renewal_is_no_loss(backend, monkeypatch, told):
    original, begun, released, over = backend.renew, *(threading.Event() for _ in range(3))

    def slow(*args):
        begun.set()
        released.wait()
        return original(*args)

    monkeypatch.setattr(backend, "renew", slow)
    with Lock("k", backend=backend, ttl=3) as lease:
        begun.wait()
    released.set()
    Lock("k", backend=backend)._store().renewer.last(over.set, 0)
    over.wait()
    assert (lease.lost, losses(told), backend.inspect(Name("k"))) == (False, [], [])


def test_loss_is_final_and_reported_once(backend, told, caplog):
    lock = Lock("k", backend=backend, ttl=0.6)
    with lock as lease:
        backend.release(Name("k"), backend.inspect(Name("k"))[0].owner)
        until(lambda: losses(told))
        assert lease.lost
        for use in lease.check, lock.acquire:
            with pytest.raises(LockLost, match="'k'"):
                use()
    assert len(losses(told)) == 1
    assert [record.levelname for record in caplog.records] == ["ERROR"]


def test_a_holder_knows_of_its_loss_while_the_renewer_is_stuck(backend, monkeypatch):
    holder, unstuck = threading.get_ident(), threading.Event()

    def silent(*_):
        if threading.get_ident() != holder:
            unstuck.wait()
        raise BackendUnavailable("silent")

    monkeypatch.setattr(backend, "renew", silent)
    with Lock("k", backend=backend, ttl=0.5) as lease:
        until(lambda: not backend.inspect(Name("k")))
        try:
            assert lease.lost
        finally:
            unstuck.set()


def test_a_lost_reply_is_not_a_refusal(backend, monkeypatch):
    failing(backend, monkeypatch, "apply", 1, after=True)
    with Lock("k", backend=backend, wait=0):
        assert len(backend.inspect(Name("k"))) == 1


def test_a_reply_that_is_lost_for_a_whole_ttl_is_no_refusal(backend, monkeypatch):
    def frozen_after_the_grant(step):
        monkeypatch.undo()
        backend.apply(step)
        until(lambda: backend.acquire(Name("k"), Claim("rival", 60)).fence)
        raise BackendUnavailable("too late")

    monkeypatch.setattr(backend, "apply", frozen_after_the_grant)
    with pytest.raises(BackendUnavailable, match="too late"):
        Lock("k", backend=backend, ttl=0.2).acquire(blocking=False)


def test_a_grant_that_was_never_heard_of_is_released(backend, monkeypatch):
    failing(backend, monkeypatch, "apply", 2, after=True)
    with pytest.raises(BackendUnavailable):
        Lock("k", backend=backend, ttl=600).acquire()
    until(lambda: not backend.inspect(Name("k")))


def test_a_failed_release_is_repeated_and_does_not_undo_the_block(backend, monkeypatch):
    (lock := Lock("l", backend=backend, ttl=600)).acquire()
    with Lock("k", backend=backend, ttl=600):
        calls = failing(backend, monkeypatch, "apply", 4)
    with pytest.raises(BackendUnavailable):
        lock.release()
    until(lambda: len(calls) > 4 and not list(backend.scan()))


def test_many_leases_share_their_renewals(backend, monkeypatch):
    calls = failing(backend, monkeypatch, "renew", 0)
    locks = [Lock(str(n), backend=backend, ttl=3) for n in range(200)]
    assert all(lock.acquire() for lock in locks)
    until(lambda: sum(len(leases) for leases, _ in calls) >= 200)
    for lock in locks:
        lock.release()
    assert len(calls) < 20
