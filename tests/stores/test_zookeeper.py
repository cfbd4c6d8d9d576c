import pytest
from kazoo.client import KazooClient
from kazoo.exceptions import NoAuthError
from kazoo.security import OPEN_ACL_UNSAFE, make_acl, make_digest_acl

from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.errors import BackendUnavailable
from tests.stores import unreadable
from tests.support.certificates import certify
from tests.support.coordinators import ZooKeeper
from tests.support.lab import Lab, outcome, value
from tests.support.proxy import Proxy
from tests.support.servers import free_port
from tests.support.stores import PATIENT, backend_on
from tests.support.waiting import until

pytestmark = pytest.mark.server

KEY = Name("job")
LONG = 600


@pytest.fixture(scope="module")
def server():
    with ZooKeeper() as server:
        yield server


@pytest.fixture
def admin(server):
    account = [("digest", f"dlock:{server.secret}")]
    client = KazooClient(f"127.0.0.1:{server.port}", auth_data=account)
    client.start()
    yield client
    client.stop()
    client.close()


def test_the_children_of_a_prefork_worker_exclude_each_other(server, redis_server, tmp_path):
    settings = {"dlock_backend_url": server.url, "dlock_backend_options": PATIENT}
    with Lab(tmp_path, redis_server.url, redis_server.url, parking=False, **settings) as lab:
        lab.start("--max-tasks-per-child=1", slots=2)  # So some fork from a connected parent.
        holder = lab.hold(lab.t.skip, "job")
        assert [outcome(lab.t.skip.delay("job"))[0] for _ in range(3)] == ["REVOKED"] * 3
        lab.open("job")
        assert value(holder) == "holder"
        assert value(lab.t.skip.delay("job", "next")) == "next"


def test_a_lease_outlives_its_session_and_the_next_call_works():
    with ZooKeeper(session_timeout=3) as server, Proxy(server.port) as proxy:
        backend = backend_on(server, proxy)
        backend.acquire(KEY, Claim("a", LONG))
        assert server.statistics()["zk_global_sessions"] == "1"
        proxy.silent = True
        until(lambda: server.statistics()["zk_global_sessions"] == "0")
        proxy.heal()
        assert backend.renew([(KEY, "a", LONG)], LONG) == [True]
        assert backend_on(server, prefix=backend.prefix).acquire(KEY, Claim("b", LONG)).holders


def test_a_user_who_may_write_only_the_leases_still_locks(server, admin):
    admin.ensure_path("/narrow/dlock.leases")
    admin.set_acls("/narrow", [make_acl("world", "anyone", read=True)])
    backend = open_backend(f"zookeeper://127.0.0.1:{server.port}/narrow", PATIENT)
    for _ in range(3):
        assert backend.acquire(KEY, Claim("a", LONG)).fence
        assert backend.release(KEY, "a").held
    assert backend.old.lists() == []


def test_a_dead_server_in_the_list_is_passed_over(server):
    url = server.url.replace("@", f"@127.0.0.1:{free_port()},")
    backend = open_backend(url, {**PATIENT, "randomize_hosts": False}, "list")
    assert backend.acquire(KEY, Claim("a", LONG)).fence


def test_a_silent_server_in_the_list_is_passed_over(server):
    backend_on(server, prefix="silent").acquire(KEY, Claim("a", LONG))
    with Proxy(server.port) as silent:
        silent.silent = True
        url = server.url.replace("@", f"@127.0.0.1:{silent.port},")
        # Kazoo alone would wait 5 s for it.
        backend = open_backend(url, {"timeout": 4, "randomize_hosts": "false"}, "silent")
        silent.requests = []
        assert backend.inspect(KEY)
        assert silent.requests


def test_the_nodes_above_the_chroot_stay_open_to_other_users(server, admin):
    for user in "till", "stock":
        url = f"zookeeper://{user}:secret@127.0.0.1:{server.port}/all/teams/{user}"
        assert open_backend(url, PATIENT).acquire(KEY, Claim("a", LONG)).fence
    assert admin.get_acls("/all")[0] == admin.get_acls("/all/teams")[0] == OPEN_ACL_UNSAFE
    with pytest.raises(NoAuthError):
        admin.get_children("/all/teams/till")


def test_a_changed_password_is_told_as_such(server):
    backend = backend_on(server)
    backend.acquire(KEY, Claim("a", LONG))
    changed = open_backend(server.url.replace("42@", "43@"), PATIENT, backend.prefix)
    for call in (
        lambda: changed.acquire(KEY, Claim("b", LONG)),
        lambda: changed.acquire(Name("free"), Claim("b", LONG), also="mark"),
        lambda: changed.renew([(KEY, "a", LONG)], LONG),
        lambda: changed.release(KEY, "a"),
        lambda: list(changed.scan()),
    ):
        with pytest.raises(BackendUnavailable, match="is unavailable: Not authorized"):
            call()


def test_a_tls_option_does_what_it_says(server, tmp_path):
    assert backend_on(server, use_ssl="false").inspect(KEY) == []
    url, _ = server.tls(server.certificate)
    for options in {"ca": server.certificate}, {"use_ssl": "True", "verify_certs": "false"}:
        assert open_backend(url, PATIENT | options).inspect(KEY) == []
    with pytest.raises(BackendUnavailable):
        open_backend(url, {"ca": certify(tmp_path), "verify_certs": "true"}).inspect(KEY)


def test_nodes_go_under_the_chroot_and_are_closed_to_strangers(server, admin):
    backend_on(server, prefix="closed").acquire(KEY, Claim("a", LONG))
    assert admin.exists("/apps/shop/closed.leases")
    stranger = open_backend(f"zookeeper://127.0.0.1:{server.port}/apps/shop", PATIENT, "closed")
    with pytest.raises(BackendUnavailable, match="NoAuth"):
        stranger.release(KEY, "a")


def test_a_url_needs_no_password_and_no_chroot(server, admin):
    backend = open_backend(f"zookeeper://127.0.0.1:{server.port}", PATIENT)
    assert list(backend.scan()) == []
    assert backend.acquire(KEY, Claim("a", LONG)).fence
    assert admin.exists("/dlock.leases")


def test_a_node_that_another_program_changed_affects_only_its_key(server, admin):
    backend = backend_on(server)
    unreadable.hold_three(backend)
    path = f"/apps/shop/{backend.prefix}.leases/{backend._nodes.old_path(unreadable.BAD)}"
    intact, _ = admin.get(path)
    for data in b"", b"\xff", b'[7, "a", ""]':
        admin.set(path, data)
        unreadable.assert_only_that_key_fails(backend)
    admin.set(path, intact)
    admin.set_acls(path, [make_digest_acl("someone", "else", all=True)])
    unreadable.assert_only_that_key_fails(backend)
