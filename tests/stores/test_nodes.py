"""What ZooKeeper and Consul must both do with steps."""

import json
import multiprocessing
import secrets
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from celery_dlock import Lock
from celery_dlock.backends import Claim, Name
from celery_dlock.backends._consul.client import Step as ConsulStep
from celery_dlock.backends._contract import UNLIMITED
from celery_dlock.backends._nodes import pages
from celery_dlock.backends._nodes.key import root_path
from celery_dlock.backends._nodes.store import Write
from celery_dlock.backends._nodes.turns import CLAIMS
from celery_dlock.backends._record import Record
from celery_dlock.backends._step import Batch, Delete, Lacks, Load, Put, Read, Step, micros
from celery_dlock.backends._swap import digest
from celery_dlock.backends.suite import StepSuite
from celery_dlock.backends.suite._random_steps import compare_random_steps
from celery_dlock.errors import BackendUnavailable, ConfigurationError
from tests.stores import unreadable
from tests.stores.commits import before_the_commit
from tests.support.proxy import Proxy
from tests.support.stores import PATIENT, STORES, backend_on
from tests.support.waiting import until

pytestmark = pytest.mark.server

KEY, LINE, INDEX = Name("job"), Name("job", "@line"), Name("", "@due")
LONG = 600


@pytest.fixture(scope="module", params=["zookeeper", "consul"])
def server(request):
    with STORES[request.param]() as server:
        yield server


@pytest.fixture
def backend(server):
    return backend_on(server)


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(pages, "PAGE_SIZE", 400)


class TestSteps(StepSuite):
    @pytest.fixture
    def url(self, server):
        return server.url

    @pytest.fixture
    def options(self):
        return PATIENT

    @pytest.mark.parametrize("page_size", [pages.PAGE_SIZE, 400])
    def test_random_steps_have_their_exact_meaning(self, backend, monkeypatch, page_size):
        monkeypatch.setattr(pages, "PAGE_SIZE", page_size)
        compare_random_steps(backend, page_size, 300, backend._timed)


def change(backend, *changes):
    """Each in a batch of its own."""
    return backend.apply(Step([Batch((), [each]) for each in changes]))


def entry(id, data="", name=LINE):
    return Put(name, str(id), "", data, 0, "stamp")


def ids(backend, name, count=UNLIMITED, skip=0):
    (found,) = backend.apply(Step(reads=[Read(name, count=count, skip=skip)])).found
    return [row.id for row in found.rows]


def stored(backend):
    """How many nodes each folder has, apart from the buckets."""
    nodes = backend._nodes
    leaves = [path for x in ("keys", "pages", "rows") for path in nodes.leaves(f"v2/{x}", 2)]
    return Counter(path.split("/")[1] for path in [*leaves, *nodes.leaves("v2/names", 3)])


@pytest.mark.usefixtures("small_pages")
def test_a_long_list_is_read_in_small_parts_and_leaves_nothing(server, backend, monkeypatch):
    wanted = [secrets.token_hex(4) for _ in range(300)]
    change(backend, *(entry(id, "large" * 300 * (id < "1")) for id in wanted))
    assert ids(backend, LINE) == wanted
    assert stored(backend)["pages"] > 100

    fresh = backend_on(server, prefix=backend.prefix)
    monkeypatch.setattr(fresh._nodes, "read", read := Mock(wraps=fresh._nodes.read))
    assert ids(fresh, LINE, 2, skip=250) == wanted[250:252]
    assert sum(len(call.args[0]) for call in read.call_args_list) < 20

    change(backend, *(Delete(LINE, id) for id in sorted(wanted[1:])))
    assert ids(backend, LINE) == wanted[:1]
    change(backend, Delete(LINE, wanted[0]))
    backend.purge()
    assert stored(backend) == {}


def test_an_index_is_read_in_order_and_leaves_nothing(backend):
    times = {f"row/{x}": x**9 for x in range(-20, 21)}
    change(backend, *(Put(INDEX, id, "", "", at, "zero") for id, at in reversed(times.items())))
    assert ids(backend, INDEX) == list(times)
    assert ids(backend, INDEX, 3, skip=30) == list(times)[30:33]
    change(backend, *(Delete(INDEX, id) for id in times))
    assert ids(backend, INDEX) == []
    backend.purge()
    assert ids(backend, INDEX) == []
    assert (stored(backend), backend._nodes.children(["v2/order/@due"])) == ({}, [[]])


def test_steps_on_different_keys_share_an_index_with_no_conflict(server, backend, monkeypatch):
    def park(client, key):
        client.apply(Step([Batch((), [entry(1, name=Name(key, "@line")), entry(key, name=INDEX)])]))

    other = backend_on(server, prefix=backend.prefix)
    commits = before_the_commit(backend, monkeypatch, lambda: park(other, "b"))
    park(backend, "a")
    assert (commits.call_count, sorted(ids(backend, INDEX))) == (1, ["a", "b"])


