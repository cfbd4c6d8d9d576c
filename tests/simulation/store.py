"""The simulated store, and a process's connection to it, on which each request is a step."""

from contextlib import contextmanager

from celery_dlock.backends import StepBackend
from celery_dlock.backends._memory import SortedRows
from celery_dlock.backends._rows import carry_out, notified
from celery_dlock.backends._step import Put, family_of, is_index, is_list, micros


class Tables(StepBackend):
    """Carries steps out with the code that defines them, on the simulated clock."""

    def __init__(self, unix_time):
        super().__init__("simulated://", "dlock")
        self._time, self._now, self._stamp = unix_time, 0, 0
        self._stored, self._listed = {}, set()
        self.listeners = {}
        #: Is told of each id that a list has for the first time.
        self.on_new_entry = lambda: None
        #: Is told each time that a row is put in a list.
        self.on_entry = lambda: None
        #: Is told the name and the row of each lease that has expired.
        self.on_expiry = lambda name, row: None

    def names(self, families=None):
        self._now = micros(self._time())
        for name in list(self._stored):
            rows = self._rows_of(name)
            if rows.by_id and not is_index(name) and (not families or family_of(name) in families):
                yield name, rows.load

    def lists(self):
        """Those that have rows, without the indexes."""
        return [x for x, rows in self._stored.items() if rows.by_id and x.key and is_list(x)]

    def _apply(self, step):
        self._now = micros(self._time())
        stamp = max(self._stamp + 1, self._now)
        self._stamp = stamp + len(step.batches)
        reply = carry_out(step, self._rows_of, self._now, stamp)
        for batch, stamp in zip(step.batches, reply.stamps, strict=True):
            for change in batch.changes if stamp else ():
                is_entry = type(change) is Put and change.name.key and is_list(change.name)
                if is_entry and change.id not in self._listed:
                    self._listed.add(change.id)
                    self.on_new_entry()
                if is_entry:
                    self.on_entry()
        for id in notified(step, reply) if self.listeners else ():
            if id in self.listeners:
                self.listeners[id].wake()
        return reply

    def _rows_of(self, name):
        if (rows := self._stored.get(name)) is None:
            rows = self._stored[name] = SortedRows()
        elif rows.by_id and not is_list(name):
            while (front := rows.front(1, 0)) and front[0].at <= self._now:
                rows.delete(front[0].id)
                self.on_expiry(name, front[0])
        return rows


class Connection(StepBackend):
    capabilities = None

    def __init__(self, process, tables, wake_ups):
        super().__init__("simulated://", tables.prefix)
        self._process, self._tables, self.wake_ups = process, tables, wake_ups
        self.capabilities = StepBackend.capabilities.fget(self)

    def names(self, families=None):
        raise NotImplementedError("no call may need a list of all names")

    @contextmanager
    def listen(self, id):
        self._tables.listeners[id] = listener = _Listener(self._process.scheduler)
        try:
            yield listener.sleep
        finally:
            del self._tables.listeners[id]

    def _apply(self, step):
        return self._process.step("write" if step.batches else "read", self._tables.apply, step)


class _Listener:
    def __init__(self, scheduler):
        self._scheduler, self._alarm, self._is_notified = scheduler, [], False

    def sleep(self, seconds):
        if not self._is_notified:
            self._scheduler.sleep(seconds, self._alarm)
        self._is_notified = False

    def wake(self):
        self._is_notified = True
        while self._alarm:
            self._scheduler.interrupt(self._alarm.pop())
