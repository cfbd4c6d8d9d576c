"""Copies, inspects and eagerly runs a tree of signatures."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

from celery import Celery
from celery.canvas import Signature, chord, chunks, group, signature
from celery.result import allow_join_result

from celery_dlock._celery.internals import workflows as internals
from celery_dlock._celery.internals.canvas import Node, header_of, parts_of
from celery_dlock._keys.maker import Args, Kwargs
from celery_dlock.errors import ConfigurationError


def copy_of(node: Node, app: Celery, args: Args = (), kwargs: Kwargs | None = None) -> Signature:
    """A copy that shares no signature and has no generator. Its first tasks get the arguments.

    Celery's own ``clone`` shares a group's members, and forgets the arguments of a canvas.
    """
    kind, inner = node.get("subtask_type"), dict(node.get("kwargs") or {})
    if node["task"] == "celery.chunks":  # As a task, it would send its parts and return.
        parts = chunks(inner["task"], inner["it"], inner["n"], app=app).group()
        return copy_of(parts.clone(**node["options"]), app)
    own_args = tuple(node.get("args") or ())
    if node.get("immutable"):
        args, kwargs = (), None
    args = (*args, *own_args)
    if kind == "chain":
        links = list(inner["tasks"])
        inner["tasks"] = [copy_of(first, app, args, kwargs) for first in links[:1]]
        inner["tasks"] += [copy_of(link, app) for link in links[1:]]
    elif kind == "group":
        inner["tasks"] = [copy_of(member, app, args, kwargs) for member in inner["tasks"]]
    elif kind == "chord":
        if inner["body"] is None:
            raise ConfigurationError("a chord has no body: give chord(header, body)")
        inner["header"] = [copy_of(member, app, args, kwargs) for member in header_of(node)]
        inner["body"] = copy_of(inner["body"], app)
    elif node["task"] in ("celery.map", "celery.starmap"):
        inner["it"] = list(inner["it"])
    else:
        inner.update(kwargs or {})
    args = () if kind in ("chain", "group", "chord") else args
    options = deepcopy(node.get("options") or {})
    return signature({**node, "args": args, "kwargs": inner, "options": options}, app=app)


def walk(node: Signature) -> Iterator[Signature]:
    yield node
    for part in parts_of(node):
        yield from walk(part)


def tasks_of(node: Signature) -> list[Signature]:
    return [each for each in walk(node) if each.subtask_type not in ("chain", "group", "chord")]


def last_of(node: Signature) -> Signature:
    """The task or the group that gives the result."""
    parts = parts_of(node) if node.subtask_type in ("chain", "chord") else []
    return last_of(parts[-1]) if parts else node


def with_one_end(workflow: Signature, app: Celery) -> Signature:
    """So that one task has the result, and nothing but what follows the workflow follows it."""
    last = last_of(workflow)
    has_links = any(x.options.get("link") for x in walk(workflow) if last_of(x) is last)
    if isinstance(last, group) or has_links:
        return workflow | app.signature(internals.PASS_ON, kwargs={"index": 0})
    return workflow


def run_here(node: Signature, app: Celery, check: Callable[[], None]) -> object:
    """As ``apply().get()``, but ``check`` is called before each task."""
    if node.subtask_type == "chain":
        first, *rest = node.unchain_tasks()  # type: ignore[attr-defined]
        result = run_here(first, app, check)
        for link in rest:
            result = run_here(copy_of(link, app, (result,)), app, check)
        return result
    if isinstance(node, chord):
        *header, body = parts_of(node)
        return run_here(copy_of(body, app, (_run_all(header, app, check),)), app, check)
    if isinstance(node, group):
        return _run_all(parts_of(node), app, check)
    check()
    with allow_join_result():
        return node.apply().get()


def _run_all(members: list[Signature], app: Celery, check: Callable[[], None]) -> list[object]:
    """As on workers, a failure does not keep the other members from running."""
    results: list[Any] = []
    errors = []
    for member in members:
        try:
            if isinstance(member, group):  # Celery flattens it.
                results += _run_all(parts_of(member), app, check)
            else:
                results.append(run_here(member, app, check))
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return results
