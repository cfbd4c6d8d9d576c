"""The short way for an `Alone`. It writes what the statements of ``mysql_step.py`` would.

Much of its time goes into parsing the statements and answering each. So they are also a stored
procedure, for a user who may have one.
"""

from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

from celery_dlock.backends._sql.layout import HEAD_COLUMNS, ROW_COLUMNS, Layout, load_head
from celery_dlock.backends._sql.mysql_step import (
    LINE,
    NOW,
    front,
    literal,
    lock_name,
    parts_of,
    rows_in,
    transaction,
)
from celery_dlock.backends._sql.statements import Value
from celery_dlock.backends._step import Alone, Found, Reply, is_list

_HEAD = '{"v": 2, "load": 1, "stamp": '
_OUTCOME = r"SELECT CAST(CONCAT_WS('\n', -1, @locked, @ok, @now{}) AS BINARY) AS line"
_ASCII = "CHARACTER SET ascii COLLATE ascii_bin"
#: The procedure has room for so many names.
_NAMES = 3


class _Terms(NamedTuple):
    """What the statements need to know, each as SQL: a literal, or the name of a parameter."""

    lock: str
    head_scope: str
    name: str
    shelf: str
    row_scope: str
    place: str
    id: str
    owner: str
    data: str
    micros: str


#: The parameters' types.
_TYPES = _Terms(
    lock=f"VARCHAR(64) {_ASCII}",
    head_scope=f"VARCHAR(64) {_ASCII}",
    name=f"LONGTEXT {_ASCII}",
    shelf="BIGINT",
    row_scope="BIGINT",
    place="VARBINARY(319)",
    id="VARBINARY(255)",
    owner="VARBINARY(255)",
    data="LONGBLOB",
    micros="BIGINT",
)


class AloneProgram:
    def __init__(self, layout: Layout, alone: Alone) -> None:
        self._alone, self._names = alone, (alone.name, *alone.others)
        self._digests = [layout.place(name).digest for name in self._names]
        digest, text, shelf, scope, lock = layout.place(alone.name)
        of_head: list[Value] = [layout.scope, text, shelf]
        of_row: list[Value] = [scope or 0, digest + alone.id, alone.id, alone.owner, alone.data]
        values = map(literal, [*of_head, *of_row, alone.micros])
        self._terms = _Terms(lock_name(lock or 0), *values)

    def text(self, *, has_procedure: bool) -> str:
        terms, digests = self._terms, [f"'{each}'" for each in self._digests]
        if has_procedure and len(digests) <= _NAMES:
            return _call([*terms, *digests])
        changes = (_putting if self._alone.micros else _deleting)(terms, digests)
        return transaction(f"{changes}; {_reads(digests)}", [terms.lock])

    def reply(self, lines: Sequence[bytes | str]) -> int | Reply | None:
        """``None`` if nothing was done, and only the whole step can tell why."""
        parts = parts_of(lines)
        locked, ok, time, *heads = parts[-1][0]
        if locked != "1":
            raise TimeoutError("another session has kept the key locked")
        now = int(time)
        if ok == "1":
            return now
        try:
            loads = {x[:64]: load_head(x[64:])[0] for x in "".join(heads).split("|") if x}
        except ValueError:
            return None
        found = []
        for n, (name, digest) in enumerate(zip(self._names, self._digests, strict=True)):
            rows = rows_in(parts.get(n, ()))
            has_ended_rows = rows and rows[0].at <= now and not is_list(name)
            if has_ended_rows or bool(rows) != (digest in loads):
                return None
            found.append(Found(loads.get(digest, 0), rows))
        is_in_the_way = found if self._alone.micros else found[1:]
        return Reply(now, [0], found) if any(each.load for each in is_in_the_way) else None


def _putting(terms: _Terms, digests: Sequence[str]) -> str:
    digest = digests[0]
    holds = f"COUNT(*) = 0 AND NOT EXISTS (SELECT 1 FROM dlock_rows WHERE digest = {digest})"
    return (
        f"{_look(holds, digests)}; "
        f"INSERT INTO {HEAD_COLUMNS} SELECT {digest}, {terms.head_scope}, {terms.name}, "
        f"CONCAT('{_HEAD}', @now + 1, '}}'), '', {terms.shelf} FROM DUAL WHERE @ok; "
        f"INSERT INTO {ROW_COLUMNS} SELECT {terms.place}, {digest}, {terms.row_scope}, "
        f"{terms.id}, {terms.owner}, 1, 0, @now + {terms.micros}, @now, @now, 0, {terms.data} "
        "FROM DUAL WHERE @ok"
    )


def _deleting(terms: _Terms, digests: Sequence[str]) -> str:
    digest = digests[0]
    is_mine = f"place = {terms.place} AND owner = {terms.owner} AND at > {NOW}"
    holds = (
        f"COUNT(*) = 1 AND MIN(digest = {digest} AND record LIKE '{_HEAD}%') "
        f"AND EXISTS (SELECT 1 FROM dlock_rows WHERE {is_mine}) "
        f"AND (SELECT 1 {front(digest, '1', 1, skip=1)}) IS NULL"
    )
    return (
        f"{_look(holds, digests)}; DELETE dlock_leases, dlock_rows FROM dlock_leases, dlock_rows "
        f"WHERE @ok AND dlock_leases.digest = {digest} AND place = {terms.place}"
    )


def _look(holds: str, digests: Sequence[str]) -> str:
    return (
        f"SELECT IF(@locked AND {holds}, 1, 0), {NOW} INTO @ok, @now "
        f"FROM dlock_leases WHERE digest IN ({', '.join(digests)})"
    )


def _reads(digests: Sequence[str]) -> str:
    """The outcome, and what is in the way."""
    outcome = _OUTCOME.format(", GROUP_CONCAT(digest, LEFT(record, 99) SEPARATOR '|')")
    heads = f"{outcome} FROM dlock_leases WHERE NOT @ok AND digest IN ({', '.join(digests)})"
    fronts = (f"(SELECT {LINE.format(n)} {front(x, 'NOT @ok', 3)})" for n, x in enumerate(digests))
    return " UNION ALL ".join([heads, *fronts])


def _definition() -> str:
    """With no lock, the procedure does nothing."""
    terms = _Terms._make(f"its_{field}" for field in _Terms._fields)
    digests = [f"digest_{n}" for n in range(_NAMES)]
    types = dict(zip(terms, _TYPES, strict=True)) | dict.fromkeys(digests, f"VARCHAR(64) {_ASCII}")
    body = transaction(
        f"IF {terms.micros} THEN {_putting(terms, digests)}; "
        f"ELSE {_deleting(terms, digests)}; END IF; "
        f"IF @ok THEN {_OUTCOME.format('')}; ELSE {_reads(digests)}; END IF",
        [terms.lock],
    )
    parameters = ", ".join(map(" ".join, types.items()))
    return f"({parameters}) SQL SECURITY INVOKER IF {terms.lock} IS NOT NULL THEN {body}; END IF"


def _call(arguments: Sequence[str]) -> str:
    missing = ["NULL"] * (len(_TYPES) + _NAMES - len(arguments))
    return f"CALL {PROCEDURE}({', '.join([*arguments, *missing])})"


#: A release whose statements differ has its own.
PROCEDURE = f"dlock_alone_{sha256(_definition().encode()).hexdigest()[:8]}"
CREATE = f"CREATE PROCEDURE {PROCEDURE}{_definition()}"
TRY_OUT = _call(())
