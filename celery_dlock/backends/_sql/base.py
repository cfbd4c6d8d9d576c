"""What the SQL stores share: all but the step itself, in statements that each of them accepts."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from celery_dlock.backends._contract import Name
from celery_dlock.backends._record import load_json, load_name
from celery_dlock.backends._sql.layout import FIRST_SHELF, Layout, load_head
from celery_dlock.backends._sql.old import OldTables
from celery_dlock.backends._sql.statements import BATCH, Result, Value
from celery_dlock.backends._step import Read, Step, family_of
from celery_dlock.backends._stepping import StepBackend
from celery_dlock.backends._version1 import OldRecord
from celery_dlock.errors import BackendUnavailable

#: How many keys a renewal or a purge locks at once. PostgreSQL has room for only so many locks.
_KEYS_PER_STEP = 100


class Head(NamedTuple):
    """A row of ``dlock_leases``, which may be an old record."""

    record: str
    version: str
    expires: int


class SQLBackend(StepBackend):
    old: OldTables
    #: The database's time, as an SQL expression.
    _now: str
    #: Selects a row if the table ``dlock_waiters`` exists.
    _finds_old_waiters: str

    def __init__(self, url: str, prefix: str, **options: object) -> None:
        super().__init__(url, prefix, **options)
        self._layout = Layout(prefix)
        self.old = OldTables(self)

    @abstractmethod
    def _execute(self, statement: str, values: dict[str, Value]) -> Result:
        """Run and commit a statement with ``:named`` values, and create missing tables.

        Several statements, with "; " between them, are one transaction.
        """

    def names(self, families: Collection[str] | None = None) -> Iterator[tuple[Name, int]]:
        wanted: Collection[str | None] = [None] if families is None else families
        for shelves in {self._layout.shelves(family) for family in wanted}:
            for digest, text, record, *_ in self._leases_within(shelves):
                with self._damage.skipping():
                    name = self._name_of(digest, text)
                    if families is None or family_of(name) in families:
                        yield name, self._read_head(name, record)[0]

    def renew(
        self, leases: Sequence[tuple[Name, str, float]], hurry: float
    ) -> Sequence[bool | None]:
        answers: list[bool | None] = [None] * len(leases)
        everything = range(len(leases))
        parts = [everything[x : x + _KEYS_PER_STEP] for x in everything[::_KEYS_PER_STEP]]
        failures: list[BackendUnavailable] = []
        # Another session may have locked one row. That fails its part, and then its own lease.
        while parts and len(failures) < 3:
            part = parts.pop(0)
            try:
                answers[part.start : part.stop] = super().renew([leases[x] for x in part], hurry)
            except BackendUnavailable as error:
                failures.append(error)
                parts += [range(x, x + 1) for x in part if len(part) > 1]
        if failures and all(answer is None for answer in answers):
            raise failures[0]
        return answers

    def purge(self) -> None:
        self.old.purge()
        after = -1
        # A bare clock expression is evaluated for each row, which would rule out the index.
        while ended := self._run(
            "SELECT at, digest, (SELECT name FROM dlock_leases WHERE digest = ended.digest) "
            "FROM dlock_rows AS ended WHERE scope = :row_scope AND at > :after "
            f"AND at <= (SELECT {{now}}) ORDER BY at LIMIT {_KEYS_PER_STEP}",
            row_scope=self._layout.row_scope,
            after=after,
        ).rows:
            self._purge({digest: text for _, digest, text in ended})
            # Rows may share a time. Pass that time only if its rows stay, as damaged ones do.
            last = ended[-1][0]
            after = last if after == last - 1 and self._stays(ended[-1][1], last) else last - 1

    def _stays(self, digest: str, at: int) -> bool:
        statement = "SELECT 1 FROM dlock_rows WHERE digest = :digest AND at = :at LIMIT 1"
        return bool(self._run(statement, digest=digest, at=at).rows)

    def _purge(self, ended: dict[str, str | None]) -> None:
        reads = []
        for digest, text in ended.items():
            if text is None:  # Someone has deleted the head by hand.
                self._run(
                    "DELETE FROM dlock_rows WHERE digest = :digest AND at <= {now} "
                    "AND NOT EXISTS (SELECT 1 FROM dlock_leases WHERE digest = :digest)",
                    digest=digest,
                )
                continue
            with self._damage.skipping():
                reads.append(Read(self._name_of(digest, text)))
        # Any step deletes the ended rows of its names.
        self._damage.read_batch(lambda some: self.apply(Step(reads=some)).found, reads, None)

    def _run(self, statement: str, **values: Value) -> Result:
        """In the statement, ``{now}`` is the database's time and ``:scope`` that of our heads."""
        values["scope"] = self._layout.scope
        return self._execute(statement.replace("{now}", self._now), values)

    def _leases_within(self, expires: range) -> Iterator[Sequence[Any]]:
        """The digest, name, `Head` and present time of such rows of ``dlock_leases``."""
        least, after = expires.start, ""
        while True:
            rows = self._run(
                "SELECT digest, name, record, version, expires, {now} FROM dlock_leases "
                "WHERE expires BETWEEN :least AND :most AND (expires > :least OR digest > :after) "
                f"AND scope = :scope ORDER BY expires, digest LIMIT {BATCH}",
                least=least,
                most=expires[-1],
                after=after,
            ).rows
            yield from rows
            if len(rows) < BATCH:
                return
            after, least = rows[-1][0], rows[-1][4]

    def _name_of(self, digest: str, text: str, table: str = "dlock_leases") -> Name:
        try:
            name = load_name(load_json(text))
        except ValueError:
            pass
        else:
            if self._layout.place(name).digest == digest:
                return name
        raise self._damage.error(
            f"a row of {table} with the digest {digest}", "its name is damaged"
        )

    def _open_head(self, name: Name, head: Head, now: int) -> Sequence[int]:
        """The load and the stamp. Raises `OldRecord` or `UnreadableRecord` if it has none."""
        if isinstance(head.expires, int) and head.expires >= FIRST_SHELF:
            return self._read_head(name, head.record)
        raise OldRecord(name, head.record, now // 1000, head.version)

    def _read_head(self, name: Name, record: str) -> Sequence[int]:
        try:
            return load_head(record)
        except ValueError as error:
            raise self._damage.error(name, error) from None

    def _stored(self, data: str) -> str:
        """A row's data as the database can hold it."""
        return data
