"""Redlock: a lease is held while a majority of independent Redis nodes has it in the same slot.

Acquiring takes two rounds. The first collects short-lived votes for a slot. In the second, the
winner turns its votes into the lease, and stores the highest fence that it was offered on every
node. A vote is never shown as a holder. Nor is a lease that only a minority still has, because
those nodes missed its release.
"""

import json
import random
import secrets
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from celery_dlock._base.values import seconds
from celery_dlock.backends._contract import LOCK, Answer, Claim, Name, Released, Tenure
from celery_dlock.backends._record import milliseconds
from celery_dlock.backends._redis.base import BATCH, RedisBase
from celery_dlock.backends._redis.errors import FAILURES
from celery_dlock.backends._redis.options import address_of, bad_url, each_server
from celery_dlock.backends._redis.quorum import Quorum
from celery_dlock.backends._redis.scripts import REDLOCK, RELEASED, Call, Part, Renewal, Reply
from celery_dlock.backends._redis.server import Server
from celery_dlock.backends._redis.tally import Tally, majority, plausible
from celery_dlock.backends._step import family_of
from celery_dlock.errors import BackendUnavailable

#: A name, an owner and a TTL.
Renewable = tuple[Name, str, float]

#: Where the second facet is among the records in a reply.
_ALSO = 1


class _Attempt(NamedTuple):
    """One try to acquire a lease in one slot."""

    name: Name
    claim: Claim
    keys: list[bytes]
    slot: int
    #: The owner of its votes.
    ballot: str


