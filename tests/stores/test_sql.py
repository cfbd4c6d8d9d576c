import re
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest

from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends._step import Batch, Delete, First, Has, Lacks, Load, Put, Read, Step
from celery_dlock.backends._swap import digest
from celery_dlock.backends.suite import StepSuite
from celery_dlock.errors import BackendUnavailable
from tests.stores import tables, wake_ups
from tests.stores.steps import change, park, rows
from tests.support.databases import PgBouncer
from tests.support.proxy import Proxy
from tests.support.stores import DATABASES, PATIENT, backend_on
from tests.support.waiting import until

pytestmark = pytest.mark.server

KEY, LINE, INDEX = Name("job"), Name("job", "@line"), Name("", "@due")
LONG = 600
DROP = "DROP TABLE IF EXISTS dlock_leases, dlock_rows, dlock_waiters"
RELOAD = "SELECT pg_reload_conf()"


@pytest.fixture(scope="module", params=DATABASES)
def server(request):
    with DATABASES[request.param]() as server:
        yield server


def either(server, postgresql, mysql):
    return postgresql if server.scheme == "postgresql" else mysql


class TestTables(tables.Suite):
    @pytest.fixture
    def url(self, server):
        return server.url

    @pytest.fixture
    def run(self, server):
        return server.run


class TestSteps(StepSuite):
    @pytest.fixture
    def url(self, server):
        return server.url

    @pytest.fixture
    def options(self):
        return PATIENT


def test_behind_a_pooler_listeners_poll_and_no_connection_is_left_listening(server):
    if not isinstance(server, PgBouncer):
        pytest.skip("no pooler")
    wake_ups.assert_polls(backend_on(server))
    assert [server.run("SELECT pg_listening_channels()") for _ in range(3)] == [[]] * 3


def test_urls_that_name_any_driver_reach_the_same_locks(server):
    backend = backend_on(server)
    backend.acquire(KEY, Claim("a", LONG))
    schemes = either(
        server,
        ["postgres", "postgresql+psycopg", "db+postgresql+psycopg2", "postgresql+asyncpg"],
        ["mysql", "mariadb", "mysql+pymysql", "db+mysql+mysqldb", "mariadb+mariadbconnector"],
    )
    for scheme in schemes:
        other = open_backend(server.url.replace(server.scheme, scheme), PATIENT, backend.prefix)
        assert [tenure.owner for tenure in other.inspect(KEY)] == ["a"]


def test_the_drivers_options_pass_through(server):
    options, question = either(
        server,
        ({"application_name": "till"}, "SHOW application_name"),
        ({"init_command": "SET @who = 'till'"}, "SELECT @who"),
    )
    assert list(backend_on(server, **options)._run(question).rows) == [("till",)]


def test_many_clients_make_the_tables_at_once(server):
    backend = backend_on(server)
    start = threading.Barrier(8)

    def begin(owner):
        backend._run("SELECT 1")
        start.wait()
        park(backend, LINE, str(owner))
        return backend.acquire(KEY, Claim(str(owner), LONG)).fence is not None

    with ThreadPoolExecutor(8) as threads:
        for _ in range(3):
            server.run(DROP)
            assert sum(threads.map(begin, range(8))) == 1


def test_a_half_made_schema_is_completed(server):
    backend = backend_on(server)
    backend.acquire(KEY, Claim("a", LONG))
    server.run(either(server, "DROP FUNCTION dlock_step_1", "DROP TABLE dlock_rows"))
    assert backend.acquire(Name("other"), Claim("a", LONG)).fence


