"""Read by mypy, not run. An ignore that is not needed is an error, so wrong uses stay wrong."""

from datetime import timedelta

from celery.canvas import Signature
from typing_extensions import assert_type

from celery_dlock import (
    AsyncLock,
    DuplicateTask,
    Holder,
    Lease,
    Lock,
    SingletonTask,
    current_lease,
    dedupe_beat,
    exclusive,
)
from celery_dlock.backends import Backend, open_backend
from celery_dlock.signals import Event

backend = assert_type(open_backend("memory://"), Backend)
lock = Lock("key", backend=backend, ttl=timedelta(seconds=5), wait=1.5)
with lock as lease:
    assert_type(lease, Lease)
    assert_type(lease.fence, int)
    assert_type(lease.fences, dict[str, int])
    assert_type(lease.lost, bool)
    lease.lost = False  # type: ignore[misc]
assert_type(lock.acquire(blocking=False), bool)
assert_type(lock.holders(), list[Holder])
assert_type(current_lease().key, str)
dedupe_beat("proj")  # type: ignore[arg-type]
Lock(7)  # type: ignore[arg-type]
Lock("key", "redis://")  # type: ignore[call-arg]


async def use_in_a_loop(lock: AsyncLock) -> None:
    async with lock as lease:
        assert_type(lease, Lease)
    assert_type(await lock.acquire(timeout=1), bool)
    assert_type(await lock.holders(), list[Holder])
    await lock.release()


def use(task: SingletonTask, error: DuplicateTask, event: Event) -> None:
    assert_type(task.lease, Lease)
    assert_type(task.keys_for(1, b=2), list[str])
    assert_type(task.holders(1)[0].task_id, str | None)
    assert_type(error.holder, Holder | None)
    assert_type(event.seconds, float)
    task.apply_async((1,), on_conflict=3)  # type: ignore[arg-type]


def lock_a_workflow(workflow: Signature[int]) -> None:
    exclusive(workflow, "key", on_conflict="queue", max_idle=timedelta(hours=2)).delay()
    exclusive(workflow, "key", "queue")  # type: ignore[call-arg]
