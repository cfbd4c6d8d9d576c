"""Ends another holder's lease, and records who did."""

import getpass
import os

from celery_dlock._admin.workflows import workflow_of
from celery_dlock._core import memory
from celery_dlock._core.holders import Caller, info_of
from celery_dlock._core.needs import UNLIMITED
from celery_dlock._process.store import Store
from celery_dlock.backends import Claim, Name, Tenure
from celery_dlock.backends._contract import LOCK
from celery_dlock.backends._step import Batch, Delete

FACET = "broken"
_REMEMBERED = 86400.0


def break_lease(store: Store, name: Name, tenure: Tenure) -> bool:
    """By owner, so that a later holder keeps the key. Returns false if it had ended already."""
    if workflow := workflow_of(tenure):
        if not _break_workflow(store, name, workflow):
            return False
    elif not store.locker.drop(name, tenure.owner) and tenure.running:
        return False
    if name.facet == LOCK:
        holder = info_of(tenure)
        info = Caller(holder.get("task"), holder.get("id")).info(user=_user())
        claim = Claim(tenure.owner, _REMEMBERED, info, UNLIMITED)
        store.locker.persist(lambda: store.backend.acquire(Name(name.key, FACET), claim), 10)
    return True


def forget(store: Store, key: str, run: Tenure) -> None:
    """By owner, so that a later success stays remembered."""
    store.gate.lines.link.ask([Batch((), [Delete(memory.name_of(key), memory.RUN, run.owner)])])


def _break_workflow(store: Store, name: Name, workflow: str) -> bool:
    """Its tasks acquire new leases for as long as it has any, so look until there is none."""
    had_any = False
    while leases := [x for x in store.backend.inspect(name) if workflow_of(x) == workflow]:
        had_any = True
        for lease in leases:
            store.locker.drop(name, lease.owner)
    return had_any


def _user() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"