@pytest.mark.parametrize("had_a_root", [False, True])
def test_a_fence_rises_above_that_of_a_key_that_came_and_went(
    server, backend, monkeypatch, had_a_root
):
    other, fences = backend_on(server, prefix=backend.prefix), []

    def come_and_go():
        other.purge()
        fences.append(other.acquire(KEY, Claim("b", LONG)).fence)
        other.release(KEY, "b")  # In ZooKeeper, the root now has the version that it had before.
        if not had_a_root:
            other.purge()

    if had_a_root:
        come_and_go()
    before_the_commit(backend, monkeypatch, come_and_go)
    assert backend.acquire(KEY, Claim("a", LONG)).fence > fences[-1]


def test_a_fence_rises_and_time_goes_on_though_the_clock_was_set_back(server, backend, monkeypatch):
    ahead = backend_on(server, prefix=backend.prefix)
    read = ahead._nodes.read_with_time

    def an_hour_ahead(paths):
        nodes, now = read(paths)
        return nodes, now + micros(3600)

    monkeypatch.setattr(ahead._nodes, "read_with_time", an_hour_ahead)
    fence = ahead.acquire(KEY, Claim("a", LONG)).fence
    ahead.release(KEY, "a")
    for purged in False, True:
        before, fence = fence, backend.acquire(KEY, Claim("b", 0.1)).fence
        assert fence > before
        until(lambda: not backend.inspect(KEY))
        if not purged:
            backend.purge()


def test_a_thousand_holders_are_renewed_and_end_together(backend):
    owners = [secrets.token_hex() for _ in range(1000)]
    infos = {owner: secrets.token_hex(150) for owner in owners}
    change(backend, *(Put(KEY, owner, owner, infos[owner], micros(LONG)) for owner in owners))
    assert backend.acquire(KEY, Claim("late", LONG, limit=1000)).fence is None
    assert backend.renew([(KEY, owner, LONG) for owner in owners[:500]], LONG) == [True] * 500
    assert {tenure.owner: tenure.info for tenure in backend.inspect(KEY)} == infos
    end = backend.apply(Step()).now + micros(3)
    change(backend, *(Put(KEY, owner, owner, infos[owner], end, "zero") for owner in owners))
    until(lambda: backend.acquire(KEY, Claim("late", LONG)).fence)
    assert backend.release(KEY, "late").held
    backend.purge()
    assert stored(backend) == {}


def test_a_step_on_many_keys_is_cut_between_its_batches(backend):
    names = [Name(str(number)) for number in range(150)]
    batches = [Batch([Load(x, 0, int(x.key) % 2 - 1)], [Put(x, "a", "", "", 10**9)]) for x in names]
    reply = backend.apply(Step(batches, [Read(x, when=n) for n, x in enumerate(names, 1)]))
    assert [bool(stamp) for stamp in reply.stamps] == [False, True] * 75
    assert [found and found.load for found in reply.found] == [None, 1] * 75


def test_a_batch_that_no_transaction_can_hold_is_refused(backend):
    many = [Put(Name(str(number)), "a", "", "", 10**9) for number in range(2000)]
    for changes in many, [entry(1, secrets.token_hex(2**20))]:
        with pytest.raises(ConfigurationError, match="fewer keys or a smaller message"):
            backend.apply(Step([Batch((), changes)]))
    assert stored(backend) == {}


def test_the_largest_message_fits_into_a_long_list(backend):
    change(backend, *(entry(secrets.token_hex(), secrets.token_hex(400)) for _ in range(200)))
    message = secrets.token_urlsafe(backend.largest_message)
    rows = [entry("a", message), entry("b", name=INDEX), Put(KEY, "a", "", "", 10**9)]
    reply = backend.apply(Step([Batch([Lacks(LINE, "a")], rows)]))
    assert backend.apply(Step(reads=[Read(LINE, "a")])).found[0].rows[0].data == message
    assert reply.stamps[0]


def test_a_batch_with_more_pages_than_a_transaction_holds_is_atomic(server, backend, monkeypatch):
    def add(client, owner):
        rows = [Put(LINE, str(x), owner, secrets.token_hex(8000), 0) for x in range(150)]
        return client.apply(Step([Batch([Load(LINE, 0, 0)], rows)])).stamps[0]

    other = backend_on(server, prefix=backend.prefix)
    before_the_commit(backend, monkeypatch, lambda: add(other, "other"))
    assert not add(backend, "late")
    (found,) = backend.apply(Step(reads=[Read(LINE, count=UNLIMITED)])).found
    assert [(row.owner, len(row.data)) for row in found.rows] == [("other", 16000)] * 150
    backend.apply(Step([Batch((), [Delete(LINE, str(x)) for x in range(150)])]))
    backend.purge()
    assert stored(backend) == {}


