"""`pause` and `resume`. A pause is a lease that every claim on its key gives way to."""

from datetime import timedelta

from celery_dlock._base import values
from celery_dlock._celery.app import find_store
from celery_dlock._core.holders import Caller
from celery_dlock._core.needs import PAUSE, PAUSED, UNLIMITED
from celery_dlock._keys.limits import check_key
from celery_dlock._process.store import Store
from celery_dlock.backends import Claim, Name


def pause(key: str, seconds: float | timedelta) -> None:
    """Let nothing new start on this key or rate for so long. Running calls go on.

    It never shortens an earlier pause.
    """
    pause_in(find_store(), key, seconds)


def resume(key: str) -> None:
    """End the pause of this key or rate, if it has one."""
    resume_in(find_store(), key)


def pause_in(store: Store, key: str, seconds: object) -> None:
    name, ttl = Name(check_key(key)), values.seconds("seconds", seconds)
    store.check_waitlist("pause")
    if ttl:
        store.backend.acquire(name, Claim(PAUSE, ttl, Caller().info(), UNLIMITED, weight=PAUSED))
        store.gate.lines.reconsider(key)  # Its first waiter may be keeping another key idle.
        store.gate.await_handovers(key)


def resume_in(store: Store, key: str) -> bool:
    """Returns whether the key was paused."""
    store.check_waitlist("resume")
    was_paused = store.backend.release(Name(check_key(key)), PAUSE).held
    store.gate.lines.reconsider(key)
    return was_paused
