"""A step as statements that are sent together. They need no permission for procedures.

The statements pass values on in variables, and each does nothing unless its condition holds:

* ``@ok``: the keys are locked, and each name has a head or nothing in ``dlock_leases``.
* ``@b1``, ``@b2``: whether that batch is applied.
* For the name with the number 1: ``@l1`` is its load, ``@h1`` whether it had a head, ``@c1``
  whether the head must be written, and ``@r1`` whether it is left with rows.

Variables are set by SELECT INTO, since a subquery of a SET would lock what it reads.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from celery_dlock.backends._contract import Name
from celery_dlock.backends._rows import is_wanted
from celery_dlock.backends._sql.layout import FIRST_SHELF, HEAD_COLUMNS, ROW_COLUMNS, Layout
from celery_dlock.backends._sql.statements import Value
from celery_dlock.backends._step import (
    Change,
    Delete,
    EndsWithin,
    Extend,
    First,
    Found,
    Guard,
    Has,
    Lacks,
    Load,
    Push,
    Put,
    Read,
    Reply,
    Row,
    Spend,
    Step,
    is_index,
    is_list,
)

NOW = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
END = "SET wait_timeout = @idle, autocommit = 1, @released = RELEASE_ALL_LOCKS()"

_IN_ORDER = "dlock_rows FORCE INDEX (dlock_rows_order)"
_HEADS = "dlock_leases FORCE INDEX (PRIMARY)"
_IS_HEAD = (
    f"expires >= {FIRST_SHELF} "
    """AND record REGEXP '^[{]"v": 2, "load": -?[0-9]+, "stamp": [0-9]+[}]$'"""
)
# The JSON functions would fail on a damaged head.
_LOAD = "CAST(SUBSTRING_INDEX(SUBSTRING(record, 18), ',', 1) AS SIGNED)"
_STAMP = "CAST(TRIM('}' FROM SUBSTRING_INDEX(record, ' ', -1)) AS SIGNED)"
#: One column is much cheaper for PyMySQL than ten.
LINE = r"CONCAT_WS('\n', {}, id, owner, weight, tier, at, stamp, since, renewed, data)"


def literal(value: Value) -> str:
    if isinstance(value, int):
        return str(value)
    return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"


def lock_name(lock: int) -> str:
    return f"'dlock_{lock:x}'"


def transaction(statements: str, lock_names: Iterable[str] = ()) -> str:
    """The server skips the rest of a request after an error, and so leaves its locks in place.

    With the short ``wait_timeout``, it ends the session if the client does not clean up at once.
    """
    taken = " AND ".join(f"GET_LOCK({name}, @wait)" for name in lock_names)
    begin = f"SET wait_timeout = @wait, autocommit = 0, @locked = IF({taken or 1}, 1, 0)"
    return f"{begin}; {statements}; COMMIT; {END}"


def front(digest: str, wanted: str, count: int, skip: int = 0) -> str:
    return (
        f"FROM {_IN_ORDER} WHERE {wanted} AND digest = {digest} "
        f"ORDER BY tier, at, id LIMIT {skip}, {count}"
    )


def parts_of(lines: Sequence[bytes | str]) -> dict[int, list[list[str]]]:
    """The fields of each line, by the number of its read. The outcome has the number -1."""
    parts: dict[int, list[list[str]]] = {}
    for line in lines:
        text = line if isinstance(line, str) else line.decode(errors="replace")
        read, *fields = text.split("\n", 9)
        parts.setdefault(int(read), []).append(fields)
    return parts


class Program:
    def __init__(self, layout: Layout, step: Step) -> None:
        self._layout, self._step = layout, step
        self._places = {name: layout.place(name) for name in step.names()}
        headed = (name for name in self._places if not is_index(name))
        self._numbers = {name: n for n, name in enumerate(headed)}
        #: The names that may get a row.
        self._filled: set[Name] = set()
        locks = map(lock_name, layout.locks(step, self._places.values()))
        self.text = transaction("; ".join(self._statements()), locks)

    def reply(self, lines: Sequence[bytes | str]) -> Reply | None:
        """``None`` if a name has no proper head. Raises `TimeoutError` if a key stayed locked."""
        parts = parts_of(lines)
        locked, ok, now, stamp, *rest = map(int, parts[-1][0][0].split())
        if not locked:
            raise TimeoutError("another session has kept the key locked")
        if not ok:
            return None
        loads = dict(zip(self._numbers, rest, strict=False))
        stamps = [applied * (stamp + n) for n, applied in enumerate(rest[len(loads) :])]
        found = [
            Found(loads.get(x.name, 0), rows_in(parts.get(n, ()))) if is_wanted(x, stamps) else None
            for n, x in enumerate(self._step.reads)
        ]
        return Reply(now, stamps, found)

    def _statements(self) -> Iterator[str]:
        yield self._open_heads()
        yield from self._end_rows(self._numbers)
        for n, (guards, changes) in enumerate(self._step.batches):
            holds = " AND ".join(["@ok", *map(self._guard, guards)])
            yield f"SELECT IF({holds}, 1, 0) INTO @b{n + 1}"
            for change in changes:
                yield from self._change(change, f"@b{n + 1}", f"@stamp + {n}")
        yield from self._save_heads()
        yield " UNION ALL ".join(self._reads())

    def _open_heads(self) -> str:
        values = {
            "@ok": f"@locked AND COALESCE(MIN({_IS_HEAD}), 1)",
            "@now": NOW,
            "@stamp": f"GREATEST({NOW}, COALESCE(MAX({_STAMP}), 0) + 1)",
        }
        for name, n in self._numbers.items():
            values[f"@h{n}"] = f"COUNT(IF({self._is(name)}, 1, NULL))"
            values[f"@l{n}"] = f"COALESCE(MAX(IF({self._is(name)}, {_LOAD}, NULL)), 0)"
            values[f"@c{n}"] = "0"
        among = ", ".join(self._digest(name) for name in self._numbers) or "NULL"
        return _assign(values, f"FROM {_HEADS} WHERE digest IN ({among})")

    def _end_rows(self, names: Iterable[Name], *, stray: bool = True) -> Iterator[str]:
        """Delete rows that have ended, and ``stray`` ones whose head was deleted by hand."""
        values, ranges = {"@ended": "@ok AND COUNT(*)"}, []
        for name in names:
            n = self._numbers[name]
            has_head = f"@h{n}" if stray else "1"
            if is_list(name):
                ranges.append(f"digest = IF({has_head}, '', {self._digest(name)})")
                continue
            ranges.append(f"{self._is(name)} AND tier = 0 AND at <= IF({has_head}, @now, {2**62})")
            weights = f"IF({has_head} AND {self._is(name)}, weight, NULL)"
            values[f"@l{n}"] = f"@l{n} - COALESCE(SUM({weights}), 0)"
            values[f"@c{n}"] = f"@c{n} OR COUNT({weights})"
        if ranges:
            where = " OR ".join(ranges)
            yield _assign(values, f"FROM {_IN_ORDER} WHERE {where}")
            yield f"DELETE dlock_rows FROM {_IN_ORDER} WHERE @ended AND ({where})"

    def _guard(self, guard: Guard) -> str:
        exists = "EXISTS (SELECT 1 FROM dlock_rows WHERE {})".format
        match guard:
            case Has(name, id, owner):
                return exists(self._row(name, id, owner))
            case Lacks(name, id):
                return "NOT " + exists(self._row(name, id))
            case Load(name, least, most):
                return f"{self._load(name)} BETWEEN {least} AND {most}"
            case First(name, id, skip):
                first = f"SELECT id {front(self._digest(name), '1', 1, skip)}"
                return f"({first}) <=> {literal(id) if id else 'NULL'}"
            case EndsWithin(name, id, micros):
                return "NOT " + exists(f"{self._row(name, id)} AND at > @now + {micros}")

    def _change(self, change: Change, applies: str, stamp: str) -> Iterator[str]:
        match change:
            case Put(name, id, owner, data, at, base, weight, tier):
                owner, origin = literal(owner), {"now": "@now", "stamp": stamp, "zero": 0}[base]
                yield from self._weigh(name, self._row(name, id), applies, weight)
                yield self._insert(name, literal(id), applies) % (
                    f"{owner}, {weight}, {tier}, {origin} + {at}, {stamp}",
                    literal(data),
                    f"stamp = IF(owner = {owner}, stamp, {stamp}), "
                    f"since = IF(owner = {owner}, since, @now), "
                    f"renewed = renewed AND owner = {owner}, owner = {owner}, weight = {weight}, "
                    f"tier = {tier}, at = {origin} + {at}, data = VALUES(data)",
                )
                may_have_ended = base != "now" or at <= 0
            case Push(name, id, data, micros, lead):
                yield self._gain(name, applies, 0)
                yield self._insert(name, literal(id), applies) % (
                    f"'', 0, 0, @now + {lead + micros}, {stamp}",
                    literal(data),
                    f"at = GREATEST(at, @now + {lead}) + {micros}, data = VALUES(data)",
                )
                may_have_ended = lead + micros <= 0
            case Spend(name, weight, micros, grain):
                end = f"(@now DIV {grain} + 1) * {grain}"
                yield self._gain(name, applies, weight)
                yield self._insert(name, end, applies) % (
                    f"'', {weight}, 0, {end} + {micros}, {stamp}",
                    "''",
                    f"weight = weight + {weight}, at = GREATEST(at, {end} + {micros})",
                )
                may_have_ended = micros < 0
            case Delete(name, id, owner):
                yield from self._weigh(name, self._row(name, id, owner), applies, None)
                yield f"DELETE FROM dlock_rows WHERE {applies} AND {self._row(name, id, owner)}"
                return
            case Extend(name, id, owner, micros, renews):
                yield (
                    f"UPDATE dlock_rows SET at = GREATEST(at, @now + {micros}), renewed = "
                    f"renewed OR {renews} WHERE {applies} AND {self._row(name, id, owner)}"
                )
                return
            case _:
                return
        self._filled.add(name)
        if may_have_ended and not is_list(name):
            yield from self._end_rows([name], stray=False)

    def _weigh(self, name: Name, row: str, applies: str, weight: int | None) -> Iterator[str]:
        """Correct the load, before the row gets this weight or is deleted."""
        if (n := self._numbers.get(name)) is not None:
            values = {
                f"@l{n}": f"@l{n} + {applies} * {weight or 0} - COALESCE(SUM(weight), 0)",
                f"@c{n}": f"@c{n} OR {'COUNT(*)' if weight is None else applies}",
            }
            yield _assign(values, f"FROM dlock_rows WHERE {applies} AND {row}")

    def _gain(self, name: Name, applies: str, weight: int) -> str:
        n = self._numbers[name]
        return f"SET @l{n} = @l{n} + {applies} * {weight}, @c{n} = @c{n} OR {applies}"

    def _insert(self, name: Name, id: str, applies: str) -> str:
        """With gaps for the columns from owner to stamp, the data, and an old row's changes."""
        digest, id, scope = self._digest(name), id.replace("%", "%%"), self._places[name].scope
        return (
            f"INSERT INTO {ROW_COLUMNS} SELECT CONCAT({digest}, {id}), {digest}, "
            f"{'NULL' if scope is None else scope}, {id}, %s, @now, 0, %s FROM DUAL "
            f"WHERE {applies} ON DUPLICATE KEY UPDATE %s"
        )

    def _save_heads(self) -> Iterator[str]:
        if not self._numbers:
            return
        names = self._numbers.items()
        yield _assign(
            {
                f"@r{n}": f"EXISTS (SELECT 1 FROM {_IN_ORDER} "
                f"WHERE (@h{n} OR @c{n}) AND {self._is(name)})"
                for name, n in names
            }
        )

        def among(condition: str) -> str:
            each = (f"IF({condition.format(n)}, {self._digest(name)}, '')" for name, n in names)
            return f"WHERE @ok AND digest IN ({', '.join(each)})"

        last = f"@stamp + {len(self._step.batches)}"
        head = f"""CONCAT('{{"v": 2, "load": ', %s, ', "stamp": ', {last}, '}}')"""
        loads = " ".join(f"WHEN {self._digest(name)} THEN @l{n}" for name, n in names)
        yield f"DELETE dlock_leases FROM {_HEADS} {among('@h{0} AND NOT @r{0}')}"
        yield (
            f"UPDATE {_HEADS} SET record = {head % f'CASE digest {loads} END'} "
            + among("@h{0} AND @r{0} AND @c{0}")
        )
        for name in self._filled:
            n, place = self._numbers.get(name), self._places[name]
            if n is not None:
                yield (
                    f"INSERT INTO {HEAD_COLUMNS} SELECT '{place.digest}', '{self._layout.scope}', "
                    f"{literal(place.text)}, {head % f'@l{n}'}, '', {place.shelf} FROM DUAL "
                    f"WHERE @ok AND @r{n} AND NOT @h{n}"
                )

    def _reads(self) -> Iterator[str]:
        loads = (f"@l{n}" for n in self._numbers.values())
        applied = (f"@b{n + 1}" for n in range(len(self._step.batches)))
        outcome = ", ".join(["@locked", "@ok", "@now", "@stamp", *loads, *applied])
        yield rf"SELECT CAST(CONCAT('-1\n', CONCAT_WS(' ', {outcome})) AS BINARY) AS line"
        for n, read in enumerate(self._step.reads):
            if read.id or read.count:
                yield f"(SELECT {LINE.format(n)} {self._source(read)})"

    def _source(self, read: Read) -> str:
        wanted = f"@b{abs(read.when)} = {read.when > 0}" if read.when else "1"
        if read.id:
            return f"FROM dlock_rows WHERE {wanted} AND {self._row(read.name, read.id)}"
        return front(self._digest(read.name), wanted, read.count, read.skip)

    def _row(self, name: Name, id: str, owner: str = "") -> str:
        its_place = f"place = {literal(self._places[name].digest + id)}"
        return f"{its_place} AND owner = {literal(owner)}" if owner else its_place

    def _load(self, name: Name) -> str:
        return f"@l{self._numbers[name]}" if name in self._numbers else "0"

    def _is(self, name: Name) -> str:
        return f"digest = {self._digest(name)}"

    def _digest(self, name: Name) -> str:
        return f"'{self._places[name].digest}'"


def _assign(values: Mapping[str, str], source: str = "") -> str:
    numbers = (f"CAST({each} AS SIGNED)" for each in values.values())  # A SUM is a decimal.
    return f"SELECT {', '.join(numbers)} INTO {', '.join(values)} {source}"


def rows_in(lines: Iterable[Sequence[str]]) -> list[Row]:
    rows = []
    for id, owner, *numbers, renewed, data in lines:
        weight, tier, at, stamp, since = map(int, numbers)
        rows.append(Row(id, owner, data, weight, tier, at, stamp, since, renewed == "1"))
    return sorted(rows, key=lambda row: (row.tier, row.at, row.id))  # A UNION keeps no order.
