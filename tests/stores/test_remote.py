"""What PostgreSQL, MySQL, MariaDB, ZooKeeper and Consul must all do."""

import multiprocessing
import os
import re
import secrets
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress

import pytest

from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends.suite import BackendSuite
from celery_dlock.errors import BackendUnavailable
from tests.stores import silence, wake_ups
from tests.stores.commits import before_the_commit
from tests.support.certificates import certify
from tests.support.databases import PgBouncer
from tests.support.proxy import Proxy
from tests.support.servers import ROOT
from tests.support.stores import PATIENT, STORES, backend_on
from tests.support.waiting import until

pytestmark = pytest.mark.server

KEY = Name("job")
LONG = 600


@pytest.fixture(scope="module", params=STORES)
def server(request):
    with STORES[request.param]() as server:
        yield server


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


def owners(backend):
    return [tenure.owner for tenure in backend.inspect(KEY)]


def eventually(call):
    """The call's result once it gets through. A short timeout may pass on a busy machine."""

    def attempt():
        with suppress(BackendUnavailable):
            return [call()]

    return until(attempt)[0]


def assert_fails_soon(call):
    started = time.monotonic()
    with pytest.raises(BackendUnavailable, match="is unavailable"):
        call()
    assert time.monotonic() - started < 8


class TestContract(BackendSuite):
    @pytest.fixture
    def url(self, server):
        return server.url

    @pytest.fixture
    def options(self):
        return PATIENT


@pytest.fixture
def warm(server, proxy):
    """A backend behind the proxy that is connected, and knows the store's time."""
    backend = backend_on(server, proxy)
    for _ in range(3):
        cycle(backend)
    return backend


def cycle(backend):
    assert backend.acquire(KEY, Claim("a", LONG), also="mark").fence
    assert backend.release(KEY, "a").held


def test_a_lease_whose_reply_is_lost_is_found_by_asking_again(server, proxy, monkeypatch):
    direct = backend_on(server)
    backend = backend_on(server, proxy, direct.prefix, timeout=0.5)

    def drop_the_next_reply():
        proxy.replies_to_drop = 1

    def acquire_unheard():
        proxy.heal()
        eventually(lambda: backend.acquire(KEY, Claim("a", LONG)))
        eventually(lambda: backend.release(KEY, "a"))
        if hasattr(backend, "_nodes"):  # Its first request only reads.
            before_the_commit(backend, monkeypatch, drop_the_next_reply)
        else:
            drop_the_next_reply()
        with pytest.raises(BackendUnavailable):
            backend.acquire(KEY, Claim("a", LONG))
        return owners(direct) == ["a"]  # Unless the lost reply was to a new connection.

    until(acquire_unheard)
    assert eventually(lambda: backend.acquire(KEY, Claim("a", LONG))).repeated
    assert owners(direct) == ["a"]


def test_a_connection_that_was_closed_fails_no_acquire_and_no_release(warm, proxy):
    proxy.cut()
    answer = warm.acquire(KEY, Claim("a", LONG))
    assert (bool(answer.fence), answer.repeated) == (True, False)
    proxy.cut()
    assert warm.release(KEY, "a").held


def test_a_lease_that_was_broken_is_not_released_again(server, warm):
    other = backend_on(server, prefix=warm.prefix)
    first = warm.acquire(KEY, Claim("a", LONG)).fence
    assert other.acquire(KEY, Claim("a", LONG)).fence == first
    assert other.release(KEY, "a").held
    assert other.acquire(KEY, Claim("b", LONG)).fence > first
    assert not warm.release(KEY, "a").held
    assert owners(warm) == ["b"]


def test_every_call_fails_at_once_while_the_server_is_down(server, proxy):
    backend = backend_on(server, proxy)
    backend.acquire(KEY, Claim("a", LONG))
    proxy.down()
    assert_fails_soon(lambda: backend.acquire(KEY, Claim("b", LONG)))
    assert_fails_soon(lambda: backend.renew([(KEY, "a", LONG)], LONG))
    assert_fails_soon(lambda: backend.release(KEY, "a"))
    assert_fails_soon(lambda: list(backend.scan()))
    assert_fails_soon(backend.purge)
    proxy.heal()
    assert backend.release(KEY, "a").held


def test_calls_to_a_silent_server_end_on_an_open_connection_and_a_new_one(server, proxy):
    backend = backend_on(server, proxy, timeout=0.3)
    eventually(lambda: backend.acquire(KEY, Claim("a", LONG)))
    proxy.silent = True
    for _ in "open", "new":
        assert_fails_soon(lambda: backend.renew([(KEY, "a", LONG)], LONG))
    proxy.heal()
    assert eventually(lambda: owners(backend)) == ["a"]


def test_a_call_to_a_frozen_server_ends(server):
    backend = backend_on(server, timeout=0.3)
    eventually(lambda: backend.acquire(KEY, Claim("a", LONG)))
    server.freeze()
    try:
        os.waitid(os.P_PID, server.process.pid, os.WSTOPPED)  # Its threads stop one by one.
        assert_fails_soon(lambda: backend.renew([(KEY, "a", LONG)], LONG))
    finally:
        server.thaw()
    assert eventually(lambda: owners(backend)) == ["a"]


