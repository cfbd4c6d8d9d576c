"""When each waitlist next needs a look, as one more list in ``dlock_waiters``.

That list has a scope of its own. A row's ``id`` is the digest of a waitlist, and ``due`` is the
time of its next look. ``place`` is a token of the last `Schedule.claim`, or 0 if the waitlist has
changed since. So a row can't be postponed or deleted on the strength of an outdated look.
"""

import random
import secrets
from collections.abc import Iterable

from celery_dlock.backends._contract import Name
from celery_dlock.backends._sql.statements import BATCH, OnDuplicate, Run
from celery_dlock.backends._swap import digest
from celery_dlock.backends._waitlist import SCANNED, SPOT_CHECKS

COLUMNS = "dlock_waiters (digest, id, scope, name, place, due, data)"
_ROW = "digest = :schedule AND id = :digest"


class Schedule:
    def __init__(self, prefix: str, run: Run, on_duplicate: OnDuplicate) -> None:
        self.digest = digest(prefix, "schedule")
        self._run = run
        self._overwrite = on_duplicate("digest, id", ("place", "due"))

    @staticmethod
    def row(id: str = ":digest", token: int = 0) -> str:
        """The values of a row that asks for a look now."""
        return f"(:schedule, {id}, :schedule, '', {token}, {{now}}, '')"

    def advance(self, name: Name) -> None:
        """Ask for a look now. It writes nothing if that was asked already."""
        statement = f"UPDATE dlock_waiters SET place = 0, due = {{now}} WHERE {_ROW} AND place <> 0"
        self._run(statement, name, schedule=self.digest)

    def claim(self, most: int) -> tuple[int, list[tuple[str, str]]]:
        """A token, and the digest and the stored name of each list that needs a look."""
        due = self._run(
            "SELECT id FROM dlock_waiters WHERE digest = :schedule AND due <= (SELECT {now}) "
            "ORDER BY due LIMIT :most",
            schedule=self.digest,
            most=most,
        )
        chosen = [id for (id,) in due.rows] + self._scan()
        digests = sorted({each for each in chosen[:most] if _is_digest(each)})
        token = 1 + secrets.randbits(62)
        if not digests:
            return token, []
        rows = ", ".join(self.row(f"'{each}'", token) for each in digests)
        self._run(f"INSERT INTO {COLUMNS} VALUES {rows} {self._overwrite}", schedule=self.digest)
        found = self._run(
            "SELECT id, (SELECT name FROM dlock_waiters WHERE digest = looks.id ORDER BY id "
            f"LIMIT 1) FROM dlock_waiters AS looks WHERE {_among(digests)}",
            schedule=self.digest,
        ).rows
        if empty := [id for id, name in found if name is None]:
            statement = f"DELETE FROM dlock_waiters WHERE {_among(empty)} AND place = :token"
            self._run(statement, schedule=self.digest, token=token)
        return token, [(id, name) for id, name in found if name is not None]

    def postpone(self, name: Name, seconds: float, token: int) -> None:
        ((soonest, now),) = self._run(
            "SELECT MIN(due), {now} FROM dlock_waiters WHERE digest = :digest", name
        ).rows
        if isinstance(soonest, int):
            self._run(
                f"UPDATE dlock_waiters SET due = :due WHERE {_ROW} AND place = :token",
                name,
                schedule=self.digest,
                due=int(min(soonest, now + seconds * 1e6)),
                token=token,
            )

    def purge(self) -> None:
        """Delete the rows of empty lists. No one claims them while no list has entries."""
        while found := self._run(
            "SELECT id, due FROM dlock_waiters AS looks WHERE digest = :schedule "
            "AND due < (SELECT {now}) - 10000000 AND (SELECT 1 FROM dlock_waiters "
            f"WHERE digest = looks.id LIMIT 1) IS NULL ORDER BY due LIMIT {BATCH}",
            schedule=self.digest,
        ).rows:
            # A list that has got an entry meanwhile has a later time.
            among = _among(filter(_is_digest, (id for id, _ in found)))
            statement = f"DELETE FROM dlock_waiters WHERE {among} AND due <= :last"
            if not self._run(statement, schedule=self.digest, last=found[-1][1]).changed:
                return

    def _scan(self) -> list[str]:
        """Among some lists picked at random: those that have no row here, and a few others."""
        scheduled: dict[str, object] = {}
        for after in secrets.token_hex(32), "":
            scheduled.update(
                self._run(  # type: ignore[arg-type]
                    "SELECT digest, (SELECT 1 FROM dlock_waiters WHERE digest = :schedule "
                    "AND id = lists.digest) FROM (SELECT DISTINCT digest FROM dlock_waiters "
                    "{by_scope} WHERE scope = :scope AND digest > :after ORDER BY digest "
                    "LIMIT :most) AS lists",
                    schedule=self.digest,
                    after=after,
                    most=SCANNED - len(scheduled),
                ).rows
            )
            if len(scheduled) == SCANNED:
                break
        missing = [each for each, has_row in scheduled.items() if not has_row]
        return missing + random.sample(list(scheduled), min(SPOT_CHECKS, len(scheduled)))


def _is_digest(stored: object) -> bool:
    """Only such a text may become part of a statement."""
    return isinstance(stored, str) and stored.isascii() and stored.isalnum()


def _among(digests: Iterable[str]) -> str:
    return "digest = :schedule AND id IN ('{}')".format("', '".join(digests))
