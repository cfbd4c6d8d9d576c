"""An exchange may copy a message to several queues. Each copy is a call, under the one task id.

The ``sending`` of such a call ends with its queue, so that each has a done marker of its own.
"""

from celery_dlock._celery.broker.messages import ReceivedMessage
from celery_dlock._celery.calls.common import Call
from celery_dlock._leases import markers as marks

_AT = "@"


def tell_apart(call: Call) -> None:
    """Under "skip" and "raise" a copy that meets another is a duplicate, as any such call is."""
    header, request = call.header, call.request
    is_new = not (header.entry or header.waits or _AT in header.sending)
    if is_new and call.options.waits and request.delivery_info.get("exchange"):
        source = ReceivedMessage.of(request.properties).source
        place = f"{source.queue} {request.hostname}" if source.broadcast else source.queue
        header.sending += _AT + marks.digest(place)


def are_separate(one: str, other: str) -> bool:
    """Whether two sendings with the same task id went to different queues."""
    first, second = one.partition(_AT)[2], other.partition(_AT)[2]
    return bool(first and second and first != second)
