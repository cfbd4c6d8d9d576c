"""One store as the rest of the package uses it: its leases and its lines."""

import copy
from concurrent.futures import Executor
from typing import cast

from celery_dlock._core.holders import holder_of
from celery_dlock._core.options import Options
from celery_dlock._holder import Holder
from celery_dlock._leases.environment import Environment
from celery_dlock._leases.hurry import Hurried
from celery_dlock._leases.locker import Locker
from celery_dlock._leases.renewer import Renewer
from celery_dlock._values import wrong
from celery_dlock._waitlist.dispatch import FindPublisher
from celery_dlock._waitlist.line import Line
from celery_dlock.backends import Backend, Name
from celery_dlock.errors import ConfigurationError


class Store:
    def __init__(
        self,
        env: Environment,
        renewer: Renewer,
        find_publisher: FindPublisher,
        trusted: bool = True,
    ) -> None:
        """A store is ``trusted`` if the user chose it, or if it is as durable as the broker."""
        self.env, self.renewer = env, renewer
        self.clock, self.events = env.clock, env.events
        self.capabilities = env.backend.capabilities
        self.can_park = trusted and self.capabilities.waitlist
        self._find_publisher = find_publisher
        self._connect(env.backend)

    def within(self, seconds: float, helpers: Executor) -> "Store":
        """For a call that Celery will end that soon. It gives up on a silent store before then."""
        hurried = copy.copy(self)
        hurried._connect(cast(Backend, Hurried(self.backend, seconds, helpers)))  # noqa: SLF001
        return hurried

    def holders(self, key: str) -> list[Holder]:
        return [holder_of(tenure) for tenure in self.backend.inspect(Name(key))]

    def check(self, task_name: str, options: Options) -> None:
        """Refuse the options that this store can't honour."""
        try:
            self.check_ttl("lock_ttl", options.ttl)
            if (option := options.needs_a_line) and not self.can_park:
                given = f"{option}={options.policy.name!r}" if option == "on_conflict" else option
                raise ConfigurationError(f"{given}: {self._why_not_park()}")
        except ConfigurationError as error:
            raise ConfigurationError(f"task {task_name}: {error}") from None

    def check_waitlist(self, feature: str) -> None:
        if not self.capabilities.waitlist:
            raise ConfigurationError(f"{feature}: {self._why_not_park()}")

    def check_ttl(self, option: str, ttl: float) -> None:
        if ttl < self.capabilities.min_ttl:
            remedy = f"{self.backend!r} needs {self.capabilities.min_ttl:g} s or more"
            raise wrong(option, ttl, f"{remedy}. Redis and the SQL stores go down to 0.1 s")

    def _connect(self, backend: Backend) -> None:
        self.backend = backend
        self.line = Line(self.env, backend, self._find_publisher)
        self.locker = Locker(self.env, backend, self.renewer, self.line.wake)

    def _why_not_park(self) -> str:
        if not self.capabilities.waitlist:
            return (
                f"{self.backend!r} has no waitlist. Use another store: only Redlock has none. "
                'Without one, a call can wait only with on_conflict="retry"'
            )
        return (
            f"parked messages would be only as durable as {self.backend!r}, which is not "
            "the broker. Set dlock_backend_url to say where they belong"
        )
