"""Follows the tutorial as a reader would: saves each file, types each command, reads its output."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.servers import ROOT, Redis

BLOCK = re.compile(r"^```(python|console)\n(.*?)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def command_of(line):
    program, *arguments = shlex.split(line.removeprefix("$ "))
    return [sys.executable, *([] if program == "python" else ["-m", program]), *arguments]


@contextmanager
def running(command, **terminal):
    with subprocess.Popen(command, **terminal) as process:
        try:
            yield
        finally:
            process.terminate()


@pytest.mark.server
def test_each_command_prints_what_the_tutorial_says(tmp_path):
    environment = {name: x for name, x in os.environ.items() if not name.startswith("CELERY_")}
    terminal = {"cwd": tmp_path, "env": environment, "text": True}
    compared = 0
    with Redis() as server, ExitStack() as worker:
        page = (ROOT / "docs/tutorial.md").read_text()
        page = page.replace("redis://localhost:6379/0", server.url)
        for language, first_line, rest in BLOCK.findall(page):
            if language == "python":
                with (tmp_path / first_line.removeprefix("# ")).open("a") as file:
                    file.write(rest)
            elif "worker" in first_line:
                worker.close()
                worker.enter_context(running(command_of(first_line), **terminal))
            else:
                command = command_of(first_line)
                done = subprocess.run(command, capture_output=True, timeout=60, **terminal)
                assert (done.returncode, done.stdout) == (0, rest), done.stderr
                compared += 1
    assert compared == 3
