"""Spares Celery's tracer the traceback of an exception that is no error.

For each `Ignore` it copies and formats the traceback twice, and a pool child pickles it. No one
reads that, and it takes longer than all else that is done for a call that has to wait.
"""

import sys
from functools import cache
from typing import Any

from billiard.einfo import ExceptionInfo
from celery.app import trace


class _WithoutTraceback(ExceptionInfo):
    def __init__(self, error: BaseException, *, internal: bool = False) -> None:
        vars(self).update(type=type(error), exception=error, traceback="", internal=internal)


@cache
def omit_traceback_of(kind: type[Exception]) -> None:
    def describe(*args: Any, **kwargs: Any) -> ExceptionInfo:
        error = sys.exc_info()[1]
        if isinstance(error, kind) and not args and kwargs.keys() <= {"internal"}:
            return _WithoutTraceback(error, **kwargs)
        return ExceptionInfo(*args, **kwargs)

    vars(trace)["ExceptionInfo"] = describe
