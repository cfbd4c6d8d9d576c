"""Runs each page's Python samples in order, as one module, and then the tests that they define."""

import re
import subprocess
import sys

import pytest

from tests.support.servers import ROOT

SAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES.remove(ROOT / "docs/stores/add-a-store.md")  # It needs an entry point: see tests/stores.
PAGES.remove(ROOT / "docs/tutorial.md")  # It needs a worker: see tests/examples.
TENANTS = ROOT / "docs/how-to/serve-several-tenants.md"
PAGES.remove(TENANTS)  # It needs PostgreSQL: see tests/examples.
PREAMBLE = """
from celery import Celery
app = Celery("docs", broker="memory://", backend="cache+memory://", task_always_eager=True)
"""
EPILOGUE = """
def test_the_tasks_of_the_samples_are_valid():
    app.finalize()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if SAMPLE.search(page.read_text())], ids=lambda page: page.stem
)
def test_the_samples_run(page, tmp_path):
    module = tmp_path / "test_page.py"
    module.write_text("\n".join([PREAMBLE, *SAMPLE.findall(page.read_text()), EPILOGUE]))
    others = [f"-pno:{name}" for name in ("celery", "xdist", "hypothesispytest", "cacheprovider")]
    command = [sys.executable, "-m", "pytest", "-q", *others, module]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
