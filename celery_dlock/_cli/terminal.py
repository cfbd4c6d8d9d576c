"""Prints. A key or a task id is a user's text, and must not be able to steer the terminal."""

import json
from collections.abc import Sequence
from dataclasses import fields, is_dataclass

import click

from celery_dlock._admin import backlog, wording
from celery_dlock._admin.facts import Detail, Summary, Waiting
from celery_dlock._admin.whereabouts import Whereabouts, told
from celery_dlock._admin.wording import age, duration, escape
from celery_dlock._core.needs import Need
from celery_dlock._holder import Holder

_COLUMNS = ("KEY", "STATE", "TASK", "ID", "HOST", "PID", "HELD", "LEFT", "WAITING")
#: A longer cell pushes only its own row out of line.
_WIDEST = 80


def say(line: str) -> None:
    click.echo(escape(line))


def warn(line: str) -> None:
    click.echo(f"Warning: {escape(line)}", err=True)


def hint(line: str) -> None:
    click.echo(f"Note: {escape(line)}", err=True)


def print_json(found: Sequence[Summary | Detail | Whereabouts | backlog.Row]) -> None:
    click.echo(json.dumps(_plain(found)))


def print_summaries(keys: Sequence[Summary]) -> None:
    if not keys:
        return say("No such key is held or waited for.")
    rows: list[tuple[str, ...]] = [_COLUMNS]
    for key in keys:
        rows += [_row(key, holder) for holder in key.holders] or [_row(key, None)]
    _table(rows)
    for key in keys:
        if key.override:
            hint(f"the limit of {key.key} is overridden: {wording.override(key.override)}.")
    return None


def print_details(keys: Sequence[Detail]) -> None:
    for key in keys:
        say(f"Key {key.key}")
        waiters = [f"{n}. {wording.waiter(x, key.key)}" for n, x in enumerate(key.waiters, start=1)]
        _section("Holders", [wording.holder(holder) for holder in key.holders])
        _section("Reservation", [wording.holder(key.reservation)] if key.reservation else [])
        _section("Waiters", waiters)
        rest = {
            "Waiting in no order": [wording.waiter(x, key.key) for x in key.retrying],
            "Kept aside": [_aside(x, key.key) for x in key.aside],
            "Rate": [wording.pace(key.rate)] if key.rate else [],
            "Limit": [wording.usage(key.usage)] if key.usage else [],
            "Override": [wording.override(key.override)] if key.override else [],
            "Remembered": [wording.remembered(key.remembered)] if key.remembered else [],
            "Broken": [wording.broken(record) for record in key.broken],
            "Notes": key.notes,
        }
        for title, lines in rest.items():
            if lines:
                _section(title, lines)


def print_call(call: Whereabouts) -> None:
    for depth, line in told(call):
        say("  " * depth + line)


def print_backlog(rows: Sequence[backlog.Row]) -> None:
    if not rows:
        return say("No call is waiting.")
    cells = [(escape(x.queue), escape(x.task), str(x.waiting), duration(x.oldest)) for x in rows]
    return _table([("QUEUE", "TASK", "WAITING", "OLDEST"), *cells])


def _table(rows: Sequence[Sequence[str]]) -> None:
    widths = [min(max(map(len, column)), _WIDEST) for column in zip(*rows, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def _aside(who: Waiting, key: str) -> str:
    return wording.waiter(who, key) + (f", from {who.broker}" if who.broker else "")


def _section(title: str, lines: Sequence[str]) -> None:
    say(f"  {title}:" if lines else f"  {title}: none")
    for line in lines:
        say(f"    {line}")


def _row(key: Summary, holder: Holder | None) -> tuple[str, ...]:
    cells: tuple[object, ...] = ("free" if key.kind == "lock" else key.kind, *[None] * 6)
    if holder:
        who = (holder.task_name, holder.task_id, holder.worker or holder.host, holder.pid)
        state = "overdue" if holder.overdue else holder.state
        cells = (state, *who, age(holder.since), duration(holder.expires_in))
    waiting = key.waiting + key.retrying
    return tuple("-" if x is None else escape(str(x)) for x in (key.key, *cells, waiting))


def _plain(value: object) -> object:
    if isinstance(value, Need):
        return value._asdict()
    if is_dataclass(value):
        return {x.name: _plain(getattr(value, x.name)) for x in fields(value) if x.repr}
    if isinstance(value, dict):
        return {name: _plain(x) for name, x in value.items()}
    return [_plain(x) for x in value] if isinstance(value, list | tuple) else value
