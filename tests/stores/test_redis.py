import secrets
import ssl
from urllib.parse import quote, urlencode

import pytest

from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends._step import Batch, Delete, Load, Put, Step
from celery_dlock.backends.suite import BackendSuite, StepSuite
from celery_dlock.errors import BackendUnavailable
from tests.stores import silence
from tests.stores.steps import change, park, rows
from tests.support.redis_sets import Node, Security, Single
from tests.support.servers import Redis

pytestmark = pytest.mark.server

KEY, LINE = Name("job"), Name("job", "@line")
CLAIM = Claim("a", 60)
SHARED = ("stamp", "names", "ends")


class TestRedis(BackendSuite, StepSuite):
    @pytest.fixture
    def url(self, redis_server):
        return redis_server.url


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    with Single(Security(tmp_path_factory.mktemp("tls"))) as single:
        single.url = single.url.replace("redis://", "rediss://")
        yield single


def stored(server, prefix):
    return {key.decode().partition(":")[2] for key in server.client.keys(f"{prefix}:*")}


@pytest.mark.parametrize("page", [1, 2, 3, 500])
def test_the_names_of_several_families_are_listed_across_pages(redis_server, monkeypatch, page):
    monkeypatch.setattr("celery_dlock.backends._redis.single._NAMES_PER_REQUEST", page)
    backend = open_backend(redis_server.url, prefix=secrets.token_hex(4))
    names = [Name(key, facet) for facet in ("@line", "a", "a.1", "c") for key in "xyz"]
    change(backend, *(Put(x, "id", "", "", 60_000_000) for x in (*names, Name("x", "b"))))
    found = backend.names(["@line", "@none", "a", "c", "d"])
    assert sorted(name for name, _ in found) == sorted(names)


def test_no_key_has_a_ttl_and_only_the_stamp_stays_behind(redis_server):
    backend = open_backend(redis_server.url, prefix=(prefix := secrets.token_hex(4)))
    backend.acquire(KEY, CLAIM)
    park(backend, LINE, data="long" * 1000)
    keys = stored(redis_server, prefix)
    assert keys == {"lease:lock:job", "list:@line:job", "data:list:@line:job", *SHARED}
    assert {redis_server.client.ttl(f"{prefix}:{key}") for key in keys} == {-1}
    backend.release(KEY, "a")
    change(backend, Delete(LINE, "a"))
    assert stored(redis_server, prefix) == {"stamp"}


def test_ended_records_go_as_new_ones_come_with_no_purge(redis_server):
    backend = open_backend(redis_server.url, prefix=(prefix := secrets.token_hex(4)))
    change(backend, *(Put(Name(str(n)), "a", "", "long" * 1000, 1) for n in range(60)))
    for _ in range(30):
        backend.acquire(KEY, CLAIM)
        backend.release(KEY, "a")
    assert stored(redis_server, prefix) == {"stamp"}


@pytest.mark.parametrize("remover", ["purge", "step"])
def test_many_rows_that_end_together_are_deleted_by_several_scripts(remover):
    def scripts():
        return server.client.info("commandstats")["cmdstat_evalsha"]["calls"]

    with Redis() as server:
        backend = open_backend(server.url)
        backend.purge()
        backend.acquire(KEY, CLAIM)
        change(backend, *(Put(KEY, str(n), "", "", 1) for n in range(3500)))
        before = scripts()
        if remover == "purge":
            backend.purge()
            assert server.client.zcard("dlock:lease:lock:job") == 3
        assert backend.apply(Step([Batch([Load(KEY, 1, 1)])])).stamps[0]
        assert scripts() - before >= 4


def test_a_step_runs_the_same_commands_with_few_rows_or_many():
    def commands():
        server.client.config_resetstat()
        backend.acquire(KEY, Claim("a", 60, limit=9999))
        backend.renew([(KEY, "a", 60)], 9)
        park(backend, LINE)
        change(backend, Delete(KEY, "a"), Delete(LINE, "a"))
        return {name: x["calls"] for name, x in server.client.info("commandstats").items()}

    with Redis() as server:
        backend, counts = open_backend(server.url), []
        for count in 20, 2000:
            ids = map(str, range(count))
            change(backend, *(Put(x, id, "", "", 10**9) for id in ids for x in (KEY, LINE)))
            counts.append([commands(), commands()][1])
        assert counts[0] == counts[1]
        park(backend, LINE, data="long" * 1000)
        assert [row.data for row in rows(backend, LINE)] == ["long" * 1000] + [""] * 2000


