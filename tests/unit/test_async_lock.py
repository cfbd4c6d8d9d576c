import asyncio
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from itertools import count

import pytest

from celery_dlock import (
    AsyncLock,
    BackendUnavailable,
    ConfigurationError,
    Lock,
    LockLost,
    LockNotHeld,
    LockTimeout,
    pause,
    testing,
)
from celery_dlock._core.header import Header
from celery_dlock._process.runtime import runtime
from celery_dlock.backends import Name, open_backend
from tests.support import lines
from tests.support.proxy import Proxy
from tests.support.waiting import until
from tests.unit.helpers import define, held_elsewhere, is_free

dlock = testing.dlock


def in_a_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


async def soon(condition):
    for _ in range(6000):
        if condition():
            return
        await asyncio.sleep(0.01)
    raise AssertionError(f"waited for {condition}")


async def use(key="k", act=lambda: None, **options):
    async with AsyncLock(key, **options):
        act()


def waiting(backend, key="k"):
    return len(lines.waiting(backend, key))


@pytest.fixture
def backend():
    return open_backend("memory://")


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=pytest.mark.server)])
def store(request, tmp_path):
    if request.param == "sqlite":
        return open_backend(f"sqlite:///{tmp_path}/db")
    return open_backend(request.getfixturevalue("redis_server").url, prefix=tmp_path.name)


@in_a_loop
async def test_the_owner_is_the_asyncio_task(app):
    lock = AsyncLock("k")

    async def stranger():
        assert not lock.acquired
        with pytest.raises(LockNotHeld):
            await lock.release()
        return await lock.acquire(blocking=False)

    async with lock as outer:
        async with AsyncLock("k", wait=0) as inner:
            assert inner.fence == outer.fence
        assert (lock.acquired, is_free("k"), len(await lock.holders())) == (True, False, 1)
        assert await asyncio.create_task(stranger()) is False
        assert await asyncio.create_task(lock.acquire(timeout=0.02)) is False
        with pytest.raises(LockTimeout, match="held by a Lock"):
            await asyncio.create_task(use(wait="0.02"))
    assert (lock.acquired, is_free("k")) == (False, True)


@in_a_loop
async def test_wait_for_and_shield_act_for_their_caller(app):
    lock = AsyncLock("k")
    assert await asyncio.wait_for(lock.acquire(), 60)
    assert (lock.acquired, is_free("k")) == (True, False)
    await asyncio.shield(lock.release())
    assert is_free("k")


@in_a_loop
async def test_re_entry_knows_another_spelling_of_the_store(tmp_path):
    async with AsyncLock("k", backend=f"sqlite:///{tmp_path}/db") as outer:
        async with AsyncLock("k", backend=f"SQLite:///{tmp_path}/./db", wait=0) as inner:
            assert inner.fence == outer.fence
        outer.check()


@in_a_loop
async def test_readers_share_and_a_limit_admits_that_many(backend):
    inside, leave = [], asyncio.Event()

    async def stay(key, **options):
        async with AsyncLock(key, backend=backend, **options):
            inside.append(key)
            await leave.wait()

    with held_elsewhere("read", backend=backend):
        tasks = [asyncio.create_task(stay("read", shared=True)) for _ in range(4)]
        tasks += [asyncio.create_task(stay("two", limit=2)) for _ in range(3)]
        await soon(lambda: (waiting(backend, "read"), waiting(backend, "two")) == (4, 1))
    await soon(lambda: sorted(inside) == ["read"] * 4 + ["two"] * 2)
    leave.set()
    await asyncio.gather(*tasks)


@in_a_loop
async def test_coroutines_and_threads_stand_in_one_line(store):
    order, waiters = [], []

    def in_a_thread(n):
        with Lock("k", backend=store):
            order.append(n)

    with held_elsewhere("k", backend=store):
        for n in range(6):
            coroutine = (
                asyncio.to_thread(in_a_thread, n)
                if n % 3 == 1
                else use(act=lambda n=n: order.append(n), backend=store)
            )
            waiters.append(asyncio.create_task(coroutine))
            await soon(lambda: waiting(store) == len(waiters))
    await asyncio.gather(*waiters)
    assert order == list(range(6))


