"""Timers, whose functions wait for a store."""

import threading

from celery_dlock._base.timers import Timers
from celery_dlock._process.runtime import runtime
from tests.support.waiting import until


def test_timers_that_fall_behind_run_beside_each_other_on_a_few_threads():
    timers, answered, threads = Timers(runtime.clock), threading.Event(), []

    def ask():
        threads.append(threading.current_thread())
        answered.wait()

    def set_many():
        for number in range(30):
            timers.set(number, -1, ask)

    timers.set("first", 0, set_many)
    until(lambda: len(threads) == 8)
    answered.set()
    until(lambda: len(threads) == 30)
    assert len(set(threads)) == 8

    # Each timer now wakes all of them, and all but one find it gone.
    for count in range(31, 36):
        timers.set("later", 0, ask)
        until(lambda count=count: len(threads) == count)
    assert all(thread.is_alive() for thread in threads)
