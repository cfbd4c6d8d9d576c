"""Judges a run from its journal alone. Nothing in here imports the library."""

from typing import NamedTuple

from tests.faults.checker import (
    backlog,
    draining,
    duplicates,
    exclusion,
    fences,
    order,
    outcomes,
    repeats,
    rivals,
    timing,
)
from tests.faults.checker.findings import Breach, Excuse

RULES = range(1, 8)


class Verdict(NamedTuple):
    breaches: list[Breach]
    excuses: list[Excuse]


def judge(history):
    rules = (
        exclusion,
        fences,
        outcomes,
        repeats,
        rivals,
        duplicates,
        draining,
        order,
        timing,
        backlog,
    )
    found = [finding for rule in rules for finding in rule.check(history)]
    return Verdict(*([x for x in found if isinstance(x, kind)] for kind in (Breach, Excuse)))
