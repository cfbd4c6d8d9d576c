import time

import pytest
from celery import Celery

from celery_dlock import SingletonTask
from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends._step import Batch, Push, Put, Read, Step, micros
from celery_dlock.backends._swap import digest
from celery_dlock.errors import BackendUnavailable, ConfigurationError
from tests.stores import unreadable, wake_ups
from tests.support.coordinators import Consul
from tests.support.manual import samples
from tests.support.stores import PATIENT, backend_on
from tests.support.waiting import until

pytestmark = pytest.mark.server

KEY = Name("job")
LONG = 600
KEYS, AGENT = samples("docs/stores/zookeeper-consul.md", "hcl")[0].splitlines(keepends=True)


@pytest.fixture(scope="module")
def server():
    with Consul() as server:
        yield server


def backend_with(server, rules, **options):
    """A backend whose token has these rules and no others."""
    policy = server.call("PUT", "acl/policy", {"Name": str(time.time_ns()), "Rules": rules})
    token = server.call("PUT", "acl/token", {"Policies": [{"ID": policy["ID"]}]})["SecretID"]
    return open_backend(server.url.replace(server.secret, token), {**PATIENT, **options})


@pytest.mark.parametrize("ttl", [0.1, 1.5])
def test_a_dead_holder_keeps_its_key_for_the_ttl_and_under_two_seconds_more(server, ttl):
    backend = backend_on(server)
    before = time.monotonic()
    backend.acquire(KEY, Claim("a", ttl))
    after = time.monotonic()

    def taken_over():
        asked = time.monotonic()
        granted = backend.acquire(KEY, Claim("b", LONG)).fence
        assert granted or asked < after + ttl + 2
        return granted

    until(taken_over)
    assert time.monotonic() > before + ttl


def test_no_worker_s_clock_ends_a_lease_early(server, monkeypatch):
    """The holder's clock gives the earliest fraction of a second, and the rival's the latest."""
    time_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: time_ns() - 3600 * 10**9)
    holder = backend_on(server)
    monkeypatch.setattr(time, "time_ns", lambda: time_ns() + 3600 * 10**9)
    rival = backend_on(server, prefix=holder.prefix)
    until(lambda: 0.6 < time.time() % 1 < 0.8)
    before = time.monotonic()
    holder.acquire(KEY, Claim("a", 0.9))
    until(lambda: rival.acquire(KEY, Claim("b", LONG)).fence)
    assert time.monotonic() > before + 0.9


@pytest.mark.parametrize("jump", [-3600, 3600])
def test_a_jump_of_the_worker_s_clock_does_not_move_the_store_s(server, monkeypatch, jump):
    backend, time_ns = backend_on(server), time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: time_ns() + jump * 10**9)
    for _ in range(3):
        before = time_ns() // 1000
        now = backend.apply(Step(reads=[Read(KEY)])).now
        assert before - 10_000 <= now <= time_ns() // 1000 + 10_000


def test_a_rate_s_starts_are_spaced_by_less_than_the_clock_s_second(server):
    backend, before = backend_on(server), micros(time.time())
    reply = backend.apply(Step([Batch((), [Push(KEY, "a", "", 5000)])], [Read(KEY, "a")]))
    assert before - 1 <= reply.now == reply.found[0].rows[0].at - 5000 <= micros(time.time())


def test_the_documented_policy_is_enough(server):
    backend = backend_with(server, KEYS + AGENT)
    assert backend.acquire(KEY, Claim("a", LONG)).fence
    assert [name for name, _ in backend.scan()] == [KEY]
    lists = [Name("job", "@line"), Name("", "@due")]
    parking = Batch((), [Put(name, "a", "", "", 0) for name in lists])
    reply = backend.apply(Step([parking], [Read(name, count=9) for name in lists]))
    assert [len(found.rows) for found in reply.found] == [1, 1]
    assert backend.release(KEY, "a").held
    backend.purge()
    wake_ups.assert_hears(backend, backend)


@pytest.mark.parametrize(
    ("rules", "told"),
    [
        (KEYS, "agent:read"),
        (AGENT, "Permission denied|may not write"),
        (AGENT + KEYS.replace("write", "read"), "may not write"),
    ],
)
def test_a_token_that_lacks_a_right_is_told_so(server, rules, told):
    with pytest.raises(BackendUnavailable, match=told):
        backend_with(server, rules).acquire(KEY, Claim("a", LONG))