def test_leases_and_fences_survive_a_crash_and_the_next_call_works(server):
    backend = backend_on(server)
    first = backend.acquire(KEY, Claim("a", LONG)).fence
    server.restart()
    assert backend.acquire(KEY, Claim("b", LONG)).fence is None
    assert backend.release(KEY, "a").held
    assert backend.acquire(KEY, Claim("b", LONG)).fence > first


@pytest.mark.parametrize("error", [3600, -3600])
def test_a_client_whose_clock_is_an_hour_off_takes_and_loses_no_lease(server, monkeypatch, error):
    backend = backend_on(server)
    backend.acquire(KEY, Claim("a", LONG))
    time_ns = time.time_ns
    with monkeypatch.context() as clock:
        clock.setattr(time, "time_ns", lambda: time_ns() + error * 10**9)
        clock.setattr(time, "time", lambda: time.time_ns() / 1e9)
        skewed = backend_on(server, prefix=backend.prefix)
        skewed.purge()
        assert skewed.acquire(KEY, Claim("b", LONG)).fence is None
        assert skewed.acquire(Name("other"), Claim("b", LONG)).fence
    (tenure,) = backend.inspect(Name("other"))
    assert LONG - 60 < tenure.remaining <= LONG + 1


def test_purge_deletes_what_has_expired_and_nothing_else(server):
    backend = backend_on(server)
    backend.acquire(KEY, Claim("a", LONG))
    for key in "xyz":
        backend.acquire(Name(key), Claim("a", 0.1))
    until(lambda: len(list(backend.scan())) == 1)
    backend.purge()
    assert [name for name, _ in backend.names(["lock"])] == [KEY]


def test_a_fork_leaves_the_connections_of_other_threads_alone(server, proxy):
    backend = backend_on(server, proxy)
    connected, forked, found = threading.Event(), threading.Event(), []

    def hold():
        backend.acquire(KEY, Claim("a", LONG))
        connected.set()
        forked.wait()
        found.append(owners(backend))

    thread = threading.Thread(target=hold)
    thread.start()
    assert connected.wait(60)
    child = multiprocessing.get_context("fork").Process(target=backend.inspect, args=(KEY,))
    child.start()
    child.join()
    proxy.refusing = True  # Only the connection from before the fork can serve now.
    forked.set()
    thread.join()
    assert (child.exitcode, found) == (0, [["a"]])


@pytest.mark.parametrize("library", ["gevent", "eventlet"])
def test_a_real_thread_renews_beside_greenlets(server, library, tmp_path_factory):
    command = [sys.executable, "-m", "tests.support.green_client", library, server.url]
    # Compiling the clients anew for each run would take most of its time.
    bytecode = tmp_path_factory.getbasetemp() / "bytecode"
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bytecode)}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
    assert "Traceback" not in done.stderr


@pytest.fixture
def notifying(server):
    if isinstance(server, PgBouncer) or not backend_on(server).capabilities.wake_ups:
        pytest.skip("waiters poll")


@pytest.mark.usefixtures("notifying")
def test_listeners_learn_of_an_outage_and_hear_again_after_it(server, proxy):
    wake_ups.check_an_outage(backend_on(server, proxy), [proxy])


@pytest.mark.usefixtures("notifying")
@pytest.mark.parametrize("library", ["gevent", "eventlet"])
def test_hundreds_of_greenlets_listen_on_few_connections(server, library, tmp_path_factory):
    wake_ups.check_greenlets(library, server.url, {}, tmp_path_factory.getbasetemp() / "bytecode")


def test_tls_checks_the_servers_certificate(server, tmp_path):
    url, options = server.tls(server.certificate)
    backend = open_backend(url, {**options, **PATIENT}, secrets.token_hex(4))
    assert backend.acquire(KEY, Claim("a", LONG)).fence
    url, options = server.tls(certify(tmp_path))
    assert_fails_soon(lambda: open_backend(url, options).inspect(KEY))


def test_a_wrong_password_is_refused_and_no_password_is_shown(server, caplog):
    caplog.set_level(1)
    backend = backend_on(server)
    backend.acquire(KEY, Claim("a", LONG))
    wrong = open_backend(server.url.replace("42@", "43@"), PATIENT, backend.prefix)
    with pytest.raises(BackendUnavailable) as refusal:
        wrong.release(KEY, "a")
    shown = "".join(traceback.format_exception(refusal.value)) + caplog.text + repr(backend)
    assert f"127.0.0.1:{server.port}" in str(refusal.value)
    assert "sesame" not in shown
    assert server.secret[:-2] not in shown
    assert owners(backend) == ["a"]


def test_a_server_that_falls_silent_during_the_tls_handshake_or_the_login_is_given_up(server):
    backend_on(server).inspect(KEY)  # Creates the tables.
    url, options = server.tls(server.certificate)
    silence.check_each_step(url, options, int(re.search(r"127.0.0.1:(\d+)", url)[1]))
