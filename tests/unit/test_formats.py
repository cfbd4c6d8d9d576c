"""Literal samples of what version 1 stores. A later release must still open each of them."""

import json

import pytest

from celery_dlock import BackendUnavailable, Holder, Lock
from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._core.call import Call
from celery_dlock._core.header import Header
from celery_dlock._core.holders import Caller
from celery_dlock._core.needs import Need
from celery_dlock._waitlist.waiter import WaiterInfo, read
from celery_dlock.backends import Entry, Name, open_backend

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
        Lock("k", backend=stored({"v": 2})).acquire()


def test_a_parked_message_opens():
    _, info, packed = read(Entry("ab", 1, ENTRY), "k")
    message = StoredMessage.unpack(packed)
    stored = ("redis://db:6379/0", "charge", "id-1", 1, 30.0, "", 1.5)
    assert info == WaiterInfo(*stored, id="ab", needs=(Need("k"),))
    assert (message.body, message.routing_key) == (b"[[7], {}, {}]", "celery")
    assert message.properties == {"priority": 3}
    expected = Header("id-1", "s", 1.5, copied=True, since=2.5, shown=True)
    assert Header.read(message.headers, "id-1") == expected


def test_an_entry_with_no_message_opens():
    assert not read(Entry("ab", 1, ENTRY.partition(b"\n")[0] + b"\nlingering")).has_message
    assert read(Entry("ab", 1, ENTRY)).has_message


def test_what_a_later_release_wrote_is_left_alone():
    assert read(Entry("ab", 1, ENTRY.replace(b'"v": 1', b'"v": 2'))) is None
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