@pytest.mark.parametrize("keys", [1, 200])
@in_a_loop
async def test_many_waiters_need_few_threads(backend, keys):
    (no_executor := ThreadPoolExecutor()).shutdown()
    asyncio.get_running_loop().set_default_executor(no_executor)
    threads, counts = threading.active_count(), dict.fromkeys(map(str, range(keys)), 0)

    async def add(key):
        async with AsyncLock(key, backend=backend):
            before = counts[key]
            await asyncio.sleep(0)
            counts[key] = before + 1

    locks = [AsyncLock(key, backend=backend) for key in counts]
    for lock in locks:
        await lock.acquire()
    tasks = asyncio.gather(*(add(str(n % keys)) for n in range(200)))
    await soon(lambda: len(lines.stored(backend)) == 200)
    assert threading.active_count() <= threads + 16
    for lock in locks:
        await lock.release()
    await tasks
    assert sum(counts.values()) == 200


def before_each_request(backend, act):
    def trapped(apply, step):
        act()
        return apply(step)

    backend.apply = partial(trapped, backend.apply)


async def cancel_in(request, contended):
    """Returns whether there are that many requests."""
    backend, made, delivered = open_backend("memory://"), count(), threading.Event()
    loop, holder = asyncio.get_running_loop(), AsyncLock("k", backend=backend)

    def cancel():
        if threading.current_thread() is not threading.main_thread() and next(made) == request:
            loop.call_soon_threadsafe(task.cancel)
            loop.call_soon_threadsafe(loop.call_soon, delivered.set)
            delivered.wait()

    if contended:
        await holder.acquire()
    before_each_request(backend, cancel)
    task = asyncio.create_task(use(backend=backend, ttl=600))
    if contended:
        await soon(lambda: task.done() or waiting(backend))
        await holder.release()
    await asyncio.wait([task])
    await soon(lambda: not (backend.inspect(Name("k")) or waiting(backend)))
    return task.cancelled()


@pytest.mark.parametrize("contended", [False, True])
@in_a_loop
async def test_a_cancellation_during_any_request_leaves_nothing(contended):
    request = 0
    while await cancel_in(request, contended):
        request += 1
    assert request >= (6 if contended else 2)


@in_a_loop
async def test_a_timeout_leaves_the_line(store):
    with held_elsewhere("k", backend=store):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(AsyncLock("k", backend=store).acquire(), 0.1)
        await soon(lambda: not waiting(store))
    assert store.inspect(Name("k")) == []


@in_a_loop
async def test_a_task_that_ends_without_releasing_is_released(backend, caplog):
    async def forget():
        await AsyncLock("k", backend=backend, ttl=600).acquire()

    await (task := asyncio.create_task(forget()))
    await soon(lambda: not backend.inspect(Name("k")))
    assert task.done()
    assert [r.levelname for r in caplog.records if "without releasing" in r.message] == ["ERROR"]


@in_a_loop
async def test_so_is_one_that_ends_before_its_acquisition_does(backend, told):
    async def begin():
        await lock.acquire()
        await lock.release()
        return asyncio.create_task(lock.acquire())

    lock = AsyncLock("k", backend=backend, ttl=600)
    assert await (await (task := asyncio.create_task(begin())))
    await soon(lambda: not backend.inspect(Name("k")))
    assert (task.done(), "lost" in [event.kind for event in told]) == (True, True)


def test_a_loop_that_is_dropped_keeps_nothing(backend):
    async def stay():
        async with AsyncLock("k", backend=backend, ttl=600):
            await asyncio.Event().wait()

    loop = asyncio.new_event_loop()
    tasks = [loop.create_task(stay()) for _ in range(2)]
    loop.run_until_complete(soon(lambda: waiting(backend)))
    loop.close()
    del loop, tasks
    until(lambda: gc.collect() is None or not (backend.inspect(Name("k")) or waiting(backend)))


