"""Random runs of the lease contract, against a model that shares no code with it."""

import secrets

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from celery_dlock.backends import Claim, Name, open_backend

owners, keys = st.sampled_from("abcd"), st.sampled_from("kl")
claims = st.builds(
    Claim,
    owner=owners,
    ttl=st.just(600),
    info=st.just(""),
    limit=st.integers(1, 3),
    hold=st.sampled_from([0, 600]),
    tag=st.sampled_from(["", "t"]),
    replacing=st.sampled_from(["", "a", "b"]),
    fair=st.booleans(),
)
steps = st.lists(
    st.tuples(st.just("acquire"), keys, claims)
    | st.tuples(st.sampled_from(["park", "remove"]), keys, st.sampled_from("ab"))
    | st.tuples(st.just("renew"), keys, owners)
    | st.tuples(st.just("release"), keys, st.tuples(owners, st.booleans(), st.booleans())),
    min_size=10,
    max_size=40,
)


class Model:
    def __init__(self):
        self.claims, self.resting, self.contested, self.fence = {}, set(), set(), 0
        self.waiters = set()

    def running(self):
        return [owner for owner in self.claims if owner not in self.resting]

    def forget(self, owner):
        self.claims.pop(owner, None)
        self.resting.discard(owner)
        self.contested.discard(owner)

    def acquire(self, backend, name, claim):
        fence = backend.acquire(name, claim).fence
        same_tag = [owner for owner in self.running() if claim.tag and self.claims[owner].tag]
        full = len(self.claims.keys() - {claim.owner, claim.replacing}) >= claim.limit
        if claim.owner in self.running():
            assert 0 < fence <= self.fence
        elif same_tag or full or (claim.fair and self.waiters):
            assert fence is None
            self.contested.update(same_tag)
        else:
            assert fence > self.fence
            self.forget(claim.owner)
            self.forget(claim.replacing)
            self.claims[claim.owner], self.fence = claim, fence

    def park(self, backend, name, id):
        assert backend.waitlist.park(name, id, b"", due=600, room=9)
        self.waiters.add(id)

    def remove(self, backend, name, id):
        backend.waitlist.remove(name, id)
        self.waiters.discard(id)

    def renew(self, backend, name, owner):
        assert backend.renew([(name, owner, 600)], 60) == [owner in self.running()]

    def release(self, backend, name, terms):
        owner, keep_hold, careful = terms
        released = backend.release(name, owner, keep_hold=keep_hold, unless_contested=careful)
        assert released.held == (owner in self.running())
        assert released.waiting == bool(self.waiters)
        assert released.kept == (released.held and careful and owner in self.contested)
        if owner in self.claims and not released.kept:
            if keep_hold and self.claims[owner].hold:
                self.resting.add(owner)
            else:
                self.forget(owner)


@pytest.fixture(params=["memory", "sqlite", pytest.param("redis", marks=pytest.mark.server)])
def url(request, tmp_path):
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    return "memory://" if request.param == "memory" else f"sqlite:///{tmp_path}/db"


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(steps)
def test_a_store_behaves_as_the_model(url, steps):
    backend, models = open_backend(url, prefix=secrets.token_hex()), {"k": Model(), "l": Model()}
    for operation, key, argument in steps:
        model = models[key]
        getattr(model, operation)(backend, Name(key), argument)
        stored = [(tenure.owner, tenure.running) for tenure in backend.inspect(Name(key))]
        assert stored == [(owner, owner not in model.resting) for owner in model.claims]
