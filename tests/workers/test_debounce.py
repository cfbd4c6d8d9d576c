"""One run once the calls have stopped."""

import itertools
import time

import pytest

from celery_dlock import TaskSkipped
from celery_dlock._admission.changes import restated, scheduled
from celery_dlock.backends._step import Batch, Step
from tests.support.lab import outcome, value
from tests.support.lines import stored
from tests.support.waiting import until

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def broker():
    return None


def test_fifty_edits_give_one_run_with_the_last(lab, name):
    edits = [lab.t.debounced.delay(name, number) for number in range(49)]
    sent = time.monotonic()
    assert value(lab.t.debounced.delay(name, "last")) == "last"
    assert lab.seen(name)["at"] - sent >= 2
    for state, error in map(outcome, edits):
        assert (state, type(error)) == ("REVOKED", TaskSkipped)
    assert lab.labels(name) == ["last"]
    lab.logged(edits[0], "was skipped: a later call waits")


def test_a_stream_that_never_pauses_runs_by_the_maximum(lab, name):
    task, sent, began = lab.t.debounced_at_most, [], time.monotonic()

    def edit():
        sent.append(task.delay(name, len(sent)))
        time.sleep(0.05)
        return len(lab.labels(name)) >= 2

    until(edit)
    assert value(task.delay(name, "last")) == "last"
    starts = [began, *(line["at"] for line in lab.history(name, "start"))]
    assert min(b - a for a, b in itertools.pairwise(starts)) >= 2
    until(lambda: not stored(lab.backend))


def test_a_call_during_a_run_gets_a_later_run(lab, name):
    lab.hold(lab.t.debounced, name)
    edits = [lab.t.debounced.delay(name, label) for label in "ab"]
    assert outcome(edits[0])[0] == "REVOKED"
    lab.open(name)
    assert value(edits[1]) == "b"
    assert lab.labels(name) == ["holder", "b"]


def test_a_retry_is_not_debounced(lab, name):
    # With no countdown, Celery may store the first attempt's RETRY over the final result.
    result = lab.t.debounced_at_most.delay(name, "again", how="retry_later", seconds=1)
    assert value(result) == "again"
    assert (
        lab.logs().count(
            f"[{result.id}] parked: key {lab.t.debounced_at_most.keys_for(name)[0]!r} is debounced"
        )
        == 1
    )


def test_no_slot_is_held_and_the_last_edit_outlives_its_worker(redis_lab, name):
    lab = redis_lab()
    first = lab.start(slots=1)
    edits = [lab.t.debounced_long.delay(name, label) for label in "abc"]
    assert value(lab.t.echo.delay("between")) == "between"
    assert outcome(edits[1])[0] == "REVOKED"
    first.kill()
    assert lab.labels(name) == []
    (waiter,) = (x for x in stored(lab.backend) if x.task_id == edits[-1].id)
    due = waiter._replace(not_before=0)  # As if the ten minutes had passed.
    lab.backend.apply(Step([Batch((), [*restated(waiter, due), *map(scheduled, due.lines)])]))
    lab.start(slots=1)
    assert value(edits[-1]) == "c"
    assert lab.labels(name) == ["c"]
