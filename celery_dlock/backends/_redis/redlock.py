"""Redlock: a lease is held while a majority of independent Redis nodes has it in one slot.

A grant takes two rounds. The first collects short-lived votes for a slot. The winner then turns
its votes into the lease, and leaves the highest fence that it was offered on every node. A vote is
never shown as a holder, and neither is what a node has left of a lease whose release it missed.
"""

import json
import random
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any

from celery_dlock._values import seconds
from celery_dlock.backends._contract import LOCK, Answer, Claim, Name, Released, Tenure
from celery_dlock.backends._record import milliseconds
from celery_dlock.backends._redis.base import RELEASED, RedisFamily
from celery_dlock.backends._redis.options import address_of, each_server, refusal
from celery_dlock.backends._redis.quorum import Quorum
from celery_dlock.backends._redis.server import FAILURES, SCRIPT, Link, Part
from celery_dlock.backends._redis.tally import Tally, majority, plausible
from celery_dlock.errors import BackendUnavailable

_SCRIPT = SCRIPT + files(__package__).joinpath("redlock.lua").read_bytes()
#: Where the second facet is among the records in a reply.
_ALSO = 1


class RedlockBackend(RedisFamily):
    def __init__(self, url: str, prefix: str, *, timeout: object = 2.0, **options: Any) -> None:
        super().__init__(url, prefix, timeout=timeout)
        nodes = each_server(url, self.timeout, options, port=6379)
        if len(nodes) < 3 or len({address_of(node) for node in nodes}) < len(nodes):
            raise refusal(url, "it must list three nodes or more, each of them once")
        given = [node.pop("quarantine") for node in nodes if "quarantine" in node]
        self._quarantine = seconds("quarantine", given[0]) if given else None
        self._size = len(nodes)
        self._quorum = Quorum(nodes, majority(self._size), _SCRIPT, self.timeout)
        self._links = [Link(node) for node in nodes]

    def acquire(self, name: Name, claim: Claim, also: str = "") -> Answer:
        keys = [self._keys(name)[0], self._root(name) + b"fence"]
        if also:
            keys.append(self._keys(Name(name.key, also))[0])
        deadline = time.monotonic() + self.timeout
        slot, pause = random.randrange(claim.limit), 0.005
        while True:
            terms = self._terms(name, claim, slot)
            try:
                votes = self._tally(keys, (b"vote", json.dumps(terms)), deadline)
                if granted := self._confirm(name, keys, terms, votes):
                    return granted
            except BackendUnavailable:
                self._withdraw(name, terms["ballot"], deadline)
                raise
            if votes.left_votes:
                self._withdraw(name, terms["ballot"], deadline)
            if holders := votes.refusing(claim):
                return Answer(None, holders, also=votes.possible(_ALSO))
            time.sleep(random.uniform(0, pause))
            slot, pause = votes.freest_slot(claim), min(2 * pause, self.timeout / 20)
            if time.monotonic() + pause > deadline:
                raise self.unavailable(votes.why_undecided())

    def renew(self, leases: Sequence[tuple[Name, str, float]], hurry: float) -> list[bool | None]:
        deadline = time.monotonic() + min(hurry, self.timeout)
        for patient in False, True:
            replies = self._ask(*self._renewal(leases), deadline, patient=patient)
            # By fence, since a node may have an earlier grant to this owner in another slot.
            counts = [
                max(Counter(filter(None, fences)).values(), default=0)
                for fences in zip(*replies, strict=True)
            ]
            undecided = range(plausible(replies, self._size), majority(self._size))
            renewed = [None if n in undecided else n >= majority(self._size) for n in counts]
            if None not in renewed:
                break
        return renewed

    def release(
        self, name: Name, owner: str, *, keep_hold: bool = True, unless_contested: bool = False
    ) -> Released:
        args = (b"release", owner, b"%d%d" % (keep_hold, unless_contested))
        replies = [RELEASED[bits] for bits in self._ask(self._keys(name), args)]
        enough = plausible(replies, self._size)
        held, kept = sum(x.held for x in replies), sum(x.kept for x in replies)
        if 0 < kept < enough:  # Too few to have refused the twin.
            self.release(name, owner, keep_hold=keep_hold)
        return Released(held=held >= enough, kept=kept >= enough)

    def _terms(self, name: Name, claim: Claim, slot: int) -> dict[str, Any]:
        quarantine = claim.ttl if self._quarantine is None else self._quarantine
        return claim._asdict() | {
            "ttl": milliseconds(claim.ttl),
            "hold": milliseconds(claim.hold),
            "slot": slot,
            "ballot": secrets.token_hex(8),
            "vote_ttl": milliseconds(min(claim.ttl, self.timeout)),
            # No exclusion rests on the other facets, whose TTLs would keep a node out for hours.
            "quarantine": milliseconds(quarantine) if name.facet == LOCK else 0,
        }

    def _confirm(
        self, name: Name, keys: list[bytes], terms: dict[str, Any], votes: Tally
    ) -> Answer | None:
        """The grant, if the owner has the lease already or has won the vote."""
        fence = votes.fence
        if mine := votes.lease_of(terms["owner"]):
            terms, fence = terms | {"slot": mine["slot"]}, int(mine["fence"])
        elif not votes.carried:
            return None
        confirmations = self._tally(keys, (b"confirm", json.dumps(terms), fence))
        if confirmations.carried:
            return Answer(fence, repeated=bool(mine), also=confirmations.possible(_ALSO))
        self._withdraw(name, terms["owner"])
        return None

    def _withdraw(self, name: Name, owner: str, deadline: float | None = None) -> None:
        with suppress(BackendUnavailable):
            self._ask(self._keys(name), (b"release", owner, b"00"), deadline)

    def _inspect(self, keys: Sequence[bytes]) -> list[list[Tenure]]:
        tally = self._tally(keys, (b"inspect",))
        return [tally.possible(record) for record in range(len(keys))]

    def _servers(self, *, replicas: bool) -> list[Link]:
        return self._links

    def _needed(self, primaries: int) -> int:
        return majority(primaries)

    def _tally(
        self, keys: Sequence[bytes], args: Sequence[Part], deadline: float | None = None
    ) -> Tally:
        return Tally(self._ask(keys, args, deadline), self._size)

    def _ask(
        self,
        keys: Sequence[bytes],
        args: Sequence[Part],
        deadline: float | None = None,
        *,
        patient: bool = False,
    ) -> list[Any]:
        deadline = deadline or time.monotonic() + self.timeout
        try:
            return self._quorum.ask(keys, args, deadline, patient=patient)
        except FAILURES as error:
            raise self.unavailable(error) from None
