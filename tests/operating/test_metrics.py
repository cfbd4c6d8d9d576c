"""Prometheus metrics, in this process and from a real prefork worker."""

import importlib
import secrets
import socket
import sys
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest
from celery import Celery
from celery.concurrency.solo import TaskPool as Solo
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

from celery_dlock import (
    ConfigurationError,
    Rate,
    Shared,
    SingletonTask,
    Slots,
    metrics,
    pause,
    testing,
)
from celery_dlock._core.events import Event
from celery_dlock._process.runtime import runtime
from tests.support.lab import Worker, outcome, value
from tests.support.servers import free_port
from tests.support.waiting import until

dlock = testing.dlock
MEASURED = ("--include", "tests.operating.measured")


def samples(families, task):
    """A task's counts and sums, by name and outcome."""
    return {
        f"{sample.name} {sample.labels.get('outcome', '')}".strip(): sample.value
        for family in families
        for sample in family.samples
        if sample.labels.get("task") == task and not sample.name.endswith(("_bucket", "_created"))
    }


def scrape(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET", "/metrics")
    with connection.getresponse() as response:
        return response.read().decode()


@pytest.fixture
def app():
    with Celery(broker="memory://", set_as_current=False) as app:
        yield app


def test_a_call_counts_once_however_many_keys_it_has(app, dlock):
    metrics.enable(app)
    metrics.enable(app)
    name = secrets.token_hex(4)

    @app.task(name=name, base=SingletonTask, lock_key=["a", "b"], on_conflict="skip", shared=False)
    def job(act):
        act()

    job.apply([lambda: dlock.advance(7)])
    job.apply([dlock.lose])
    dlock.hold("b")
    job.apply([str])
    runtime.events.emit(Event("backend_error", "a", name))
    until(lambda: "dlock_backend_errors_total" in samples(REGISTRY.collect(), name))
    assert samples(REGISTRY.collect(), name) == {
        "dlock_outcomes_total acquired": 2,
        "dlock_outcomes_total skipped": 1,
        "dlock_wait_seconds_count": 2,
        "dlock_wait_seconds_sum": 0,
        "dlock_hold_seconds_count": 2,
        "dlock_hold_seconds_sum": pytest.approx(7),
        "dlock_leases_lost_total": 2,
        "dlock_backend_errors_total": 1,
    }


@pytest.mark.parametrize(
    "options",
    [
        {"lock_key": [], "lock_needs": [Rate("api", "1/m")]},
        {"lock_key": [], "lock_needs": [Shared("a"), Slots("b", 2), Rate("api", "1/m")]},
        {"lock_needs": [Shared("a"), Rate("api", "1/m")]},
    ],
)
def test_a_wait_for_a_rate_or_a_pause_counts_once(app, dlock, options):
    metrics.enable(app)
    name = secrets.token_hex(4)

    @app.task(name=name, base=SingletonTask, shared=False, **options)
    def job():
        pass

    job()
    job()
    pause("api", 600)
    job.apply()
    until(lambda: samples(REGISTRY.collect(), name).get("dlock_hold_seconds_count") == 3)
    assert samples(REGISTRY.collect(), name) == {
        "dlock_outcomes_total acquired": 3,
        "dlock_wait_seconds_count": 3,
        "dlock_wait_seconds_sum": pytest.approx(660, abs=0.1),
        "dlock_hold_seconds_count": 3,
        "dlock_hold_seconds_sum": pytest.approx(0, abs=0.1),
    }


def test_a_pool_of_one_process_needs_no_folder_but_a_free_port(app):
    metrics.enable(app, port=(port := free_port()))
    worker = SimpleNamespace(app=app, pool_cls=Solo)
    step = metrics._Step(worker)
    step.start(worker)
    try:
        assert "dlock_hold_seconds" in scrape(port)
        with pytest.raises(ConfigurationError, match="its own port"):
            metrics._Step(worker).start(worker)
    finally:
        step.stop(worker)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_a_folder_that_is_not_there_is_refused(app, tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path / "missing"))
    with pytest.raises(ConfigurationError, match="give a folder that exists"):
        metrics.enable(app)


def test_a_missing_extra_gives_the_pip_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    monkeypatch.delitem(sys.modules, "celery_dlock.metrics")
    with pytest.raises(ImportError, match=r"pip install 'celery-dlock\[prometheus\]'"):
        importlib.import_module("celery_dlock.metrics")


@pytest.mark.server
def test_a_prefork_worker_without_the_folder_does_not_start(lab):
    worker = Worker(lab, *MEASURED, environment={"LAB_METRICS_PORT": str(free_port())})
    lab.workers.append(worker)
    until(lambda: worker.status == "exited", what=worker.logs)
    assert worker.process.returncode != 0
    assert "Set PROMETHEUS_MULTIPROC_DIR to an empty folder" in worker.logs()


@pytest.mark.server
def test_a_prefork_worker_adds_up_its_children_living_and_dead(lab):
    port, folder = free_port(), lab.folder / "metrics"
    folder.mkdir()
    environment = {"LAB_METRICS_PORT": str(port), "PROMETHEUS_MULTIPROC_DIR": str(folder)}
    lab.start(*MEASURED, "--max-tasks-per-child=3", slots=2, environment=environment)
    lab.hold(lab.t.queue, "secret")
    waiters = [lab.park(lab.t.queue, "secret") for _ in range(3)]
    assert outcome(lab.t.queue.apply_async(["secret"], on_conflict="skip"))[0] == "REVOKED"
    lab.open("secret")
    assert [value(waiter) for waiter in waiters] == [None] * 3

    def scraped():
        return samples(text_string_to_metric_families(scrape(port)), "queue")

    expected = {
        "dlock_outcomes_total acquired": 4,
        "dlock_outcomes_total parked": 3,
        "dlock_outcomes_total skipped": 1,
        "dlock_wait_seconds_count": 4,
        "dlock_hold_seconds_count": 4,
    }
    until(lambda: expected.items() <= scraped().items(), what=scraped)
    assert scraped()["dlock_wait_seconds_sum"] > 0
    assert "secret" not in scrape(port)
