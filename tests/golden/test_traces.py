import difflib
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
GROUPS = {path.stem for path in [*HERE.glob("scenarios/[a-z]*.py"), *HERE.glob("traces/*.txt")]}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Recorded in another process, since that replaces the clocks and the random numbers."""
    folder = tmp_path_factory.mktemp("traces")
    subprocess.run([sys.executable, "-m", "tests.golden", folder], cwd=HERE.parents[1], check=True)
    return folder


@pytest.mark.parametrize("group", sorted(GROUPS))
def test_behaviour_is_as_recorded(recorded, group):
    golden, now = ((folder / f"{group}.txt").read_text() for folder in (HERE / "traces", recorded))
    diff = difflib.unified_diff(
        golden.splitlines(), now.splitlines(), f"traces/{group}.txt", "now", n=6, lineterm=""
    )
    if now != golden:
        advice = "If you meant this change, run: python -m tests.golden"
        pytest.fail("\n".join([*diff, "", advice]), pytrace=False)
