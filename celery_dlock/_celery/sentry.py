"""Sentry opens a cron check-in as beat sends a tick, and closes it only if the task runs."""

import sys
from collections.abc import Callable, Mapping
from typing import Any


def close_check_in(headers: Mapping[str, Any] | None, *, ok: bool) -> None:
    if not headers or "sentry_sdk" not in sys.modules:
        return
    if slug := headers.get("sentry-monitor-slug"):
        from sentry_sdk.crons import capture_checkin

        capture_checkin(
            monitor_slug=slug,
            check_in_id=headers.get("sentry-monitor-check-in-id"),
            status="ok" if ok else "error",
            monitor_config=headers.get("sentry-monitor-config"),
        )


class CheckIn:
    """In the sender. It is closed on leaving the block, unless a message has taken it along."""

    def __init__(self, headers: Mapping[str, Any]) -> None:
        self._headers: Mapping[str, Any] | None = headers

    def pass_on(self, send: Callable[[], object]) -> object:
        self._headers = None
        return send()

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        close_check_in(self._headers, ok=error is None)
