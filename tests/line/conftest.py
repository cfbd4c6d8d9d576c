from contextlib import ExitStack, contextmanager

import pytest

from tests.line.tasks import add_tasks
from tests.support.lines import parked
from tests.support.waiting import until
from tests.workers.conftest import name, open_lab, rabbitmq  # noqa: F401 (they are fixtures)


@contextmanager
def line_lab(folder, broker=None, **config):
    with ExitStack() as stack:
        lab = open_lab(stack, folder, broker, **config)
        lab.n = add_tasks(lab.app, folder)
        yield lab


def start(lab, slots=4, **options):
    return lab.start("--include", "tests.line.tasks", slots=slots, **options)


def await_waiters(lab, key, count):
    until(lambda: len(parked(lab.backend, key)) == count, what=lambda: lab.logs()[-4000:])


@pytest.fixture(scope="module")
def module_lab(tmp_path_factory):
    with line_lab(tmp_path_factory.mktemp("lab")) as lab:
        start(lab)
        yield lab


@pytest.fixture
def lab(module_lab, name):  # noqa: F811
    module_lab.app.set_current()
    yield module_lab
    module_lab.open(name)
