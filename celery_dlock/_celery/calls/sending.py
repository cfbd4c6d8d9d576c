"""The sender's part: it stamps the message, and under ``dedupe_on_send`` may not send it."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kombu.utils.uuid import uuid

from celery_dlock._celery.app import site_of
from celery_dlock._celery.config.options import Options
from celery_dlock._conditions.reservation import Reservation, Terms, Timing
from celery_dlock._core.events import Event, Outcome, emit
from celery_dlock._core.header import HEADER, Header
from celery_dlock._core.holders import token
from celery_dlock._holder import Holder
from celery_dlock._leases.scope import current_scope
from celery_dlock.errors import ConfigurationError, DuplicateTask

#: A call with one of these is awaited by something that must not be left hanging.
_AWAITED = ("link", "link_error", "chain", "chord", "group_id")


def stamp(task: Any, task_id: str | None, on_conflict: object, options: dict[str, Any]) -> Header:
    """A header for a new sending. A retry brings its old one, and keeps only the policy."""
    header = Header(task_id or uuid(), token(), time.time())
    if on_conflict is not None:
        try:
            header.on_conflict = task._dlock_options.under(on_conflict).policy
        except ConfigurationError as error:
            raise ConfigurationError(f"task {task.name}: {error}") from None
    elif task_id:
        header.on_conflict = Header.read(options.get("headers"), task_id).on_conflict
    return header


def with_header(header: Header, options: dict[str, Any]) -> dict[str, Any]:
    # A copy, because beat uses one dict for every tick.
    headers = {**(options.get("headers") or {}), HEADER: header.header()}
    return {**options, "task_id": header.id, "headers": headers}


def terms(task: Any, header: Header, has_id: bool, options: dict[str, Any]) -> Terms | None:
    """``None`` for a call that takes no reservation."""
    settings: Options = task._dlock_options
    if task._get_app().conf.task_always_eager:
        return None
    due, expires = Timing.of(task, options)
    lifetime = min(due + settings.reservation_ttl, expires)
    if has_id and options.get("retries") and not (settings.waits or header.on_conflict):
        # Its body has not ended for good. It stands in for a new call, unless it is far off.
        far_off = due > settings.reservation_ttl
        return Terms(lifetime, due if far_off else 0, insists=True, chosen_id=True)
    if has_id or any(map(options.get, _AWAITED)) or (header.from_holder and not settings.waits):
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
    header = stamp(task, task_id, on_conflict, options)
    if on_conflict is not None and (chosen := settings.under(on_conflict)).parks:
        site_of(task._get_app()).check(task.name, chosen)
    # A step of a workflow is sent whatever its keys, so that a worker can fail it in good order.
    keys = [] if task_id else settings.keys(args, kwargs)
    if held := {key for _, key in current_scope().grants}:
        header.from_holder = not held.isdisjoint(keys or _keys_if_any(settings, args, kwargs))
    dedupes = settings.dedupe and on_conflict is None
    its_terms = task._dlock_terms(header, bool(task_id), options) if dedupes else None
    if not (its_terms and (keys := keys or _keys_if_any(settings, args, kwargs))):
        return publish(**with_header(header, options))
    header.reserved = True
    locker = site_of(task._get_app()).locker
    reservation = Reservation(task, settings, locker, keys[0], header.id, its_terms)
    publish = partial(publish, **with_header(header, options))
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
