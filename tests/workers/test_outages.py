"""While the backend or the broker is away, nothing runs unlocked and nothing is dropped."""

import psutil
import pytest

from celery_dlock import Lock
from tests.support.lab import Lab, outcome, value
from tests.support.proxy import Proxy
from tests.support.servers import Redis
from tests.support.waiting import until

pytestmark = pytest.mark.server


@pytest.fixture
def proxy():
    with Redis() as store, Proxy(store.port) as proxy:
        proxy.url = f"redis://127.0.0.1:{proxy.port}/0"
        yield proxy


@pytest.mark.parametrize("fault", ["refusing", "silent"])
def test_every_call_waits_for_the_backend(new_lab, proxy, name, fault):
    lab = new_lab(dlock_backend_url=proxy.url, dlock_backend_options={"timeout": "0.5"})
    setattr(proxy, fault, True)
    lab.start()
    tasks = ["skip", "raises", "retry", "queue", "coalesce", "deduped"]
    results = [getattr(lab.t, task).delay(name + task, task) for task in tasks]
    impatient = lab.t.retry_impatient.delay(name)
    for result in results:
        lab.logged(result, "retrying")
        assert result.state == "RETRY"
    assert value(lab.t.echo.delay("not hung")) == "not hung"
    assert "is unavailable" in str(outcome(impatient)[1])
    assert (lab.folder / "history").read_text() == ""
    proxy.heal()
    assert [value(result) for result in results] == tasks


def test_a_failed_release_hides_no_result_and_is_repeated(redis_lab, proxy, name):
    lab = redis_lab(dlock_backend_url=proxy.url)
    lab.start(slots=1)
    holder = lab.hold(lab.t.skip_long, name)
    proxy.down()
    lab.open(name)
    assert value(holder) == "holder"
    proxy.heal()
    until(lambda: lab.t.skip_long.holders(name) == [])


def test_with_the_broker_away_too_the_worker_keeps_the_message(tmp_path, proxy, name):
    with Redis() as redis, Proxy(redis.port) as broker:
        url = f"redis://127.0.0.1:{broker.port}/0"
        store = {"dlock_backend_url": proxy.url, "dlock_backend_options": {"timeout": 120}}
        with Lab(tmp_path, url, redis.url, **store) as lab:
            lab.start(pool="threads", slots=1)
            proxy.silent = True
            result = lab.t.skip.delay(name, "kept")
            lab.logged(result, "received")
            # kombu 5.7 can crash any worker that loses its broker with a message unacknowledged.
            until(lambda: not redis.client.exists("unacked"))
            broker.down()
            proxy.down()
            lab.logged(result, "stays in this worker", count=2)
            assert lab.history(name) == []
            proxy.heal()
            assert value(result) == "kept"


def test_waiters_survive_a_restart_of_a_durable_backend(new_lab, name):
    with Redis(durable=True) as store:
        lab = new_lab(dlock_backend_url=store.url)
        lab.start(slots=2)
        with Lock(f"res:{name}") as lease:
            waiters = [lab.park(lab.t.queue, name, n) for n in range(3)]
            store.restart()
            assert not lease.lost
        assert [value(waiter) for waiter in waiters] == lab.labels(name) == [0, 1, 2]


def test_an_uncontended_task_costs_two_round_trips_and_no_thread(redis_lab, proxy, name):
    lab = redis_lab(dlock_backend_url=proxy.url)
    lab.start(slots=1)
    value(lab.t.skip_long.delay(name))
    child = psutil.Process(lab.seen(name)["pid"])
    threads, proxy.requests = {thread.id for thread in child.threads()}, []
    for task in lab.t.skip_long, lab.t.queue:
        for n in range(10):
            value(task.delay(f"{name}{n}"))
    ports = {x.laddr.port for x in child.net_connections()}
    # The main process sweeps every second, with or without tasks, but asks for no key.
    assert sum(port in ports or b":lock:" in chunk for port, chunk in proxy.requests) == 40
    assert {thread.id for thread in child.threads()} == threads
    assert len(threads) == 2
