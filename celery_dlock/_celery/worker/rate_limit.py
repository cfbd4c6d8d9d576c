"""Lets only a start use up a task's ``rate_limit``, and not an attempt that has to wait."""

from celery.worker.consumer import Consumer
from celery.worker.request import Request

from celery_dlock._celery import internals


class RateLimit:
    """One task's, in one worker."""

    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._newest = 0

    def on_accepted(self, request: Request) -> None:
        self._newest = id(request)

    def refund(self, request: Request) -> None:
        """Not if another call was let through since, or two could start too close together."""
        if not internals.has_rate_limit(self._consumer, request.type) or self._newest != id(
            request
        ):
            return
        if not any(other.type == request.type for other in internals.requests_waiting_for_a_slot()):
            internals.refill_rate_limit(self._consumer, request.type)