class RedlockBackend(RedisBase):
    _evicting = ("allkeys-", "volatile-")  # Its keys have a TTL.

    def __init__(self, url: str, prefix: str, *, timeout: object = 2.0, **options: object) -> None:
        super().__init__(url, prefix, timeout=timeout)
        nodes = each_server(url, self.timeout, options, port=6379)
        if len(nodes) < 3 or len({address_of(node) for node in nodes}) < len(nodes):
            raise bad_url(url, "it must list three nodes or more, each of them once")
        given = [node.pop("quarantine") for node in nodes if "quarantine" in node]
        self._quarantine = seconds("quarantine", given[0]) if given else None
        self._size = len(nodes)
        self._quorum = Quorum(nodes, majority(self._size), self.timeout)
        self._nodes = [Server(node) for node in nodes]

    def acquire(self, name: Name, claim: Claim, also: str = "") -> Answer:
        keys = [self._keys.json_record(name), self._keys.root + b"fence"]
        if also:
            keys.append(self._keys.json_record(Name(name.key, also)))
        deadline = time.monotonic() + self.timeout
        slot, pause = random.randrange(claim.limit), 0.005
        while True:
            attempt = _Attempt(name, claim, keys, slot, ballot=secrets.token_hex(8))
            try:
                votes = self._tally(name, keys, (b"vote", self._encode(attempt)), deadline)
                if acquired := self._confirm(attempt, votes):
                    return acquired
            except BackendUnavailable:
                self._withdraw(name, attempt.ballot, deadline)
                raise
            if votes.left_votes:
                self._withdraw(name, attempt.ballot, deadline)
            if holders := votes.refusing(claim):
                return Answer(None, holders, also=votes.possible(_ALSO))
            time.sleep(random.uniform(0, pause))
            slot, pause = votes.freest_slot(claim), min(2 * pause, self.timeout / 20)
            if time.monotonic() + pause > deadline:
                raise self.unavailable(votes.why_undecided())

    def renew(self, leases: Sequence[Renewable], hurry: float) -> list[bool | None]:
        deadline = time.monotonic() + min(hurry, self.timeout)
        for patient in False, True:
            replies = self._ask(None, self._renewal(leases), deadline, patient=patient)
            by_lease = zip(leases, *replies, strict=True)
            renewed = [self._renewed(lease[0], renewals) for lease, *renewals in by_lease]
            if None not in renewed:
                break
        return renewed

    def release(
        self, name: Name, owner: str, *, keep_hold: bool = True, unless_contested: bool = False
    ) -> Released:
        args = (b"release", owner, b"%d%d" % (keep_hold, unless_contested))
        call = Call(REDLOCK, [self._keys.json_record(name)], args)
        replies = [RELEASED[bits] for bits in self._ask(name, call)]
        enough = plausible(replies, self._size)
        held, kept = sum(x.held for x in replies), sum(x.kept for x in replies)
        if 0 < kept < enough:  # Too few nodes to have refused the claim that contested it.
            self.release(name, owner, keep_hold=keep_hold)
        return Released(held=held >= enough, kept=kept >= enough)

    def inspect(self, name: Name) -> list[Tenure]:
        return self._inspect([name])[0]

    def scan(self, families: Collection[str] | None = None) -> Iterator[tuple[Name, list[Tenure]]]:
        names = [x for x in self._json_names() if families is None or family_of(x) in families]
        for first in range(0, len(names), BATCH):
            batch = names[first : first + BATCH]
            leases: list[list[Tenure]] = self._damage.read_batch(self._inspect, batch, [])
            yield from (pair for pair in zip(batch, leases, strict=True) if pair[1])

    def _renewal(self, leases: Sequence[Renewable]) -> Call:
        args: list[Part] = [b"renew"]
        for _, owner, ttl in leases:
            args += (owner, milliseconds(ttl))
        return Call(REDLOCK, [self._keys.json_record(name) for name, _, _ in leases], args)

    def _renewed_fence(self, name: Name, renewal: Renewal) -> bytes | None:
        """Empty if the lease was not running. ``None`` if its record can't be read."""
        if isinstance(renewal, list):
            self._damage.log(self._damage.error(name, renewal[0].decode()))
            return None
        return renewal

    def _renewed(self, name: Name, renewals: Sequence[Renewal]) -> bool | None:
        """``None`` if the answer depends on nodes that are silent or can't read the record."""
        fences = [f for each in renewals if (f := self._renewed_fence(name, each)) is not None]
        # Counted by fence, since a node may have an earlier lease of this owner in another slot.
        most = max(Counter(filter(None, fences)).values(), default=0)
        if plausible(fences, self._size) <= most < majority(self._size):
            return None
        return most >= majority(self._size)

    def _encode(self, attempt: _Attempt) -> str:
        claim = attempt.claim
        quarantine = claim.ttl if self._quarantine is None else self._quarantine
        terms = claim._asdict() | {
            "ttl": milliseconds(claim.ttl),
            "hold": milliseconds(claim.hold),
            "slot": attempt.slot,
            "ballot": attempt.ballot,
            "vote_ttl": milliseconds(min(claim.ttl, self.timeout)),
            # Exclusion does not depend on the other facets. Their TTLs would bar a node for hours.
            "quarantine": milliseconds(quarantine) if attempt.name.facet == LOCK else 0,
        }
        return json.dumps(terms)

    def _confirm(self, attempt: _Attempt, votes: Tally) -> Answer | None:
        """Store the lease, if the owner has it already or has won the vote."""
        fence = votes.fence
        if mine := votes.lease_of(attempt.claim.owner):
            attempt, fence = attempt._replace(slot=mine.get("slot", 0)), int(mine["fence"])
        elif not votes.won:
            return None
        args = (b"confirm", self._encode(attempt), fence)
        confirmations = self._tally(attempt.name, attempt.keys, args)
        if confirmations.won:
            return Answer(fence, repeated=bool(mine), also=confirmations.possible(_ALSO))
        self._withdraw(attempt.name, attempt.claim.owner)
        return None

    def _withdraw(self, name: Name, owner: str, deadline: float | None = None) -> None:
        call = Call(REDLOCK, [self._keys.json_record(name)], (b"release", owner, b"00"))
        with suppress(BackendUnavailable):
            self._ask(name, call, deadline)

    def _inspect(self, names: Sequence[Name]) -> list[list[Tenure]]:
        tally = self._tally(
            names[0], [self._keys.json_record(name) for name in names], (b"inspect",)
        )
        return [tally.possible(record) for record in range(len(names))]

    def _servers(self, *, replicas: bool) -> list[Server]:
        return self._nodes

    def _needed(self, primaries: int) -> int:
        return majority(primaries)

    def _tally(
        self, about: Name, keys: list[bytes], args: Sequence[Part], deadline: float | None = None
    ) -> Tally:
        return Tally(self._ask(about, Call(REDLOCK, keys, args), deadline), self._size)

    def _ask(
        self,
        about: Name | None,
        call: Call,
        deadline: float | None = None,
        *,
        patient: bool = False,
    ) -> list[Reply]:
        deadline = deadline or time.monotonic() + self.timeout
        try:
            return self._quorum.ask(call, deadline, patient=patient)
        except FAILURES as error:
            raise self._failure(error, about) from None
