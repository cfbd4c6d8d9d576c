"""PostgreSQL databases that are not set up as the default is."""

import re
import secrets

import psycopg
import pytest

from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends._step import Delete, Put
from celery_dlock.errors import BackendUnavailable
from tests.stores.steps import change, park, rows
from tests.support.databases import PostgreSQL
from tests.support.manual import samples
from tests.support.stores import PATIENT

pytestmark = pytest.mark.server

KEY = Name("job")
CLAIM = Claim("a", 600)


@pytest.fixture(scope="module")
def server():
    with PostgreSQL() as server:
        server.run(*(f"CREATE USER {role} PASSWORD 'secret'" for role in ("web", "worker")))
        yield server


class Database:
    """A database in which the roles web and worker each have a schema of their own name."""

    def __init__(self, server, settings=""):
        name = f"db{secrets.token_hex(4)}"
        server.run(f"CREATE DATABASE {name} {settings}")
        self.url = server.url.removesuffix("dlock") + name
        self.run("CREATE SCHEMA AUTHORIZATION web; CREATE SCHEMA AUTHORIZATION worker")

    def run(self, statements):
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(statements)

    def backend(self, role, query=""):
        return open_backend(re.sub("//.*@", f"//{role}:secret@", self.url) + query, PATIENT)


def test_a_second_role_makes_no_second_table_and_the_remedy_works(server):
    database = Database(server)
    assert database.backend("web").acquire(KEY, CLAIM).fence
    with pytest.raises(BackendUnavailable, match=r"(?s)exists in the schema web.*search_path"):
        database.backend("worker").acquire(KEY, Claim("b", 600))
    (remedy,) = samples("docs/stores/sql.md", "sql")
    database.run(remedy)
    for role in "web", "worker":
        assert database.backend(role).acquire(KEY, Claim("b", 600)).holders
        assert database.backend(role).risks(parking=True) == []


def test_two_tables_that_exist_keep_working_and_are_reported_unless_they_were_chosen(server):
    database = Database(server)
    for role in "web", "worker":
        chosen = database.backend(role, f"?options=-csearch_path={role}")
        assert chosen.acquire(KEY, CLAIM).fence
        assert chosen.risks(parking=True) == []
    for role in "web", "worker":
        assert database.backend(role).renew([(KEY, "a", 600)], 9) == [True]
        (risk,) = database.backend(role).risks(parking=True)
        assert "schemas web, worker" in risk


def test_a_role_that_may_not_read_the_catalog_is_warned_of_nothing(server):
    database = Database(server)
    database.run("REVOKE SELECT ON pg_settings, pg_class FROM PUBLIC")
    assert database.backend("web").risks(parking=True) == []
    assert database.backend("web", "?options=-csearch_path=web").acquire(KEY, CLAIM).fence


def test_a_database_in_sql_ascii_works(server):
    settings = "TEMPLATE template0 ENCODING SQL_ASCII LOCALE_PROVIDER libc LOCALE 'C'"
    backend, name = Database(server, settings).backend("web"), Name("jöb")
    assert backend.acquire(name, CLAIM).fence
    assert park(backend, line := Name("jöb", "@line"), data="\0")
    assert [row.data for row in rows(backend, line)] == ["\0"]
    assert dict(backend.names()) == {name: 1, line: 1}
    assert backend.release(name, "a").held


def test_an_upgrade_puts_the_new_table_beside_the_old_ones_for_all_who_share_them(server):
    database = Database(server)
    database.run(
        "GRANT CREATE ON SCHEMA public TO web, worker; SET ROLE web;"
        "CREATE TABLE public.dlock_leases (digest text PRIMARY KEY, scope text, name text,"
        " record text, version text, expires bigint);"
        "CREATE TABLE public.dlock_waiters ();"
        "GRANT SELECT, INSERT, UPDATE, DELETE ON dlock_leases, dlock_waiters TO worker"
    )
    assert database.backend("worker").acquire(KEY, CLAIM).fence
    assert database.backend("web").acquire(KEY, Claim("b", 600)).holders


def test_a_long_list_is_read_from_its_front_while_its_dead_rows_must_stay(server):
    database, line = Database(server), Name("job", "@line")
    backend = database.backend("web")
    change(backend, *(Put(line, str(n), "", "", n, "zero") for n in range(420)))

    def reads():
        backend._run("SELECT pg_stat_force_next_flush()")
        return backend._run("SELECT SUM(idx_tup_read) FROM pg_stat_user_indexes").rows[0][0]

    with psycopg.connect(database.url) as report:
        report.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        for n in range(400):
            change(backend, Delete(line, str(n)))
        before = reads()
        assert [row.id for row in rows(backend, line)] == [str(n) for n in range(400, 420)]
        assert 0 < reads() - before < 200
    change(backend, *(Delete(line, str(n)) for n in range(400, 420)))
    assert list(backend.names()) == []
