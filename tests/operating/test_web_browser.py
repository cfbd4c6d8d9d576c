"""``celery dlock web`` from the installed wheel, on Redis, in Chromium."""

import http.client
import os
import re
import subprocess
import sys
from pathlib import Path

import celery
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from celery_dlock.backends import Name
from tests.operating.desk import Desk
from tests.support.reaper import spawn
from tests.support.servers import ROOT, Redis, program

pytestmark = pytest.mark.server
expect.set_options(timeout=60_000)

QUIET = "gpu quic background-networking component-update sync"
MARKUP = '<img src=x onerror="document.title=1">{{7*7}}&amp;'


@pytest.fixture(scope="module")
def redis():
    with Redis() as redis:
        yield redis


@pytest.fixture(scope="module")
def desk(redis, tmp_path_factory):
    with Desk(tmp_path_factory.mktemp("desk"), dlock_backend_url=redis.url) as desk:
        yield desk


@pytest.fixture(scope="module")
def server(desk, redis, tmp_path_factory):
    folder, uv = tmp_path_factory.mktemp("web"), program("uv", Path(sys.executable).parent)
    install = [uv, "pip", "install", "--python", sys.executable, "--no-deps", "--target", folder]
    subprocess.run([uv, "build", "--wheel", "-o", folder / "dist"], cwd=ROOT, check=True)
    subprocess.run([*install, *folder.glob("dist/*.whl")], check=True)
    settings = {"dlock_backend_url": redis.url, "dlock_prefix": desk.queue}
    (folder / "shop.py").write_text(
        f"import celery, celery_dlock\nassert celery_dlock.__file__.startswith({str(folder)!r})\n"
        f"app = celery.Celery('other', broker='memory://')\napp.conf.update({settings})"
    )
    command = [sys.executable, "-m", "celery", "-A", "shop", "dlock", "web", "--port", "0"]
    environment = {**os.environ, "PYTHONPATH": str(folder)}
    with spawn(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as process:
        try:
            process.port = int(re.search(rb":(\d+)/", process.stdout.readline())[1])
            yield process
        finally:
            process.kill()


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
    for _ in range(9):  # The switch, five views, the key, its holder, and its commands.
        page.keyboard.press("Tab")
    for key in "Enter", "Tab", "Tab", "Enter":
        page.keyboard.press(key)
    expect(page.get_by_role("status")).to_have_text("Copied")
    copied = page.evaluate("navigator.clipboard.readText()")
    app = "other" if celery.VERSION[:2] == (5, 3) else "shop"  # 5.3 forgets the text of -A.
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
    expect(page.locator(".command").first).to_be_visible()
    expect(page.locator("main img")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_it_says_when_the_store_or_its_server_is_away_and_then_goes_on(desk, redis, page):
    desk.occupy("steady")
    page.goto("?q=steady")
    redis.freeze()
    try:
        expect(page.get_by_role("alert")).to_contain_text("The store can't be reached")
    finally:
        redis.thaw()
    expect(page.locator("h2")).to_have_text(["steady"])
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("This page can't reach its server")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_have_count(0)
