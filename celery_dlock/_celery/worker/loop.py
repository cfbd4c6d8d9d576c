import threading
from collections.abc import Callable

from celery_dlock._core.events import logger


class Loop:
    """Calls ``tick`` on a thread, since the consumer's timer stops during a warm shutdown.

    A tick may return the seconds until the next one, in place of ``interval``.
    Under gevent and eventlet the thread is green: a real one would fight the hub for import locks.
    """

    def __init__(self, tick: Callable[[], float | None], interval: float) -> None:
        self._woken = threading.Event()
        self._stopped = False
        threading.Thread(target=self._run, args=(tick, interval), daemon=True).start()

    def tick_now(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()

    def _run(self, tick: Callable[[], float | None], interval: float) -> None:
        while not self._stopped:
            pause = None
            try:
                pause = tick()
            except Exception:
                logger.exception("Background work failed")
            self._woken.wait(pause or interval)
            self._woken.clear()
