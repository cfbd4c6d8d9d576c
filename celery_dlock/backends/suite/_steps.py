"""The tests of steps."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_dlock.backends._contract import UNLIMITED, Claim, Name
from celery_dlock.backends._step import (
    Alone,
    Batch,
    Change,
    Delete,
    First,
    Has,
    Lacks,
    Load,
    Notify,
    Put,
    Read,
    Row,
    Spend,
    Step,
    micros,
)
from celery_dlock.backends._stepping import StepBackend
from celery_dlock.backends.suite._random_steps import compare_random_steps
from celery_dlock.backends.suite._shared import AWKWARD, KEY, LONG, Fixtures, until

_LINE = Name(KEY.key, "@line")
_INDEX = Name("", "@index")
_LONG = micros(LONG)


def _change(backend: StepBackend, *changes: Change) -> int:
    return backend.apply(Step([Batch((), changes)])).stamps[0]


def _rows(backend: StepBackend, name: Name, count: int = UNLIMITED, skip: int = 0) -> Sequence[Row]:
    (found,) = backend.apply(Step(reads=[Read(name, count=count, skip=skip)])).found
    assert found is not None
    return found.rows


def _load(backend: StepBackend, name: Name) -> int:
    (found,) = backend.apply(Step(reads=[Read(name)])).found
    assert found is not None
    return found.load


def _entry(name: Name, id: str, data: str = "") -> Put:
    return Put(name, id, "", data, 0, "stamp")


def _duration(sleep: Callable[[float], object], seconds: float) -> float:
    started = time.monotonic()
    sleep(seconds)
    return time.monotonic() - started


class StepSuite(Fixtures):
    """The contract of a `StepBackend`."""

    def test_the_short_way_does_what_its_step_does(self, backend: StepBackend) -> None:
        put = Alone(KEY, "id", "owner", [_LINE], "data", _LONG)
        delete = Alone(KEY, "id", "owner", [_LINE])
        assert isinstance(stamp := backend.apply_alone(put), int)
        (row,) = _rows(backend, KEY)
        assert (*row[:5], row.stamp, row.renewed) == ("id", "owner", "data", 1, 0, stamp, False)
        assert row.at - row.since >= _LONG
        assert list(backend.names()) == [(KEY, 1)]
        for refused in put._replace(id="other"), delete._replace(owner="other"):
            assert not isinstance(reply := backend.apply_alone(refused), int)
            assert [list(each.rows) for each in reply.found if each] == [[row], []]
        _change(backend, _entry(_LINE, "waiter"))
        assert not isinstance(backend.apply_alone(delete), int)
        _change(backend, Delete(_LINE, "waiter"))
        assert isinstance(backend.apply_alone(delete), int)
        assert (len(_rows(backend, KEY)), _load(backend, KEY)) == (0, 0)
        assert isinstance(later := backend.apply_alone(put._replace(micros=1000)), int)
        assert later > stamp
        until(lambda: not _rows(backend, KEY))
        assert not isinstance(backend.apply_alone(delete), int)

    def test_the_short_way_passes_an_ended_row_and_spares_a_weightless_one(
        self, backend: StepBackend
    ) -> None:
        put = Alone(KEY, "id", "owner", [_LINE], "data", _LONG)
        assert isinstance(backend.apply_alone(put._replace(id="brief", micros=1)), int)
        until(lambda: isinstance(backend.apply_alone(put), int))
        _change(backend, Put(KEY, "other", "", "", _LONG, weight=0))
        assert isinstance(backend.apply_alone(put._replace(data="", micros=0)), int)
        assert [row.id for row in _rows(backend, KEY)] == ["other"]

    def test_random_steps_have_their_exact_meaning(self, backend: StepBackend) -> None:
        compare_random_steps(backend, seed=0, count=150)

    def test_a_batch_is_applied_whole_or_not_at_all(self, backend: StepBackend) -> None:
        other = Name("other")
        both = [Put(name, "a", "x", "", _LONG) for name in (KEY, other)]
        reply = backend.apply(
            Step(
                [
                    Batch([Lacks(KEY, "a"), Has(other, "a")], [_entry(_LINE, "never")]),
                    Batch([Load(KEY, 0, 0), First(_LINE, "")], both),
                    Batch([Has(other, "a", "x")], [Delete(KEY, "a", "x")]),
                    Batch([Has(other, "a", "y")], [Delete(other, "a")]),
                ],
                [Read(KEY, when=-1), Read(other, when=2), Read(_LINE), Read(KEY, when=4)],
            )
        )
        assert [bool(stamp) for stamp in reply.stamps] == [False, True, True, False]
        assert [found and found.load for found in reply.found] == [0, 1, 0, None]
        assert abs(reply.now / 1e6 - time.time()) < 30

    def test_entries_come_back_whole_in_order_of_arrival(self, backend: StepBackend) -> None:
        data = "".join(map(chr, range(128))) * 2048
        for id in "cab":
            _change(backend, _entry(_LINE, id, data + id))
        assert [row.data for row in _rows(backend, _LINE, 2)] == [data + "c", data + "a"]
        assert [row.id for row in _rows(backend, _LINE, skip=1)] == ["a", "b"]
        assert _load(backend, _LINE) == 3

    def test_stamps_rise_though_nothing_is_left_of_the_key(self, backend: StepBackend) -> None:
        batches = [Batch((), [Put(KEY, "a", "", "", _LONG)]), Batch((), [Delete(KEY, "a")])] * 5
        stamps = [0]
        for _ in range(5):
            stamps += backend.apply(Step(batches)).stamps
            backend.purge()
        assert [*stamps, 2**53] == sorted({*stamps, 2**53})

    def test_only_a_record_loses_its_rows_with_time(self, backend: StepBackend) -> None:
        brief = micros(backend.min_ttl)
        ending = [Put(name, "a", "", "", brief, weight=5) for name in (KEY, _LINE, Name("gone"))]
        _change(backend, *ending, Put(KEY, "b", "", "", _LONG, weight=2), Spend(KEY, 7, 0, brief))
        until(lambda: _load(backend, KEY) == 2)
        backend.purge()
        assert dict(backend.names()) == {KEY: 2, _LINE: 5}

    def test_purge_finds_a_record_whose_longest_row_was_deleted(self, backend: StepBackend) -> None:
        def is_purged() -> bool:
            backend.purge()
            return not any(backend.names())

        _change(backend, Put(KEY, "long", "", "", 100 * _LONG))
        _change(backend, Put(KEY, "brief", "", "", micros(backend.min_ttl)))
        _change(backend, Delete(KEY, "long"))
        until(is_purged)

    def test_racing_steps_take_two_keys_or_neither(self, backend: StepBackend) -> None:
        def race(number: int) -> bool:
            names = [KEY, Name("other")][:: 1 if number % 2 else -1]
            guards = [Load(name, 0, 2) for name in names]
            puts = [Put(name, str(number), "", "", _LONG) for name in names]
            return bool(backend.apply(Step([Batch(guards, puts)])).stamps[0])

        with ThreadPoolExecutor(6) as threads:
            assert sum(threads.map(race, range(18))) == 3
        first, second = ({row.id for row in _rows(backend, x)} for x in (KEY, Name("other")))
        assert first == second

    def test_racing_clients_lose_no_entry(self, backend: StepBackend) -> None:
        def add_two_and_delete_one(number: int) -> None:
            for id in f"a{number:02}", f"b{number:02}":
                _change(backend, _entry(_LINE, id), _entry(_INDEX, id))
            _change(backend, *(Delete(name, f"a{number:02}") for name in (_LINE, _INDEX)))

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(add_two_and_delete_one, range(12)))
        for name in _LINE, _INDEX:
            assert sorted(x.id for x in _rows(backend, name)) == [f"b{x:02}" for x in range(12)]
        assert (_load(backend, _LINE), _load(backend, _INDEX)) == (12, 0)

    def test_only_names_with_rows_are_listed(self, backend: StepBackend) -> None:
        lines = {Name(key, "@line"): 1 for key in AWKWARD}
        notes = {Name("job", "note"): 1, Name("job", "note.1"): 1}
        records = {**notes, Name("job", "notes"): 1, KEY: 1}
        for name in *lines, *records, _INDEX:
            _change(backend, Put(name, "a", "", "", _LONG))
        assert dict(backend.names()) == lines | records
        assert dict(backend.names(["note"])) == notes
        assert dict(backend.names(["@line", "lock"])) == lines | {KEY: 1}
        for name in *lines, *records:
            _change(backend, Delete(name, "a"))
        backend.purge()
        assert list(backend.names()) == []

    def test_rows_that_weigh_nothing_together_are_kept(self, backend: StepBackend) -> None:
        _change(backend, *(Put(KEY, str(x), "", "", _LONG, weight=x) for x in (2**51, -(2**51))))
        backend.purge()
        assert dict(backend.names()) == {KEY: 0}
        assert len(_rows(backend, KEY)) == 2

    def test_a_new_holder_is_told_of_the_others(self, backend: StepBackend) -> None:
        answers = [backend.acquire(KEY, Claim(owner, LONG, limit=3)) for owner in "abc"]
        assert [[x.owner for x in answer.holders] for answer in answers] == [[], ["a"], ["a", "b"]]

    def test_a_notification_ends_a_sleep(self, backend: StepBackend) -> None:
        if not backend.capabilities.wake_ups:
            pytest.skip("the store does not declare wake_ups")
        _change(backend, Notify("b"))  # No one listens.
        with backend.listen("a") as sleep, ThreadPoolExecutor(1) as thread:
            _change(backend, Notify("a"))
            assert _duration(sleep, LONG) < LONG / 2
            for _ in range(2):
                until(lambda: _duration(sleep, 0.1) > 0.04)
                slept = thread.submit(_duration, sleep, LONG)
                _change(backend, Notify("a"))
                assert slept.result() < LONG / 2
