"""Starts the fault run's command from a test."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.support.reaper import spawn
from tests.support.servers import ROOT


def run_at_once(folder, options):
    """The exit code and the report of each. A run mostly waits, so they share the time."""

    def run(name):
        command = [sys.executable, "-m", "tests.faults", "--explain", f"--folder={folder}"]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = spawn([*command, *options[name].split()], cwd=ROOT, **output)
        report, _ = process.communicate()
        return process.returncode, report

    with ThreadPoolExecutor(len(options)) as pool:
        return dict(zip(options, pool.map(run, options), strict=True))
