"""How one task is locked."""

from collections.abc import Callable
from functools import cached_property

from celery import Celery, Task
from celery.app.task import Context

from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.config.headers import current_headers, key_headers
from celery_dlock._celery.config.options import Attributes, read_options
from celery_dlock._celery.config.settings import Finder
from celery_dlock._celery.results import Results
from celery_dlock._conditions import CONDITIONS
from celery_dlock._conditions.base import Condition
from celery_dlock._core.options import Options
from celery_dlock._keys.maker import NO_HEADERS, Headers, Kwargs
from celery_dlock._process.store import Store
from celery_dlock.errors import ConfigurationError


class Locking:
    """`compat` has a subclass for each library whose options it takes."""

    #: Finds the store in another library's settings.
    finder: Finder | None = None

    def __init__(self, task: Task, tracks_started: bool) -> None:
        self.task, self.results = task, Results(task)
        #: Whether to store STARTED, which Celery would do before the key is acquired.
        self.tracks_started = tracks_started

    @staticmethod
    def translate(task: Task | type[Task]) -> Attributes:
        """Our options, as worked out from another library's."""
        return {}

    @cached_property
    def options(self) -> Options:
        return read_options(self.task, self.translate(self.task))

    def options_for(self, kwargs: Kwargs) -> Options:
        """A task of our own may take some of them from a call's arguments."""
        return self.options

    @cached_property
    def conditions(self) -> list[Condition]:
        return [kind(self.results) for kind in CONDITIONS if kind.applies(self.options)]

    def current_headers(self, given: Headers | None = None) -> Headers:
        """For a call that has no message. It has the tenant of the code that makes it."""
        return {**current_headers(self.task, self._key_headers), **(given or {})}

    def headers_of(self, request: Context) -> Headers:
        if request.called_directly or request.is_eager:
            return self.current_headers(request.headers)
        return request.headers or NO_HEADERS

    @cached_property
    def _key_headers(self) -> dict[str, Callable[[], object] | None]:
        return key_headers(self.task.app)

    @property
    def store(self) -> Store:
        return runtime_of(self.task.app).store()

    def check_conditions(self, *, across_processes: bool) -> None:
        try:
            for condition in self.conditions:
                condition.check(across_processes)
        except ConfigurationError as error:
            raise ConfigurationError(f"task {self.task.name}: {error}") from None

    def check_dedupe(self) -> None:
        """A duplicate's caller is given the pending call's result, unless the policy raises."""
        options, results = self.options, self.results
        shares = options.dedupe and (options.policy.waits or options.policy.skips)
        if shares and not results.are_ignored and results.reach_only_their_caller:
            raise ConfigurationError(
                f"task {self.task.name}: dedupe_on_send=True: rpc:// gives a result to its own "
                "caller only, so a second caller's get() would hang. Set result_backend to Redis "
                "or a database, or give the task ignore_result=True"
            )


def is_locked(task: Task) -> bool:
    return hasattr(type(task), "_dlock")


def locking_of(task: Task) -> Locking:
    locking: Locking = task._dlock  # type: ignore[attr-defined]
    return locking


def locked_tasks(app: Celery) -> list[Locking]:
    return [locking_of(task) for _, task in sorted(app.tasks.items()) if is_locked(task)]
