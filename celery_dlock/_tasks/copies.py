"""An exchange may copy a message to several queues. Each copy is a call, under the one task id.

The ``sending`` of such a call ends with its queue, so that each has a done marker of its own.
"""

from celery_dlock._tasks import marks
from celery_dlock._tasks.call import Call
from celery_dlock._tasks.parcel import Envelope

_AT = "@"


def tell_apart(call: Call) -> None:
    """Under "skip" and "raise" a copy that meets another is a duplicate, as any such call is."""
    passport, request = call.passport, call.request
    is_new = not (passport.entry or passport.waits or _AT in passport.sending)
    if is_new and call.options.waits and request.delivery_info.get("exchange"):
        source = Envelope.of(request.properties).source
        place = f"{source.queue} {request.hostname}" if source.broadcast else source.queue
        passport.sending += _AT + marks.digest(place)


def are_separate(one: str, other: str) -> bool:
    """Whether two sendings with the same task id went to different queues."""
    first, second = one.partition(_AT)[2], other.partition(_AT)[2]
    return bool(first and second and first != second)
