"""Takes keys from one backend and gives them back."""

import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from celery_dlock._core.events import Event, emit, is_heard
from celery_dlock._core.holders import Busy, Caller, holder_of
from celery_dlock._holder import Holder
from celery_dlock._leases.hurry import Hurried
from celery_dlock._leases.lease import TAKEN_AWAY, HeldLease, Lease
from celery_dlock._leases.renewer import Renewer, renewer_for
from celery_dlock._leases.scope import current_scope
from celery_dlock._values import wrong
from celery_dlock._waitlist.line import FindPublisher, Line
from celery_dlock.backends import Answer, Backend, Claim, Name, Tenure
from celery_dlock.errors import BackendUnavailable, ConfigurationError, LockLost

LONGEST_KEY = 4096
LARGEST_LIMIT = 1000


def check_key(key: object) -> str:
    if not isinstance(key, str) or not key:
        raise ConfigurationError(f"a key must be a string that is not empty, not {key!r:.80}")
    if len(key) > LONGEST_KEY:
        raise ConfigurationError(
            f"the key {key[:40]!r}... has {len(key)} characters, and the limit is {LONGEST_KEY}. "
            "Use a digest of its long part"
        )
    return str.__str__(key)


class Locker:
    def __init__(
        self, backend: Backend, find_publisher: FindPublisher, renewer: Renewer | None = None
    ) -> None:
        self.backend = self._unhurried = backend
        self.renewer = renewer or renewer_for(backend)
        self.handover = Line(backend, find_publisher, self.renewer.now)
        self._find_publisher = find_publisher

    def within(self, seconds: float) -> "Locker":
        """For a call that Celery will end that soon. It gives up on a silent store before then."""
        hurried = Locker(
            cast(Backend, Hurried(self.backend, seconds)), self._find_publisher, self.renewer
        )
        hurried._unhurried = self.backend
        return hurried

    def check_ttl(self, option: str, ttl: float) -> None:
        if ttl < self.backend.min_ttl:
            remedy = f"{self.backend!r} needs {self.backend.min_ttl:g} s or more"
            raise wrong(option, ttl, f"{remedy}. Redis and the SQL stores go down to 0.1 s")

    def holders(self, key: str) -> list[Holder]:
        return [holder_of(tenure) for tenure in self.backend.inspect(Name(key))]

    def take(
        self,
        keys: Sequence[str],
        claim: Claim,
        caller: Caller,
        *,
        max_hold: float = math.inf,
        unless: str = "",
        reenter: bool = True,
        waited: float = 0.0,
    ) -> Lease | Busy:
        """Try once to take all of the sorted keys, unless the first has the facet ``unless``.

        The claim's owner must be new: the release of a failed attempt can arrive late.
        """
        mine, now = current_scope().grants, self.renewer.now
        backend, owner, ttl = self._unhurried, claim.owner, claim.ttl
        if max_hold < ttl:
            claim = claim._replace(ttl=max_hold)
        grants: list[HeldLease] = []
        asked: list[Name] = []
        try:
            for key in keys:
                grant = mine.get((backend, key)) if reenter else None
                if grant is None:
                    name, started = Name(key), now()
                    asked.append(name)
                    answer = self._acquire(name, claim, "" if grants else unless)
                    if answer.fence is None:
                        asked.pop()
                        grant = _mine_among(key, answer.holders) if reenter else None
                    elif not answer.also:
                        grant = HeldLease(
                            backend, name, owner, answer.fence, caller, ttl, max_hold, started, now
                        )
                    if grant is None:
                        while asked:
                            self.drop(asked[-1], owner)
                            asked.pop()
                        return Busy(key, answer.holders, answer.also)
                grants.append(grant)
            for grant in grants:
                if grant.is_lost():
                    if grant.owner != owner:
                        raise LockLost(grant.loss)
                    raise backend.unavailable("its grant arrived after the lease had run out")
        except BaseException:
            for name in asked:
                self.renewer.later(partial(self._forget, name, owner), ttl + claim.hold)
            raise
        for grant in grants:
            if grant.owner == owner:
                mine[backend, grant.name.key], grant.home = grant, mine
                self.renewer.add(grant)
                if is_heard():
                    emit(Event("acquired", grant.name.key, *caller, waited))
            else:
                grant.depth += 1
        return Lease(grants, claim.limit)

    def poll(
        self,
        attempt: Callable[[float], Lease | Busy],
        patience: float,
        is_final: Callable[[Busy], bool] | None = None,
    ) -> Lease | Busy:
        """Repeat ``attempt``, which is told how long it has waited, until it gives a lease."""
        started, waited, pause = self.renewer.now(), 0.0, 0.004
        while isinstance(got := attempt(waited), Busy):
            left = started + patience - self.renewer.now()
            if left <= 0 or (is_final and is_final(got)):
                break
            self.renewer.sleep(min(left, pause * random.uniform(0.5, 1)))
            waited, pause = self.renewer.now() - started, min(pause * 2, 0.1)
        return got

    def release(
        self, lease: Lease, on_contest: Callable[[], None] | None = None, *, contested: bool = False
    ) -> Exception | None:
        """Leave the lease. A release that fails is repeated in the background, and returned.

        ``on_contest`` is called before a key comes free, if it is ``contested`` or a twin tried it.
        """
        failure = None
        for grant in lease._grants:
            grant.depth -= 1
            if grant.depth <= 0:
                failure = self.close(grant, on_contest, contested) or failure
                contested = False if failure is None else contested
        return failure

    def close(
        self,
        grant: HeldLease,
        on_contest: Callable[[], None] | None = None,
        contested: bool = False,
    ) -> Exception | None:
        if grant.inherited:
            return None
        grant.closed = True
        self.renewer.grants.discard(grant)
        grant.home.pop((grant.backend, grant.name.key), None)
        try:
            held, waiting = _release(self.backend, grant, on_contest, contested)
        except Exception as error:
            again = partial(_release, grant.backend, grant, on_contest, contested)
            self.renewer.later(again, grant.ttl)
            grant.tell("backend_error", f"a release failed and will be repeated: {error}")
            return error
        else:
            if waiting:
                self.handover.wake(grant.name.key)
            if not held:
                grant.lose(TAKEN_AWAY)
            return None
        finally:
            if is_heard():
                grant.tell("released")

    def abandon(self, lease: Lease) -> None:
        """Have the renewer release the lease. Safe in a finalizer."""
        for grant in lease._grants:
            grant.abandoned = True
            if grant in self.renewer.grants:  # Not in a fork, where the renewer has no thread yet.
                self.renewer.look_now()

    def drop(self, name: Name, owner: str, *, last_call: bool = False) -> bool:
        """End a lease under which no body of ours runs, with its hold, and wake who is next."""
        released = self.backend.release(name, owner, keep_hold=False)
        if released.waiting:
            self.handover.wake(name.key, last_call=last_call)
        return released.held

    def persist(self, chore: Callable[[], object], patience: float) -> None:
        """Call ``chore`` now, and again in the background if the backend is away."""
        try:
            chore()
        except BackendUnavailable:
            self.renewer.later(chore, patience)

    def _acquire(self, name: Name, claim: Claim, also: str) -> Answer:
        try:
            return self.backend.acquire(name, claim, also)
        except BackendUnavailable:
            return self.backend.acquire(name, claim, also)  # Perhaps only the reply was lost.

    def _forget(self, name: Name, owner: str) -> None:
        """As `drop`, for the renewer's thread, which must not wait for a broker."""
        self._unhurried.release(name, owner, keep_hold=False)


def _release(
    backend: Backend, grant: HeldLease, on_contest: Callable[[], None] | None, contested: bool
) -> tuple[bool, bool]:
    if on_contest:
        if not contested:
            held, waiting, kept = backend.release(grant.name, grant.owner, unless_contested=True)
            if not kept:
                return held, waiting
        on_contest()
    return backend.release(grant.name, grant.owner)[:2]


def _mine_among(key: str, holders: Sequence[Tenure]) -> HeldLease | None:
    """A grant of this thread in the same store, reached through another spelling of its URL."""
    owners = {tenure.owner for tenure in holders}
    held = current_scope().grants.values()
    return next((g for g in held if g.name.key == key and g.owner in owners), None)
