"""What a rule can find."""

from typing import NamedTuple

from tests.faults.checker.history import Fault
from tests.faults.checker.manual import Allowance


class Breach(NamedTuple):
    rule: int
    text: str


class Excuse(NamedTuple):
    #: The run or the task that it happened to.
    subject: object
    allowance: Allowance
    fault: Fault
