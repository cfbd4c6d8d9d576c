"""The leases of one name as a JSON record, and the contract's rules applied to that record.

Times are Unix milliseconds.
"""

import json
import math
from dataclasses import dataclass, field
from typing import Literal, TypedDict

from celery_dlock.backends._contract import Answer, Claim, Name, Released, Tenure

FORMAT = 1
#: Lua's JSON keeps only 14 digits of a number, so no stored time has more.
_LATEST = 10**14


class _RequiredFields(TypedDict):
    owner: str
    info: str
    tag: str
    fence: str
    since: int
    expires: int
    hold: int


class StoredLease(_RequiredFields, total=False):
    renewed: bool
    contested: bool
    #: Redlock only. A vote has no ``info``, ``fence`` or ``since``.
    vote: bool
    slot: int


def milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def end_of(lease: StoredLease) -> int:
    return int(max(lease["expires"], lease["hold"]))


def tenure(lease: StoredLease, now: int) -> Tenure:
    return Tenure(
        owner=lease["owner"],
        info=lease.get("info", ""),
        tag=lease["tag"],
        since=lease.get("since", now) / 1000,
        remaining=(end_of(lease) - now) / 1000,
        running=lease["expires"] > now,
        renewed=lease.get("renewed", False),
    )


def load_json(text: str | bytes) -> object:
    """Raises `ValueError`, which does not quote the text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None


def load_name(stored: object) -> Name:
    """The name that was stored as a JSON list. Raises `ValueError` for any other value."""
    match stored:
        case [str(key), str(facet)]:
            return Name(key, facet)
    raise ValueError("its name is not a key and a facet")


def _is_lease(stored: object) -> bool:
    return (
        isinstance(stored, dict)
        and all(isinstance(stored.get(member), str) for member in ("owner", "info", "tag"))
        and all(_is_time(stored.get(member)) for member in ("since", "expires", "hold"))
        and _is_fence(stored.get("fence"))
    )


def _is_time(stored: object) -> bool:
    return isinstance(stored, int | float) and 0 <= stored < _LATEST


def _is_fence(stored: object) -> bool:
    return isinstance(stored, str) and stored.isdecimal()


@dataclass
class Record:
    now: int
    #: How far the store's real time may be ahead of `now`. A lease is given that much longer.
    lag: int = 0
    fence: int = 0
    leases: list[StoredLease] = field(default_factory=list)
    changed: bool = False

    @classmethod
    def load(cls, text: str, now: int, lag: int = 0) -> "Record":
        """Raises `ValueError` if the text is damaged, or has a format that is not known."""
        if not text:
            return cls(now, lag)
        match load_json(text):
            case {"v": version} if version != FORMAT:
                raise ValueError("its format is not known; upgrade celery-dlock")
            case {"v": _, "fence": fence, "leases": list(leases)}:
                if _is_fence(fence) and all(map(_is_lease, leases)):
                    return cls(now, lag, int(fence), [x for x in leases if end_of(x) > now])
        raise ValueError("it is not a lease record")

    def dump(self) -> str:
        # The fence is text because Lua's JSON keeps only 14 digits of a number.
        return json.dumps({"v": FORMAT, "fence": str(self.fence), "leases": self.leases})

    @property
    def end(self) -> int:
        return max(map(end_of, self.leases), default=0)

    def tenures(self) -> list[Tenure]:
        return [tenure(lease, self.now) for lease in self.leases]

    def acquire(self, claim: Claim, *, floor: int) -> Answer:
        if mine := self._running("owner", claim.owner):
            self._extend(mine, claim.ttl)
            return Answer(int(mine["fence"]), repeated=True)
        if claim.tag and (same_tag := self._running("tag", claim.tag)):
            same_tag["contested"] = self.changed = True
            return Answer(None, self.tenures())
        others = [x for x in self.leases if x["owner"] not in (claim.owner, claim.replacing)]
        if len(others) >= claim.limit:
            return Answer(None, self.tenures())
        self.fence = max(self.fence + 1, floor)
        lease: StoredLease = {
            "owner": claim.owner,
            "info": claim.info,
            "tag": claim.tag,
            "fence": str(self.fence),
            "since": self.now,
            "expires": self._after(claim.ttl),
            "hold": self._after(claim.hold) if claim.hold else 0,
        }
        self.leases, self.changed = [*others, lease], True
        return Answer(self.fence, [tenure(other, self.now) for other in others])

    def renew(self, owner: str, ttl: float) -> bool:
        if mine := self._running("owner", owner):
            self._extend(mine, ttl)
            mine["renewed"] = True
        return mine is not None

    def release(self, owner: str, *, keep_hold: bool, unless_contested: bool) -> Released:
        mine = next((lease for lease in self.leases if lease["owner"] == owner), None)
        if mine is None:
            return Released(held=False)
        held = mine["expires"] > self.now
        if held and unless_contested and mine.get("contested"):
            return Released(held, kept=True)
        mine["expires"], mine["hold"] = 0, mine["hold"] if keep_hold else 0
        self.changed = True
        if end_of(mine) <= self.now:
            self.leases.remove(mine)
        return Released(held)

    def _running(self, member: Literal["owner", "tag"], value: str) -> StoredLease | None:
        return next(
            (x for x in self.leases if x[member] == value and x["expires"] > self.now), None
        )

    def _after(self, seconds: float) -> int:
        return self.now + self.lag + milliseconds(seconds)

    def _extend(self, lease: StoredLease, ttl: float) -> None:
        lease["expires"] = max(lease["expires"], self._after(ttl))
        self.changed = True
