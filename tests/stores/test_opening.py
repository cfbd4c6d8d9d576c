"""What happens between a URL and a backend, before any server is asked."""

import os
import re
import shutil
import subprocess
import sys
import traceback

import pytest

from celery_dlock.backends import Capabilities, Claim, Name, open_backend
from celery_dlock.errors import ConfigurationError
from tests.support.manual import samples
from tests.support.servers import ROOT

URLS = {
    "postgresql": "postgresql://user:sesame@127.0.0.1/shop",
    "mysql": "mysql://user:sesame@127.0.0.1/shop",
    "zookeeper": "zookeeper://user:sesame@127.0.0.1/shop",
    "consul": "consul://:sesame@127.0.0.1",
}
CLIENTS = {
    "postgresql": ["psycopg", "sqlalchemy"],
    "mysql": ["pymysql", "sqlalchemy"],
    "zookeeper": ["kazoo"],
    "consul": ["consul"],
}


def python(*arguments, **where):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **where)
    return done.stdout + done.stderr


def refusal(url, options=None):
    with pytest.raises(ConfigurationError) as raised:
        open_backend(url, options)
    shown = "".join(traceback.format_exception(raised.value))
    assert "sesame" not in shown
    return str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://user:sesame@127.0.0.1:port/shop",
        "postgresql://user:sesame/shop",
        "postgresql://user:open@sesame@127.0.0.1/shop",
        "mysql://user:sesame@127.0.0.1:port/shop",
        "mysql://user:sesame@127.0.0.1",
        "mysql://user:sesame@127.0.0.1/shop?connect_timeout=soon",
        "zookeeper://",
        "zookeeper://user:sesame@127.0.0.1:port",
        "zookeeper://user:sesame@127.0.0.1:2181,",
        "zookeeper://sesame@127.0.0.1",
        "zookeeper://user:sesame@127.0.0.1?use_ssl=true",
        "consul://",
        "consul://:sesame@127.0.0.1:port",
        "consul://:open/sesame@127.0.0.1",
        "consul://sesame@127.0.0.1",
        "consul://127.0.0.1?token=sesame",
        "sqlite://",
        "sqlite:///:memory:",
    ],
)
def test_a_malformed_url_is_refused_with_an_example(url):
    assert re.search(r"is malformed: .*\. Write it as \w+://", refusal(url))


@pytest.mark.parametrize("url", URLS.values())
def test_a_wrong_option_is_refused_by_name(url):
    assert "colour" in refusal(url, {"colour": "red"})
    assert "timeout" in refusal(url, {"timeout": "soon"})


@pytest.mark.parametrize(
    ("url", "particular"),
    [
        ("memory://", {"across_processes": False, "wake_ups": True}),
        (URLS["mysql"], {}),
        (URLS["consul"], {"wake_ups": True, "clock_step": 1}),
    ],
)
def test_a_store_states_what_it_can_do(url, particular):
    backend = open_backend(url)
    backend.min_ttl = 10  # As a store that knows nothing of capabilities sets it.
    expected = Capabilities(waitlist=True, min_ttl=10, **particular)
    assert backend.capabilities == expected


def test_memory_with_a_clock_of_its_own_has_no_wake_ups():
    assert not open_backend("memory://", {"clock": lambda: 0.0}).capabilities.wake_ups


def test_a_token_that_no_header_can_carry_is_refused():
    assert "token" in refusal("consul://127.0.0.1", {"token": "open\nsesame"})


@pytest.mark.parametrize("path", ["locks.db", "./locks.db", "~/locks.db"])
def test_a_relative_sqlite_path_is_refused_with_its_absolute_form(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert refusal(f"sqlite:///{path}").endswith(f" sqlite:///{tmp_path}/locks.db")


@pytest.mark.parametrize("scheme", ["sqlite+pysqlite", "db+sqlite", "db+sqlite+aiosqlite"])
def test_an_sqlite_url_may_name_a_driver(scheme, tmp_path):
    open_backend(f"sqlite:///{tmp_path}/locks.db").acquire(Name("job"), Claim("a", 60))
    assert open_backend(f"{scheme}:///{tmp_path}/locks.db").inspect(Name("job"))


def test_a_client_is_imported_only_for_its_url():
    script = f"""
import sys
import celery_dlock.backends
for url in "memory://", *{list(URLS.values())}:
    before = set(sys.modules)
    celery_dlock.backends.open_backend(url)
    print(*sorted((sys.modules.keys() - before) & {set().union(*CLIENTS.values())}))
"""
    imported = python("-c", script).splitlines()
    assert imported == ["", "psycopg sqlalchemy", "pymysql", "kazoo", "consul"]


@pytest.mark.parametrize(
    ("extra", "client"), [(extra, client) for extra in CLIENTS for client in CLIENTS[extra]]
)
def test_a_missing_client_gives_the_pip_command(extra, client, monkeypatch):
    adapters = rf"celery_dlock\.backends\._(sql\.)?({extra}|server)|{client}\."
    for module in [module for module in sys.modules if re.match(adapters, module)]:
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, client, None)
    assert refusal(URLS[extra]).endswith(f"pip install 'celery-dlock[{extra}]'")


def test_the_documented_store_is_found_by_its_entry_point_and_passes_the_suite(tmp_path):
    page = "docs/stores/add-a-store.md"
    (test,), (project,) = samples(page, "python"), samples(page, "toml")
    (tmp_path / "test_folder.py").write_text(test)
    shutil.copy(ROOT / "examples/dlock_folder.py", tmp_path)
    group, entry = re.search(r'\[project.entry-points."(.*)"\]\n(.*)', project).groups()
    installed = tmp_path / "dlock_folder-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: dlock-folder\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\n{entry}".replace('"', ""))
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = python("-m", "pytest", "-q", cwd=tmp_path, env=environment)
    assert re.search(r"^\d\d passed", output, re.MULTILINE), output
