"""The checker must catch a library that is broken on purpose, and say what is wrong."""

import re

import pytest

from tests.faults.commands import run_at_once

pytestmark = [pytest.mark.server, pytest.mark.alone]

#: Each run's build and load. A load on one key makes sure of what a mixed one leaves to chance:
#: a rival while a body runs, or a line of several waiters.
RUNS = {
    "renewal": ("renewal", "--load=slow --tasks=120 --rate=10"),
    "owner": ("owner-check", "--load=slow --tasks=100 --rate=10 --faults=2 --only=long_freeze"),
    "wake-up": ("wake-up", "--load=writer --tasks=100 --rate=1000"),
    "woken-message": ("woken-message", "--tasks=100 --rate=1000"),
    "conditions": ("conditions", "--load=metered --tasks=500 --rate=1000"),
    "order": ("conditions", "--load=ordered --tasks=150 --rate=1000"),
    # Only a call that arrives after a waiter has parked can pass it, so these come over time.
    "line": ("conditions", "--load=writer --tasks=150 --rate=15"),
    "duplicates": ("duplicates", "--load=duplicates --tasks=150 --rate=15"),
    "cancel": ("duplicates", "--load=cancel --tasks=40 --rate=4"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    options = {
        name: f"--sabotage={build} --mark-lifetime=2 --faults=0 {load}"
        for name, (build, load) in RUNS.items()
    }
    return run_at_once(tmp_path_factory.mktemp("sabotage"), options)


@pytest.mark.parametrize(
    ("run", "rule", "breach"),
    [
        ("renewal", 1, "slow had at once"),
        ("owner", 1, "slow had at once"),
        ("wake-up", 4, "stayed"),
        ("woken-message", 3, "is left as RETRY"),
        ("woken-message", 7, "the backlog in the end"),
        ("conditions", 7, "was 0, not [1-9]"),
        ("conditions", 3, "no rival ran"),
        ("order", 5, "started after the later"),
        ("line", 5, "was passed in line"),
        ("conditions", 6, "starts at the rate"),
        ("conditions", 6, "before its debounce"),
        ("cancel", 3, "ran on after a later call"),
        ("duplicates", 3, "had the item of"),
        ("duplicates", 3, "followed the success of"),
    ],
)
def test_a_broken_build_is_caught(runs, run, rule, breach):
    code, report = runs[run]
    assert re.search(rf"rule {rule}: BROKEN.*\n(  .*\n)*  .*{breach}", report), report
    assert code == 1
