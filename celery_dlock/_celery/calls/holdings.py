"""Tells a worker's main process which leases a child may hold, so that it can look after them.

It can work out a call's own keys by itself. It can't call ``lock_needs``, which may be a function.
"""

import json

from celery_dlock._core.call import Call
from celery_dlock.backends import Backend, Claim, Name


def name_of(token: str) -> Name:
    """``token`` is that of the received message."""
    return Name(token, "holdings")


def record(backend: Backend, token: str, call: Call) -> None:
    names = [need.name for need in (*call.own, *call.needs) if need.is_lease]
    backend.acquire(name_of(token), Claim(token, call.options.ttl, json.dumps(names)))


def recorded(backend: Backend, token: str) -> list[Name]:
    """With the record's own name, since it has to be renewed too."""
    records = backend.inspect(name_of(token))
    return [name_of(token), *(Name(*name) for each in records for name in json.loads(each.info))]
