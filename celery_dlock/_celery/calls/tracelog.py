"""Celery logs "ignored" for a call that we did not start, which reads as if it were lost."""

import logging
import sys

from celery_dlock._celery.results import NotStarted


def install() -> None:
    logging.getLogger("celery.app.trace").addFilter(_say_what_happened)


def _say_what_happened(record: logging.LogRecord) -> bool:
    """Celery logs the line while it handles our exception."""
    error, context = sys.exc_info()[1], record.args
    if isinstance(error, NotStarted) and isinstance(context, dict) and "description" in context:
        context["description"] = f"{error.description}: {error}"
    return True
