"""Makes a whole case from a seed: its calls, its workers, its timing and its faults."""

import math
import random

from tests.simulation.checks import check
from tests.simulation.faults import Seeded
from tests.simulation.history import Call, Case, Override, Pause
from tests.simulation.scheduler import Violation
from tests.simulation.tasks import KINDS, MOST_ITEMS, TTL

_EVERYDAY_KINDS = ("skip", "raise", "retry", "queue", "coalesce", "lock")
#: By key: the numbers that an operator may give it.
_OVERRIDES = {"db": (0, 1, 4), "gpu": (0, 2, 7), "api": (0, 5, 50), "tokens": (0, 3, 12)}
#: Urgencies. A call with no priority is the least urgent on RabbitMQ, and the most on Redis.
AS_RABBITMQ, AS_REDIS = (0, 0, 3, 9), (-9, -9, -6, 0)


def play(stage, seed, tracer=None, kinds=(), alter=None):
    """``alter`` is given the case and the dice, and may change the case."""
    dice = random.Random(seed)
    faults = dice.choice([0, 0, 1, 3, 6])
    if seed % 25 == 24 and not kinds:
        case, faults, steps = _everyday(dice), 10, 7
    else:
        case, steps = _crowded(dice, seed, kinds, is_faulty=faults > 0), 10
    if alter:
        alter(case, dice)
    numbers = {dice.randint(1, steps * len(case.calls)) for _ in range(faults)}
    # Faults that come close together strike the recovery from each other.
    numbers |= {number + dice.randint(1, 30) for number in sorted(numbers) if dice.random() < 0.3}
    chooser = Seeded(dice, numbers, jitter=dice.choice([0.001, 0.02, 0.1]))
    try:
        check(world := stage.play(case, chooser, seed, tracer))
    except Violation as violation:
        raise violation.replayed_by(f"--replay {seed}") from None
    return world


def _everyday(dice):
    """Many calls over many keys, of which few meet."""
    keys = [f"k{number}" for number in range(60)]
    calls = [_call(dice, dice.choice(_EVERYDAY_KINDS), n * 0.03, keys) for n in range(1000)]
    return Case(calls, workers=3, slots=3, direct=True, transit=(0.0, 0.001))


def _crowded(dice, seed, kinds, is_faulty):
    """A few calls of any kind, on so few keys that most of them meet."""
    kinds = kinds or _kinds(dice, seed)
    keys, gap = "xyzw"[: dice.randint(2, 4)], dice.choice([0.001, 0.01, 0.03, 0.1])
    calls, now = [], 0.0
    for _ in range(dice.choice([3, 5, 8, 15, 40])):
        now += dice.expovariate(1 / gap)
        calls.append(_call(dice, dice.choice(kinds), now, keys))
    if dice.random() < 0.2:
        give_priorities(calls, dice, AS_REDIS if seed % 2 else AS_RABBITMQ)
    used = [key for key in _OVERRIDES if any(key in call.needs for call in calls)]
    changed = [dice.choice(used)] if used and dice.random() < 0.3 else []
    is_slow = dice.random() < 0.03
    paused = dice.sample([*keys, "api", "db", "pool"], dice.choice([0, 0, 0, 2]))
    return Case(
        calls,
        [Pause(key, dice.uniform(0, now), 0.3, dice.choice([None, 0.05])) for key in paused],
        [Override(x, dice.uniform(0, now), dice.choice(_OVERRIDES[x]), 0.6) for x in changed],
        workers=dice.randint(1, 3),
        slots=dice.randint(1, 3),
        sweeps=is_faulty or is_slow,
        announced=seed % 7 > 0,
        prefork=dice.random() < 0.5,
        direct=dice.random() < 0.7,
        distance=dice.choice([0.0, 0.0, 0.002, dice.uniform(0, 0.05), 0.05]),
        wake_ups=dice.random() < 0.8,
        transit=(0.0, 2.5 * TTL if is_slow else dice.choice([0.001, 0.001, 0.05])),
    )


def give_priorities(calls, dice, among):
    for call in calls:
        call.priority = 0 if call.kind.is_local else dice.choice(among)


def _kinds(dice, seed):
    """Each kind has its turn. The others are often among those that share a need with it."""
    first = list(KINDS)[(seed - seed // 25) % len(KINDS)]
    shared = Call(first).needs - {"x", "y"}
    rivals = [name for name in KINDS if shared & Call(name).needs]
    among = dice.choice([list(KINDS), rivals or list(KINDS)])
    return [first, *dice.choices(among, k=dice.choice([0, 1, 1, 2, 3]))]


def _call(dice, kind, now, keys):
    a, b = dice.sample(keys, 2)
    chance = dice.random()
    call = Call(
        kind,
        now,
        a,
        b,
        seconds=1.2 * TTL if 0.5 < chance < 0.503 else dice.choice([0.001, 0.01, 0.05]),
        retries=(dice.choice([0.0, 0.1]),) if chance < 0.06 else (),
        fails=0.04 < chance < 0.08,
        revoked_at=now + dice.uniform(0, 0.1) if chance > 0.97 else math.inf,
    )
    if call.kind.policy == "cancel":  # A body that ends sooner is never interrupted.
        call.seconds = dice.choice([call.seconds, 0.35, 0.9])
        call.cleanup = 1.2 * TTL if dice.random() < 0.03 else dice.choice([0.001, 0.1])
    elif call.kind.policy == "collect":  # Only the first call of a run can retry.
        call.size = dice.choice([1, 1, 1, 2, 3, MOST_ITEMS + 1])
        call.retries += (0.05,) * (dice.random() < 0.15)
        call.halves = dice.random() < 0.5
    return call
