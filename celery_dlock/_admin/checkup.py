"""Tries an app's backend, and looks for settings that work today and will hurt one day."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from celery import Celery

from celery_dlock._admin import templates, wording
from celery_dlock._admin.lists import Lists
from celery_dlock._admin.survey import Survey
from celery_dlock._admission.state import ASIDE
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.calls.waiting import LONGEST_PAUSE
from celery_dlock._celery.config.checks import check_app, refuse_forgetful
from celery_dlock._celery.config.settings import refuse_misspelt
from celery_dlock._celery.locking import Locking, locked_tasks
from celery_dlock._core.ids import token
from celery_dlock._process.store import Store
from celery_dlock.backends import Backend, Claim, Name
from celery_dlock.backends._registry import DEFAULT_PREFIX
from celery_dlock.errors import BackendUnavailable, ConfigurationError

IN_MEMORY = "locks in memory:// are seen by one process only. Set dlock_backend_url."
#: Celery's defaults, for the brokers that deliver a message again after a time.
_VISIBILITY = {"redis": 3600, "rediss": 3600, "sentinel": 3600, "sqs": 1800}
_REMEDY = "See `dlock move` and `dlock flush`."


def store_of(app: Celery) -> Store:
    """Unlike `check_app`, this lets an operator work beside a task whose options are wrong."""
    refuse_misspelt(app.conf)
    with suppress(ConfigurationError):
        app.finalize()  # A task from `compat` picks the store as it is bound.
    return runtime_of(app).store()


def look_elsewhere(app: Celery, url: str | None, prefix: str | None) -> None:
    """Have the command use another store or prefix than the app's."""
    with suppress(ConfigurationError):
        app.finalize()
    runtime_of(app).pinned = runtime_of(app).store_elsewhere(url, prefix)


def try_backend(app: Celery) -> Backend:
    """Raises `ConfigurationError` as a worker would, or `BackendUnavailable`."""
    refuse_forgetful(app, store := check_app(app))
    backend = store.backend
    name, claim = Name(token(), "check"), Claim(token(), max(backend.min_ttl, 30))
    if not (
        backend.acquire(name, claim).fence
        and all(backend.renew([(name, claim.owner, claim.ttl)], backend.timeout))
        and backend.release(name, claim.owner).held
    ):
        raise backend.unavailable("it did not keep a lease")
    return backend


def warnings(app: Celery, backend: Backend) -> Iterator[str]:
    tasks = locked_tasks(app)
    survey = Survey(app, store_of(app))
    lists = survey.lists.lengths
    if not tasks:
        yield "this app has no exclusive task. Are its task modules in `include` or `imports`?"
    if not backend.capabilities.across_processes:
        yield IN_MEMORY
    yield from backend.risks(parking=bool(lists) or any(t.options.needs_a_line for t in tasks))
    yield from _left_behind(app, backend)
    yield from _redeliveries(app, tasks)
    yield from _unequal_limits(tasks)
    yield from _unequal_rates(tasks)
    yield from _stranded(survey)
    for key in survey.in_use:
        if override := survey.summary(key).override:
            number = wording.override(override)
            yield f"the limit of {key} is overridden: {number}. See `dlock limit`."
    for name in sorted(lists):
        if name.facet == ASIDE:
            yield f"key {name.key} has messages kept aside. See them with `dlock show`."


def _stranded(survey: Survey) -> Iterator[str]:
    problems = Counter[tuple[str, str]]()
    for who in map(survey.as_of_now, survey.lists.everyone):
        closed = (need for need in who.needs if not need.limit)
        if who.trouble:
            problem = f"{wording.trouble(who)}. {_REMEDY}"
        elif survey.is_ours(who.broker) and who.task_name not in survey.app.tasks:
            problem = f"this app has no task of that name. {_REMEDY}"
        elif who.state == "parked" and (need := next(closed, None)):
            problem = f"the limit of {need.key} is 0."
        else:
            continue
        problems[f"{who.task_name} for queue {who.queue}", problem] += 1
    for (calls, problem), count in sorted(problems.items()):
        yield f"{count} waiting of {calls}: {problem}"


def _left_behind(app: Celery, backend: Backend) -> Iterator[str]:
    """The default prefix changes with ``global_keyprefix``."""
    if app.conf.get("dlock_prefix") or backend.prefix == DEFAULT_PREFIX:
        return
    with suppress(BackendUnavailable):  # The user may be limited to its own prefix.
        waiters = Lists(runtime_of(app).store_elsewhere(None, DEFAULT_PREFIX)).everyone
        if any(waiter.broker in runtime_of(app).publisher.names for waiter in waiters):
            yield (
                f"calls of this app wait under the prefix {DEFAULT_PREFIX}, which its workers "
                f"don't read. Send them on with `dlock --prefix {DEFAULT_PREFIX} flush '*'`."
            )


def _redeliveries(app: Celery, tasks: Sequence[Locking]) -> Iterator[str]:
    default = _VISIBILITY.get(runtime_of(app).publisher.broker.partition(":")[0])
    if default is None:
        return
    timeout = float(app.conf.broker_transport_options.get("visibility_timeout", default))
    setting = f"visibility_timeout is {timeout:g} s"
    for locking in tasks:
        task, options = locking.task, locking.options
        wait = options.max_wait if options.max_wait < math.inf else LONGEST_PAUSE
        if options.policy.waits and not options.policy.parks and wait > timeout:
            yield (
                f"{setting}, but {task.name} may wait {wait:g} s in the broker, which delivers it "
                'again whenever a busy worker keeps it too long. Raise the timeout, or use "queue".'
            )
        run = min(options.max_hold, task.time_limit or app.conf.task_time_limit or math.inf)
        if task.acks_late and timeout < run < math.inf:
            yield (
                f"{setting}, but {task.name} may run {run:g} s with acks_late, so the broker will "
                "deliver copies that must wait for it. Raise the timeout."
            )


def _unequal_limits(tasks: Sequence[Locking]) -> Iterator[str]:
    sharing: dict[object, dict[str, int]] = defaultdict(dict)
    for locking in tasks:
        for shape in templates.own_shapes(locking):
            sharing[shape][locking.task.name] = locking.options.limit
        for need in templates.need_shapes(locking):
            if need.kind == "key":
                sharing[need.key][locking.task.name] = need.limit
    for shape, limits in sharing.items():
        if len(set(limits.values())) > 1:
            key, each = getattr(shape, "__qualname__", shape), _each(limits)
            yield f"tasks share key {key} with different limits ({each}). The largest applies."


def _unequal_rates(tasks: Sequence[Locking]) -> Iterator[str]:
    sharing: dict[str, dict[str, str]] = defaultdict(dict)
    for locking in tasks:
        for need in templates.need_shapes(locking):
            if need.kind == "rate":
                numbers = wording.frequency(need.seconds, need.limit)
            elif need.kind == "quota":
                numbers = f"{need.limit} in {wording.duration(need.seconds)}"
            else:
                continue
            sharing[f"{need.kind} {need.key}"][locking.task.name] = numbers
    for key, rates in sharing.items():
        if len(set(rates.values())) > 1:
            yield (
                f"tasks share {key} with different numbers ({_each(rates)}). "
                "Together they can start more often than the lowest allows."
            )


def _each(by_task: Mapping[str, object]) -> str:
    return ", ".join(f"{name} has {value}" for name, value in by_task.items())
