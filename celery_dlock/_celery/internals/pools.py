"""Celery's pools, and the moment at which each gives a free slot to its next request."""

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from celery.concurrency.base import BasePool
from celery.worker import WorkController, state
from kombu.asynchronous import Hub
from kombu.asynchronous.semaphore import LaxBoundedSemaphore
from kombu.utils import functional

#: May hand one request to the pool, which then gets the free slot. Returns whether it did.
Offer = Callable[[], bool]


def kind_of(pool: BasePool) -> str:
    """The module of the Celery pool that it derives from. Importing them all would need gevent."""
    modules = (cls.__module__.rpartition(".") for cls in type(pool).__mro__)
    return next((name for package, _, name in modules if package == "celery.concurrency"), "")


def slots_of(pool: BasePool) -> int:
    """In older releases, gevent's ``num_processes`` counts only the busy greenlets."""
    return pool.limit if pool.is_green else pool.num_processes


def keep_greenlets_running() -> None:
    """While the worker waits to reconnect to its broker. Else no body could end or be interrupted.

    Under ``-P gevent``, kombu has imported `time.sleep` before that is patched.
    """
    vars(functional)["sleep"] = time.sleep


def after_each_event(hub: Hub, callback: Callable[[], object]) -> None:
    """With the solo pool, that is also after each request."""

    def tick() -> None:
        callback()
        state.maybe_shutdown()  # The loop would first poll, and run one more of the broker's.

    hub.on_tick.add(tick)


def semaphore_of(worker: WorkController) -> LaxBoundedSemaphore | None:
    """Where requests wait for a child process, if the worker has an event loop."""
    return worker.semaphore if worker.process_task == worker._process_task_sem else None


def offer_child_slots(
    semaphore: LaxBoundedSemaphore, hub: Hub, wanted: Callable[[], bool], offer: Offer
) -> None:
    """The offer is put off, since the pool frees a slot before it counts the request as ended."""
    pop = semaphore._pop_waiter

    def make_offer() -> None:
        semaphore.value = min(semaphore.value + 1, semaphore.initial_value)
        offer()
        if semaphore.value > 0 and semaphore._waiting:
            callback, args, kwargs = pop()
            semaphore.acquire(callback, *args, **kwargs)

    semaphore._pop_waiter = lambda: (hub.call_soon, (make_offer,), {}) if wanted() else pop()


def offer_thread_slots(pool: BasePool, offer: Offer) -> None:
    """A thread that has ended a job runs the offered one before it looks at the pool's queue."""

    def run_here(job: Callable[[], object]) -> tuple[object, Callable[[], object]]:
        return Future(), job

    pool.executor.submit = _offering(pool.executor.submit, run_here, offer)


def offer_green_slots(pool: BasePool, offer: Offer) -> None:
    """A greenlet that has ended a job keeps its slot while the offered one runs in a new one."""
    library = kind_of(pool)

    def spawn(job: Callable[[], object]) -> tuple[object, Callable[[], object]]:
        greenlet = sys.modules[library].spawn(job)
        return greenlet, greenlet.join if library == "gevent" else greenlet.wait

    pool._quick_put = _offering(pool._quick_put, spawn, offer)


def _offering(
    submit: Callable[[Callable[[], object]], object],
    begin: Callable[[Callable[[], object]], tuple[object, Callable[[], object]]],
    offer: Offer,
) -> Callable[..., object]:
    """``begin`` returns what the pool expects of ``submit``, and a function that ends the job."""
    slot = threading.local()

    def run(job: Callable[[], object]) -> object:
        result = job()
        begun: list[Callable[[], object]] = []
        slot.begun = begun
        try:
            while offer():
                while begun:
                    with suppress(Exception):  # The pools too keep a job's error to themselves.
                        begun.pop()()
        finally:
            del slot.begun
        return result

    def submit_or_begin(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        job = partial(function, *args, **kwargs)
        if not hasattr(slot, "begun"):
            return submit(partial(run, job))
        handle, finish = begin(job)
        slot.begun.append(finish)
        return handle

    return submit_or_begin
