"""``celery dlock``. Its entry point is in `celery_dlock_command`."""

from typing import Any

import click
from celery import Celery
from celery.bin.base import JSON_ARRAY, JSON_OBJECT, CLIContext, handle_preload_options

from celery_dlock._admin import backlog, checkup, wording, workflows
from celery_dlock._admin.breaking import break_lease, forget
from celery_dlock._admin.lookup import Lookup, Mistake
from celery_dlock._admin.survey import Survey, matching
from celery_dlock._admin.wording import duration, escape
from celery_dlock._admission.couriers import BrokerUnavailable
from celery_dlock._cli import serving, terminal
from celery_dlock._cli.choosing import Choice
from celery_dlock._cli.flushing import Flush
from celery_dlock._cli.moving import Moving
from celery_dlock._cli.terminal import hint, say, warn
from celery_dlock._conditions.reservation import FACET
from celery_dlock._controls.limit import set_limit_in
from celery_dlock._controls.pause import pause_in, resume_in
from celery_dlock._core import memory
from celery_dlock._core.holders import holder_of, pause_among
from celery_dlock._process.store import Store
from celery_dlock.backends import Name
from celery_dlock.errors import DlockError

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask.")
_queue_option = click.option("--queue", "-Q", help="Only the calls for this queue.")
_task_option = click.option("--task", metavar="NAME", help="Only the calls of this task.")


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (DlockError, BrokerUnavailable) as error:
            raise click.ClickException(escape(str(error))) from None


@click.group(cls=_Group)
@click.option("--store", metavar="URL", help="Use this store, and not the app's.")
@click.option("--prefix", help="Use this prefix, and not the app's.")
@click.pass_context
@handle_preload_options
def dlock(
    ctx: click.Context, store: str | None, prefix: str | None, **preload_options: Any
) -> None:
    """See and mend the locks of exclusive tasks."""
    ctx.obj.app.loader.import_default_modules()
    if store or prefix:
        checkup.look_elsewhere(ctx.obj.app, store, prefix)


@dlock.command("list")
@click.argument("pattern", default="*")
@_json_option
@click.pass_obj
def list_(cli: CLIContext, pattern: str, as_json: bool) -> None:
    """List the keys that are held, paused or waited for. PATTERN is a glob."""
    survey = Survey(cli.app, _store(cli.app))
    keys = [survey.summary(key) for key in matching(pattern, survey.in_use)]
    if as_json:
        terminal.print_json(keys)
    else:
        terminal.print_summaries(keys)


@dlock.command()
@click.argument("name", metavar="KEY|TASK|TASK_ID")
@click.option("--args", "-a", type=JSON_ARRAY, help="The task's positional arguments.")
@click.option("--kwargs", "-k", type=JSON_OBJECT, help="The task's keyword arguments.")
@click.option("--headers", type=JSON_OBJECT, help="The call's headers, such as its tenant.")
@_json_option
@click.pass_obj
def show(cli: CLIContext, name: str, args: Any, kwargs: Any, headers: Any, as_json: bool) -> None:
    """Show a key, the keys of a task or of one call, or where the call with an id is."""
    lookup = Lookup(Survey(cli.app, _store(cli.app)))
    if args is None and kwargs is None and headers is None:
        found = lookup.by_name(name)
    else:
        found = lookup.by_call(name, args or [], kwargs or {}, headers or {})
    if as_json:
        terminal.print_json([found.call] if found.call else found.keys)
    elif found.call:
        terminal.print_call(found.call)
    else:
        terminal.print_details(found.keys)
    for line in found.hints:
        hint(line)
    if found.mistake:
        raise Mistake(found.mistake)


@dlock.command("break")
@click.argument("key")
@click.option("--reservation", is_flag=True, help="End the key's reservation instead.")
@_yes_option
@click.pass_obj
def break_(cli: CLIContext, key: str, reservation: bool, yes: bool) -> None:
    """End the leases on a key, and wake the next waiter. Or forget its remembered success."""
    store = _store(cli.app)
    name = Name(key, FACET) if reservation else Name(key)
    state = "reserved" if reservation else "held"
    tenures = store.backend.inspect(name)
    if paused := pause_among(tenures):
        tenures.remove(paused)
        hint(f"the key stays paused for {duration(paused.remaining)}, or until `dlock resume`.")
    if not (tenures or reservation) and (runs := store.backend.inspect(memory.name_of(key))):
        say(f"Key {key} is remembered: {wording.remembered(holder_of(runs[0]))}.")
        if not yes:
            click.confirm("The next equal call will run. Forget it?", abort=True)
        forget(store, key, runs[0])
        return say("Forgotten.")
    if not tenures:
        _explain(cli.app, store, key)
        return say(f"Key {key} is not {state}.")
    holders = workflows.as_holders(tenures)
    for _, holder in holders:
        say(f"Key {key} is {state} by {wording.holder(holder)}.")
    if not yes:
        risk = "The call may be sent twice" if reservation else "This stops no running task"
        click.confirm(f"{risk}. Break it?", abort=True)
    for tenure, holder in holders:
        outcome = "Broken" if break_lease(store, name, tenure) else "Already ended"
        say(f"{outcome}: {holder}")
    return None


