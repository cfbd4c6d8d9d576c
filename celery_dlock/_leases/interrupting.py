"""The ways to raise an exception in a running body: a signal, or a timer of the green hub."""

import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType

from celery_dlock._base.native import WakeUp, start_thread
from celery_dlock._leases.watch import Interrupted, Watch

_INTERVAL = 0.05
#: Neither Celery nor billiard uses it. By default it is ignored, so a late one does no harm.
_SIGNAL = signal.SIGURG


def run_watched(watch: Watch, body: Callable[[], object]) -> object:
    """Raises `Interrupted` if the watch has stopped the body."""
    with ExitStack() as undo:
        undo.callback(watch.close)
        # The one interruption may land in the inner `finally` too, but not after it.
        try:
            try:
                watch.is_armed = _arm(watch, undo)
                return body()
            finally:
                watch.is_over = True
        except (Exception, SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:  # Ours, or a group that the body has wrapped it in.
            if watch.interruption is None or isinstance(error, Interrupted):
                raise
            raise Interrupted(watch.loss) from error


def _arm(watch: Watch, undo: ExitStack) -> bool:
    """Call it in the body's thread. Returns false if nothing can interrupt that thread."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if gevent and gevent.is_module_patched("socket"):
        _under_gevent(watch, undo)
    elif eventlet and eventlet.is_monkey_patched("socket"):
        _under_eventlet(watch)
    elif threading.current_thread() is threading.main_thread():
        _by_signal(watch, undo)
    else:
        return False
    return True


def _by_signal(watch: Watch, undo: ExitStack) -> None:
    body, ended, outer = threading.get_ident(), WakeUp(), signal.getsignal(_SIGNAL)

    def handle(number: int, frame: FrameType | None) -> None:
        watch.interrupt()
        if callable(outer):  # The program's own, or that of a body which has called this one.
            outer(number, frame)

    def look() -> None:
        # Again and again, since a signal that comes just before a system call does not end it.
        while not (ended.wait(_INTERVAL) or watch.is_over):
            if watch.is_due():
                signal.pthread_kill(body, _SIGNAL)

    undo.callback(signal.signal, _SIGNAL, outer or signal.SIG_DFL)
    undo.callback(ended.send)
    signal.signal(_SIGNAL, handle)
    start_thread(look)


def _under_gevent(watch: Watch, undo: ExitStack) -> None:
    timer = sys.modules["gevent"].get_hub().loop.timer(_INTERVAL, _INTERVAL)
    undo.callback(timer.close)
    timer.start(_thrower(watch))


def _under_eventlet(watch: Watch) -> None:
    hub, throw = sys.modules["eventlet.hubs"].get_hub(), _thrower(watch)

    def look() -> None:
        if not watch.is_over:
            hub.schedule_call_global(_INTERVAL, look)
            throw()

    hub.schedule_call_global(_INTERVAL, look)


def _thrower(watch: Watch) -> Callable[[], None]:
    """For the hub, which switches to the body at once. So the body can't have ended meanwhile."""
    body = sys.modules["greenlet"].getcurrent()

    def throw() -> None:
        if interruption := watch.take():
            body.throw(interruption)

    return throw
