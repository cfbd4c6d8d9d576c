"""What every store must do when one key's record can't be read."""

import json

import pytest

from celery_dlock.backends import Claim, Name
from celery_dlock.errors import BackendUnavailable

BAD, BEFORE, AFTER = Name("damaged"), Name("before"), Name("after")
CLAIM = Claim("a", 600)
LEASE = {"owner": "a", "info": "", "tag": "", "fence": "1", "since": 1, "expires": 9e12, "hold": 0}


def record(*leases, **members):
    return json.dumps({"v": 1, "fence": "1", "leases": leases, **members})


TEXTS = [
    *("{not json", "null", "7", "[]", "{}", "[" * 5000, '{"v": 1}', '{"v": 2}'),
    *(record(leases=None), record(leases={"a": LEASE}), record(LEASE, fence="soon")),
    *(record(7), record({}), record(LEASE | {"expires": "never"}), record(LEASE | {"info": None})),
    *(record(LEASE | {"hold": float("inf")}), record(LEASE | {"fence": []})),
]


def hold_three(backend):
    assert all(backend.acquire(name, CLAIM).fence for name in (BEFORE, BAD, AFTER))


def assert_only_that_key_fails(backend):
    for call in (
        lambda: backend.acquire(BAD, Claim("b", 600)),
        lambda: backend.release(BAD, "a"),
        lambda: backend.inspect(BAD),
    ):
        with pytest.raises(BackendUnavailable, match=r"key 'damaged' .* can't be read"):
            call()
    leases = [(name, "a", 600) for name in (BEFORE, BAD, AFTER)]
    assert backend.renew(leases, 60) == [True, None, True]
    backend.purge()
    assert {name for name, _ in backend.scan()} == {BEFORE, AFTER}


def check_every_text(backend, write, caplog):
    hold_three(backend)
    for text in TEXTS:
        write(text)
        assert_only_that_key_fails(backend)
    logged = [line for line in caplog.messages if "key 'damaged'" in line]
    assert any("upgrade celery-dlock" in line for line in logged)
    assert len(logged) == len(set(logged))
