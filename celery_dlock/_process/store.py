"""One store as the rest of the package uses it: its leases and its lines."""

import copy
from concurrent.futures import Executor
from typing import cast

from celery_dlock._admission.couriers import FindCourier
from celery_dlock._admission.gate import Gate
from celery_dlock._admission.lines import Lines
from celery_dlock._admission.link import Known, Link
from celery_dlock._admission.sequential import SequentialGate
from celery_dlock._base.values import wrong
from celery_dlock._core.environment import Environment
from celery_dlock._core.holders import holder_of
from celery_dlock._core.needs import UNLIMITED
from celery_dlock._core.options import Options
from celery_dlock._holder import Holder
from celery_dlock._leases.hurry import Hurried
from celery_dlock._leases.locker import AnyGate, Locker
from celery_dlock._leases.renewer import Renewer
from celery_dlock.backends import Backend, Name, StepBackend
from celery_dlock.errors import ConfigurationError


class Store:
    def __init__(
        self,
        env: Environment,
        renewer: Renewer,
        find_courier: FindCourier,
        trusted: bool = True,
    ) -> None:
        """A store is ``trusted`` if the user chose it, or if it is as durable as the broker."""
        self.env, self.renewer = env, renewer
        self.clock, self.events = env.clock, env.events
        self.capabilities = env.backend.capabilities
        self.can_park = trusted and self.capabilities.waitlist
        self._find_courier, self._known = find_courier, Known()
        self._most_needs = getattr(env.backend, "most_needs", UNLIMITED)
        self._connect(env.backend)

    def within(self, seconds: float, helpers: Executor) -> "Store":
        """For a call that Celery will end that soon. It gives up on a silent store before then."""
        hurried = copy.copy(self)
        hurried._connect(cast(Backend, Hurried(self.backend, seconds, helpers)), self.locker)  # noqa: SLF001
        return hurried

    def holders(self, key: str) -> list[Holder]:
        return [holder_of(tenure) for tenure in self.backend.inspect(Name(key))]

    def check(self, task_name: str, options: Options) -> None:
        """Refuse the options that this store can't honour."""
        try:
            self.check_ttl("lock_ttl", options.ttl)
            if options.remember:
                self.check_waitlist("lock_remember")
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

    def check_needs(self, task_name: str, count: int) -> None:
        """A call with too many could be parked, and then fit in no step that starts it."""
        if count > self._most_needs:
            raise ConfigurationError(
                f"task {task_name}: the call has {count} keys and needs, and in {self.backend!r} "
                f"one may have {self._most_needs}"
            )

    def check_size(self, task_name: str, size: int) -> None:
        """For the body of a message that is to wait in line."""
        if size > (most := cast(StepBackend, self.env.backend).largest_message):
            raise ConfigurationError(
                f"task {task_name}: the call has {size} bytes, and one that waits in "
                f"{self.backend!r} may have {most}. Pass an id instead of the data"
            )

    @property
    def gate(self) -> Gate:
        """For a store that has a waitlist."""
        return cast(Gate, self.locker.gate)

    def _connect(self, backend: Backend, patient: Locker | None = None) -> None:
        self.backend = backend
        gate: AnyGate = SequentialGate(backend, self.clock)
        if self.capabilities.waitlist:
            link = Link(self.env, cast(StepBackend, backend), self._known)
            gate = Gate(Lines(link, self._find_courier))
        self.locker = Locker(self.env, gate, self.renewer, patient)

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
