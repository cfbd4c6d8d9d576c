"""`pause` and `resume`. A pause is a lease that every claim on its key gives way to."""

from datetime import timedelta

from celery_dlock import _values
from celery_dlock._admission import changes
from celery_dlock._celery.app import find_store
from celery_dlock._core.holders import Caller
from celery_dlock._core.needs import PAUSE, PAUSED, UNLIMITED, Need
from celery_dlock._keys.limits import check_key
from celery_dlock._store import Store
from celery_dlock.backends import Claim, Name
from celery_dlock.backends._step import Batch, Load


def pause(key: str, seconds: float | timedelta) -> None:
    """Let nothing new start on this key or rate for so long. Running calls go on.

    It never shortens an earlier pause.
    """
    pause_in(find_store(), key, seconds)


def resume(key: str) -> None:
    """End the pause of this key or rate, if it has one."""
    resume_in(find_store(), key)


def pause_in(store: Store, key: str, seconds: object) -> None:
    name, ttl = Name(check_key(key)), _values.seconds("seconds", seconds)
    store.check_waitlist("pause")
    if ttl:
        store.backend.acquire(name, Claim(PAUSE, ttl, Caller().info(), UNLIMITED, weight=PAUSED))
        _advance(store, key)  # A waiter for this key may be keeping another one idle.


def resume_in(store: Store, key: str) -> bool:
    """Returns whether the key was paused."""
    store.check_waitlist("resume")
    was_paused = store.backend.release(Name(check_key(key)), PAUSE).held
    _advance(store, key)
    return was_paused


def _advance(store: Store, key: str) -> None:
    """What this process can't wake is left to the sweep."""
    lines = [x.line for x in (Need(key), Need.rate(key), Need.quota(key), Need.unpaused(key))]
    waiting = [Batch([Load(line, 1, UNLIMITED)], [changes.scheduled(line)]) for line in lines]
    stamps, _ = store.gate.lines.link.ask(waiting)
    store.gate.lines.try_to_advance([x for x, stamp in zip(lines, stamps, strict=True) if stamp])
