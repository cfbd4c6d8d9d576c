"""The page as a WSGI app, and the commands that it offers."""

import html
import re
import subprocess
import sys
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

from celery_dlock._admin import overview
from celery_dlock.web import create_app
from tests.operating.desk import Desk
from tests.support.servers import free_port


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.server)])
def desk(request, tmp_path):
    with Desk(tmp_path, **request.getfixturevalue(f"{request.param}_settings")) as desk:
        yield desk


@pytest.fixture
def get(desk):
    client = create_app(desk.app).test_client()
    return lambda **query: client.get("/", query_string=query).text


def keys(page):
    return [html.unescape(key) for key in re.findall(r"<h2.*?><a .*?>(.*)</a>", page)]


def commands(page):
    return [html.unescape(text) for text in re.findall(r"<code>(celery .*)</code>", page)]


def test_it_shows_waiters_in_order_and_no_arguments(desk, get):
    desk.occupy("res:a")
    ids = [desk.t.queue.delay("a", "s3cret").id for _ in range(7)]
    desk.work()
    shown = re.compile(r'class="id">(.*?)<').findall
    assert shown(get()) == ["holder-id", *ids[:5]]
    assert "2 more" in get()
    assert shown(get(key="res:a")) == ["holder-id", *ids]
    assert "place 7 of 7" in get(q=ids[-1])
    assert "s3cret" not in get() + get(key="res:a") + get(q=ids[-1])


def test_it_finds_keys_by_name_task_id_and_kind(desk, get):
    desk.occupy("res:a", "first-id")
    desk.occupy("Res:b[1]")
    (waiter,) = desk.queue_up("a")
    desk.t.five_a_second.delay("c")
    desk.t.tenant.delay("c", other="x")
    desk.work()
    desk.run("pause", "other", "600")
    assert keys(get(q=" RES: ")) == keys(get(q="res:*")) == ["res:a", "Res:b[1]"]
    assert keys(get(q="b[1]")) == ["Res:b[1]"]
    assert (
        keys(get(q="queue")) == keys(get(q="first-id")) == keys(get(q=waiter.id[:8])) == ["res:a"]
    )
    assert keys(get(view="paused")) == ["other"]
    assert keys(get(view="rates")) == ["api:c"]
    assert "No key, task name or task id in use matches" in get(q="nothing")
    assert "The search is too long" in get(q="x" * 5000)


def test_a_page_has_few_keys_and_all_viewers_share_one_reading(desk, get, monkeypatch):
    for number in range(60):
        desk.occupy(f"k{number:02}")
    asked, scan = Counter(), desk.backend.scan
    monkeypatch.setattr(desk.backend, "scan", lambda some: asked.update(["scan"]) or scan(some))
    monkeypatch.setattr(desk.backend, "inspect", None)
    monkeypatch.setattr(overview, "_SHORTEST", 600)
    monkeypatch.setattr(overview, "_LONGEST", 600)
    assert keys(get(page=2)) == [f"k{number}" for number in range(25, 50)]
    assert keys(get(page=99)) == [f"k{number}" for number in range(50, 60)]
    assert keys(get(page="x")) == keys(get(page=-1)) == keys(get())
    assert asked == {"scan": 1}


@pytest.mark.parametrize("key", ["a b", "it's $(id) `id` !! *", "--yes", "a\r\n'\\\x1b\u202e", "é"])
def test_a_shell_passes_the_key_of_an_offered_command_as_it_is(desk, get, key):
    desk.occupy(key)
    _, breaks, pauses = commands(get())
    for command in pauses, breaks:
        script = f"celery() {{ printf '%s\\0' \"$@\"; }}; {command}"
        words = subprocess.check_output(["bash", "-c", script]).decode().split("\0")[:-1]
        assert words[:3] == ["-A", "lab", "dlock"]
        desk.run(*words[3:], input="y\n")
    (row,) = desk.json("list")
    assert (row["key"], [holder["state"] for holder in row["holders"]]) == (key, ["pause"])


@pytest.mark.parametrize("key", ["a\0b", "a\ud800b"], ids=["nul", "surrogate"])
def test_a_key_that_no_shell_can_pass_is_shown_without_commands(desk, get, key):
    desk.occupy(key)
    assert (keys(get()), commands(get())) == ([ascii(key)[1:-1]], [])


def test_it_is_read_only_and_works_under_any_path(desk):
    desk.occupy("k")
    page = create_app(desk.app, command="./run celery")
    client = Client(DispatcherMiddleware(None, {"/ops/locks": page}))
    reply = client.get("/ops/locks", follow_redirects=True)
    assert reply.request.path == "/ops/locks/"
    assert "./run celery dlock break k" in reply.text
    for link in re.findall(r'(?:href|src)="(.*?)"', reply.text):
        with client.get(f"/ops/locks/{link}") as linked:
            assert linked.status_code == 200, link
    assert client.post("/ops/locks/").status_code == 405


def test_it_serves_the_backlog_as_json_and_as_gauges(desk):
    client, queue = create_app(desk.app).test_client(), 'a "queue" \\ é'
    assert client.get("/backlog.json").json == []
    desk.occupy("res:a")
    desk.queue_up("a", 3)
    desk.run("move", "--to-queue", queue, "--yes")
    (row,) = client.get("/backlog.json").json
    assert 0 < row.pop("oldest") < 60
    assert row == {"queue": queue, "task": "queue", "waiting": 3}
    families = text_string_to_metric_families(client.get("/metrics").text)
    (waiting,), (oldest,) = (family.samples for family in families)
    assert waiting[:3] == ("dlock_waiting", {"queue": queue, "task": "queue"}, 3)
    assert (oldest.name, 0 < oldest.value < 60) == ("dlock_oldest_wait_seconds", True)


@pytest.mark.parametrize("path", ["/backlog.json", "/metrics"])
def test_a_store_that_is_down_is_no_empty_backlog(desk, path):
    desk.app.conf.dlock_backend_url = f"redis://:hunter2@127.0.0.1:{free_port()}/0"
    reply = create_app(desk.app).test_client().get(path)
    assert (reply.status_code, "hunter2" in reply.text) == (503, False)


def test_it_says_that_the_store_is_down_without_its_password(desk):
    desk.app.conf.dlock_backend_url = f"redis://:hunter2@127.0.0.1:{free_port()}/0"
    reply = create_app(desk.app).test_client().get("/")
    assert reply.status_code == 503
    assert "The store can't be reached" in html.unescape(reply.text)
    assert "hunter2" not in reply.text


def test_a_missing_extra_is_reported_with_its_pip_command(desk, monkeypatch):
    monkeypatch.setitem(sys.modules, "flask", None)
    monkeypatch.delitem(sys.modules, "celery_dlock.web")
    assert "pip install 'celery-dlock[web]'" in desk.run("web", status=1)
