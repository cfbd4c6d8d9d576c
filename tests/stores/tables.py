"""What SQLite, PostgreSQL and MySQL must all do with what they find in their tables."""

import json
import secrets
from pathlib import Path

import pytest

from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends._record import Record
from celery_dlock.backends._sql import base
from celery_dlock.backends._step import Put
from celery_dlock.backends._swap import digest
from tests.stores import unreadable
from tests.stores.steps import change, park, rows
from tests.support.stores import PATIENT
from tests.support.waiting import until

KEY, PAUSE, LINE = Name("job"), Name("job", "pause"), Name("job", "@line")
CLAIM = Claim("new", 600)
#: The rows that each release has written under the prefix "old".
SAMPLES = json.loads(Path(__file__).with_name("old_sql.json").read_text())
OLD_LEASES = """
CREATE TABLE dlock_leases (
    digest VARCHAR(64) PRIMARY KEY, scope VARCHAR(64), name TEXT,
    record TEXT, version VARCHAR(32), expires BIGINT
)"""
OLD_WAITERS = """
CREATE TABLE dlock_waiters (
    digest VARCHAR(64), id VARCHAR(64), scope VARCHAR(64), name TEXT,
    place BIGINT, due BIGINT, data {}, PRIMARY KEY (digest, id)
)"""


def of(backend, name):
    return f"digest = '{digest(backend.prefix, *name)}'"


def insert(table, row):
    values = (str(x) if isinstance(x, int) else f"'{x}'" for x in row)
    return f"INSERT INTO {table} VALUES ({', '.join(values)})"


def old_lease(backend, name, expires=9 * 10**15):
    prefix, record = backend.prefix, unreadable.record(unreadable.LEASE)
    row = digest(prefix, *name), digest(prefix), json.dumps(name), record, "v", expires
    return insert("dlock_leases", row)


