"""``celery dlock``. Every ``celery`` command imports this, so it imports no store's client."""

from contextlib import suppress
from typing import Any

import click
from celery import Celery
from celery.bin.base import JSON_ARRAY, JSON_OBJECT, CLIContext, handle_preload_options

from celery_dlock._admin import checkup, survey
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.config.settings import refuse_misspelt
from celery_dlock._cli import terminal
from celery_dlock._cli.flushing import Flush
from celery_dlock._cli.terminal import escape, say, warn
from celery_dlock._conditions.reservation import FACET
from celery_dlock._core.holders import holder_of
from celery_dlock._store import Store
from celery_dlock._waitlist.dispatch import BrokerUnavailable
from celery_dlock.backends import Name
from celery_dlock.errors import ConfigurationError, DlockError

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask.")


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (DlockError, BrokerUnavailable) as error:
            raise click.ClickException(escape(str(error))) from None


@click.group(cls=_Group)
@click.pass_context
@handle_preload_options
def dlock(ctx: click.Context, **preload_options: Any) -> None:
    """See and mend the locks of exclusive tasks."""
    ctx.obj.app.loader.import_default_modules()


@dlock.command("list")
@click.argument("pattern", default="*")
@_json_option
@click.pass_obj
def list_(cli: CLIContext, pattern: str, as_json: bool) -> None:
    """List the keys that are held or waited for. PATTERN is a glob."""
    keys = survey.summaries(_store(cli.app).backend, pattern)
    if as_json:
        terminal.print_json(keys)
    else:
        terminal.print_summaries(keys)


@dlock.command()
@click.argument("name", metavar="KEY|TASK")
@click.option("--args", "-a", type=JSON_ARRAY, help="The task's positional arguments.")
@click.option("--kwargs", "-k", type=JSON_OBJECT, help="The task's keyword arguments.")
@_json_option
@click.pass_obj
def show(cli: CLIContext, name: str, args: Any, kwargs: Any, as_json: bool) -> None:
    """Show the holders, reservation and waiters of a key, or of a task's call."""
    keys = survey.look_up(cli.app, _store(cli.app).backend, name, args, kwargs)
    if as_json:
        terminal.print_json(keys)
    else:
        terminal.print_details(keys)


@dlock.command("break")
@click.argument("key")
@click.option("--reservation", is_flag=True, help="End the key's reservation instead.")
@_yes_option
@click.pass_obj
def break_(cli: CLIContext, key: str, reservation: bool, yes: bool) -> None:
    """End the leases on a key, and wake the next waiter."""
    store = _store(cli.app)
    name = Name(key, FACET) if reservation else Name(key)
    state = "reserved" if reservation else "held"
    if not (tenures := store.backend.inspect(name)):
        return say(f"Key {key} is not {state}.")
    for tenure in tenures:
        say(f"Key {key} is {state} by {terminal.describe(holder_of(tenure))}.")
    if not yes:
        risk = "The call may be sent twice" if reservation else "This stops no running task"
        click.confirm(f"{risk}. Break it?", abort=True)
    # By owner, so that whoever has taken the key while we asked keeps it.
    for tenure in tenures:
        gone = not store.locker.drop(name, tenure.owner) and tenure.running
        say(f"{'Already ended' if gone else 'Broken'}: {holder_of(tenure)}")
    return None


@dlock.command()
@click.argument("pattern")
@click.option("--revoke", is_flag=True, help="End them as REVOKED instead.")
@click.option("--any-broker", is_flag=True, help="Include those parked from another broker.")
@_yes_option
@click.pass_obj
def flush(cli: CLIContext, pattern: str, revoke: bool, any_broker: bool, yes: bool) -> None:
    """Send the waiters of the matching keys to the broker now."""
    job = Flush(cli.app, _store(cli.app).backend, pattern, revoke=revoke, any_broker=any_broker)
    job.preview()
    if job.chosen:
        if not yes:
            click.confirm(f"{'Revoke' if revoke else 'Send'} {len(job.chosen)}?", abort=True)
        job.run()
    if job.left:
        raise click.ClickException(f"{job.left} could not be flushed, and are still parked.")


@dlock.command()
@click.option("--strict", is_flag=True, help="Fail on a warning too.")
@click.pass_obj
def check(cli: CLIContext, strict: bool) -> None:
    """Try the backend, and warn of settings that will hurt."""
    backend = checkup.try_backend(cli.app)
    say(f"Took, renewed and released a lease on {backend!r}, prefix {backend.prefix}.")
    warnings = list(checkup.warnings(cli.app, backend))
    for warning in warnings:
        say(f"Warning: {warning}")
    if not warnings:
        say("No warnings.")
    elif strict:
        raise click.exceptions.Exit(1)


def _store(app: Celery) -> Store:
    """Unlike `check_app`, this lets an operator work beside a task whose options are wrong."""
    refuse_misspelt(app.conf)
    with suppress(ConfigurationError):
        app.finalize()  # A task from `compat` picks the store as it is bound.
    store = runtime_of(app).store()
    if not store.capabilities.across_processes:
        warn(checkup.IN_MEMORY)
    return store
