"""One run, from the start of its servers to the last line of its journal."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import cycle, islice

from tests.faults import faults, schedule
from tests.faults.brokers import BROKERS
from tests.faults.checker.draining import idle_bound
from tests.faults.counter import Counters
from tests.faults.crew import Observer, Sender, Worker
from tests.faults.journal import Journal
from tests.faults.stores import STORES
from tests.faults.terms import BACK_OFF, RESERVATION_TTL, SENDERS, SLACK, TTL, WORKERS
from tests.support.servers import Redis
from tests.support.waiting import until

#: For how many seconds the senders can go on past their number, while faults are still to come.
_OVERTIME = 1800
#: These events show no progress. A call that is stuck may be woken again and again.
_IDLE = "wake", "wake_called_off", "backlog"
_RESULT = "celery-task-meta-"


class Run:
    """``terms`` are the command's arguments. The journal and the logs are left in ``folder``."""

    def __init__(self, terms, folder):
        self._terms, self._folder = terms, folder
        self._journal = Journal(folder, "run")
        self._seen_empty = False

    def __call__(self):
        with ExitStack() as self._stack:
            self._start()
            self._strike()
            self._drain()
            self._conclude()
        return self._journal.read()

    def _start(self):
        terms, enter = self._terms, self._stack.enter_context
        self._store = store = enter(STORES[terms.store]())
        self._broker = enter(BROKERS[terms.broker]())
        self._results = enter(Redis())  # Spared all faults, since it holds evidence.
        settings = {
            **vars(terms),
            "folder": str(self._folder),
            "broker_url": self._broker.url,
            "transport_options": self._broker.transport_options,
            "results": self._results.url,
            "store": store.url,
            "options": store.options,
            "parking": store.parking,
            "interval": SENDERS / terms.rate,
        }
        shown = {name: getattr(terms, name) for name in ("store", "broker", "mark_lifetime")}
        self._journal.write("terms", parking=store.parking, **shown)
        store.await_ready()
        numbers = range(terms.tasks + terms.rate * _OVERTIME)
        pools = list(islice(cycle(terms.pool), max(WORKERS, len(terms.pool))))
        farthest = terms.distance / 1000
        distances = [farthest * i / (len(pools) - 1) for i in range(len(pools))]
        random.Random(f"{terms.seed} distances").shuffle(distances)

        def member(seat, url, distance):
            return seat, self._journal, settings | {"store": url}, store.ports, distance

        self._workers = self._hire(
            Worker(*member(f"{pool}{i}", url, distances[i]), pool=pool)
            for i, (pool, url) in enumerate(zip(pools, cycle(store.urls)))
        )
        (self._observer,) = self._hire([Observer(*member("observer", store.url, 0))])
        self._senders = self._hire(
            Sender(
                *member(f"sender{i}", store.url, farthest * i / SENDERS),
                numbers=numbers[i::SENDERS],
            )
            for i in range(SENDERS)
        )

    def _hire(self, members):
        members = [self._stack.push(member) for member in members]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda member: member.start(), members))

    def _strike(self):
        terms = self._terms
        kinds = terms.only or [*faults.KINDS, self._store.fault]
        victims = {
            "worker": self._workers,
            "sender": self._senders,
            "broker": [self._broker],
            "store": [self._store],
        }
        planned = schedule.plan(terms.seed, kinds, terms.faults, terms.tasks)
        schedule.follow(planned, terms.seed, victims, self._journal)
        self._journal.write("calm")
        (self._folder / "faults-over").touch()
        for sender in self._senders:
            assert sender.process.wait(120 + 10 * terms.tasks / terms.rate) == 0, sender.logs()

    def _drain(self):
        """Wait until nothing is left, or what is left has outstayed its bound."""
        lines = self._journal.read
        lifetime = max(self._terms.mark_lifetime, RESERVATION_TTL + BACK_OFF) + SLACK

        def patience():
            misses = max(line.get("misses", 0) for line in lines())
            return max(idle_bound(misses), lifetime + self._store.purge)

        def is_over():
            time.sleep(0.25)
            latest = next(x for x in reversed(lines()) if x["event"] not in _IDLE)
            quiet = time.monotonic() - latest["at"]
            # A message that was acknowledged early is in neither store nor broker for a moment.
            if quiet <= TTL:
                return False
            self._seen_empty = not any(self._leftovers())
            return self._seen_empty or quiet > patience()

        with suppress(AssertionError):  # What never comes to rest is among the leftovers.
            until(is_over, timeout=2 * patience() + 120)

    def _leftovers(self):
        yield from self._store.contents()
        yield from (f"the broker's {name}" for name in self._broker.contents())

    def _conclude(self):
        for member in *self._workers, self._observer:
            assert member.running, member.logs()[-4000:]
        now = time.monotonic()
        until(
            lambda: self._journal.latest("backlog").get("began", 0) > now, what=self._observer.logs
        )
        results = self._results.client
        states, values = {}, {}
        for text in results.mget(results.keys(f"{_RESULT}*")):
            meta = json.loads(text)
            id, result = meta["task_id"], meta["result"]
            states[id] = [meta["status"], result["exc_type"] if isinstance(result, dict) else None]
            if meta["status"] == "SUCCESS":
                values[id] = result
        # A second look could catch what a purge writes for a moment.
        leftovers = [] if self._seen_empty else list(self._leftovers())
        final = {"counters": Counters(results).totals(), "leftovers": leftovers}
        self._journal.write("final", states=states, values=values, **final)
