"""Tries a step until no other comes in between, and cuts one that no transaction can hold."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from itertools import islice
from typing import TypeVar
from weakref import WeakValueDictionary

from celery_dlock.backends._connections import sharer
from celery_dlock.backends._contract import LOCK, Name
from celery_dlock.backends._damage import UnreadableRecord
from celery_dlock.backends._nodes.attempt import Attempt
from celery_dlock.backends._nodes.commit import TooLarge, commit
from celery_dlock.backends._nodes.old import REFUSED, record_in
from celery_dlock.backends._nodes.purge import Purge
from celery_dlock.backends._nodes.store import Conflict, Node, Nodes, unpack
from celery_dlock.backends._nodes.turns import Turn, Unfinished
from celery_dlock.backends._record import load_name
from celery_dlock.backends._renewing import is_between_renewals
from celery_dlock.backends._rows import carry_out, is_wanted, notified
from celery_dlock.backends._step import Delete, Notify, Read, Reply, Row, Step, is_index, is_list
from celery_dlock.backends._stepping import StepBackend
from celery_dlock.backends._swap import digest
from celery_dlock.backends._version1 import OldRecord
from celery_dlock.backends._wake_ups import Sleep, WakeUps
from celery_dlock.errors import BackendUnavailable, ConfigurationError

T = TypeVar("T")

#: A notification is a write to one of these nodes. So they take no more room as time goes on, and
#: a listener is sometimes woken for another.
TOPICS = [f"{number:02x}" for number in range(64)]
#: About how many writes of a transaction go to deleting ended rows: in a step, and in a purge.
_TIDYING, _PURGING = 24, 36


class NodeBackend(StepBackend):
    wake_ups = True

    def _open(self, nodes: Nodes) -> None:
        """A subclass calls this once it has its client."""
        self._nodes = nodes
        self._pages: dict[str, bytes] = {}
        self._in_use = WeakValueDictionary[tuple[object, str, bool], threading.Semaphore]()
        self._last_stamp = 0
        self._wake_ups = WakeUps(nodes.subscribe)
        self._purge = Purge(nodes, self._damage, self._tidy)

    def names(self, families: Collection[str] | None = None) -> Iterator[tuple[Name, int]]:
        folders = ["v2/names"] if families is None else [f"v2/names/{x}" for x in set(families)]
        for folder in folders:
            paths = self._nodes.leaves(folder, 3 if families is None else 2)
            while some := list(islice(paths, 200)):
                nodes = zip(some, self._nodes.read(some), strict=True)
                names = [name for path, node in nodes if (name := self._name_in(path, node))]
                loads = self._damage.read_batch(self._loads, names, None) if names else []
                yield from ((x, n) for x, n in zip(names, loads, strict=True) if n is not None)

    def listen(self, id: str) -> AbstractContextManager[Sleep]:
        return self._wake_ups.listen(_topic_of(id))

    def purge(self) -> None:
        self._purge.run()

    def _apply(self, step: Step) -> Reply:
        return self._apply_whole_or_cut(step, urgent=False)

    def _apply_soon(self, step: Step, hurry: float) -> Reply:
        return self._apply_whole_or_cut(step, urgent=True)

    def _apply_whole_or_cut(self, step: Step, *, urgent: bool, first: bool = True) -> Reply:
        keys = sorted({name.key for name in step.names() if not is_index(name)})
        is_divisible = len(step.batches) + len(step.reads) > 1
        if len(keys) <= self._nodes.most_writes // 3 or not is_divisible:
            with suppress(TooLarge), ExitStack() as stack:
                may_wait = step.batches and not (urgent or is_between_renewals())
                releases = _releases(step)
                for key in keys if may_wait else ():
                    self._wait_for_other_threads(key, releases, stack)
                turn = Turn(self, self._nodes, keys, urgent=urgent, releases=releases)
                return turn.repeat(partial(self._try, step))
        if not is_divisible:
            raise ConfigurationError(
                f"one transaction of {self!r} can't hold this change of {len(keys)} keys "
                f"(such as {keys[:3]}). Give the call fewer keys or a smaller message"
            )
        if first:
            self._refuse_old_records(step)
        return self._cut(step, partial(self._apply_part, urgent=urgent))

    def _cut(self, step: Step, apply: Callable[[Step], Reply]) -> Reply:
        batches, reads = step
        replies = [apply(Step(half)) for half in _halves(batches)]
        stamps = [stamp for reply in replies for stamp in reply.stamps]
        made = [read._replace(when=0) for read in reads if is_wanted(read, stamps)]
        replies += [apply(Step((), half)) for half in _halves(made)]
        found = (each for reply in replies for each in reply.found)
        answers = [next(found) if is_wanted(read, stamps) else None for read in reads]
        return Reply(max(reply.now for reply in replies), stamps, answers)

    def _apply_part(self, part: Step, *, urgent: bool) -> Reply:
        try:
            return self._apply_whole_or_cut(part, urgent=urgent, first=False)
        except OldRecord as record:  # The caller would repeat the parts before this one.
            return self._old_records.apply(part, record)

    def _refuse_old_records(self, step: Step) -> None:
        records = [name for name in dict.fromkeys(step.names()) if not is_list(name)]
        nodes, now = self._nodes.read_with_time(list(map(self._nodes.old_path, records)))
        for name, node in zip(records, nodes, strict=True):
            if node and (old := record_in(self._nodes, self._damage, node, now, name)):
                raise old

    def _wait_for_other_threads(self, key: str, releases: bool, stack: ExitStack) -> None:
        """They would only make each other try again. A release waits only for other releases."""
        mutex = self._in_use.setdefault((sharer(), key, releases), threading.Semaphore())
        if mutex.acquire(timeout=self.timeout):
            stack.callback(mutex.release)

    def _try(self, step: Step, turn: Turn) -> Reply:
        parts = [each for batch in step.batches for each in (*batch.guards, *batch.changes)]
        named = [each for each in (*parts, *step.reads) if not isinstance(each, Notify)]
        wanted = [(each.name, getattr(each, "id", "")) for each in named]
        attempt = self._begin(wanted, turn, writes=bool(step.batches))
        for old in attempt.old_records():
            raise old
        attempt.gather()
        self._finish_tidying(attempt, _TIDYING)
        first = max(attempt.stamp + 1, attempt.now, self._least_stamp(attempt))
        reply = carry_out(self._timed(step, attempt.now), attempt.rows_of, attempt.now, first)
        found = attempt.with_data([read.name for read in step.reads], reply.found)
        applied = Step([x for x, stamp in zip(step.batches, reply.stamps, strict=True) if stamp])
        attempt.stamp = max([attempt.stamp, *reply.stamps])
        writes = attempt.writes({name.key for name in applied.names() if not is_index(name)})
        commit(self._nodes, writes, can_be_cut=len(step.batches) > 1)
        self._last_stamp = attempt.stamp or self._last_stamp
        if topics := set(map(_topic_of, notified(step, reply))):
            with suppress(BackendUnavailable):  # The step was applied, and a sleep ends anyway.
                self._nodes.notify(topics)
        return reply._replace(found=found)

    def _timed(self, step: Step, now: int) -> Step:
        """A store with a coarse clock makes the step's leases last longer."""
        return step

    def _least_stamp(self, attempt: Attempt) -> int:
        """Stamps of different keys rise too, even while a clock of whole seconds stands still."""
        return self._last_stamp + 1 if self._last_stamp < attempt.now + 1_000_000 else 0

    def _begin(
        self, wanted: Sequence[tuple[Name, str]], turn: Turn, *, writes: bool = True
    ) -> Attempt:
        attempt = Attempt(self._nodes, self._damage, self._pages, dict.fromkeys(wanted), turn.paths)
        turn.heed(attempt.claims, attempt.clock, writes=writes)
        if attempt.is_torn:
            raise Conflict
        return attempt

    def _finish_tidying(self, attempt: Attempt, most_writes: int) -> None:
        if not attempt.tidy(most_writes):
            commit(self._nodes, attempt.writes())
            raise Unfinished

    def _tidy(self, keys: Sequence[str]) -> None:
        def once(turn: Turn) -> None:
            attempt = self._begin([(Name(key), "") for key in keys], turn)
            attempt.review()
            self._finish_tidying(attempt, _PURGING)
            commit(self._nodes, attempt.writes(keys))

        try:
            Turn(self, self._nodes, keys).repeat(once)
        except (UnreadableRecord, TooLarge) as error:
            if len(keys) > 1:
                for half in _halves(keys):
                    self._tidy(half)
            elif isinstance(error, UnreadableRecord):
                self._damage.log(error)

    def _convert(self, record: OldRecord, rows: Sequence[Row]) -> None:
        name, node = record.name, record.version
        assert isinstance(node, Node)

        def once(turn: Turn) -> None:
            attempt = self._begin([(name, "")], turn)
            if [old.version for old in attempt.old_records()] != [node]:
                return
            for row in rows:
                attempt.rows_of(name).put(row)
            attempt.stamp = max([attempt.stamp, *(row.stamp for row in rows)])
            replaced = self._nodes.old_replaced(name, node, REFUSED if rows else None)
            commit(self._nodes, [*replaced, *attempt.writes(replaced=name)])

        Turn(self, self._nodes, [name.key]).repeat(once)

    def _loads(self, names: Sequence[Name]) -> list[int | None]:
        return [each and each.load for each in self.apply(Step((), list(map(Read, names)))).found]

    def _name_in(self, path: str, node: Node | None) -> Name | None:
        try:
            return load_name(unpack(node.value)) if node else None
        except ValueError as error:
            self._damage.log(self._damage.error("a key", f"{error} ({path})"))
            return None


def _releases(step: Step) -> bool:
    changes = (change for batch in step.batches for change in batch.changes)
    return any(isinstance(x, Delete) and x.name.facet == LOCK for x in changes)


def _topic_of(id: str) -> str:
    return TOPICS[int(digest(id), 16) % len(TOPICS)]


def _halves(items: Sequence[T]) -> list[Sequence[T]]:
    return [half for half in (items[: len(items) // 2], items[len(items) // 2 :]) if half]
