"""``on_conflict="join"``: a duplicate ends with the value or the exception of the run that it met.

Before a run releases its key, it stores its result under an id of its own, and replaces the key's
*pointer*: a lease whose owner is that of the run's lease. A call notes the pointer as it arrives.
Any other pointer that it finds later is from a run that ended after that, so no clock is needed.

Joiners wait in the key's line. If the holder leaves no result, the first one gets the key and runs.
While the holder retries, a timer keeps them waiting.
"""

from contextlib import suppress
from functools import partial
from math import inf

from celery_dlock._admission.asking import ask_twice
from celery_dlock._admission.couriers import BrokerUnavailable
from celery_dlock._admission.describing import JOINERS
from celery_dlock._admission.waiter import peers_of
from celery_dlock._base.values import wrong
from celery_dlock._conditions.base import Body, Condition, Outgoing, Send, SharedResult, Timing
from celery_dlock._core.call import Call
from celery_dlock._core.holders import Busy, Caller, info_of
from celery_dlock._core.ids import digest
from celery_dlock._core.needs import UNTIL, Need
from celery_dlock._core.options import Options
from celery_dlock._leases.lease import Lease, parts_of
from celery_dlock._process.store import Store
from celery_dlock.backends import Claim, Name, Tenure
from celery_dlock.errors import BackendUnavailable

#: The facets of the pointer, and of the timer for a retry.
POINTER, RETRY = "result", "retry"
_NO_POINTER = "none"


class Join(Condition):
    @staticmethod
    def applies(options: Options) -> bool:
        return options.policy.joins

    def check(self, across_processes: bool) -> None:
        if why := self.results.why_not_shared(across_processes):
            raise wrong("on_conflict", "join", why)

    def when_sent(self, call: Outgoing, send: Send) -> object:
        result = send()
        if call.header.from_holder and call.earlier.sending and not call.is_eager:  # A retry.
            due, expires = call.timing
            ttl = max(min(due + call.options.ttl, expires), 0.001)
            claim = Claim(UNTIL, ttl, Caller(call.task_name, call.header.id).info())
            with suppress(BackendUnavailable):  # Then a joiner may run before the retry.
                call.store.backend.acquire(_timer(call.keys[0]).name, claim)
        return result

    def when_arrived(self, call: Call, store: Store) -> Call:
        if not call.joins:
            return call
        if not call.header.seen:
            pointer = _pointer(call, store)
            seen = digest(pointer.owner) if pointer else _NO_POINTER
            call = call.with_header(call.header._replace(seen=seen))
        return call.also_needing(_timer(call.key))

    def when_waiting(self, call: Call, store: Store, timing: Timing) -> None:
        """A retry may wait for a need for longer than its timer lasts."""
        timer = _timer(call.key).name
        if call.continues and any(map(call.has_my_id, store.backend.inspect(timer))):
            store.backend.renew(
                [(timer, UNTIL, timing.due + call.options.ttl)], store.backend.timeout
            )

    def when_parked(self, call: Call, store: Store) -> None:
        """The run may have ended, and woken its joiners, just before this one was in line."""
        if self.may_start(call, store):
            _wake_joiners(call, store)

    def may_try(self, call: Call, store: Store) -> Busy | None:
        """A call that has waited may have its result, and then must use no rate or quota."""
        return self.may_start(call, store) if call.header.entry or call.local else None

    def may_start(self, call: Call, store: Store) -> Busy | None:
        return Busy(call.own[0]) if call.joins and _is_news(call, _pointer(call, store)) else None

    def shared_result(self, call: Call, store: Store, busy: Busy) -> SharedResult | None:
        if run := busy.remembered:
            body = self.results.read_shared(_result_id(run.owner))
            return body and SharedResult(body, info_of(run).get("id"))
        pointer = _pointer(call, store)
        if not (pointer and (_is_news(call, pointer) or _still_holds(pointer, busy))):
            return None
        if body := self.results.read_shared(_result_id(pointer.owner)):
            return SharedResult(body, info_of(pointer).get("id"))
        store.backend.release(Name(call.key, POINTER), pointer.owner)  # So that one joiner runs.
        return None

    def before_starting(self, call: Call, store: Store) -> None:
        timer = _timer(call.key).name
        if call.continues and any(map(call.has_my_id, store.backend.inspect(timer))):
            store.locker.drop(timer, UNTIL)

    def around_body(self, call: Call, store: Store, lease: Lease, body: Body) -> object:
        try:
            value = body()
        except Exception as error:
            if self.results.is_final(error):
                self._share(call, store, lease, error, failed=True)
            raise
        self._share(call, store, lease, value, failed=False)
        return value

    def after_running(self, call: Call, store: Store) -> None:
        with suppress(BackendUnavailable):
            pointer = _pointer(call, store)
            if pointer and info_of(pointer).get("id") == call.caller.task_id:
                _wake_joiners(call, store)

    def when_refused(self, call: Call, store: Store) -> None:
        store.locker.persist(partial(self.before_starting, call, store), call.options.ttl)

    def _share(self, call: Call, store: Store, lease: Lease, result: object, failed: bool) -> None:
        held = parts_of(lease)[0]
        if held.depth > 1 or lease.lost:  # It has re-entered the key, or someone else may have it.
            return
        if not self.results.store_shared(_result_id(held.owner), result, failed=failed):
            return
        lifetime = self.results.marker_lifetime + call.options.min_hold
        claim = Claim(held.owner, lifetime, call.caller.info(failed=failed))
        with suppress(BackendUnavailable):  # If the store stays away, the first joiner runs.
            ask_twice(store.clock, inf, _replace_pointer, call, store, claim)


def _replace_pointer(call: Call, store: Store, claim: Claim) -> None:
    old = _pointer(call, store)
    if not (old and old.owner == claim.owner):  # Otherwise only a reply was lost.
        claim = claim._replace(replacing=old.owner if old else "")
        store.backend.acquire(Name(call.key, POINTER), claim)


def _timer(key: str) -> Need:
    return Need(key, "timer", RETRY)


def _result_id(owner: str) -> str:
    return f"dlock-{digest(owner)}"


def _pointer(call: Call, store: Store) -> Tenure | None:
    return next(iter(store.backend.inspect(Name(call.key, POINTER))), None)


def _is_news(call: Call, pointer: Tenure | None) -> bool:
    """Whether that run has ended since the call arrived, and is not the one that sent it."""
    if pointer is None or digest(pointer.owner) == call.header.seen:
        return False
    return not call.parent_id or info_of(pointer).get("id") != call.parent_id


def _still_holds(pointer: Tenure, busy: Busy) -> bool:
    """Whether that run is about to release the key, or has succeeded and left a minimum hold."""
    failed = info_of(pointer).get("failed")
    return any(t.owner == pointer.owner and (t.running or not failed) for t in busy.holders)


def _wake_joiners(call: Call, store: Store) -> None:
    """All at once and with no turn, since they need neither the key nor anything else now."""
    with suppress(BackendUnavailable, BrokerUnavailable):  # Then each is woken in its turn.
        if store.can_park:
            store.gate.dismiss_peers(peers_of(call.key, JOINERS))
