"""Tells a duplicate delivery of a message from a separate call with the same task id.

An exchange may copy a message to several queues, and then each copy is a call of its own. The
``sending`` of such a call ends with its queue, so that each has its own done marker.
"""

from celery_dlock._core.call import Call
from celery_dlock._core.header import Header
from celery_dlock._core.holders import Busy, info_of
from celery_dlock._core.ids import digest
from celery_dlock.backends import Tenure

_AT = "@"


def from_queue(header: Header, queue: str) -> Header:
    """The header of a message that an exchange has put on this queue."""
    if header.entry or header.waits or _AT in header.sending:
        return header
    return header._replace(sending=header.sending + _AT + digest(queue))


def are_separate(one: str, other: str) -> bool:
    """Whether two sendings with the same task id went to different queues."""
    first, second = one.partition(_AT)[2], other.partition(_AT)[2]
    return bool(first and second and first != second)


def among(call: Call, busy: Busy) -> Tenure | None:
    """The lease of another delivery of this call's message, if it is one of the holders."""
    tag, header = call.tag, call.header
    duplicate = next((tenure for tenure in busy.holders if tenure.tag == tag), None)
    if duplicate and header.from_holder and info_of(duplicate).get("sending") != header.sending:
        return None  # The holder sent a new call under its own id.
    return duplicate


def is_outrun(call: Call, busy: Busy) -> bool:
    """Whether a later attempt of this call holds the key, which shows that this one finished."""
    attempts = (info_of(t).get("attempt", []) for t in busy.holders if call.has_my_id(t))
    return not call.header.from_holder and any(tuple(other) > call.attempt for other in attempts)
