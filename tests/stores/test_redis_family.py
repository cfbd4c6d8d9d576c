"""What holds for a single Redis, Sentinel, Cluster and Redlock alike."""

import secrets
import time
import traceback
from contextlib import suppress
from urllib.parse import quote

import pytest
import redis

from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.errors import BackendUnavailable
from tests.stores import unreadable, wake_ups
from tests.support.redis_sets import (
    Cluster,
    Redlock,
    Security,
    Sentinel,
    Single,
    documented_acl,
    limit_user,
)
from tests.support.waiting import until

pytestmark = pytest.mark.server

KINDS = [Single, Sentinel, Cluster, Redlock]
KEY = Name("job")
CLAIM = Claim("a", 60)
TIMEOUT = 0.5


def arguments(servers, **options):
    if isinstance(servers, Redlock):
        options["quarantine"] = 0
    return servers.url, servers.options | options, secrets.token_hex(4)


def answered(call):
    def attempt():
        try:
            return [call()]
        except BackendUnavailable:
            return []

    return until(attempt)[0]


@pytest.fixture(scope="module", params=KINDS)
def servers(request):
    with request.param(proxied=True) as servers:
        yield servers


@pytest.fixture
def proxies(servers):
    proxies = [node.proxy for node in servers.nodes]
    yield proxies
    heal(proxies)


def heal(proxies):
    for proxy in proxies:
        proxy.heal()
        proxy.cut()


def test_listeners_learn_of_an_outage_and_hear_again_after_it(servers, proxies):
    if isinstance(servers, Redlock):
        pytest.skip("it has no waitlist")
    wake_ups.check_an_outage(open_backend(*arguments(servers)), proxies)


def test_a_lease_whose_reply_was_lost_is_found_again(servers, proxies):
    url, options, prefix = arguments(servers)
    backend = open_backend(url, options | {"timeout": TIMEOUT}, prefix)
    witness = open_backend(url, options, prefix)
    answered(lambda: backend.inspect(KEY))
    for proxy in proxies:
        proxy.requests, proxy.replies_to_drop = [], 1000
    with pytest.raises(BackendUnavailable):
        backend.acquire(KEY, CLAIM)
    assert any(b"lease:lock:job" in chunk for proxy in proxies for _, chunk in proxy.requests)
    heal(proxies)
    answer = answered(lambda: backend.acquire(KEY, CLAIM))
    assert answer.fence
    assert answer.repeated or isinstance(servers, Redlock)  # There only the votes were lost.
    assert [tenure.owner for tenure in witness.inspect(KEY)] == ["a"]


@pytest.mark.parametrize("outage", ["down", "silent"])
def test_an_outage_is_reported_in_time_and_then_forgotten(servers, proxies, outage):
    backend = open_backend(*arguments(servers, timeout=TIMEOUT))
    assert answered(lambda: backend.acquire(KEY, CLAIM)).fence
    for proxy in proxies:
        proxy.silent = True
        if outage == "down":
            proxy.down()
    for call in (
        lambda: backend.renew([(KEY, "a", 60)], 9),
        lambda: backend.acquire(Name("other"), CLAIM),
        lambda: backend.release(KEY, "a"),
    ):
        started = time.monotonic()
        with pytest.raises(BackendUnavailable):
            call()
        assert time.monotonic() - started < 2 * TIMEOUT + 1
    for proxy in proxies:
        proxy.heal()
    assert answered(lambda: backend.renew([(KEY, "a", 60)], 9)) == [True]


def test_scripts_that_a_server_dropped_are_sent_again(servers):
    backend = open_backend(*arguments(servers))
    backend.acquire(KEY, CLAIM)
    for node in servers.nodes:
        node.client.script_flush()
    assert backend.release(KEY, "a").held


@pytest.mark.parametrize("offset", [-3600, 3600])
def test_a_client_whose_clock_is_an_hour_off_takes_no_lease(servers, monkeypatch, offset):
    backend = open_backend(*arguments(servers))
    backend.acquire(KEY, CLAIM)
    real = time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: real() + offset)
        patch.setattr(time, "time_ns", lambda: int((real() + offset) * 1e9))
        assert backend.acquire(KEY, Claim("b", 60)).fence is None
        assert backend.acquire(Name("other"), Claim("b", 60)).fence
    assert 30 < backend.acquire(Name("other"), CLAIM).holders[0].remaining <= 60


