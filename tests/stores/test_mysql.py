"""The short way on MySQL and MariaDB, with the stored procedure and without it."""

import random
import re
import secrets

import pytest

from celery_dlock.backends import Name, open_backend
from celery_dlock.backends._sql.mysql_alone import PROCEDURE
from celery_dlock.backends._step import Alone, Delete, Put
from celery_dlock.errors import BackendUnavailable
from tests.stores.steps import change
from tests.support.databases import MariaDB, MySQL
from tests.support.stores import PATIENT, backend_on

pytestmark = pytest.mark.server

KEY = Name("it's a \\ kéy")
OTHERS = [Name(KEY.key, facet) for facet in ("@line", "mark", "more")]
LONG = 10**9
PUT, DELETE = Alone(KEY, "a", "a", OTHERS[:1], "", LONG), Alone(KEY, "a", "a", OTHERS[:1])


@pytest.fixture(scope="module", params=[MariaDB, MySQL])
def server(request):
    with request.param() as server:
        backend_on(server).inspect(KEY)
        yield server


def as_user(server, *, may_call):
    user = f"u{secrets.token_hex(4)}"
    rights = "SELECT, INSERT, UPDATE, DELETE" + ", EXECUTE" * may_call
    server.run(
        f"CREATE USER {user}@'127.0.0.1' IDENTIFIED BY 'secret'",
        f"GRANT {rights} ON dlock.* TO {user}@'127.0.0.1'",
    )
    return open_backend(re.sub("//.*@", f"//{user}:secret@", server.url), PATIENT, user)


@pytest.fixture(params=[True, False], ids=["procedure", "statements"])
def backend(request, server):
    return as_user(server, may_call=request.param)


def counted(backend, pattern):
    return sum(int(n) for _, n in backend._run(f"SHOW SESSION STATUS LIKE '{pattern}'").rows)


def cycle(backend):
    return all(isinstance(backend.apply_alone(each), int) for each in (PUT, DELETE))


@pytest.mark.parametrize("may_call", [True, False])
def test_the_procedure_is_called_by_a_user_who_may(server, may_call):
    backend = as_user(server, may_call=may_call)
    calls, commits = counted(backend, "Com_call_procedure"), counted(backend, "Com_commit")
    assert cycle(backend)
    assert counted(backend, "Com_call_procedure") - calls == 2 * may_call
    assert counted(backend, "Com_commit") - commits == 2


def test_a_procedure_that_was_dropped_is_created_again(server):
    backend = backend_on(server)
    assert cycle(backend)
    server.run(f"DROP PROCEDURE {PROCEDURE}")
    assert cycle(backend)
    assert server.run(f"SHOW PROCEDURE STATUS LIKE '{PROCEDURE}'")


def test_a_user_who_may_not_create_the_procedure_does_without(server):
    server.run(f"DROP PROCEDURE {PROCEDURE}")
    try:
        assert cycle(as_user(server, may_call=True))
        assert not server.run(f"SHOW PROCEDURE STATUS LIKE '{PROCEDURE}'")
    finally:
        backend_on(server).inspect(KEY)


def test_it_does_what_the_whole_step_does_in_memory(backend):
    """The server keeps a procedure's plans, so no outcome may depend on an earlier call's."""
    model, dice = open_backend("memory://", prefix=backend.prefix), random.Random(0)

    def outcome(store, alone):
        if isinstance(reply := store.apply_alone(alone), int):
            return True
        return [(each.load, [row[:5] for row in each.rows]) for each in reply.found]

    seen = set()
    for _ in range(300):
        name, who = dice.choice([KEY, *OTHERS]), dice.choice("ab")
        if dice.random() < 0.3:
            put = Put(name, who, who, "x", LONG, weight=dice.randrange(2))
            changes = [put] if dice.random() < 0.4 else [Delete(x, who) for x in (KEY, *OTHERS)]
            for store in backend, model:
                change(store, *changes)
        others, micros = OTHERS[: dice.randrange(4)], dice.choice([0, LONG])
        alone = Alone(KEY, who, who, others, "'\\\n%s; \0" if micros else "", micros)
        got = outcome(backend, alone)
        assert got == outcome(model, alone)
        seen.add((got is True, micros))
    assert len(seen) == 4


def test_it_reads_few_rows_of_tables_that_have_grown(backend):
    assert cycle(backend)
    change(backend, *(Put(Name(str(n)), "a", "", "", LONG) for n in range(300)))
    change(backend, *(Put(OTHERS[0], str(n), "", "", LONG) for n in range(300)))
    before = counted(backend, "Handler_read%")
    idle = counted(backend, "Handler_read%") - before  # MySQL counts its own work on the status.
    assert backend.apply_alone(PUT).found[1].load == 300
    for alone in PUT, DELETE:
        assert isinstance(backend.apply_alone(alone._replace(others=OTHERS[1:2])), int)
    assert counted(backend, "Handler_read%") - before - 2 * idle < 100


def test_an_error_halfway_leaves_no_head_and_no_lock(server, backend):
    server.run("ALTER TABLE dlock_rows ADD CONSTRAINT refuses CHECK (id <> 'refused')")
    try:
        with pytest.raises(BackendUnavailable, match="refuses"):
            backend.apply_alone(PUT._replace(id="refused"))
    finally:
        server.run("ALTER TABLE dlock_rows DROP CONSTRAINT refuses")
    assert list(backend.names()) == []
    assert cycle(backend_on(server, prefix=backend.prefix))
