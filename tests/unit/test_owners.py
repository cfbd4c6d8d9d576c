"""A lease ends with its owner, and only with its owner."""

import contextvars
import os
import subprocess
import sys
import threading

import pytest

from celery_dlock import BackendUnavailable, ConfigurationError, Lock
from celery_dlock.backends import Name, open_backend
from tests.support.waiting import until
from tests.unit.helpers import define, is_free


def run_script(text, **environment):
    command = [sys.executable, "-c", text]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("context_outlives_it", [False, True])
def test_a_lock_is_released_when_its_thread_ends(app, caplog, context_outlives_it):
    lock, context = Lock("k", ttl=600), contextvars.copy_context()
    target = (lambda: context.run(lock.acquire)) if context_outlives_it else lock.acquire
    (thread := threading.Thread(target=target)).start()
    thread.join()
    until(lambda: is_free("k"))
    (error,) = [record for record in caplog.records if record.levelname == "ERROR"]
    assert "'k'" in error.message
    assert "has ended without releasing" in error.message


def test_a_lock_is_released_when_its_greenlet_ends():
    run_script("""
from gevent import monkey; monkey.patch_all()
import gevent
from celery_dlock import Lock
lock = Lock("k", backend="memory://", ttl=600)
kept = gevent.spawn(lock.acquire)
assert kept.get()
assert lock.acquire(timeout=60)
""")


@pytest.mark.parametrize("base", [{}, {"base": None}], ids=["locked", "plain"])
def test_a_task_that_raises_leaves_no_lock(app, caplog, base):
    def body():
        Lock("inner").acquire()
        Lock("outer").acquire()
        raise ValueError

    with Lock("outer"):
        assert define(app, body, **base).apply().failed()
        assert (is_free("inner"), is_free("outer")) == (True, False)
    assert is_free("outer")
    assert "still had <Lock 'inner'> when it raised" in caplog.text


def test_a_task_that_returns_keeps_its_lock_with_one_warning(app, caplog):
    caplog.set_level("WARNING")
    lock = Lock("k")
    define(app, lambda: lock.acquire()).apply()
    assert define(app, lambda: 1 / 0).apply().failed()
    assert not is_free("k")
    assert caplog.text.count("still had <Lock 'k'> when it returned") == 1
    lock.release()


def test_a_fork_that_exits_releases_nothing(tmp_path):
    run_script(f"""
import os, sys
from celery import Celery
from celery_dlock import Lock, SingletonTask
app = Celery(broker="memory://")
app.conf.dlock_backend_url = "sqlite:///{tmp_path}/db"

@app.task(base=SingletonTask, bind=True, name="forks")
def forks(self):
    with Lock("k") as lease:
        if (child := os.fork()) == 0:
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert Lock("k").holders() and self.holders()

forks()
""")


def test_a_silent_store_costs_no_lease_in_another(monkeypatch):
    silent, healthy, over = open_backend("memory://"), open_backend("memory://"), threading.Event()

    def hang(*_):
        over.wait()
        raise BackendUnavailable("silent")

    monkeypatch.setattr(silent, "renew", hang)
    with Lock("k", backend=silent, ttl=0.5), Lock("k", backend=healthy, ttl=6):
        try:
            until(lambda: not silent.inspect(Name("k")))
            until(lambda: any(t.renewed for t in healthy.inspect(Name("k"))), timeout=10)
        finally:
            over.set()


IN_A_THREAD = """
from concurrent.futures import ThreadPoolExecutor
from celery import Celery
from celery_dlock import Lock

def configured(name, **settings):
    app = Celery(name)
    app.conf.update(dlock_backend_url="sqlite:///{folder}/db", dlock_prefix="web", **settings)
    return app

def in_a_thread(**options):
    return ThreadPoolExecutor(1).submit(lambda: Lock("k", **options).holders())
"""


def test_another_thread_finds_the_only_configured_app(tmp_path):
    script = """
bare, app = Celery("bare"), configured("web")
with Lock("k"):
    assert in_a_thread().result()
    assert in_a_thread(backend=app.conf.dlock_backend_url).result()
    same = configured("same")
    assert in_a_thread().result()
    other = configured("other")
    other.conf.dlock_prefix = "other"
    print(in_a_thread().exception())
    app.set_default()
    assert in_a_thread().result()
"""
    elsewhere = {"CELERY_BROKER_URL": "memory://"}
    done = run_script(IN_A_THREAD.format(folder=tmp_path) + script, **elsewhere)
    assert "the process has several" in done.stdout


def test_a_lock_made_before_its_app_was_configured_uses_the_prefix(app, tmp_path):
    early = Lock("k", backend=(url := f"sqlite:///{tmp_path}/db"))
    app.conf.dlock_prefix = "set later"
    with early:
        assert not is_free("k", backend=url)


@pytest.mark.parametrize("kind", [ValueError, ConfigurationError])
def test_a_negative_timeout_is_refused_as_by_rlock(app, kind):
    with pytest.raises(kind, match="timeout=-2"):
        Lock("k").acquire(timeout=-2)


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_lock_that_a_task_leaves_no_reference_to_is_released(app, caplog, in_a_cycle):
    def body():
        locks = [Lock("inner"), Lock("outer")]
        assert all(lock.acquire() and lock.acquire() for lock in locks)
        if in_a_cycle:
            locks.append(locks)

    with Lock("outer"):
        assert define(app, body).apply().successful()
        assert (is_free("inner"), is_free("outer")) == (True, False)
    assert is_free("outer")
    errors = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert "left no reference to <Lock 'inner'>" in errors[0]


def test_a_lock_whose_reference_a_later_task_drops_is_released(app):
    kept = [Lock("k")]
    define(app, lambda: kept[0].acquire()).apply()
    assert not is_free("k")
    define(app, lambda: kept.clear(), name="later").apply()
    assert is_free("k")
