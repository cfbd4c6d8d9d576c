"""What a worker refuses, or warns of, as it starts."""

from functools import partial

import pytest

from tests.support.lab import Lab, Worker, value
from tests.support.redis_sets import Sentinel
from tests.support.servers import Redis, free_port
from tests.support.waiting import until

pytestmark = pytest.mark.slow

AMQP = f"amqp://user:hunter2@127.0.0.1:{free_port()}//"
EVICTING = ("--maxmemory-policy", "allkeys-lru")
REDIS = f"redis://:hunter2@127.0.0.1:{free_port()}/0"


@pytest.mark.parametrize(
    ("results", "config", "message"),
    [
        (None, {}, "Set dlock_backend_url"),
        (REDIS, {}, "which is not the broker"),
        (None, {"dlock_backend_url": "memory://"}, "prefork pool"),
        (None, {"dlock_backend_ur": REDIS}, "Did you mean dlock_backend_url?"),
        (None, {"CELERY_DLOCK_BACKEND_URL": REDIS}, 'namespace="CELERY"'),
    ],
    ids=["no store", "parking in the result backend", "memory", "misspelt", "no namespace"],
)
def test_a_worker_that_could_not_lock_does_not_start(tmp_path, results, config, message):
    with Lab(tmp_path, AMQP, results, **config) as lab:
        lab.workers.append(worker := Worker(lab))
        assert worker.process.wait(60) != 0
        assert "ConfigurationError" in worker.logs()
        assert message in worker.logs()
        assert "hunter2" not in worker.logs()


@pytest.mark.server
def test_a_worker_warns_that_redis_may_evict(redis_lab, name):
    lab = redis_lab()
    lab.redis.client.config_set("maxmemory-policy", "allkeys-lru")
    lab.start(slots=1)
    until(lambda: "may evict" in lab.logs())
    assert value(lab.t.skip.delay(name, "runs")) == "runs"


@pytest.mark.server
@pytest.mark.parametrize(
    ("server", "setting"),
    [(Redis, "appendonly"), (partial(Redis, *EVICTING, durable=True), "maxmemory-policy")],
    ids=["keeps nothing", "evicts"],
)
def test_a_redis_that_would_lose_calls_which_the_broker_keeps_is_refused(tmp_path, server, setting):
    with server() as store, Lab(tmp_path, AMQP, None, dlock_backend_url=store.url) as lab:
        lab.workers.append(worker := Worker(lab))
        check = lab.command("check")
        assert worker.process.wait(60) != 0
        assert check.returncode != 0
        assert setting in worker.logs().rpartition("ConfigurationError")[2]
        assert setting in check.stdout + check.stderr


@pytest.mark.server
def test_a_sentinel_broker_is_the_store_with_nothing_to_configure(tmp_path, redis_server, name):
    with Sentinel() as servers:
        options = {"broker_transport_options": servers.options}
        with Lab(tmp_path, servers.url, redis_server.url, **options) as lab:
            lab.start(slots=2)
            lab.hold(lab.t.queue, name)
            waiter = lab.park(lab.t.queue, name, "waiter")
            assert repr(lab.backend).startswith("sentinel://")
            lab.open(name)
            assert value(waiter) == "waiter"
