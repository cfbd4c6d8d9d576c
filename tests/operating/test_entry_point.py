"""What every ``celery`` command gets from the installed package."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.reaper import spawn
from tests.support.servers import ROOT
from tests.support.waiting import until

pytestmark = pytest.mark.slow
CELERY = [sys.executable, "-m", "celery", "-A", "proj"]


@pytest.fixture
def project(tmp_path):
    """Writes an app that does not import the package. The entry point is this checkout's."""
    (installed := tmp_path / "celery_dlock-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: celery-dlock\nVersion: 0\n")
    target = re.search(r'^dlock = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    (installed / "entry_points.txt").write_text(f"[celery.commands]\ndlock = {target}\n")

    def write(code, broker="memory://"):
        app = f"import celery\napp = celery.Celery(broker={broker!r})\ndef job(): ...\n"
        (tmp_path / "proj.py").write_text(app + code)
        return {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}}

    return write


def run(where, *arguments):
    return subprocess.run(
        [*CELERY, *arguments], **where, capture_output=True, text=True, timeout=60
    )


def test_the_report_shows_no_secret(project):
    urls = [
        "redis://a/0?password=hunter2",
        "sentinel://:hunter2@a/0;sentinel://:hunter2@b/0",
        "redis+cluster://:hunter2@a:1,b:2",
        "consul://a?token=hunter2",
    ]
    settings = {
        "dlock_backend_url": urls[0],
        **{f"CELERY_{n}_DLOCK_BACKEND_URL": url for n, url in enumerate(urls)},
        "dlock_backend_options": {"auth_data": [("digest", "me:hunter2")]},
        "timezone": "Europe/Oslo",
    }
    done = run(project(f"app.conf.update({settings})"), "report")
    assert done.returncode == 0, done.stderr
    assert "hunter2" not in done.stdout
    assert "dlock_backend_url: 'redis://****" in done.stdout
    assert "Europe/Oslo" in done.stdout


def test_the_command_is_there(project):
    where = project('import click\napp.user_options["preload"].add(click.Option(["--site"]))')
    assert "dlock " in run(where, "--help").stdout
    assert "Took, renewed and released" in run(where, "dlock", "--site", "x", "check").stdout


@pytest.mark.server
def test_a_worker_whose_app_never_imports_the_package_is_untouched(project, redis_server, tmp_path):
    code = """
import sys
@celery.signals.worker_ready.connect
def ready(**_):
    steps = [*app.steps["worker"], *app.steps["consumer"]]
    print("ours:", [x for x in (*sys.modules, *app.tasks, *steps) if "dlock" in str(x)])
app.task(job, name="job", lock_ttl=5)
app.conf.task_default_queue = "untouched"
"""
    log, where = tmp_path / "log", project(code, redis_server.url)
    with spawn([*CELERY, "worker", "-P", "solo", "-f", log, "--without-mingle"], **where) as worker:
        try:
            until(lambda: log.exists() and "]\n" in log.read_text().partition("ours:")[2])
        finally:
            worker.kill()
    assert "['celery_dlock_command']" in log.read_text()


def test_a_forgotten_base_is_refused_even_if_the_import_is_forgotten_too(project):
    where = project('app.task(job, name="job", lock_key="k", on_conflict="queue")')
    for arguments in ("worker", "-P", "solo"), ("dlock", "check"):
        done = run(where, *arguments)
        assert done.returncode
        assert "task job has lock_key, on_conflict" in done.stdout + done.stderr
