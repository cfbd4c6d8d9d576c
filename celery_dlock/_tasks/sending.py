"""The sender's part: it stamps the message, and under ``dedupe_on_send`` may not send it."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kombu.utils.uuid import uuid

from celery_dlock._holder import Holder
from celery_dlock._locking.events import Event, Outcome, emit
from celery_dlock._locking.identity import token
from celery_dlock._locking.strand import current_strand
from celery_dlock._tasks.options import Options
from celery_dlock._tasks.passport import HEADER, Passport
from celery_dlock._tasks.reservations import Reservation, Terms, Timing
from celery_dlock._tasks.site import site_of
from celery_dlock.errors import ConfigurationError, DuplicateTask

#: A call with one of these is awaited by something that must not be left hanging.
_AWAITED = ("link", "link_error", "chain", "chord", "group_id")


def stamp(task: Any, task_id: str | None, on_conflict: object, options: dict[str, Any]) -> Passport:
    """A passport for a new sending. A retry brings its old one, and keeps only the policy."""
    passport = Passport(task_id or uuid(), token(), time.time())
    if on_conflict is not None:
        try:
            passport.on_conflict = task._dlock_options.under(on_conflict).policy
        except ConfigurationError as error:
            raise ConfigurationError(f"task {task.name}: {error}") from None
    elif task_id:
        passport.on_conflict = Passport.read(options.get("headers"), task_id).on_conflict
    return passport


def with_header(passport: Passport, options: dict[str, Any]) -> dict[str, Any]:
    # A copy, because beat uses one dict for every tick.
    headers = {**(options.get("headers") or {}), HEADER: passport.header()}
    return {**options, "task_id": passport.id, "headers": headers}


def terms(task: Any, passport: Passport, has_id: bool, options: dict[str, Any]) -> Terms | None:
    """``None`` for a call that takes no reservation."""
    settings: Options = task._dlock_options
    if task._get_app().conf.task_always_eager:
        return None
    due, expires = Timing.of(task, options)
    lifetime = min(due + settings.reservation_ttl, expires)
    if has_id and options.get("retries") and not (settings.waits or passport.on_conflict):
        # Its body has not ended for good. It stands in for a new call, unless it is far off.
        far_off = due > settings.reservation_ttl
        return Terms(lifetime, due if far_off else 0, insists=True, chosen_id=True)
    if has_id or any(map(options.get, _AWAITED)) or (passport.from_holder and not settings.waits):
        return None
    return Terms(lifetime, due, through_run=not settings.waits)


def send(
    task: Any,
    publish: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    task_id: str | None,
    on_conflict: object,
    options: dict[str, Any],
) -> Any:
    settings: Options = task._dlock_options
    passport = stamp(task, task_id, on_conflict, options)
    if on_conflict is not None and (chosen := settings.under(on_conflict)).parks:
        site_of(task._get_app()).check(task.name, chosen)
    # A step of a workflow is sent whatever its keys, so that a worker can fail it in good order.
    keys = [] if task_id else settings.keys(args, kwargs)
    if held := {key for _, key in current_strand().grants}:
        passport.from_holder = not held.isdisjoint(keys or _keys_if_any(settings, args, kwargs))
    dedupes = settings.dedupe and on_conflict is None
    its_terms = task._dlock_terms(passport, bool(task_id), options) if dedupes else None
    if not (its_terms and (keys := keys or _keys_if_any(settings, args, kwargs))):
        return publish(**with_header(passport, options))
    passport.reserved = True
    locker = site_of(task._get_app()).locker
    reservation = Reservation(task, settings, locker, keys[0], passport.id, its_terms)
    publish = partial(publish, **with_header(passport, options))
    if its_terms.send:
        sent = its_terms.send(reservation, publish, args, kwargs)
    else:
        sent = reservation.send(publish)
    if not isinstance(sent, Holder):
        return sent
    reason = f"call {sent.task_id} is pending for key {keys[0]!r}"
    outcome: Outcome = "raised" if settings.policy == "raise" else "skipped"
    emit(Event("conflict", keys[0], task.name, None, 0, outcome, sent, reason))
    return task._dlock_duplicate(DuplicateTask(reason, keys[0], sent))


def _keys_if_any(settings: Options, args: Sequence[Any], kwargs: dict[str, Any]) -> list[str]:
    try:
        return settings.keys(args, kwargs)
    except ConfigurationError:
        return []
