"""Join and debounce with no worker: their refusals, eager calls and the fixture."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery
from celery.exceptions import Ignore

from celery_dlock import ConfigurationError, LockTimeout
from celery_dlock._celery.config.checks import check_app
from celery_dlock._celery.locking import locking_of
from celery_dlock._conditions.join import POINTER, Join
from celery_dlock.testing import dlock  # noqa: F401
from tests.unit.helpers import define

JOIN = {"on_conflict": "join"}
DEBOUNCE = {"on_conflict": "coalesce", "lock_debounce": 2}


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({**JOIN, "lock_key": "k"}, "Use unique_on"),
        ({**JOIN, "lock_limit": 2}, "needs lock_limit=1"),
        ({**JOIN, "dedupe_on_send": True}, "one task id"),
        ({**JOIN, "skip_result": None}, "skips nothing"),
        ({**JOIN, "lock_ordered": True}, 'needs "queue"'),
        ({**JOIN, "lock_debounce": 2}, 'needs "coalesce"'),
        ({"lock_debounce": 2}, 'needs "coalesce"'),
        ({**DEBOUNCE, "lock_debounce": "soon"}, "give seconds"),
        ({**DEBOUNCE, "lock_debounce_max": 1}, "at least as much"),
        ({**DEBOUNCE, "lock_max_wait": 2}, "none would run"),
        ({**DEBOUNCE, "dedupe_on_send": True}, "does not go with"),
        ({"on_conflict": "coalesce", "lock_debounce_max": 9}, "give lock_debounce too"),
    ],
)
def test_options_with_no_joint_meaning_are_refused(app, options, remedy):
    with pytest.raises(ConfigurationError, match=remedy):
        define(app, **options)


def test_one_call_can_neither_ask_for_join_nor_leave_a_debounce(app):
    with pytest.raises(ConfigurationError, match="give it to the task"):
        define(app).apply_async(on_conflict="join")
    with pytest.raises(ConfigurationError, match='needs "coalesce"'):
        define(app, **DEBOUNCE).apply_async(on_conflict="queue")


@pytest.mark.parametrize(("backend", "why"), [(None, "has none"), ("rpc://", "its own caller")])
def test_join_refuses_a_result_backend_that_shares_nothing(backend, why):
    with Celery(broker="memory://", backend=backend, set_as_current=False) as app:
        task = define(app, **JOIN)
        with pytest.raises(ConfigurationError, match=why):
            check_app(app)
        with pytest.raises(ConfigurationError, match=why):
            task()


def test_a_worker_refuses_results_in_memory_beside_a_shared_store(app, tmp_path):
    app.conf.dlock_backend_url = f"sqlite:///{tmp_path}/locks"
    assert define(app, **JOIN)(1) == 1
    with pytest.raises(ConfigurationError, match="in one process"):
        check_app(app)


@pytest.mark.parametrize("min_hold", [0, 600])
@pytest.mark.parametrize("error", [None, KeyError("k"), Ignore()])
def test_an_eager_call_joins_one_in_another_thread(app, monkeypatch, told, error, min_hold):
    app.conf.task_always_eager = True
    runs, running, met = [], threading.Event(), threading.Event()
    look = Join.shared_result
    monkeypatch.setattr(Join, "shared_result", lambda *args: met.set() or look(*args))

    def body(label):
        runs.append(label)
        running.set()
        assert met.wait(30)
        if error and label == "first":
            raise error
        return label

    is_shared = not isinstance(error, Ignore)
    task = define(app, body, **JOIN, unique_on=[], lock_min_hold=min_hold * is_shared)
    with ThreadPoolExecutor(1) as other:
        other.submit(task.apply, ("first",))
        assert running.wait(30)
        result = task.apply(("second",)).result
    assert runs == (["first"] if is_shared else ["first", "second"])
    assert repr(result) == repr(error if error and is_shared else runs[-1])
    assert ("joined" in [event.outcome for event in told]) == is_shared


def test_a_hold_shares_the_value_until_it_ends(app, dlock):  # noqa: F811
    task = define(app, **JOIN, unique_on="b", lock_min_hold=60)
    assert (task(1), task(2)) == (1, 1)
    dlock.advance(59)
    assert task(3) == 1
    dlock.advance(2)  # The calls that joined have not extended it.
    assert task(4) == 4


@pytest.mark.parametrize("fault", ["inspect", "acquire", "reply"])
def test_a_result_is_shared_if_one_request_for_its_pointer_fails(app, dlock, monkeypatch, fault):  # noqa: F811
    method = "inspect" if fault == "inspect" else "acquire"

    def body(a):
        backend = locking_of(task).store.backend
        real = getattr(backend, method)

        def fail_once(name, *args):
            if name.facet != POINTER:
                return real(name, *args)
            monkeypatch.setattr(backend, method, real)
            if fault == "reply":
                real(name, *args)
            raise backend.unavailable("it timed out")

        monkeypatch.setattr(backend, method, fail_once)
        return a

    task = define(app, body, **JOIN, unique_on=[], lock_min_hold=60, lock_max_wait=1)
    assert (task(1), task(2)) == (1, 1)


def test_a_call_of_another_policy_runs_and_serves_joiners(app, dlock):  # noqa: F811
    task = define(app, **JOIN, unique_on="b", lock_min_hold=10)
    assert (task(1), task.apply((2,), on_conflict="queue").result, task(3)) == (1, 2, 2)


def test_an_inner_call_shares_nothing(app, dlock):  # noqa: F811
    def body(a):
        if a == "outer":
            task("inner")
            raise Ignore
        return a

    task = define(app, body, **JOIN, unique_on=[], lock_min_hold=10)
    task.apply(("outer",))
    assert task("next") == "next"


def test_a_joiner_times_out_under_the_fixture(app, dlock):  # noqa: F811
    task = define(app, **JOIN, lock_max_wait=5)
    dlock.hold(task, 1)
    with pytest.raises(LockTimeout):
        task(1)


def test_an_eager_call_is_not_debounced(app, dlock):  # noqa: F811
    task = define(app, on_conflict="coalesce", lock_debounce=3600)
    store = locking_of(task).store
    began = store.clock.now()
    assert [task.apply((1,)).result, task(1)] == [1, 1]
    assert store.clock.now() == began
