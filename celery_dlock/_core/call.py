"""One call of a task: all that a decision needs to know about it."""

from functools import lru_cache
from typing import Any, NamedTuple

from celery_dlock._core import markers, memory
from celery_dlock._core.header import Header
from celery_dlock._core.holders import Busy, Caller, info_of, pause_among
from celery_dlock._core.ids import digest
from celery_dlock._core.needs import CALLS, UNLIMITED, Need
from celery_dlock._core.options import Options
from celery_dlock.backends import Claim, Name, Tenure
from celery_dlock.backends._leases import tagged


class Call(NamedTuple):
    caller: Caller
    options: Options
    keys: list[str]
    header: Header
    #: How often it was replaced, and how often it was retried.
    attempt: tuple[int, int] = (0, 0)
    #: The id of the task that sent it.
    parent_id: str | None = None
    #: The broker says that it has delivered this message before.
    redelivered: bool = False
    #: It has an ETA. If that is past the visibility timeout, the broker delivers it several times.
    scheduled: bool = False
    #: What it needs besides its own keys.
    needs: tuple[Need, ...] = ()
    #: It is a direct or eager call, and so has no message.
    local: bool = False
    #: Unix time at which the worker's main process received it.
    received: float = 0.0
    #: Names the calls that it replaces under ``"coalesce"``.
    peers: str = ""
    #: Names its group under ``lock_fair_by``.
    tenant: str = ""
    #: What it counts for under ``lock_collect_max``.
    items: int = 0

    @property
    def tag(self) -> str:
        """The same for all deliveries of one attempt."""
        return tag_of(self.caller, self.attempt)

    @property
    def own(self) -> list[Need]:
        """Its own keys. A call with none is listed under its task, to keep a duplicate out."""
        if not self.keys:
            return [Need(self.key, facet=CALLS, limit=UNLIMITED)]
        return [Need(key, limit=self.options.limit, stays=self.is_ordered) for key in self.keys]

    @property
    def key(self) -> str:
        """The key that it is reported under."""
        return self.keys[0] if self.keys else str(self.caller.task_name)

    @property
    def marker(self) -> Name:
        return markers.name_of(self.key, self.tag, self.header.sending)

    @property
    def memory(self) -> Name | None:
        return memory.name_of(self.key) if self.options.remember else None

    @property
    def is_ordered(self) -> bool:
        return self.options.ordered and not self.local

    @property
    def entry(self) -> str:
        return entry_of(self.header, self.tag, self.attempt[1])

    @property
    def may_have_copies(self) -> bool:
        return self.header.copied or self.scheduled

    @property
    def continues(self) -> bool:
        """It is a retry or a replacement, and so carries on a call that has already begun."""
        return any(self.attempt)

    @property
    def is_never_skipped(self) -> bool:
        return self.continues or self.header.met_duplicate or self.header.from_holder

    @property
    def is_replaceable(self) -> bool:
        """No later call could replace a direct or eager one, whose caller blocks."""
        return self.options.policy.coalesces and not (self.local or self.is_never_skipped)

    @property
    def passes(self) -> list[Need]:
        """The needs in whose lines it does not wait."""
        policy = self.options.policy
        is_awaited = policy.joins and self.continues  # Those in line wait for this very call.
        return self.own if is_awaited or not policy.parks else []

    @property
    def joins(self) -> bool:
        """Whether another call's result may be its own. What a holder sends is meant to run."""
        return self.options.policy.joins and not (self.continues or self.header.from_holder)

    def also_needing(self, need: Need) -> "Call":
        return self if need in self.needs else self._replace(needs=(*self.needs, need))

    def with_header(self, header: Header) -> "Call":
        return self if header is self.header else self._replace(header=header)

    def is_up_to_policy(self, busy: Busy) -> bool:
        """Whether ``on_conflict`` decides. A call always waits for a need, and for a pause."""
        is_own = busy.need.kind == "key" and not busy.need.declared and busy.key in self.keys
        return is_own and not pause_among(busy.holders)

    def awaited(self, lacking: Need) -> tuple[Need, ...]:
        """What it waits for in line. Otherwise its policy decides about its own keys."""
        if self.options.policy.parks or not self.keys:
            return (*self.own, *self.needs)
        return (*([Need.unpaused(lacking.key)] if lacking in self.own else ()), *self.needs)

    def claim(self, owner: str, replacing: str = "", **facts: object) -> Claim:
        """The terms of its leases."""
        options, tag = self.options, self.tag
        if len(self.keys) > 1:
            facts["last"] = self.keys[-1]
        facts["ttl"] = round(options.ttl * 1000)
        info = self.caller.info(sending=self.header.sending, attempt=self.attempt, **facts)
        return Claim(tagged(tag, owner), options.ttl, info, 1, options.min_hold, tag, replacing)

    def has_my_id(self, tenure: Tenure) -> bool:
        return bool(self.caller.task_id) and info_of(tenure).get("id") == self.caller.task_id

    def own_hold(self, busy: Busy) -> Tenure | None:
        """The minimum hold that an earlier attempt of this call has left."""
        holds = (tenure for tenure in busy.holders if not tenure.running)
        return next((hold for hold in holds if self.continues and self.has_my_id(hold)), None)


@lru_cache(maxsize=64)
def tag_of(caller: Caller, attempt: tuple[int, int]) -> str:
    name, id = caller
    return digest(f"{name} {id} {list(attempt)}") if id else ""


def entry_of(header: Header, tag: str, retries: int) -> str:
    """The id under which a message waits. An ordered retry sorts after its call by this."""
    return header.entry or f"{min(retries, 0xFFFF):04x}{digest(f'{tag} {header.sending}')}"


def attempt_of(headers: Any) -> tuple[int, int]:
    """From a message's headers, or a request."""
    return _count(headers.get("replaced_task_nesting")), _count(headers.get("retries"))


def _count(header: object) -> int:
    """One of Celery's counters, which another client may have sent as text."""
    return int(text) if header and (text := str(header)).isdecimal() and len(text) < 10 else 0
