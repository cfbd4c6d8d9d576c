"""Literal samples of what each release stores. A later release must still open each of them."""

import json
import sqlite3
from contextlib import closing

import pytest

from celery_dlock import BackendUnavailable, Holder, Lock
from celery_dlock._admission import limits, migration, state, waiter
from celery_dlock._admission.waiter import Waiter
from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._core.call import Call
from celery_dlock._core.header import Header
from celery_dlock._core.holders import Caller
from celery_dlock._core.needs import Need
from celery_dlock._process.runtime import runtime
from celery_dlock.backends import Name, open_backend
from celery_dlock.backends._step import Read, Step
from tests.support import lines

INFO = (
    '{"task": "charge", "id": "id-1", "host": "web", "pid": 7, "sending": "s", "attempt": [0, 0]}'
)
LEASE = {
    "owner": "o",
    "info": INFO,
    "tag": "t",
    "fence": "1900000000000001",
    "since": 1900000000000,
}
RECORD = {"v": 1, "fence": "1900000000000001", "leases": [{**LEASE, "expires": 9e12, "hold": 0}]}
DIGEST = "7dc150a415a6fde75b31921a00664b6a282e0fbe4f8e4c01b95551b980316524"
ENTRY = (
    b'{"v": 1, "broker": "redis://db:6379/0", "task_name": "charge", "task_id": "id-1", '
    b'"limit": 1, "turn": 30.0, "lane": "", "sent": 1.5}\n'
    b'{"body": "W1s3XSwge30sIHt9XQ==", "content_type": "application/json", '
    b'"content_encoding": "utf-8", "headers": {"id": "id-1", "task": "charge", "dlock": {"v": 1, '
    b'"id": "id-1", "sending": "s", "sent": 1.5, "copied": true, "since": 2.5, "shown": true}}, '
    b'"properties": {"priority": 3}, "exchange": "", "exchange_type": "", "routing_key": "celery"}'
)
ENTRY_OF_0_2 = (
    b'{"v": 1, "broker": "redis://db:6379/0", "task_name": "charge", "task_id": "id-1", '
    b'"limit": 1, "turn": 30.0, "sent": 1.5, "id": "ab", "needs": [["k", "key", "lock", 1, 0.0, '
    b'false], ["api", "rate", "rate", 1, 0.2, false]], "since": 2.5, "listens": false, '
    b'"until": 9000000000.0, "lane": ""}\n' + ENTRY.partition(b"\n")[2]
)
SCOPE = "a0087f88153a1555421ac30cabc9dfbb9c3e704d426d100a3afea3137e7cbac2"
TAG = "c338971518898e0735c86596"

# Version 2, since release 0.3.
WAITER = (
    '{"v":2,"id":"ab","home":["k","lock"],"needs":[["k","key","lock",1,0.0,true,1,false,1.0],'
    '["api","rate","rate.next",1,0.2,false,3,true,60.0]],"ttl":30.0,"task_name":"charge",'
    '"task_id":"id-1","tag":"c338971518898e0735c86596","broker":"redis://db:6379/0",'
    '"queue":"celery","since":2.5,"version":"a6","rank":7,"lines":[["k","@line.lock"]],'
    '"turn":"c338971518898e0735c86596~f0.0","misses":1}'
)
HEAD = '{"v": 2, "load": 1, "stamp": 1900000000000001}'
SHELF, SCOPE_NUMBER = 7494586861591839056, 5765803534165281450


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=pytest.mark.server)])
def stored(request, tmp_path):
    """Writes a record for the key ``k`` where version 1 put it, and gives the backend."""

    def on_redis(record):
        server = request.getfixturevalue("redis_server")
        server.client.set("formats:lease:lock:k", json.dumps(record))
        return open_backend(server.url, prefix="formats")

    def on_sqlite(record):
        backend = open_backend(f"sqlite:///{tmp_path}/db", prefix="formats")
        row = {"digest": DIGEST, "record": json.dumps(record)}
        backend._execute(
            "INSERT INTO dlock_leases VALUES (:digest, '', '', :record, 'v', 9e15)", row
        )
        return backend

    return on_redis if request.param == "redis" else on_sqlite


def test_a_lease_opens(stored):
    backend = stored(RECORD)
    (holder,) = Lock("k", backend=backend).holders()
    assert holder == Holder("charge", "id-1", "web", 7, 1.9e9, holder.expires_in, "running")
    assert backend.release(Name("k"), "o").held


def test_a_lease_from_a_later_release_is_not_taken_for_a_free_key(stored):
    with pytest.raises(BackendUnavailable, match="upgrade celery-dlock"):
        Lock("k", backend=stored({"v": 3})).acquire()


