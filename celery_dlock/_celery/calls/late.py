"""Lets the sender's conditions wait for the finished message.

A signal or another base class may add a header that counts towards the key. So the key is known
only when Celery hands the message to its producer.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from celery import Celery
from kombu import Producer

#: Gets the real producer, and the body and options for its ``publish``.
Handler = Callable[[Producer, Any, dict[str, Any]], bool]


class LateProducer:
    """Stands in for a `Producer`, for one ``apply_async``.

    It borrows the real one only while that is needed, since a base class may put the sending off,
    as until a transaction commits.
    """

    def __init__(self, app: Celery, given: Producer | None, handle: Handler) -> None:
        """``handle`` says whether it has sent the call."""
        self._app, self._given, self._handle = app, given, handle
        self._borrowed = ExitStack()
        self._producer: Producer | None = None
        self._is_sent: bool | None = None
        #: Whether ``apply_async`` has returned, so that no one else will give the producer back.
        self.is_put_off = False

    def __getattr__(self, name: str) -> object:
        return getattr(self._real(), name)

    def publish(self, body: object, **options: Any) -> None:
        """The first message is the call's. A ``task-sent`` event may follow."""
        try:
            if self._is_sent is None:
                self._is_sent = self._handle(self._real(), body, options)
            elif self._is_sent:
                self._real().publish(body, **options)
        finally:
            if self.is_put_off:
                self.give_back()

    def give_back(self) -> None:
        self._producer, self.is_put_off = None, True
        self._borrowed.close()

    def _real(self) -> Producer:
        if self._producer is None:
            self._producer = self._borrowed.enter_context(
                self._app.producer_or_acquire(self._given)
            )
        return self._producer
