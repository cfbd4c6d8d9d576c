"""The simulated store, and a process's connection to it, on which each request is a step."""

from bisect import bisect_left, insort
from contextlib import contextmanager

from celery_dlock.backends import Backend, Entry, Name, Waitlist
from celery_dlock.backends._record import Record


class Leases(Backend):
    """Keeps the package's own records, but not as text."""

    _lists_holders = True

    def __init__(self, unix_time):
        super().__init__("simulated://", "dlock")
        self._time, self._records = unix_time, {}
        self.waitlist = Lists(unix_time)
        #: Is told the name and the owner of each lease that has expired.
        self.on_expiry = lambda name, owner: None

    def acquire(self, name, claim, also=""):
        waiting = claim.fair and name in self.waitlist.lists
        answer = self._record(name).acquire(claim, floor=0, waiting=waiting)
        return answer._replace(also=self.inspect(Name(name.key, also))) if also else answer

    def renew(self, leases, hurry):
        return [self._record(name).renew(owner, ttl) for name, owner, ttl in leases]

    def release(self, name, owner, *, keep_hold=True, unless_contested=False):
        record = self._record(name)
        released = record.release(owner, keep_hold=keep_hold, unless_contested=unless_contested)
        if name not in self.waitlist.lists:
            return released
        self.waitlist.quiet_until.pop(name, None)
        return released._replace(waiting=True)

    def inspect(self, name):
        return self._record(name).tenures() if name in self._records else []

    def scan(self):
        return ((name, found) for name in list(self._records) if (found := self.inspect(name)))

    def _record(self, name):
        record = self._records.get(name) or self._records.setdefault(name, Record(0))
        record.now = now = int(self._time() * 1000)
        for lease in record.leases:
            if lease["expires"] <= now and lease["hold"] <= now:
                record.leases = [other for other in record.leases if other is not lease]
                self.on_expiry(name, lease["owner"])
        return record


class Lists(Waitlist):
    def __init__(self, unix_time):
        self._time, self._last_rank = unix_time, 0
        #: By name: (rank, id, due, entry), in order.
        self.lists = {}
        #: Until when a list needs no look. One that has changed since `neglected` is not here.
        self.quiet_until = {}
        self.on_park = lambda name, entry: None

    def park(self, name, id, data, *, due, room, rank=None):
        if self.length(name) >= room:
            return False
        if rank is None:
            rank = self._last_rank = max(self._last_rank + 1, int(self._time() * 1e6))
        self.remove(name, id)
        entry = Entry(id, rank, data)
        insort(self.lists.setdefault(name, []), (rank, id, self._time() + due, entry))
        self.quiet_until.pop(name, None)
        self.on_park(name, entry)
        return True

    def first(self, name, count, skip=0):
        return [row[3] for row in self.lists.get(name, ())[skip : skip + count]]

    def find(self, name, id_prefix):
        return [row[3] for row in self.lists.get(name, ()) if row[1].startswith(id_prefix)]

    def due(self, name, count):
        now = self._time()
        rows = sorted((row[2], row[1], row[3]) for row in self.lists.get(name, ()) if row[2] <= now)
        return [entry for _, _, entry in rows[:count]]

    def remove(self, name, id):
        for row in (rows := self.lists.get(name, ())):
            if row[1] == id:
                del rows[bisect_left(rows, row)]
                if not rows:
                    del self.lists[name]
                return

    def length(self, name):
        return len(self.lists.get(name, ()))

    def names(self, most=None):
        return list(self.lists)[:most]

    def neglected(self, most):
        names = [name for name in self.lists if self.quiet_until.get(name, 0) <= self._time()]
        self.quiet_until.update(dict.fromkeys(names[:most], 0))
        return names[:most]

    def postpone(self, name, seconds):
        if name in self.quiet_until and name in self.lists:
            self.quiet_until[name] = min(self._time() + seconds, *(x[2] for x in self.lists[name]))


def _request(kind, method):
    def request(self, *args, **terms):
        return self.process.step(kind, method, self.target, *args, **terms)

    return request


class Connection(Backend):
    _lists_holders = True
    capabilities = None

    def __init__(self, process, store, listeners):
        """Without ``listeners``, which all processes share, the store has no wake-ups."""
        self._url, self.prefix, self.timeout = "simulated://", store.prefix, store.timeout
        self.process, self.target = process, store
        self.waitlist = _ListsConnection(process, store.waitlist, listeners)
        self.capabilities = Backend.capabilities.fget(self)

    acquire = _request("write", Leases.acquire)
    renew = _request("write", Leases.renew)
    release = _request("write", Leases.release)
    inspect = _request("read", Leases.inspect)
    scan = _request("read", Leases.scan)


class _ListsConnection(Waitlist):
    def __init__(self, process, lists, listeners):
        self.process, self.target, self._listeners = process, lists, listeners
        self.wake_ups = listeners is not None

    park = _request("write", Lists.park)
    remove = _request("write", Lists.remove)
    first = _request("read", Lists.first)
    find = _request("read", Lists.find)
    due = _request("read", Lists.due)
    length = _request("read", Lists.length)
    names = _request("read", Lists.names)
    neglected = _request("read", Lists.neglected)
    postpone = _request("write", Lists.postpone)

    def notify(self, name, id):
        def notify():
            if listener := self._listeners.get((name, id)):
                listener.wake()

        self.process.step("write", notify)

    @contextmanager
    def listen(self, name, id):
        self._listeners[name, id] = listener = _Listener(self.process.scheduler)
        try:
            yield listener.sleep
        finally:
            del self._listeners[name, id]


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
