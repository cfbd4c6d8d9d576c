import re
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import Mock

import pytest

from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends._swap import digest
from celery_dlock.backends.suite import WaitlistSuite
from celery_dlock.errors import BackendUnavailable
from tests.stores import schedules, wake_ups
from tests.support.databases import PgBouncer
from tests.support.servers import ROOT
from tests.support.stores import DATABASES, PATIENT, backend_on
from tests.support.waiting import until

pytestmark = pytest.mark.server

KEY = Name("job")
LONG = 600
DROP = "DROP TABLE IF EXISTS dlock_leases, dlock_waiters"
RELOAD = "SELECT pg_reload_conf()"


@pytest.fixture(scope="module", params=DATABASES)
def server(request):
    with DATABASES[request.param]() as server:
        yield server


def either(server, postgresql, mysql):
    return postgresql if server.scheme == "postgresql" else mysql


def documented_schema(server):
    page = (ROOT / "docs/stores/sql.md").read_text()
    block = either(server, *re.findall(r"```sql\n(CREATE.*?)```", page, re.DOTALL))
    return [statement for statement in block.split(";") if statement.strip()]


class TestWaitlist(WaitlistSuite):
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


def test_an_entry_goes_last_even_if_the_clock_has_gone_back(server):
    waitlist = backend_on(server).waitlist
    waitlist.park(KEY, "b", b"", due=LONG, room=9, rank=2**52)
    waitlist.park(KEY, "a", b"", due=LONG, room=9)
    assert [entry.id for entry in waitlist.first(KEY, 9)] == ["b", "a"]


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
        backend.waitlist.park(KEY, str(owner), b"", due=LONG, room=9)
        return backend.acquire(KEY, Claim(str(owner), LONG)).fence is not None

    with ThreadPoolExecutor(8) as threads:
        for _ in range(3):
            server.run(DROP)
            assert sum(threads.map(begin, range(8))) == 1