def test_a_user_who_may_not_create_tables_is_told_what_to_have_run(server):
    server = getattr(server, "postgresql", server)  # PgBouncer knows one user only.
    user = either(server, "clerk", "clerk@'127.0.0.1'")
    password = either(server, "PASSWORD 'p€'", "IDENTIFIED BY 'p€'")
    server.run(DROP, f"CREATE USER {user} {password}")
    server.run(either(server, "SELECT 1", f"GRANT SELECT ON dlock.* TO {user}"))
    backend = open_backend(re.sub("//.*@", "//clerk:p%E2%82%AC@", server.url), PATIENT)
    with pytest.raises(BackendUnavailable, match=r"denied.* run \S+\.sql, and grant") as refusal:
        backend.inspect(KEY)

    script = Path(re.search(r"run (\S+\.sql)", str(refusal.value))[1]).read_text()
    server.run(*either(server, [script], script.split(";")[:-1]))
    for table in "dlock_leases", "dlock_rows":
        server.run(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO {user}")
    assert backend.risks(parking=True) == []
    assert backend.acquire(KEY, Claim("a", LONG)).fence
    assert park(backend, LINE, data="message")
    assert [row.data for row in rows(backend, LINE)] == ["message"]
    assert backend.release(KEY, "a").held
    assert backend.old.lists() == []
    backend.purge()


def test_ids_are_ordered_by_their_bytes_whatever_the_databases_collation(server):
    server.run("CREATE TABLE words (word VARCHAR(9))", "INSERT INTO words VALUES ('aa'), ('ag')")
    assert server.run("SELECT MAX(word) FROM words") == [("aa",)]
    server.run(DROP, "DROP TABLE words")
    backend = backend_on(server)
    change(backend, *(Put(LINE, id, "", "", 0) for id in ("b", "aa")))
    assert backend.apply(Step([Batch([First(LINE, "aa")])])).stamps[0]


def hand_over(backend, number):
    """The first waiter gets the key, and another joins the line."""
    leaving, first = str(number - 1), str(number)
    take = [Delete(LINE, first), Put(KEY, first, "", "", 10**9), Put(INDEX, first, "", "", 0)]
    batches = [
        Batch((), [Delete(KEY, leaving), Delete(INDEX, leaving)]),
        Batch([Load(KEY, 0, 0), Has(LINE, first), First(LINE, first)], take),
        Batch([Lacks(LINE, f"x{number}")], [Put(LINE, f"x{number}", "", "", 0, "stamp")]),
    ]
    reply = backend.apply(Step(batches, [Read(x, count=2) for x in (KEY, LINE, INDEX)]))
    assert all(reply.stamps)


def test_a_step_reads_few_rows_of_tables_that_have_grown(server):
    """The session has made its plans while the tables were empty."""
    if isinstance(server, PgBouncer):
        pytest.skip("it counts the reads of one session")
    server.run(DROP)
    backend = backend_on(server)
    backend.inspect(KEY)
    server.run(either(server, "VACUUM ANALYZE", "ANALYZE TABLE dlock_leases, dlock_rows"))
    change(backend, *(Put(LINE, str(n), "", "", n, "zero") for n in range(9)))
    for number in range(8):
        hand_over(backend, number)
    for name in LINE, INDEX:
        change(backend, *(Put(name, f"y{n}", "", "", 10**9) for n in range(1000)))
    change(backend, *(Put(Name(str(n)), "a", "", "", 10**9) for n in range(300)))

    def reads():
        if server.scheme != "postgresql":
            counts = backend._run("SHOW SESSION STATUS LIKE 'Handler_read%'").rows
            return sum(int(count) for _, count in counts)
        backend._run("SELECT pg_stat_force_next_flush()")
        return backend._run(
            "SELECT (SELECT SUM(idx_tup_read) FROM pg_stat_user_indexes) "
            "+ (SELECT SUM(seq_tup_read) FROM pg_stat_user_tables)"
        ).rows[0][0]

    before = reads()
    hand_over(backend, 8)
    assert backend.renew([(KEY, "a", LONG)], LONG) == [False]
    assert list(backend.names(["@line"])) == [(LINE, 1009)]
    assert 0 < reads() - before < 200


def test_a_step_is_one_round_trip_and_is_not_sent_again(server):
    direct = backend_on(server)
    park(direct, LINE, "0")
    with Proxy(server.port) as proxy, ThreadPoolExecutor(1) as thread:
        backend = backend_on(server, proxy, direct.prefix)
        backend.inspect(KEY)
        proxy.replies_to_drop = 1  # It then passes no more replies on that connection.
        unheard = thread.submit(hand_over, backend, 0)
        until(lambda: rows(direct, KEY))
        proxy.cut()
        with pytest.raises(BackendUnavailable):
            unheard.result()


def test_a_step_that_changes_nothing_writes_nothing(server):
    backend = backend_on(server)
    backend.acquire(KEY, Claim("a", LONG))
    park(backend, LINE)

    def writes():
        if server.scheme == "postgresql":  # Each write needs a transaction id.
            return server.run("SELECT txid_snapshot_xmax(txid_current_snapshot())")[0][0]
        names = "'Handler_write', 'Handler_update', 'Handler_delete'"
        counts = backend._run(f"SHOW SESSION STATUS WHERE Variable_name IN ({names})").rows
        return sum(int(count) for _, count in counts)

    def wrote_nothing():
        first, before = writes(), writes()  # MySQL counts its own work on the status.
        assert not backend.acquire(KEY, Claim("b", LONG)).fence
        assert not backend.release(KEY, "b").held
        change(backend, Delete(LINE, "b"), Delete(INDEX, "b"))
        return writes() - before == before - first

    until(wrote_nothing)  # Autovacuum takes an id too.


def test_steps_on_different_keys_do_not_deadlock_on_an_index(server, monkeypatch):
    backend = backend_on(server)
    park(backend, LINE)
    monkeypatch.setattr(backend, "_rolled_back", ())

    def work(number):
        ids = ["shared", "too", str(number)][:: 1 if number % 2 else -1]
        for _ in range(25):
            for name in Name(str(number), "@line"), INDEX:
                change(backend, *(Put(x, id, "", "", 0) for id in ids for x in (name, INDEX)))
                change(backend, *(Delete(x, id) for id in ids for x in (name, INDEX)))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert rows(backend, INDEX) == []


def test_many_leases_are_renewed_in_few_steps(server, monkeypatch):
    backend, names = backend_on(server), [Name(str(n)) for n in range(150)]
    change(backend, *(Put(name, "a", "a", "", 60_000_000) for name in names[1:]))
    monkeypatch.setattr(backend, "_apply", apply := Mock(wraps=backend._apply))
    assert backend.renew([(name, "a", LONG) for name in names], LONG) == [False] + [True] * 149
    assert apply.call_count == 2


def test_a_deadlock_does_not_reach_the_caller(server):
    """A step takes two rows, and another program takes them the other way round."""
    backend = backend_on(server)
    change(backend, Put(LINE, "1", "", "", 0), Put(LINE, "2", "", "", 0))
    place = digest(backend.prefix, *LINE)
    touch = f"UPDATE dlock_rows SET since = since + 1 WHERE place = '{place}{{}}'".format
    with closing(server.connect()) as rival, ThreadPoolExecutor(1) as thread:
        cursor = rival.cursor()
        cursor.execute("BEGIN")
        # The loser is the first to look in PostgreSQL, and the one with less work done in MySQL.
        cursor.execute(either(server, "SET LOCAL deadlock_timeout = '1h'", "SELECT 1"))
        for _ in range(20):
            cursor.execute(touch(2))
        deleted = thread.submit(change, backend, Delete(LINE, "1"), Delete(LINE, "2"))
        until(lambda: waits_for_a_row(server))
        cursor.execute(touch(1))  # Returns only when the other side has been rolled back.
        cursor.execute("COMMIT")
        deleted.result()
    assert list(backend.names()) == []


def test_an_old_worker_that_acquires_during_a_step_keeps_the_key(server):
    backend = backend_on(server)
    park(backend, LINE)
    with closing(server.connect()) as old, ThreadPoolExecutor(1) as thread:
        old.cursor().execute("BEGIN")
        old.cursor().execute(tables.old_lease(backend, KEY))
        answer = thread.submit(backend.acquire, KEY, Claim("new", LONG))
        until(lambda: waits_for_a_row(server))
        old.cursor().execute("COMMIT")
        assert answer.result().fence is None
    assert [tenure.owner for tenure in backend.inspect(KEY)] == ["a"]


def waits_for_a_row(server):
    if server.scheme == "postgresql":
        return server.run("SELECT 1 FROM pg_locks WHERE NOT granted")
    return "LOCK WAIT" in server.run("SHOW ENGINE INNODB STATUS")[0][2]


def test_a_call_ends_while_another_session_has_locked_the_row(server):
    backend = backend_on(server)
    backend.acquire(KEY, Claim("a", LONG))
    hasty = backend_on(server, prefix=backend.prefix, timeout=0.3)
    with closing(server.connect()) as rival:
        rival.cursor().execute("BEGIN")
        rival.cursor().execute("SELECT digest FROM dlock_rows FOR UPDATE")
        started = time.monotonic()
        with pytest.raises(BackendUnavailable):
            hasty.renew([(KEY, "a", LONG)], LONG)
        assert time.monotonic() - started < 8


def test_a_locked_row_keeps_no_other_lease_from_being_renewed(server):
    backend, other = backend_on(server, timeout=1), Name("other")
    for name in KEY, other:
        backend_on(server, prefix=backend.prefix).acquire(name, Claim("a", LONG))
    with closing(server.connect()) as rival:
        rival.cursor().execute("BEGIN")
        row = digest(backend.prefix, *KEY)
        rival.cursor().execute(f"SELECT 1 FROM dlock_rows WHERE place = '{row}a' FOR UPDATE")
        assert backend.renew([(KEY, "a", LONG), (other, "a", LONG)], LONG) == [None, True]


@pytest.mark.parametrize("locked", ["table", "row"])
def test_a_statement_that_waits_for_a_lock_ends_on_the_server_too(server, locked):
    backend, direct = backend_on(server, timeout=0.3), getattr(server, "postgresql", server)
    backend_on(server, prefix=backend.prefix).acquire(KEY, Claim("a", LONG))
    row = digest(backend.prefix, *KEY)
    lock = {
        "table": either(server, "LOCK TABLE dlock_leases", "LOCK TABLES dlock_leases WRITE"),
        "row": f"SELECT 1 FROM dlock_rows WHERE place = '{row}a' FOR UPDATE",
    }[locked]
    waiting = either(
        server,
        "SELECT 1 FROM pg_locks WHERE NOT granted",
        "SELECT 1 FROM information_schema.processlist WHERE info LIKE '%dlock%' "
        "AND id <> CONNECTION_ID()",
    )
    with closing(direct.connect()) as rival:
        rival.cursor().execute("BEGIN")
        rival.cursor().execute(lock)
        for _ in range(2):
            with pytest.raises(BackendUnavailable):
                backend.renew([(KEY, "a", LONG)], LONG)
        until(lambda: not direct.run(waiting), timeout=10)
    if server.scheme == "postgresql":  # PgBouncer passes no setting of ours on to other clients.
        assert {server.run("SHOW statement_timeout")[0] for _ in range(3)} == {("0",)}


def test_a_server_that_may_forget_commits_is_reported(server):
    setting, change = either(
        server,
        ("fsync", lambda on: [f"ALTER SYSTEM SET {setting} = {on}", RELOAD]),
        ("innodb_flush_log_at_trx_commit", lambda on: [f"SET GLOBAL {setting} = {on}"]),
    )
    backend = backend_on(server)
    assert backend.risks(parking=False) == []
    server.run(*change(0))
    try:
        (risk,) = until(lambda: backend.risks(parking=False))
        assert setting in risk
    finally:
        server.run(*change(1))


def test_parked_messages_survive_a_crash_of_the_database(server):
    backend, message = backend_on(server), secrets.token_hex()
    park(backend, LINE, data=message)
    getattr(server, "postgresql", server).restart()
    assert [row.data for row in rows(backend, LINE)] == [message]


def test_the_largest_message_is_parked(server):
    backend = backend_on(server)
    backend.inspect(KEY)
    message = "x" * (backend.largest_message * 4 // 3 + 1000)
    assert len(message) > 15_000_000
    park(backend, LINE, data=message)
    assert rows(backend, LINE)[0].data == message
    change(backend, Delete(LINE, "a"))
