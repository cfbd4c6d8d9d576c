"""The faults. Each strikes, notes whom and for how long, and returns once all is mended."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from tests.faults.terms import TTL
from tests.support.waiting import until

_SHUTDOWN_PATIENCE = 5 * TTL


class Strike:
    """One fault on one victim: a worker, a sender, the broker or the store."""

    def __init__(self, kind, victim, dice, journal):
        self._kind, self._victim, self._dice, self._journal = kind, victim, dice, journal

    def __call__(self):
        # Else this fault would take the blame for what an unplanned death has lost.
        assert getattr(self._victim, "running", True), self._victim.logs()[-4000:]
        getattr(self, self._kind if self._kind in KINDS else "upset_store")()

    def kill_child(self):
        worker = self._victim
        if worker.pool != "prefork":  # Its bodies run in its only process.
            self.kill_worker()
            return
        children = until(worker.children)
        child = self._journal.latest("step", who=worker.name).get("pid")
        child = child if child in children else min(children)
        with self._noted(child=child):
            os.kill(child, signal.SIGKILL)
            until(lambda: not psutil.pid_exists(child))

    def kill_worker(self):
        with self._noted("kill_worker"):
            self._victim.stop()
        self._victim.start()

    def warm_shutdown(self):
        self._shut_down(signal.SIGTERM)

    def cold_shutdown(self):
        self._shut_down(signal.SIGQUIT)

    def short_freeze(self):
        with self._noted(), self._frozen():
            time.sleep(TTL * self._dice.uniform(0.1, 0.3))

    def long_freeze(self):
        with self._noted(), self._frozen():
            self._outlast_lease()

    def cut(self):
        with self._noted(), self._proxies(refusing=True):
            for proxy in self._victim.proxies:
                proxy.cut()
            time.sleep(TTL * self._dice.choice([0.1, 1.5]))

    def silence(self):
        with self._noted(), self._proxies(silent=True):
            self._outlast_lease()

    def delay(self):
        with self._noted(), self._proxies(delay=self._dice.uniform(0.02, 0.2)):
            time.sleep(TTL)

    def drop_replies(self):
        with self._noted(), self._proxies(replies_to_drop=self._dice.randint(2, 8)):
            time.sleep(TTL / 3)

    def clock_jump(self):
        with self._noted():
            self._victim.clock.set(self._dice.choice([-1, 1]) * self._dice.choice([60, 86400]))
            time.sleep(TTL)
            self._victim.clock.set(0)

    def kill_sender(self):
        sender = self._victim
        with self._noted():
            for _ in range(500):  # Most of a sender's time is spent between calls.
                sender.freeze()
                call, answer = (
                    self._journal.latest(x, who=sender.name) for x in ("call", "answer")
                )
                if call.get("number") != answer.get("number"):
                    break
                sender.thaw()
                time.sleep(0.002)
            sender.stop()
        sender.start()

    def restart_broker(self):
        with self._noted():
            self._victim.restart()

    def upset_store(self):
        with self._noted():
            self._victim.upset(self._dice)

    def _shut_down(self, number):
        with self._noted(), suppress(subprocess.TimeoutExpired):
            self._victim.process.send_signal(number)
            self._victim.process.wait(_SHUTDOWN_PATIENCE)
        if self._victim.running:  # As a supervisor would.
            self._victim.log_stacks()
            self.kill_worker()
        else:
            self._victim.start()

    def _outlast_lease(self):
        """If the victim has the slow key, wait for a rival too, so that it returns to find one."""
        holder = slow_holder(self._journal)
        time.sleep(TTL * 1.2)
        if holder == self._victim.name:
            with suppress(AssertionError):  # The other workers may be down.
                until(lambda: slow_holder(self._journal) not in (holder, None), timeout=TTL)

    @contextmanager
    def _noted(self, kind=None, **facts):
        victim, since = getattr(self._victim, "name", None), time.monotonic()
        yield
        self._journal.write("fault", kind=kind or self._kind, victim=victim, since=since, **facts)

    @contextmanager
    def _frozen(self):
        self._victim.freeze()
        yield
        self._victim.thaw()

    @contextmanager
    def _proxies(self, **state):
        for proxy in self._victim.proxies:
            vars(proxy).update(state)
        yield
        self._victim.heal()


def slow_holder(journal, for_at_least=0):
    """The worker that last began a slow body, unless that has ended."""
    start = journal.latest("start", kind="slow")
    if start and not journal.latest("end", delivery=start["delivery"]):
        return start["who"] if time.monotonic() - start["at"] >= for_at_least else None
    return None


#: Each kind's victim. The store adds a kind of its own.
KINDS = {
    **dict.fromkeys(("kill_child", "kill_worker", "warm_shutdown", "cold_shutdown"), "worker"),
    **dict.fromkeys(("short_freeze", "long_freeze", "clock_jump"), "worker"),
    **dict.fromkeys(("cut", "silence", "delay", "drop_replies"), "worker"),
    "kill_sender": "sender",
    "restart_broker": "broker",
}
