"""Acquires keys in one store, and releases them, for deliveries, direct calls and locks alike."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from celery_dlock._admission.arrival import Place, Request
from celery_dlock._admission.gate import Beginning, Gate
from celery_dlock._admission.sequential import SequentialGate
from celery_dlock._admission.terms import Ended, Granted, Marker, Taken
from celery_dlock._core.environment import Environment
from celery_dlock._core.events import Event
from celery_dlock._core.holders import Busy, Caller, info_of
from celery_dlock._core.needs import Need
from celery_dlock._leases.beginnings import Beginnings
from celery_dlock._leases.lease import TAKEN_AWAY, HeldLease, Holding, Lease, parts_of
from celery_dlock._leases.renewer import Renewer
from celery_dlock._leases.scope import ReentryScope, current_scope, forget
from celery_dlock.backends import Name, Tenure
from celery_dlock.backends._contract import LOCK
from celery_dlock.errors import BackendUnavailable, LockLost

#: Is asked once all leases are acquired. It returns what the call still lacks, if anything.
Admit = Callable[[], Busy | None]
AnyGate = Gate | SequentialGate


class Locker:
    def __init__(
        self, env: Environment, gate: AnyGate, renewer: Renewer, patient: "Locker | None" = None
    ) -> None:
        """If the gate gives up on a slow store, the ``patient`` locker does the background work."""
        self._env, self.gate, self._renewer, self._patient = env, gate, renewer, patient or self
        self._beginnings: Beginnings = (
            patient._beginnings if patient else Beginnings(cast(Gate, gate), renewer, env.clock)  # noqa: SLF001
        )

    def acquire(
        self,
        request: Request,
        caller: Caller,
        *,
        reenter: ReentryScope | None = None,
        max_hold: float = math.inf,
        admit: Admit | None = None,
        waited: float = 0.0,
    ) -> list[HeldLease] | Busy:
        """Try once to acquire all of the leases, or none. It fails if ``admit`` objects.

        The claim's owner must be new, since a failed attempt's release can arrive late.
        """
        self._renewer.connect(self._env.backend.prepare_renewal)
        if max_hold < request.claim.ttl:
            request = request._replace(claim=request.claim._replace(ttl=max_hold))
        needs, claim = request.waiter.needs, request.claim
        entered = self._entered(needs, reenter)
        owner, undo = claim.owner, self._patient.gate.release
        try:
            got = self._ask(request, entered, reenter)
            if isinstance(got, Granted):
                owner = got.turn or owner
                holding = Holding(owner, caller, claim.ttl, max_hold)
                parts = self._parts(needs, entered, got, holding)
                if not (busy := admit() if admit else None):
                    self._check(parts, owner)
                    return self._keep(parts, request, owner, waited, reenter or current_scope())
                got = busy._replace(is_undone=False)
            if not got.is_undone:
                self.gate.release(_taken(needs, entered, owner), keep_hold=False)
        except BaseException:
            again = partial(undo, _taken(needs, entered, owner), keep_hold=False, wakes=False)
            self._renewer.last(again, claim.ttl + claim.hold)
            raise
        return got

    def holders_run(self, busy: Busy) -> bool:
        """Whether the holders run or have run. No call is skipped for any other holder."""
        return bool(busy.holders) and all(self._runs(busy.key, each) for each in busy.holders)

    def release(self, lease: Lease) -> Exception | None:
        """If the store is away, the error is returned and the renewer repeats the release."""
        view = parts_of(lease)[0].view
        outcome = self.end(lease, Place(view=view) if view else None, None)
        return outcome if isinstance(outcome, Exception) else None

    def end(self, lease: Lease, place: Place | None, marker: Marker | None) -> Ended | Exception:
        """As `release`. The same request removes the call's entry, and leaves the marker."""
        closing = []
        for held in parts_of(lease):
            held.depth -= 1
            if held.depth <= 0 and not held.inherited:
                closing.append(held)
        return self._close(closing, place, marker)

    def close(self, held: HeldLease) -> Exception | None:
        """Release one key, however often it was acquired."""
        outcome = None if held.inherited else self._close([held])
        return outcome if isinstance(outcome, Exception) else None

    def stop_renewing(self, held: HeldLease) -> None:
        held.closed = True
        self._renewer.remove(held)

    def close_later(self, held: HeldLease, error: Exception) -> Exception:
        """As `close`, when the store is known to be away."""
        held.report("backend_error", f"a release is put off: {error}")
        self._renewer.release_later(held, held.ttl)
        return error

    def abandon(self, lease: Lease) -> None:
        """Have the renewer release the lease. A finalizer may call this."""
        for held in parts_of(lease):
            held.abandoned = True
            if held in self._renewer.leases:  # Not in a fork, where the renewer has no thread yet.
                self._renewer.look_now()

    def drop(self, name: Name, owner: str) -> bool:
        """End a lease under which no body of ours runs, with its hold, and wake the next waiter."""
        if self.gate.release([Taken(name, owner)], keep_hold=False).held[0]:
            return True
        # A step does not change a record that an earlier release has written.
        return self._env.backend.release(name, owner, keep_hold=False).held

    def free(self, name: Name, owner: str) -> None:
        """For a thread that must not wait for a broker. The sweep wakes the next waiter."""
        self._patient.gate.release([Taken(name, owner)], wakes=False)

    def persist(self, request: Callable[[], object], patience: float) -> None:
        """Make the request now. If the store is away, the renewer repeats it."""
        try:
            request()
        except BackendUnavailable:
            self._renewer.later(request, patience)

    def _entered(self, needs: Sequence[Need], scope: ReentryScope | None) -> dict[Need, HeldLease]:
        if not scope or scope.is_empty:
            return {}
        found = ((x, scope.find(self._env.backend, x)) for x in needs if x.is_lease)
        return {need: held for need, held in found if held}

    def _ask(
        self, request: Request, entered: dict[Need, HeldLease], scope: ReentryScope | None
    ) -> Granted | Busy:
        while True:
            if entered:
                rest = tuple(need for need in request.waiter.needs if need not in entered)
                if not rest:
                    return Granted({}, 0)
                request = request._replace(waiter=request.waiter._replace(needs=rest))
            got = self.gate.acquire(request)
            if not (scope and isinstance(got, Busy)):
                return got
            if not (held := scope.find_among(got.need, got.holders)) or got.need in entered:
                return got
            entered[got.need] = held

    def _parts(
        self, needs: Sequence[Need], entered: dict[Need, HeldLease], got: Granted, holding: Holding
    ) -> list[HeldLease]:
        return [
            entered.get(need)
            or HeldLease(self._env, need, got.fences[need.name], holding, got.started)
            for need in needs
            if need.is_lease
        ]

    def _check(self, parts: Sequence[HeldLease], owner: str) -> None:
        for held in parts:
            if held.is_lost():
                if held.owner != owner:
                    raise LockLost(held.loss)
                raise self._env.backend.unavailable(
                    "its answer arrived after the lease had run out"
                )

    def _keep(
        self,
        parts: list[HeldLease],
        request: Request,
        owner: str,
        waited: float,
        scope: ReentryScope,
    ) -> list[HeldLease]:
        events, is_first = self._env.events, True
        for held in parts:
            if held.owner != owner:
                held.depth += 1
                continue
            scope.add(held)
            held.free, held.view = self.free, request.place.view
            held.is_reported = held.name.facet == LOCK or len(parts) == 1
            held.is_first = is_first and held.is_reported
            is_first = is_first and not held.is_reported
            self._renewer.add(held)
            if events.are_heard and held.is_reported:
                events.emit(
                    Event("acquired", held.name.key, *held.caller, waited, is_first=held.is_first)
                )
        if request.place.waiter:
            as_turn = [held.need for held in parts if owner != request.claim.owner]
            beginning = Beginning(request.place, as_turn, request.claim._replace(owner=owner))
            self._beginnings.add(parts[0], beginning)
        return parts

    def _close(
        self, closing: list[HeldLease], place: Place | None = None, marker: Marker | None = None
    ) -> Ended | Exception:
        if not (closing or marker or (place and place.waiter)):
            return Ended(())
        for held in closing:
            self.stop_renewing(held)
            forget(held)
        taken = [Taken(held.name, held.owner, held.need.weight) for held in closing]
        also = [batch for held in closing for batch in held.with_release]
        try:
            ended = self.gate.release(taken, place, marker, also=also)
        except Exception as error:
            patience = max([held.ttl for held in closing] + [marker.claim.ttl if marker else 0])
            again = partial(
                self._patient.gate.release, taken, place, marker, wakes=False, also=also
            )
            self._renewer.later(again, patience)
            for held in closing:
                held.report("backend_error", f"a release failed and will be repeated: {error}")
            return error
        else:
            for held, was_held in zip(closing, ended.held, strict=True):
                if not was_held:
                    held.lose(TAKEN_AWAY)
            return ended
        finally:
            for held in closing:
                held.report_release()

    def _runs(self, key: str, tenure: Tenure) -> bool:
        info = info_of(tenure)
        if "rank" in info:  # The key is kept for a woken call, which may have been revoked.
            return False
        if tenure.renewed or not tenure.running:
            return True
        return not info.get("tentative") and self.gate.runs(key, tenure)


def _taken(needs: Sequence[Need], entered: dict[Need, HeldLease], owner: str) -> list[Taken]:
    return [Taken(x.name, owner, x.weight) for x in needs if x.is_lease and x not in entered]
