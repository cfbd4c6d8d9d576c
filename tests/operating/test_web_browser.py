"""``celery dlock web`` from the installed wheel, on Redis and PostgreSQL, in Chromium."""

import http.client
import os
import re
import shlex
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

import celery
import psutil
import pytest
from flask import abort, redirect
from playwright.sync_api import expect, sync_playwright
from werkzeug.serving import make_server

from celery_dlock import Lock, Rate, SingletonTask, exclusive
from celery_dlock._admin import overview
from celery_dlock.backends import Name
from celery_dlock.web import create_app
from tests.operating.desk import Desk, RedisLab, invoke
from tests.support.databases import PostgreSQL
from tests.support.reaper import spawn
from tests.support.servers import ROOT, Redis, program
from tests.support.waiting import until

pytestmark = pytest.mark.server
expect.set_options(timeout=60_000)

QUIET = "gpu quic background-networking component-update sync"
MARKUP = '<img src=x onerror="document.title=1">{{7*7}}&amp;'


@pytest.fixture(scope="module", params=[Redis, PostgreSQL], ids=["redis", "postgresql"])
def store(request):
    with request.param() as store:
        yield store


@pytest.fixture(scope="module")
def desk(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk")
    with Desk(folder, dlock_backend_url=store.url) as desk:
        yield desk


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder, uv = tmp_path_factory.mktemp("web"), program("uv", Path(sys.executable).parent)
    install = [uv, "pip", "install", "--python", sys.executable, "--no-deps", "--target", folder]
    subprocess.run([uv, "build", "--wheel", "-o", folder / "dist"], cwd=ROOT, check=True)
    subprocess.run([*install, *folder.glob("dist/*.whl")], check=True)
    return folder


@contextmanager
def command(folder, *words):
    arguments = [sys.executable, "-m", "celery", *words, "web", "--port", "0"]
    environment = {**os.environ, "PYTHONPATH": str(folder)}
    with spawn(arguments, cwd=folder, env=environment, stdout=subprocess.PIPE) as process:
        try:
            process.port = int(re.search(rb":(\d+)/", process.stdout.readline())[1])
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(desk, store, installed):
    settings = {"dlock_backend_url": store.url, "dlock_prefix": desk.queue}
    (installed / "shop.py").write_text(
        f"import celery, celery_dlock\n"
        f"assert celery_dlock.__file__.startswith({str(installed)!r})\n"
        f"app = celery.Celery('other', broker='memory://')\napp.conf.update({settings})"
    )
    with command(installed, "-A", "shop", "dlock") as process:
        yield process


@pytest.fixture
def own(store, tmp_path):
    """A desk whose store has nothing from other tests."""
    with Desk(tmp_path, dlock_backend_url=store.url) as desk:
        yield desk


@pytest.fixture
def site(browser, monkeypatch):
    """Opens an app's page, served by this process."""
    monkeypatch.setattr(overview, "_REST", 0)
    monkeypatch.setattr(overview, "_SHORTEST", 0)
    with ExitStack() as stack:

        def open_page(app, width=1100, guard=lambda: None):
            flask = create_app(app)
            flask.before_request(guard)
            server = make_server("127.0.0.1", 0, flask, threaded=True)
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            url, size = f"http://127.0.0.1:{server.port}/", {"width": width, "height": 700}
            return stack.enter_context(browser.new_context(base_url=url, viewport=size)).new_page()

        yield open_page


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in QUIET.split())]
        yield playwright.chromium.launch(executable_path=program("chromium"), args=flags)


@pytest.fixture
def page(browser, server):
    """At the width of a phone. It must ask no other server, and meet no error in its script."""
    url, faults = f"http://127.0.0.1:{server.port}/", []
    with browser.new_context(
        base_url=url,
        viewport={"width": 360, "height": 640},
        permissions=["clipboard-read", "clipboard-write"],
    ) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda sent: sent.url.startswith(url) or faults.append(sent.url))
        yield page
    assert faults == []


def test_it_listens_on_loopback_and_answers_only_to_its_own_names(desk, server):
    def status(host):
        connection = http.client.HTTPConnection("127.0.0.1", server.port)
        connection.request("GET", "/", headers={"Host": host})
        with connection.getresponse() as reply:
            return reply.status

    sockets = psutil.Process(server.pid).net_connections()
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    assert (status("localhost:9000"), status("other.example")) == (200, 400)
    assert "Choose another --port" in desk.run("web", "--port", str(server.port), status=1)


def test_by_keyboard_one_finds_a_key_and_copies_its_command(desk, page):
    desk.occupy("customer 42")
    page.goto("")
    page.keyboard.type("/customer 4")
    expect(page).to_have_url(re.compile(r"\?q=customer\+4$"))
    expect(page.locator("h2")).to_have_text(["customer 42"])
    for _ in range(8):  # The switch, five views, the key, and its commands.
        page.keyboard.press("Tab")
    for key in "Enter", "Tab", "Tab", "Enter":
        page.keyboard.press(key)
    expect(page.get_by_role("status")).to_have_text("Copied")
    copied = page.evaluate("navigator.clipboard.readText()")
    app = "other" if celery.VERSION < (5, 5) else "shop"  # Those forget the text of -A.
    assert copied == f"celery -A {app} dlock break 'customer 42'"


