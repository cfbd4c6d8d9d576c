"""What both suites use."""

import secrets
import time
from collections.abc import Callable

import pytest

from celery_dlock.backends._contract import Backend, Name
from celery_dlock.backends._registry import open_backend

KEY = Name("job")
LONG = 60.0
AWKWARD = [
    *("job", "JOB", "jöb", "job ", "job\0", "job\n", "job/..", "{job}", "}job{", "j*", "j?b%_"),
    *("'; DROP TABLE x; --", "\\", ":", ".", "\U0001f512", "\udc80", "x" * 4095 + "a", "x" * 4096),
]


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


class Fixtures:
    @pytest.fixture
    def options(self) -> dict[str, object]:
        """Override to pass options to the backend."""
        return {}

    @pytest.fixture
    def backend(self, url: str, options: dict[str, object]) -> Backend:
        return open_backend(url, options, prefix=f"suite-{secrets.token_hex(4)}")