class Suite:
    """Needs the fixtures ``url`` and ``run``, which runs statements as an administrator."""

    @pytest.fixture
    def backend(self, url):
        return open_backend(url, PATIENT, secrets.token_hex(4))

    @pytest.fixture(params=SAMPLES)
    def upgraded(self, request, url, run):
        """A backend on the tables of an earlier release."""
        drops = [f"DROP TABLE IF EXISTS dlock_{x}" for x in ("leases", "rows", "waiters")]
        waiters = OLD_WAITERS.format("bytea" if url.startswith("postgresql") else "BLOB")
        inserts = (insert(table, x) for table, its in SAMPLES[request.param].items() for x in its)
        run(*drops, OLD_LEASES, waiters, *inserts)
        yield open_backend(url, PATIENT, "old")
        run(*drops)

    def test_an_old_holder_and_a_new_one_exclude_each_other(self, upgraded, run):
        look = f"SELECT record FROM dlock_leases WHERE {of(upgraded, KEY)}"
        ((before,),) = run(look)
        (holder,) = upgraded.acquire(KEY, CLAIM).holders
        assert (holder.owner, holder.info) == ("old", "i")
        assert {name for name, _ in upgraded.scan()} == {KEY, PAUSE}
        assert run(look) == [(before,)]
        assert upgraded.renew([(KEY, "old", 60)], 9) == [True]
        assert upgraded.release(KEY, "old").held
        assert upgraded.acquire(KEY, CLAIM).fence
        with pytest.raises(ValueError, match="format is not known"):
            Record.load(run(look)[0][0], 0)  # As an old worker does.

    def test_another_old_record_is_converted_whole_and_once(self, upgraded):
        (old,) = (each for each in upgraded.old.records() if each.name == PAUSE)
        (lease,) = json.loads(old.text)["leases"]
        (row,) = rows(upgraded, PAUSE)
        assert (row.owner, row.data, row.at) == ("old", "i", lease["expires"] * 1000)
        assert row.stamp == int(lease["fence"])
        upgraded.old.convert(old, [row._replace(id="late")])
        upgraded.old.convert(old, [])
        assert not upgraded.old.swap(old, old.text, 1)
        assert rows(upgraded, PAUSE) == [row]
        assert upgraded.acquire(PAUSE, CLAIM._replace(limit=2)).fence > row.stamp

    def test_old_waiters_are_read_in_order_and_leave_nothing(self, upgraded, run):
        assert upgraded.old.lists() == [KEY]
        first, second = upgraded.old.entries(KEY, 9)
        assert [first[::2], second[::2]] == [("b", b"message b"), ("a", b"message a")]
        assert upgraded.old.entries(KEY, 1, skip=1) == [second]
        run("UPDATE dlock_waiters SET name = '[' WHERE id = 'a'")
        assert upgraded.old.lists() == [KEY]
        upgraded.old.remove(KEY, ["a", "b"])
        assert (upgraded.old.lists(), run("SELECT id FROM dlock_waiters")) == ([], [])

    def test_an_entry_goes_last_even_if_the_clock_has_gone_back(self, backend, run):
        stamp = park(backend, LINE, "b")
        run(
            f"UPDATE dlock_rows SET at = {2**52} WHERE {of(backend, LINE)}",
            "UPDATE dlock_leases SET record = "
            f"""'{{"v": 2, "load": 1, "stamp": {2**52}}}' WHERE {of(backend, LINE)}""",
        )
        assert park(backend, LINE, "a") > 2**52 > stamp
        assert [row.id for row in rows(backend, LINE)] == ["b", "a"]

    def test_names_and_purge_go_through_more_rows_than_one_statement_takes(
        self, backend, run, monkeypatch
    ):
        monkeypatch.setattr(base, "BATCH", 7)
        monkeypatch.setattr(base, "_KEYS_PER_STEP", 7)
        names = [Name(str(n), "memory") for n in range(30)]
        change(backend, *(Put(name, "a", "", "", 1) for name in names))  # All end at one time.
        backend.acquire(KEY, CLAIM)
        run(old_lease(backend, PAUSE, expires=1))
        assert sorted(backend.names(["memory"])) == [(name, 1) for name in sorted(names)]
        run(f"DELETE FROM dlock_leases WHERE {of(backend, names[0])}")
        backend.purge()
        assert (list(backend.names()), list(backend.old.records())) == ([(KEY, 1)], [])
        scope = backend._layout.row_scope
        assert run(f"SELECT COUNT(*) FROM dlock_rows WHERE scope = {scope}") == [(1,)]

    @pytest.mark.parametrize("table", ["dlock_leases", "dlock_rows"])
    def test_a_key_works_after_it_was_deleted_from_one_table(self, backend, run, table):
        backend.acquire(KEY, Claim("a", 600 if table == "dlock_leases" else 0.1))
        run(f"DELETE FROM {table} WHERE {of(backend, KEY)}")
        until(lambda: backend.acquire(KEY, CLAIM).fence)
        assert not backend.release(KEY, "a").held
        assert backend.acquire(KEY, Claim("b", 600)).fence is None

    def test_a_damaged_head_affects_only_its_key(self, backend, run):
        unreadable.hold_three(backend)
        heads = ['{"v": 3}', '{"v": 2, "load": "many", "stamp": 1}', '{"v": 2, "load": 0}']
        for text in *unreadable.TEXTS, *heads:
            run(f"UPDATE dlock_leases SET record = '{text}' WHERE {of(backend, unreadable.BAD)}")
            unreadable.assert_only_that_key_fails(backend)

    def test_a_damaged_old_record_affects_only_its_key(self, backend, run, caplog):
        update = "UPDATE dlock_leases SET record = '{}', expires = 9000000000000000 WHERE {}".format
        where = of(backend, unreadable.BAD)
        unreadable.check_every_text(backend, lambda text: run(update(text, where)), caplog)

    def test_a_damaged_name_hides_no_other(self, backend, run, caplog):
        change(backend, Put(KEY, "a", "a", "", 1), Put(PAUSE, "a", "a", "", 10**9))
        run(f"UPDATE dlock_leases SET name = '7' WHERE {of(backend, KEY)}")
        backend.purge()
        assert [name for name, _ in backend.scan()] == [PAUSE]
        assert f"dlock_leases with the digest {digest(backend.prefix, *KEY)}" in caplog.text
