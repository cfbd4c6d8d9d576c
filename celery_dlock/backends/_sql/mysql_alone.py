"""The short way for an `Alone`. It writes what the statements of ``mysql_step.py`` would."""

from collections.abc import Sequence

from celery_dlock.backends._sql.layout import HEAD_COLUMNS, ROW_COLUMNS, Layout, load_head
from celery_dlock.backends._sql.mysql_step import (
    LINE,
    NOW,
    front,
    literal,
    locking,
    parts_of,
    rows_in,
)
from celery_dlock.backends._step import Alone, Found, Reply, is_list

_HEAD = '{"v": 2, "load": 1, "stamp": '


class AloneProgram:
    def __init__(self, layout: Layout, alone: Alone) -> None:
        self._layout, self._alone, self._names = layout, alone, (alone.name, *alone.others)
        self._digests = [layout.place(name).digest for name in self._names]
        self.lock = locking([layout.place(alone.name).lock or 0])
        holds, changes = self._putting() if alone.micros else self._deleting()
        among = "', '".join(self._digests)
        reads = (
            f" UNION ALL (SELECT {LINE.format(n)} {front(digest, 'NOT @ok', 3)})"
            for n, digest in enumerate(self._digests)
        )
        self.text = (
            f"SELECT IF(@locked AND {holds}, 1, 0), {NOW}, "
            "GROUP_CONCAT(digest, LEFT(record, 99) SEPARATOR '|') INTO @ok, @now, @heads "
            f"FROM dlock_leases WHERE digest IN ('{among}'); {changes}; "
            r"SELECT CAST(CONCAT_WS('\n', -1, @locked, @ok, @now, @heads) AS BINARY) AS line"
        ) + "".join(reads)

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

    def _putting(self) -> tuple[str, str]:
        name, id, owner, _, data, micros = self._alone
        digest, text, shelf, scope, _ = self._layout.place(name)
        return (
            f"COUNT(*) = 0 AND NOT EXISTS (SELECT 1 FROM dlock_rows WHERE digest = '{digest}')",
            f"INSERT INTO {HEAD_COLUMNS} SELECT '{digest}', '{self._layout.scope}', "
            f"{literal(text)}, CONCAT('{_HEAD}', @now + 1, '}}'), '', {shelf} FROM DUAL WHERE @ok; "
            f"INSERT INTO {ROW_COLUMNS} SELECT {literal(digest + id)}, '{digest}', {scope}, "
            f"{literal(id)}, {literal(owner)}, 1, 0, @now + {micros}, @now, @now, 0, "
            f"{literal(data)} FROM DUAL WHERE @ok",
        )

    def _deleting(self) -> tuple[str, str]:
        digest, alone = self._digests[0], self._alone
        place = literal(digest + alone.id)
        is_mine = f"place = {place} AND owner = {literal(alone.owner)} AND at > {NOW}"
        return (
            f"COUNT(*) = 1 AND MIN(digest = '{digest}' AND record LIKE '{_HEAD}%') "
            f"AND EXISTS (SELECT 1 FROM dlock_rows WHERE {is_mine}) "
            f"AND (SELECT 1 {front(digest, '1', 1, skip=1)}) IS NULL",
            "DELETE dlock_leases, dlock_rows FROM dlock_leases, dlock_rows "
            f"WHERE @ok AND dlock_leases.digest = '{digest}' AND place = {place}",
        )
