"""Turns a call's arguments into its keys."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from inspect import Parameter, Signature, signature
from types import MappingProxyType
from typing import Any, NamedTuple

from celery_dlock._base.values import wrong
from celery_dlock._keys import models, template
from celery_dlock._keys.canonical import Unstable, canonical, plain
from celery_dlock._keys.limits import check_key
from celery_dlock.errors import ConfigurationError

MOST_KEYS = 1000
Args = Sequence[object]
Kwargs = Mapping[str, object]
#: By parameter name. A template or a key function may treat a value as anything.
Arguments = dict[str, Any]
#: A message's headers.
Headers = Mapping[str, object]
NO_HEADERS: Headers = MappingProxyType({})


class Inputs(NamedTuple):
    """What decides a call's keys, besides its arguments as they were given."""

    #: The names of the headers that count as arguments.
    headers: tuple[str, ...] = ()
    #: Gives the model that the body gets for a parameter's value, or else that value.
    validate: Callable[[str, object], object] | None = None
    #: Whether the body gets a model as it was sent, so that its class counts.
    pickles: bool = False

    def pick(self, headers: Headers) -> Arguments:
        """``None`` stands for a header that the call lacks. A broker may turn bytes into text."""
        values = ((name, headers.get(name)) for name in self.headers)
        return {
            name: x.decode(errors="surrogateescape") if isinstance(x, bytes) else x
            for name, x in values
        }

    def spell(self, headers: Headers) -> list[str]:
        """Empty for a call that has none of these headers."""
        values = sorted(self.pick(headers).items())
        try:
            return [f"@{canonical(name)}={canonical(x)}" for name, x in values if x is not None]
        except Unstable as fault:
            raise ConfigurationError(f"a header in dlock_key_headers {fault}") from None


class Parameters:
    """Binds leniently: what the body would refuse is the body's to refuse."""

    def __init__(self, of: Signature) -> None:
        parameters = of.parameters.values()
        by_kind = {p.kind: p.name for p in parameters}
        self.positional = [p.name for p in parameters if p.kind <= Parameter.POSITIONAL_OR_KEYWORD]
        self.rest = by_kind.get(Parameter.VAR_POSITIONAL, "*")
        self.keywords = by_kind.get(Parameter.VAR_KEYWORD)
        self.names = [p.name for p in parameters if p.name != self.keywords]
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}

    def bind(self, args: Args, kwargs: Kwargs) -> Arguments:
        arguments = dict(zip(self.positional, args, strict=False))
        if len(args) > len(self.positional):
            arguments[self.rest] = args[len(self.positional) :]
        for name, value in kwargs.items():
            arguments[f"**{name}" if name in arguments else name] = value
        return arguments

    def require(self, option: str, value: object, names: set[str]) -> None:
        for name in sorted(names - {*self.names}):
            if not (self.keywords and name.isidentifier()):
                known = ", ".join(self.names) or "none"
                raise wrong(option, value, f"{name!r} is no parameter. The task has: {known}")


