"""The steps of simulated runs are sent again to real stores, which must answer as the simulated
one would at their time. Both that and the contract's model use the code that defines a step.
"""

import secrets

import pytest

from celery_dlock.backends import open_backend
from celery_dlock.backends._step import Step
from celery_dlock.backends.suite._random_steps import _Model
from tests.simulation import seeds
from tests.simulation.world import Stage
from tests.support.stores import DATABASES, backend_on


class Recorder:
    def __init__(self):
        self.steps = []

    def step(self, process, visit, action, args):
        self.steps += [each for each in args if isinstance(each, Step)]
        return action(*args)

    def begin(self, *_):
        pass

    fault = expiry = begin


@pytest.fixture(scope="module")
def recordings():
    recorded = []
    with Stage().installed() as stage:
        for seed in range(1000):
            seeds.play(stage, seed, recorder := Recorder())
            if len(recorder.steps) < 150:
                recorded.append(recorder.steps)
            if sum(map(len, recorded)) > 800:
                break
    batches = [batch for steps in recorded for step in steps for batch in step.batches]
    kinds = {type(each).__name__ for guards, changes in batches for each in (*guards, *changes)}
    assert kinds >= {"Has", "Lacks", "Load", "First", "EndsWithin", "Put", "Delete", "Push"}
    return recorded


def _server(name):
    return pytest.param(name, marks=[pytest.mark.server, pytest.mark.slow])


@pytest.fixture(
    params=[
        pytest.param("sqlite", marks=pytest.mark.slow),
        *map(_server, ["redis", "postgresql", "mariadb"]),
    ]
)
def open_store(request, tmp_path):
    if request.param in DATABASES:
        with DATABASES[request.param]() as server:
            yield lambda: backend_on(server)
    else:
        is_redis = request.param == "redis"
        url = (
            request.getfixturevalue("redis_server").url if is_redis else f"sqlite:///{tmp_path}/db"
        )
        yield lambda: open_backend(url, {"timeout": 20}, secrets.token_hex(4))


def test_a_real_store_gives_the_same_answers(recordings, open_store):
    for steps in recordings:
        model, real = _Model(), open_store()
        for step in steps:
            model.check(step, real.apply(step))
