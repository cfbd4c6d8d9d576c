"""The tests that every store must pass. Needs pytest.

Subclass `BackendSuite` in a test module, and give it a ``url`` fixture for a running server.
"""

import multiprocessing
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.process import BaseProcess
from pathlib import Path
from threading import Thread

import pytest

from celery_dlock.backends._contract import Backend, Claim, Name
from celery_dlock.backends._registry import open_backend
from celery_dlock.backends._waitlist import Waitlist

__all__ = ["BackendSuite", "WaitlistSuite"]

_KEY = Name("job")
_LONG = 60.0
_AWKWARD = [
    *("job", "JOB", "jöb", "job ", "job\0", "job\n", "job/..", "{job}", "}job{", "j*", "j?b%_"),
    *("'; DROP TABLE x; --", "\\", ":", ".", "\U0001f512", "\udc80", "x" * 4095 + "a", "x" * 4096),
]


def _until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def _duration(sleep: Callable[[float], object], seconds: float) -> float:
    started = time.monotonic()
    sleep(seconds)
    return time.monotonic() - started


def _owners(backend: Backend, name: Name = _KEY) -> list[str]:
    return [tenure.owner for tenure in backend.inspect(name)]


def _add_to_counter(backend: Backend, counter: Path) -> None:
    for _ in range(10):
        claim = Claim(secrets.token_hex(), _LONG)
        while (fence := backend.acquire(_KEY, claim).fence) is None:
            time.sleep(0.005)
        total, last_fence = map(int, counter.read_text().split())
        assert fence > last_fence
        time.sleep(0.001)
        counter.write_text(f"{total + 1} {fence}")
        assert backend.release(_KEY, claim.owner).held


class _Fixtures:
    @pytest.fixture
    def options(self) -> dict[str, object]:
        """Override to pass options to the backend."""
        return {}

    @pytest.fixture
    def backend(self, url: str, options: dict[str, object]) -> Backend:
        return open_backend(url, options, prefix=f"suite-{secrets.token_hex(4)}")


