"""The simulated store can't drift from the real ones.

The requests of simulated runs are made again, to a fresh simulated store and to a real one, and the
answers must be equal. A real clock can't be stepped, so no lease ends by itself there: where one
expired in the run, it is released. The contract's suite covers expiry, on the real clock.
"""

import secrets
import time

import pytest

from celery_dlock.backends import Answer, Entry, Tenure, open_backend, suite
from tests.simulation import seeds
from tests.simulation.store import Leases, Lists
from tests.simulation.world import Stage
from tests.support.stores import DATABASES, backend_on

LONG = 600


class Recorder:
    def __init__(self):
        self.requests = []

    def step(self, process, visit, action, args, terms):
        answer = action(*args, **terms)
        is_advice = action in (Lists.neglected, Lists.postpone)  # A store may name more lists.
        if args and isinstance(args[0], Leases | Lists) and not is_advice:
            listed = action is Lists.park and args[0].find(args[1], "")
            self.requests.append((action.__name__, args[1:], terms, listed))
        return answer

    def expiry(self, name, owner):
        self.requests.append(("release", (name, owner), {"keep_hold": False}, None))

    def begin(self, *_):
        pass

    fault = begin


@pytest.fixture(scope="module")
def recordings():
    recorded = []
    with Stage().installed() as stage:
        for seed in range(1000):
            seeds.play(stage, seed, recorder := Recorder())
            if len(recorder.requests) < 250:
                recorded.append(recorder.requests)
            if sum(map(len, recorded)) > 1500:
                break
    assert {request[0] for requests in recorded for request in requests} >= {
        *("acquire", "renew", "release", "inspect", "park", "first", "find", "remove")
    }
    return recorded


class Replay:
    """Puts each answer in a form that does not depend on the store's clock or its numbers."""

    def __init__(self, backend):
        self._backend, self._lists = backend, backend.waitlist
        #: By the rank that the run had: the one that this store gave.
        self._ranks, self._fences = {}, {}

    def answer(self, method, args, terms, parked):
        if method == "park":
            return self._park(*args, parked=parked, **terms)
        if method == "acquire":
            return self._acquire(*args, **terms)
        if method == "renew":
            args = [(name, owner, LONG) for name, owner, _ in args[0]], LONG
        target = self._backend if hasattr(self._backend, method) else self._lists
        answer = getattr(target, method)(*args, **terms)
        if method == "names":
            return len(answer) if args else sorted(answer)
        return self._plain(sorted(answer) if method in ("find", "due") else answer)

    def _acquire(self, name, claim, also=""):
        claim = claim._replace(ttl=LONG, hold=claim.hold and LONG)
        answer = self._backend.acquire(name, claim, also)
        if answer.fence and not answer.repeated:
            assert answer.fence > self._fences.get(name, 0)
            self._fences[name] = answer.fence
        return self._plain(answer)

    def _park(self, name, id, data, *, due, room, rank=None, parked):
        terms = {"due": LONG if due > 0.5 else 0, "room": room, "rank": self._ranks.get(rank, rank)}
        answer = self._lists.park(name, id, data, **terms)
        if answer and rank is None:
            (theirs,) = (entry.rank for entry in parked if entry.id == id)
            (self._ranks[theirs],) = (e.rank for e in self._lists.find(name, id) if e.id == id)
        return answer

    def _plain(self, value):
        match value:
            case Answer(fence, holders, repeated, also):
                return bool(fence), self._plain(holders), repeated, self._plain(also)
            case Tenure():
                return value._replace(since=0, remaining=0)
            case Entry(id, rank, data):
                return id, sorted(self._ranks.values()).index(rank), data
            case _ if type(value) in (list, tuple):
                return [self._plain(item) for item in value]
        return value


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
    for requests in recordings:
        simulated, real = Replay(Leases(time.time)), Replay(open_store())
        for request in requests:
            assert real.answer(*request) == simulated.answer(*request), request


class TestExpiry:
    """The contract's tests that need time to pass."""

    @pytest.fixture
    def backend(self):
        return Leases(time.time)

    @pytest.fixture
    def waitlist(self, backend):
        return backend.waitlist

    @pytest.fixture
    def brief(self):
        return 0.3

    test_lease = suite.BackendSuite.test_a_lease_lasts_its_ttl_and_then_ends
    test_hold = suite.BackendSuite.test_a_hold_outlasts_expiry
    test_due = suite.WaitlistSuite.test_entries_are_found_by_id_and_by_due_time
