"""What can happen at a step, and two ways to choose: by a seed, or by a plan."""

from enum import Enum

from tests.simulation.tasks import TTL


class Fault(Enum):
    #: The process dies before the step.
    CRASH = "crash"
    #: A pool's child dies before the step, and its worker lives on.
    CHILD_CRASH = "child-crash"
    #: The process freezes before the step, until its leases have expired.
    FREEZE = "freeze"
    #: The same, between the step and its reply.
    LATE_REPLY = "late-reply"
    #: The reply is slow, but no lease expires meanwhile.
    SLOW_REPLY = "slow-reply"
    #: The request fails, and has no effect.
    LOST_REQUEST = "lost-request"
    #: The request takes effect, and then fails.
    LOST_REPLY = "lost-reply"
    #: The request fails, and takes effect a little later.
    LATE_REQUEST = "late-request"
    #: The store is away for this process, until its leases have expired.
    OUTAGE = "outage"
    #: The broker delivers the message that this thread works on once more.
    DUPLICATE = "duplicate"
    # These two are no faults, but pre-emptions.
    #: The step waits until each other thread has blocked.
    YIELD = "yield"
    #: The step waits for the length of two bodies.
    LAG = "lag"


DELAYS = {Fault.YIELD: 0.0001, Fault.LAG: 0.025}
#: How long a freeze or an outage lasts. A `Lock` has lost its entry by then, too.
STALL = max(1.5 * TTL, 3.5)
SLOW = 0.3
#: The longest that any other step is held up.
JITTER = 0.03

_ANYWHERE = (Fault.CRASH, Fault.FREEZE, *DELAYS)
_WRITE = (*_ANYWHERE, Fault.LATE_REPLY, Fault.LOST_REQUEST, Fault.LOST_REPLY)
#: By the kind of step. To lose the reply to a read is the same as to lose the request.
_POSSIBLE = {
    "local": _ANYWHERE,
    "publish": _WRITE,
    "write": (*_WRITE, Fault.OUTAGE, Fault.SLOW_REPLY, Fault.LATE_REQUEST),
    "read": (*_ANYWHERE, Fault.LATE_REPLY, Fault.LOST_REQUEST, Fault.OUTAGE, Fault.SLOW_REPLY),
}


def possible(kind, from_broker, in_child):
    return (*_POSSIBLE[kind], *[Fault.DUPLICATE] * from_broker, *[Fault.CHILD_CRASH] * in_child)


class Seeded:
    """Every step takes a random time, and those with the given numbers meet a random fault."""

    def __init__(self, random, numbers, jitter):
        self._random, self._numbers, self._jitter = random, numbers, jitter

    def delay(self):
        chance = self._random.random()
        return chance * 0.0005 if chance > self._jitter else chance / self._jitter * JITTER

    def fault(self, number, *step):
        if number not in self._numbers:
            return None
        return self._random.choice([x for x in possible(*step) if x not in DELAYS])


class Planned:
    """Steps take no time, so a thread runs until it blocks, unless the plan says otherwise."""

    def __init__(self, plan):
        self._plan = plan
        #: What could have happened at each step.
        self.choices = []

    def delay(self):
        return 0.0

    def fault(self, number, *step):
        self.choices.append(possible(*step))
        return fault if (fault := self._plan.get(number)) in self.choices[-1] else None
