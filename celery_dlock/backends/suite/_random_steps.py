"""Random steps, each compared with what ``_rows.py`` makes of it at the store's own time."""

import random
from collections import defaultdict
from collections.abc import Callable

from celery_dlock.backends._contract import UNLIMITED, Name
from celery_dlock.backends._memory import SortedRows
from celery_dlock.backends._rows import carry_out, find, is_wanted
from celery_dlock.backends._step import (
    Batch,
    Change,
    Delete,
    EndsWithin,
    Extend,
    First,
    Guard,
    Has,
    Lacks,
    Load,
    Notify,
    Push,
    Put,
    Read,
    Reply,
    Spend,
    Step,
    is_index,
    is_list,
)
from celery_dlock.backends._stepping import StepBackend

_RECORDS = [Name("a"), Name("a", "note.1"), Name("b")]
_LISTS = [Name("a", "@line"), Name("b", "@line"), Name("", "@index")]
_IDS = ["a", "A", "a ", "a'\\%", "b", "~" * 255]
_OWNERS = ["", "x", "X", "x y "]
_DATA = ["", "plain", "".join(map(chr, range(128))), "long\0" * 400]
_HOUR = 3_600_000_000
_SPANS = [0, 2_000, 30_000, _HOUR, _HOUR, 2 * _HOUR, 876_000 * _HOUR]
_WEIGHTS = [1, 1, 1, 0, -1, 3, 2**48]


def compare_random_steps(
    backend: StepBackend,
    seed: int,
    count: int,
    timed: Callable[[Step, int], Step] = lambda step, _: step,
) -> None:
    """The store must be empty. ``timed`` gives a step as a store with a coarse clock takes it."""
    steps, model = _Steps(seed), _Model()
    for _ in range(count):
        step = steps.step()
        reply = backend.apply(step)
        model.check(timed(step, reply.now), reply)
        if steps.random.random() < 0.02:
            backend.purge()
    everything = Step(reads=[Read(name, count=UNLIMITED) for name in _RECORDS + _LISTS])
    model.check(everything, backend.apply(everything))


class _Model:
    def __init__(self) -> None:
        self._rows: dict[Name, SortedRows] = defaultdict(SortedRows)
        self._stamps: dict[str, int] = defaultdict(int)

    def check(self, step: Step, reply: Reply) -> None:
        def rows_of(name: Name) -> SortedRows:
            if not is_list(name):
                self._rows[name].end_until(reply.now)
            return self._rows[name]

        for batch, stamp in zip(step.batches, reply.stamps, strict=True):
            alone = Step([batch])
            applies = carry_out(alone, rows_of, reply.now, stamp or 1).stamps[0]
            assert bool(stamp) == bool(applies), f"{batch} in {step}"
            for key in {name.key for name in alone.names() if stamp and not is_index(name)}:
                assert stamp > self._stamps[key], f"{batch} in {step}"
                self._stamps[key] = stamp
        for read, found in zip(step.reads, reply.found, strict=True):
            wanted = find(read, rows_of(read.name)) if is_wanted(read, reply.stamps) else None
            got, expected = (x and (x.load, list(x.rows)) for x in (found, wanted))
            assert got == expected, f"{read} in {step} gave {got}, not {expected}"


class _Steps:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)

    def step(self) -> Step:
        between = self.random.randint
        batches = [
            Batch(
                [self._guard() for _ in range(between(0, 2))],
                [self._change() for _ in range(between(0, 4))],
            )
            for _ in range(between(0, 3))
        ]
        return Step(batches, [self._read(len(batches)) for _ in range(between(0, 4))])

    def _guard(self) -> Guard:
        pick = self.random.choice
        name, id = pick(_RECORDS + _LISTS), pick(_IDS)
        guards: list[Guard] = [
            Has(name, id, pick(_OWNERS)),
            Lacks(name, id),
            Load(pick(_RECORDS + _LISTS[:2]), pick([-9, 0, 1]), pick([0, 2, 2**52])),
            First(pick(_LISTS), pick(["", id]), pick([0, 0, 1, 4])),
            EndsWithin(pick(_RECORDS), id, pick(_SPANS)),
        ]
        return pick(guards)

    def _change(self) -> Change:
        pick = self.random.choice
        record, line, id, owner = pick(_RECORDS), pick(_LISTS), pick(_IDS), pick(_OWNERS)
        data, span, weight = pick(_DATA), pick(_SPANS), pick(_WEIGHTS)
        entry = Put(line, id, owner, data, pick([-5, 0, 7]), "zero", weight, pick([0, 0, -2, 10]))
        changes: list[Change] = [
            *[Put(record, id, owner, data, span, weight=weight)] * 2,
            entry,
            entry._replace(base="stamp") if pick([True, False]) else entry._replace(base="now"),
            *[Delete(pick([record, line]), id, pick(["", owner]))] * 5,
            Extend(record, id, owner, span, pick([True, False])),
            Push(record, id, data, min(span, _HOUR), pick([0, -1_000, 5_000])),
            Spend(record, pick([1, 5]), pick([0, 20_000]), pick([1_000, 50_000])),
            Notify(id),
        ]
        return pick(changes)

    def _read(self, batches: int) -> Read:
        pick = self.random.choice
        name, when = pick(_RECORDS + _LISTS), self.random.randint(-batches, batches)
        if pick([True, False, False]):
            return Read(name, pick(_IDS), when=when)
        return Read(name, count=pick([0, 1, 3, UNLIMITED]), skip=pick([0, 0, 1, 3]), when=when)
