"""The checker must catch a library that is broken on purpose, and say what is wrong."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.servers import ROOT

pytestmark = pytest.mark.server

LOADS = {
    "wake-up": "--tasks=100 --rate=1000 --faults=0",
    "woken-message": "--tasks=100 --rate=1000 --faults=0",
    "renewal": "--tasks=240 --rate=30 --faults=0",
    "owner-check": "--tasks=90 --rate=30 --faults=2 --only=long_freeze",
    "conditions": "--tasks=300 --rate=1000 --faults=0",
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """They mostly wait, so they run at once."""

    def run(build):
        command = [sys.executable, "-m", "tests.faults", f"--sabotage={build}", "--explain"]
        command += ["--mark-lifetime=2", f"--folder={folder}", *LOADS[build].split()]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)

    folder = tmp_path_factory.mktemp("sabotage")
    with ThreadPoolExecutor(len(LOADS)) as pool:
        return dict(zip(LOADS, pool.map(run, LOADS), strict=True))


@pytest.mark.parametrize(
    ("build", "rule", "breach"),
    [
        ("renewal", 1, "slow had at once"),
        ("owner-check", 1, "slow had at once"),
        ("wake-up", 4, "stayed"),
        ("woken-message", 3, "is left as RETRY"),
        ("conditions", 3, "no rival ran"),
        ("conditions", 5, "started after the later"),
        ("conditions", 5, "was passed in line"),
        ("conditions", 6, "starts at the rate"),
        ("conditions", 6, "before its debounce"),
    ],
)
def test_a_broken_build_is_caught(runs, build, rule, breach):
    run = runs[build]
    assert re.search(rf"rule {rule}: BROKEN.*\n(  .*\n)*  .*{breach}", run.stdout), (
        run.stdout + run.stderr
    )
    assert run.returncode == 1
