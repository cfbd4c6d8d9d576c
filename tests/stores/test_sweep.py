"""The sweep, on the stores that know when a waitlist needs a look."""

import secrets
from unittest.mock import Mock

import pytest

from celery_dlock._core.ids import token
from celery_dlock._core.needs import Need
from celery_dlock._runtime import runtime
from celery_dlock._waitlist.sweep import Sweep
from celery_dlock._waitlist.waiter import WaiterInfo
from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends._waitlist import SPOT_CHECKS


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=pytest.mark.server)])
def backend(request, tmp_path):
    url = f"sqlite:///{tmp_path}/db"
    if request.param == "redis":
        url = request.getfixturevalue("redis_server").url
    return open_backend(url, prefix=secrets.token_hex(4))


def test_held_keys_are_skipped_until_their_holders_release_them_and_die(backend, monkeypatch):
    published = []
    store = runtime.store_on(backend, lambda _: lambda message, _: published.append(message))
    keys = [str(number) for number in range(20)]
    for key in keys:
        backend.acquire(Name(key), Claim("a", 600))
        info = WaiterInfo("broker", "task", key, 1, 600, id=token(), needs=(Need(key),))
        store.line.park(info, key.encode())
    monkeypatch.setattr(backend.waitlist, "due", looks := Mock(wraps=backend.waitlist.due))

    def sweep():
        looks.reset_mock()
        Sweep(store.env, store.line, token()).run()
        return looks.call_count

    assert [sweep(), sweep()] == [len(keys), SPOT_CHECKS]
    for key in keys[:10]:
        backend.release(Name(key), "a")
    sweep()
    assert sorted(published) == [key.encode() for key in keys[:10]]