class KeyMaker:
    def __init__(
        self,
        task_name: str,
        of: Signature,
        unique_on: object,
        lock_key: object,
        option: str = "lock_key",
        inputs: Inputs = Inputs(),  # noqa: B008 (it is immutable)
    ) -> None:
        """``option`` is the name under which the user gave ``lock_key``."""
        self._task_name, self._option, self._inputs = task_name, option, inputs
        self._parameters = Parameters(of)
        self._make: Callable[[Arguments, Headers], list[str]]
        #: Whether each call is known to have more than one key.
        self.several = False
        #: Whether the argument of this name is known to count towards the keys.
        self.uses: Callable[[str], bool] = lambda name: False
        if lock_key is None:
            self.uses = self._read_unique_on(unique_on)
            self._spelt_defaults = _spell_defaults(self._parameters.defaults)
            self._make = partial(self._derive, self.uses)
        elif callable(lock_key):
            wanted = self._headers_taken_by(lock_key)
            self._function = partial(
                self._call, lock_key, self._takes_names(lock_key, wanted), wanted
            )
            self._make = lambda arguments, headers: _checked(self._function(arguments, headers))
        elif isinstance(lock_key, list | tuple) and not lock_key:  # The task has only needs.
            self._make = lambda arguments, headers: []
        else:
            templates = self._read_templates(lock_key)
            self.several = len(templates) > 1
            self.uses = lambda name: any(name in template.names_in(x) for x in templates)
            self._make = partial(self._fill, templates)

    def __call__(self, args: Args, kwargs: Kwargs, headers: Headers = NO_HEADERS) -> list[str]:
        """Sorted, so that all calls acquire several keys in the same order."""
        try:
            return self._make(self._parameters.bind(args, kwargs), headers)
        except ConfigurationError as error:
            raise ConfigurationError(f"task {self._task_name}: {error}") from None

    def ask(self, args: Args, kwargs: Kwargs, headers: Headers) -> object:
        """What the function returns for this call, unchecked."""
        return self._function(self._parameters.bind(args, kwargs), headers)

    def _derive(
        self, counts: Callable[[str], bool], arguments: Arguments, headers: Headers
    ) -> list[str]:
        defaults, parts = self._parameters.defaults, []
        for name in sorted(filter(counts, arguments)):
            if name in defaults and arguments[name] is defaults[name]:
                continue
            try:
                spelt = self._spell(name, arguments[name])
            except Unstable as fault:
                raise ConfigurationError(
                    f"the argument {name!r} {fault}. Name the others in unique_on, or pass an id"
                ) from None
            if spelt != self._spelt_defaults.get(name):
                parts.append(f"{canonical(name)}={spelt}")
        parts += self._inputs.spell(headers)
        digest = hashlib.sha256(";".join(parts).encode()).hexdigest()
        return [f"{self._task_name}:{digest[:32]}"]

    def _spell(self, name: str, value: object) -> str:
        model = self._inputs.validate(name, value) if self._inputs.validate else value
        is_as_given = model is value or hasattr(model, "__json__")
        spelt = canonical(model if is_as_given else models.whole(model, generated=False))
        if self._inputs.pickles and (classes := models.classes_in(model)):
            is_usual = classes == models.classes_in(self._parameters.defaults.get(name))
            return spelt if is_usual else spelt + canonical(classes)
        return spelt

    def _readable(self, arguments: Arguments) -> Arguments:
        """As a template or a function reads them."""
        if validate := self._inputs.validate:
            arguments = {
                name: _merged(plain(x), plain(validate(name, x))) for name, x in arguments.items()
            }
        return {**self._parameters.defaults, **arguments}

    def _fill(self, templates: Sequence[str], arguments: Arguments, headers: Headers) -> list[str]:
        given = self._readable(arguments)
        arguments = {self._parameters.rest: (), **self._inputs.pick(headers), **given}
        try:
            return _checked([template.fill(text, arguments) for text in templates])
        except Unstable as fault:
            remedy = f"an argument {fault}. Use an id, or unique_on with the other arguments"
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            remedy = f"this call does not fit it ({type(error).__name__}: {error})"
        raise wrong(self._option, list(templates), remedy)

    def _call(
        self,
        function: Callable[..., object],
        by_name: bool,
        wanted: Sequence[str],
        arguments: Arguments,
        headers: Headers,
    ) -> object:
        given = {name: plain(x) for name, x in self._readable(arguments).items()}
        given |= {name: x for name, x in self._inputs.pick(headers).items() if name in wanted}
        if by_name:
            return function(**given)
        args = [given.pop(name) for name in self._parameters.positional if name in given]
        args += given.pop(self._parameters.rest, ())
        return function(*args, **given)

    def _read_unique_on(self, unique_on: object) -> Callable[[str], bool]:
        if unique_on is None:
            return lambda name: True
        names = set(_strings("unique_on", unique_on, "an argument's name, or a list of them"))
        self._parameters.require("unique_on", unique_on, names - {*self._inputs.headers})
        if self._parameters.keywords in names:
            return lambda name: name in names or name not in self._parameters.names
        return names.__contains__

    def _read_templates(self, lock_key: object) -> list[str]:
        templates = _strings(self._option, lock_key, "a template, a list of them, or a function")
        try:
            names = {name for text in _checked(templates) for name in template.names_in(text)}
        except (ValueError, ConfigurationError) as error:
            raise wrong(self._option, lock_key, f'{error}. Write it as "account:{{id}}"') from None
        self._parameters.require(self._option, lock_key, names - {*self._inputs.headers})
        return templates

    def _headers_taken_by(self, function: Callable[..., Any]) -> list[str]:
        try:
            names = signature(function).parameters.keys() - self._parameters.names
        except ValueError:
            return []
        return [name for name in self._inputs.headers if name in names]

    def _takes_names(self, function: Callable[..., Any], headers: Sequence[str]) -> bool:
        """Whether the function is called with keywords; else as the task's body would be."""
        parameters = self._parameters
        try:
            wanted = signature(function)
        except ValueError:  # A built-in, such as `str`.
            return False
        others = [each for each in wanted.parameters.values() if each.name not in headers]
        wanted = wanted.replace(parameters=others)
        named = [name for name in parameters.names if name != parameters.rest]
        if named == parameters.names:
            with suppress(TypeError):
                wanted.bind(**dict.fromkeys(named))
                return True
        only_named = dict.fromkeys(set(named) - {*parameters.positional})
        try:
            wanted.bind_partial(*parameters.positional, **only_named)
            if named == parameters.names and not parameters.keywords:
                wanted.bind(*parameters.positional, **only_named)
        except TypeError:
            remedy = f"it must take the task's arguments ({', '.join(named)}), without self"
            raise wrong(self._option, function, remedy) from None
        return False


def _merged(given: object, validated: object) -> object:
    """A template may name a field by its alias, which only the given dict has."""
    if given is validated or not (isinstance(given, dict) and isinstance(validated, dict)):
        return validated
    return given | {name: _merged(given.get(name), x) for name, x in validated.items()}


def _strings(option: str, value: object, expected: str) -> list[str]:
    items = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    if len(strings := [item for item in items if isinstance(item, str)]) < len(items):
        raise wrong(option, value, f"give {expected}")
    return strings


def _spell_defaults(defaults: Arguments) -> dict[str, str]:
    spelt = {}
    for name, value in defaults.items():
        with suppress(Unstable):  # A sentinel, which no message can carry.
            spelt[name] = canonical(value)
    return spelt


def _checked(keys: object) -> list[str]:
    if not isinstance(keys, list | tuple | set | frozenset):
        return [check_key(keys)]
    unique = sorted({check_key(key) for key in keys})
    if not 1 <= len(unique) <= MOST_KEYS:
        raise ConfigurationError(f"lock_key gave {len(unique)} keys; give 1 to {MOST_KEYS}")
    return unique