@pytest.mark.parametrize("rules", [AGENT, AGENT + KEYS.replace("dlock", "other")])
def test_to_a_token_that_may_not_read_the_store_does_not_look_empty(server, rules):
    open_backend(server.url, PATIENT).acquire(name := Name(rules), Claim("a", LONG))
    backend = backend_with(server, rules)
    for call in (
        lambda: backend.inspect(name),
        lambda: backend.renew([(name, "a", LONG)], LONG),
        lambda: backend.release(name, "a"),
        lambda: list(backend.scan()),
    ):
        with pytest.raises(BackendUnavailable, match="may not read"):
            call()
    assert open_backend(server.url, PATIENT).release(name, "a").held


def test_a_token_that_may_only_read_sees_the_holders(server):
    writer, name = open_backend(server.url, PATIENT), Name("watched")
    reader = backend_with(server, AGENT + KEYS.replace("write", "read"))
    assert reader.inspect(name) == []
    writer.acquire(name, Claim("a", LONG))
    assert [tenure.owner for tenure in reader.inspect(name)] == ["a"]
    assert writer.release(name, "a").held


@pytest.mark.filterwarnings("ignore:Unverified HTTPS request")
@pytest.mark.parametrize(
    ("variables", "options", "connects"),
    [
        ({"HTTP_SSL": "1", "HTTP_SSL_VERIFY": "1"}, {}, False),
        ({"HTTP_SSL": "1", "HTTP_SSL_VERIFY": "0"}, {}, True),
        ({"HTTP_SSL": "1", "CACERT": "{}"}, {}, True),
        ({}, {"scheme": "HTTPS", "verify": "false"}, True),
        ({"HTTP_SSL": "true"}, {"verify": "true"}, False),
    ],
)
def test_a_tls_setting_does_what_it_says(server, monkeypatch, variables, options, connects):
    for name, value in variables.items():
        monkeypatch.setenv(f"CONSUL_{name}", value.format(server.certificate))
    backend = open_backend(server.tls(server.certificate)[0], PATIENT | options, "tls")
    if connects:
        assert backend.inspect(KEY) == []
    else:
        with pytest.raises(BackendUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
            backend.inspect(KEY)


def test_the_token_comes_from_the_options_the_url_or_else_the_environment(server, monkeypatch):
    bare = f"consul://127.0.0.1:{server.port}"
    monkeypatch.setenv("CONSUL_HTTP_TOKEN", server.secret)
    assert open_backend(bare, PATIENT).inspect(KEY) == []
    monkeypatch.setenv("CONSUL_HTTP_TOKEN", "wrong")
    assert open_backend(server.url, PATIENT).inspect(KEY) == []
    assert open_backend(bare, {**PATIENT, "token": f"{server.secret}\n"}).inspect(KEY) == []


def test_the_datacenter_passes_through(server):
    assert backend_on(server, dc="dc1").acquire(KEY, Claim("a", LONG)).fence
    with pytest.raises(BackendUnavailable, match="No path to datacenter"):
        backend_on(server, dc="elsewhere").inspect(KEY)


def test_a_client_agent_is_refused_unless_its_clock_is_trusted(server):
    with Consul(joining=server) as agent:
        with pytest.raises(BackendUnavailable, match=r"no server.*trust_agent_clock"):
            backend_on(agent).acquire(KEY, Claim("a", LONG))
        assert backend_on(agent, trust_agent_clock=True).acquire(KEY, Claim("a", LONG)).fence


def test_a_value_that_another_program_wrote_affects_only_its_key(server):
    backend = backend_on(server)
    unreadable.hold_three(backend)
    for value in None, "text", [7, ""], [["damaged", "lock"], 7]:
        server.call("PUT", f"kv/{backend.prefix}.leases/{digest(*unreadable.BAD)}", value)
        unreadable.assert_only_that_key_fails(backend)


def test_a_call_may_have_ten_keys_and_no_more(server):
    app = Celery("keys", set_as_current=False)
    app.conf.update(dlock_backend_url=server.url, dlock_backend_options=PATIENT)

    @app.task(base=SingletonTask, lock_key=lambda n: list(map(str, range(n))), on_conflict="queue")
    def hold(n):
        return len(hold.lease.fences)

    assert hold(10) == 10
    with pytest.raises(ConfigurationError, match=r"11 keys and needs, .* may have 10"):
        hold(11)
