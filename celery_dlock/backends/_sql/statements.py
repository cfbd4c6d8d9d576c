"""What goes into a statement, and what comes out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

#: How many rows one statement may read or delete, so that it ends within the timeout.
BATCH = 2000

Value = str | int


class Result(NamedTuple):
    rows: Sequence[Sequence[Any]]
    #: How many rows the first statement has changed.
    changed: int
