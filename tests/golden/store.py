"""A store that writes each call into the trace. It is built on the public contract alone."""

import json
import os
import time

from celery_dlock.backends import Backend, Claim, Waitlist, open_backend
from tests.golden.broker import header
from tests.golden.trace import show, words


class Store(Backend):
    #: Every call fails.
    down = False
    #: The next call to the method of this name takes effect, and then fails.
    loses_reply_to = None

    def __init__(self, trace):
        super().__init__("golden://", "dlock")
        self.trace = trace
        #: Calls to this one are not recorded.
        self.memory = open_backend("memory://", {"clock": time.monotonic})
        self.waitlist = _Waitlist(self)

    def call(self, kind, request, perform, describe):
        if self.down:
            self.trace.add(kind, f"{request} -> unavailable")
            raise self.unavailable("down")
        answer = perform()
        lost = request.split()[0] == self.loses_reply_to
        self.trace.add(kind, words(request, "->", describe(answer), reply_lost=lost))
        if lost:
            self.loses_reply_to = None
            raise self.unavailable("no reply")
        return answer

    def acquire(self, name, claim, also=""):
        terms = {f: v for f, v in claim._asdict().items() if v != Claim._field_defaults.get(f)}
        owner = self._owner(terms.pop("owner"))
        info = self._info(terms.pop("info", ""))
        terms["tag"] = self.trace.name("tag", claim.tag)
        terms["replacing"] = self._owner(claim.replacing)
        request = words("acquire", self.name(name), owner, info, **terms, also=self._facet(also))
        return self.call(
            "store", request, lambda: self.memory.acquire(name, claim, also), self._answer
        )

    def renew(self, leases, hurry):
        # Sorted, since leases that are due at the same moment come in any order.
        each = sorted(words(self.name(n), self._owner(o), ttl=ttl) for n, o, ttl in leases)
        request = words("renew", ", ".join(each), hurry=hurry)
        return self.call("store", request, lambda: self.memory.renew(leases, hurry), show)

    def release(self, name, owner, *, keep_hold=True, unless_contested=False):
        terms = {"drop_hold": not keep_hold, "unless_contested": unless_contested}
        return self.call(
            "store",
            words("release", self.name(name), self._owner(owner), **terms),
            lambda: self.memory.release(
                name, owner, keep_hold=keep_hold, unless_contested=unless_contested
            ),
            lambda released: words(**released._asdict()) or "not held",
        )

    def inspect(self, name):
        return self.call(
            "store",
            f"inspect {self.name(name)}",
            lambda: self.memory.inspect(name),
            lambda tenures: show(self._owners(tenures)),
        )

    def scan(self):
        return iter(self.call("store", "scan", lambda: list(self.memory.scan()), lambda _: "ok"))

    def purge(self):
        self.call("store", "purge", self.memory.purge, lambda _: "ok")

    def risks(self, *, parking):
        return self.call("store", words("risks", parking=parking), list, show)

    def name(self, name):
        return name.key if name.facet == "lock" else f"{name.key}/{self._facet(name.facet)}"

    def _facet(self, facet):
        return self.trace.name("entry" if facet.startswith("send.") else "id", facet)

    def _owner(self, owner):
        return self.trace.name("call" if "-" in owner else "owner", owner)

    def _owners(self, tenures):
        return [self._owner(t.owner) + ("" if t.running else "(hold)") for t in tenures]

    def _answer(self, answer):
        verdict = "refused" if answer.fence is None else "granted"
        holders, also = self._owners(answer.holders), self._owners(answer.also)
        return words(verdict, by=holders, repeated=answer.repeated, also=also)

    def _info(self, text):
        if self.trace.verbatim or not text:
            return text
        info = json.loads(text)
        assert (info.pop("host"), info.pop("pid")) == ("host", os.getpid())
        who = f"{info.pop('task') or 'Lock'}[{info.pop('id') or ''}]"
        info["sending"] = self.trace.name("sending", info.get("sending", ""))
        info["rank"] = self.trace.alias("rank", info.get("rank"))
        info["due"] = info.get("due") and self.trace.moment(info["due"])
        return f"({words(who, **dict(sorted(info.items())))})"


class _Waitlist(Waitlist):
    #: No list has room for more than this.
    room = None

    def __init__(self, store):
        self._store, self._trace, self._real = store, store.trace, store.memory.waitlist

    def park(self, name, id, data, *, due, room, rank=None):
        request = words(
            *("park", self._store.name(name), self._id(id), self._data(data)),
            due=due,
            room=room,
            rank=self._trace.alias("rank", rank),
        )
        room = room if self.room is None else self.room
        return self._store.call(
            "waitlist",
            request,
            lambda: self._real.park(name, id, data, due=due, room=room, rank=rank),
            lambda parked: "ok" if parked else "full",
        )

    def first(self, name, count, skip=0):
        return self._entries("first", name, words(str(count), skip=skip or None), count, skip)

    def find(self, name, id_prefix):
        return self._entries("find", name, self._id(id_prefix, "group"), id_prefix)

    def due(self, name, count):
        return self._entries("due", name, str(count), count)

    def remove(self, name, id):
        request = words("remove", self._store.name(name), self._id(id))
        self._store.call("waitlist", request, lambda: self._real.remove(name, id), lambda _: "ok")

    def length(self, name):
        request = words("length", self._store.name(name))
        return self._store.call("waitlist", request, lambda: self._real.length(name), show)

    def names(self, most=None):
        return self._store.call(
            "waitlist",
            words("names", most=most),
            lambda: self._real.names(most),
            lambda names: show([self._store.name(name) for name in names]),
        )

    def _entries(self, method, name, shown, *arguments):
        return self._store.call(
            "waitlist",
            words(method, self._store.name(name), shown),
            lambda: getattr(self._real, method)(name, *arguments),
            lambda entries: show([self._id(entry.id) for entry in entries]),
        )

    def _id(self, id, kind="entry"):
        return self._trace.name(kind, id)

    def _data(self, data):
        line, _, rest = data.partition(b"\n")
        try:
            waiter = json.loads(line)
            message = None if rest == b"lingering" else json.loads(rest)
            shown = header(self._trace, message["headers"]) if message else rest.decode()
        except (ValueError, KeyError):
            return "(damaged)"
        if self._trace.verbatim:
            return f"{line.decode()} {show(list(message))} {shown}"
        who = f"{waiter['task_name']}[{waiter['task_id']}]"
        group = self._id(waiter["lane"], "group")
        return f"({words(who, limit=waiter['limit'], turn=waiter['turn'], group=group)}) {shown}"