def add_entries(backend, number):
    for each in range(3):
        change(backend, entry(f"{number}.{each}"))


def test_32_processes_on_one_key_all_get_through(backend):
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=add_entries, args=(backend, x)) for x in range(32)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert len(ids(backend, LINE)) == 96


def test_a_put_off_request_that_keeps_losing_races_holds_up_no_renewal(backend, monkeypatch):
    def commit(writes):
        return not any(write.path == root_path("busy") for write in writes) and original(writes)

    original, renew, outcomes = backend._nodes.commit, Mock(wraps=backend.renew), []
    with (lock := Lock("job", backend=backend, ttl=6)), monkeypatch.context() as patch:
        patch.setattr(backend, "renew", renew)
        patch.setattr(backend._nodes, "commit", commit)
        busy = Name("busy", "@line")
        lock._store().renewer.later(
            lambda: outcomes.append(change(backend, entry("a", "", busy))), 0
        )
        until(lambda: renew.called, timeout=10)
        assert not outcomes
    until(lambda: outcomes)


def test_a_release_waits_for_no_other_step_of_its_process(backend, monkeypatch):
    def commit(writes):
        if not is_held_up.is_set():
            is_held_up.set()
            goes_on.wait()
        return original(writes)

    assert backend.acquire(KEY, Claim("holder", LONG)).fence
    original, is_held_up, goes_on = backend._nodes.commit, threading.Event(), threading.Event()
    monkeypatch.setattr(backend._nodes, "commit", commit)
    monkeypatch.setattr(backend, "timeout", LONG)
    with ThreadPoolExecutor(2) as threads:
        try:
            threads.submit(change, backend, entry("a"))
            until(is_held_up.is_set)
            until(threads.submit(backend.release, KEY, "holder").done)
        finally:
            goes_on.set()
    assert (backend.inspect(KEY), ids(backend, LINE)) == ([], ["a"])


def test_a_distant_client_gets_through_beside_a_near_one_that_never_rests(server, backend):
    def keep_changing():
        while not done.is_set():
            change(backend, entry("near"))

    done = threading.Event()
    with Proxy(server.port) as proxy, ThreadPoolExecutor(1) as thread:
        distant = backend_on(server, proxy, backend.prefix, timeout=2)
        change(distant, entry("first"))
        proxy.delay, near = 0.025, thread.submit(keep_changing)
        try:
            until(lambda: "near" in ids(backend, LINE))
            change(distant, entry("distant"))
        finally:
            done.set()
        near.result()
    assert "distant" in ids(backend, LINE)


def counted_requests(backend, monkeypatch):
    client = backend._nodes._client
    method = "_send" if "zookeeper" in repr(backend) else "_request"
    monkeypatch.setattr(client, method, send := Mock(wraps=getattr(client, method)))
    return send


def test_a_free_key_takes_two_requests_to_acquire_and_two_to_release(backend, monkeypatch):
    def cycle():
        assert backend.acquire(KEY, Claim("a", LONG), also="mark").fence
        assert backend.release(KEY, "a").held

    cycle()
    send = counted_requests(backend, monkeypatch)
    cycle()
    assert send.call_count == 4


def claims(backend):
    return backend._nodes.children([CLAIMS])[0]


def test_a_renewal_that_loses_a_race_claims_all_its_keys_in_one_request(
    server, backend, monkeypatch
):
    leases = [(Name(str(number)), "holder", LONG) for number in range(10)]
    for name, owner, ttl in leases:
        assert backend.acquire(name, Claim(owner, ttl)).fence
    rival, claimed, line = backend_on(server, prefix=backend.prefix), [], Name("3", "@line")

    def lose_the_race():
        change(rival, entry("a", name=line))
        before_the_commit(backend, monkeypatch, lambda: claimed.extend(claims(rival)))

    before_the_commit(backend, monkeypatch, lose_the_race)
    send = counted_requests(backend, monkeypatch)
    assert backend.renew(leases, LONG) == [True] * len(leases)
    assert send.call_count == 6  # Two tries, the claims and their withdrawal.
    assert (len(claimed), claims(rival)) == (len(leases), [])


