"""OpenTelemetry spans for each wait and each hold, which `enable` switches on.

A span is made once it has ended, and is dated back. So a wait that began in another worker needs
nothing but the message's own headers.
"""

import time
from typing import cast

from celery_dlock._celery import internals
from celery_dlock._celery.calls.common import execution_of
from celery_dlock._core.events import Event
from celery_dlock._leases.scope import current_scope
from celery_dlock._process.runtime import runtime

try:
    from opentelemetry import propagate, trace
    from opentelemetry.context import Context
except ImportError as error:
    raise ImportError(
        f"tracing needs a package that is not installed ({error}). "
        "Run: pip install 'celery-dlock[opentelemetry]'"
    ) from None

__all__ = ["enable"]

#: After these outcomes, a call has not come to the end of its wait.
_STILL_WAITING = ("parked", "retrying", "dropped")


def enable(*, tracer_provider: trace.TracerProvider | None = None) -> None:
    """Record spans in this process and its forks, by default with the global provider."""
    tracer = trace.get_tracer("celery_dlock", tracer_provider=tracer_provider)
    others = [each for each in runtime.events.subscribers if not isinstance(each, _Recorder)]
    runtime.events.subscribers = [*others, _Recorder(tracer)]


class _Recorder:
    """Not behind a relay, since it needs the current span of the thread that has the event."""

    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    def __call__(self, event: Event) -> None:
        match event.kind:
            case "acquired" if event.seconds and event.is_first:
                self._wait(event, _awaited_key(event), "acquired")
            case "conflict":
                outcome = str(event.outcome)
                facts = {"dlock.key": event.key, "dlock.outcome": outcome}
                trace.get_current_span().add_event("dlock.conflict", facts | _holder(event))
                if event.seconds and outcome not in _STILL_WAITING:
                    self._wait(event, event.key, outcome)
            case "released":
                parent = None if trace.get_current_span().get_span_context().is_valid else _sent()
                self._span("dlock.hold", event, parent, {"dlock.key": event.key}, event.reason)

    def _wait(self, event: Event, key: str, outcome: str) -> None:
        """A message's wait begins before the span of its last delivery, so it goes beside that."""
        current, sent = trace.get_current_span().get_span_context(), _sent()
        sender = trace.get_current_span(sent).get_span_context()
        is_beside = not current.is_valid or (event.task_id and sender.trace_id == current.trace_id)
        facts = {"dlock.key": key, "dlock.outcome": outcome} | _holder(event)
        self._span("dlock.wait", event, sent if is_beside else None, facts)

    def _span(
        self, name: str, event: Event, parent: Context | None, facts: dict[str, str], loss: str = ""
    ) -> None:
        task = {"celery.task_name": event.task_name, "messaging.message.id": event.task_id}
        attributes, end = facts | {name: x for name, x in task.items() if x}, time.time_ns()
        span = self._tracer.start_span(
            name, parent, attributes=attributes, start_time=end - int(event.seconds * 1e9)
        )
        if loss:
            span.set_status(trace.StatusCode.ERROR, loss)
        span.end(end)


def _sent() -> Context | None:
    """The span that sent the message of the running task."""
    request = internals.running_request()
    headers = cast(dict[str, object], request and request.headers) or {}
    texts = {name: x for name, x in headers.items() if isinstance(x, str)}
    return propagate.extract(texts) if texts else None


def _awaited_key(event: Event) -> str:
    """It may be that of a need, and not the call's own."""
    execution = execution_of(internals.running_request())
    if event.task_id and execution and execution.call.header.awaited:
        return execution.call.header.awaited
    return current_scope().waits_for or event.key


def _holder(event: Event) -> dict[str, str]:
    return {"dlock.holder": str(event.holder)} if event.holder else {}
