"""Runs each page's Python samples in order, as one module, with the tests that call them.

The other samples are checked in tests/operating/test_recipes.py.
"""

import ast
import re
import subprocess
import sys

import pytest

import celery_dlock
from celery_dlock import backends, signals, testing
from celery_dlock._celery.config import options, settings
from celery_dlock._cli import dlock
from celery_dlock._core.policies import POLICIES
from tests.examples.callers import CALLERS, GIVEN
from tests.support.manual import MANUAL, samples
from tests.support.servers import ROOT

#: By page: the test that runs its samples, since they need more than a module.
ELSEWHERE = {
    "add-a-store": "tests/stores/test_opening.py",
    "serve-several-tenants": "tests/examples/test_tenants.py",
    "tutorial": "tests/examples/test_tutorial.py",
}
PAGES = [page for page in MANUAL if samples(page, "python") and page.stem not in ELSEWHERE]
PREAMBLE = """
from celery import Celery
app = Celery("docs", broker="memory://", backend="cache+memory://", task_always_eager=True)
"""
#: After the samples, so that they must import what they use.
FOR_CALLERS = """
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock
import pytest
from tests.support.waiting import until
pytest_plugins = ["celery_dlock.testing"]
"""
EPILOGUE = """
def test_the_tasks_are_valid_and_each_function_has_run():
    app.finalize()
    assert not UNCALLED
"""


def counting_calls(source):
    """The same code, in which each function with a body takes itself off the set UNCALLED."""
    tree, names = ast.parse(source), []
    for node in ast.walk(tree):
        is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        if is_function and ast.unparse(node.body) != "...":
            names.append(f"{node.name}, line {node.lineno}")
            node.body[:0] = ast.parse(f"UNCALLED.discard({names[-1]!r})").body
    return f"UNCALLED = set({names!r})\n{ast.unparse(tree)}"


def run(folder, source, given="", callers=""):
    module = folder / "test_page.py"
    counted = counting_calls("\n".join([source, FOR_CALLERS, callers]))
    module.write_text("\n".join([PREAMBLE, given, counted, EPILOGUE]))
    others = [f"-pno:{name}" for name in ("celery", "xdist", "hypothesispytest", "cacheprovider")]
    command = [sys.executable, "-m", "pytest", "-q", f"-opythonpath='{ROOT}'", *others, module]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_samples_run(page, tmp_path):
    source = "\n".join(samples(page, "python"))
    done = run(tmp_path, source, GIVEN.get(page.stem, ""), CALLERS.get(page.stem, ""))
    assert done.returncode == 0, done.stdout + done.stderr
    assert not re.search(r"\d (skipped|xfailed)", done.stdout), done.stdout


@pytest.mark.slow
def test_a_function_that_never_runs_is_noticed(tmp_path):
    done = run(tmp_path, "def forgotten():\n    return no_such_name")
    assert (done.returncode, "forgotten, line 1" in done.stdout) == (1, True)


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)
def test_no_python_sample_is_written_so_that_it_would_not_run(page):
    languages = ("python", "console", "sh", "text", "json", "sql", "toml", "yaml", "hcl")
    openings = re.findall(r"^.*(?:```|~~~).*$", page.read_text(), re.MULTILINE)[::2]
    assert set(openings) <= {f"```{language}" for language in languages}
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    assert not re.search(r"\n\n(    |\t)|<pre", prose)
    for sample in samples(page, *languages[1:]):
        assert not re.search(r"(?m)^\s*(from \S+ import |import \w|def \w|@\w|>>> )", sample)


def test_each_page_that_is_named_has_samples():
    assert {*GIVEN, *CALLERS} <= {page.stem for page in PAGES}
    for stem, test in ELSEWHERE.items():
        assert f"/{stem}.md" in (ROOT / test).read_text()


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("reference/api.md", celery_dlock.__all__),
        ("reference/options.md", [*options.NAMES, *(f'"{each.name}"' for each in POLICIES)]),
        ("reference/settings.md", settings._SETTINGS),
        ("reference/signals.md", signals.__all__),
        ("reference/cli.md", list(dlock.commands)),
        ("stores/add-a-store.md", backends.__all__),
        ("how-to/test-your-tasks.md", testing.__all__),
    ],
)
def test_each_public_name_is_on_its_page(page, names):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in names if not re.search(rf"[`.]{name}(?!\w)", text)] == []
