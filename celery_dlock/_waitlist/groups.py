"""Coalesce groups: of one task's calls that wait for a key, only the one sent last stays."""

from celery_dlock._waitlist.dispatch import Dispatcher
from celery_dlock._waitlist.waiter import Waiter, WaiterInfo, read
from celery_dlock.backends import Name, Waitlist


def members(waitlist: Waitlist, info: WaiterInfo) -> list[tuple[Name, Waiter]]:
    """The waiters of this one's group, and the lines that they are in."""
    if not info.group:
        return []
    return [
        (need.name, waiter)
        for need in info.needs
        for entry in waitlist.find(need.name, info.group)
        if (waiter := read(entry, need.key))
    ]


def evict_superseded(
    waitlist: Waitlist, dispatcher: Dispatcher, info: WaiterInfo
) -> list[tuple[Name, Waiter]]:
    """Send off all of the group but the newest, and return them."""
    group = members(waitlist, info)
    newest = max((waiter.info.order for _, waiter in group), default=(0.0, ""))
    superseded = [(name, waiter) for name, waiter in group if waiter.info.order < newest]
    for name, waiter in superseded:
        dispatcher.evict(name, waiter.entry, "superseded")
    return superseded
