"""Spans, beside those of Celery's own instrumentation."""

import asyncio
import importlib
import json
import subprocess
import sys
import time

import pytest
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from celery_dlock import AsyncLock, Lock, Rate, pause, resume, testing, tracing
from celery_dlock._celery.app import runtime_of
from celery_dlock._process.runtime import runtime
from celery_dlock.backends import Name
from tests.operating.desk import Desk
from tests.support.lab import value
from tests.support.waiting import until
from tests.unit.helpers import define

dlock = testing.dlock


class Traces:
    def __init__(self):
        self.provider, self._exporter = TracerProvider(), InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.begin = self.provider.get_tracer("test").start_as_current_span

    def named(self, prefix):
        return [
            span for span in self._exporter.get_finished_spans() if span.name.startswith(prefix)
        ]

    def are_sound(self, root):
        """Whether all are in that trace, and none is an error."""
        found = {(span.context.trace_id, span.status.is_ok) for span in self.named("")}
        return found == {(root.context.trace_id, True)}


def seconds(span):
    return (span.end_time - span.start_time) / 1e9


@pytest.fixture
def traces(monkeypatch):
    monkeypatch.setattr(runtime.events, "subscribers", runtime.events.subscribers)
    traces = Traces()
    tracing.enable()
    tracing.enable(tracer_provider=traces.provider)
    CeleryInstrumentor().instrument(tracer_provider=traces.provider)
    yield traces
    CeleryInstrumentor().uninstrument()


@pytest.fixture
def desk(tmp_path, sqlite_settings):
    with Desk(tmp_path, **sqlite_settings) as desk:
        desk.app.set_current()
        yield desk


def free(desk, key, owner):
    runtime_of(desk.app).store().locker.drop(Name(key), owner)


@pytest.mark.parametrize("task", ["queue", "ordered", "reader", "retry"])
def test_a_wait_and_a_hold_join_the_trace_of_their_call(desk, traces, task):
    # As a worker does. Otherwise an ordered call's sender would also publish a copy.
    of_app = runtime_of(desk.app)
    of_app.store().gate.lines.announce(of_app.publisher.names, 600)
    owner = desk.occupy("res:a")
    with traces.begin("request") as root:
        result = getattr(desk.t, task).delay("a")
    if task == "retry":
        messages = [desk.take_message(), None]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(desk, "take_message", lambda queue=None: messages.pop(0))
            desk.work()
    else:
        desk.work()
    time.sleep(0.1)
    free(desk, "res:a", owner)
    desk.work()
    (sent,), (wait,), (hold,) = map(traces.named, ("apply_async", "dlock.wait", "dlock.hold"))
    *waiting, run = traces.named("run/")
    assert traces.are_sound(root)
    assert (wait.parent.span_id, hold.parent.span_id) == (sent.context.span_id, run.context.span_id)
    assert 0.1 <= seconds(wait) <= (run.end_time - root.start_time) / 1e9
    assert dict(wait.attributes) == {
        "dlock.key": "res:a",
        "dlock.outcome": "acquired",
        "celery.task_name": task,
        "messaging.message.id": result.id,
    }
    holders = [event.attributes["dlock.holder"] for span in waiting for event in span.events]
    assert ["their.task" in holder for holder in holders] == [True] * (task != "ordered")


def test_a_wait_names_the_need_and_joins_without_the_workers_instrumentation(desk, traces):
    pause("api:x", 600)
    with traces.begin("request") as root:
        desk.t.hourly.delay("a", other="x")
    CeleryInstrumentor().uninstrument()
    desk.work()
    resume("api:x")
    desk.work()
    assert [span.attributes["dlock.key"] for span in traces.named("dlock.wait")] == ["api:x"]
    assert (len(traces.named("dlock.hold")), traces.are_sound(root)) == (2, True)


def test_a_direct_call_waits_under_the_current_span(desk, traces, dlock):
    job = define(desk.app, lock_needs=[Rate("api:x", "1/h")])
    with traces.begin("request") as root:
        job()
        assert traces.named("dlock.wait") == []
        job()
    (wait,) = traces.named("dlock.wait")
    assert (wait.attributes["dlock.key"], wait.parent) == ("api:x", root.context)
    assert seconds(wait) == pytest.approx(3600, abs=0.1)


def test_a_timeout_is_no_error_but_a_loss_is(traces, dlock):
    with dlock.hold("k"):
        assert not Lock("k").acquire(timeout=5)
    with Lock("k"):
        dlock.advance(7)
        dlock.lose()
    wait, hold = traces.named("dlock")
    assert (wait.attributes["dlock.outcome"], wait.status.is_ok) == ("timed_out", True)
    assert (round(seconds(wait)), round(seconds(hold)), hold.status.is_ok) == (5, 7, False)


def test_each_coroutine_has_its_own_spans(desk, traces):
    async def request():
        with traces.begin("request") as root:
            async with AsyncLock("k"):
                await asyncio.sleep(0.2)
        return root.context.span_id

    async def both():
        return await asyncio.gather(request(), request())

    roots = asyncio.run(both())
    assert sorted(span.parent.span_id for span in traces.named("dlock.hold")) == sorted(roots)


def test_it_is_not_imported_unless_it_is_asked_for():
    code = "import sys, celery_dlock; sys.exit('celery_dlock.tracing' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_missing_extra_gives_the_pip_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    monkeypatch.delitem(sys.modules, "celery_dlock.tracing")
    with pytest.raises(ImportError, match=r"pip install 'celery-dlock\[opentelemetry\]'"):
        importlib.import_module("celery_dlock.tracing")


@pytest.mark.server
def test_a_call_that_a_worker_starts_directly_keeps_its_trace(lab, traces):
    lab.start("--include", "tests.operating.traced,tests.support.direct", slots=2)
    lab.hold(lab.t.queue, "a")
    with traces.begin("request") as root:
        result = lab.park(lab.t.queue, "a", "waiter")
    until(lambda: lab.history(result.id, "task_postrun"))
    lab.open("a")
    assert (value(result), lab.history(result.id, "received")[-1]["direct"]) == ("waiter", True)

    def spans():
        written = map(json.loads, (lab.folder / "spans").read_text().split("\n")[:-1])
        return [x for x in written if int(x["context"]["trace_id"], 16) == root.context.trace_id]

    until(lambda: len(spans()) == 4, what=spans)
    assert sorted(x["name"] for x in spans()) == ["dlock.hold", "dlock.wait", *["run/queue"] * 2]
    assert {span["status"]["status_code"] for span in spans()} == {"UNSET"}
