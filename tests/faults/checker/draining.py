"""Rule 4: once the faults stop, every key drains within its bound and nothing stays behind."""

from collections import defaultdict
from math import inf

from tests.faults.checker.findings import Breach
from tests.faults.terms import BACK_OFF, SLACK, SWEEP, TTL, VISIBILITY_TIMEOUT


def idle_bound(misses):
    """For how long a key may stand idle while a task waits for it.

    The message may be with a dead worker until the broker takes it back, and then back off once.
    Or the key is kept for a woken message that was lost, until its turn ends and the sweep comes.
    """
    return max(VISIBILITY_TIMEOUT + 1 + BACK_OFF, TTL * 2**misses + SWEEP) + SLACK


def check(history):
    runs, misses = defaultdict(list), defaultdict(int)
    for task in history.tasks.values():
        for key in task.keys:
            runs[key] += task.runs
            misses[key] = max([misses[key], task.misses])
    for task in history.tasks.values():
        handled = [delivery.began for delivery in task.deliveries if delivery.began < inf]
        if handled and (task.puts or not task.parent):
            sent = task.puts[0].at if task.parent else task.call.at
            since, until = max(sent, history.calm), max(*handled, *(x.start for x in task.runs), 0)
            bound = idle_bound(max(misses[key] for key in task.keys))
            if until - since > bound:
                idle = _longest_idle([run for key in task.keys for run in runs[key]], since, until)
                if idle > bound:
                    yield Breach(4, f"{task} waited {idle:.0f} s for idle keys, over {bound:.0f} s")
    for leftover in history.leftovers:
        yield Breach(4, f"{leftover} stayed")


def _longest_idle(runs, since, until):
    longest = 0
    for run in sorted(runs, key=lambda run: run.start):
        longest = max(longest, min(run.start, until) - since)
        since = max(since, run.last_seen)
    return max(longest, until - since)