class BackendSuite(_Fixtures):
    """The lease contract."""

    @pytest.fixture
    def brief(self, backend: Backend) -> float:
        return max(backend.min_ttl, 1.0)

    @pytest.fixture
    def spawn(self) -> Callable[..., BaseProcess | Thread]:
        """The class that runs another client. By default it is a forked process."""
        return multiprocessing.get_context("fork").Process

    def test_a_second_owner_is_refused_and_told_of_the_first(self, backend: Backend) -> None:
        assert backend.acquire(_KEY, Claim("a", _LONG, info='{"is": "a"}', tag="t")).fence
        answer = backend.acquire(_KEY, Claim("b", _LONG))
        (holder,) = answer.holders
        assert answer.fence is None
        assert (holder.owner, holder.info, holder.tag) == ("a", '{"is": "a"}', "t")
        assert (holder.running, holder.renewed) == (True, False)
        assert _LONG - 30 < holder.remaining < _LONG + 3
        assert abs(holder.since - time.time()) < 30

    def test_a_limit_admits_that_many(self, backend: Backend) -> None:
        fences = [backend.acquire(_KEY, Claim(owner, _LONG, limit=3)).fence for owner in "abcd"]
        assert [fence is not None for fence in fences] == [True, True, True, False]
        backend.release(_KEY, "b")
        assert backend.acquire(_KEY, Claim("e", _LONG, limit=3)).fence
        assert _owners(backend) == ["a", "c", "e"]

    def test_a_new_holder_is_told_of_the_others(self, backend: Backend) -> None:
        if not backend.capabilities.lists_holders:
            pytest.skip("the store does not declare lists_holders")
        answers = [backend.acquire(_KEY, Claim(owner, _LONG, limit=3)) for owner in "abc"]
        assert [[x.owner for x in answer.holders] for answer in answers] == [[], ["a"], ["a", "b"]]

    def test_racing_threads_never_pass_the_limit(self, backend: Backend) -> None:
        def race(owner: int) -> bool:
            return backend.acquire(_KEY, Claim(str(owner), _LONG, limit=2)).fence is not None

        with ThreadPoolExecutor(8) as threads:
            acquired = sum(threads.map(race, range(24)))
        assert acquired == len(_owners(backend)) <= 2

    def test_a_lease_lasts_its_ttl_and_then_ends(self, backend: Backend, brief: float) -> None:
        started = time.monotonic()
        first = backend.acquire(_KEY, Claim("a", brief)).fence
        _until(lambda: backend.acquire(_KEY, Claim("b", _LONG)).fence)
        assert time.monotonic() - started > brief * 0.99
        assert backend.renew([(_KEY, "a", _LONG)], _LONG) == [False]
        assert not backend.release(_KEY, "a").held
        assert _owners(backend) == ["b"]
        assert (backend.acquire(_KEY, Claim("b", _LONG)).fence or 0) > (first or 0) > 0

    def test_renewal_extends_but_never_shortens_or_creates(self, backend: Backend) -> None:
        backend.acquire(_KEY, Claim("a", _LONG))
        leases = [(_KEY, "a", 600.0), (_KEY, "b", 600.0), (Name("other"), "a", 600.0)]
        assert backend.renew(leases, _LONG) == [True, False, False]
        assert backend.renew([(_KEY, "a", _LONG)], _LONG) == [True]
        (holder,) = backend.inspect(_KEY)
        assert holder.renewed
        assert holder.remaining > 500
        assert backend.inspect(Name("other")) == []

    def test_only_the_owner_releases(self, backend: Backend) -> None:
        backend.acquire(_KEY, Claim("a", _LONG))
        assert not backend.release(_KEY, "b").held
        assert _owners(backend) == ["a"]
        assert backend.release(_KEY, "a").held
        assert backend.renew([(_KEY, "a", _LONG)], _LONG) == [False]
        assert list(backend.scan()) == []

    def test_the_fence_rises_with_every_grant(self, backend: Backend) -> None:
        fences = []
        for owner in "abcdefghij":
            fences.append(backend.acquire(_KEY, Claim(owner, _LONG)).fence or 0)
            backend.release(_KEY, owner)
            backend.purge()
        assert fences == sorted(set(fences))

    def test_asking_again_after_a_lost_reply_gives_the_same_grant(self, backend: Backend) -> None:
        claim = Claim("a", _LONG, limit=2, tag="t")
        first, second = backend.acquire(_KEY, claim), backend.acquire(_KEY, claim)
        assert (first.repeated, second.repeated) == (False, True)
        assert first.fence == second.fence
        assert _owners(backend) == ["a"]

    def test_a_claim_replaces_only_the_owner_that_it_names(self, backend: Backend) -> None:
        backend.acquire(_KEY, Claim("a", _LONG))
        assert backend.acquire(_KEY, Claim("b", _LONG, replacing="x")).fence is None
        assert backend.acquire(_KEY, Claim("b", _LONG, replacing="a")).fence
        assert _owners(backend) == ["b"]

    def test_a_hold_outlasts_release_unless_it_is_dropped(self, backend: Backend) -> None:
        backend.acquire(_KEY, Claim("a", _LONG, hold=_LONG, tag="t"))
        assert backend.release(_KEY, "a").held
        (resting,) = backend.acquire(_KEY, Claim("b", _LONG)).holders
        assert (resting.owner, resting.running) == ("a", False)
        assert backend.renew([(_KEY, "a", _LONG)], _LONG) == [False]
        assert backend.acquire(_KEY, Claim("b", _LONG, hold=_LONG, tag="t", replacing="a")).fence
        backend.release(_KEY, "b", keep_hold=False)
        assert backend.inspect(_KEY) == []

    def test_a_hold_outlasts_expiry(self, backend: Backend, brief: float) -> None:
        backend.acquire(_KEY, Claim("a", brief, hold=_LONG))
        _until(lambda: [tenure.running for tenure in backend.inspect(_KEY)] == [False])
        backend.purge()
        assert backend.acquire(_KEY, Claim("b", _LONG)).fence is None

    def test_a_tag_runs_once_and_its_holder_learns_of_the_contest(self, backend: Backend) -> None:
        backend.acquire(_KEY, Claim("a", _LONG, limit=3, tag="t"))
        backend.acquire(_KEY, Claim("b", _LONG, limit=3, tag="u"))
        assert backend.acquire(_KEY, Claim("c", _LONG, limit=3, tag="t")).fence is None
        assert not backend.release(_KEY, "b", unless_contested=True).kept
        assert backend.release(_KEY, "a", unless_contested=True).kept
        assert _owners(backend) == ["a"]
        assert backend.release(_KEY, "a").held

    def test_acquire_reads_a_second_facet(self, backend: Backend) -> None:
        backend.acquire(Name(_KEY.key, "note.1"), Claim("n", _LONG))
        for owner, acquired in ("a", True), ("b", False):
            answer = backend.acquire(_KEY, Claim(owner, _LONG), also="note.1")
            assert (answer.fence is not None) == acquired
            assert [tenure.owner for tenure in answer.also] == ["n"]
        assert not backend.acquire(_KEY, Claim("c", _LONG), also="note.2").also

    def test_any_text_is_a_key_of_its_own(self, backend: Backend) -> None:
        names = [Name(key) for key in _AWKWARD]
        assert all(backend.acquire(n, Claim(str(i), _LONG)).fence for i, n in enumerate(names))
        listed = {name: tenures[0].owner for name, tenures in backend.scan()}
        assert listed == {name: str(i) for i, name in enumerate(names)}

    def test_prefixes_keep_apps_apart(self, url: str, options: dict[str, object]) -> None:
        stem = secrets.token_hex(4)
        apps = [open_backend(url, options, stem + end) for end in ("", "*", "a", "A", "/a", "{}")]
        assert all(app.acquire(_KEY, Claim("a", _LONG)).repeated is False for app in apps)
        assert all([name for name, _ in app.scan()] == [_KEY] for app in apps)

    def test_eight_clients_lose_no_update(
        self, backend: Backend, spawn: Callable[..., BaseProcess | Thread], tmp_path: Path
    ) -> None:
        counter = tmp_path / "counter"
        counter.write_text("0 0")
        backend.acquire(Name("parent"), Claim("a", _LONG))  # They inherit a used connection.
        clients = [spawn(target=_add_to_counter, args=(backend, counter)) for _ in range(8)]
        for client in clients:
            client.start()
        for client in clients:
            client.join()
        assert counter.read_text().split()[0] == "80"
        assert backend.release(Name("parent"), "a").held