def test_a_user_who_may_not_create_tables_works_with_the_documented_ones(server):
    server = getattr(server, "postgresql", server)  # PgBouncer knows one user only.
    user = either(server, "clerk", "clerk@'127.0.0.1'")
    password = either(server, "PASSWORD 'p€'", "IDENTIFIED BY 'p€'")
    server.run(DROP, f"CREATE USER {user} {password}")
    server.run(either(server, "SELECT 1", f"GRANT SELECT ON dlock.* TO {user}"))
    backend = open_backend(re.sub("//.*@", "//clerk:p%E2%82%AC@", server.url), PATIENT)
    with pytest.raises(BackendUnavailable, match="denied"):
        backend.inspect(KEY)

    server.run(*documented_schema(server))
    for table in "dlock_leases", "dlock_waiters":
        server.run(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO {user}")
    assert backend.risks(parking=True) == []
    assert backend.acquire(KEY, Claim("a", LONG)).fence
    assert backend.waitlist.park(KEY, "a", b"\xff", due=0, room=9)
    assert [entry.data for entry in backend.waitlist.due(KEY, 9)] == [b"\xff"]
    assert backend.release(KEY, "a") == (True, True, False)
    backend.waitlist.remove(KEY, "a")
    backend.purge()


def test_the_documented_tables_are_the_ones_that_are_made(server):
    made = " ".join(" ".join(backend_on(server)._schema()).split())
    documented = [" ".join(statement.split()) for statement in documented_schema(server)]
    assert re.findall(r"CREATE[^;]*", made) == documented


def test_ids_are_found_whatever_the_databases_collation(server):
    server.run("CREATE TABLE words (word VARCHAR(9))", "INSERT INTO words VALUES ('aa'), ('ag')")
    assert server.run("SELECT MAX(word) FROM words") == [("aa",)]
    server.run(DROP, "DROP TABLE words")
    waitlist = backend_on(server).waitlist
    for id in "aa", "a0", "b":
        waitlist.park(KEY, id, b"", due=LONG, room=9)
    assert {entry.id for entry in waitlist.find(KEY, "a")} == {"aa", "a0"}


def fill(server, backend, rows, expires):
    """Rows as a long life would leave them, over a hundred waitlists."""
    backend.inspect(KEY)
    scope, names = digest(backend.prefix), [f'["{n}", "lock"]' for n in range(rows)]
    leases = [f"('{digest(scope, n)}', '{scope}', '{n}', '', 'v', {expires})" for n in names]
    waiters = [
        f"('{digest(backend.prefix, str(n % 100), 'lock')}', '{n:x}', '{scope}', "
        f"'{names[n % 100]}', {n}, {expires}, '')"
        for n in range(rows)
    ]
    server.run(
        f"INSERT INTO dlock_leases VALUES {', '.join(leases)}",
        f"INSERT INTO dlock_waiters VALUES {', '.join(waiters)}",
        either(server, "VACUUM ANALYZE", "ANALYZE TABLE dlock_leases, dlock_waiters"),
    )


def test_scan_and_purge_go_through_more_rows_than_one_statement_takes(server):
    backend = backend_on(server)
    fill(server, backend, 2500, expires=1)
    server.run("UPDATE dlock_leases SET expires = ASCII(digest) WHERE expires = 1")
    assert len(dict(backend._cells())) == 2500
    backend.purge()
    assert list(backend._cells()) == []


def test_no_statement_reads_a_whole_table(server, monkeypatch):
    server.run(DROP)
    fill(server, backend_on(server), 4000, expires=2**62)
    backend = backend_on(server)
    fill(server, backend, 500, expires=2**62)
    execute, plans, name = backend._execute, {}, Name("7")

    def explain_first(request, values):
        for statement in request.split("; "):
            if not statement.startswith(("INSERT", "BEGIN", "COMMIT")):
                explain = either(server, "EXPLAIN", "EXPLAIN FORMAT = TRADITIONAL")
                plans[statement] = str(execute(f"{explain} {statement}", values).rows)
        return execute(request, values)

    monkeypatch.setattr(backend, "_execute", explain_first)
    backend.acquire(KEY, Claim("a", LONG))
    backend.release(KEY, "a")
    for each in KEY, name:
        backend.acquire(each, Claim("a", LONG))
    backend.renew([(KEY, "a", LONG), (name, "a", LONG)], LONG)
    backend.release(name, "a")
    backend.waitlist.postpone(backend.waitlist.neglected(3)[0], LONG)
    server.run("INSERT INTO dlock_leases VALUES ('old', '', '', '', '', 1)")
    backend.purge()
    backend.waitlist.length(name)
    backend.waitlist.find(name, "6")
    backend.waitlist.due(name, 9)
    backend.waitlist.remove(name, "7")
    assert len(backend.waitlist.names()) == 100
    whole = either(server, "Seq Scan", r"'dlock_\w+', (None, )?'(ALL|index)'")
    assert len(plans) >= 19
    assert {statement: plan for statement, plan in plans.items() if re.search(whole, plan)} == {}


def test_many_leases_are_renewed_in_few_statements(server, monkeypatch):
    backend, names = backend_on(server), [Name(key) for key in "abcde"]
    for name in names[1:]:
        backend.acquire(name, Claim("a", 60))
    backend.acquire(names[1], Claim("b", 60, limit=2))
    leases = [(name, "a", LONG) for name in names] + [(names[1], "b", LONG)]
    monkeypatch.setattr(backend, "_execute", execute := Mock(wraps=backend._execute))
    assert backend.renew(leases, LONG) == [False] + [True] * 5
    assert execute.call_count == 2
    assert [x.remaining > 500 for _, tenures in backend.scan() for x in tenures] == [True] * 5


def test_a_batch_renews_no_lease_that_was_broken_after_it_was_read(server, monkeypatch):
    backend, other = backend_on(server), Name("other")
    for name in KEY, other:
        backend.acquire(name, Claim("a", 60))
    read_all = backend._read_all

    def read_and_be_overtaken(digests):
        cells = read_all(digests)
        backend.acquire(KEY, Claim("b", 60, replacing="a"))
        return cells

    monkeypatch.setattr(backend, "_read_all", read_and_be_overtaken)
    assert backend.renew([(KEY, "a", LONG), (other, "a", LONG)], LONG) == [False, True]
    assert [tenure.owner for tenure in backend.inspect(KEY)] == ["b"]


def test_lists_are_postponed_and_those_of_the_last_release_are_found(server):
    backend = backend_on(server)
    rows = f"dlock_waiters WHERE digest = '{backend.waitlist.schedule.digest}'"
    schedules.check(backend.waitlist, forget=lambda: server.run(f"DELETE FROM {rows}"))
    backend.waitlist.park(KEY, "a", b"", due=LONG, room=9)
    backend.waitlist.remove(KEY, "a")
    server.run(f"UPDATE {rows.replace('WHERE', 'SET due = 1 WHERE')}")
    backend.purge()
    assert server.run(f"SELECT COUNT(*) FROM {rows}") == [(len(schedules.NAMES),)]


def test_a_deadlock_does_not_reach_the_caller(server):
    """Purge takes two rows in order of expiry, and a rival takes them the other way round."""
    backend = backend_on(server)
    backend.purge()
    server.run(*(f"INSERT INTO dlock_leases VALUES ('{n}', '', '', '', '', {n})" for n in (1, 2)))
    touch = "UPDATE dlock_leases SET record = CONCAT(record, 'x') WHERE digest = '{}'".format
    with closing(server.connect()) as rival, ThreadPoolExecutor(1) as thread:
        cursor = rival.cursor()
        cursor.execute("BEGIN")
        # The loser is the first to look in PostgreSQL, and the one with less work done in MySQL.
        cursor.execute(either(server, "SET LOCAL deadlock_timeout = '1h'", "SELECT 1"))
        for _ in range(20):
            cursor.execute(touch(2))
        purged = thread.submit(backend.purge)
        until(lambda: waits_for_a_row(server))
        cursor.execute(touch(1))  # Returns only when the other side has been rolled back.
        cursor.execute("COMMIT")
        purged.result()
    assert server.run("SELECT digest FROM dlock_leases WHERE expires < 3") == []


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
        rival.cursor().execute("SELECT digest FROM dlock_leases FOR UPDATE")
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
        rival.cursor().execute(f"SELECT 1 FROM dlock_leases WHERE digest = '{row}' FOR UPDATE")
        assert backend.renew([(KEY, "a", LONG), (other, "a", LONG)], LONG) == [None, True]


@pytest.mark.parametrize("locked", ["table", "row"])
def test_a_statement_that_waits_for_a_lock_ends_on_the_server_too(server, locked):
    backend, direct = backend_on(server, timeout=0.3), getattr(server, "postgresql", server)
    backend_on(server, prefix=backend.prefix).acquire(KEY, Claim("a", LONG))
    row = digest(backend.prefix, *KEY)
    lock = {
        "table": either(server, "LOCK TABLE dlock_leases", "LOCK TABLES dlock_leases WRITE"),
        "row": f"SELECT 1 FROM dlock_leases WHERE digest = '{row}' FOR UPDATE",
    }[locked]
    waiting = either(
        server,
        "SELECT 1 FROM pg_locks WHERE NOT granted",
        "SELECT 1 FROM information_schema.processlist WHERE info LIKE '%dlock_leases%' "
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


def test_a_row_with_a_damaged_name_hides_no_other(server, caplog):
    backend, other = backend_on(server), Name("other")
    for name in KEY, other:
        backend.acquire(name, Claim("a", LONG))
        for id in "ab":
            backend.waitlist.park(name, id, b"", due=LONG, room=9)
    for name in KEY, other:
        row = f"digest = '{digest(backend.prefix, *name)}'"
        server.run(f"UPDATE dlock_waiters SET name = '[' WHERE {row} AND id = 'a'")
    assert set(backend.waitlist.names()) == {KEY, other}
    first, last = sorted((KEY, other), key=lambda name: digest(backend.prefix, *name))
    row = digest(backend.prefix, *first)
    for table in "dlock_leases", "dlock_waiters":
        server.run(f"UPDATE {table} SET name = '7' WHERE digest = '{row}'")
    assert backend.waitlist.names() == backend.waitlist.names(1) == [last]
    assert [name for name, _ in backend.scan()] == [last]
    assert f"dlock_leases with the digest {row}" in caplog.text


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
    waitlist = backend_on(server).waitlist
    message = secrets.token_bytes()
    waitlist.park(KEY, "a", message, due=LONG, room=9)
    getattr(server, "postgresql", server).restart()
    assert [entry.data for entry in waitlist.first(KEY, 9)] == [message]
