"""What `celery_dlock._celery.internals.workflows` relies on in Celery."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from celery.exceptions import Ignore
from kombu import Message, serialization

from celery_dlock._celery.internals import workflows


@pytest.fixture
def double(app):
    @app.task(name="double", shared=False)
    def double(x):
        return 2 * x

    return double


def test_the_tracer_calls_our_function_in_place_of_the_body(double):
    def refuse(body, x):
        raise KeyError(x)

    kind, encoding, data = serialization.dumps(([4], {}, {}), "json")
    content = data, kind, encoding
    outcome = workflows.run_traced(double, {"id": "a"}, content, lambda body, x: body(x) + 1)
    assert (outcome[:2], double.AsyncResult("a").result) == ((0, "9"), 9)
    assert workflows.run_traced(double, {"id": "b"}, content, refuse)[0] == 1
    assert double.AsyncResult("b").state == "FAILURE"


def test_a_strategy_submits_the_request_and_its_content_with_four_callbacks(app, double):
    consumer, submit = MagicMock(disable_rate_limits=True), MagicMock()
    consumer.on_task_request = lambda request: request.execute_using_pool(None)
    kind, encoding, data = serialization.dumps(([4], {}, {}), "json")
    headers = {"id": "a", "task": "double"}
    message = Message(data, content_type=kind, content_encoding=encoding, headers=headers)
    workflows.strategy_with(double, consumer, submit)(message, None, None, None, [])
    options = submit.call_args.kwargs
    assert (options["args"][2]["id"], options["args"][3:]) == ("a", (data, kind, encoding))
    assert options["error_callback"].__self__.id == "a"
    assert {"accept_callback", "timeout_callback", "callback"} < set(options)


def test_a_replacement_is_marked_and_is_sent_from_inside_replace(app, double, monkeypatch):
    sent = []

    def send_task(*_, **options):
        marked = options.get(workflows.REPLACED)
        assert workflows.is_replacing() == workflows.is_extending_the_canvas()
        sent.append(SimpleNamespace(marked=marked, inside=workflows.is_extending_the_canvas()))

    monkeypatch.setattr(app, "send_task", send_task)
    double.delay(1)
    with pytest.raises(Ignore):
        double.replace(double.s(1))
    assert [(each.marked, each.inside) for each in sent] == [(None, False), (1, True)]


def test_celerys_own_tasks_have_these_names(app):
    assert workflows.CHORD_POLLER in app.tasks
    assert app.tasks[workflows.PASS_ON]([1, 2], index=0) == [1, 2]
