"""No setting of a database server, and no spelling of an option, changes what a lock means."""

import secrets
from contextlib import closing

import pytest

from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.errors import BackendUnavailable, ConfigurationError
from tests.stores.steps import park, rows
from tests.support.certificates import certify
from tests.support.databases import MariaDB, PgBouncer, PostgreSQL
from tests.support.stores import PATIENT, backend_on

pytestmark = pytest.mark.server

KEY, LINE = Name("job"), Name("job", "@line")


@pytest.fixture(scope="module")
def postgresql():
    with PostgreSQL() as server:
        server.run(
            "ALTER SYSTEM SET synchronous_commit = off", "ALTER SYSTEM SET wal_writer_delay = '10s'"
        )
        server.restart()
        yield server


@pytest.fixture(params=["direct", "pgbouncer"])
def entrance(request, postgresql):
    if request.param == "direct":
        yield postgresql
    else:
        with PgBouncer(postgresql) as bouncer:
            yield bouncer


@pytest.fixture(scope="module")
def mariadb():
    with MariaDB() as server:
        yield server


def test_a_crash_loses_nothing_with_synchronous_commit_off(postgresql, entrance):
    backend = backend_on(entrance)
    assert backend.risks(parking=True) == []
    assert backend.acquire(KEY, Claim("a", 600)).fence
    postgresql.restart()
    assert backend.acquire(KEY, Claim("b", 600)).fence is None
    park(backend, LINE)
    postgresql.restart()
    assert len(rows(backend, LINE)) == 1


def test_a_message_that_fails_to_park_is_not_in_the_servers_log(postgresql, entrance):
    backend, message = backend_on(entrance, timeout=2), secrets.token_hex()
    backend_on(entrance).inspect(KEY)
    before = len(postgresql.logs())
    with closing(postgresql.connect()) as rival:
        rival.execute("BEGIN; LOCK TABLE dlock_rows IN SHARE MODE")
        with pytest.raises(BackendUnavailable, match="statement timeout"):
            park(backend, LINE, data=message)
    log = postgresql.logs()[before:]
    assert "dlock_step_1" in log
    assert message not in log
    assert "WARNING" not in log
    assert park(backend, LINE, data=message)


def test_mariadb_logs_no_message_that_fails_to_park_and_keeps_no_lock(mariadb):
    backend, message = backend_on(mariadb), secrets.token_hex()
    backend.inspect(KEY)
    mariadb.run("ALTER TABLE dlock_rows ADD CONSTRAINT refuses CHECK (id <> 'refused')")
    with pytest.raises(BackendUnavailable, match="refuses"):
        park(backend, LINE, "refused", message)
    assert message not in mariadb.logs()
    assert park(backend_on(mariadb, prefix=backend.prefix), LINE)


@pytest.mark.parametrize(
    "setting",
    [
        "sql_mode = 'ORACLE'",
        "sql_mode = 'SIMULTANEOUS_ASSIGNMENT'",
        "sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES,EMPTY_STRING_IS_NULL'",
        "sql_select_limit = 0",
        "max_join_size = 1",
        "autocommit = 0",
    ],
)
def test_a_lease_is_the_same_whatever_mariadb_is_set_to(mariadb, setting):
    name = Name("it's a \\ key")
    mariadb.run(f"SET GLOBAL {setting}")
    try:
        backend = backend_on(mariadb)
        assert backend.acquire(name, Claim("a", 300, info='{"a": "\\""}')).fence
        assert backend.acquire(KEY, Claim("a", 300)).fence
        (tenure,) = dict(backend_on(mariadb, prefix=backend.prefix).scan())[name]
    finally:
        mariadb.run(f"SET GLOBAL {setting.split()[0]} = DEFAULT")
    assert (tenure.info, 270 < tenure.remaining <= 300) == ('{"a": "\\""}', True)


@pytest.mark.parametrize(
    ("query", "options", "encrypted"),
    [
        ("ssl=true", {}, True),
        ("ssl=false", {}, False),
        ("ssl_disabled=TRUE", {}, False),
        ("ssl_disabled=false&ssl_ca={}", {}, True),
        ("ssl_ca={}&ssl_verify_cert=true&ssl_verify_identity=true", {}, True),
        ("", {"ssl": True, "ssl_disabled": "false", "read_timeout": "20"}, True),
        ("", {"ssl": "on", "ssl_verify_cert": "off", "ssl_verify_identity": "false"}, True),
    ],
)
def test_a_tls_option_of_mysql_does_what_it_says(mariadb, query, options, encrypted):
    backend = open_backend(f"{mariadb.url}?{query.format(mariadb.certificate)}", PATIENT | options)
    ((_, cipher),) = backend._run("SHOW SESSION STATUS LIKE 'Ssl_cipher'").rows
    assert bool(cipher) == encrypted


@pytest.mark.parametrize("option", ["ssl_ca", "ssl_verify_cert", "ssl_verify_identity"])
def test_mysql_checks_the_certificate_if_it_is_asked_to(mariadb, tmp_path, option):
    backend = backend_on(mariadb, **{option: certify(tmp_path) if option == "ssl_ca" else "true"})
    with pytest.raises(BackendUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
        backend.inspect(KEY)


def test_a_switch_that_is_neither_on_nor_off_is_refused():
    with pytest.raises(ConfigurationError, match="ssl_disabled='perhaps'"):
        open_backend("mysql://127.0.0.1/shop?ssl_disabled=perhaps")
