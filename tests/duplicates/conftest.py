from contextlib import ExitStack, contextmanager

import pytest

from celery_dlock.testing import dlock  # noqa: F401
from tests.duplicates.tasks import add_tasks
from tests.line.tasks import record_requests
from tests.unit.conftest import app, told  # noqa: F401 (they are fixtures)
from tests.workers.conftest import name, open_lab  # noqa: F401

INCLUDE = "--include=tests.duplicates.tasks"


@contextmanager
def opened(folder, **config):
    with ExitStack() as stack:
        lab = open_lab(stack, folder, None, **config)
        lab.n = add_tasks(lab.app, folder)
        yield lab


@pytest.fixture(scope="package")
def package_lab(tmp_path_factory):
    with opened(tmp_path_factory.mktemp("lab")) as lab:
        record_requests(lab.backend, lab.folder, looks=False)
        lab.start(f"{INCLUDE},tests.line.tasks", slots=3, environment={"LAB_COUNTS": "1"})
        yield lab


@pytest.fixture
def lab(package_lab, name):  # noqa: F811
    package_lab.app.set_current()
    yield package_lab
    package_lab.open(name)


@pytest.fixture
def own_lab(tmp_path):
    """With no worker yet, for a test that kills one."""
    with opened(tmp_path, redeliver=True) as lab:
        yield lab
