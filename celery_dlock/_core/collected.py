"""The argument that ``lock_collect`` names."""

from collections.abc import Sequence
from inspect import Signature

from celery_dlock._base.values import wrong
from celery_dlock._keys.maker import Args, Kwargs, Parameters
from celery_dlock.errors import ConfigurationError

DEFAULT_MOST, LARGEST_MOST = 1000, 10**9


class Collected:
    def __init__(self, task_name: str, of: Signature, name: object, most: int) -> None:
        self._task_name, self._parameters = task_name, Parameters(of)
        if not isinstance(name, str) or name in (self._parameters.rest, self._parameters.keywords):
            raise wrong("lock_collect", name, "give the name of one argument, which is a list")
        self._parameters.require("lock_collect", name, {name})
        #: A run gets at most ``most`` items, unless one call has more.
        self.name, self.most = name, most

    def given(self, args: Args, kwargs: Kwargs) -> object:
        default = self._parameters.defaults.get(self.name)
        return self._parameters.bind(args, kwargs).get(self.name, default)

    def items(self, args: Args, kwargs: Kwargs) -> Sequence[object]:
        """A tuple will do, since JSON makes a list of it."""
        if isinstance(given := self.given(args, kwargs), list | tuple):
            return given
        raise ConfigurationError(
            f"task {self._task_name}: lock_collect={self.name!r}: that argument must be a list, "
            f"and this call gives {type(given).__name__}. For one item, give [item]"
        )

    def count(self, args: Args, kwargs: Kwargs) -> int:
        """At least one, so that a run stands for a bounded number of calls."""
        given = self.given(args, kwargs)
        return max(len(given), 1) if isinstance(given, list | tuple) else 1

    def replaced(self, args: Args, kwargs: Kwargs, items: list[object]) -> tuple[Args, Kwargs]:
        if self.name not in (names := self._parameters.positional[: len(args)]):
            return args, {**kwargs, self.name: items}
        index = names.index(self.name)
        return (*args[:index], items, *args[index + 1 :]), kwargs
