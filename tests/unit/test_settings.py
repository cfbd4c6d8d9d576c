import ssl
import subprocess
import sys
from types import SimpleNamespace

import pytest
from celery import Celery

from celery_dlock import ConfigurationError, Lock
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.config.settings import address_of, prefix_of

AMQP, REDIS, OTHER = "amqp://mq.invalid", "redis://one.invalid/0", "rediss://two.invalid/1"
STAGING = {"global_keyprefix": "staging:"}
TLS = {"ssl_ca_certs": "ca.pem"}


def address(**conf):
    app = Celery(set_as_current=False)
    app.conf.update(conf)
    return tuple(address_of(app))[:3]


@pytest.mark.parametrize(
    ("conf", "expected"),
    [
        ({"broker_url": REDIS, "result_backend": OTHER}, (REDIS, {}, True)),
        ({"broker_url": REDIS, "broker_use_ssl": TLS}, (REDIS, TLS, True)),
        (
            {"broker_url": REDIS, "dlock_backend_url": OTHER, "broker_use_ssl": TLS},
            (OTHER, {}, True),
        ),
        (
            {"broker_url": "redis://one.invalid/1", "broker_port": 7000},
            ("redis://one.invalid/1", {"port": 7000}, True),
        ),
        ({"broker_url": OTHER}, (OTHER, {"ssl_cert_reqs": ssl.CERT_NONE}, True)),
        ({"broker_url": REDIS, "task_always_eager": True}, ("memory://", {}, True)),
        ({"broker_url": "memory://"}, ("memory://", {}, True)),
        (
            {"broker_url": AMQP, "result_backend": OTHER, "redis_backend_use_ssl": TLS},
            (OTHER, TLS, False),
        ),
        (
            {"broker_url": AMQP, "result_backend": REDIS, "redis_password": "p"},
            (REDIS, {"password": "p"}, False),
        ),
        (
            {
                "broker_url": ["sentinel://a", "sentinel://b"],
                "broker_transport_options": {"master_name": "m", "visibility_timeout": 9},
                "dlock_backend_options": {"replicas": 1},
            },
            ("sentinel://a;sentinel://b", {"master_name": "m", "replicas": 1}, True),
        ),
    ],
)
def test_the_default_backend(conf, expected):
    assert address(**conf) == expected


def test_both_ends_of_a_filesystem_broker_share_one_database(tmp_path):
    def url(into, out):
        folders = {"data_folder_in": str(tmp_path / into), "data_folder_out": str(tmp_path / out)}
        return address(broker_url="filesystem://", broker_transport_options=folders)[0]

    assert url("a", "b") == url("b", "a") == f"sqlite:///{tmp_path}/a/dlock.sqlite3"


def test_a_lock_local_to_one_host_is_no_default_for_many():
    with pytest.raises(ConfigurationError, match="Set dlock_backend_url"):
        address(broker_url=AMQP, result_backend="db+sqlite:///results.db")


@pytest.mark.parametrize(
    ("conf", "prefix"),
    [
        ({"broker_url": REDIS}, "dlock"),
        ({"broker_url": REDIS, "broker_transport_options": STAGING}, "staging:dlock"),
        ({"broker_url": ["sentinel://a"], "broker_transport_options": STAGING}, "staging:dlock"),
        ({"broker_url": REDIS, "broker_transport_options": STAGING, "dlock_prefix": "x"}, "x"),
        ({"broker_transport_options": STAGING, "dlock_backend_url": REDIS}, "dlock"),
        ({"result_backend": REDIS, "result_backend_transport_options": STAGING}, "staging:dlock"),
        ({"dlock_prefix": 2024}, "2024"),
    ],
)
def test_the_prefix(conf, prefix):
    app = Celery(set_as_current=False)
    app.conf.update(conf)
    assert prefix_of(app) == prefix


@pytest.mark.parametrize("prefix", ["billing\n", " billing", b"billing", ("billing",), (), False])
def test_a_prefix_that_would_be_another_is_refused(app, prefix):
    app.conf.dlock_prefix = prefix
    with pytest.raises(ConfigurationError, match="dlock_prefix="):
        Lock("k").acquire()


@pytest.mark.parametrize(
    ("name", "namespace", "meant"),
    [
        ("DLOCK_BACKEND_URL", "CELERY", r"mean CELERY_DLOCK_BACKEND_URL\?"),
        ("CELERY_DLOCK_BACKEND_URL", "JOBS", r"mean JOBS_DLOCK_BACKEND_URL\?"),
        ("CELERY_DLOCK_BACKEND_URL", None, 'namespace="CELERY"'),
        ("DLOCK_BACKEND_URL", None, r"mean dlock_backend_url\?"),
        ("CELERY_DLOCK_PREFX", "CELERY", r"mean CELERY_DLOCK_PREFIX\?"),
    ],
)
def test_a_setting_that_would_not_be_read_is_refused_outside_a_worker_too(name, namespace, meant):
    with Celery(broker="memory://") as app:
        app.config_from_object(SimpleNamespace(**{name: OTHER}), namespace=namespace)
        with pytest.raises(ConfigurationError, match=meant):
            Lock("k").acquire()


def test_a_setting_may_also_stand_under_a_name_that_is_not_read():
    with Celery(broker="memory://") as app:
        settings = {"DLOCK_PREFIX": "both", "CELERY_DLOCK_PREFIX": "both"}
        app.config_from_object(settings, namespace="CELERY")
        assert runtime_of(app).store().backend.prefix == "both"


def test_a_report_that_a_program_asks_for_shows_no_password(app):
    app.conf.dlock_backend_url = f"{REDIS}?password=hunter2"
    assert "dlock_backend_url: 'redis://********'" in app.bugreport()


def test_settings_are_read_under_a_namespace():
    app = Celery(set_as_current=False)
    app.config_from_object({"CELERY_DLOCK_BACKEND_URL": OTHER}, namespace="CELERY")
    assert address_of(app).url == OTHER


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (
            "mongodb://user:hunter2@db.invalid",
            "no backend has the URL scheme mongodb://. Use one of",
        ),
        (":hunter2@db.invalid:6379", "has no scheme"),
        ("redis://:hunter2", "malformed"),
        ("redis://:hunter2/x@db.invalid", "percent-encoded"),
        ("redis://:hunter2@db.invalid/zero", "database is no number"),
        ("redis://:hunter2@a.invalid;redis://:hunter2@b.invalid", "several servers"),
        ("sqlite://", "must name a file"),
    ],
)
def test_a_wrong_url_is_named_without_its_password(url, message):
    with pytest.raises(ConfigurationError, match=message) as raised:
        Lock("k", backend=url)
    assert "hunter2" not in str(raised.value)
    assert raised.value.__context__ is None or raised.value.__suppress_context__


def test_importing_and_defining_open_no_connection_and_start_no_thread():
    program = """
import _thread, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "sqlite3.connect") and print(event))
import celery, celery_dlock
app = celery.Celery(broker="redis://127.0.0.1:9")
def f(): pass
app.task(f, base=celery_dlock.SingletonTask).keys_for()
celery_dlock.Lock("k", backend="redis://127.0.0.1:9")
print(_thread._count())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "0\n"
