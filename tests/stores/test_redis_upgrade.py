"""Data and workers of releases 0.1 and 0.2, on one server and on a cluster."""

import json
import secrets

import pytest
import redis

from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends._redis import old_slots
from celery_dlock.backends._step import Alone, Push, Spend
from tests.stores.steps import change, park, rows
from tests.support.redis_sets import Cluster, Single, documented_acl, limit_user

pytestmark = pytest.mark.server

KEY, OTHER = Name("job"), Name("other")
CLAIM = Claim("new", 60)
FENCE = 4_000_000_000_000_000
# As each release writes a record, with the times moved into the future.
RECORDS = {
    "0.1.0": '{"v": 1,"leases":[{"owner":"old","info":"i","tag":"","since":1798878087617,'
    '"expires":9000000000000,"hold":0,"fence":"4000000000000000"}],"fence":"4000000000000000"}',
    "0.2.0": '{"fence":"4000000000000000","leases":[{"since":1798878087617,"owner":"old",'
    '"fence":"4000000000000000","tag":"","info":"i","expires":9000000000000,"hold":0}],"v":1}',
}


class App:
    """One prefix, as the present release and as an old one see it."""

    def __init__(self, servers):
        self.servers, self.prefix = servers, secrets.token_hex(4)
        rules = [rule.replace("dlock:", f"{self.prefix}:") for rule in documented_acl()]
        self._url = limit_user(servers.nodes, servers.url, *rules)
        self.new = self.connect()
        #: Where the old releases have the key "job".
        self.root = f"{self.prefix}:{{8}}:" if isinstance(servers, Cluster) else f"{self.prefix}:"

    def connect(self):
        return open_backend(self._url, prefix=self.prefix)

    def call(self, command, key, *arguments):
        node, database = self.servers.nodes[0], 1
        if isinstance(self.servers, Cluster):
            slot = redis.crc.key_slot(self.root.encode())
            node, database = self.servers.servers_of(slot)[0], 0
        with redis.Redis("127.0.0.1", node.port, database) as client:
            return client.execute_command(command, self.root + key, *arguments)

    def bars_old_workers(self, facet="lock"):
        """They GET the record, and give up on an error or on another version."""
        try:
            text = self.call("GET", f"lease:{facet}:job")
        except redis.ResponseError:
            return True
        return text is not None and json.loads(text)["v"] != 1


@pytest.fixture(scope="module")
def single():
    with Single() as servers:
        yield servers


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as servers:
        yield servers


@pytest.fixture(params=["single", "cluster"])
def app(request):
    return App(request.getfixturevalue(request.param))


@pytest.mark.parametrize("release", RECORDS)
def test_an_old_holder_and_a_new_one_exclude_each_other(app, release):
    app.call("SET", "lease:lock:job", RECORDS[release])
    (holder,) = app.new.acquire(KEY, CLAIM).holders
    assert (holder.owner, holder.info) == ("old", "i")
    assert [name for name, _ in app.new.scan()] == [KEY]
    assert app.call("GET", "lease:lock:job") == RECORDS[release].encode()
    assert app.new.renew([(KEY, "old", 60)], 9) == [True]
    assert app.new.release(KEY, "old").held
    assert app.connect().acquire(KEY, CLAIM).fence
    assert app.bars_old_workers()


def test_fences_go_on_from_an_old_record_that_has_ended(app):
    app.call("SET", "lease:lock:job", RECORDS["0.2.0"].replace("9000000000000,", "1,"))
    assert app.new.acquire(KEY, CLAIM).fence > FENCE
    assert app.bars_old_workers()


@pytest.mark.parametrize("release", RECORDS)
def test_another_record_is_converted_whole(app, release):
    app.call("SET", "lease:pause:job", RECORDS[release])
    for backend in app.new, app.connect():
        (row,) = rows(backend, Name("job", "pause"))
        assert (row.owner, row.data, row.at, row.stamp) == ("old", "i", 9 * 10**15, FENCE)
    assert app.bars_old_workers("pause")


def test_every_kind_of_change_bars_old_workers(app):
    app.call("SET", "lease:lock:job", RECORDS["0.2.0"])
    change(app.new, Push(Name("job", "a"), "id", "", 10**8), Spend(Name("job", "b"), 1, 10**8, 10))
    assert [app.bars_old_workers(facet) for facet in "abc"] == [True, True, False]


def test_an_old_waitlist_is_read_in_order_and_leaves_nothing_behind(app):
    rank = 1_798_878_087_617_091
    for place, id in enumerate("cab"):
        app.call("ZADD", "wait-order:lock:job", rank + place, id)
        app.call("ZADD", "wait-due:lock:job", 1_798_878_147_617, id)
        app.call("ZADD", "wait-ids:lock:job", 0, id)
        app.call("HSET", "wait-data:lock:job", id, b"\xff" + id.encode())
    app.call("SADD", "waitlists", "lock:job")
    app.call("ZADD", "wait-schedule", rank, f"{app.root}wait-order:lock:job")
    old = app.new.old
    assert old.lists() == [KEY]
    assert old.entries(KEY, 9, skip=1) == [("a", rank + 1, b"\xffa"), ("b", rank + 2, b"\xffb")]
    old.remove(KEY, ["c", "gone"])
    assert [entry.id for entry in old.entries(KEY, 1)] == ["a"]
    old.remove(KEY, ["a", "b"])
    assert old.lists() == []
    parts = (f"{app.root}wait-{part}:lock:job" for part in ("order", "due", "ids", "data"))
    assert app.call("EXISTS", "wait-schedule", *parts) == 0


def test_the_short_acquire_on_a_cluster_heeds_an_old_holder(cluster):
    app = App(cluster)
    app.call("SET", "lease:lock:job", RECORDS["0.2.0"])
    reply = app.new.apply_alone(Alone(KEY, "new", "new", [Name("job", "@line")], "", 10**8))
    assert [row.owner for row in reply.found[0].rows] == ["old"]


def test_a_cluster_with_no_old_release_pays_no_request_for_one(cluster):
    def scripts():
        stats = [node.client.info("commandstats") for node in cluster.nodes]
        return sum(each.get("cmdstat_evalsha", {}).get("calls", 0) for each in stats)

    app = App(cluster)
    park(app.new, Name("job", "@line"))
    before, backend = scripts(), app.connect()
    assert backend.acquire(KEY, CLAIM).fence
    assert backend.release(KEY, "new").held
    assert scripts() - before == 2
    for micros in 10**8, 0:
        assert backend.apply_alone(Alone(KEY, "a", "a", [Name("job", "@no")], "", micros)) > 0
    assert scripts() - before == 4


def test_an_idle_old_worker_on_a_cluster_is_known_by_its_script(cluster, monkeypatch):
    early, late = App(cluster), App(cluster)
    early.new.acquire(KEY, CLAIM)
    assert not early.bars_old_workers()
    monkeypatch.setattr(old_slots, "_SCRIPTS", [cluster.nodes[1].client.script_load("return 1")])
    late.new.acquire(KEY, CLAIM)
    assert late.bars_old_workers()
    early.connect().purge()
    assert early.new.renew([(KEY, "new", 60)], 9) == [True]
    assert early.bars_old_workers()


def test_a_cluster_stops_marking_once_the_signs_are_gone(cluster):
    app = App(cluster)
    app.call("SET", "lease:lock:job", RECORDS["0.2.0"])
    app.new.acquire(OTHER, CLAIM)
    app.call("DEL", "lease:lock:job")
    app.new.old._note(0)  # The next search is due.
    assert app.connect().acquire(KEY, CLAIM).fence
    assert not app.bars_old_workers()
