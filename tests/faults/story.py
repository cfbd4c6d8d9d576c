"""Makes up a journal, for tests of the checker."""

import itertools

from tests.faults.checker import judge
from tests.faults.checker.history import History
from tests.faults.terms import keys_of


class Story:
    """A task has ``a=0`` by default. Times are seconds, and the faults stop at ``calm``."""

    def __init__(self):
        self.calm, self.states, self.counters, self.leftovers = 1000, {}, {}, []
        self.values, self.store, self.broker = {}, "redis", "redis"
        self._lines, self._keys, self._numbers = [], {}, itertools.count(1)

    def note(self, event, at, who="run", pid=1, **facts):
        self._lines.append({"event": event, "at": at, "who": who, "pid": pid, **facts})

    def call(self, kind, *ids, at=0, answer=None, a=0, b=0):
        """Several ids make a chain."""
        links = [[id, kind, keys_of(kind, a, b)] for id in ids or [None]]
        self._keys |= {id: keys for id, _, keys in links}
        self.note("call", at, "sender", links=links)
        if answer:
            self.note("answer", at, "sender", id=answer)

    def send(self, id, kind="charge", at=0, **arguments):
        self.call(kind, id, at=at, answer=id, **arguments)
        self.put(id, at)

    def put(self, id, at, tag=None, attempt=0):
        self.note("put", at, id=id, attempt=attempt, tag=tag or id)

    def park(self, id, at):
        self.visit(id, at - 0.01)
        self.note("parking", at - 0.001, id=id, entry=id)
        self.note("park", at - 0.001, id=id, began=at - 0.001)

    def fetch(self, id, at, worker="w1", tag=None, attempt=0, **facts):
        delivery = next(self._numbers)
        facts |= {"attempt": attempt, "tag": tag or id, "delivery": delivery}
        self.note("fetch", at, worker, id=id, **facts)
        self.note("begin", at, worker, delivery=delivery)
        return delivery

    def visit(self, id, at, worker="w1", tag=None, attempt=0):
        """A delivery that does not run."""
        self.note("done", at + 0.01, delivery=self.fetch(id, at, worker, tag, attempt))
        self.note("ack", at + 0.01, worker, tag=tag or id)

    def run(self, id, start, end, worker="w1", *, fence=None, lost=False, refused=False, **how):
        """With ``killed`` it is last seen at ``end``; with ``unacked`` it ends unacknowledged."""
        killed, unacked = how.pop("killed", False), how.pop("unacked", False)
        items, fails = how.pop("items", ()), how.pop("fails", False)
        delivery = self.fetch(id, start - 0.01, worker, **how)
        keys = self._keys[id]
        fences = dict.fromkeys(keys, fence or delivery)
        self.note("start", start, delivery=delivery, lost=False, fences=fences, items=items)
        last = "step" if killed else "end"
        self.note(last, end, delivery=delivery, lost=lost, refused=keys * refused, fails=fails)
        if not killed:
            self.note("done", end, delivery=delivery)
            for each in id, *items:
                self.states[each] = ["FAILURE", "ArithmeticError"] if fails else ["SUCCESS", None]
                self.values[each] = delivery
        if not (killed or unacked):
            self.note("ack", end, worker, tag=how.get("tag") or id)

    def fault(self, kind, victim, since, until, child=None):
        self.note("fault", until, kind=kind, victim=victim, since=since, child=child)

    def judge(self):
        """The rules that are broken, and the kinds of the faults for which something is excused."""
        self.note("terms", -1, parking=True, mark_lifetime=30, store=self.store, broker=self.broker)
        self.note("calm", self.calm)
        final = {
            name: getattr(self, name) for name in ("states", "values", "counters", "leftovers")
        }
        self.note("final", 2000, **final)
        breaches, self.excuses = judge(History(self._lines))
        return {breach.rule for breach in breaches}, [x.fault.kind for x in self.excuses]
