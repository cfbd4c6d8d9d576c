"""The store's copy of each message that a worker has woken for itself and not acknowledged."""

import threading
import time
from collections import deque
from enum import Enum, auto
from typing import NamedTuple

from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._celery.broker.publisher import Publisher
from celery_dlock._core.events import logger
from celery_dlock._core.header import HEADER
from celery_dlock._core.needs import UNLIMITED
from celery_dlock._waitlist.dispatch import ASIDE, BrokerUnavailable
from celery_dlock._waitlist.waiter import WaiterInfo
from celery_dlock.backends import Name, Waitlist
from celery_dlock.errors import BackendUnavailable

#: No lock has the empty key. Every release's sweep publishes the due entries of such a list.
UNACKNOWLEDGED = Name("", ASIDE)
_SOONEST, _LATEST = 1.0, 10.0


class Copy(NamedTuple):
    id: str
    task_name: str
    #: The task's ``lock_ttl``, for which its key is kept.
    ttl: float
    message: StoredMessage

    @property
    def due(self) -> float:
        """Seconds after its worker's last sign of life. If possible, while the key is kept."""
        return min(max(self.ttl / 2, _SOONEST), _LATEST)


class Ending(Enum):
    ACKNOWLEDGED = auto()
    #: Celery has not seen it.
    PASSED_ON = auto()
    REQUEUED = auto()
    #: The broker has to learn of the rejection.
    REJECTED = auto()


class Copies:
    """`keep` and `end` do no I/O, so the event loop may call them. `tend` does it for them."""

    def __init__(self, waitlist: Waitlist, publisher: Publisher) -> None:
        self._waitlist, self._publisher = waitlist, publisher
        #: By id: the copy, and when it was last stored.
        self._kept: dict[str, tuple[Copy, float]] = {}
        self._ended: deque[tuple[Copy, Ending]] = deque()
        self._unwanted: deque[Copy] = deque()
        self._tending = threading.Lock()

    def store(self, copy: Copy) -> None:
        header = copy.message.headers[HEADER]
        info = WaiterInfo(self._publisher.broker, copy.task_name, header["id"], 1, copy.ttl)
        data = info.wrap(copy.message.as_redelivered().pack())
        self._waitlist.park(
            UNACKNOWLEDGED, copy.id, data, due=copy.due, room=UNLIMITED, rank=header["rank"]
        )

    def remove(self, copy: Copy) -> None:
        self._waitlist.remove(UNACKNOWLEDGED, copy.id)

    def keep(self, copy: Copy) -> None:
        self._kept[copy.id] = copy, time.monotonic()

    def end(self, copy: Copy, ending: Ending) -> None:
        self._ended.append((copy, ending))

    def tend(self) -> None:
        with self._tending:  # Or a copy could be stored again just after it was removed.
            while self._ended:
                copy, ending = self._ended.popleft()
                if self._kept.pop(copy.id, None) and self._publish(copy, ending):
                    self._unwanted.append(copy)
            try:
                while self._unwanted:
                    self.remove(self._unwanted[0])
                    self._unwanted.popleft()
                self._postpone()
            except BackendUnavailable as error:  # The sweep reports an outage.
                logger.debug("Could not update the unacknowledged messages: %s", error)

    def _postpone(self) -> None:
        for copy, stored in self._kept.copy().values():
            if time.monotonic() - stored > copy.due / 3:
                self.store(copy)
                self.keep(copy)

    def _publish(self, copy: Copy, ending: Ending) -> bool:
        """Returns whether the copy is no longer needed."""
        try:
            match ending:
                case Ending.PASSED_ON:
                    self._publisher.publish(copy.message)
                case Ending.REQUEUED:
                    self._publisher.publish(copy.message.as_redelivered())
                case Ending.REJECTED:
                    self._publisher.publish(copy.message.as_rejected())
        except (BrokerUnavailable, ValueError) as error:
            task_id = copy.message.headers[HEADER]["id"]
            logger.warning("%s[%s] is left to the sweep: %s", copy.task_name, task_id, error)
            return False
        return True
