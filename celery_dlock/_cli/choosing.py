"""Picks the waiting calls that a command is to change, and reads each again just before."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from celery_dlock._admin.facts import Waiting
from celery_dlock._admin.lists import keys_of
from celery_dlock._admin.survey import Survey, matching
from celery_dlock._admission import state
from celery_dlock._admission.waiter import Waiter, waiter_in
from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._core import markers
from celery_dlock._core.header import Header
from celery_dlock._core.holders import info_of
from celery_dlock._process.store import Store
from celery_dlock.backends import Name
from celery_dlock.backends import _leases as leases
from celery_dlock.backends._step import Guard, Has, Lacks, Load, Read


class Choice(NamedTuple):
    """``None`` stands for any."""

    pattern: str | None = None
    queue: str | None = None
    task: str | None = None

    def among(self, survey: Survey) -> list[Waiting]:
        """Oldest first."""
        found = [who for who in survey.lists.everyone if who.stored and self.fits(who.stored)]
        keys = set(self.keys({key for who in found for key in keys_of(who)}))
        found = [x for x in found if self.pattern is None or keys.intersection(keys_of(x))]
        return sorted(map(survey.as_of_now, found), key=lambda x: x.stored.rank if x.stored else 0)

    def fits(self, waiter: Waiter) -> bool:
        return self.queue in (None, waiter.queue) and self.task in (None, waiter.task_name)

    def keys(self, keys: Iterable[str]) -> list[str]:
        return matching("*" if self.pattern is None else self.pattern, keys)


class Unstarted(NamedTuple):
    """A waiter whose body has not started."""

    waiter: Waiter
    packed: bytes
    #: They hold for as long as that is so.
    guards: list[Guard]

    @property
    def message(self) -> StoredMessage:
        """Raises `ValueError` if it is damaged."""
        return StoredMessage.unpack(self.packed)

    @property
    def is_sent(self) -> bool:
        """Whether its message may be in the broker too."""
        waiter = self.waiter
        return bool(waiter.turn or waiter.reason or waiter.misses)

    @property
    def marker(self) -> Name:
        header = Header.read(self.message.headers, self.waiter.task_id)
        return markers.name_of(self.waiter.home.key, self.waiter.tag, header.sending)


def read_again(store: Store, waiters: Sequence[Waiter]) -> state.View:
    reads = [read for known in waiters for read in _reads_of(known)]
    reads += dict.fromkeys(Read(known.home, count=state.DEPTH) for known in waiters)
    return store.gate.lines.link.ask(reads=reads)[1]


def unstarted_in(view: state.View, known: Waiter) -> Unstarted | None:
    """``None`` if it has gone, or a worker has it. Raises `ValueError` if that can't be told."""
    home, tag = known.home, known.tag
    row, message, lease = (view[read.name].get(read.id) for read in _reads_of(known))
    if not (waiter := waiter_in(row) if row else None):
        return None
    if lease and (waiter.handed or lease.owner != waiter.turn):
        return None
    guards: list[Guard] = [Has(home, tag, waiter.turn) if lease else Lacks(home, tag)]
    guards += _not_collected(waiter, view) if waiter.items else []
    return Unstarted(waiter, message.data.encode() if message else b"", guards)


def _reads_of(waiter: Waiter) -> list[Read]:
    entry = [Read(name(waiter), waiter.id) for name in (state.roster_of, state.messages_of)]
    return [*entry, Read(waiter.home, waiter.tag)]


def _not_collected(waiter: Waiter, view: state.View) -> list[Guard]:
    """A call stays in line while a run that has collected it goes on."""
    home, seen = waiter.home, view[waiter.home]
    for info in map(info_of, leases.tenures(seen.rows, view.now)):
        if info.get("task") == waiter.task_name and info.get("handed", True):
            raise ValueError(f"a run may have collected it. Pause key {home.key}, and try again")
    return [Load(home, seen.load, seen.load), *(Has(home, x.id, x.owner) for x in seen.rows)]
