"""Small cases, played under every plan within a bound. A plan says what happens at which step."""

from dataclasses import replace

from tests.simulation.checks import check
from tests.simulation.faults import DELAYS, Fault, Planned
from tests.simulation.history import Call, Case, Override, Pause
from tests.simulation.scheduler import Violation


def _three(*kinds, **more):
    """The second and the third call come while the first runs."""
    kinds = (kinds * 3)[:3]
    calls = [kind if isinstance(kind, Call) else Call(kind) for kind in kinds]
    return Case([replace(call, at=call.at or n * 0.001) for n, call in enumerate(calls)], **more)


CASES = {
    **{kind: _three(kind) for kind in ("skip", "raise", "retry", "queue", "coalesce", "join")},
    **{kind: _three(kind) for kind in ("debounce", "dedupe", "skip-dedupe", "hold", "rate")},
    **{kind: _three(kind) for kind in ("ordered", "ordered-early-ack")},
    "ordered-retry": _three(Call("ordered", retries=(0.05,)), "ordered", "ordered"),
    "ordered-slots": _three("ordered-slots", Call("slots", a="y"), Call("ordered-slots", a="z")),
    "transfer": _three("queue", "transfer", Call("queue", a="y")),
    "skip-transfer": _three(Call("skip", a="y"), "skip-transfer", Call("skip", at=0.001)),
    "readers": _three("reader", "queue", "reader"),
    "lock": _three("queue", "lock", "queue"),
    "shared-lock": _three("lock", "shared-lock", "queue"),
    "direct-transfer": _three(Call("queue", a="y"), "direct-transfer", "queue"),
    "direct": _three("queue", direct=True),
    "direct-child": _three("queue", direct=True, prefork=True),
    "direct-early-ack": _three("early-ack", direct=True, prefork=True),
    "direct-ordered": _three("ordered", direct=True, prefork=True),
    "cancel": _three(Call("cancel", seconds=0.6), Call("cancel", 0.01), Call("cancel", 0.011)),
    "cancel-retry": _three(Call("cancel", retries=(0.05,)), "queue", Call("cancel", 0.03)),
    "collect": _three("collect-debounce"),
    "collect-direct": _three("collect", direct=True, prefork=True, announced=False),
    "collect-retry": _three(
        Call("collect-debounce", retries=(0.05,), halves=True),
        Call("collect-debounce", size=3),
        Call("collect-debounce", 0.12),
    ),
    "tenants": _three("fair-key", "fair-key", Call("fair-key", a="y")),
    "quota": _three("heavy-quota", "heavy-quota", "quota"),
    "override": _three("light", overrides=[Override("gpu", 0.0005, 0, 0.1)]),
    "pause": _three("queue", "skip", "reader", pauses=[Pause("x", 0.0005, 0.1)]),
}

#: Each has the timing that a race needs, which one pre-emption then brings out.
RACES = {
    "turn-for-a-lock-that-has-left": _three("queue", "shared-lock", "queue", wake_ups=False),
    "entry-of-a-call-that-has-left": _three(
        "queue", "direct-transfer", Call("queue", a="y"), wake_ups=False
    ),
    "ordered-call-that-has-ended": Case(
        [
            Call("slots", a="y"),
            Call("slots", a="z"),
            Call("ordered-slots", 0.001, seconds=0.005),
            Call("queue", 0.002, seconds=0.05),
        ],
        slots=2,
    ),
    "pause-in-its-other-line": Case(
        [Call("queue", a="y"), Call("ordered-transfer", 0.001)], [Pause("x", 0.005, 0.1)]
    ),
    "turn-of-a-younger-call": Case(
        [Call("skip-slots"), Call("queue", 0.001, seconds=0.095), Call("queue", 0.002)],
        [Pause("db", 0.0, 0.1)],
        slots=2,
        transit=(0.005, 0.005),
    ),
    "countdown-of-a-call-that-has-ended": Case(
        [Call("ordered", retries=(0.03,), seconds=0.02), Call("ordered", 0.04)]
    ),
    "call-just-before-a-timer": Case([Call("debounce"), Call("debounce", 0.0997)], workers=1),
}
CASES |= RACES


def play(stage, name, plan, tracer=None):
    """Returns what could have happened at each step. With no fault, there is no sweep.

    A `Case` may be given in place of a name.
    """
    case = name if isinstance(name, Case) else CASES[name]
    case = replace(
        case,
        calls=[replace(call, visits=[], faults=[]) for call in case.calls],
        pauses=[replace(pause) for pause in case.pauses],
        overrides=[replace(override) for override in case.overrides],
        sweeps=any(fault not in DELAYS for fault in plan.values()),
    )
    chooser = Planned(plan)
    try:
        check(stage.play(case, chooser, tracer=tracer))
    except Violation as violation:
        if isinstance(name, Case):
            raise Violation(violation.check, f"{violation.text}, at {as_text(plan)}") from None
        raise violation.replayed_by(f"--replay {name} {as_text(plan)}") from None
    return chooser.choices


def explore(stage, name, *, faults, preemptions, plan=None):
    """Play every plan that has at most so many of each. Returns their number."""
    plan, runs = plan or {}, 1
    choices = play(stage, name, plan)
    for number in range(max(plan, default=0) + 1, len(choices) + 1) if faults + preemptions else ():
        for fault in choices[number - 1]:
            left = (faults, preemptions - 1) if fault in DELAYS else (faults - 1, preemptions)
            if min(left) >= 0:
                longer = {**plan, number: fault}
                runs += explore(stage, name, faults=left[0], preemptions=left[1], plan=longer)
    return runs


def as_text(plan):
    return " ".join(f"{number}:{fault.value}" for number, fault in plan.items())


def read_plan(words):
    return {int(number): Fault(fault) for number, fault in (word.split(":") for word in words)}