def test_a_refresh_keeps_the_focus_the_scroll_and_the_typed_text(desk, page):
    owners = [desk.occupy(f"res:{number:02}") for number in range(20)]
    page.goto("?q=res:")
    expect(page.locator("h2")).to_have_count(20)
    card = page.get_by_role("article", name="res:10")
    card.locator("summary").click()
    (button := card.get_by_role("button").last).focus()
    top = button.bounding_box()["y"]
    desk.queue_up("19")  # It moves to the top, past the key that has the focus.
    desk.backend.release(Name("res:00"), owners[0])
    expect(page.locator("h2").first).to_have_text("res:19")
    expect(page.locator("h2")).to_have_count(19)
    expect(button).to_be_focused()
    assert button.bounding_box()["y"] == pytest.approx(top, abs=2)

    page.get_by_role("searchbox").press("End")
    page.keyboard.type("1")
    expect(page.locator("h2")).to_have_count(10)
    page.keyboard.type("0")
    expect(page.locator("h2")).to_have_text(["res:10"])
    expect(button).to_be_visible()


def test_a_key_stays_text_and_fits_a_phone_in_either_scheme(desk, page):
    page.goto("?q=onerror")
    desk.occupy(key := MARKUP + "x" * 300, MARKUP)
    expect(page.locator("h2")).to_have_text([key])
    page.locator("h2 a").click()
    page.get_by_text("Commands").click()
    expect(page.locator(".command").first).to_be_visible()
    expect(page.locator("main img")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_the_view_stays_while_the_store_or_the_server_is_away(desk, store, page):
    for number in range(10):
        desk.occupy(f"steady:{number}")
    page.goto("?q=steady")
    expect(page.locator("h2")).to_have_count(10)
    (link := page.locator("h2 a").last).focus()
    top = link.bounding_box()["y"]
    store.freeze()
    try:
        expect(page.get_by_role("alert")).to_contain_text("The store can't be reached")
    finally:
        store.thaw()
    expect(link).to_be_focused()
    assert link.bounding_box()["y"] == top
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("This page can't reach its server")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_have_count(0)


@pytest.mark.parametrize(
    "refusal", [lambda: redirect("/login"), lambda: abort(403)], ids=["302", "403"]
)
def test_it_says_to_log_in_when_the_sites_login_has_ended(own, site, refusal):
    own.occupy("k")
    page = site(own.app, guard=lambda: refusal() if ended else None)
    ended = False
    page.goto("")
    ended = True
    page.get_by_role("searchbox").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Log in")
    expect(page.locator("h2")).to_have_text(["k"])


def test_the_worst_key_is_first_and_the_top_gives_the_backlog(own, site):
    for name in "oldest", *(f"k{number:02}" for number in range(30)), *["worst"] * 40:
        own.t.ordered_long.delay(name)
        if name != "worst":
            own.t.ordered_long.delay(name)
    page = site(own.app)
    page.goto("")
    expect(page.locator("article").first).to_contain_text(
        re.compile(r"res:worst.*39 waiting", re.S)
    )
    expect(page.locator("#backlog")).to_contain_text("102 calls are waiting. The oldest has waited")
    page.get_by_role("link", name="Longest wait").click()
    expect(page.locator("h2").first).to_have_text("res:oldest")
    page.get_by_role("link", name="Next").first.click()
    expect(page.locator("h2").last).to_have_text("res:worst")


def test_next_is_near_by_keyboard_links_fit_a_finger_and_live_stays_off(own, site):
    for number in range(30):
        own.occupy(f"res:{number}")
    own.queue_up("0", 7)
    page = site(own.app, width=360)
    page.goto("")
    targets = page.locator("a, summary, button, #live, #q").filter(visible=True)
    heights = targets.evaluate_all("all => all.map(each => each.getBoundingClientRect().height)")
    assert min(heights) >= 44
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_label("Live").uncheck()
    for _ in range(10):  # The backlog, five views, three orders, and Next.
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#pages-top")).to_contain_text("Page 2 of 2")
    expect(page.get_by_label("Live")).to_be_visible()
    expect(page.get_by_label("Live")).not_to_be_checked()


def test_commands_open_beside_their_button_and_break_only_a_held_key(own, site):
    owner = own.occupy("res:a")
    own.queue_up("a", 40)
    page = site(own.app)
    page.goto("?key=res:a")
    (button := page.get_by_text("Commands")).click()
    assert 0 < page.locator(".command").first.bounding_box()["y"] - button.bounding_box()["y"] < 60
    expect(page.locator(".command span")).to_have_text(["Show", "Break", "Pause for 5 minutes"])
    own.backend.release(Name("res:a"), owner)
    expect(page.locator(".command span")).to_have_text(["Show", "Pause for 5 minutes"])


def answer(page, app, text):
    """What the page says of a call. It must be what the command says, apart from the times."""

    def timeless(lines):
        return [re.sub(r"[\d.hm]+[sm]\b", "", line.strip()) for line in lines]

    page.goto("?" + urlencode({"q": text}))
    lines = page.locator("#call p").all_text_contents()
    assert timeless(lines) == timeless(invoke(app, "show", text).splitlines())
    expect(page.locator("#empty")).to_have_count(0)
    return "\n".join(lines)


def test_an_id_gets_the_cause_of_its_wait_or_how_it_ended(own, site):
    own.run("pause", "res:p", "600")
    own.occupy("res:a")
    debounced = own.define("reindex", on_conflict="coalesce", lock_debounce=600)
    calls = [
        (own.t.queue.delay("p"), "It is paused for another 9m"),
        (own.t.skip_shared.delay("p"), "Needs the end of the pause of res:p: 9m"),
        (own.t.queue.delay("a"), "Held by their.task[holder-id]"),
        (debounced.delay(), "a later call waits"),
        (debounced.delay(), "Needs the end of its debounce: 9m"),
        (own.t.skip_shared.delay("a"), "REVOKED"),
        (own.t.queue.delay("free"), "SUCCESS"),
    ]
    own.work()
    page = site(own.app)
    for result, expected in calls:
        assert expected in answer(page, own.app, result.id)


def test_a_running_call_that_has_only_a_rate_gets_one_answer(own, site):
    def body():
        said.append(answer(page, own.app, result.id))

    options = {"base": SingletonTask, "lock_key": [], "lock_needs": [Rate("api", "1/h")]}
    page, said = site(own.app), []
    result = own.app.task(body, name="ping", shared=False, **options).delay()
    own.work()
    assert result.state == "SUCCESS", result.traceback
    assert said[0].startswith(f"Call ping[{result.id}] is running.")


def test_a_search_takes_an_id_or_a_key_as_people_copy_it(own, site):
    own.occupy("res:a")
    own.occupy("wide\u3000space")
    (result,) = own.queue_up("a")
    page = site(own.app)
    for text in f"queue[{result.id}]", result.id.upper():
        assert "place 1 of 1" in answer(page, own.app, text)
        expect(page.locator("h2")).to_have_text(["res:a"])
    page.goto("?q=wide")
    for text in (shown := page.locator("h2").inner_text()), "wide\u3000space":
        page.goto("?" + urlencode({"q": text}))
        expect(page.locator("h2")).to_have_text([shown])


def test_a_workflow_and_a_dead_worker_are_told_apart_from_a_running_call(
    store, redis_server, site, tmp_path
):
    with RedisLab(tmp_path, redis_server, dlock_backend_url=store.url) as lab:
        side = f"{lab.queue}.side"
        t, page, doomed = lab.t, site(lab.app), lab.start("-Q", side, pool="solo")
        held = t.queue.apply_async(["a"], {"gate": "a"}, queue=side)
        lab.seen("a")
        alive = lab.start(pool="threads")
        steps = t.plain.si("one").set(task_id="step-1") | t.echo.si(1)
        last = exclusive(steps, "res:etl").delay()
        show = partial(invoke, lab.app, "show", "res:etl")
        # At first, the running task is the workflow's entry.
        expected = "1 running, 0 queued", "Running: plain[step-1]"
        until(lambda: all(x in show() for x in expected), what=lambda: show() + lab.logs())
        waiter = lab.park(t.queue, "etl")
        said = answer(page, lab.app, last.id)
        assert "stands for a whole exclusive workflow" in said
        assert re.search(rf"Running: plain\[step-1\].*{alive.name}", said)
        assert f"Held by celery_dlock.exclusive[{last.id}]" in answer(page, lab.app, waiter.id)

        assert "is running" in answer(page, lab.app, held.id)
        doomed.teardown()
        page.goto(f"?q={held.id}")
        expect(page.locator("article")).to_contain_text(doomed.name)
        expect(page.locator("article")).to_contain_text("no longer being renewed")
        expect(page.locator("#call")).not_to_contain_text("is running")


def test_an_offered_command_acts_on_the_store_that_the_page_shows(
    own, store, installed, browser, tmp_path
):
    (tmp_path / "proj.py").write_text(
        f"import celery\napp = celery.Celery('proj')\napp.conf.dlock_prefix = {own.queue!r}"
    )
    is_broker = isinstance(store, Redis)
    words = (
        ["-b", store.url, "dlock"]
        if is_broker
        else ["-b", "memory://", "dlock", "--store", store.url]
    )
    own.occupy("k")
    with (
        command(installed, "--workdir", tmp_path, "-A", "proj", *words) as process,
        browser.new_page() as page,
    ):
        page.goto(f"http://127.0.0.1:{process.port}/")
        text = page.locator(".command", has_text="Pause").locator("code").text_content()
        assert "sesame" not in page.content()
    variables = {"BROKER_URL": store.url, "STORE_URL": store.url, "PYTHONPATH": str(installed)}
    script = f'celery() {{ {shlex.quote(sys.executable)} -m celery "$@"; }}; {text}'
    subprocess.run(["bash", "-c", script], cwd="/", env={**os.environ, **variables}, check=True)
    assert "pause" in [holder.state for holder in Lock("k", backend=own.backend).holders()]
