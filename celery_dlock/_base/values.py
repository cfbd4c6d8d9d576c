"""Reads durations, counts and switches as people write them, in code or in the environment."""

import math
from datetime import timedelta

from celery_dlock.errors import ConfigurationError

LONGEST = 366 * 86400.0
_SWITCHES = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


def wrong(option: str, value: object, remedy: str) -> ConfigurationError:
    return ConfigurationError(f"{option}={value!r}: {remedy}")


def seconds(option: str, value: object, *, least: float = 0.0) -> float:
    read = value.total_seconds() if isinstance(value, timedelta) else number(value)
    if not least <= read <= LONGEST:
        raise wrong(option, value, f"give seconds or a timedelta, from {least:g} s to 366 days")
    return read


def count(option: str, value: object, *, least: int, most: int) -> int:
    read = number(value)
    if not (read.is_integer() and least <= read <= most):
        raise wrong(option, value, f"give a whole number from {least} to {most}")
    return int(read)


def switch(option: str, value: object) -> bool:
    try:
        return _SWITCHES[str(value).strip().lower()]
    except KeyError:
        raise wrong(option, value, "give True or False") from None


def number(value: object) -> float:
    """NaN, which is in no range, for what is not a number."""
    try:
        return math.nan if isinstance(value, bool) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return math.nan
