import secrets
import ssl
from urllib.parse import quote, urlencode

import pytest

from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends.suite import BackendSuite, StepSuite
from celery_dlock.errors import BackendUnavailable
from tests.stores import silence
from tests.support.redis_sets import Node, Security, Single
from tests.support.servers import Redis

pytestmark = pytest.mark.server

KEY = Name("job")
CLAIM = Claim("a", 60)


class TestRedis(BackendSuite, StepSuite):
    @pytest.fixture
    def url(self, redis_server):
        return redis_server.url


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    with Single(Security(tmp_path_factory.mktemp("tls"))) as single:
        single.url = single.url.replace("redis://", "rediss://")
        yield single


def test_a_lease_is_one_key_and_leaves_nothing_behind(redis_server):
    prefix = secrets.token_hex(4)
    backend = open_backend(redis_server.url, prefix=prefix)
    backend.acquire(KEY, CLAIM)
    assert redis_server.client.keys(f"{prefix}*") == [f"{prefix}:lease:lock:job".encode()]
    backend.release(KEY, "a")
    assert redis_server.client.keys(f"{prefix}*") == []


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
        before.waitlist.park(KEY, "a", b"", due=60, room=9)
        assert bool(before.risks(parking=True)) != durable
        server.restart()
        after = open_backend(server.url)
        assert after.renew([(KEY, "a", 60)], 9) == [durable]
        assert after.waitlist.length(KEY) == durable
        assert after.acquire(KEY, Claim("b", 60, replacing="a")).fence > fence


def test_a_write_that_reached_too_few_replicas_does_not_count():
    with Node() as primary, Node() as replica:
        replica.follow(primary)
        backend = open_backend(f"{primary.url}?replicas=1", {"timeout": 1})
        assert open_backend(primary.url, {"replicas": "1"}).acquire(KEY, CLAIM).fence
        assert replica.client.exists("dlock:lease:lock:job")
        replica.freeze()
        for write in (
            lambda: backend.acquire(Name("other"), CLAIM),
            lambda: backend.acquire(Name("other"), CLAIM),  # The primary has it by now.
            lambda: backend.renew([(KEY, "a", 60)], 9),
            lambda: backend.waitlist.park(KEY, "a", b"", due=60, room=9),
        ):
            with pytest.raises(BackendUnavailable, match="reached 0 of 1 replicas"):
                write()
        assert backend.release(Name("other"), "a").held


def test_a_server_that_falls_silent_during_the_tls_handshake_or_the_login_is_given_up(secured):
    silence.check_each_step(secured.url, secured.options, secured.nodes[0].port)
