"""When each fault strikes, and whom. Faults overlap, but a victim has one at a time."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.faults.faults import KINDS, Strike, slow_holder
from tests.faults.terms import TTL
from tests.support.waiting import until

_PATIENCE = 600


def plan(seed, kinds, count, calls):
    """Each fault's kind, after the number of the call at which it is due.

    So faults spread over the load however fast it goes. Every kind comes once in each round.
    """
    dice = random.Random(f"{seed} plan")
    rounds = [kind for _ in range(0, count, len(kinds)) for kind in dice.sample(kinds, len(kinds))]
    return [
        (int((i + dice.random()) * calls / count), kind) for i, kind in enumerate(rounds[:count])
    ]


def _has_reached(number, senders, journal):
    for sender in senders:
        assert sender.running, sender.logs()[-4000:]
    return journal.latest("call")["number"] >= number


def follow(planned, seed, victims, journal):
    """``victims`` has a list for each of "worker", "sender", "broker" and "store"."""
    strikes = {}

    def free(kind):
        candidates = victims[KINDS.get(kind, "store")]
        if kind == "kill_child":
            candidates = [x for x in candidates if x.pool == "prefork"] or candidates
        return [x for x in candidates if x not in strikes or strikes[x].done()]

    def holding(kind):
        # Frozen late in its body, it ends and releases while its successor still runs.
        holder = slow_holder(journal, for_at_least=TTL if kind == "long_freeze" else 0)
        return [x for x in free(kind) if getattr(x, "name", "") == holder]

    def choose(kind, dice):
        """Whoever has the slow key is preferred, being sure to have a lease in hand."""
        if kind == "long_freeze":
            with suppress(AssertionError):
                until(lambda: holding(kind), timeout=2 * TTL)
        candidates = holding(kind) or until(lambda: free(kind), timeout=_PATIENCE)
        return candidates[int(dice.random() * len(candidates))]

    until(lambda: journal.latest("start"))
    with ThreadPoolExecutor(sum(map(len, victims.values()))) as pool:
        for number, (due, kind) in enumerate(planned):
            until(
                lambda due=due: _has_reached(due, free("kill_sender"), journal), timeout=_PATIENCE
            )
            dice = random.Random(f"{seed} fault {number}")
            victim = choose(kind, dice)
            if victim in strikes:
                strikes[victim].result()
            strikes[victim] = pool.submit(Strike(kind, victim, dice, journal))
    for strike in strikes.values():
        strike.result()