class WaitlistSuite(_Fixtures):
    """The waitlist contract, for a store that has one."""

    @pytest.fixture
    def waitlist(self, backend: Backend) -> Waitlist:
        assert backend.waitlist is not None
        return backend.waitlist

    def test_entries_come_back_whole_in_order_of_arrival(self, waitlist: Waitlist) -> None:
        data = bytes(range(256)) * 1024
        for id in "cab":
            assert waitlist.park(_KEY, id, data + id.encode(), due=_LONG, room=9)
        assert [entry.data for entry in waitlist.first(_KEY, 2)] == [data + b"c", data + b"a"]
        assert [entry.id for entry in waitlist.first(_KEY, 9, skip=1)] == ["a", "b"]
        assert waitlist.length(_KEY) == 3

    def test_an_entry_with_a_rank_takes_its_old_place(self, waitlist: Waitlist) -> None:
        for id in "ab":
            waitlist.park(_KEY, id, b"", due=_LONG, room=9)
        rank = waitlist.first(_KEY, 1)[0].rank
        waitlist.remove(_KEY, "a")
        for data in b"old", b"new":
            waitlist.park(_KEY, "c", data, due=_LONG, room=9, rank=rank)
        assert [entry.id for entry in waitlist.first(_KEY, 9)] == ["c", "b"]
        assert waitlist.first(_KEY, 1) == [("c", rank, b"new")]

    def test_ranks_rise_from_one_parking_to_the_next(self, waitlist: Waitlist) -> None:
        ranks = [0]
        for number in range(12):
            name, id = Name(f"key{number % 3}"), f"{99 - number}"
            waitlist.park(name, id, b"", due=_LONG, room=9)
            ranks.append(waitlist.find(name, id)[0].rank)
        assert [*ranks, 2**53] == sorted({*ranks, 2**53})

    def test_racing_clients_lose_no_entry(self, waitlist: Waitlist) -> None:
        def park_two_and_remove_one(number: int) -> None:
            for id in f"a{number:02}", f"b{number:02}":
                assert waitlist.park(_KEY, id, b"", due=0, room=99)
            waitlist.remove(_KEY, f"a{number:02}")

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(park_two_and_remove_one, range(12)))
        left = [f"b{number:02}" for number in range(12)]
        for entries in waitlist.first(_KEY, 99), waitlist.due(_KEY, 99), waitlist.find(_KEY, ""):
            assert sorted(entry.id for entry in entries) == left
        assert waitlist.length(_KEY) == 12

    def test_a_postponed_list_is_neglected_again_when_it_needs_a_look(
        self, backend: Backend, waitlist: Waitlist
    ) -> None:
        names = released, parked, due, elapsed, raced, emptied = [Name(key) for key in "abcdef"]
        for name in names:
            backend.acquire(name, Claim("a", _LONG))
            waitlist.park(name, "a", b"", due=0 if name == due else _LONG, room=9)
        assert set(waitlist.neglected(99)) == set(names)
        backend.release(raced, "a")
        for name in names:
            waitlist.postpone(name, 0 if name == elapsed else _LONG)
        backend.release(released, "a")
        waitlist.park(parked, "b", b"", due=_LONG, room=9)
        waitlist.remove(emptied, "a")
        for _ in range(8):  # A store may add any list now and then.
            assert set(waitlist.neglected(99)) == set(names) - {emptied}

    def test_a_notification_ends_a_sleep(self, backend: Backend, waitlist: Waitlist) -> None:
        if not backend.capabilities.wake_ups:
            pytest.skip("the store does not declare wake_ups")
        waitlist.notify(_KEY, "b")  # No one listens.
        with waitlist.listen(_KEY, "a") as sleep, ThreadPoolExecutor(1) as thread:
            waitlist.notify(_KEY, "a")
            assert _duration(sleep, _LONG) < _LONG / 2
            for _ in range(2):
                _until(lambda: _duration(sleep, 0.1) > 0.04)
                slept = thread.submit(_duration, sleep, _LONG)
                waitlist.notify(_KEY, "a")
                assert slept.result() < _LONG / 2

    def test_a_full_list_refuses(self, waitlist: Waitlist) -> None:
        parked = [waitlist.park(_KEY, id, b"", due=_LONG, room=2) for id in "abc"]
        assert parked == [True, True, False]
        assert waitlist.length(_KEY) == 2

    def test_entries_are_found_by_id_and_by_due_time(self, waitlist: Waitlist) -> None:
        for id, due in ("a0", _LONG), ("af", 0), ("b0", _LONG):
            waitlist.park(_KEY, id, b"", due=due, room=9)
        assert {entry.id for entry in waitlist.find(_KEY, "a")} == {"a0", "af"}
        assert [entry.id for entry in waitlist.find(_KEY, "b0")] == ["b0"]
        assert [entry.id for entry in waitlist.due(_KEY, 9)] == ["af"]

    def test_only_lists_with_entries_are_named(self, waitlist: Waitlist) -> None:
        names = {Name("job", "other"), *map(Name, _AWKWARD)}
        for name in names:
            waitlist.park(name, "a", b"", due=_LONG, room=9)
        assert set(waitlist.names()) == names
        assert len(waitlist.names(1)) == 1
        for name in [*names, _KEY]:
            waitlist.remove(name, "a")
        assert waitlist.names() == waitlist.names(1) == []

    def test_many_lists_are_counted_in_the_order_asked(self, waitlist: Waitlist) -> None:
        names = [Name(f"key{length}") for length in range(8)]
        for length, name in enumerate(names):
            for id in range(length):
                waitlist.park(name, str(id), b"", due=_LONG, room=9)
        assert waitlist.lengths(names) == list(range(8))
        assert waitlist.lengths([]) == []

    def test_leases_know_whether_anyone_waits(self, backend: Backend, waitlist: Waitlist) -> None:
        waitlist.park(_KEY, "a", b"", due=_LONG, room=9)
        assert backend.acquire(_KEY, Claim("w", _LONG)).fence
        assert backend.release(_KEY, "w").waiting
        assert backend.acquire(_KEY, Claim("x", _LONG, fair=True)).fence is None
        assert backend.acquire(_KEY, Claim("y", _LONG)).fence
        assert backend.release(_KEY, "y").waiting
        waitlist.remove(_KEY, "a")
        assert backend.acquire(_KEY, Claim("x", _LONG, fair=True)).fence
        assert not backend.release(_KEY, "x").waiting
