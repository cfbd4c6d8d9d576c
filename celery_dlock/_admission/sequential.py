"""The gate to a store that has leases and no waitlist. It acquires one key after another."""

from collections.abc import Sequence

from celery_dlock._admission.arrival import Place, Request
from celery_dlock._admission.asking import ask_twice
from celery_dlock._admission.terms import Ended, Granted, Marker, Taken
from celery_dlock._base.clock import Clock
from celery_dlock._core import markers
from celery_dlock._core.holders import Busy, info_of
from celery_dlock.backends import Backend, Name, Tenure


class SequentialGate:
    """See `Gate`."""

    def __init__(self, backend: Backend, clock: Clock) -> None:
        self._backend, self._clock = backend, clock

    def acquire(self, request: Request) -> Granted | Busy:
        fences, started = dict[Name, int](), self._clock.now()
        for need in request.waiter.needs:
            also = request.marker.facet if request.marker and not fences else ""
            claim, acquire = request.claim._replace(limit=need.limit), self._backend.acquire
            answer = ask_twice(self._clock, started + claim.ttl, acquire, need.name, claim, also)
            if answer.fence is None or answer.also:
                has_any = bool(fences or answer.fence)
                holders = () if answer.fence else answer.holders
                return Busy(need, holders, answer.also, is_undone=not has_any)
            fences[need.name] = answer.fence
        return Granted(fences, started)

    def look(self, request: Request) -> Busy:
        need, inspect = request.waiter.needs[0], self._backend.inspect
        return Busy(need, inspect(need.name), inspect(request.marker) if request.marker else ())

    def release(
        self,
        taken: Sequence[Taken],
        place: Place | None = None,
        marker: Marker | None = None,
        *,
        keep_hold: bool = True,
        wakes: bool = True,
        also: Sequence[object] = (),
    ) -> Ended:
        assert not also  # The options that need it are refused on such a store.
        held, has_marked = [], False
        for name, owner, _ in taken:
            if marker and not has_marked:
                if marker.if_contested:
                    released = self._backend.release(name, owner, unless_contested=True)
                    if not released.kept:
                        held.append(released.held)
                        continue
                self._mark(marker)
                has_marked = True
            held.append(self._backend.release(name, owner, keep_hold=keep_hold).held)
        if marker and not (taken or marker.if_contested):
            self._mark(marker)
            has_marked = True
        return Ended(held, has_marked)

    def leave(self, place: Place, marker: Marker | None = None, **_: bool) -> None:
        if marker:
            self._mark(marker)

    def leases_of(self, own: Sequence[Name], tag: str, token: str) -> list[Taken]:
        tenures = ((name, tenure) for name in own for tenure in self._backend.inspect(name))
        return [Taken(name, x.owner) for name, x in tenures if x.running and token in x.owner]

    def runs(self, key: str, tenure: Tenure) -> bool:
        """Whether a holder that has not renewed its lease will run."""
        info, inspect = info_of(tenure), self._backend.inspect
        if "last" in info:  # It releases this key again unless it gets all of its keys.
            return any(other.owner == tenure.owner for other in inspect(Name(info["last"])))
        # A copy of a message that is done holds the key while it finds that out.
        marker = markers.name_of(key, tenure.tag, info.get("sending", ""))
        return not (tenure.tag and inspect(marker))

    def _mark(self, marker: Marker) -> None:
        if marker.claim.ttl:
            self._backend.acquire(marker.name, marker.claim)
        else:
            self._backend.release(marker.name, marker.claim.replacing)
