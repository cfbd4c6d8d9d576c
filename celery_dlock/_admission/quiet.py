"""``lock_debounce`` for calls that are collected. Nothing here asks the store.

No such call replaces another, so the first one waits for all of them. It goes once none has come
for the debounce, once it has waited for the debounce's maximum, or once they have enough items.
"""

from celery_dlock._admission.state import View, items_of, quiet_of
from celery_dlock._admission.waiter import UNSTAMPED, Waiter
from celery_dlock._core.needs import MOST_UNITS, UNTIL
from celery_dlock.backends._step import Change, Guard, Lacks, Load, Put, micros


def noted(waiter: Waiter) -> list[Change]:
    """As it is parked."""
    if not waiter.quiet:
        return []
    items = Put(items_of(waiter), waiter.id, "", "", micros(waiter.longest), weight=waiter.items)
    quiet = Put(quiet_of(waiter), UNTIL, "", "", micros(waiter.quiet))
    return [items, quiet] if waiter.rank == UNSTAMPED else [items]


def wait_for(waiter: Waiter, view: View) -> tuple[float, list[Guard]]:
    """The seconds that are left. If there are none, it may go for as long as the guards hold."""
    if not waiter.quiet:
        return 0, []
    items, quiet = view[items_of(waiter)], view[quiet_of(waiter)].get(UNTIL)
    if items.load >= waiter.enough:
        return 0, [Load(items_of(waiter), waiter.enough, 1000 * MOST_UNITS)]
    if items.rows and items.rows[0].at <= view.now:
        return 0, []
    ends = min(row.at for row in (quiet, *items.rows[:1])) if quiet else 0
    return view.seconds_until(ends), [Lacks(quiet_of(waiter), UNTIL)]