@pytest.fixture
def migrated(tmp_path):
    """Writes an entry into the waitlist of ``k`` as version 1 did, and gives the moved store."""

    def migrate(entry):
        with closing(sqlite3.connect(tmp_path / "db")) as database, database:
            database.execute(
                "CREATE TABLE dlock_waiters (digest, id, scope, name, place, due, data)"
            )
            row = DIGEST, "ab", SCOPE, '["k", "lock"]', 7, 0, entry
            database.execute("INSERT INTO dlock_waiters VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        backend = open_backend(f"sqlite:///{tmp_path}/db", prefix="formats")
        store = runtime.store_on(backend, lambda _: None)
        migration.run(store.gate.lines.link)
        assert backend.old.lists() == []
        return store

    return migrate


@pytest.mark.parametrize(
    ("entry", "needs", "until"),
    [(ENTRY, [Need("k")], 0), (ENTRY_OF_0_2, [Need("k"), Need.rate("api", 0.2)], 9e9)],
    ids=["0.1", "0.2"],
)
def test_a_parked_message_opens(migrated, entry, needs, until):
    store = migrated(entry)
    (parked,) = lines.parked(store.backend, "k")
    assert (parked.id, parked.rank, parked.ttl, parked.until) == ("ab", 7, 30, until)
    assert (parked.task_name, parked.task_id, parked.tag) == ("charge", "id-1", TAG)
    assert (parked.broker, parked.queue) == ("redis://db:6379/0", "celery")
    assert [need[:5] for need in parked.needs] == [need[:5] for need in needs]
    message = StoredMessage.unpack(store.gate.message_of(parked))
    assert (message.body, message.routing_key) == (b"[[7], {}, {}]", "celery")
    assert message.properties == {"priority": 3}
    expected = Header("id-1", "s", 1.5, copied=True, since=2.5, shown=True)
    assert Header.read(message.headers, "id-1") == expected


def test_an_entry_with_no_message_is_not_moved(migrated):
    assert lines.stored(migrated(ENTRY.partition(b"\n")[0] + b"\nlingering").backend) == []


def test_an_entry_of_an_unknown_version_is_kept_aside(migrated):
    backend = migrated(entry := ENTRY.replace(b'"v": 1', b'"v": 2', 1)).backend
    (found,) = backend.apply(Step(reads=[Read(Name("k", state.ASIDE), count=9)])).found
    assert ([row.data.encode() for row in found.rows], lines.stored(backend)) == ([entry], [])


def test_a_lease_of_version_2_opens(tmp_path):
    backend = open_backend(f"sqlite:///{tmp_path}/db", prefix="formats")
    assert backend.inspect(Name("k")) == []
    head = DIGEST, SCOPE, '["k", "lock"]', HEAD, "", SHELF
    times = 9 * 10**15, 1900000000000001, 1900000000000000
    row = DIGEST + TAG, DIGEST, SCOPE_NUMBER, TAG, f"{TAG}~o", 1, 0, *times, 0, INFO
    with closing(sqlite3.connect(tmp_path / "db")) as database, database:
        database.execute("INSERT INTO dlock_leases VALUES (?, ?, ?, ?, ?, ?)", head)
        database.execute(f"INSERT INTO dlock_rows VALUES (?{', ?' * 11})", row)
    (holder,) = (lock := Lock("k", backend=backend)).holders()
    assert holder == Holder("charge", "id-1", "web", 7, 1.9e9, holder.expires_in, "running")
    assert not lock.acquire(blocking=False)
    assert backend.release(Name("k"), f"{TAG}~o").held


def test_a_waiter_of_version_2_opens():
    needs = Need("k", stays=True), Need("api", "rate", "rate.next", 1, 0.2, False, 3, True, 60)
    who = {"task_name": "charge", "task_id": "id-1", "tag": TAG}
    where = {"broker": "redis://db:6379/0", "queue": "celery", "lines": (Name("k", "@line.lock"),)}
    wait = {"since": 2.5, "version": "a6", "rank": 7, "turn": f"{TAG}~f0.0", "misses": 1}
    expected = Waiter("ab", Name("k"), needs, 30, **who, **where, **wait)
    assert waiter.load(WAITER) == waiter.load(expected.dump()) == expected
    assert waiter.load(WAITER.replace('"v":2', '"v":2,"new":[1]')) == expected


def test_a_waiter_s_rows_keep_their_names():
    parked = waiter.load(WAITER)
    assert [state.roster_of(parked), state.messages_of(parked), state.backlog_of(parked)] == [
        Name("k", "@waiters"),
        Name("k", "@messages"),
        Name('["celery", "charge", 5]', "@backlog"),
    ]
    assert state.due_id(parked) == "0d7d0dd275520196ea71217c"
    assert state.schedule_id(parked.lines[0]) == "09d670453f6f6b77da47b909"
    unordered = parked._replace(needs=(Need("k"), parked.needs[1]))
    assert unordered.stages[0].line == Name("k", "@group.1564fa60106a2abf20448eaf")


def test_an_override_opens():
    assert limits.read('["rate", 2.0, 0, 60.0]') == limits.Number("rate", 2, 0, 60)


def test_what_a_later_release_wrote_is_left_alone():
    assert waiter.load(WAITER.replace('"v":2', '"v":3')) is None
    assert not Header.read({"dlock": {"v": 2, "id": "i", "twin": True}}, "i").met_duplicate
    later = {"v": 1, "id": "i", "waits": 2, "new": [1], "header": "a method's name"}
    header = Header.read({"dlock": later}, "i")
    assert header._replace(waits=3).as_stored() == {**later, "waits": 3}


def test_tags_and_done_markers_keep_their_names():
    call = Call(Caller("charge", "id-1"), None, ["k"], Header("id-1", "s"))
    assert (call.tag, call.marker.facet) == (
        "c338971518898e0735c86596",
        "mark.9e3286abab6a25c7eb5d443a",
    )
