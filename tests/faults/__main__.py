"""Runs real workers under faults, and judges what they did. See docs/fault-run.md."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.faults import faults, long, sabotage
from tests.faults.brokers import BROKERS
from tests.faults.checker import RULES, judge
from tests.faults.checker.history import History
from tests.faults.checker.manual import Allowance
from tests.faults.run import Run
from tests.faults.stores import STORES
from tests.faults.terms import ONE_KEY_LOADS

POOLS = ("prefork", "threads", "gevent", "solo")
_SHOWN = 5


def parse(arguments):
    parser = argparse.ArgumentParser("python -m tests.faults", description=__doc__)
    add = parser.add_argument
    add("--all", action="store_true", help="the long run. It reads only --seed and --folder")
    add("--store", choices=STORES, default="redis")
    add("--broker", choices=BROKERS, default="redis")
    add("--pool", choices=POOLS, nargs="+", default=["prefork"], help="the workers take turns")
    loads = "mixed", "ordered", "metered", "duplicates", *ONE_KEY_LOADS
    add("--load", choices=loads, default="mixed")
    add("--seed", type=int, default=1)
    add("--tasks", type=int, default=1000, help="the least number of calls")
    add("--faults", type=int, default=14)
    add("--rate", type=int, default=50, help="calls a second")
    add("--distance", type=float, default=50, metavar="MS", help="the longest round trip")
    add("--only", action="append", metavar="FAULT", help="a kind of fault to keep to")
    add("--sabotage", choices=sabotage.BUILDS, help="break the library in the workers")
    add("--mark-lifetime", type=float, default=30, metavar="SECONDS")
    add("--folder", help="where to make a folder for the journal and the logs, and keep it")
    add("--explain", action="store_true", help="list every breach, and every excused event")
    terms = parser.parse_args(arguments)
    if min(terms.tasks, terms.rate, terms.mark_lifetime) <= 0 or terms.faults < 0:
        parser.error("--tasks, --rate and --mark-lifetime must be above 0, and --faults 0 or more")
    if not 0 <= terms.distance <= 200:
        parser.error("--distance must be from 0 to 200")
    if terms.load != "mixed" and not STORES[terms.store].parking:
        parser.error(f"{terms.store} has no line, so it takes only the mixed load")
    kinds = [*faults.KINDS, STORES[terms.store].fault]
    if not set(terms.only or ()) <= set(kinds):
        parser.error(f"on {terms.store}, --only takes {', '.join(kinds)}")
    return terms


def report(history, verdict, explain=False):
    def tally(things):
        counts = Counter(things)
        parts = ", ".join(f"{thing} {count}" for thing, count in sorted(counts.items()))
        return f"{counts.total()} ({parts})" if counts else "0"

    yield f"calls: {len(history.calls)}, of which {len(history.deduplicated)} de-duplicated"
    yield f"tasks: {len(history.tasks)}"
    direct = sum(run.delivery.direct for run in history.runs)
    yield f"runs: {len(history.runs)}, of which {direct} started directly"
    yield f"final states: {tally(task.outcome for task in history.tasks.values())}"
    yield f"faults: {tally(fault.kind for fault in history.faults)}"
    longest = max((sum(waiting.values()) for *_, waiting in history.backlogs), default=0)
    yield f"readings of the backlog: {len(history.backlogs)}, of up to {longest} calls"
    yield f"writes stopped by the fence: {sum(len(run.refused) for run in history.runs)}"
    for allowance in Allowance:
        if excuses := [x for x in verdict.excuses if x.allowance is allowance]:
            yield f"excused, {allowance.what}: {tally(x.fault.kind for x in excuses)}"
            yield f'  {allowance.page}: "{allowance.sentence}"'
            yield from (f"  {x.subject}, after {x.fault}" for x in excuses if explain)
    for rule in RULES:
        breaches = [breach.text for breach in verdict.breaches if breach.rule == rule]
        yield f"rule {rule}: {f'BROKEN ({len(breaches)})' if breaches else 'kept'}"
        yield from (f"  {text}" for text in breaches[: None if explain else _SHOWN])


def run_once(terms, folder):
    history = History(Run(terms, folder)())
    verdict = judge(history)
    print(*report(history, verdict, terms.explain), sep="\n")
    return not verdict.breaches


def main(arguments=None):
    terms, began = parse(arguments), time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="dlock-faults-", dir=terms.folder)).resolve()
    print(f"seed {terms.seed}, journal and logs in {folder}", flush=True)
    passed = long.run(folder, terms.seed) if terms.all else run_once(terms, folder)
    print(f"seconds: {time.monotonic() - began:.0f}")
    print(f"verdict: {'PASS' if passed else 'FAIL'}")
    if passed and not terms.folder:
        shutil.rmtree(folder)
    return 0 if passed else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    sys.exit(main())
