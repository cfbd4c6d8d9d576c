"""Gives a task's ``rate_limit`` back what an attempt that did not start has taken from it."""

from typing import Any

from celery.worker.request import Request
from celery.worker.state import active_requests, reserved_requests

from celery_dlock._celery.results import NotStarted


class RefundingRequest(Request):
    #: Set on the subclass that each task gets.
    consumer: Any = None
    _newest: object = None

    def on_accepted(self, *args: Any, **kwargs: Any) -> None:
        type(self)._newest = self._turn = object()
        super().on_accepted(*args, **kwargs)

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().on_failure(exc_info, *args, **kwargs)
        error = getattr(exc_info.exception, "exc", None) or exc_info.exception
        bucket = self.consumer.task_buckets[self.type]
        if bucket and isinstance(error, NotStarted) and self._took_the_last_token():
            bucket._tokens = bucket.capacity
            self.consumer._schedule_bucket_request(bucket)
        return result

    def _took_the_last_token(self) -> bool:
        """If another call has had one since, a refund would let two start too close together."""
        about_to_start = reserved_requests.data.copy() - active_requests.data.copy()
        return self._turn is self._newest and not any(
            (other := reference()) and other.type == self.type for reference in about_to_start
        )
