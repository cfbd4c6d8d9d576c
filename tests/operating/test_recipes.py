"""The manual's commands, and the names in its recipes for other programs."""

import json
import re
import shlex

import pytest
import yaml
from celery.bin.base import CLIContext
from celery.bin.celery import celery
from prometheus_client.parser import text_string_to_metric_families

from celery_dlock._cli import dlock
from celery_dlock._core.header import HEADER, Header
from celery_dlock.web import create_app
from tests.operating.desk import Desk
from tests.support.manual import MANUAL, samples
from tests.support.servers import ROOT

DEPLOYS = "docs/how-to/deploy-and-scale.md"
COMMANDS = {
    found[1]
    for page in MANUAL
    for sample in samples(page, "console")
    for found in re.finditer(r"(?m)^\$ .*?celery -A proj (.*)", sample)
}
#: These run until they are stopped, or need a worker.
ONLY_PARSED = {"dlock web", "worker", "purge -Q reports", "control terminate SIGKILL TASK_ID"}


@pytest.fixture
def desk(tmp_path, sqlite_settings):
    """Has calls of the manual's tasks waiting in the queue "reports"."""
    with Desk(tmp_path, **sqlite_settings) as desk:
        desk.occupy("account:7")
        for name in "proj.charge", "proj.render", "proj.pdf.render":
            task = desk.define(name, lock_key="account:7", on_conflict="queue")
            task.apply_async((7, 100), task_id="9b7d44c0" if name == "proj.charge" else None)
        desk.work()
        desk.run("move", "--to-queue", "reports", "--yes")
        yield desk


@pytest.mark.parametrize("command", sorted(COMMANDS - ONLY_PARSED))
def test_a_command_runs(desk, command):
    name, *arguments = shlex.split(command.replace("TASK_ID", "9b7d44c0"), comments=True)
    assert name == "dlock"
    assert desk.run(*arguments, input="y\n")


@pytest.mark.parametrize("command", sorted(ONLY_PARSED))
def test_a_command_is_understood(desk, command):
    assert command in COMMANDS
    name, *words = command.split()
    found = dlock.commands[words.pop(0)] if name == "dlock" else celery.commands[name]
    context = CLIContext(desk.app, no_color=True, workdir=None)
    assert found.make_context(name, words, obj=context).params


def test_the_autoscalers_query_finds_the_waiting_calls(desk):
    scaled, _ = map(yaml.safe_load, samples(DEPLOYS, "yaml"))
    broker, backlog = (trigger["metadata"] for trigger in scaled["spec"]["triggers"])
    field, queue = re.fullmatch(r'#\((\w+)=="(.*)"\)#\|#', backlog["valueLocation"]).groups()
    rows = create_app(desk.app).test_client().get(backlog["url"]).json
    assert [row[field] for row in rows] == [queue] * 3
    assert broker["listName"] == queue


def test_the_alert_and_the_queries_name_gauges_and_labels_that_exist(desk):
    text = create_app(desk.app).test_client().get("/metrics").text
    labels = {x.name: set(x.samples[0].labels) for x in text_string_to_metric_families(text)}
    assert set(re.findall(r"\bdlock_\w+", (ROOT / DEPLOYS).read_text())) == set(labels)
    _, alerts = map(yaml.safe_load, samples(DEPLOYS, "yaml"))
    (rule,) = alerts["groups"][0]["rules"]
    kept, gauge = re.match(r"max by \((.*?)\) \((\w+)\)", rule["expr"]).groups()
    assert set(kept.split(", ")) == labels[gauge]


def test_the_header_is_read_whole():
    (stored,) = map(json.loads, samples("docs/reference/formats.md", "json"))
    header = Header.read({HEADER: stored}, stored["id"])
    assert (header.as_stored(), header.unknown) == (stored, {})
