"""celery-once's exception. Stored results name this module, so it must not move."""

from celery_dlock.errors import DlockError


class AlreadyQueued(DlockError):
    """An equal call is queued or running. Its lock has ``countdown`` seconds left."""

    def __init__(self, countdown: float) -> None:
        super().__init__(countdown)
        self.countdown = countdown
        self.message = f"Expires in {countdown} seconds"
