"""The sweep looks only at the lines that need it."""

import secrets
from unittest.mock import Mock

import pytest

from celery_dlock._admission.arrival import Place, Request
from celery_dlock._admission.sweep import Sweep
from celery_dlock._admission.waiter import Waiter
from celery_dlock._core.ids import token
from celery_dlock._core.needs import Need
from celery_dlock._process.runtime import runtime
from celery_dlock.backends import Claim, Name, open_backend


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=pytest.mark.server)])
def backend(request, tmp_path):
    url = f"sqlite:///{tmp_path}/db"
    if request.param == "redis":
        url = request.getfixturevalue("redis_server").url
    return open_backend(url, prefix=secrets.token_hex(4))


def test_held_keys_are_skipped_until_their_holders_release_them_and_die(backend, monkeypatch):
    courier = Mock(**{"starts_here.return_value": False})
    store = runtime.store_on(backend, lambda _: courier)
    keys = [f"key{number}" for number in range(20)]
    for key in keys:
        backend.acquire(Name(key), Claim("a", 600))
        waiter = Waiter(token(), Name(key), (Need(key),), 600, "task", key, broker="broker")
        store.gate.park(Request(waiter, Claim("", 0), Place()), key, 600)
    monkeypatch.setattr(backend, "apply", steps := Mock(wraps=backend.apply))

    def sweep():
        """Returns the keys that it has looked at."""
        steps.reset_mock()
        Sweep(store.gate.lines, token()).run()
        return {name.key for call in steps.mock_calls for name in call.args[0].names()} & {*keys}

    assert [sweep(), sweep()] == [set(keys), set()]
    for key in keys[:10]:
        store.locker.free(Name(key), "a")
    assert sweep() == set(keys[:10])
    sent = [call.args[1].decode() for call in courier.wake.mock_calls]
    assert sorted(sent) == keys[:10]
