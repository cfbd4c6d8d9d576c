import threading

from celery_dlock import BackendUnavailable
from celery_dlock._base.clock import Clock
from celery_dlock._leases.renewer import Renewer


def test_the_end_of_a_call_does_not_wait_for_what_an_outage_has_left():
    renewer, made = Renewer(Clock()), []
    queued, over = threading.Event(), threading.Event()
    renewer.later(lambda: queued.wait(10), 60)
    for _ in range(100):
        renewer.last(lambda: made.append("undo"), 60)
    renewer.later(lambda: made.append("end"), 60)
    renewer.last(over.set, 60)
    queued.set()
    assert over.wait(10)
    assert made == ["end"] + 100 * ["undo"]


def test_a_request_that_keeps_failing_holds_up_no_other():
    def fail():
        if not over.is_set():
            raise BackendUnavailable("this key can't be read")

    renewer, over = Renewer(Clock()), threading.Event()
    renewer.later(fail, 60)
    renewer.last(over.set, 60)
    assert over.wait(10)
