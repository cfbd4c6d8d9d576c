"""What a store must do that knows when each waitlist needs a look."""

from celery_dlock.backends import Name
from celery_dlock.backends._waitlist import SPOT_CHECKS

NAMES = {Name(str(number)) for number in range(12)}


def check(waitlist, forget):
    """``forget`` deletes the schedule, which leaves the lists as the last release writes them."""
    for name in NAMES:
        waitlist.park(name, "a", b"", due=600, room=9)
    assert {*waitlist.neglected(6), *waitlist.neglected(6)} == NAMES
    for _ in "parked", "forgotten":
        assert len(waitlist.neglected(6)) == 6
        assert set(waitlist.neglected(99)) == NAMES
        for name in NAMES:
            waitlist.postpone(name, 600)
        assert len(waitlist.neglected(99)) == SPOT_CHECKS
        forget()
    assert set(waitlist.neglected(99)) == NAMES
