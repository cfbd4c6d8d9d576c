"""Keeps our frames out of what a task raises.

A prefork child pickles each frame's code positions for the main process. With ours, a retry would
pass the 64 KB that a pipe holds, and a child that blocks there can hang a warm shutdown.
"""

from celery.exceptions import Ignore

from celery_dlock.errors import DlockError

_AROUND_THE_BODY = ("celery_dlock._celery.", "celery_dlock._conditions.")


def trim(error: BaseException) -> None:
    rest = error.__traceback__
    while rest and rest.tb_frame.f_globals.get("__name__", "").startswith(_AROUND_THE_BODY):
        rest = rest.tb_next
    if rest or isinstance(error, Ignore | DlockError):  # Else it is a fault of ours.
        error.__traceback__ = rest