@pytest.mark.parametrize("required", ["CERT_REQUIRED", "required"])
def test_tls_options_are_read_from_the_url(secured, required):
    query = urlencode({"ssl_cert_reqs": required, **secured.options})
    assert open_backend(f"{secured.url}?{query}").acquire(KEY, CLAIM).fence


@pytest.mark.parametrize("required", [ssl.CERT_REQUIRED, "CERT_REQUIRED", None])
def test_an_unknown_certificate_is_refused_unless_the_user_says_otherwise(secured, required):
    options = {**secured.options, "ssl_ca_certs": None}
    told = {"ssl_cert_reqs": required} if required else {}
    with pytest.raises(BackendUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
        open_backend(secured.url, options | told).acquire(KEY, CLAIM)
    assert open_backend(f"{secured.url}?ssl_cert_reqs=CERT_NONE", options).acquire(KEY, CLAIM).fence


@pytest.mark.parametrize("no", ["false", "off"])
def test_the_name_in_a_certificate_is_checked_only_if_the_option_says_so(secured, no):
    url = secured.url.replace("127.0.0.1", "127.1")  # The same address, by another name.
    with pytest.raises(BackendUnavailable, match="mismatch"):
        open_backend(url, secured.options | {"ssl_check_hostname": "true"}).inspect(Name("free"))
    assert not open_backend(url, secured.options | {"ssl_check_hostname": no}).inspect(Name("free"))
    assert not open_backend(f"{url}?ssl_check_hostname={no}", secured.options).inspect(Name("free"))


def test_a_socket_is_reached_with_its_password_and_database(tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "redis.sock"
    with Redis("--unixsocket", path) as server:
        server.client.acl_setuser(
            "locks", enabled=True, passwords=["+p@ss"], keys=["dlock:*"], commands=["+@all"]
        )
        backend = open_backend(f"redis+socket://locks:{quote('p@ss')}@{path}?virtual_host=3")
        assert backend.acquire(KEY, CLAIM).fence
        assert list(server.client.info("keyspace")) == ["db3"]
        assert "locks" in {client["user"] for client in server.client.client_list()}


@pytest.mark.parametrize("durable", [True, False])
def test_a_restart_keeps_leases_and_waiters_only_with_an_append_only_file(durable):
    with Redis(durable=durable) as server:
        before = open_backend(server.url)
        fence = before.acquire(KEY, CLAIM).fence
        park(before, LINE)
        assert bool(before.risks(parking=True)) != durable
        assert bool(before.refusals(parking=True)) != durable
        server.restart()
        after = open_backend(server.url)
        assert after.renew([(KEY, "a", 60)], 9) == [durable]
        assert len(rows(after, LINE)) == durable
        assert after.acquire(KEY, Claim("b", 60, replacing="a")).fence > fence


def test_a_write_that_reached_too_few_replicas_does_not_count():
    with Node() as primary, Node() as replica:
        replica.follow(primary)
        backend = open_backend(f"{primary.url}?replicas=1", {"timeout": 1})
        assert open_backend(primary.url, {"replicas": "1"}).acquire(KEY, CLAIM).fence
        assert replica.client.exists("dlock:lease:lock:job")
        assert backend.refusals(parking=True) == []
        replica.freeze()
        for write in (
            lambda: backend.acquire(Name("other"), CLAIM),
            lambda: backend.acquire(Name("other"), CLAIM),  # The primary has it by now.
            lambda: backend.renew([(KEY, "a", 60)], 9),
            lambda: park(backend, LINE),
        ):
            with pytest.raises(BackendUnavailable, match="reached 0 of 1 replicas"):
                write()
        assert backend.release(Name("other"), "a").held


def test_a_server_that_falls_silent_during_the_tls_handshake_or_the_login_is_given_up(secured):
    silence.check_each_step(secured.url, secured.options, secured.nodes[0].port)
