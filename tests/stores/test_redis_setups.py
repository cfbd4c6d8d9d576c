"""Redis as people run it: with limited users, full, or with keys that another program wrote."""

import re
import secrets

import pytest

from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends._step import Batch, Delete, Put, Step
from celery_dlock.backends.suite import BackendSuite, StepSuite
from celery_dlock.errors import BackendUnavailable
from tests.stores import wake_ups
from tests.stores.steps import change, park, rows
from tests.support.redis_sets import documented_acl, limit_user
from tests.support.servers import Redis, free_port
from tests.support.waiting import until

pytestmark = pytest.mark.server

KEY, OTHER = Name("job"), Name("other")
LINE, OTHER_LINE = Name("job", "@line"), Name("other", "@line")
CLAIM = Claim("a", 60)


@pytest.fixture(scope="module")
def server():
    with Redis() as server:
        yield server


@pytest.fixture
def backend(server):
    return open_backend(server.url, prefix=secrets.token_hex(4))


class TestTheDocumentedUser(BackendSuite, StepSuite):
    @pytest.fixture
    def url(self, server):
        server.client.acl_log_reset()
        rules = [rule for rule in documented_acl() if not rule.startswith(("~", "&"))]
        yield limit_user([server], server.url.replace("/0", "/1"), "~*", "&*", *rules)
        refused = {entry["object"] for entry in server.client.acl_log()}
        assert {command for command in refused if not command.startswith("client")} == set()


def test_a_server_with_slots_and_no_cluster_commands_works_with_the_prefix_that_is_advised():
    sharding = "--cluster-enabled", "yes", "--cluster-port", free_port()
    with Redis(*sharding, "--rename-command", "CLUSTER", "SECRET") as server:
        server.client.execute_command("SECRET", "ADDSLOTSRANGE", 0, 16383)
        until(lambda: b"cluster_state:ok" in server.client.execute_command("SECRET", "INFO"))
        for url in server.url, server.url.replace("redis", "redis+cluster"):
            with pytest.raises(BackendUnavailable, match=r"dlock_prefix = '\{shop\}'"):
                open_backend(url, prefix="shop").acquire(KEY, CLAIM)
        backend = open_backend(server.url, prefix="{shop}")
        assert all(backend.acquire(name, CLAIM, also="mark").fence for name in (KEY, OTHER))
        assert backend.renew([(KEY, "a", 60), (OTHER, "a", 60)], 9) == [True, True]
        assert {name for name, _ in backend.scan()} == {KEY, OTHER}
        assert park(backend, LINE, data="long" * 1000)
        assert backend.release(KEY, "a").held


def test_the_documented_user_hears_notifications(server):
    backend = open_backend(limit_user([server], server.url, *documented_acl()))
    wake_ups.assert_hears(backend, backend)


@pytest.mark.parametrize("lacking", [("&dlock:*",), ("&dlock:*", "+publish", "+subscribe")])
def test_a_user_who_may_not_subscribe_polls(server, lacking):
    rules = [rule for rule in documented_acl() if rule not in lacking]
    wake_ups.assert_polls(open_backend(limit_user([server], server.url, "resetchannels", *rules)))


@pytest.mark.parametrize("library", ["gevent", "eventlet"])
def test_hundreds_of_greenlets_listen_on_few_connections(server, library, tmp_path_factory):
    wake_ups.check_greenlets(library, server.url, {}, tmp_path_factory.getbasetemp() / "bytecode")


def test_stamps_rise_even_if_the_clock_has_gone_back(server, backend):
    server.client.set(f"{backend.prefix}:stamp", 2**52)
    assert 2**52 < park(backend, LINE, "b") < park(backend, LINE, "a")
    assert [row.id for row in rows(backend, LINE)] == ["b", "a"]


def test_a_server_that_would_lose_waiting_calls_is_refused_by_its_setting():
    with Redis() as server:
        backend = open_backend(server.url)
        assert backend.refusals(parking=False) == []
        (refusal,) = backend.refusals(parking=True)
        assert "appendonly yes" in refusal
        unknowing = open_backend(limit_user([server], server.url, *documented_acl()))
        assert unknowing.refusals(parking=True) == []
        server.client.config_set("save", "3600 1")
        server.client.config_set("maxmemory-policy", "volatile-lru")
        assert backend.refusals(parking=True) == []
        server.client.config_set("maxmemory-policy", "allkeys-lfu")
        (refusal,) = backend.refusals(parking=True)
        assert "maxmemory-policy is allkeys-lfu" in refusal


