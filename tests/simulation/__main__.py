"""``python -m tests.simulation --help``"""

import argparse
import gc
import itertools
import signal
import sys
import time
from collections import Counter
from contextlib import suppress

from tests.simulation import seeds, small
from tests.simulation.scheduler import Violation
from tests.simulation.tracing import Printer
from tests.simulation.world import Stage


def _arguments():
    parser = argparse.ArgumentParser(
        "python -m tests.simulation", description="See its manual page."
    )
    add = parser.add_argument
    add("--calls", type=int, default=1_000_000, help="play seeds until there were so many calls")
    add("--faults", type=int, default=10_000, help="and so many faults")
    add("--first-seed", type=int, default=0)
    add("--explore", nargs=2, type=int, metavar=("FAULTS", "PREEMPTIONS"), help="small cases")
    add("--cases", nargs="+", choices=small.CASES, default=small.CASES, metavar="CASE")
    add(
        "--replay", nargs="+", metavar="WORD", help="a seed, or a case and a plan; prints each step"
    )
    return parser.parse_args()


def _by_seed(stage, options):
    totals, faults, failures = Counter(), Counter(), 0
    with suppress(KeyboardInterrupt):
        for seed in itertools.count(options.first_seed):
            if totals["calls"] >= options.calls and faults.total() >= options.faults:
                break
            try:
                seeds.play(stage, seed)
            except Violation as violation:
                print(violation, flush=True)
                failures += 1
            world = stage.world
            totals.update(seeds=1, calls=len(world.calls), steps=world.steps)
            faults.update(fault.value for _, fault in world.faults)
    print(", ".join(f"{count:,} {what}" for what, count in totals.items()))
    print(f"{faults.total():,} faults:", ", ".join(f"{n:,} {x}" for x, n in faults.most_common()))
    print(f"{failures} violations")
    return failures > 0 or totals["calls"] < options.calls


def _explore(stage, options):
    faults, preemptions = options.explore
    for name in options.cases:
        runs = small.explore(stage, name, faults=faults, preemptions=preemptions)
        print(f"{name}: {runs:,} runs", flush=True)


def _replay(stage, options):
    first, *plan = options.replay
    if first in small.CASES:
        small.play(stage, first, small.read_plan(plan), Printer())
    else:
        seeds.play(stage, int(first), Printer())


def main():
    options, began = _arguments(), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    action = _replay if options.replay else _explore if options.explore else _by_seed
    with Stage().installed() as stage:
        gc.freeze()
        gc.set_threshold(50_000)
        try:
            failed = action(stage, options)
        except Violation as violation:
            print(violation)
            failed = True
    print(f"{time.process_time():.0f} s of CPU, in {time.monotonic() - began:.0f} s")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