@dlock.command()
@click.argument("key")
@click.argument("seconds")
@click.pass_obj
def pause(cli: CLIContext, key: str, seconds: str) -> None:
    """Let nothing new start on a key or a rate for so long."""
    store = _store(cli.app)
    Lookup(Survey(cli.app, store)).refuse_a_task(key)
    pause_in(store, key, seconds)
    paused = pause_among(store.backend.inspect(Name(key)))
    say(f"Key {key} is {f'paused for {duration(paused.remaining)}' if paused else 'not paused'}.")


@dlock.command()
@click.argument("key")
@click.pass_obj
def resume(cli: CLIContext, key: str) -> None:
    """End the pause of a key or a rate, and wake its waiters."""
    store = _store(cli.app)
    if resume_in(store, key):
        return say(f"Key {key} is resumed.")
    _explain(cli.app, store, key)
    return say(f"Key {key} was not paused.")


@dlock.command()
@click.argument("key")
@click.argument("value", required=False)
@click.option("--clear", is_flag=True, help="End the override.")
@click.pass_obj
def limit(cli: CLIContext, key: str, value: str | None, clear: bool) -> None:
    """Override the number of a Slots, Rate or Quota. VALUE is as 10 or 5/s."""
    if clear == (value is not None):
        raise click.UsageError("Give either a VALUE or --clear.")
    survey = Survey(cli.app, _store(cli.app))
    hints = Lookup(survey).why_no_need(key)
    had_one = set_limit_in(survey.store, key, value, cli.app)
    if not clear:
        say(f"The limit of {key} is {value}, until `dlock limit --clear`.")
    else:
        say(f"The override of {key} has ended." if had_one else f"Key {key} had no override.")
    for line in () if had_one else hints:
        hint(line)


@dlock.command("backlog")
@_json_option
@click.pass_obj
def backlog_(cli: CLIContext, as_json: bool) -> None:
    """Count the waiting calls of each queue and task."""
    rows = backlog.read(_store(cli.app))
    if as_json:
        terminal.print_json(rows)
    else:
        terminal.print_backlog(rows)


@dlock.command()
@click.argument("pattern", required=False)
@_queue_option
@_task_option
@click.option("--revoke", is_flag=True, help="End them as REVOKED instead.")
@click.option("--any-broker", is_flag=True, help="Include those parked from another broker.")
@_yes_option
@click.pass_obj
def flush(
    cli: CLIContext, /, revoke: bool, any_broker: bool, yes: bool, **which: str | None
) -> None:
    """Send waiting calls to the broker now. PATTERN is a glob for their keys."""
    if all(each is None for each in which.values()):
        raise click.UsageError("Give a PATTERN such as '*', or --queue or --task.")
    survey = Survey(cli.app, _store(cli.app))
    Flush(survey, Choice(**which), revoke=revoke, any_broker=any_broker).run(yes=yes)


@dlock.command()
@_queue_option
@_task_option
@click.option("--to-queue", metavar="QUEUE", help="Their new queue.")
@click.option("--to-task", metavar="NAME", help="Their task's new name.")
@_yes_option
@click.pass_obj
def move(cli: CLIContext, /, to_queue: str, to_task: str, yes: bool, **which: str | None) -> None:
    """Give waiting calls another queue or task name. They keep their order."""
    if not (to_queue or to_task):
        raise click.UsageError("Give --to-queue or --to-task.")
    if to_task and which["task"] is None:
        raise click.UsageError("--to-task needs --task, or the calls of every task would change.")
    Moving(Survey(cli.app, _store(cli.app)), Choice(**which), to_queue, to_task).run(yes=yes)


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


@dlock.command()
@click.option("--port", "-p", type=click.IntRange(0, 65535), default=5556, show_default=True)
@click.pass_context
def web(ctx: click.Context, port: int) -> None:
    """Serve a live, read-only page of the keys, to this host only."""
    _store(ctx.obj.app)  # A wrong setting is reported here, and not only on the page.
    serving.serve(ctx, port)


def _explain(app: Celery, store: Store, key: str) -> None:
    for line in Lookup(Survey(app, store)).why_not_held(key):
        hint(line)


def _store(app: Celery) -> Store:
    store = checkup.store_of(app)
    if not store.capabilities.across_processes:
        warn(checkup.IN_MEMORY)
    return store
