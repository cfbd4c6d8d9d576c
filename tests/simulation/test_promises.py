import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_dlock._core.ids import token
from tests.simulation import seeds, small
from tests.simulation.faults import Fault
from tests.simulation.scheduler import Violation
from tests.simulation.tasks import KINDS
from tests.simulation.tracing import Printer


def test_seeded_runs_keep_the_promises(stage):
    kinds, faults = set(), set()
    for seed in range(149):
        world = seeds.play(stage, seed)
        kinds |= {call.kind_name for call in world.case.calls if call.runs}
        faults |= {fault for _, fault in world.faults}
    assert kinds == set(KINDS)
    assert faults == set(Fault) - {Fault.YIELD, Fault.LAG}


@pytest.mark.parametrize(
    "name", ["queue", "coalesce", "ordered", "readers", "cancel", "collect", *small.RACES]
)
def test_a_small_case_needs_no_sweep_wherever_it_is_pre_empted(stage, name):
    assert small.explore(stage, name, faults=0, preemptions=1) > 20


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["skip", "queue", "dedupe", "ordered-early-ack", "ordered-slots", "transfer"]
)
def test_a_small_case_survives_any_one_fault(stage, name):
    assert small.explore(stage, name, faults=1, preemptions=0) > 50


def test_a_seed_replays_step_for_step(stage, capsys):
    def trace(seed):
        seeds.play(stage, seed, Printer())
        return capsys.readouterr().out

    first = [trace(seed) for seed in range(6)]
    assert [trace(seed) for seed in reversed(range(6))] == first[::-1]
    assert len(set(first)) == 6


def test_another_thread_does_not_change_a_run(stage, capsys):
    class Disturbed(Printer):
        def step(self, *args):
            thread.submit(lambda: (token(), random.uniform(0, 1))).result()
            return super().step(*args)

    seeds.play(stage, 0, Printer())
    alone = capsys.readouterr().out
    with ThreadPoolExecutor(1) as thread:
        seeds.play(stage, 0, Disturbed())
    assert capsys.readouterr().out == alone


def test_a_violation_says_how_to_replay_it(stage, monkeypatch):
    monkeypatch.setattr("celery_dlock._admission.sweep.Sweep.run", lambda _: None)
    with pytest.raises(Violation, match=r"--replay queue \d+:") as found:
        small.explore(stage, "queue", faults=1, preemptions=0)
    plan = small.read_plan(str(found.value).partition("--replay queue")[2].split())
    with pytest.raises(Violation) as again:
        small.play(stage, "queue", plan)
    assert str(again.value) == str(found.value)