@pytest.mark.server
@in_a_loop
async def test_a_silent_store_fails_all_callers_soon_and_holds_up_no_other(redis_server, backend):
    with Proxy(redis_server.port) as proxy:
        proxy.silent = True
        silent = open_backend(f"redis://127.0.0.1:{proxy.port}", {"timeout": 0.6})
        tasks = [asyncio.create_task(use(backend=silent)) for _ in range(1000)]
        await use(backend=backend)
        assert not any(task.done() for task in tasks)
        await asyncio.wait(tasks, timeout=60)  # One after the other, they would take 150 s.
        assert {type(task.exception()) for task in tasks} == {BackendUnavailable}


@in_a_loop
async def test_reading_the_lease_never_asks_the_store(backend, monkeypatch):
    askers, unstuck = set(), threading.Event()

    def silent(*_):
        askers.add(threading.get_ident())
        if threading.current_thread() is not threading.main_thread():
            unstuck.wait()
        raise BackendUnavailable("silent")

    monkeypatch.setattr(backend, "renew", silent)
    async with AsyncLock("k", backend=backend, ttl=0.5) as lease:
        await soon(lambda: lease.lost)
        unstuck.set()
        with pytest.raises(LockLost, match="renewed in time"):
            await AsyncLock("k", backend=backend).acquire()
    assert threading.get_ident() not in askers


@in_a_loop
async def test_bad_arguments_are_refused():
    with pytest.raises(ConfigurationError, match="max_hold=0"):
        AsyncLock("k", max_hold=0)
    with pytest.raises(ConfigurationError, match="give a URL or a Backend"):
        AsyncLock("k", backend=7)
    with pytest.raises(ConfigurationError, match="nowhere"):
        await AsyncLock("k", backend="nowhere://").acquire()


@in_a_loop
async def test_under_the_fixture_only_a_wait_for_a_coroutine_takes_time(dlock):
    async def stay():
        async with AsyncLock("k", wait=30):
            await asyncio.sleep(0.02)

    began = time.monotonic()
    pause("k", 20)
    await asyncio.gather(stay(), stay(), stay())
    async with AsyncLock("k") as lease:
        dlock.lose()
        assert lease.lost
    with dlock.hold("k"), pytest.raises(LockTimeout):
        await use(wait=100)
    assert time.monotonic() - began < 100


@in_a_loop
async def test_a_plain_lock_in_a_loop_works_and_warns_once(app, caplog, monkeypatch):
    monkeypatch.setattr(runtime, "has_warned_of_loop", False)
    with Lock("k"), Lock("k"):
        assert not is_free("k")
    (record,) = caplog.records
    assert ("AsyncLock" in record.message, record.pathname) == (True, __file__)


@pytest.mark.parametrize(("ttl", "max_hold"), [(9, 10), (30, 1), (1, 100)])
def test_max_hold_ends_on_time(dlock, ttl, max_hold):
    with Lock("k", ttl=ttl, max_hold=max_hold) as lease:
        dlock.advance(max_hold - 0.03)
        assert not lease.lost
        dlock.advance(0.032)  # The store rounds up to milliseconds.
        with pytest.raises(LockLost, match="held for max_hold"):
            lease.check()
        assert is_free("k")


@in_a_loop
async def test_a_call_says_that_the_holder_sent_it_so_that_it_is_not_skipped(app):
    task = define(app, lock_key="k", on_conflict="skip")
    async with AsyncLock("k"):
        task.apply_async(queue="from-async")
    task.apply_async(queue="from-async")
    with app.connection() as connection, connection.SimpleQueue("from-async", no_ack=True) as queue:
        sent = [queue.get_nowait().headers for _ in range(2)]
    assert [Header.read(each, each["id"]).from_holder for each in sent] == [True, False]
