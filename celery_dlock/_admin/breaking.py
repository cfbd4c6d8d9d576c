"""Ends another holder's lease, and records who did."""

import getpass
import os

from celery_dlock._core.holders import Caller, info_of
from celery_dlock._core.needs import UNLIMITED
from celery_dlock._store import Store
from celery_dlock.backends import Claim, Name, Tenure
from celery_dlock.backends._contract import LOCK

FACET = "broken"
_REMEMBERED = 86400.0


def break_lease(store: Store, name: Name, tenure: Tenure) -> bool:
    """By owner, so that a later holder keeps the key. Returns false if it had ended already."""
    if not store.locker.drop(name, tenure.owner) and tenure.running:
        return False
    if name.facet == LOCK:
        holder = info_of(tenure)
        info = Caller(holder.get("task"), holder.get("id")).info(user=_user())
        claim = Claim(tenure.owner, _REMEMBERED, info, UNLIMITED)
        store.locker.persist(lambda: store.backend.acquire(Name(name.key, FACET), claim), 10)
    return True


def _user() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"
