"""The checker must catch a library that is broken on purpose, and say what is wrong."""

import re

import pytest

from tests.faults.commands import run_at_once

pytestmark = pytest.mark.server

#: Under the mixed load, a line may never have more than one waiter.
ONE_LINE = "--load=writer --tasks=100 --rate=1000 --faults=0"
LOADS = {
    "wake-up": ONE_LINE,
    "woken-message": "--tasks=100 --rate=1000 --faults=0",
    # Only under this load is a rival sure to come between a lease's expiry and its body's end.
    "renewal": "--load=slow --tasks=120 --rate=10 --faults=0",
    "owner-check": "--tasks=200 --rate=30 --faults=2 --only=long_freeze",
    "conditions": "--load=metered --tasks=500 --rate=1000 --faults=0",
    "duplicates": "--load=duplicates --tasks=150 --rate=15 --faults=0",
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    options = {x: f"--sabotage={x} --mark-lifetime=2 {load}" for x, load in LOADS.items()}
    # Only under this load are ordered calls sure to wait behind each other.
    options["order"] = "--sabotage=conditions --load=ordered --tasks=150 --rate=1000 --faults=0"
    options["order"] += " --mark-lifetime=2"
    options["line"] = f"--sabotage=conditions --mark-lifetime=2 {ONE_LINE}"
    return run_at_once(tmp_path_factory.mktemp("sabotage"), options)


@pytest.mark.parametrize(
    ("build", "rule", "breach"),
    [
        ("renewal", 1, "slow had at once"),
        ("owner-check", 1, "slow had at once"),
        ("wake-up", 4, "stayed"),
        ("woken-message", 3, "is left as RETRY"),
        ("woken-message", 7, "the backlog in the end"),
        ("conditions", 7, "was 0, not [1-9]"),
        ("conditions", 3, "no rival ran"),
        ("order", 5, "started after the later"),
        ("line", 5, "was passed in line"),
        ("conditions", 6, "starts at the rate"),
        ("conditions", 6, "before its debounce"),
        ("duplicates", 3, "ran on after a later call"),
        ("duplicates", 3, "had the item of"),
        ("duplicates", 3, "followed the success of"),
    ],
)
def test_a_broken_build_is_caught(runs, build, rule, breach):
    code, report = runs[build]
    assert re.search(rf"rule {rule}: BROKEN.*\n(  .*\n)*  .*{breach}", report), report
    assert code == 1
