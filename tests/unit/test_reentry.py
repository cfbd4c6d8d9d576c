"""Acquiring a key again never gives more than is held."""

import asyncio

import pytest

from celery_dlock import AsyncLock, ConfigurationError, Lock, Shared, Slots
from tests.unit.helpers import define, is_free

WAYS = {"alone": {}, "of 2": {"limit": 2}, "of 3": {"limit": 3}, "reader": {"shared": True}}
NEEDS = {"of 2": Slots("k", 2), "of 3": Slots("k", 3), "reader": Shared("k")}
ENTERS = {"alone": WAYS, "of 2": ["of 2", "of 3"], "of 3": ["of 3"], "reader": ["reader"]}


def in_a_lock(app, way, body):
    with Lock("k", wait=0, **WAYS[way]):
        return body()


def in_a_task(app, way, body):
    alone = {"lock_key": "k", "on_conflict": "raise"}
    options = {"lock_key": [], "lock_needs": [NEEDS[way]]} if way in NEEDS else alone
    return define(app, lambda: body(), **options)()


@pytest.mark.parametrize("inner", [in_a_lock, in_a_task])
@pytest.mark.parametrize("outer", [in_a_lock, in_a_task])
@pytest.mark.parametrize("held", WAYS)
def test_a_thread_enters_only_what_it_has(app, held, outer, inner):
    def enters(way):
        try:
            return inner(app, way, lambda: True)
        except ConfigurationError:
            return False

    assert outer(app, held, lambda: list(filter(enters, WAYS))) == list(ENTERS[held])
    assert is_free("k")


@pytest.mark.parametrize("held", WAYS)
def test_an_asyncio_task_enters_only_what_it_has(app, held):
    async def enters(way):
        try:
            async with AsyncLock("k", wait=0, **WAYS[way]):
                return True
        except ConfigurationError:
            return False

    async def main():
        async with AsyncLock("k", **WAYS[held]):
            return [way for way in WAYS if await enters(way)]

    assert asyncio.run(main()) == list(ENTERS[held])


@pytest.mark.parametrize("inner", [in_a_lock, in_a_task])
def test_a_coroutine_does_not_enter_the_plain_lock_of_another(app, inner):
    async def enter():
        return inner(app, "alone", lambda: True)

    async def main():
        with Lock("k"):
            assert await enter()
            with pytest.raises(ConfigurationError, match="another coroutine"):
                await asyncio.create_task(enter())

    asyncio.run(main())
    with Lock("k"):
        assert asyncio.run(enter())


def test_a_coroutine_does_not_wait_for_ever_for_the_task_that_runs_it(app):
    async def enter():
        assert not await AsyncLock("k").acquire(blocking=False)
        await AsyncLock("k").acquire()

    with pytest.raises(ConfigurationError, match="wait for ever"):
        in_a_task(app, "alone", lambda: asyncio.run(enter()))
    assert is_free("k")
