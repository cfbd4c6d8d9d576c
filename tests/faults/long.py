"""The long run: every store, broker and pool, and then the beats and the workflows."""

import sys
import time
from collections import Counter

from tests.faults.checker import judge
from tests.faults.checker.history import History
from tests.faults.checker.manual import Allowance
from tests.faults.journal import Journal
from tests.support.reaper import spawn
from tests.support.servers import ROOT

_EVERY_POOL = "--pool prefork threads gevent solo"
RUNS = (
    f"--store zookeeper --broker rabbitmq {_EVERY_POOL} --tasks 900 --faults 14 --rate 12",
    f"--store consul {_EVERY_POOL} --tasks 900 --faults 14 --rate 12",
    f"--store postgresql-standby {_EVERY_POOL} --tasks 1500 --faults 28 --rate 20",
    f"--store redis --broker rabbitmq {_EVERY_POOL} --tasks 3000 --faults 28 --rate 40",
    "--store redis --tasks 4000 --faults 42 --rate 50",
    f"--store sentinel {_EVERY_POOL} --tasks 2000 --faults 28 --rate 40",
    "--store redlock --tasks 1500 --faults 14 --rate 40",
    "--store postgresql --broker rabbitmq --tasks 1000 --faults 14 --rate 25",
    "--store valkey --load ordered --tasks 2000 --faults 14 --rate 70",
    f"--store redis --load duplicates {_EVERY_POOL} --tasks 1200 --faults 28 --rate 15",
)
#: These have a checker of their own.
OTHERS = (
    "tests.faults.beats --faults 10",
    "tests.faults.beats --faults 10 --django",
    "pytest -q tests/faults/test_workflows.py",
)
#: How many runs have a load at a time. One that only waits for its store to empty does not count.
_AT_ONCE = 2


def _execute(folder, commands):
    """Returns their exit codes."""
    runs = {}

    def busy():
        running = (place for place, process in runs.items() if process.poll() is None)
        return sum(not any(place.glob("*/faults-over")) for place in running)

    for number, command in enumerate(commands):
        while busy() >= _AT_ONCE:
            time.sleep(1)
        (place := folder / str(number)).mkdir()
        arguments = [x.format(folder=place) for x in command.split()]
        with (place / "report").open("w") as report:
            output = {"stdout": report, "stderr": report}
            runs[place] = spawn([sys.executable, "-m", *arguments], cwd=ROOT, **output)
    for command, (place, process) in zip(commands, runs.items(), strict=True):
        print(f"{'FAIL' if process.wait() else 'pass'}: {command.format(folder=place)}", flush=True)
    return [process.returncode for process in runs.values()]


def _row(*cells):
    return f"| {' | '.join(f'{x:,}' if isinstance(x, int) else x for x in cells)} |"


def _tables(folder, seed, codes):
    totals, excused = [0] * 5, {allowance: Counter() for allowance in Allowance}
    yield _row("options", "seed", "tasks", "runs", "direct starts", "faults", "excused", "verdict")
    yield "|---" * 8 + "|"
    for number, options in enumerate(RUNS):
        lines = [x for run in folder.glob(f"{number}/dlock-*") for x in Journal(run, "").read()]
        if not any(line["event"] == "final" for line in lines):
            yield _row(f"`{options}`", seed + number, *[""] * 5, "did not finish")
            continue
        excuses = judge(history := History(lines)).excuses
        direct = [run for run in history.runs if run.delivery.direct]
        figures = [*map(len, (history.tasks, history.runs, direct, history.faults, excuses))]
        totals = [*map(sum, zip(totals, figures, strict=True))]
        for excuse in excuses:
            excused[excuse.allowance][excuse.fault.kind] += 1
        yield _row(f"`{options}`", seed + number, *figures, "FAIL" if codes[number] else "pass")
    yield _row("in all", "", *totals, "")
    yield f"\n{_row('excused', 'times', 'after', 'the manual says')}\n{'|---' * 4}|"
    for allowance, faults in excused.items():
        kinds = ", ".join(f"{kind} {count}" for kind, count in faults.most_common())
        sentence = allowance.sentence.replace("|", "\\|")
        yield _row(allowance.what, faults.total(), kinds, f'"{sentence}"')


def run(folder, seed):
    """Returns whether all passed."""
    commands = [
        f"tests.faults {options} --seed {seed + number} --explain --folder {{folder}}"
        for number, options in enumerate(RUNS)
    ]
    commands += OTHERS
    codes = _execute(folder, commands)
    print(*_tables(folder, seed, codes), sep="\n")
    return not any(codes)
