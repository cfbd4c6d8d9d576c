"""Acquires keys in one store, and releases them."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from celery_dlock._core import markers
from celery_dlock._core.call import Claims
from celery_dlock._core.events import Event
from celery_dlock._core.holders import Busy, Caller, clashes, info_of
from celery_dlock._core.needs import Need
from celery_dlock._leases.environment import Environment
from celery_dlock._leases.lease import TAKEN_AWAY, HeldLease, Holding, Lease, parts_of
from celery_dlock._leases.renewer import Renewer
from celery_dlock._leases.scope import ReentryScope, current_scope, forget
from celery_dlock.backends import Answer, Backend, Claim, Name, Released, Tenure
from celery_dlock.backends._contract import LOCK
from celery_dlock.errors import BackendUnavailable, LockLost

#: Leaves the marker that tells a duplicate delivery to wait for the result.
MarkEnding = Callable[[], None]
#: Is asked once all leases are acquired. It returns what the call still lacks, if anything.
Admit = Callable[[list[HeldLease]], Busy | None]


class Locker:
    def __init__(
        self, env: Environment, backend: Backend, renewer: Renewer, wake: Callable[[Name], None]
    ) -> None:
        """``backend`` is that of ``env``, or stands in for it. ``wake`` is told of a free key."""
        self._env, self._backend, self._renewer, self._wake = env, backend, renewer, wake

    def acquire(
        self,
        claims: Claims,
        caller: Caller,
        *,
        reenter: ReentryScope | None = None,
        max_hold: float = math.inf,
        marker: str = "",
        admit: Admit | None = None,
        waited: float = 0.0,
        wake: Callable[[Name], None] | None = None,
    ) -> list[HeldLease] | Busy:
        """Try once to acquire all of the leases, or none.

        It fails if the first key has the done marker ``marker``, or if ``admit`` objects. The
        claims have one owner. It must be new, since a failed attempt's release can arrive late.
        ``wake`` is told of the keys that a failed attempt leaves free, in place of their lines.
        """
        self._renewer.connect(self._env.backend.prepare_renewal)
        first = claims[0][1]
        holding = Holding(first.owner, caller, first.ttl, max_hold)
        #: The names under which the store may have a lease of this owner.
        asked: list[Name] = []
        try:
            got = self._acquire_each(claims, holding, reenter, marker, asked)
            if isinstance(got, list) and admit:
                got = admit(got) or got
            if isinstance(got, Busy):
                self._undo(asked, first.owner, wake or self._wake)
                return got
            self._check(got, first.owner)
        except BaseException:
            self._undo_later(asked, first)
            raise
        self._keep(got, first.owner, waited, reenter or current_scope())
        return got

    def holders_run(self, busy: Busy) -> bool:
        """Whether the holders run or have run. No call is skipped for any other holder."""
        return bool(busy.holders) and all(self._runs(busy.key, each) for each in busy.holders)

    def release(
        self, lease: Lease, mark_ending: MarkEnding | None = None, *, always: bool = False
    ) -> Exception | None:
        """If the store is away, the error is returned and the renewer repeats the release.

        ``mark_ending`` is called before the key comes free: ``always``, or else if a duplicate
        delivery has tried the key meanwhile.
        """
        failure = None
        for held in parts_of(lease):
            held.depth -= 1
            if held.depth <= 0:
                failure = self.close(held, mark_ending, always) or failure
                always = always and failure is not None
        return failure

    def close(
        self, held: HeldLease, mark_ending: MarkEnding | None = None, always: bool = False
    ) -> Exception | None:
        """Release one key, however often it was acquired."""
        if held.inherited:
            return None
        self.stop_renewing(held)
        forget(held)
        try:
            released = _release(self._backend, held, mark_ending, always)
        except Exception as error:
            again = partial(_release, held.env.backend, held, mark_ending, always)
            self._renewer.later(again, held.ttl)
            held.report("backend_error", f"a release failed and will be repeated: {error}")
            return error
        else:
            if released.waiting:
                self._wake(held.name)
            if not released.held:
                held.lose(TAKEN_AWAY)
            return None
        finally:
            held.report_release()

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
        released = self._backend.release(name, owner, keep_hold=False)
        if released.waiting:
            self._wake(name)
        return released.held

    def persist(self, request: Callable[[], object], patience: float) -> None:
        """Make the request now. If the store is away, the renewer repeats it."""
        try:
            request()
        except BackendUnavailable:
            self._renewer.later(request, patience)

    def _acquire_each(
        self,
        claims: Claims,
        holding: Holding,
        reenter: ReentryScope | None,
        marker: str,
        asked: list[Name],
    ) -> list[HeldLease] | Busy:
        parts: list[HeldLease] = []
        for need, claim in claims:
            got: HeldLease | Busy | None
            got = reenter.find(self._env.backend, need) if reenter else None
            if got is None:
                if holding.max_hold < claim.ttl:
                    claim = claim._replace(ttl=holding.max_hold)
                got = self._acquire_one(need, claim, holding, "" if parts else marker, asked)
            if isinstance(got, Busy) and reenter:
                got = reenter.find_among(need, got.holders) or got
            if isinstance(got, Busy):
                return got
            parts.append(got)
        return parts

    def _acquire_one(
        self, need: Need, claim: Claim, holding: Holding, marker: str, asked: list[Name]
    ) -> HeldLease | Busy:
        name, started = need.name, self._env.clock.now()
        asked.append(name)
        answer = self._ask(name, claim, marker)
        if answer.fence is None:
            asked.pop()
            return Busy(need, answer.holders, answer.also)
        if answer.also:
            return Busy(need, (), answer.also)
        if need.limit > 1 and clashes(
            need, others := others_beside(self._backend, name, claim, answer)
        ):
            return Busy(need, others)
        return HeldLease(self._env, need, answer.fence, holding, started)

    def _ask(self, name: Name, claim: Claim, also: str) -> Answer:
        try:
            return self._backend.acquire(name, claim, also)
        except BackendUnavailable:
            return self._backend.acquire(name, claim, also)  # Perhaps only the reply was lost.

    def _check(self, parts: Sequence[HeldLease], owner: str) -> None:
        for held in parts:
            if held.is_lost():
                if held.owner != owner:
                    raise LockLost(held.loss)
                raise self._backend.unavailable("its answer arrived after the lease had run out")

    def _keep(
        self, parts: Sequence[HeldLease], owner: str, waited: float, scope: ReentryScope
    ) -> None:
        events, is_first = self._env.events, True
        for held in parts:
            if held.owner != owner:
                held.depth += 1
                continue
            scope.add(held)
            held.is_reported = held.name.facet == LOCK or len(parts) == 1
            held.is_first = is_first and held.is_reported
            is_first = is_first and not held.is_reported
            self._renewer.add(held)
            if events.are_heard and held.is_reported:
                events.emit(
                    Event("acquired", held.name.key, *held.caller, waited, is_first=held.is_first)
                )

    def _undo(self, asked: list[Name], owner: str, wake: Callable[[Name], None]) -> None:
        while asked:
            if self._backend.release(asked[-1], owner, keep_hold=False).waiting:
                wake(asked[-1])
            asked.pop()

    def _undo_later(self, asked: Sequence[Name], claim: Claim) -> None:
        for name in asked:
            release = partial(self._env.backend.release, name, claim.owner, keep_hold=False)
            self._renewer.later(release, claim.ttl + claim.hold)

    def _runs(self, key: str, tenure: Tenure) -> bool:
        info, inspect = info_of(tenure), self._backend.inspect
        if "rank" in info:  # The key is kept for a woken call, which may have been revoked.
            return False
        if tenure.renewed or not tenure.running:
            return True
        if info.get("tentative"):
            return False
        if "last" in info:  # It releases this key again unless it gets all of its keys.
            return any(other.owner == tenure.owner for other in inspect(Name(info["last"])))
        # A copy of a message that is done holds the key while it finds that out.
        marker = markers.name_of(key, tenure.tag, info.get("sending", ""))
        return not (tenure.tag and inspect(marker))


def others_beside(backend: Backend, name: Name, claim: Claim, answer: Answer) -> Sequence[Tenure]:
    """Who else holds a key that has just been acquired. Of two that clash, the later gives way."""
    capabilities = backend.capabilities
    # A store with no waitlist has no readers and no pauses.
    if (capabilities.lists_holders and not answer.repeated) or not capabilities.waitlist:
        return answer.holders
    return [tenure for tenure in backend.inspect(name) if tenure.owner != claim.owner]


def _release(
    backend: Backend, held: HeldLease, mark_ending: MarkEnding | None, always: bool
) -> Released:
    if mark_ending:
        if not always:
            released = backend.release(held.name, held.owner, unless_contested=True)
            if not released.kept:
                return released
        mark_ending()
    return backend.release(held.name, held.owner)
