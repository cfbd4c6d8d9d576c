"""Which store their settings pick, and what is refused."""

import logging
import tempfile
from unittest.mock import create_autospec

import pytest
import redis
from celery import Celery
from celery.contrib.testing.worker import start_worker
from celery_singleton.backends import RedisBackend

from celery_dlock import ConfigurationError, SingletonTask, current_lease
from celery_dlock._celery.app import runtime_of
from celery_dlock.compat import AlreadyQueued, QueueOnce, Singleton, clear_locks
from tests.compat.conftest import once_on, results_in

AMQP = "amqp://mq.invalid"
ONE, TWO, THREE = (f"redis://:hunter2@cache.invalid/{db}" for db in (1, 2, 3))
TLS = "rediss://cache.invalid/1"


def make_app(*bases, **conf):
    app = Celery(set_as_current=False)
    app.conf.update(conf)
    app.made = [define(app, base) for base in bases]
    return app


def define(app, base, **options):
    def body(name=None):
        return current_lease().key

    return app.task(base=base, name=base.__name__, shared=False, lazy=False, **options)(body)


@pytest.mark.parametrize(
    ("base", "conf", "url"),
    [
        (QueueOnce, {"ONCE": once_on(TWO)}, TWO),
        (QueueOnce, {"ONCE": once_on(TWO), "broker_url": AMQP}, TWO),
        (QueueOnce, {}, ONE),
        (QueueOnce, {"ONCE": {"backend": "my.Backend"}, "dlock_backend_url": THREE}, THREE),
        (Singleton, {"singleton_backend_url": THREE, "result_backend": TWO}, THREE),
        (Singleton, {"singleton_backend_url": "unix:///r.sock"}, "redis+socket:///r.sock"),
        (Singleton, {"result_backend": TWO}, TWO),
        (Singleton, {"result_backend": TLS}, ONE),
        (Singleton, {"result_backend": TLS, "broker_url": AMQP}, TLS),
        (Singleton, {"singleton_backend_class": RedisBackend}, ONE),
        (Singleton, {"task_always_eager": True}, "memory://"),
        (SingletonTask, {"ONCE": once_on(TWO), "singleton_backend_url": TWO}, ONE),
    ],
)
def test_the_store(base, conf, url):
    app = make_app(base, **{"broker_url": ONE, **conf})
    assert runtime_of(app).address().url == url


def test_client_options_come_from_both_celery_and_singleton():
    app = make_app(
        Singleton,
        broker_url=TLS,
        broker_use_ssl={"ssl_ca_certs": "ca.pem"},
        singleton_backend_kwargs={"socket_timeout": 1},
    )
    assert runtime_of(app).address().options == {"ssl_ca_certs": "ca.pem", "socket_timeout": 1}


def test_django_s_namespace_applies():
    app = Celery(set_as_current=False)
    app.config_from_object({"CELERY_ONCE": once_on(TWO)}, namespace="CELERY")
    define(app, QueueOnce)
    assert runtime_of(app).address().url == TWO


@pytest.mark.parametrize("other", [SingletonTask, Singleton])
def test_tasks_that_disagree_on_the_store_are_refused(other):
    app = make_app(QueueOnce, other, broker_url=ONE, ONCE=once_on(TWO))
    with pytest.raises(ConfigurationError, match=r"/1 and .*/2.*Set dlock_backend_url") as raised:
        runtime_of(app).address()
    assert "hunter2" not in str(raised.value)
    app.conf.ONCE = once_on(ONE)
    assert runtime_of(app).address().url == ONE


@pytest.mark.parametrize("given", [True, False])
def test_the_file_backend_is_sqlite_in_its_location(tmp_path, monkeypatch, given):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    location = tmp_path / ("my locks" if given else "celery_once")
    settings = {"location": str(location)} if given else {}
    once = {"backend": "celery_once.backends.File", "settings": settings}
    (task,) = make_app(QueueOnce, broker_url="memory://", ONCE=once).made
    task.apply_async(queue="unread")
    with pytest.raises(AlreadyQueued):
        task.delay()
    assert (location / "dlock.sqlite3").exists()


@pytest.mark.server
@pytest.mark.parametrize("base", [QueueOnce, Singleton])
def test_sender_and_worker_both_use_their_store(own_redis, tmp_path, base):
    url = own_redis.url.replace("/0", "/5")
    store = redis.Redis.from_url(url)
    store.flushall()
    conf = {"ONCE": once_on(url), "singleton_backend_url": url}
    app = make_app(base, broker_url="memory://", result_backend=results_in(tmp_path), **conf)
    app.conf.update(task_default_queue=base.__name__, worker_hijack_root_logger=False)
    result = app.made[0].delay()
    assert store.dbsize() > 0
    level = logging.getLogger().level  # The worker sets it, and later tests read the log.
    with start_worker(app, loglevel=level, perform_ping_check=False, shutdown_timeout=60):
        assert result.get(timeout=60) == app.made[0].keys_for()[0]
    assert list(store.scan_iter("*reservation*")) == []


@pytest.mark.server
def test_clear_locks_needs_no_task_imported(own_redis):
    conf = {"broker_url": own_redis.url, "singleton_backend_url": own_redis.url[:-1] + "6"}
    (task,) = make_app(Singleton, **conf).made
    first = task.delay()
    clear_locks(make_app(**conf))
    assert task.delay().id != first.id


@pytest.mark.parametrize(
    ("base", "conf"),
    [
        (QueueOnce, {"ONCE": {"backend": "my.Backend", "settings": {}}}),
        (Singleton, {"singleton_backend_class": "my.Backend"}),
    ],
)
def test_a_backend_that_can_not_be_imported_is_refused(base, conf):
    (task,) = make_app(base, broker_url="memory://", **conf).made
    with pytest.raises(ConfigurationError, match=r"my.Backend.*can't be imported"):
        task.delay()


@pytest.mark.parametrize(
    ("base", "options", "said"),
    [
        (QueueOnce, {"once": True}, "once is a bool"),
        (QueueOnce, {"once": {"timeout": "soon"}}, "timeout.*soon"),
        (QueueOnce, {"once": {"keys": ["nome"]}}, "'nome' is no parameter"),
        (QueueOnce, {"lock_expiry": 5}, "celery-singleton's"),
        (Singleton, {"lock_expiry": -1}, "lock_expiry=-1"),
        (Singleton, {"once": {}}, "celery-once's"),
    ],
)
def test_a_wrong_option_is_refused_when_the_task_is_bound(base, options, said):
    with pytest.raises(ConfigurationError, match=f"task {base.__name__}: .*{said}"):
        define(make_app(), base, **options)


@pytest.mark.parametrize("base", [QueueOnce, Singleton])
def test_a_task_can_be_mocked(base):
    (task,) = make_app(base, broker_url="memory://").made
    assert create_autospec(task).delay.call_count == 0


@pytest.mark.parametrize("base", [QueueOnce, Singleton])
def test_eager_calls_run_under_the_lock(base):
    (task,) = make_app(base, task_always_eager=True).made
    assert [task.delay("a").get() for _ in range(2)] == task.keys_for("a") * 2
