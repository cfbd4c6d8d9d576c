"""Works out what an operator means by a name: a key, a task or a task id, or else a mistake."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import chain

from kombu.utils import json

from celery_dlock._admin import templates, whereabouts
from celery_dlock._admin.facts import Detail
from celery_dlock._admin.survey import Survey
from celery_dlock._admin.whereabouts import Whereabouts
from celery_dlock._admission import limits
from celery_dlock._celery.locking import Locking, locked_tasks
from celery_dlock._keys.maker import Headers
from celery_dlock.backends import Name
from celery_dlock.errors import ConfigurationError, DlockError

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MOST_NAMED = 5
_NO_TRACE = (
    "no call with this id holds a key or waits for one, and no result is stored. "
    "It may be in the broker's queue, have no lock, or have ended without a result."
)

Arguments = tuple[list[object], dict[str, object]]


class Mistake(DlockError):
    """What the operator typed can't be what they meant."""


@dataclass
class Found:
    keys: list[Detail] = field(default_factory=list)
    call: Whereabouts | None = None
    hints: list[str] = field(default_factory=list)
    #: Set if the question was almost surely not the one that was meant.
    mistake: str = ""


class Lookup:
    def __init__(self, survey: Survey) -> None:
        self._app, self._survey = survey.app, survey
        self._tasks = {each.task.name: each for each in locked_tasks(survey.app)}

    def by_name(self, name: str) -> Found:
        # This reports a damaged record, and a scan does not.
        self._survey.backend.inspect(Name(name))
        key = self._survey.detail(name)
        if name in self._tasks and key.is_idle:
            return self._of_task(self._tasks[name])
        if key != Detail(name):
            return Found([key])
        if not (found := self.by_id(name)).call:
            self._refuse_a_wrong_task(name)
            found.keys, found.hints = [key], found.hints + self._hints(name)
        return found

    def by_id(self, text: str, *, ask_results: bool = True) -> Found:
        found, task_id = Found(call=whereabouts.find(self._survey, text)), whereabouts.id_in(text)
        # Most keys have a colon, and need not wait for the result backend.
        if ask_results and not found.call and ":" not in task_id:
            is_uuid = _UUID.fullmatch(task_id.lower())
            for each in dict.fromkeys((task_id, task_id.lower()) if is_uuid else (task_id,)):
                found = found if found.call else self._ask_results(each)
        return found

    def by_call(
        self, name: str, args: list[object], kwargs: dict[str, object], headers: Headers
    ) -> Found:
        if not (locking := self._tasks.get(name)):
            meant = self._similar_tasks(name) or self._tasks_ending_in(name)
            raise Mistake(f"this app has no exclusive task named {name!r}.{_did_you_mean(meant)}")
        args, kwargs = json.loads(json.dumps([args, kwargs]))  # As a worker would read them.
        found = Found(hints=_misfit(locking, args, kwargs))
        try:
            own = locking.options.keys(args, kwargs, headers)
        except Exception as error:  # A key function may raise anything.
            raise Mistake(f"this call has no key: {error!r}") from None
        needed = []
        try:
            needs = locking.options.needs
            needed = (
                [need.key for need in needs.of_call(args, kwargs, own, headers)] if needs else []
            )
        except Exception as error:  # So may `lock_needs`.
            found.hints.append(f"the call's needs are left out, since lock_needs raised {error!r}")
        found.keys = [self._survey.detail(key) for key in (*own, *needed)]
        if all(key.is_idle for key in found.keys[: len(own)]):
            found.mistake = self._other_type(locking, (args, kwargs), own, headers)
        return found

    def why_not_held(self, name: str) -> list[str]:
        """Hints about a name that has no lease. Raises `Mistake` if it is no key at all."""
        if name in self._survey.in_use or self._may_be_a_key(name):
            return self._hints(name)
        self.refuse_a_task(name)
        if keys := self._survey.keys_with(lambda who: who.task_id == name):
            raise Mistake(f"{name} is a task id, and not a key. That call uses {_some(keys)}.")
        self._refuse_a_wrong_task(name)
        return self._hints(name)

    def why_no_need(self, name: str) -> list[str]:
        """Hints about a name that may be no ``Slots``, ``Rate`` or ``Quota`` at all."""
        self.refuse_a_task(name)
        waiting = (need for who in self._survey.waiters(name, 1) for need in who.needs)
        with suppress(ConfigurationError):
            listed = (x for task in self._tasks.values() for x in templates.need_shapes(task))
            if any(x.declared and x.key == name for x in waiting) or any(
                templates.fits(name, need.key) for need in listed if limits.has_number(need)
            ):
                return []
        hint = "no task lists this key in lock_needs. An override never changes a task's own key."
        return [hint, *self._hints(name)]

    def refuse_a_task(self, name: str) -> None:
        """Raises `Mistake` if a task's name was given where a key belongs."""
        if name in self._tasks and not (self._may_be_a_key(name) or name in self._survey.in_use):
            keys = self._survey.keys_with(lambda who: who.task_name == name)
            have = f"Its calls use {_some(keys)}" if keys else "None of its calls uses one now"
            raise Mistake(f"{name} is a task, and not a key. {have}.")

    def _of_task(self, locking: Locking) -> Found:
        """The keys of the call with no arguments, and all that the task's calls use now."""
        name, found = locking.task.name, Found()
        keys = self._survey.keys_with(lambda who: who.task_name == name)
        if not (keys and _misfit(locking, [], {})):
            with suppress(Mistake):
                found = self.by_call(name, [], {}, {})
        shown = {each.key for each in found.keys}
        found.keys += [self._survey.detail(key) for key in keys if key not in shown]
        if running := self._survey.keyless(name):
            ids = _some([str(holder.task_id) for holder in running])
            found.hints.append(f"{name} has no key of its own. These calls of it run: {ids}.")
        elif not keys:
            found.hints.append(f"no call of {name} holds a key or waits for one.")
        return found

    def _ask_results(self, task_id: str) -> Found:
        try:
            result = whereabouts.result_of(self._app, task_id)
        except Exception as error:  # Each result backend has errors of its own.
            return Found(hints=[f"the result backend was asked about {task_id}, but: {error!r}"])
        if result:
            return Found(call=Whereabouts(task_id, result=result))
        return Found(hints=[_NO_TRACE] if _UUID.fullmatch(task_id) else [])

    def _refuse_a_wrong_task(self, name: str) -> None:
        if ":" in name or self._may_be_a_key(name) or self._tasks_ending_in(name):
            return
        if name in self._app.tasks:
            raise Mistake(f"task {name} has no lock, since it is no SingletonTask.")
        if meant := self._similar_tasks(name):
            raise Mistake(f"no key in use and no task is named {name!r}.{_did_you_mean(meant)}")

    def _hints(self, name: str) -> list[str]:
        text, hints = name.strip().casefold(), []
        if tasks := self._tasks_ending_in(name):
            hints.append(f"this was read as a key. The task's full name is {_some(tasks)}.")
        if keys := [key for key in self._survey.in_use if key != name and text in key.casefold()]:
            hints.append(f"similar keys are in use: {_some(sorted(keys, key=len))}.")
        return hints

    def _may_be_a_key(self, name: str) -> bool:
        try:
            return templates.fits_any(name, self._tasks.values())
        except (ConfigurationError, ValueError):  # A task's options are wrong.
            return False

    def _similar_tasks(self, name: str) -> list[str]:
        """The last parts are compared too, or all tasks of one module would look alike."""
        last = name.rpartition(".")[2].lower()
        ends = {task: task.rpartition(".")[2].lower() for task in self._tasks}
        close = get_close_matches(last, set(ends.values()), n=1, cutoff=0.75)
        return [task for task, end in ends.items() if end in close]

    def _tasks_ending_in(self, name: str) -> list[str]:
        return [task for task in self._tasks if task.endswith(f".{name}")]

    def _other_type(
        self, locking: Locking, given: Arguments, own: list[str], headers: Headers
    ) -> str:
        for args, kwargs in _retyped(*given):
            with suppress(Exception):  # A key function may raise anything.
                keys = [
                    key for key in locking.options.keys(args, kwargs, headers) if key not in own
                ]
                if any(not self._survey.detail(key, 1).is_idle for key in keys):
                    options = {"--args": args, "--kwargs": kwargs}.items()
                    meant = " ".join(f"{flag} '{json.dumps(x)}'" for flag, x in options if x)
                    return (
                        "this call's key is not in use, but that of a call with another type is. "
                        f"A number and its text give different keys. Did you mean {meant}?"
                    )
        return ""


def _misfit(locking: Locking, args: list[object], kwargs: dict[str, object]) -> list[str]:
    try:
        inspect.signature(locking.task.run).bind(*args, **kwargs)
    except TypeError as error:  # No fault, if the key does not depend on what is missing.
        return [f"this may be the key of no real call: {error}"]
    return []


def _retyped(args: list[object], kwargs: dict[str, object]) -> Iterator[Arguments]:
    """With one number as text or one text as a number, and then with all of them."""
    places: list[int | str] = [*range(len(args)), *kwargs]
    for chosen in chain(([place] for place in places), [places]):
        yield (
            [_other(x) if n in chosen else x for n, x in enumerate(args)],
            {name: _other(x) if name in chosen else x for name, x in kwargs.items()},
        )


def _other(value: object) -> object:
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,40}(\.[0-9]+)?", value):
        return float(value) if "." in value else int(value)
    return str(value) if type(value) in (int, float) else value


def _did_you_mean(names: list[str]) -> str:
    return f" Did you mean {' or '.join(names[:_MOST_NAMED])}?" if names else ""


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
