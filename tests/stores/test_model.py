"""Random leases against a model that shares no code with them, and random steps."""

import secrets

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends.suite._random_steps import compare_random_steps

owners, keys = st.sampled_from("abcd"), st.sampled_from("kl")


def runs(limits, holds):
    claims = st.builds(
        Claim,
        owner=owners,
        ttl=st.just(600),
        info=st.just(""),
        limit=st.sampled_from(limits),
        hold=st.sampled_from(holds),
        tag=st.just(""),
        replacing=st.sampled_from(["", "a", "b"]),
        weight=st.just(1),
    )
    return st.lists(
        st.tuples(st.just("acquire"), keys, claims)
        | st.tuples(st.just("renew"), keys, owners)
        | st.tuples(st.just("release"), keys, st.tuples(owners, st.booleans())),
        min_size=10,
        max_size=40,
    )


# A minimum hold needs a limit of 1.
steps = runs(limits=[1, 2, 3], holds=[0]) | runs(limits=[1], holds=[0, 600])


class Model:
    def __init__(self):
        self.claims, self.resting, self.fence = {}, set(), 0

    def running(self):
        return [owner for owner in self.claims if owner not in self.resting]

    def forget(self, owner):
        self.claims.pop(owner, None)
        self.resting.discard(owner)

    def acquire(self, backend, name, claim):
        fence = backend.acquire(name, claim).fence
        full = len(self.claims.keys() - {claim.replacing}) >= claim.limit
        if claim.owner in self.running():
            assert 0 < fence <= self.fence
        elif full:
            assert fence is None
        else:
            assert fence > self.fence
            self.forget(claim.owner)
            self.forget(claim.replacing)
            self.claims[claim.owner], self.fence = claim, fence

    def renew(self, backend, name, owner):
        assert backend.renew([(name, owner, 600)], 60) == [owner in self.running()]

    def release(self, backend, name, terms):
        owner, keep_hold = terms
        released = backend.release(name, owner, keep_hold=keep_hold)
        assert released.held == (owner in self.running())
        if owner in self.claims:
            if keep_hold and self.claims[owner].hold:
                self.resting.add(owner)
            else:
                self.forget(owner)


@pytest.fixture(params=["memory", "sqlite", pytest.param("redis", marks=pytest.mark.server)])
def url(request, tmp_path):
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    return "memory://" if request.param == "memory" else f"sqlite:///{tmp_path}/db"


@settings(
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(steps)
def test_a_store_behaves_as_the_model(url, steps):
    backend, models = open_backend(url, prefix=secrets.token_hex()), {"k": Model(), "l": Model()}
    for operation, key, argument in steps:
        model = models[key]
        getattr(model, operation)(backend, Name(key), argument)
        stored = [(tenure.owner, tenure.running) for tenure in backend.inspect(Name(key))]
        assert stored == [(owner, owner not in model.resting) for owner in model.claims]


@pytest.mark.parametrize("seed", [1, 2])
def test_random_steps_have_their_exact_meaning(url, seed):
    compare_random_steps(open_backend(url, prefix=secrets.token_hex()), seed, 1000)
