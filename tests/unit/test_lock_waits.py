"""Many locks that wait for one key: in one process, and in several."""

import asyncio
import multiprocessing
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from celery_dlock import AsyncLock, BackendUnavailable, Lock
from celery_dlock._admission.sweep import Sweep
from celery_dlock._celery.locking import locking_of
from celery_dlock.backends import Name, open_backend
from celery_dlock.backends._step import Put
from tests.support import lines
from tests.support.waiting import until
from tests.unit.helpers import define, held_elsewhere, is_free

FORK = multiprocessing.get_context("fork")


class Counted:
    """A memory store, and the requests that it has had."""

    def __init__(self):
        self.backend, self.steps, self.is_away = open_backend("memory://"), [], False
        self._apply, self.backend._apply = self.backend._apply, self._count

    def _count(self, step):
        if self.is_away:
            raise BackendUnavailable("away")
        self.steps.append(step)
        return self._apply(step)

    def waiters(self):
        return sum(load for _, load in self.backend.names(["@waiters"]))

    def signs_of_life(self, since):
        changes = (x for step in self.steps[since:] for each in step.batches for x in each.changes)
        return sum(isinstance(x, Put) and x.name.facet == "listening" for x in changes)


def in_threads(count, **options):
    def use():
        with Lock("k", **options):
            pass

    with ThreadPoolExecutor(count) as threads:
        return [each.exception() for each in [threads.submit(use) for _ in range(count)]]


def in_coroutines(count, **options):
    async def use():
        async with AsyncLock("k", **options):
            pass

    async def all_of_them():
        return await asyncio.gather(*(use() for _ in range(count)), return_exceptions=True)

    return asyncio.run(all_of_them())


@pytest.mark.parametrize(
    ("wait", "count", "shared"),
    [(in_coroutines, 400, False), (in_coroutines, 100, True), (in_threads, 100, False)],
)
def test_a_waiter_makes_a_few_requests_however_long_the_line_and_the_wait(wait, count, shared):
    store = Counted()
    with ThreadPoolExecutor(1) as other, held_elsewhere("k", backend=store.backend):
        ended = other.submit(wait, count, backend=store.backend, shared=shared)
        until(lambda: store.waiters() == count)
        joined = len(store.steps)
        until(lambda: store.signs_of_life(joined) >= 2)
        idle = len(store.steps) - joined
    assert ended.result() == [None] * count
    assert idle < 50
    assert len(store.steps) < 7 * count


@pytest.mark.parametrize("wait", [in_coroutines, in_threads])
def test_followers_time_out_by_themselves(wait):
    store = Counted()
    with ThreadPoolExecutor(1) as other, held_elsewhere("k", backend=store.backend):
        patient = other.submit(in_threads, 1, backend=store.backend)
        until(store.waiters)
        errors = wait(20, backend=store.backend, wait=0.1)
        assert ({type(x).__name__ for x in errors}, store.waiters()) == ({"LockTimeout"}, 1)
    assert patient.result() == [None]


@pytest.mark.parametrize("wait", [in_coroutines, in_threads])
def test_followers_learn_of_an_outage(wait):
    store = Counted()
    with ThreadPoolExecutor(1) as other, held_elsewhere("k", backend=store.backend):
        ended = other.submit(wait, 20, backend=store.backend)
        until(lambda: store.waiters() == 20)
        store.is_away = True
        assert {type(error) for error in ended.result(60)} == {BackendUnavailable}
        store.is_away = False


@pytest.mark.parametrize("wait", [in_coroutines, in_threads])
def test_a_long_sweep_costs_a_waiter_neither_its_place_nor_its_turn(wait, monkeypatch):
    store, sweeping, may_end = Counted(), threading.Event(), threading.Event()
    monkeypatch.setattr(Sweep, "run", lambda _: (sweeping.set(), may_end.wait()))
    with ThreadPoolExecutor(1) as other, ExitStack() as afterwards:
        afterwards.callback(may_end.set)
        with held_elsewhere("k", backend=store.backend):
            ended = other.submit(wait, 1, backend=store.backend)
            until(sweeping.is_set)
            began = len(store.steps)
            until(lambda: store.signs_of_life(began), what=lambda: "a sign of life")
        assert ended.result(60) == [None]


