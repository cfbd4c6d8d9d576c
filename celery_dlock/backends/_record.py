"""The leases of one name as a JSON record, and the contract's rules applied to it.

``leases.lua`` applies the same rules to the same format. Times are Unix milliseconds.
"""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from celery_dlock.backends._contract import Answer, Claim, Released, Tenure

FORMAT = 1
Stored = dict[str, Any]


def milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def end_of(lease: Stored) -> int:
    return int(max(lease["expires"], lease["hold"]))


def tenure(lease: Stored, now: int) -> Tenure:
    return Tenure(
        owner=lease["owner"],
        info=lease["info"],
        tag=lease["tag"],
        since=lease["since"] / 1000,
        remaining=(end_of(lease) - now) / 1000,
        running=lease["expires"] > now,
        renewed=lease.get("renewed", False),
    )


@dataclass
class Record:
    now: int
    #: How far the store's real time may be ahead of `now`. A lease is given that much longer.
    lag: int = 0
    fence: int = 0
    leases: list[Stored] = field(default_factory=list)
    changed: bool = False

    @classmethod
    def load(cls, text: str, now: int, lag: int = 0) -> "Record":
        """Raises `ValueError` for a format that this release does not know."""
        if not text:
            return cls(now, lag)
        stored = json.loads(text)
        if stored.get("v") != FORMAT:
            raise ValueError(f"a lease has format {stored.get('v')!r}; upgrade celery-dlock")
        live = [lease for lease in stored["leases"] if end_of(lease) > now]
        return cls(now, lag, int(stored["fence"]), live)

    def dump(self) -> str:
        # The fence is text because Lua's JSON keeps only 14 digits of a number.
        return json.dumps({"v": FORMAT, "fence": str(self.fence), "leases": self.leases})

    @property
    def end(self) -> int:
        return max(map(end_of, self.leases), default=0)

    def tenures(self) -> list[Tenure]:
        return [tenure(lease, self.now) for lease in self.leases]

    def acquire(self, claim: Claim, *, floor: int, waiting: bool) -> Answer:
        if mine := self._running("owner", claim.owner):
            self._change(mine, expires=max(mine["expires"], self._after(claim.ttl)))
            return Answer(int(mine["fence"]), repeated=True)
        if claim.tag and (twin := self._running("tag", claim.tag)):
            self._change(twin, contested=True)
            return Answer(None, self.tenures())
        others = [x for x in self.leases if x["owner"] not in (claim.owner, claim.replacing)]
        if waiting or len(others) >= claim.limit:
            return Answer(None, self.tenures())
        self.fence = max(self.fence + 1, floor)
        granted = {
            "owner": claim.owner,
            "info": claim.info,
            "tag": claim.tag,
            "fence": str(self.fence),
            "since": self.now,
            "expires": self._after(claim.ttl),
            "hold": self._after(claim.hold) if claim.hold else 0,
        }
        self.leases, self.changed = [*others, granted], True
        return Answer(self.fence)

    def renew(self, owner: str, ttl: float) -> bool:
        if mine := self._running("owner", owner):
            self._change(mine, expires=max(mine["expires"], self._after(ttl)), renewed=True)
        return mine is not None

    def release(self, owner: str, *, keep_hold: bool, unless_contested: bool) -> Released:
        mine = next((lease for lease in self.leases if lease["owner"] == owner), None)
        if mine is None:
            return Released(held=False)
        held = mine["expires"] > self.now
        if held and unless_contested and mine.get("contested"):
            return Released(held, kept=True)
        self._change(mine, expires=0, hold=mine["hold"] if keep_hold else 0)
        if end_of(mine) <= self.now:
            self.leases.remove(mine)
        return Released(held)

    def _running(self, member: str, value: str) -> Stored | None:
        return next(
            (x for x in self.leases if x[member] == value and x["expires"] > self.now), None
        )

    def _after(self, seconds: float) -> int:
        return self.now + self.lag + milliseconds(seconds)

    def _change(self, lease: Stored, **members: object) -> None:
        lease.update(members)
        self.changed = True
