"""Runs each page's Python samples in order, as one module, and then the tests that they define."""

import re
import subprocess
import sys

import pytest

import celery_dlock
from celery_dlock import backends, signals, testing
from celery_dlock._celery.config import options, settings
from celery_dlock._cli import dlock
from celery_dlock._core.policies import POLICIES
from tests.support.servers import ROOT

SAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = list(MANUAL)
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
#: By page: tests that call the functions which its samples only define.
CALLERS = {
    "django-and-flask": """
def test_a_product_is_indexed_after_the_commit():
    from unittest.mock import Mock
    from celery.signals import task_success
    from django.conf import settings
    settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "d"}})
    ran = []
    task_success.connect(lambda sender, **_: ran.append(sender.name), weak=False)
    with transaction.atomic():
        add_product(Mock(id=7), "tea")
        assert not ran
    assert ran == [reindex_shop.name]
""",
    "limit-work": """
def test_the_retry_waits_for_the_pause():
    import time
    from unittest.mock import Mock
    global fetch
    fetch = Mock(side_effect=[Mock(status_code=429, headers={"Retry-After": "1"}), Mock()])
    began = time.monotonic()
    pull_contacts.delay("zeta").get()
    assert fetch.call_count == 2
    assert time.monotonic() - began >= 1
""",
    "watch-the-locks": """
def test_the_page_needs_a_login():
    get = site.test_client().get
    assert get("/ops/locks/").status_code == 403
    assert get("/ops/locks/", environ_base={"REMOTE_USER": "ada"}).status_code == 200
""",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if SAMPLE.search(page.read_text())], ids=lambda page: page.stem
)
def test_the_samples_run(page, tmp_path):
    module = tmp_path / "test_page.py"
    samples = SAMPLE.findall(page.read_text())
    module.write_text("\n".join([PREAMBLE, *samples, CALLERS.get(page.stem, ""), EPILOGUE]))
    others = [f"-pno:{name}" for name in ("celery", "xdist", "hypothesispytest", "cacheprovider")]
    command = [sys.executable, "-m", "pytest", "-q", *others, module]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_no_python_sample_is_fenced_so_that_it_would_not_run():
    languages = ("python", "console", "sh", "text", "json", "sql", "toml", "yaml", "hcl")
    for page in MANUAL:
        openings = re.findall(r"^.*(?:```|~~~).*$", page.read_text(), re.MULTILINE)[::2]
        assert set(openings) <= {f"```{language}" for language in languages}, page
    assert set(CALLERS) <= {page.stem for page in PAGES}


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
