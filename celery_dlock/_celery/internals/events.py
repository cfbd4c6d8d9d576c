"""Keeps the events that one thread sends while another is publishing the earlier ones.

A worker collects its task events in a list. Older releases of Celery publish that list and then
empty it, which drops whatever a pool thread has added meanwhile.
"""

from collections import defaultdict
from typing import Any


class _Collected(list[object]):
    published = 0

    def __setitem__(self, where: Any, value: Any) -> None:
        del self[: self.published]


def keep_late_events(dispatcher: Any) -> None:
    publish = dispatcher._publish

    def publish_those_so_far(event: object, *args: object, **options: object) -> object:
        if isinstance(event, _Collected):
            event.published = len(event)
            event = event[: event.published]
        return publish(event, *args, **options)

    earlier = {group: _Collected(each) for group, each in dispatcher._group_buffer.items()}
    dispatcher._group_buffer = defaultdict(_Collected, earlier)
    dispatcher._publish = publish_those_so_far
