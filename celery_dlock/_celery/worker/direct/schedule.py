"""Decides when a woken message gets a slot, and when it has waited too long for one."""

import time

from celery_dlock._celery import internals
from celery_dlock._celery.internals import pools
from celery_dlock._celery.types import ConnectedConsumer
from celery_dlock._celery.worker.direct.message import DirectMessage

#: How long it waits for a slot if no other message does. Other workers may be idle.
_PATIENCE = 0.05
#: And if others do. Through the broker it would wait behind them all.
_PATIENCE_WITH_BACKLOG = 2.0
#: How long a free slot is left to the broker, in a worker that can't see its backlog.
_GRACE = 0.004
_WAITING_PER_SLOT = 4


class Schedule:
    """For one thread at a time."""

    def __init__(self, consumer: ConnectedConsumer, *, prefetches: bool, queues_up: bool) -> None:
        """If the pool ``queues_up``, a message waits for its slot there, behind one at most."""
        self._consumer, self._prefetches, self._queues_up = consumer, prefetches, queues_up
        self.waiting: list[DirectMessage] = []
        self._started: list[DirectMessage] = []
        #: The worker's count of started requests, with the last of ours.
        self._count = -1

    @property
    def _slots(self) -> int:
        return pools.slots_of(self._consumer.pool)

    def add(self, message: DirectMessage) -> bool:
        if has_room := len(self.waiting) < _WAITING_PER_SLOT * self._slots:
            self.waiting.append(message)
        return has_room

    def next(self, *, offered: bool) -> DirectMessage | None:
        """The message to start now. A slot is ``offered`` before the backlog can have it."""
        if not self.waiting:
            return None
        free = self._slots - internals.count_reserved()
        backlog = free < offered
        if not (offered or free > 0 or (backlog and self._queues_up)):
            return None
        message = next(filter(self._may_start, self.waiting), None)
        if message is None or (self._share_is_used() and self._must_yield(message, backlog)):
            return None
        self.waiting.remove(message)
        self._started.append(message)
        self._count = internals.count_started() + 1
        return message

    def give_up(self, queues: list[str]) -> list[DirectMessage]:
        """Remove those that have waited too long, or whose queue is no longer one of these."""
        if not (self.waiting and queues):  # With no queues, the pool may be gone.
            late, self.waiting = self.waiting, []
            return late
        backlog = not self._prefetches or internals.count_reserved() > self._slots
        now, late = time.monotonic(), []
        for message in self.waiting.copy():
            message.met_backlog |= backlog
            patience = _PATIENCE_WITH_BACKLOG if message.met_backlog else _PATIENCE
            if now - message.arrived > patience or message.woken.message.queue not in queues:
                self.waiting.remove(message)
                late.append(message)
        return late

    def _may_start(self, message: DirectMessage) -> bool:
        # Over its rate limit, Celery would hold it back and then put it behind the backlog.
        return internals.rate_limit_allows(self._consumer, message.woken.task_name)

    def _share_is_used(self) -> bool:
        self._started = [message for message in self._started if message.has_slot]
        if self._slots == 1:
            return internals.count_started() <= self._count
        return len(self._started) >= self._slots // 2

    def _must_yield(self, message: DirectMessage, backlog: bool) -> bool:
        if backlog or self._prefetches:
            return backlog
        message.yielded = message.yielded or time.monotonic()
        return time.monotonic() - message.yielded < _GRACE
