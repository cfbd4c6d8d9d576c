"""``check``, and how every command fails."""

import itertools

import pytest
from celery import Celery

from celery_dlock import Rate, SingletonTask, Slots
from celery_dlock._admission.state import ASIDE
from celery_dlock.backends import Name
from tests.operating.desk import invoke
from tests.support.servers import Redis, free_port

COMMANDS = [("list",), ("show", "k"), ("break", "k"), ("flush", "k"), ("check",)]
COMMANDS += [("pause", "k", "1"), ("resume", "k")]


@pytest.fixture
def app(sqlite_settings):
    """Its broker is only named: `check` does not connect to it."""
    with Celery(broker=f"redis://127.0.0.1:{free_port()}", set_as_current=False) as app:
        app.conf.update(sqlite_settings)
        yield app


@pytest.fixture
def define(app):
    numbers = itertools.count(1)

    def body(a, b):
        pass

    def define(**options):
        app.task(body, name=f"task{next(numbers)}", base=SingletonTask, shared=False, **options)

    return define


def test_it_takes_a_lease_and_leaves_nothing(desk):
    assert "Took, renewed and released a lease" in desk.run("check")
    assert list(desk.backend.scan()) == []


def test_a_sound_app_passes_strictly(app, define):
    define(lock_key="a:{a}", on_conflict="queue", lock_max_wait=86400)
    define(lock_key="a:{b}", on_conflict="retry", acks_late=True)
    define(lock_key="b:{a}", on_conflict="retry", lock_limit=2)
    assert "No warnings" in invoke(app, "check", "--strict")


def test_a_warning_fails_only_a_strict_check(app, define):
    app.conf.dlock_backend_url = "memory://"
    assert "seen by one process only" in invoke(app, "check")
    invoke(app, "check", "--strict", status=1)


@pytest.mark.parametrize("keys", [("k:{a}", ["z", "k:{b:>3}"]), [lambda a, b: a] * 2])
def test_it_warns_of_a_key_shared_with_different_limits(app, define, keys):
    define(lock_key=keys[0], on_conflict="retry", lock_limit=3)
    define(lock_key=keys[1], on_conflict="retry")
    assert "different limits (task1 has 3, task2 has 1)" in invoke(app, "check")


def test_it_warns_of_needs_with_different_numbers(app, define):
    define(lock_needs=[Slots("db:{a}", 3), Rate("api", "5/s"), Rate("mail", "60/m")])
    define(lock_needs=[Slots("db:{b}", 4), Rate("api", "5/s", burst=2), Rate("mail", 1)])
    output = invoke(app, "check")
    assert "key db:{} with different limits (task1 has 3, task2 has 4)" in output
    assert "rate api with different numbers (task1 has 5/s, task2 has 5/s, burst 2)" in output
    assert "mail" not in output


@pytest.mark.parametrize(
    ("timeout", "options", "warning"),
    [
        (60, {"on_conflict": "retry", "lock_max_wait": 600}, "60 s, but task1 may wait 600 s"),
        (2, {"on_conflict": "retry"}, "2 s, but task1 may wait 5 s"),
        (60, {"acks_late": True, "time_limit": 600}, "60 s, but task1 may run 600 s"),
    ],
)
def test_it_warns_of_a_visibility_timeout_that_does_not_fit(app, define, timeout, options, warning):
    app.conf.broker_transport_options = {"visibility_timeout": timeout}
    define(**options)
    assert f"visibility_timeout is {warning}" in invoke(app, "check")


def test_it_warns_of_messages_kept_aside(parking_desk):
    parking_desk.plant(Name("k", ASIDE), "ab", "?")
    assert "key k has messages kept aside" in parking_desk.run("check")


@pytest.mark.server
def test_it_warns_of_eviction_and_of_a_waitlist_that_is_not_persisted(app, define):
    define(on_conflict="queue")
    with Redis("--maxmemory-policy", "allkeys-lru") as redis:
        app.conf.dlock_backend_url = redis.url
        output = invoke(app, "check")
    assert "may evict a held lock" in output
    assert "can lose parked messages" in output


def test_a_wrong_option_fails_the_check_but_not_the_list(app, define):
    define(lock_ttl=-1)
    assert "No such key" in invoke(app, "list")
    assert invoke(app, "check", status=1).startswith("Error: task task1: lock_ttl=-1")


@pytest.mark.parametrize("command", COMMANDS)
def test_an_unreachable_backend_is_one_line_without_the_password(app, command):
    place = f"127.0.0.1:{free_port()}"
    app.conf.dlock_backend_url = f"redis://:hunter2@{place}/0"
    (line,) = invoke(app, *command, status=1).splitlines()
    assert line.startswith(f"Error: redis://{place}/0 is unavailable")
    assert "hunter2" not in line


@pytest.mark.parametrize("command", COMMANDS)
def test_a_misspelt_setting_is_one_line(app, command):
    app.conf.dlock_prefx = "p"
    (line,) = invoke(app, *command, status=1).splitlines()
    assert "Did you mean dlock_prefix?" in line
