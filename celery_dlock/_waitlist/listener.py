"""A place in line for a `Lock` or a direct call, which waits in its own process.

Its entry holds no message. It renews the entry while it waits, so the entry of a process that has
died is soon due, and is removed.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from celery_dlock._core.holders import Caller
from celery_dlock._core.ids import token
from celery_dlock._core.needs import UNLIMITED, Need
from celery_dlock._leases.environment import Environment
from celery_dlock._waitlist.dispatch import BrokerUnavailable, waitlist_of
from celery_dlock._waitlist.line import Line
from celery_dlock._waitlist.needs import Lack, lack_among, lack_of
from celery_dlock._waitlist.sweep import Sweep
from celery_dlock._waitlist.waiter import NO_MESSAGE, Waiter, WaiterInfo, read
from celery_dlock.backends import Claim, Entry, Name

#: How long its entry and its turn last if its process dies.
_TTL = 3.0
_RENEWAL = LONGEST_SLEEP = _TTL / 3


class Sleep(NamedTuple):
    """How long a waiter may sleep before it looks again."""

    #: If something wakes it when its turn comes.
    seconds: float
    #: If nothing does.
    poll: float
    #: Sleeps until the store's wake-up, if the store has those.
    listen: Callable[[float], object] | None = None
    #: Only time has to pass.
    timed: bool = False
    rank: int = 0


class Listener:
    def __init__(
        self, env: Environment, line: Line, caller: Caller, needs: tuple[Need, ...], nested: bool
    ) -> None:
        """It is ``nested`` if its owner holds another key while it waits."""
        self._env, self._line, self._waitlist = env, line, waitlist_of(env.backend)
        self._nested, self._sweep = nested, Sweep(env, line)
        #: The owner of its turn, too.
        self.id, self.needs = token(), needs
        self._info = WaiterInfo(
            broker="",
            task_name=caller.task_name or "",
            task_id=caller.task_id or "",
            limit=needs[0].limit,
            turn=_TTL,
            id=self.id,
            needs=needs,
            since=time.time(),
            listens=True,
        )
        self._rank = 0
        self._began = self._renewed = env.clock.now()
        self._listening = ExitStack()
        self._listen: Callable[[float], object] | None = None

    def look(self, seconds: float, *, follows: bool = False) -> Sleep | None:
        """Returns ``None`` if it is its turn. Otherwise a sleep of at most that long.

        It ``follows`` if an older waiter of this process will tell it when to look. Then it only
        keeps its place.
        """
        follows = follows and not self._nested  # See `_may_pass`.
        if not self._rank:
            self._join()
        elif self._env.clock.now() - self._renewed >= _RENEWAL:
            self._renew(sweeps=not follows)
        lack = Lack(self.needs[0], behind=True) if follows else self._lack()
        if lack is None:
            return None
        return self._sleep(
            min(seconds, lack.seconds + 0.001) if lack.timed else seconds, lack.timed
        )

    def leave(self, *, acquired: bool) -> None:
        self.stop_listening()
        if not self._info.has_one_line:  # Another process may be adding it to a further line.
            self._env.backend.acquire(self._info.departure, Claim(self.id, _TTL))
        self._line.dispatcher.remove(self.needs, self.id)
        # After a success the next waiter could not have an exclusive key anyway.
        if rest := [need for need in self.needs if not (acquired and need.is_exclusive)]:
            self._line.pass_turn(rest, self.id)

    def stop_listening(self) -> None:
        self._listening.close()

    @property
    def _waiter(self) -> Waiter:
        return Waiter(Entry(self.id, self._rank, b""), self._info, NO_MESSAGE)

    def _join(self) -> None:
        first = self._info.needs[0].name
        if self._env.backend.capabilities.wake_ups and not self._listen:
            self._listen = self._listening.enter_context(self._waitlist.listen(first, self.id))
        self._park(first, self.id, rank=None)
        self._rank = self._line.rank_of(first, self.id) or 1
        self._line.wake(first)

    def _renew(self, *, sweeps: bool) -> None:
        self._renewed, needs = self._env.clock.now(), self._info.needs
        listed = [(n.name, e.id) for n in needs for e in self._waitlist.find(n.name, self.id)]
        for line, id in listed or [(needs[0].name, self.id)]:  # It was too slow, and was removed.
            self._park(line, id, rank=self._rank)
            if sweeps:
                with suppress(BrokerUnavailable):
                    self._sweep.look_at(line)

    def _park(self, line: Name, id: str, rank: int | None) -> None:
        data = self._info.wrap(NO_MESSAGE)
        self._waitlist.park(line, id, data, due=_TTL, room=UNLIMITED, rank=rank)

    def _lack(self) -> Lack | None:
        lacks = (lack_of(self._env.backend, need, self._waiter) for need in self._info.needs)
        return next((x for x in lacks if x and not (x.woken or self._may_pass(x))), None)

    def _may_pass(self, lack: Lack) -> bool:
        """The key may be kept idle for a waiter that needs the very key that this thread holds."""
        if not (self._nested and lack.behind and self._renewed > self._began):
            return False
        front = (read(entry, lack.need.key) for entry in self._waitlist.first(lack.need.name, 1))
        return any(waiter and not waiter.info.has_one_line for waiter in front) and not lack_among(
            lack.need, self._waiter, self._env.backend.inspect(lack.need.name)
        )

    def _sleep(self, seconds: float, timed: bool) -> Sleep:
        if timed and not (self._listen or self._env.backend.capabilities.across_processes):
            poll = seconds  # A test's clock, which may have days to go.
        else:
            waited = self._env.clock.now() - self._began
            poll = min(seconds, max(waited / 20, 0.002), 0.1)
        return Sleep(min(seconds, _RENEWAL), poll, self._listen, timed, self._rank)
