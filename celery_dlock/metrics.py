"""Prometheus metrics, which `enable` switches on."""

import os
from functools import cache
from pathlib import Path
from wsgiref.simple_server import WSGIServer

from celery import Celery, bootsteps
from celery.concurrency.prefork import TaskPool as Prefork

from celery_dlock._base.native import mutex
from celery_dlock._celery.types import Worker
from celery_dlock._core.events import Event
from celery_dlock._process.runtime import runtime
from celery_dlock.errors import ConfigurationError

try:
    import prometheus_client as prometheus
    from prometheus_client import multiprocess, values
except ImportError as error:
    raise ImportError(
        f"metrics need a client that is not installed ({error}). "
        "Run: pip install 'celery-dlock[prometheus]'"
    ) from None

__all__ = ["enable"]

_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
_BUCKETS = (0.01, 0.05, 0.25, 1, 5, 15, 60, 300, 900, 3600, 14400)


def enable(app: Celery, *, port: int | None = None, address: str = "127.0.0.1") -> None:
    """Record this process's metrics in Prometheus's default registry.

    With a ``port``, a worker of ``app`` serves them there, added up over its pool.
    """
    folder = os.environ.get(_FOLDER)
    if folder is not None and not (folder and Path(folder).is_dir() and os.access(folder, os.W_OK)):
        raise ConfigurationError(f"{_FOLDER}={folder!r}: give a folder that exists and is writable")
    _subscribe()
    runtime.state_of(app, _Endpoint).place = (address, port)
    app.steps["worker"].add(_Step)


@cache
def _subscribe() -> None:
    # Through a relay, since the client's locks may be green, and the renewer must not wait for one.
    runtime.events.subscribers.append(runtime.relay("metrics", _Recorder().record).put)


class _Endpoint:
    """Where an app's workers serve their metrics."""

    def __init__(self, app: Celery) -> None:
        self.place: tuple[str, int | None] = ("", None)


class _Recorder:
    def __init__(self) -> None:
        counter, histogram, task = prometheus.Counter, prometheus.Histogram, ["task"]
        self._outcomes = counter("dlock_outcomes", "How tries at a lock ended", [*task, "outcome"])
        self._wait = histogram("dlock_wait_seconds", "Wait for a lock", task, buckets=_BUCKETS)
        self._hold = histogram("dlock_hold_seconds", "Time under a lock", task, buckets=_BUCKETS)
        self._lost = counter("dlock_leases_lost", "Leases that ended under their holder", task)
        self._errors = counter("dlock_backend_errors", "Failed requests to the backend", task)
        # A fork in mid-update would leave the child with the client's lock taken for good.
        self._guard = guard = mutex()
        os.register_at_fork(
            before=guard.acquire, after_in_parent=guard.release, after_in_child=guard.release
        )

    def record(self, event: Event) -> None:
        task = event.task_name or ""
        with self._guard:
            match event.kind:
                case "acquired" if event.is_first:
                    self._outcomes.labels(task, "acquired").inc()
                    self._wait.labels(task).observe(event.seconds)
                case "released" if event.is_first:
                    self._hold.labels(task).observe(event.seconds)
                case "conflict":
                    self._outcomes.labels(task, event.outcome).inc()
                case "lost":
                    self._lost.labels(task).inc()
                case "backend_error":
                    self._errors.labels(task).inc()


class _Step(bootsteps.StartStopStep):
    """Stops a worker whose metrics would be wrong, and serves those of one that starts."""

    name = "celery_dlock.metrics"
    requires = ("celery.worker.components:Pool",)

    def __init__(self, worker: Worker, **options: object) -> None:
        self._server: WSGIServer | None = None
        # The client chooses when it is imported, whatever the environment says later.
        self._in_files = values.ValueClass is not values.MutexValue
        if issubclass(worker.pool_cls, Prefork) and not self._in_files:
            raise ConfigurationError(
                "under prefork each child would keep its metrics to itself. Set "
                f"{_FOLDER} to an empty folder in the environment that starts the worker: "
                "once prometheus_client is imported it is too late"
            )

    def start(self, worker: Worker) -> None:
        address, port = runtime.state_of(worker.app, _Endpoint).place
        if port is None:
            return
        registry = prometheus.REGISTRY
        if self._in_files:
            registry = prometheus.CollectorRegistry()
            multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        try:
            self._server, _ = prometheus.start_http_server(port, address, registry)
        except OSError as error:
            raise ConfigurationError(
                f"metrics can't be served at {address}:{port} ({error}). "
                "Give each worker of a host its own port"
            ) from None

    def stop(self, worker: Worker) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def terminate(self, worker: Worker) -> None:
        self.stop(worker)
