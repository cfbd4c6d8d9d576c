"""What the replies of several Redlock nodes add up to."""

import json
import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

from celery_dlock.backends._contract import Claim, Tenure
from celery_dlock.backends._record import Stored, end_of, tenure

#: A lease, and the time on the node that has it.
_Seen = tuple[Stored, int]


def majority(nodes: int) -> int:
    return nodes // 2 + 1


def plausible(replies: Sequence[object], nodes: int) -> int:
    """The fewest of these replies that would be a majority if the silent nodes agreed."""
    return majority(nodes) - (nodes - len(replies))


class Tally:
    """The JSON replies of at least a majority of the nodes."""

    def __init__(self, replies: Sequence[bytes], nodes: int) -> None:
        self._replies: list[dict[str, Any]] = [json.loads(reply) for reply in replies]
        self._nodes = nodes

    @property
    def carried(self) -> bool:
        return self._count("agreed") >= majority(self._nodes)

    @property
    def left_votes(self) -> bool:
        return self._count("agreed") > 0 or len(self._replies) < self._nodes

    @property
    def fence(self) -> int:
        return max(int(told["fence"]) for told in self._replies)

    def lease_of(self, owner: str) -> Stored | None:
        running = (lease for lease, now in self._certain() if lease["expires"] > now)
        return next((lease for lease in running if lease["owner"] == owner), None)

    def refusing(self, claim: Claim) -> list[Tenure]:
        """The holders, if they leave the claim no room. Only a sure holder may turn work away."""
        holders = [tenure(*seen) for seen in self._certain()]
        others = [x for x in holders if x.owner != claim.owner]
        twin = claim.tag and any(x.running and x.tag == claim.tag for x in others)
        full = sum(x.owner != claim.replacing for x in others) >= claim.limit
        return holders if twin or full else []

    def possible(self, record: int) -> list[Tenure]:
        """The leases of one of the records read, unless a majority is known to lack them."""
        return [tenure(*x) for x in self._shared(record, plausible(self._replies, self._nodes))]

    def freest_slot(self, claim: Claim) -> int:
        taken = Counter(
            lease["slot"]
            for told in self._replies
            for lease in told["records"][0]
            if lease["owner"] not in (claim.owner, claim.replacing)
        )
        return min(range(claim.limit), key=lambda slot: (taken[slot], random.random()))

    def why_undecided(self) -> str:
        return (
            f"no majority of the {self._nodes} nodes agrees on a holder: "
            f"{len(self._replies)} answered, of which {self._count('young')} started too recently "
            "to vote (see the option quarantine)"
        )

    def _count(self, member: str) -> int:
        return sum(told[member] for told in self._replies)

    def _certain(self) -> list[_Seen]:
        return self._shared(0, majority(self._nodes))

    def _shared(self, record: int, least: int) -> list[_Seen]:
        """The leases that so many nodes have, oldest first, each as the last of those has it."""
        copies: dict[tuple[int, str], list[_Seen]] = {}
        for told in self._replies:
            for lease in told["records"][record]:
                if not lease.get("vote"):
                    grant = int(lease["fence"]), lease["owner"]
                    copies.setdefault(grant, []).append((lease, told["now"]))
        return [
            sorted(copies[grant], key=lambda seen: seen[1] - end_of(seen[0]))[least - 1]
            for grant in sorted(copies)
            if len(copies[grant]) >= least
        ]
