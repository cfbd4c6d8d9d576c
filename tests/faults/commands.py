"""Starts the fault run's command from a test."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.support.servers import ROOT


def run_at_once(folder, options):
    """The ended process for each name's options. A run mostly waits, so they share the time."""

    def run(name):
        command = [sys.executable, "-m", "tests.faults", "--explain", f"--folder={folder}"]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run([*command, *options[name].split()], cwd=ROOT, check=False, **output)

    with ThreadPoolExecutor(len(options)) as pool:
        return dict(zip(options, pool.map(run, options), strict=True))
