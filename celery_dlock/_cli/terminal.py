"""Prints. A key or a task id is a user's text, and must not be able to steer the terminal."""

import json
import time
from collections.abc import Sequence

import click

from celery_dlock._admin.survey import Detail, Parked, Summary
from celery_dlock._holder import Holder

_COLUMNS = ("KEY", "STATE", "TASK", "ID", "HOST", "PID", "HELD", "LEFT", "WAITING")
#: A longer cell pushes only its own row out of line.
_WIDEST = 80


def escape(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(line: str) -> None:
    click.echo(escape(line))


def warn(line: str) -> None:
    click.echo(f"Warning: {escape(line)}", err=True)


def describe(holder: Holder) -> str:
    return f"{holder}, for {_age(holder)}, {_duration(holder.expires_in)} left"


def print_json(keys: Sequence[Summary | Detail]) -> None:
    click.echo(json.dumps(keys, default=vars))


def print_summaries(keys: Sequence[Summary]) -> None:
    if not keys:
        return say("No such key is held or waited for.")
    rows: list[tuple[str, ...]] = [_COLUMNS]
    for key in keys:
        rows += [_row(key, holder) for holder in key.holders] or [_row(key, None)]
    widths = [min(max(map(len, column)), _WIDEST) for column in zip(*rows, strict=True)]
    return click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def print_details(keys: Sequence[Detail]) -> None:
    for key in keys:
        say(f"Key {key.key}")
        _section("Holders", [describe(holder) for holder in key.holders])
        _section("Reservation", [describe(key.reservation)] if key.reservation else [])
        _section("Waiters", [f"{n}. {_call(w)}" for n, w in enumerate(key.waiters, start=1)])
        if key.aside:
            _section("Kept aside", [f"{_call(w)}, from {w.broker or 'unknown'}" for w in key.aside])


def _section(title: str, lines: Sequence[str]) -> None:
    say(f"  {title}:" if lines else f"  {title}: none")
    for line in lines:
        say(f"    {line}")


def _row(key: Summary, holder: Holder | None) -> tuple[str, ...]:
    cells: tuple[object, ...] = ("free", *[None] * 6)
    if holder:
        who = (holder.task_name, holder.task_id, holder.host, holder.pid)
        cells = (holder.state, *who, _age(holder), _duration(holder.expires_in))
    return tuple("-" if x is None else escape(str(x)) for x in (key.key, *cells, key.waiting))


def _call(parked: Parked) -> str:
    if parked.task_id is None:
        return f"entry {parked.entry}, which can't be read"
    return f"{parked.task_name}[{parked.task_id}]"


def _age(holder: Holder) -> str:
    return _duration(max(time.time() - holder.since, 0))


def _duration(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{seconds:.1f}s"
