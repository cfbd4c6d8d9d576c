"""A woken message, in the form in which Celery gets one from a broker."""

import time
from collections.abc import Callable
from weakref import ref

from celery.worker.request import Request
from kombu import Message

from celery_dlock._celery import internals
from celery_dlock._celery.broker.source import SOURCE, Source
from celery_dlock._celery.worker.direct.endings import Ending, Woken
from celery_dlock._core.ids import token


class DirectMessage(Message):
    """Any thread may acknowledge or reject it."""

    def __init__(
        self,
        woken: Woken,
        source: Source,
        accept: set[str] | None,
        end: Callable[["DirectMessage", Ending], None],
    ) -> None:
        stored, tag = woken.message, token()
        route = {"exchange": "", "routing_key": stored.queue}
        trip = {"delivery_tag": tag, "delivery_info": route}
        super().__init__(
            stored.body,  # type: ignore[arg-type]
            delivery_tag=tag,
            content_type=stored.content_type,
            content_encoding=stored.content_encoding,
            delivery_info={**route, "redelivered": False, SOURCE: tuple(source)},
            properties={"priority": 0, **stored.properties, **trip},
            accept=accept,
        )
        self.headers = dict(stored.headers)  # Only now, or kombu would decompress the body again.
        self.woken, self.arrived, self._end = woken, time.monotonic(), end
        #: Whether other messages have waited in the worker since it arrived.
        self.met_backlog = False
        #: When it first left a free slot to whatever the broker might have.
        self.yielded: float | None = None
        self._request: Callable[[], Request | None] = lambda: None

    def belongs_to(self, request: Request) -> None:
        self._request = ref(request)

    @property
    def has_slot(self) -> bool:
        return bool((request := self._request()) and internals.is_reserved(request))

    @property
    def is_running(self) -> bool:
        return bool((request := self._request()) and internals.is_running(request))

    @property
    def has_started(self) -> bool:
        """True also if that can no longer be told."""
        return not (request := self._request()) or request.time_start is not None

    def ack(self, multiple: bool = False) -> None:
        self._end(self, Ending.ACKNOWLEDGED)

    def reject(self, requeue: bool = False) -> None:
        self._end(self, Ending.REQUEUED if requeue else Ending.REJECTED)

    def requeue(self) -> None:
        self.reject(requeue=True)
