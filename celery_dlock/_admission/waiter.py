"""A call that waits, as the store has it.

A waiter *stands* in one or more lines until it is woken. Then it has a *turn*: leases that keep its
needs for it. A waiter with no line and no turn is *away*: its message has been sent to a worker,
which will end it or park it again. The store keeps it through all three, until its body starts.
"""

import json
from functools import lru_cache
from typing import Any, NamedTuple

from celery_dlock._core.ids import digest
from celery_dlock._core.needs import CALLS, Need, as_stored, read_needs
from celery_dlock.backends import Name
from celery_dlock.backends._step import Row

_FORMAT = 2
#: In place of a rank: the stamp of the batch that stores the waiter, which is not known yet.
UNSTAMPED = 2**52
#: The tier of a call with no priority. A lower one goes first.
ORDINARY = 256
#: The reason of a waiter that is away since a worker did not know its task.
UNKNOWN_TASK = "unknown"
#: The tenant of calls that have one need and no key, while tenants wait for that need too.
OTHERS = "others"
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Waiter(NamedTuple):
    id: str
    #: The record of its first own key. The waiter and its message are stored under that key.
    home: Name
    needs: tuple[Need, ...]
    #: For how many seconds its needs are kept once it is woken, if it has missed no turn.
    ttl: float
    task_name: str = ""
    task_id: str = ""
    #: The same for all deliveries of one attempt.
    tag: str = ""
    #: Names the broker that the message belongs on. Never has a password.
    broker: str = ""
    queue: str = ""
    #: Names the process in which it blocks, if it has no message.
    listener: str = ""
    #: Unix time of its first wait.
    since: float = 0.0
    #: Unix time at which it expires or has waited for ``lock_max_wait``. 0 if it has no such time.
    until: float = 0.0
    tier: int = ORDINARY
    #: Names its group under ``lock_fair_by``.
    tenant: str = ""
    #: Names the waiters that it replaces, or shares a result with.
    peers: str = ""
    #: The store's time at which it was sent, if a later peer replaces it.
    order: int = 0
    #: The store's time before which it does not start.
    not_before: int = 0
    #: The store's time at which the first of the peers that it has replaced began to wait.
    first: int = 0
    #: What it counts for in a run that collects it. 0 if it can't be collected.
    items: int = 0
    #: Then also its debounce, that debounce's maximum, and the number of items that ends it.
    quiet: float = 0.0
    longest: float = 0.0
    enough: int = 0

    # These change while it waits.
    #: The owner of its rows. It is new with each change.
    version: str = ""
    #: Its place by arrival. Lower goes first.
    rank: int = UNSTAMPED
    #: Its place where groups take turns: when it first stood in such a line.
    joined: int = UNSTAMPED
    lines: tuple[Name, ...] = ()
    #: It has had to leave one line for another.
    moved: bool = False
    #: The owner of its turn.
    turn: str = ""
    #: A worker may start on that turn without asking the store, so no one else may take it over.
    handed: bool = False
    #: How many turns and copies of its message have gone unanswered.
    misses: int = 0
    #: Why it is away.
    reason: str = ""

    @property
    def is_ordered(self) -> bool:
        return any(need.stays for need in self.needs)

    @property
    def stages(self) -> tuple[Need, ...]:
        """Its needs and its groups, in the order in which it waits for them."""
        return _stages(self.needs, self.tenant)

    @property
    def peer_line(self) -> Name:
        return peers_of(self.home.key, self.peers)

    @property
    def need_lines(self) -> list[Name]:
        """Its lines, but for that of its peers."""
        return [line for line in self.lines if line != self.peer_line]

    @property
    def fixed_lines(self) -> tuple[Name, ...]:
        """Those that it does not leave when it is woken."""
        return tuple(need.line for need in self.needs if need.stays)

    def takes_turns_at(self, need: Need) -> bool:
        return need.kind != "group" and not need.stays and (need.declared or bool(self.tenant))

    def place_at(self, need: Need) -> tuple[int, int, str]:
        """As a row in that line would be ordered."""
        return self.tier, self.joined if self.takes_turns_at(need) else self.rank, self.id

    def stamped(self, stamp: int) -> "Waiter":
        """Once the batch that stored it is known."""
        if stamp >= UNSTAMPED or UNSTAMPED not in (self.rank, self.joined):
            return self
        has_joined = any(self.takes_turns_at(x) and x.line in self.lines for x in self.needs)
        joined = min(self.joined, stamp) if has_joined else self.joined
        return self._replace(rank=min(self.rank, stamp), joined=joined)

    @lru_cache(maxsize=8)  # noqa: B019 (a woken one is stored, and then sent)
    def dump(self) -> str:
        fields = {k: x for k, x in zip(self._fields, self, strict=True) if x != _DEFAULTS.get(k)}
        return _to_json({"v": _FORMAT, **fields, "needs": as_stored(self.needs)})


_DEFAULTS = Waiter._field_defaults
_PLAIN = {k: type(x) for k, x in _DEFAULTS.items() if k != "lines"} | {"id": str, "ttl": float}


def peers_of(key: str, peers: str) -> Name:
    return Name(key, f"@peers.{peers}")


@lru_cache(maxsize=64)
def waiter_in(row: Row) -> Waiter | None:
    waiter = load(row.data)
    return waiter.stamped(row.stamp) if waiter and waiter.id == row.id else None


@lru_cache(maxsize=256)
def load(text: str) -> Waiter | None:
    """``None`` if it is damaged, or in a later release's format."""
    try:
        stored = json.loads(text)
        fields: dict[str, Any] = {k: _PLAIN[k](x) for k, x in stored.items() if k in _PLAIN}
        home, *lines = (Name(*map(str, x)) for x in (stored["home"], *stored.get("lines", ())))
        if stored["v"] != _FORMAT or not (needs := read_needs(stored["needs"])):
            return None
        return Waiter(**fields, home=home, needs=needs, lines=tuple(lines))
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        return None


@lru_cache(maxsize=256)
def _stages(needs: tuple[Need, ...], tenant: str) -> tuple[Need, ...]:
    """Of the waiters that need the same things, only the first stands in those things' lines.

    So a backlog moves from one line to another as one waiter, and takes one place in each.
    """

    def group(*of: Need) -> Need:
        return Need(of[-1].key, "group", digest(repr([tenant, *(need[:3] for need in of)])))

    declared = [need for need in needs if need.declared]
    own = [need for need in needs if not need.declared and need.facet != CALLS]
    stages = []
    if (len(own + declared) > 1 or tenant) and not any(need.stays for need in own):
        stages += [group(*declared, *own)] if own or declared else []
    stages += own
    if own and declared and (len(declared) > 1 or tenant):
        stages.append(group(*declared))
    for need in declared:
        stages += [group(need), need] if tenant and len(declared) > 1 else [need]
    return tuple(stages)
