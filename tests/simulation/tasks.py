"""The kinds of call: each one's options, and beside them what the checks expect of it."""

import math
from typing import NamedTuple

from celery_dlock import Quota, Rate, Shared, Slots

TTL = 2.0
HOLD = DEBOUNCE = 0.1
MOST_ITEMS = 6
#: The limit of a key that is held as a reader.
READER = math.inf
#: By key: the seconds between two starts, and the burst.
RATES = {"api": (0.05, 1), "mail": (0.25, 3), "sms": (0.2, 1), "feed": (0.01, 1)}
#: By key: the units, and the period.
QUOTAS = {"tokens": (6, 0.4)}


class Kind(NamedTuple):
    #: The limit of each key that it holds. "a" and "b" stand for the call's two arguments, and
    #: "own" for the key that is derived from its task and "a".
    holds: dict
    #: ``None`` for a `Lock`.
    options: dict | None
    #: The keys of its rates and its quotas.
    rates: tuple = ()
    #: What it takes of each of those, and of the slots "gpu".
    cost: int = 1
    #: It is called in the sender's own process.
    is_local: bool = False

    def option(self, name, default=None):
        return (self.options or {}).get(name, default)

    @property
    def policy(self):
        return "collect" if self.option("lock_collect") else self.option("on_conflict", "queue")


def _task(policy="queue", key="{a}", holds=None, rates=(), cost=1, **options):
    options = {"on_conflict": policy, "lock_key": key, **options}
    return Kind({"a": 1} if holds is None else holds, options, rates, cost)


def _unique(policy, **options):
    return Kind({"own": 1}, {"on_conflict": policy, "unique_on": "a", **options})


_BOTH = {"key": ["{a}", "{b}"], "holds": {"a": 1, "b": 1}}
_API, _MAIL, _SMS = Rate("api", "20/s"), Rate("mail", "4/s", burst=3), Rate("sms", "5/s")
_COLLECT = {"lock_collect": "items", "lock_collect_max": MOST_ITEMS}
_DB, _TOKENS = Slots("db", 2), Quota("tokens", 6, per=0.4)


def _needing(*needs, cost=1, **options):
    """A task with no key of its own."""
    holds = {need.key: need.n for need in needs if isinstance(need, Slots)}
    rates = tuple(need.key for need in needs if need.key not in holds)
    return _task(key=[], holds=holds, rates=rates, cost=cost, lock_needs=list(needs), **options)


KINDS = {
    **{policy: _task(policy) for policy in ("skip", "raise", "retry", "queue", "coalesce")},
    "early-ack": _task(acks_late=False),
    "impatient": _task(lock_max_wait=0.1),
    "hold": _task(lock_min_hold=HOLD),
    "skip-hold": _task("skip", lock_min_hold=HOLD),
    "three": _task(key="pool", holds={"pool": 3}, lock_limit=3),
    "transfer": _task(**_BOTH),
    "skip-transfer": _task("skip", **_BOTH),
    "ordered": _task(lock_ordered=True),
    "ordered-early-ack": _task(lock_ordered=True, acks_late=False),
    "ordered-transfer": _task(lock_ordered=True, **_BOTH),
    "ordered-slots": _task(holds={"a": 1, "db": 2}, lock_ordered=True, lock_needs=[_DB]),
    "ordered-rate": _task(rates=("api",), lock_ordered=True, lock_needs=[_API]),
    "reader": _task(key=[], holds={"a": READER}, lock_needs=[Shared("{a}")]),
    "copier": _task(holds={"a": 1, "b": READER}, lock_needs=[Shared("{b}")]),
    "export": _task(key=[], holds={"a": READER, "db": 2}, lock_needs=[Shared("{a}"), _DB]),
    "slots": _task(holds={"a": 1, "db": 2}, lock_needs=[_DB]),
    "skip-slots": _task("skip", holds={"a": 1, "db": 2}, lock_needs=[_DB]),
    "coalesce-slots": _task("coalesce", holds={"a": 1, "db": 2}, lock_needs=[_DB]),
    "rate": _task(key=[], holds={}, rates=("api",), lock_needs=[_API]),
    "fast-rate": _task(key=[], holds={}, rates=("feed",), lock_needs=[Rate("feed", "100/s")]),
    "burst": _task(key=[], holds={}, rates=("mail",), lock_needs=[_MAIL]),
    "key-rate": _task(rates=("api",), lock_needs=[_API]),
    "slow-rate": _task(key=[], holds={}, rates=("sms",), lock_needs=[_SMS]),
    "key-slow-rate": _task(rates=("sms",), lock_needs=[_SMS]),
    "two-rates": _task(key=[], holds={}, rates=("mail", "sms"), lock_needs=[_MAIL, _SMS]),
    "light": _needing(Slots("gpu", 4)),
    "heavy": _needing(Slots("gpu", 4, cost=3), cost=3),
    "heavy-rate": _needing(Rate("api", "20/s", cost=4), cost=4),
    "quota": _needing(_TOKENS),
    "heavy-quota": _needing(Quota("tokens", 6, per=0.4, cost=4), cost=4),
    "key-quota": _task(rates=("tokens",), lock_needs=[_TOKENS]),
    "rate-quota": _needing(_API, _TOKENS),
    "fair-key": _task(key="desk", holds={"desk": 1}, lock_fair_by="{a}"),
    "fair-slots": _needing(_DB, lock_fair_by="{a}"),
    "fair-rate": _needing(_API, lock_fair_by="{a}"),
    "fair-slots-rate": _needing(_DB, _API, lock_fair_by="{a}"),
    "dedupe": _unique("queue", dedupe_on_send=True),
    "skip-dedupe": _unique("skip", dedupe_on_send=True),
    "remember": _unique("queue", lock_remember=3600),
    "join": _unique("join"),
    "join-hold": _unique("join", lock_min_hold=HOLD),
    "debounce": _task("coalesce", lock_debounce=DEBOUNCE),
    "debounce-max": _task("coalesce", lock_debounce=DEBOUNCE, lock_debounce_max=2 * DEBOUNCE),
    "cancel": _task("cancel"),
    "cancel-early-ack": _task("cancel", acks_late=False),
    "cancel-slots": _task("cancel", holds={"a": 1, "db": 2}, lock_needs=[_DB]),
    "collect": _task("coalesce", **_COLLECT),
    "collect-early-ack": _task("coalesce", acks_late=False, **_COLLECT),
    "collect-debounce": _task("coalesce", lock_debounce=DEBOUNCE, **_COLLECT),
    "collect-rate": _task("coalesce", rates=("sms",), lock_needs=[_SMS], **_COLLECT),
    "lock": Kind({"a": 1}, None, is_local=True),
    "shared-lock": Kind({"a": READER}, None, is_local=True),
    "direct-transfer": _task(**_BOTH)._replace(is_local=True),
}
