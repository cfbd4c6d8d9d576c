"""The finished mark, by which a copy of a message learns that it need not run.

The key is released before Celery stores the result. For that gap the mark says *ending*, and a
copy waits. If the process dies in the gap, that mark expires and the copy runs.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from celery_dlock._values import LONGEST
from celery_dlock.backends import Backend, Claim, Name, Tenure

#: Celery's default visibility timeout, after which Redis and SQS deliver a message again.
_VISIBILITY = 3600.0
_ENDING, _FINISHED = "ending", "finished"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]


def facet(tag: str, sending: str) -> str:
    return f"mark.{digest(f'{tag} {sending}')}"


def is_finished(marks: Sequence[Tenure]) -> bool:
    return any(mark.owner == _FINISHED for mark in marks)


def set_ending(backend: Backend, name: Name, ttl: float) -> None:
    backend.acquire(name, Claim(_ENDING, ttl))


def clear_ending(backend: Backend, name: Name) -> None:
    backend.release(name, _ENDING)


def lifetime(app: Any) -> float:
    """Longer than the broker can keep a copy back."""
    visibility = float(app.conf.broker_transport_options.get("visibility_timeout") or 0)
    return 2 * min(max(visibility, _VISIBILITY), LONGEST)


def set_finished(backend: Backend, name: Name, lifetime: float) -> None:
    backend.acquire(name, Claim(_FINISHED, lifetime, replacing=_ENDING))