def test_a_volatile_policy_evicts_no_lease_and_no_waiter():
    with Redis("--maxmemory", "4mb", "--maxmemory-policy", "volatile-lru") as server:
        backend = open_backend(server.url)
        backend.acquire(KEY, CLAIM)
        park(backend, LINE, data="long" * 1000)
        for number in range(200):
            server.client.set(f"cache{number}", "x" * 50_000, ex=600)
        assert server.client.info("stats")["evicted_keys"] > 100
        assert backend.renew([(KEY, "a", 60)], 9) == [True]
        assert [row.data for row in rows(backend, LINE)] == ["long" * 1000]


def test_a_user_without_info_is_told_what_was_not_checked(server, caplog):
    backend = open_backend(limit_user([server], server.url, "~*", "+@all", "-@dangerous"))
    assert backend.risks(parking=True) == []
    assert "refuses INFO" in caplog.text


def test_a_user_without_time_is_told_where_the_commands_are_listed(server):
    url = limit_user([server], server.url, "~*", "+@read", "+@write", "+@scripting", "+@connection")
    with pytest.raises(BackendUnavailable, match="Permissions"):
        open_backend(url).acquire(KEY, CLAIM)


def test_a_user_who_is_limited_to_a_prefix_is_told_to_set_ours(server):
    url = limit_user([server], server.url, "~myapp:*", "+@all")
    with pytest.raises(BackendUnavailable, match="global_keyprefix") as raised:
        open_backend(url).acquire(KEY, CLAIM)
    remedy = re.search(r"dlock_prefix = '(.*)'", str(raised.value))[1]
    assert open_backend(url, prefix=remedy).acquire(KEY, CLAIM).fence


def test_a_cluster_url_for_a_plain_server_names_the_right_scheme(server):
    with pytest.raises(BackendUnavailable, match="Use redis://"):
        open_backend(server.url.replace("redis:", "redis+cluster:")).acquire(KEY, CLAIM)


def test_a_full_server_lets_holders_and_waiters_finish(server, backend):
    backend.acquire(KEY, Claim("a", 60, hold=60))
    assert backend.acquire(KEY, Claim("b", 60, limit=9)).fence
    park(backend, LINE)
    change(backend, Put(OTHER, "ended", "", "", 1))
    server.client.config_set("maxmemory", 1)
    try:
        with pytest.raises(BackendUnavailable, match="maxmemory"):
            backend.acquire(OTHER, CLAIM)
        with pytest.raises(BackendUnavailable, match="maxmemory"):
            park(backend, OTHER_LINE)
        assert backend.acquire(KEY, Claim("c", 60)).fence is None
        assert backend.renew([(KEY, "a", 600)], 9) == [True]
        assert backend.inspect(KEY)[0].remaining > 500
        assert change(backend, Put(KEY, "next", "", "", 10**8), Delete(KEY, "b"))
        assert backend.release(KEY, "a").held
        assert [(x.owner, x.running) for x in backend.inspect(KEY)] == [("a", False)]
        change(backend, Delete(LINE, "a"))
        backend.purge()
        assert dict(backend.names()) == {KEY: 2}
    finally:
        server.client.config_set("maxmemory", 0)


@pytest.mark.parametrize("name", [b"lock:\xff", b"nofacet"])
def test_a_damaged_name_hides_no_other(server, backend, name, caplog):
    backend.acquire(KEY, CLAIM)
    server.client.zadd(f"{backend.prefix}:names", {b"lease:" + name: 0})
    server.client.set(f"{backend.prefix}:lease:".encode() + name, "")
    assert [name for name, _ in backend.scan()] == [KEY]
    (logged,) = caplog.messages
    assert repr(name) in logged


@pytest.mark.parametrize(
    "damage",
    [
        ("SET", "list:@line:job", "text"),
        ("HSET", "list:@line:job", "a", "b"),
        ("ZADD", "list:@line:job", 1, "other"),
        ("SET", "data:list:@line:job", "text"),
    ],
)
def test_a_step_that_meets_foreign_data_changes_nothing(server, backend, damage):
    command, key, *arguments = damage
    server.client.execute_command(command, f"{backend.prefix}:{key}", *arguments)
    puts = [Put(name, "a", "", "long" * 1000, 10**8) for name in (OTHER, OTHER_LINE, LINE)]
    with pytest.raises(BackendUnavailable, match=r"key 'job' .* can't be read"):
        backend.apply(Step([Batch((), [put]) for put in puts]))
    assert rows(backend, OTHER) == rows(backend, OTHER_LINE) == []


@pytest.mark.parametrize("key", ["stamp", "names", "ends"])
def test_a_shared_key_of_the_wrong_type_stops_no_lease(server, backend, key):
    server.client.rpush(f"{backend.prefix}:{key}", "a list")
    assert backend.acquire(KEY, CLAIM).fence
    assert backend.acquire(KEY, Claim("b", 60)).fence is None
    assert backend.release(KEY, "a").held
