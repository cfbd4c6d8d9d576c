"""Redis as people run it: with limited users, full, or with keys that another program wrote."""

import re
import secrets

import pytest

from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends.suite import BackendSuite, StepSuite
from celery_dlock.errors import BackendUnavailable
from tests.stores import schedules, wake_ups
from tests.support.redis_sets import documented_acl, limit_user
from tests.support.servers import Redis, free_port
from tests.support.waiting import until

pytestmark = pytest.mark.server

KEY, OTHER = Name("job"), Name("other")
CLAIM = Claim("a", 60)


@pytest.fixture(scope="module")
def server():
    with Redis() as server:
        yield server


@pytest.fixture
def backend(server):
    return open_backend(server.url, prefix=secrets.token_hex(4))


def park(backend, name):
    return backend.waitlist.park(name, "a", b"", due=60, room=9)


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
        assert park(backend, KEY)
        assert backend.release(KEY, "a") == (True, True, False)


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


def test_an_entry_goes_last_even_if_the_clock_has_gone_back(backend):
    backend.waitlist.park(KEY, "b", b"", due=60, room=9, rank=2**52)
    park(backend, KEY)
    assert [entry.id for entry in backend.waitlist.first(KEY, 9)] == ["b", "a"]


def test_lists_are_postponed_and_those_of_the_last_release_are_found(server, backend):
    schedule = f"{backend.prefix}:wait-schedule"
    schedules.check(backend.waitlist, forget=lambda: server.client.delete(schedule))
    server.client.delete(*server.client.keys(f"{backend.prefix}:wait*:lock:*"))
    assert backend.waitlist.neglected(99) == []
    assert not server.client.exists(schedule)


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
    backend.acquire(KEY, Claim("a", 60, limit=2, hold=60))
    backend.acquire(KEY, Claim("b", 60, limit=2))
    park(backend, KEY)
    server.client.config_set("maxmemory", 1)
    try:
        with pytest.raises(BackendUnavailable, match="maxmemory"):
            backend.acquire(OTHER, CLAIM)
        with pytest.raises(BackendUnavailable, match="maxmemory"):
            park(backend, OTHER)
        assert backend.renew([(KEY, "a", 600)], 9) == [True]
        assert backend.inspect(KEY)[0].remaining > 500
        assert backend.release(KEY, "b").held
        assert backend.release(KEY, "a").held
        assert [(x.owner, x.running) for x in backend.inspect(KEY)] == [("a", False)]
        backend.waitlist.remove(KEY, "a")
        assert backend.waitlist.names() == []
    finally:
        server.client.config_set("maxmemory", 0)


@pytest.mark.parametrize("name", [b"lock:\xff", b"nofacet"])
def test_a_damaged_name_hides_no_other(server, backend, name, caplog):
    park(backend, KEY)
    backend.acquire(KEY, CLAIM)
    server.client.sadd(f"{backend.prefix}:waitlists", name)
    server.client.set(f"{backend.prefix}:lease:".encode() + name, "")
    assert all(backend.waitlist.names(most) == [KEY] for most in [None] + [1] * 20)
    assert [name for name, _ in backend.scan()] == [KEY]
    (logged,) = caplog.messages
    assert repr(name) in logged


@pytest.mark.parametrize("part", ["order", "due", "ids", "data"])
def test_a_waitlist_of_the_wrong_type_takes_no_entry_and_hides_no_other(server, backend, part):
    park(backend, OTHER)
    server.client.set(f"{backend.prefix}:wait-{part}:lock:job", "text")
    with pytest.raises(BackendUnavailable, match=r"key 'job' .* wrong Redis type"):
        park(backend, KEY)
    assert backend.waitlist.lengths([OTHER, KEY, OTHER]) == [1, 0, 1]
    assert backend.waitlist.names() == [OTHER]


def test_a_record_that_the_first_release_wrote_as_text_opens(server, backend):
    lease = (
        '{"owner":"a","info":"i","tag":"","since":1,"expires":9000000000000,"hold":0,"fence":"7"}'
    )
    server.client.set(
        f"{backend.prefix}:lease:lock:job", f'{{"v": 1,"leases":[{lease}],"fence":"7"}}'
    )
    assert backend.acquire(KEY, CLAIM).fence == 7
    assert backend.release(KEY, "a").held