def test_any_node_that_may_evict_is_a_risk(servers):
    backend = open_backend(*arguments(servers))
    assert backend.risks(parking=False) == []
    for node in servers.nodes:
        node.client.config_set("maxmemory-policy", "volatile-lru")
        assert len(backend.risks(parking=False)) == isinstance(servers, Redlock)
        node.client.config_set("maxmemory-policy", "allkeys-lru")
        (risk,) = backend.risks(parking=False)
        assert f"{node.address} may evict" in risk
        node.client.config_set("maxmemory-policy", "noeviction")


def test_a_record_that_cannot_be_read_affects_only_its_key(servers, caplog):
    backend = open_backend(*arguments(servers, timeout=20))
    key, database = backend._keys.of(unreadable.BAD), 0 if isinstance(servers, Cluster) else 1

    def change(*command):
        for node in servers.nodes:
            client = redis.Redis("127.0.0.1", node.port, database)
            with client, suppress(redis.ResponseError):  # A replica, or another slot's primary.
                client.execute_command(*command)

    if isinstance(servers, Cluster):  # Its keys never had records that are texts.
        unreadable.hold_three(backend)
        change("SET", key, unreadable.record())
        unreadable.assert_only_that_key_fails(backend)
    else:
        unreadable.check_every_text(backend, lambda text: change("SET", key, text), caplog)
    change("DEL", key)
    change("RPUSH", key, "a list")
    unreadable.assert_only_that_key_fails(backend)


def test_the_documented_user_is_enough(servers):
    url, options, _ = arguments(servers)
    backend = open_backend(limit_user(servers.nodes, url, *documented_acl()), options)
    assert backend.acquire(KEY, CLAIM).fence
    assert backend.renew([(KEY, "a", 60)], 9) == [True]
    assert [name for name, _ in backend.scan()] == [KEY]
    assert len(backend.risks(parking=True)) == len(servers.nodes)
    assert backend.release(KEY, "a").held


def test_a_user_without_info_can_lock_or_is_told_why_not(servers):
    url, options, prefix = arguments(servers)
    url = limit_user(servers.nodes, url, "~*", "+@all", "-@dangerous")
    backend = open_backend(url, options, prefix)
    assert backend.risks(parking=True) == []
    assert backend.acquire(KEY, CLAIM).fence
    if isinstance(servers, Redlock):
        with pytest.raises(BackendUnavailable, match=r"Allow this user \+info"):
            open_backend(url, prefix=prefix).acquire(Name("other"), CLAIM)


def test_a_full_server_still_renews_and_releases(servers):
    backend = open_backend(*arguments(servers))
    backend.acquire(KEY, Claim("a", 60, hold=60))
    try:
        for node in servers.nodes:
            node.client.config_set("maxmemory", 1)
        assert backend.renew([(KEY, "a", 60)], 9) == [True]
        assert backend.release(KEY, "a").held
    finally:
        for node in servers.nodes:
            node.client.config_set("maxmemory", 0)


@pytest.mark.parametrize("kind", KINDS)
def test_passwords_and_tls_pass_through_and_no_error_shows_a_password(kind, tmp_path):
    with kind(Security(tmp_path)) as servers:
        url, options, _ = arguments(servers, timeout=10)
        backend = open_backend(url, options)
        keys = [Name(str(number)) for number in range(8)]
        assert all(backend.acquire(key, CLAIM).fence for key in keys)
        assert {name for name, _ in backend.scan()} == set(keys)
        mistyped = open_backend(url.replace(quote(Security.password, safe=""), "s3cr3t"), options)
        with pytest.raises(BackendUnavailable, match="invalid username-password") as caught:
            mistyped.acquire(KEY, CLAIM)
        assert "s3cr3t" not in "".join(traceback.format_exception(caught.value)) + repr(backend)