def test_waiting_readers_of_one_process_hold_the_key_together():
    backend, inside = open_backend("memory://"), threading.Barrier(3, timeout=60)

    def read():
        with Lock("k", backend=backend, shared=True):
            inside.wait()

    with ThreadPoolExecutor(4) as threads:
        with Lock("k", backend=backend):
            readers = [threads.submit(read) for _ in range(3)]
            until(lambda: len(lines.waiting(backend, "k")) == 3)
        assert [each.result() for each in readers] == [None] * 3


def test_a_nested_lock_gets_a_key_that_is_kept_idle_for_a_call_that_needs_the_outer_one(app):
    both = define(app, lock_key=["a", "b"], on_conflict="queue", lock_max_wait=60)
    backend = locking_of(both).store.backend
    with ThreadPoolExecutor(1) as other, Lock("b"):
        with held_elsewhere("a"):
            call = other.submit(both, 1)
            until(lambda: lines.waiting(backend, "a"))
        assert not is_free("a", shared=True)
        with Lock("a", wait=30):
            assert not call.done()
    assert call.result() == 1


class Processes:
    """Each takes a `Lock` on the key, and holds it until it is told to leave."""

    def __init__(self, url, folder):
        self.key, self._folder = secrets.token_hex(4), folder
        self.backend, self.started = open_backend(url), {}
        (folder / "journal").touch()

    def start(self, name, *, inside=None, stays=False, timeout=-1, **options):
        """Returns once it is in line, or has got further."""
        arguments = name, inside, stays, timeout, options
        process = self.started[name] = FORK.Process(target=self._run, args=arguments)
        before = self.in_line()
        process.start()
        until(lambda: self.in_line() - before or name in self.journal or not process.is_alive())
        return process

    def in_line(self):
        return {waiter.id for waiter in lines.waiting(self.backend, self.key)}

    @property
    def journal(self):
        return (self._folder / "journal").read_text().split()

    def let_go(self, name):
        (self._folder / name).touch()

    def finish(self):
        until(lambda: not any(each.is_alive() for each in self.started.values()))
        assert (self.in_line(), self.backend.inspect(Name(self.key))) == (set(), [])
        return self.journal

    def _run(self, name, inside, stays, timeout, options):
        with ExitStack() as stack:
            if inside:
                stack.enter_context(Lock(self.key + inside, backend=self.backend))
            acquired = (lock := Lock(self.key, backend=self.backend, **options)).acquire(
                True, timeout
            )
            with (self._folder / "journal").open("a") as journal:
                journal.write(f"{name}\n" if acquired else f"{name}-timed-out\n")
            if stays:
                until((self._folder / name).exists)
            if acquired:
                lock.release()


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=pytest.mark.server)])
def processes(request, tmp_path):
    is_file = request.param == "sqlite"
    url = f"sqlite:///{tmp_path}/db" if is_file else request.getfixturevalue("redis_server").url
    yield (processes := Processes(url, tmp_path))
    for process in processes.started.values():
        process.kill()
        process.join()


def test_processes_go_in_order_past_one_that_timed_out_and_one_that_was_killed(processes):
    processes.start("holder", stays=True)
    processes.start("first")
    processes.start("killed").kill()
    processes.start("impatient", timeout=0.3).join()
    processes.start("nested", inside="other")
    processes.start("last")
    processes.let_go("holder")
    assert processes.finish() == ["holder", "impatient-timed-out", "first", "nested", "last"]


def test_a_killed_holder_s_key_goes_to_the_next_process(processes):
    holder = processes.start("holder", stays=True, ttl=1)
    processes.start("next")
    holder.kill()
    assert processes.finish() == ["holder", "next"]


def test_readers_of_several_processes_share_and_do_not_pass_a_writer(processes):
    processes.start("r1", stays=True, shared=True)
    processes.start("writer")
    for name in "r2", "r3":
        processes.start(name, stays=True, shared=True)
    assert processes.journal == ["r1"]
    processes.let_go("r1")
    until(lambda: len(processes.journal) == 4)
    for name in "r2", "r3":
        processes.let_go(name)
    assert processes.finish()[:2] == ["r1", "writer"]


def test_a_limit_admits_that_many_processes_in_order(processes):
    for name in "abcd":
        processes.start(name, stays=True, limit=2)
    for leaving, inside in ("b", "ab"), ("a", "abc"), ("c", "abcd"):
        until(lambda inside=inside: len(processes.journal) >= len(inside))
        assert processes.journal == list(inside)
        processes.let_go(leaving)
    processes.let_go("d")
    processes.finish()
