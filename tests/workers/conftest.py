"""Real workers, on each broker. `lab` is shared by a module; `new_lab` is for tests that kill."""

import secrets
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from pytest_celery import (
    CeleryBackendCluster,
    CeleryBrokerCluster,
    CeleryTestBackend,
    CeleryTestBroker,
    CeleryTestWorker,
    CeleryWorkerCluster,
)

from tests.support.lab import Lab
from tests.support.servers import RabbitMQ, Redis

REDELIVER_SOON = {"visibility_timeout": 2, "unacked_mutex_expire": 2}


@pytest.fixture(scope="session")
def rabbitmq():
    with RabbitMQ() as server:
        yield server


@pytest.fixture(scope="module", params=["redis", "rabbitmq"])
def broker(request):
    """RabbitMQ's server, or ``None`` where each lab's own Redis is the broker too."""
    return request.getfixturevalue("rabbitmq") if request.param == "rabbitmq" else None


def open_lab(stack, folder, broker, redeliver=False, durable=False, login=False, **config):
    redis = stack.enter_context(Redis(durable=durable or bool(broker)))
    if broker:
        config.setdefault("dlock_backend_url", redis.url)
    elif redeliver:
        config["broker_transport_options"] = REDELIVER_SOON
    redis_broker = redis.url
    if login:
        redis.client.execute_command("ACL SETUSER broker on >hunter2 ~* &* +@all")
        redis_broker = redis.url.replace("//", "//broker:hunter2@")
    broker_url = broker.url if broker else redis_broker
    lab = stack.enter_context(Lab(folder, broker_url, redis.url, **config))
    lab.redis = redis
    lab.app.set_current()
    return lab


@pytest.fixture
def new_lab(tmp_path, broker):
    with ExitStack() as stack:
        yield lambda **config: open_lab(stack, tmp_path, broker, **config)


@pytest.fixture
def redis_lab(tmp_path):
    """As `new_lab`, for what does not depend on the broker."""
    with ExitStack() as stack:
        yield lambda **config: open_lab(stack, tmp_path, None, **config)


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory, broker):
    with ExitStack() as stack:
        lab = open_lab(stack, tmp_path_factory.mktemp("lab"), broker, login=True)
        lab.start("-Q", f"{lab.queue},{lab.queue}.other", count=2, slots=2)
        yield lab


def _node(url):
    return SimpleNamespace(celeryconfig={"url": url, "host_url": url}, ready=lambda: True)


@pytest.fixture
def celery_broker_cluster(shared_lab):
    return CeleryBrokerCluster(CeleryTestBroker(_node(shared_lab.config["broker_url"])))


@pytest.fixture
def celery_backend_cluster(shared_lab):
    return CeleryBackendCluster(CeleryTestBackend(_node(shared_lab.config["result_backend"])))


@pytest.fixture
def celery_worker_cluster(shared_lab):
    return CeleryWorkerCluster(*(CeleryTestWorker(w, shared_lab.app) for w in shared_lab.workers))


@pytest.fixture
def celery_setup_app(shared_lab):
    return shared_lab.app


@pytest.fixture
def lab(celery_setup, shared_lab, name):
    assert celery_setup.ready()
    celery_setup.app.set_current()
    yield shared_lab
    shared_lab.open(name)  # So that a failed test leaves no slot blocked.


@pytest.fixture
def name():
    return secrets.token_hex(4)
