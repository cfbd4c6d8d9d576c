"""The tests of leases."""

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
from celery_dlock.backends._stepping import StepBackend
from celery_dlock.backends.suite._shared import AWKWARD, KEY, LONG, Fixtures, until


def _owners(backend: Backend, name: Name = KEY) -> list[str]:
    return [tenure.owner for tenure in backend.inspect(name)]


def _add_to_counter(backend: Backend, counter: Path) -> None:
    for _ in range(10):
        claim = Claim(secrets.token_hex(), LONG)
        while (fence := backend.acquire(KEY, claim).fence) is None:
            time.sleep(0.005)
        total, last_fence = map(int, counter.read_text().split())
        assert fence > last_fence
        time.sleep(0.001)
        counter.write_text(f"{total + 1} {fence}")
        assert backend.release(KEY, claim.owner).held


class BackendSuite(Fixtures):
    """The lease contract."""

    @pytest.fixture
    def brief(self, backend: Backend) -> float:
        return max(backend.min_ttl, 1.0)

    @pytest.fixture
    def spawn(self) -> Callable[..., BaseProcess | Thread]:
        """The class that runs another client. By default it is a forked process."""
        return multiprocessing.get_context("fork").Process

    def test_a_second_owner_is_refused_and_told_of_the_first(self, backend: Backend) -> None:
        assert backend.acquire(KEY, Claim("a", LONG, info='{"is": "a"}')).fence
        answer = backend.acquire(KEY, Claim("b", LONG))
        (holder,) = answer.holders
        assert answer.fence is None
        assert (holder.owner, holder.info) == ("a", '{"is": "a"}')
        assert (holder.running, holder.renewed) == (True, False)
        assert LONG - 30 < holder.remaining < LONG + 3
        assert abs(holder.since - time.time()) < 30

    def test_a_limit_admits_that_many(self, backend: Backend) -> None:
        fences = [backend.acquire(KEY, Claim(owner, LONG, limit=3)).fence for owner in "abcd"]
        assert [fence is not None for fence in fences] == [True, True, True, False]
        backend.release(KEY, "b")
        assert backend.acquire(KEY, Claim("e", LONG, limit=3)).fence
        assert _owners(backend) == ["a", "c", "e"]

    def test_racing_threads_never_pass_the_limit(self, backend: Backend) -> None:
        def race(owner: int) -> bool:
            return backend.acquire(KEY, Claim(str(owner), LONG, limit=2)).fence is not None

        with ThreadPoolExecutor(8) as threads:
            acquired = sum(threads.map(race, range(24)))
        assert acquired == len(_owners(backend)) <= 2

    def test_a_lease_lasts_its_ttl_and_then_ends(self, backend: Backend, brief: float) -> None:
        started = time.monotonic()
        first = backend.acquire(KEY, Claim("a", brief)).fence
        until(lambda: backend.acquire(KEY, Claim("b", LONG)).fence)
        assert time.monotonic() - started > brief * 0.99
        assert backend.renew([(KEY, "a", LONG)], LONG) == [False]
        assert not backend.release(KEY, "a").held
        assert _owners(backend) == ["b"]
        assert (backend.acquire(KEY, Claim("b", LONG)).fence or 0) > (first or 0) > 0

    def test_renewal_extends_but_never_shortens_or_creates(self, backend: Backend) -> None:
        backend.acquire(KEY, Claim("a", LONG))
        leases = [(KEY, "a", 600.0), (KEY, "b", 600.0), (Name("other"), "a", 600.0)]
        assert backend.renew(leases, LONG) == [True, False, False]
        assert backend.renew([(KEY, "a", LONG)], LONG) == [True]
        (holder,) = backend.inspect(KEY)
        assert holder.renewed
        assert holder.remaining > 500
        assert backend.inspect(Name("other")) == []

    def test_only_the_owner_releases(self, backend: Backend) -> None:
        backend.acquire(KEY, Claim("a", LONG))
        assert not backend.release(KEY, "b").held
        assert _owners(backend) == ["a"]
        assert backend.release(KEY, "a").held
        assert backend.renew([(KEY, "a", LONG)], LONG) == [False]
        assert list(backend.scan()) == []

    def test_the_fence_rises_with_every_grant(self, backend: Backend) -> None:
        fences = []
        for owner in "abcdefghij":
            fences.append(backend.acquire(KEY, Claim(owner, LONG)).fence or 0)
            backend.release(KEY, owner)
            backend.purge()
        assert fences == sorted(set(fences))

    def test_asking_again_after_a_lost_reply_gives_the_same_grant(self, backend: Backend) -> None:
        claim = Claim("a", LONG, limit=2, tag="t")
        first, second = backend.acquire(KEY, claim), backend.acquire(KEY, claim)
        assert (first.repeated, second.repeated) == (False, True)
        assert first.fence == second.fence
        assert _owners(backend) == ["a"]

    def test_a_claim_replaces_only_the_owner_that_it_names(self, backend: Backend) -> None:
        backend.acquire(KEY, Claim("a", LONG))
        assert backend.acquire(KEY, Claim("b", LONG, replacing="x")).fence is None
        assert backend.acquire(KEY, Claim("b", LONG, replacing="a")).fence
        assert _owners(backend) == ["b"]

    def test_a_hold_outlasts_release_unless_it_is_dropped(self, backend: Backend) -> None:
        backend.acquire(KEY, Claim("a", LONG, hold=LONG, tag="t"))
        assert backend.release(KEY, "a").held
        (resting,) = backend.acquire(KEY, Claim("b", LONG)).holders
        assert (resting.owner, resting.running) == ("a", False)
        assert backend.renew([(KEY, "a", LONG)], LONG) == [False]
        assert backend.acquire(KEY, Claim("b", LONG, hold=LONG, tag="t", replacing="a")).fence
        backend.release(KEY, "b", keep_hold=False)
        assert backend.inspect(KEY) == []

    def test_a_hold_outlasts_expiry(self, backend: Backend, brief: float) -> None:
        backend.acquire(KEY, Claim("a", brief, hold=LONG))
        until(lambda: [tenure.running for tenure in backend.inspect(KEY)] == [False])
        backend.purge()
        assert backend.acquire(KEY, Claim("b", LONG)).fence is None

    def test_a_tag_runs_once_and_its_holder_learns_of_the_contest(self, backend: Backend) -> None:
        if isinstance(backend, StepBackend):
            pytest.skip("a store with steps ignores tags")
        backend.acquire(KEY, Claim("a", LONG, limit=3, tag="t"))
        backend.acquire(KEY, Claim("b", LONG, limit=3, tag="u"))
        refused = backend.acquire(KEY, Claim("c", LONG, limit=3, tag="t"))
        assert refused.fence is None
        assert {holder.owner: holder.tag for holder in refused.holders}["a"] == "t"
        assert not backend.release(KEY, "b", unless_contested=True).kept
        assert backend.release(KEY, "a", unless_contested=True).kept
        assert _owners(backend) == ["a"]
        assert backend.release(KEY, "a").held

    def test_acquire_reads_a_second_facet(self, backend: Backend) -> None:
        backend.acquire(Name(KEY.key, "note.1"), Claim("n", LONG))
        for owner, acquired in ("a", True), ("b", False):
            answer = backend.acquire(KEY, Claim(owner, LONG), also="note.1")
            assert (answer.fence is not None) == acquired
            assert [tenure.owner for tenure in answer.also] == ["n"]
        assert not backend.acquire(KEY, Claim("c", LONG), also="note.2").also

    def test_any_text_is_a_key_of_its_own(self, backend: Backend) -> None:
        names = [Name(key) for key in AWKWARD]
        assert all(backend.acquire(n, Claim(str(i), LONG)).fence for i, n in enumerate(names))
        listed = {name: tenures[0].owner for name, tenures in backend.scan()}
        assert listed == {name: str(i) for i, name in enumerate(names)}

    def test_prefixes_keep_apps_apart(self, url: str, options: dict[str, object]) -> None:
        stem = secrets.token_hex(4)
        apps = [open_backend(url, options, stem + end) for end in ("", "*", "a", "A", "/a", "{}")]
        assert all(app.acquire(KEY, Claim("a", LONG)).repeated is False for app in apps)
        assert all([name for name, _ in app.scan()] == [KEY] for app in apps)

    def test_eight_clients_lose_no_update(
        self, backend: Backend, spawn: Callable[..., BaseProcess | Thread], tmp_path: Path
    ) -> None:
        counter = tmp_path / "counter"
        counter.write_text("0 0")
        backend.acquire(Name("parent"), Claim("a", LONG))  # They inherit a used connection.
        clients = [spawn(target=_add_to_counter, args=(backend, counter)) for _ in range(8)]
        for client in clients:
            client.start()
        for client in clients:
            client.join()
        assert counter.read_text().split()[0] == "80"
        assert backend.release(Name("parent"), "a").held
