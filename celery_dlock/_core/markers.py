"""The done marker, from which a copy of a message learns that it need not run.

A key is released before Celery stores the result. In between, the marker says "ending", and a
copy waits. If the process dies then, that marker expires and the copy runs.
"""

from collections.abc import Sequence
from functools import lru_cache

from celery_dlock._core.holders import info_of
from celery_dlock._core.ids import digest
from celery_dlock.backends import Backend, Claim, Name, Tenure

ENDING, DONE = "ending", "finished"


@lru_cache(maxsize=64)
def name_of(key: str, tag: str, sending: str) -> Name:
    return Name(key, f"mark.{digest(f'{tag} {sending}')}")


def is_done(markers: Sequence[Tenure]) -> bool:
    return any(marker.owner == DONE for marker in markers)


def ending(ttl: float) -> Claim:
    return Claim(ENDING, ttl)


def done(lifetime: float, outcome: str = "") -> Claim:
    """``outcome`` is for a call that has ended for good, and not in success."""
    return Claim(DONE, lifetime, f'{{"outcome":"{outcome}"}}' if outcome else "", replacing=ENDING)


def outcome_in(markers: Sequence[Tenure]) -> str:
    return next((info_of(x).get("outcome", "") for x in markers if x.owner == DONE), "")


def withdrawn() -> Claim:
    return Claim(DONE, 0, replacing=ENDING)


def claim_ending(backend: Backend, marker: Name, ttl: float) -> Sequence[Tenure]:
    """For a call that holds no key. Returns the markers if another copy has come first."""
    answer = backend.acquire(marker, ending(ttl))
    return backend.inspect(marker) if answer.repeated or answer.fence is None else ()
