"""Simulated time. Each thread is a greenlet, and only one of them runs at a time."""

from contextvars import Context
from heapq import heappop, heappush
from itertools import count

from greenlet import getcurrent, greenlet

#: The Unix time at which every run starts.
EPOCH = 1_900_000_000.0


class Killed(BaseException):
    """Unwinds a thread of a dead process. Each step that it tries on the way raises this again."""


class Violation(BaseException):
    """A promise was broken. It is no `Exception`, so that the package's code can't catch it."""

    def __init__(self, check, text):
        super().__init__(f"{check}: {text}")
        self.check, self.text = check, text

    def replayed_by(self, arguments):
        return Violation(self.check, f"{self.text}\n  python -m tests.simulation {arguments}")


class Scheduler:
    def __init__(self, idle):
        """``idle`` has the greenlets that earlier runs have left, since a new one is costly."""
        self.time, self._idle = 0.0, idle
        #: The process whose thread is running.
        self.process = None
        self._agenda, self._order, self._main = [], count(), getcurrent()

    def now(self):
        return self.time

    def unix_time(self):
        return EPOCH + self.time

    def start(self, process, function, delay=0.0):
        """Run the function in a new thread. Returns something to `cancel`."""
        heappush(self._agenda, item := [self.time + delay, next(self._order), process, function])
        return item

    def cancel(self, item):
        item[3] = None

    def sleep(self, seconds, alarm=None):
        """The list ``alarm`` is given what `interrupt` needs."""
        process, agenda = self.process, self._agenda
        due = self.time + seconds
        if process.is_dead:
            raise Killed
        if (agenda and agenda[0][0] <= due) or process.frozen_until > due:
            heappush(agenda, item := [due, next(self._order), process, getcurrent()])
            if alarm is not None:
                alarm.append(item)
            self._main.switch()
            if process.is_dead:
                raise Killed
        else:
            self.time = due

    def interrupt(self, item):
        if item[3]:
            self.start(item[2], item[3])
            self.cancel(item)

    def run(self):
        """Until nothing is left to do."""
        agenda = self._agenda
        while agenda:
            item = heappop(agenda)
            due, _, process, thread = item
            if thread is None:
                continue
            if process.frozen_until > due:
                item[0] = process.frozen_until
                heappush(agenda, item)
                continue
            self.time, self.process, item[3] = due, process, None
            process.enter()
            if isinstance(thread, greenlet):
                thread.switch()
            elif not process.is_dead:
                (self._idle.pop() if self._idle else greenlet(self._serve)).switch(thread)

    def stop(self):
        """Unwind the threads that a violation has left."""
        for _, _, process, _ in self._agenda:
            process.is_dead = True
        self.run()

    def _serve(self, function):
        context = Context()
        while True:
            try:
                context.run(function)
            except Killed:  # It may still have had leases in its re-entry scope.
                context = Context()
            self._idle.append(getcurrent())
            function = self._main.switch()
