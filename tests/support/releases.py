"""The real code of earlier releases, with their own copies of the test tasks."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import keyed
from tests.support.lab import Worker
from tests.support.servers import ROOT

COMMITS = {"0.1.0": "64f6250", "0.2.0": "733307b"}
_PRELUDE = """
import os, celery_dlock
assert celery_dlock.__file__.startswith(os.getcwd()), celery_dlock.__file__
from celery_dlock import *
from celery_dlock.backends import Claim, Name, open_backend
from tests.support.worker_app import app
app.set_current()
t = app.t
"""


class Release:
    def __init__(self, commit, folder):
        self.commit, self.folder = commit, folder
        folder.mkdir(exist_ok=True)
        if subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT).returncode:
            pytest.skip(f"this checkout's history lacks {commit}: run git fetch --unshallow")
        archive = ["git", "archive", commit, "celery_dlock", "tests"]
        files = subprocess.check_output(archive, cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)
        shutil.copy(keyed.__file__, folder / "tests/support")

    def start(self, lab, *arguments, **options):
        lab.workers.append(worker := Worker(lab, *arguments, folder=self.folder, **options))
        assert worker.ready()
        return worker

    def run(self, lab, script):
        """Run it with the lab's app as that release has it. Returns the words that it prints."""
        command = [sys.executable, "-c", f"{_PRELUDE}{script}\nos.sys.stdout.flush(); os._exit(0)"]
        environment = os.environ | {"LAB": lab.settings}
        output = subprocess.check_output(command, cwd=self.folder, env=environment, text=True)
        return output.split()
