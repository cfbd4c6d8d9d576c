"""Runs three beats with skewed clocks, kills and freezes them, and judges what they sent."""

import argparse
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.faults.beats import checker
from tests.faults.beats.crew import Crew
from tests.faults.beats.terms import INTERVAL, START, STEPS, TTL
from tests.support.servers import Redis

SKEWS = {"slow": -10, "true": 0, "fast": 10}
ENTRIES = {"minute": ("plain", "*"), "same": ("unknown", "*"), "interval": ("plain", INTERVAL)}


def parse(arguments):
    parser = argparse.ArgumentParser("python -m tests.faults.beats", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1)
    add("--faults", type=int, default=20)
    add("--django", action="store_true", help="use django-celery-beat's scheduler")
    add("--sabotage", action="store_true", help="leave dedupe_beat out")
    return parser.parse_args(arguments)


def strike(crew, number, dice):
    """At a step of sending a tick, or at any moment. The beat is back when this returns."""
    before = len(crew.lines("fault"))
    if step := dice.choice([*STEPS, None]):
        crew.fault_at(number, dice.choice(list(ENTRIES)), step)
    else:
        time.sleep(dice.uniform(0, INTERVAL))
        crew.send(who := dice.choice(list(SKEWS)), number)
        crew.journal.write("fault", kind=number.name, beat=who)
    who = crew.until(lambda: crew.lines("fault")[before:])[0]["beat"]
    time.sleep(dice.uniform(TTL, 2 * TTL))
    if number == signal.SIGKILL:
        crew.restart(who)
        crew.wait_until_ready(who)
    else:
        crew.journal.write("fault", kind="thaw", beat=who)
        crew.send(who, signal.SIGCONT)


def run(crew, faults, dice):
    """Returns the breaches."""
    for who, skew in SKEWS.items():
        crew.beat(who, skew, embedded=who == "true")
    crew.start_clocks()
    for index in range(faults):
        strike(crew, (signal.SIGKILL, signal.SIGSTOP)[index % 2], dice)
    # The slowest beat has had its say on every minute but the last, so there must be two.
    last = max(int(crew.clock // 60) + 1, START // 60 + 2)
    crew.until(lambda: crew.clock > 60 * last + 20)
    end, struck = time.monotonic(), crew.lines("fault")
    minutes = range(START // 60 + 1, last)
    ticks = [x for x in crew.messages("interval") if x["at"] < end]
    breaches = [f"interval: {x}" for x in checker.interval_breaches(ticks, struck, end)]
    for entry in "minute", "same":
        found = checker.crontab_breaches(crew.messages(entry), struck, minutes)
        breaches += [f"{entry}: {breach}" for breach in found]
    print(f"minutes: {len(minutes)}, messages: {len(crew.messages())}")
    print("faults:", ", ".join(f"{x['kind']} {x.get('step', '')}".strip() for x in struck))
    return breaches


def main(arguments=None):
    terms = parse(arguments)
    kind = {"django": terms.django, "sabotage": terms.sabotage}
    with (
        tempfile.TemporaryDirectory(prefix="dlock-beats-") as folder,
        Redis() as redis,
        Crew(Path(folder), redis, ENTRIES, **kind) as crew,
    ):
        if breaches := run(crew, terms.faults, random.Random(terms.seed)):
            print(crew.logs(), *breaches, sep="\n")
    print(f"verdict: {'FAIL' if breaches else 'PASS'}")
    return 1 if breaches else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    sys.exit(main())
