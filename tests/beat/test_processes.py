"""Real beats. tests/faults/test_beats.py has three of them under random faults."""

import signal

import pytest

from tests.faults.beats.crew import Crew
from tests.faults.beats.terms import START, STEPS
from tests.support.proxy import Proxy

pytestmark = pytest.mark.server


def test_a_beat_that_is_killed_at_any_step_loses_no_tick(tmp_path, redis_server):
    entries = dict.fromkeys(STEPS, ("plain", "0"))
    entries |= {task: (task, "0") for task in ("locked", "reserved")}
    with Crew(tmp_path, redis_server, entries) as crew:
        for entry in entries:
            crew.fault_at(signal.SIGKILL, entry, entry if entry in STEPS else "published")
        for number in range(len(entries) + 1):
            crew.beat(f"beat{number}")
        crew.worker()
        crew.start_clocks()
        crew.until(lambda: len(crew.messages()) >= 5 and len(crew.lines("ended")) >= 4)
        assert len(crew.lines("fault")) == len(entries)
        ids = {step: [message["id"] for message in crew.messages(step)] for step in STEPS}
        assert [len(each) for each in ids.values()] == [1, 1, 2, 1]
        assert len(set(ids["published"])) == 1
        # The worker had two messages for each locked task, and ran one.
        assert sorted(line["entry"] for line in crew.lines("ran")) == ["locked", "reserved"]


ONE_OFFS = f"""
from datetime import datetime, timezone
from django_celery_beat.models import *
moment = datetime.fromtimestamp({START + 20}, timezone.utc)
for name, when in dict(
    clocked=ClockedSchedule.objects.create(clocked_time=moment),
    crontab=CrontabSchedule.objects.create(),
    interval=IntervalSchedule.objects.create(every=20, period="seconds"),
).items():
    row = dict(name=name, task="plain", args=f'["{{name}}"]', one_off=True)
    PeriodicTask.objects.create(**row, **{{name: when}})
"""
ENABLE_AGAIN = """
from django_celery_beat.models import PeriodicTask
row = PeriodicTask.objects.get(name="clocked")
assert not row.enabled
row.enabled = True
row.save()
"""


def test_django_ticks_and_one_offs_outlast_an_outage_and_a_restart(tmp_path, redis_server):
    entries = {"hour": ("plain", "0"), "minute": ("plain", "*")}
    with Proxy(redis_server.port) as proxy:
        store = f"redis://127.0.0.1:{proxy.port}/0"
        with Crew(tmp_path, redis_server, entries, store=store, django=True) as crew:
            crew.python(ONE_OFFS)
            crew.beat("slow", -10)
            crew.beat("fast", 10)
            proxy.down()
            crew.start_clocks()
            crew.until(lambda: crew.clock > START + 40)
            crew.restart("fast")
            crew.wait_until_ready()
            assert not crew.messages()
            proxy.heal()
            crew.until(lambda: len(crew.messages("minute")) >= 3)
            once = ["clocked", "crontab", "hour", "interval"]
            assert sorted(x["entry"] for x in crew.messages() if x["entry"] != "minute") == once

            crew.python(ENABLE_AGAIN)
            minutes = len(crew.messages("minute"))
            crew.until(lambda: len(crew.messages("minute")) > minutes)
            crew.until(lambda: len(crew.messages("clocked")) > 1)
            assert len(crew.messages("clocked")) == 2
