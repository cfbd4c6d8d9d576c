"""Exclusive workflows, while their workers are killed and frozen at random."""

import os
import random
import signal
import time
from contextlib import suppress
from itertools import groupby

import psutil
import pytest
from celery import group

from celery_dlock import exclusive
from celery_dlock.backends import Name
from tests.support import workflow_tasks
from tests.support.lab import Lab, value
from tests.support.lines import waiting
from tests.support.servers import Redis
from tests.support.waiting import until
from tests.support.workflow_tasks import INCLUDE

KEYS, TTL, MAX_IDLE = ("a", "b"), 1.5, 3
SEED = int(os.environ.get("WORKFLOW_FAULTS_SEED", "1"))
ROUNDS = int(os.environ.get("WORKFLOW_FAULTS_ROUNDS", "2"))


def findings(history):
    """What is wrong with the instants at which runs of workflows had one key."""
    held = sorted(history, key=lambda line: line["at"])
    turns = [run for run, _ in groupby(line["run"] for line in held)]
    fences = [line["fence"] for line in held]
    broken = {
        "workflows interleaved": len(turns) > len(set(turns)),
        "a fence went back": fences != sorted(fences),
    }
    return [finding for finding, is_found in broken.items() if is_found]


def kill_a_child(lab, worker, chance):
    with suppress(psutil.NoSuchProcess, IndexError):
        chance.choice(psutil.Process(worker.process.pid).children()).kill()


def kill_a_worker(lab, worker, chance):
    worker.teardown()
    lab.start(INCLUDE)


def freeze_a_worker(lab, worker, chance):
    worker.send(signal.SIGSTOP)
    time.sleep(chance.uniform(TTL, MAX_IDLE + 1))
    worker.send(signal.SIGCONT)


@pytest.fixture
def lab(tmp_path):
    with Redis() as redis, Lab(tmp_path, redis.url, redis.url, dlock_ttl=TTL) as lab:
        lab.app.set_current()
        workflow_tasks.add_to(lab.app, tmp_path)
        lab.start(INCLUDE, count=2)
        yield lab


def pipeline(lab, name):
    step = lab.app.tasks["witness"].s
    return step(None, name=name) | group(step(name=name) for _ in range(3)) | step(name=name)


def send(lab, name):
    locked = exclusive(pipeline(lab, name), f"res:{name}", on_conflict="queue", max_idle=MAX_IDLE)
    return locked.delay()


@pytest.mark.server
def test_workflows_never_interleave_and_no_key_stays_held(lab):
    chance = random.Random(SEED)
    faults = [kill_a_child, kill_a_worker, freeze_a_worker] * ROUNDS
    for fault in chance.sample(faults, len(faults)):
        before = len(lab.history(KEYS[0]))
        for name in KEYS * 4:
            send(lab, name)
        until(lambda before=before: len(lab.history(KEYS[0])) > before, what=lab.logs)
        time.sleep(chance.uniform(0, 0.4))
        fault(lab, chance.choice([w for w in lab.workers if w.status == "running"]), chance)
    for name in KEYS:
        key = f"res:{name}"
        until(
            lambda key=key: not (waiting(lab.backend, key) or lab.backend.inspect(Name(key))),
            timeout=120,
        )
        run = value(send(lab, name))
        assert sum(line["run"] == run for line in lab.history(name)) == 5
        assert len({line["run"] for line in lab.history(name)}) > len(faults)
        assert findings(lab.history(name)) == []


@pytest.mark.server
def test_the_checker_finds_workflows_that_lock_only_each_step(lab):
    for result in [pipeline(lab, "a").delay() for _ in range(6)]:
        value(result)
    assert findings(lab.history("a")) == ["workflows interleaved"]


def test_the_checker_finds_a_fence_that_goes_back():
    history = [{"at": 1, "run": "x", "fence": 2}, {"at": 2, "run": "y", "fence": 1}]
    assert findings(history) == ["a fence went back"]
