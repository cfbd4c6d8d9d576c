"""Counts the replies of Redlock nodes, to find what a majority of them says."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from celery_dlock.backends._contract import Claim, Tenure
from celery_dlock.backends._record import StoredLease, end_of, tenure
from celery_dlock.backends._redis.scripts import load_report

#: A lease, and the time on the node that has it.
_Seen = tuple[StoredLease, int]


def majority(nodes: int) -> int:
    return nodes // 2 + 1


def plausible(replies: Sequence[object], nodes: int) -> int:
    """The fewest of these replies that would be a majority if the silent nodes agreed."""
    return majority(nodes) - (nodes - len(replies))


class Tally:
    """The JSON replies of at least a majority of the nodes."""

    def __init__(self, replies: Sequence[bytes], nodes: int) -> None:
        self._replies = [load_report(reply) for reply in replies]
        self._nodes = nodes

    @property
    def won(self) -> bool:
        return self._count("agreed") >= majority(self._nodes)

    @property
    def left_votes(self) -> bool:
        """Whether any node may have stored a vote."""
        return self._count("agreed") > 0 or len(self._replies) < self._nodes

    @property
    def fence(self) -> int:
        return max(int(report["fence"]) for report in self._replies)

    def lease_of(self, owner: str) -> StoredLease | None:
        running = (lease for lease, now in self._certain() if lease["expires"] > now)
        return next((lease for lease in running if lease["owner"] == owner), None)

    def refusing(self, claim: Claim) -> list[Tenure]:
        """The holders, if they leave the claim no room. Only those that a majority has count."""
        holders = [tenure(*seen) for seen in self._certain()]
        others = [x for x in holders if x.owner != claim.owner]
        same_tag = claim.tag and any(x.running and x.tag == claim.tag for x in others)
        full = sum(x.owner != claim.replacing for x in others) >= claim.limit
        return holders if same_tag or full else []

    def possible(self, record: int) -> list[Tenure]:
        """The leases of one of the records read, unless a majority is known to lack them."""
        return [tenure(*x) for x in self._shared(record, plausible(self._replies, self._nodes))]

    def freest_slot(self, claim: Claim) -> int:
        used = Counter(
            lease.get("slot")
            for report in self._replies
            for lease in report["records"][0]
            if lease["owner"] not in (claim.owner, claim.replacing)
        )
        return min(range(claim.limit), key=lambda slot: (used[slot], random.random()))

    def why_undecided(self) -> str:
        return (
            f"no majority of the {self._nodes} nodes agrees on a holder: "
            f"{len(self._replies)} answered, of which {self._count('young')} started too recently "
            "to vote (see the option quarantine)"
        )

    def _count(self, member: Literal["agreed", "young"]) -> int:
        return sum(report[member] for report in self._replies)

    def _certain(self) -> list[_Seen]:
        return self._shared(0, majority(self._nodes))

    def _shared(self, record: int, least: int) -> list[_Seen]:
        """The leases that at least ``least`` nodes have, oldest first.

        Each is the copy whose end leaves fewer than ``least`` nodes with that lease.
        """
        copies: dict[tuple[int, str], list[_Seen]] = {}
        for report in self._replies:
            for lease in report["records"][record]:
                if not lease.get("vote"):
                    identity = int(lease["fence"]), lease["owner"]
                    copies.setdefault(identity, []).append((lease, report["now"]))
        return [
            sorted(copies[identity], key=lambda seen: seen[1] - end_of(seen[0]))[least - 1]
            for identity in sorted(copies)
            if len(copies[identity]) >= least
        ]
