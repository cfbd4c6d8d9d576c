"""The wheel and the sdist, each in an environment of its own."""

import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.examples.timeline import check_demo
from tests.support.servers import ROOT, program

pytestmark = pytest.mark.server


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def uv():
    return program("uv", Path(sys.executable).parent)


@pytest.fixture(scope="module")
def dist(uv, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(uv, "build", "--sdist", "--wheel", "--python", sys.executable, "-o", folder, cwd=ROOT)
    return folder


@pytest.mark.parametrize("pattern", ["*.whl", "*.tar.gz"], ids=["wheel", "sdist"])
def test_the_installed_package_runs_a_copy_of_the_demo(uv, dist, playground, tmp_path, pattern):
    (package,) = dist.glob(pattern)
    python = tmp_path / "venv/bin/python"
    run(uv, "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    run(uv, "pip", "install", "--python", python, package, cwd=tmp_path)
    (installed,) = tmp_path.glob("venv/lib/*/site-packages/celery_dlock")
    assert (installed / "py.typed").exists()
    assert (installed / "backends/_redis/leases.lua").exists()

    del playground.environment["PYTHONPYCACHEPREFIX"]  # So that a stray __pycache__ would show.
    check_demo(playground.run("demo.py", python=python))


def test_the_sdist_has_the_examples(dist):
    with tarfile.open(*dist.glob("*.tar.gz")) as sdist:
        shipped = {name.partition("/")[2] for name in sdist.getnames()}
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("examples/**/*.py")} <= shipped
