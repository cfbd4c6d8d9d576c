"""The sizes, the durations and the tasks of a run, as plain data that the checker may read too."""

from math import inf
from typing import NamedTuple

WORKERS, SLOTS, SENDERS = 3, 4, 2
TTL = 3.0
VISIBILITY_TIMEOUT = 10.0
RESERVATION_TTL = 10.0
#: How often a worker deletes expired records, instead of once a minute.
PURGE_INTERVAL = 5.0
#: What the library states: how soon the sweep wakes a free key, and the longest back-off.
SWEEP = 2.0
BACK_OFF = 5.0
#: Added to each bound on time, for a busy machine.
SLACK = 4.0
#: The needs: a key with so many slots, and a rate.
DATABASE, DATABASE_SLOTS = "database", 2
API, API_INTERVAL, API_BURST = "api", 0.2, 2
#: Seconds for which one of these keys is paused, by this share of the calls.
PAUSE, PAUSED_KEYS, PAUSE_WEIGHT = 0.5, (API, "ledger"), 1
DEBOUNCE, DEBOUNCE_MAX = 0.4, 2.0
REMEMBER, COLLECT_MAX = 1.0, 4
#: The threads pool can't interrupt a body, so it does not read the queue of calls that cancel.
CANCEL_QUEUE = "celery-cancel"
#: A key for each of this many values, under the load "ordered".
ORDERED_KEYS = 10


class Kind(NamedTuple):
    #: Its ``on_conflict``, "collect" for ``lock_collect``, or "lock" for a `Lock` in a sender.
    policy: str
    #: Its share of the calls.
    weight: int
    #: The arguments ``a`` and ``b`` are drawn from this many values.
    spread: int
    #: Templates for ``lock_key``. Without any, the key is derived from ``a``.
    shared: tuple[str, ...] = ()
    limit: int = 1
    acks_late: bool = True
    dedupe: bool = False
    retries: int = 0
    min_hold: float = 0
    max_wait: float | None = None
    #: The longest that its body takes.
    seconds: float = 0.08
    ordered: bool = False
    debounced: bool = False
    #: It has ``lock_remember``, and its body fails if ``b`` is 0.
    remembers: bool = False
    #: "reader" or "rate" in place of a key of its own, or "slots" beside it.
    need: str = ""

    @property
    def needs_a_line(self):
        options = self.ordered, self.debounced, self.remembers, self.need
        return any(options) or self.policy in ("join", "cancel")

    def limit_on(self, key):
        """How many bodies of this kind the key takes at once."""
        if self.need in ("reader", "rate"):
            return inf
        return DATABASE_SLOTS if key == DATABASE else self.limit


KINDS = {
    "skip": Kind("skip", 8, 2, acks_late=False),
    "raise": Kind("raise", 6, 2),
    "retry": Kind("retry", 6, 3, acks_late=False),
    "queue": Kind("queue", 8, 2, acks_late=False),
    "coalesce": Kind("coalesce", 8, 2, seconds=0.3),
    "skip_once": Kind("skip", 4, 2, dedupe=True),
    "raise_once": Kind("raise", 3, 2, dedupe=True, acks_late=False),
    "queue_once": Kind("queue", 5, 2, dedupe=True),
    "skip_flaky": Kind("skip", 3, 2, retries=1),
    "queue_flaky": Kind("queue", 3, 2, retries=2),
    "rested": Kind("skip", 3, 2, min_hold=1),
    "charge": Kind("queue", 12, 6, ("account:{a}",)),
    "transfer": Kind("retry", 6, 6, ("account:{a}", "account:{b}")),
    "move": Kind("queue", 5, 6, ("account:{a}", "account:{b}")),
    "lock": Kind("lock", 3, 6, ("account:{a}",), acks_late=False),
    "ordered": Kind("queue", 6, 2, ("order:{a}",), ordered=True, seconds=0.02),
    "ordered_flaky": Kind("queue", 2, 2, ("order:{a}",), ordered=True, seconds=0.02, retries=1),
    "ordered_early": Kind(
        "queue", 2, 2, ("order:{a}",), ordered=True, seconds=0.02, acks_late=False
    ),
    "reader": Kind("queue", 6, 1, ("ledger",), need="reader", seconds=0.2),
    "writer": Kind("queue", 2, 1, ("ledger",)),
    "export": Kind("queue", 5, 4, ("customer:{a}", DATABASE), need="slots", seconds=0.2),
    "metered": Kind("queue", 6, 1, (API,), need="rate", seconds=0.01),
    "join": Kind("join", 6, 2, seconds=0.4),
    "debounced": Kind("coalesce", 6, 1, debounced=True),
    "cancel": Kind("cancel", 4, 1, seconds=2 * TTL),
    "collected": Kind("collect", 12, 1, ordered=True, seconds=0.3),
    "remembered": Kind("queue", 8, 2, remembers=True),
    "pooled": Kind("queue", 8, 1, ("pool",), limit=3, seconds=0.3),
    "pooled_retry": Kind("retry", 3, 1, ("pool",), limit=3, acks_late=False),
    # It outlasts the TTL and always has rivals, so a lease that ends early shows as an overlap.
    "slow": Kind("skip", 8, 1, ("slow",), seconds=2 * TTL),
    "patient": Kind("queue", 2, 1, ("slow",)),
    "impatient": Kind("retry", 1, 1, ("slow",), max_wait=0.5),
}
_DUPLICATES = "cancel", "collected", "remembered", "coalesce", "debounced", "join"
#: Each has only the kind of its name, whose bodies all take their longest time.
ONE_KEY_LOADS = "slow", "writer", "cancel"
CHAIN, CHAIN_WEIGHT = ("charge", "skip_flaky", "retry"), 5


def load(name, parking, pools):
    """Each sort of call, with its share of the calls. A sort is the kinds of its links."""
    kinds = {(k,): kind for k, kind in KINDS.items() if parking or not kind.needs_a_line}
    if set(pools) == {"threads"}:
        kinds.pop(("cancel",), None)
    if name == "ordered":
        return {sort: kind.weight for sort, kind in kinds.items() if kind.ordered and kind.shared}
    if name == "duplicates":
        return {(x,): KINDS[x].weight for x in _DUPLICATES if (x,) in kinds}
    if name in ONE_KEY_LOADS:
        return {(name,): 1}
    others = {CHAIN: CHAIN_WEIGHT, (): PAUSE_WEIGHT * parking}  # A pause has no links.
    mixed = {sort: kind.weight for sort, kind in kinds.items()} | others
    return mixed | {("metered",): sum(mixed.values())} if name == "metered" else mixed


def keys_of(kind, a, b):
    templates = KINDS[kind].shared or (f"{kind}:{{a}}",)
    return sorted({template.format(a=a, b=b) for template in templates})
