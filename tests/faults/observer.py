"""A process that runs ``celery dlock backlog`` again and again, as an autoscaler would."""

import json
import time

from celery.bin.celery import celery
from click.testing import CliRunner

from tests.faults.app import journal

_COMMAND = ["-A", "tests.faults.app", "dlock", "backlog", "--json"]
_INTERVAL = 0.5


def main():
    journal.write("ready")
    while True:
        began = time.monotonic()
        result = CliRunner().invoke(celery, _COMMAND, catch_exceptions=False)
        if result.exit_code:
            print(result.output, flush=True)
        else:
            rows = json.loads(result.stdout)
            journal.write("backlog", began=began, waiting={x["task"]: x["waiting"] for x in rows})
        time.sleep(_INTERVAL)


if __name__ == "__main__":
    main()