def test_a_step_withdraws_no_claim_that_another_has_made_since(server, backend, monkeypatch):
    def lose_the_race():
        change(rival, entry("a"))
        before_the_commit(backend, monkeypatch, lambda: rival._nodes.put([taken], b"other"))

    leases = [(name, "holder", LONG) for name in (KEY, Name("second"))]
    for name, owner, ttl in leases:
        assert backend.acquire(name, Claim(owner, ttl)).fence
    rival, taken = backend_on(server, prefix=backend.prefix), f"{CLAIMS}/{digest(KEY.key)}"
    before_the_commit(backend, monkeypatch, lose_the_race)
    assert backend.renew(leases, LONG) == [True, True]
    assert claims(rival) == [taken]


def test_an_old_record_that_cannot_be_read_affects_only_its_key(backend, caplog):
    def write(text):
        path, value = nodes.old_path(unreadable.BAD), nodes.old_value(unreadable.BAD, text)
        assert nodes.commit([Write("set", path, value)])

    nodes = backend._nodes
    unreadable.check_every_text(backend, write, caplog)


def test_a_damaged_root_affects_only_its_key(backend):
    unreadable.hold_three(backend)
    for value in b"", b"\xff", b"[]":
        assert backend._nodes.commit([Write("set", root_path(unreadable.BAD.key), value)])
        unreadable.assert_only_that_key_fails(backend)


def test_data_that_was_deleted_by_hand_is_told_as_damage(backend):
    change(backend, entry("a", "large" * 300))
    (path,) = backend._nodes.leaves("v2/pages", 2)
    assert backend._nodes.commit([Write("delete", path)])
    with pytest.raises(BackendUnavailable, match=r"key 'job' .* a part of it is missing"):
        ids(backend, LINE)


@pytest.fixture
def upgraded(server, backend):
    """A store with all that the code of 0.1.0 and 0.2.0 once wrote to ``old_nodes.json``."""
    samples = json.loads(Path(__file__).with_name("old_nodes.json").read_text())
    client = backend._nodes._client
    for path, text in samples[server.url.partition(":")[0]].items():
        value = text.encode("latin-1")
        if server.url.startswith("consul"):
            assert client.commit([ConsulStep("set", path.removeprefix(".leases/"), value)])
        else:
            client.ensure(path := f"/apps/shop/{backend.prefix}{path}")
            if value:
                client.ask(lambda kazoo, path=path, value=value: [kazoo.set_async(path, value)])
    return backend


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_old_records_open_whole(upgraded, release):
    held, paused = Name(f"held by {release}"), Name(f"paused by {release}", "pause")
    assert {held, paused} < {name for name, _ in upgraded.scan()}
    assert [(x.owner, x.info) for x in upgraded.inspect(paused)] == [("a", "why")]
    assert dict(upgraded.names(["pause"]))[paused] == 1
    assert [x.info for x in upgraded.acquire(held, Claim("b", LONG)).holders] == ["info"]
    others = [(Name(str(number)), "a", LONG) for number in range(120)]
    assert upgraded.renew([*others, (held, "a", LONG)], LONG) == [False] * 120 + [True]
    fence = upgraded.acquire(held, Claim("a", LONG)).fence
    assert upgraded.release(held, "a").held
    assert upgraded.acquire(held, Claim("b", LONG)).fence > fence > 0


def test_an_old_waitlist_is_read_in_order_and_can_be_emptied(upgraded):
    old = upgraded.old
    assert old.lists() == [KEY]
    entries = old.entries(KEY, 9)
    assert [x.data for x in entries] == [b"message ca", b"message ab", b"message bb"]
    assert entries[-1].rank < change(upgraded, entry(1)).stamps[0]
    assert old.entries(KEY, 1, skip=1) == entries[1:2]
    old.remove(KEY, ["ab", "ff"])
    assert (old.lists(), old.entries(KEY, 9)) == ([KEY], entries[::2])
    old.remove(KEY, ["ca", "ab", "bb"])
    assert (old.lists(), old.entries(KEY, 9)) == ([], [])


def test_an_old_worker_can_read_no_record_that_has_rows(backend):
    nodes = backend._nodes
    backend.acquire(KEY, Claim("a", LONG))
    (node,) = nodes.read([nodes.old_path(KEY)])
    with pytest.raises(ValueError, match="upgrade celery-dlock"):
        Record.load(nodes.old_text(node)[1], now=0)
    backend.release(KEY, "a")
    assert nodes.read([nodes.old_path(KEY)]) == [None]


def test_an_old_worker_that_acquires_during_a_step_keeps_the_key(backend, monkeypatch):
    nodes, text = backend._nodes, unreadable.record(unreadable.LEASE)
    old = Write("create", nodes.old_path(KEY), nodes.old_value(KEY, text))
    before_the_commit(backend, monkeypatch, lambda: nodes.commit([old]))
    answer = backend.acquire(KEY, Claim("b", LONG))
    assert (answer.fence, [holder.owner for holder in answer.holders]) == (None, ["a"])
