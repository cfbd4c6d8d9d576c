"""One call of a task: all that a decision needs to know about it."""

from collections.abc import Sequence
from typing import NamedTuple

from celery_dlock._core import markers
from celery_dlock._core.header import Header
from celery_dlock._core.holders import Busy, Caller, info_of, pause_among
from celery_dlock._core.ids import digest, token
from celery_dlock._core.needs import Need
from celery_dlock._core.options import Options
from celery_dlock.backends import Claim, Name, Tenure

#: The leases to acquire, in order.
Claims = Sequence[tuple[Need, Claim]]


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

    @property
    def tag(self) -> str:
        """The same for all deliveries of one attempt."""
        name, id = self.caller
        return digest(f"{name} {id} {list(self.attempt)}") if id else ""

    @property
    def own(self) -> list[Need]:
        """Its own keys. A call with none holds a private one, to keep a duplicate delivery out."""
        if not self.keys:
            return [Need(self.key, facet=f"call.{self.tag or token()}")]
        return [Need(key, limit=self.options.limit, stays=self.is_ordered) for key in self.keys]

    @property
    def key(self) -> str:
        """The key that it is reported under."""
        return self.keys[0] if self.keys else str(self.caller.task_name)

    @property
    def marker(self) -> Name:
        return markers.name_of(self.key, self.tag, self.header.sending)

    @property
    def is_ordered(self) -> bool:
        return self.options.ordered and not self.local

    @property
    def place(self) -> str:
        return place_of(self.header, self.attempt[1])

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
    def joins(self) -> bool:
        """Whether another call's result may be its own. What a holder sends is meant to run."""
        return self.options.policy.joins and not (self.continues or self.header.from_holder)

    @property
    def joiners(self) -> str:
        """Starts the id of each waiter that may join a run on its key."""
        return digest(f"join {self.key}")

    def also_needing(self, need: Need) -> "Call":
        return self if need in self.needs else self._replace(needs=(*self.needs, need))

    def with_header(self, header: Header) -> "Call":
        return self if header is self.header else self._replace(header=header)

    def is_up_to_policy(self, busy: Busy) -> bool:
        """Whether ``on_conflict`` decides. A call always waits for a need, and for a pause."""
        return busy.need.kind == "key" and busy.key in self.keys and not pause_among(busy.holders)

    def awaited(self, lacking: Need) -> tuple[Need, ...]:
        """What it waits for in line, with ``lacking`` first."""
        own = self.own if self.keys else []
        if not self.options.policy.parks:
            lacking, own = Need.unpaused(lacking.key) if lacking in own else lacking, []
        return tuple(dict.fromkeys((lacking, *own, *self.needs)))

    def claims(self, owner: str, replacing: str = "", fair: bool = False) -> Claims:
        """``fair`` applies to the keys for which the call would wait in line."""
        options, tag = self.options, self.tag
        facts: dict[str, object] = {"sending": self.header.sending, "attempt": self.attempt}
        if self.needs:
            facts["tentative"] = True
        elif len(self.keys) > 1:
            facts["last"] = self.keys[-1]
        info, in_line = self.caller.info(**facts), fair and options.policy.parks
        own = Claim(
            owner, options.ttl, info, options.limit, options.min_hold, tag, replacing, in_line
        )
        claims = [(need, own) for need in self.own]
        for need in self.needs:
            if need.is_lease:
                its = self.caller.info(**facts, shared=True) if need.kind == "shared" else info
                queues = fair or (bool(self.header.turn) and not self.may_pass(need))
                claims.append((need, own._replace(info=its, limit=need.limit, hold=0, fair=queues)))
        return claims

    def may_pass(self, need: Need) -> bool:
        """Whether it may pass a need's line. A turn is good only for what the call waited for."""
        header = self.header
        has_waited = self.local or any(need.name == other.name for other in header.needs)
        return header.warned or (bool(header.turn) and has_waited)

    def has_my_id(self, tenure: Tenure) -> bool:
        return bool(self.caller.task_id) and info_of(tenure).get("id") == self.caller.task_id

    def own_hold(self, busy: Busy) -> Tenure | None:
        """The minimum hold that an earlier attempt of this call has left."""
        holds = (tenure for tenure in busy.holders if not tenure.running)
        return next((hold for hold in holds if self.continues and self.has_my_id(hold)), None)


def place_of(header: Header, retries: int) -> str:
    """The id of an ordered call's entry. A retry has the same rank, and sorts after it by this."""
    return f"{min(retries, 0xFFFF):04x}{digest(header.sending)}"
