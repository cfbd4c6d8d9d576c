"""The base of the stores that have a waitlist. Such a store carries out steps, and little else."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import islice

from celery_dlock.backends import _leases as leases
from celery_dlock.backends._contract import (
    UNLIMITED,
    Answer,
    Backend,
    Capabilities,
    Claim,
    Name,
    Released,
    Tenure,
)
from celery_dlock.backends._damage import Damage
from celery_dlock.backends._old_records import OldRecords, StillOld
from celery_dlock.backends._step import (
    Alone,
    Batch,
    Extend,
    Guard,
    Has,
    Lacks,
    Load,
    Read,
    Reply,
    Step,
    is_list,
    micros,
)
from celery_dlock.backends._version1 import OldData, OldRecord

#: How many of the holders a refusal names.
_NAMED = 16
_NAMES_PER_STEP = 200


class StepBackend(Backend):
    """A subclass writes `_apply` and `names`. ``_step.py`` says what a step means."""

    #: The size in bytes of the largest message that it can park.
    largest_message = 16 * 1024 * 1024
    #: The most keys and needs that one call may have, if a batch can hold only so much.
    most_needs = UNLIMITED
    #: Set it if the store carries out `Notify`, and has `listen`.
    wake_ups = False
    #: Set it if release 0.1 or 0.2 has known the store.
    old: OldData | None = None

    def __init__(self, url: str, prefix: str, *, timeout: object = 2.0) -> None:
        super().__init__(url, prefix, timeout=timeout)
        self._damage = Damage(url)
        self._old_records = OldRecords(self)

    @abstractmethod
    def _apply(self, step: Step) -> Reply:
        """One attempt. If it raises `BackendUnavailable`, the step may have been applied."""

    @abstractmethod
    def names(self, families: Collection[str] | None = None) -> Iterator[tuple[Name, int]]:
        """Each name with rows, and its load. A name whose rows have ended may be among them.

        Its cost does not grow with the names of other families. Indexes are left out.
        """

    def listen(self, id: str) -> AbstractContextManager[Callable[[float], object]]:
        """Gives a function that sleeps for at most so many seconds, until the id is notified.

        A notification that comes anywhere inside the ``with`` block ends the next sleep.
        A sleep may also end early for no reason, or raise `BackendUnavailable`.
        """
        raise NotImplementedError

    @property
    def capabilities(self) -> Capabilities:
        return replace(super().capabilities, waitlist=True, wake_ups=self.wake_ups)

    def apply(self, step: Step) -> Reply:
        """Carry the step out, in one request."""
        try:
            return self._apply(step)
        except OldRecord as record:
            return self._old_records.apply(step, record)

    def apply_alone(self, alone: Alone) -> int | Reply:
        """The stamp, or else the reply."""
        reply = self.apply(alone.step)
        return reply.stamps[0] or reply

    def acquire(self, name: Name, claim: Claim, also: str = "") -> Answer:
        owner = leases.as_stored(claim.owner)
        id, extend = leases.id_of(owner), _extension(name, owner, claim.ttl, renews=False)
        reads = [Read(name, id, when=1), Read(name, count=_NAMED)]
        reads += [Read(Name(name.key, also), count=UNLIMITED)] if also else []
        try:
            reply = self._apply_to(name, Step([extend, *_claiming(name, claim, owner)], reads))
        except StillOld:
            answer = self._old_records.acquire(name, claim)
            if answer is None:
                return self.acquire(name, claim, also)
            return answer._replace(also=self.inspect(Name(name.key, also))) if also else answer
        mine, *rest = (found.rows if found else () for found in reply.found)
        holders, second = leases.tenures(rest[0], reply.now), rest[1] if also else ()
        fence = mine[0].stamp if mine else max(reply.stamps) or None
        holders = [each for each in holders if not (fence and each.owner == owner)]
        return Answer(fence, holders, bool(mine), leases.tenures(second, reply.now))

    def renew(
        self, leases: Sequence[tuple[Name, str, float]], hurry: float
    ) -> Sequence[bool | None]:
        return self._damage.read_batch(lambda some: self._renew(some, hurry), leases, None)

    def release(
        self, name: Name, owner: str, *, keep_hold: bool = True, unless_contested: bool = False
    ) -> Released:
        stored = leases.as_stored(owner)
        look = Batch([Has(name, leases.id_of(stored), stored)])
        end = Batch((), leases.delete(name, stored, keep_hold=keep_hold))
        try:
            return Released(bool(self._apply_to(name, Step([look, end])).stamps[0]))
        except StillOld:
            released = self._old_records.release(name, owner, keep_hold)
            return released or self.release(name, owner, keep_hold=keep_hold)

    def inspect(self, name: Name) -> list[Tenure]:
        return self._inspect([name])[0]

    def scan(self, families: Collection[str] | None = None) -> Iterator[tuple[Name, list[Tenure]]]:
        old = self._old_records.names(families)
        records = (name for name, _ in self.names(families) if not (is_list(name) or name in old))
        for names in (iter(old), records):
            while some := list(islice(names, _NAMES_PER_STEP)):
                found = self._damage.read_batch(self._inspect, some, list[Tenure]())
                yield from ((name, each) for name, each in zip(some, found, strict=True) if each)

    def _apply_soon(self, step: Step, hurry: float) -> Reply:
        """For a renewal, whose answer is of little use after ``hurry`` seconds."""
        return self._apply(step)

    def _apply_to(self, name: Name, step: Step) -> Reply:
        """Raises `StillOld` if the name has an old record that is to stay for now."""
        try:
            return self._apply(step)
        except OldRecord as record:
            return self._old_records.apply(step, record, unless_old=name)

    def _inspect(self, names: Sequence[Name]) -> list[list[Tenure]]:
        reply = self.apply(Step(reads=[Read(name, count=UNLIMITED) for name in names]))
        return [leases.tenures(found.rows, reply.now) for found in reply.found if found]

    def _renew(self, some: Sequence[tuple[Name, str, float]], hurry: float) -> list[bool | None]:
        batches = [_extension(name, leases.as_stored(owner), ttl) for name, owner, ttl in some]
        try:
            return [bool(stamp) for stamp in self._apply_soon(Step(batches), hurry).stamps]
        except OldRecord:
            return [self._renew_one(*lease) for lease in some]

    def _renew_one(self, name: Name, owner: str, ttl: float) -> bool:
        step = Step([_extension(name, leases.as_stored(owner), ttl)])
        try:
            return bool(self._apply_to(name, step).stamps[0])
        except StillOld:
            return self._old_records.renew(name, owner, ttl)


def _extension(name: Name, owner: str, ttl: float, *, renews: bool = True) -> Batch:
    id = leases.id_of(owner)
    return Batch([Has(name, id, owner)], [Extend(name, id, owner, micros(ttl), renews)])


def _claiming(name: Name, claim: Claim, owner: str) -> list[Batch]:
    """The first of these that applies acquires the lease."""
    put = leases.put(name, owner, claim.info, claim.ttl, claim.hold, claim.weight)
    ended = leases.delete(name, leases.as_stored(claim.replacing)) if claim.replacing else []

    def with_room(beside: Sequence[Guard]) -> Batch:
        room = [Load(name, 0, claim.limit - 1 + len(beside))] if claim.limit < UNLIMITED else []
        return Batch([Lacks(name, leases.id_of(owner)), *beside, *room], [*ended, *put])

    theirs = [Has(*each) for each in ended]
    cases = [[], theirs[:1], theirs[1:], theirs] if theirs else [[]]
    return [with_room(beside) for beside in cases]
