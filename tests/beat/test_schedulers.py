"""Several schedulers in one process, on a clock that the test moves."""

import itertools
import json
import logging
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
from celery import Celery, current_app, signals
from celery.beat import ScheduleEntry, Scheduler, Service
from celery.schedules import BaseSchedule, crontab, schedule, solar
from kombu.exceptions import OperationalError

from celery_dlock import BackendUnavailable, ConfigurationError, SingletonTask, dedupe_beat
from celery_dlock._celery.beat import record
from celery_dlock._core.call import entry_of
from celery_dlock._core.header import Header
from celery_dlock._process.runtime import runtime
from celery_dlock.backends import Claim, Name
from celery_dlock.testing import dlock  # noqa: F401
from tests.support import lines

START = datetime(2031, 3, 29, 11, 59, 20, tzinfo=timezone.utc)


class Death(BaseException):
    pass


def started(scheduler):
    service = Service(scheduler.app)
    service.scheduler = scheduler
    signals.beat_init.send(service)
    return scheduler


class Beat:
    def __init__(self, world, entries, skew, kind, name, last_run, settings):
        self.world, self.skew, self.wakes, self.broker_is_up = world, skew, 0, True
        self.app = app = Celery(name, broker="memory://", set_as_current=False)
        app.now = lambda: (START + timedelta(seconds=world.now + skew)).astimezone(app.timezone)
        app.conf.update(result_expires=None, **settings)
        app.conf.beat_schedule = {
            name: {"task": "report", "schedule": when, "args": [name], "last_run_at": last_run}
            for name, when in entries.items()
        }
        dedupe_beat(app)
        dedupe_beat(app)
        self.scheduler = kind(app)
        self.scheduler.producer.publish = self._publish
        started(self.scheduler)

    def _publish(self, body, headers, **_):
        if not self.broker_is_up:
            raise OperationalError("the broker is away")
        self.world.step("before")
        message = SimpleNamespace(entry=body[0][0], at=self.world.now, by=self, headers=headers)
        self.world.sent.append(message)
        self.world.step("after")


class World:
    def __init__(self, fixture):
        self.store, self._advance = fixture._store, fixture.advance
        self.now, self.beats, self.sent, self.events = 0.0, [], [], []
        self.dies = self.stalls = None

    def beat(self, entries, skew=0, kind=Scheduler, name="shop", last_run=None, **settings):
        self.beats.append(beat := Beat(self, entries, skew, kind, name, last_run, settings))
        return beat

    def step(self, name):
        if self.dies == name:
            self.dies = None
            raise Death
        if self.stalls and name == "after":
            seconds, self.stalls = self.stalls, None
            self._pass(seconds)

    def run(self, until):
        while self.now < until:
            for beat in [beat for beat in self.beats if beat.wakes <= self.now]:
                try:
                    beat.wakes = max(beat.scheduler.tick(), 0) + self.now
                except Death:
                    self.beats.remove(beat)
            wakes = min([until, *(beat.wakes for beat in self.beats)])
            self._pass(max(wakes - self.now, 0.004))

    def times(self, entry):
        return [round(message.at) for message in self.sent if message.entry == entry]

    def _pass(self, seconds):
        self._advance(seconds)
        self.now += seconds


@pytest.fixture
def world(dlock):  # noqa: F811
    world = World(dlock)
    runtime.events.subscribers.append(hear := world.events.append)
    yield world
    runtime.events.subscribers.remove(hear)


@pytest.fixture
def outage(world, monkeypatch):
    state = SimpleNamespace(on=False)

    def unless_away(operation):
        def call(*args, **kwargs):
            if state.on:
                raise BackendUnavailable("the store is away")
            return operation(*args, **kwargs)

        return call

    backend = world.store.backend
    monkeypatch.setattr(backend, "_apply", unless_away(backend._apply))
    return state


class OwnLoop(Scheduler):
    """As RedBeat's, it calls neither ``is_due`` nor ``apply_entry`` of the scheduler."""

    def tick(self):
        for entry in list(self.schedule.values()):
            if entry.is_due()[0]:
                self.apply_async(entry, producer=self.producer)
        return 0.25


def gaps(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


@pytest.mark.parametrize("kind", [Scheduler, OwnLoop])
def test_three_skewed_beats_send_each_tick_once(world, kind):
    for skew in -15, 0, 15:
        entries = {"minute": crontab(), "two": crontab("*/2"), "interval": 50}
        world.beat(entries, skew, kind)
    world.run(210)
    assert world.times("minute") == [25, 85, 145, 205]
    assert world.times("two") == [25, 145]
    assert world.times("interval") == [50, 100, 150, 200]
    assert len({message.headers["id"] for message in world.sent}) == len(world.sent)


def test_the_slowest_beat_goes_on_when_the_fastest_dies(world):
    fast, _ = (world.beat({"minute": crontab(), "interval": 20}, skew) for skew in (15, -15))
    world.run(30)
    world.beats.remove(fast)
    world.run(121)
    assert world.times("minute") == [25, 115]  # At 55 it finds 12:00 sent.
    assert world.times("interval") == [20, 40, 60, 80, 100, 120]


def test_beats_that_start_at_other_times_keep_one_interval(world):
    for start in 0, 7, 33:
        world.run(start)
        world.beat({"interval": 20})
    world.run(50)
    del world.beats[:2]
    world.run(101)
    assert world.times("interval") == [20, 40, 60, 80, 100]


def test_a_restart_with_an_old_schedule_file_sends_nothing_again(world):
    world.beat({"minute": crontab(), "interval": 40})
    world.run(45)
    world.beats.clear()
    world.beat({"minute": crontab(), "interval": 40}, last_run=START - timedelta(days=1))
    world.run(101)
    assert (world.times("minute"), world.times("interval")) == ([40, 100], [40, 80])


@pytest.mark.parametrize(("start", "expected"), [(3700, [40, 3700]), (4000, [40])])
def test_a_beat_without_a_file_sends_a_tick_that_was_just_missed(world, start, expected):
    world.beat({"hour": crontab(0)})
    world.run(50)
    world.beats.clear()
    world.run(start)
    world.beat({"hour": crontab(0)})
    world.run(start + 10)
    assert world.times("hour") == expected


@pytest.mark.parametrize(("step", "messages"), [("before", 1), ("after", 2)])
def test_a_tick_whose_beat_dies_is_sent_again_as_the_same_message(world, step, messages):
    world.beat({"hour": crontab(0)})
    world.dies = step
    world.run(1000)
    world.beat({"hour": crontab(0)})
    world.run(1100)
    assert len(world.sent) == messages
    assert len({(x.headers["id"], x.headers["dlock"]["sending"]) for x in world.sent}) == 1
    assert all(message.headers["dlock"]["copied"] for message in world.sent)


def test_a_tick_that_is_sent_again_does_not_stand_for_the_next(world):
    world.beat({"minute": crontab()})
    world.dies = "after"
    world.run(110)
    world.beat({"minute": crontab()})
    world.run(120)
    first, repeat, second = (message.headers["id"] for message in world.sent)
    assert first == repeat != second


@pytest.mark.parametrize(("step", "times"), [("before", [40, 60]), ("after", [20, 40, 60])])
def test_an_interval_is_never_repeated(world, step, times):
    world.beat({"interval": 20})
    world.beat({"interval": 20})
    world.dies = step
    world.run(61)
    assert world.times("interval") == times


def test_a_tick_that_waits_holds_up_no_other_entry(world):
    world.store.backend.acquire(Name("beat:shop:minute"), Claim("dead", 55))
    world.beat({"minute": crontab(), "interval": 45})
    world.run(60)
    assert world.times("interval") == [45]
    assert world.times("minute") in ([55], [56])


def test_a_slow_publish_skips_no_tick(world):
    world.beat({"minute": crontab()})
    world.stalls = 70
    world.run(120)
    assert world.times("minute") == [40, 110]


@pytest.mark.parametrize("kind", [Scheduler, OwnLoop])
def test_a_tick_waits_for_the_store(world, outage, kind):
    outage.on = True
    for _ in range(2):
        world.beat({"hour": crontab(0)}, kind=kind)
    world.run(70)
    assert not world.sent
    assert [event.kind for event in world.events] == ["backend_error"] * 2
    outage.on = False
    world.run(80)
    assert world.times("hour") in ([70], [71])


def test_ticks_that_wait_let_beat_sleep(world, outage):
    scheduler = world.beat({"hour": crontab(0), "minute": crontab()}).scheduler
    outage.on = True
    world.run(50)
    assert any(scheduler.tick() > 0.1 for _ in range(4))


def test_a_tick_that_waited_past_the_deadline_holds_up_no_other_entry(world, outage):
    world.beat({"hour": crontab(0), "interval": 100}, beat_cron_starting_deadline=10)
    outage.on = True
    world.run(60)
    outage.on = False
    world.run(110)
    assert [message.entry for message in world.sent] == ["interval"]


def test_beat_syncs_while_the_store_is_away_and_saves_no_unsent_tick(world, outage):
    scheduler, saved = world.beat({"hour": crontab(0)}).scheduler, []
    scheduler.sync = lambda: saved.append(scheduler.schedule["hour"].last_run_at)
    outage.on = True
    world.run(50)
    assert saved == [START]


def test_an_outage_between_publishing_and_confirming_repeats_nothing(world, outage):
    for _ in range(2):
        world.beat({"hour": crontab(0)})
    world.step = lambda name: setattr(outage, "on", name == "after")
    world.run(70)
    outage.on = False
    world.beats.reverse()
    world.run(90)
    assert world.times("hour") == [40]


def test_an_interval_is_sent_when_only_the_stores_answer_was_lost(world, monkeypatch):
    write = record.write

    def unanswered(*args, **kwargs):
        monkeypatch.setattr(record, "write", write)
        write(*args, **kwargs)
        raise BackendUnavailable("no answer")

    monkeypatch.setattr(record, "write", unanswered)
    world.beat({"interval": 20})
    world.run(30)
    assert world.times("interval") in ([20], [21])


@pytest.mark.parametrize("when", [lambda: crontab(0), lambda: 40], ids=["crontab", "interval"])
def test_a_beat_that_cant_reach_the_broker_leaves_the_tick_to_one_that_can(world, when):
    cut_off, other = world.beat({"entry": when()}), world.beat({"entry": when()}, skew=-1)
    cut_off.broker_is_up = False
    world.run(50)
    cut_off.broker_is_up = True
    world.run(70)
    assert [message.by for message in world.sent] == [other]


def test_a_tick_that_can_never_be_sent_fails_once(world, caplog):
    def takes_no_arguments(): ...

    for _ in range(2):
        world.beat({"hour": crontab(0)}).app.task(name="report", shared=False)(takes_no_arguments)
    world.run(70)
    assert [x.levelno for x in caplog.records].count(logging.ERROR) == 1


def test_a_tick_does_not_wait_past_celerys_deadline(world):
    world.beat({"hour": crontab(0)})
    world.dies = "before"
    world.run(200)
    beat = world.beat({"hour": crontab(0)}, beat_cron_starting_deadline=60)
    world.run(300)
    beat.wakes = 3670  # Celery 5.3 checks the deadline in steps as small as the tick is late.
    world.run(3700)
    assert world.times("hour") == [3670]


def test_an_edited_schedule_goes_on(world):
    beats = [world.beat({"entry": crontab(0)}) for _ in range(2)]
    for until, make in (50, lambda: crontab()), (110, lambda: 30), (150, lambda: crontab()):
        world.run(until)
        for beat in beats:
            last_run = beat.scheduler.schedule["entry"].last_run_at
            edited = ScheduleEntry("entry", "report", last_run, 0, make(), ["entry"], app=beat.app)
            beat.scheduler.schedule["entry"], beat.wakes = edited, 0
    world.run(170)
    assert world.times("entry") == [40, 100, 130, 160]


def test_a_shared_last_run_from_a_fast_clock_hides_no_tick(world):
    scheduler = world.beat({"hour": crontab(0)}).scheduler
    world.run(30)
    ahead = START + timedelta(seconds=45)
    scheduler.schedule["hour"].last_run_at, scheduler._heap = ahead, None
    world.run(50)
    assert world.times("hour") == [40]


def test_a_shared_last_run_hides_no_tick_from_a_beat_that_started_in_an_outage(world, outage):
    outage.on = True
    scheduler = world.beat({"hour": crontab(0)}).scheduler
    world.run(50)
    scheduler.schedule["hour"].last_run_at = START + timedelta(seconds=45)
    outage.on = False
    world.run(60)
    assert len(world.sent) == 1


def test_a_clock_that_was_a_year_ahead_does_not_stop_the_entry(world):
    world.beat({"minute": crontab()}, skew=365 * 86400)
    world.run(45)
    world.beats.clear()
    world.beat({"minute": crontab()})
    world.run(101)
    assert world.times("minute") == [40, 100]


class Once(BaseSchedule):
    def is_due(self, last_run_at):
        left = (START - self.now()).total_seconds() + 100
        return (True, 1e8) if left <= 0 else (False, left)


@pytest.mark.parametrize(
    ("when", "count"),
    [
        (lambda: solar("sunset", 52.5, 13.4), 2),
        (lambda: crontab(30, 5), 2),  # Summer time begins in the first night.
        (lambda: schedule(timedelta(hours=6), relative=True), 8),
        (Once, 1),
    ],
    ids=["solar", "daily", "relative", "custom"],
)
def test_other_schedules_tick_as_under_one_beat(world, when, count):
    for skew in -15, 0, 15:
        world.beat({"entry": when()}, skew, timezone="Europe/Berlin", beat_max_loop_interval=9000)
    world.run(48.5 * 3600)
    assert len(world.sent) == count
    assert all(gap > 3600 for gap in gaps(world.times("entry")))


def test_at_first_only_the_sender_of_a_one_off_saves_its_run(world):
    schedulers = [world.beat({"once": crontab(0)}).scheduler for _ in range(2)]

    def counts():
        return [scheduler.schedule["once"].total_run_count for scheduler in schedulers]

    with patch.object(ScheduleEntry, "model", Mock(one_off=True, date_changed=1), create=True):
        world.run(90)
        assert counts() == [1, 0]
        world.run(110)
        assert counts() == [1, 1]
    assert world.times("once") == [40]


def test_apps_that_share_a_store_keep_their_own_ticks(world):
    for name in "shop", "crm":
        world.beat({"hour": crontab(0)}, name=name)
    world.run(50)
    assert world.times("hour") == [40, 40]


def test_dedupe_on_send_still_applies(world):
    def report(entry): ...

    for _ in range(2):
        app = world.beat({"minute": crontab()}).app
        options = {"base": SingletonTask, "dedupe_on_send": True, "shared": False}
        app.task(name="report", **options)(report)
    world.run(110)
    assert world.times("minute") == [40]


def test_an_ordered_tick_keeps_its_place_in_line(world):
    def report(entry): ...

    def listen(headers, **_):
        published.append(headers)

    published, app = [], world.beat({"hour": crontab(0)}).app
    options = {"lock_key": "key", "on_conflict": "queue", "lock_ordered": True, "shared": False}
    app.task(name="report", base=SingletonTask, **options)(report)
    signals.before_task_publish.connect(listen)
    world.run(50)
    [headers] = published
    [parked] = lines.stored(world.store.backend)
    assert parked.id == entry_of(Header.read(headers, headers["id"]), parked.tag, 0)


def test_an_ordered_tick_whose_beat_dies_is_parked_once(world):
    def report(entry): ...

    def die(**_):
        world.step("sent")

    def start_a_beat():
        options = {"lock_key": "key", "on_conflict": "queue", "lock_ordered": True, "shared": False}
        app = world.beat({"hour": crontab(0)}).app
        app.task(name="report", base=SingletonTask, **options)(report)

    signals.after_task_publish.connect(die)
    start_a_beat()
    world.dies = "sent"
    world.run(50)
    assert not world.beats
    start_a_beat()
    world.run(200)
    assert len(lines.stored(world.store.backend)) == 1
    world.run(3700)
    assert len(lines.stored(world.store.backend)) == 2


def test_a_tick_left_to_another_beat_is_a_conflict(world):
    for _ in range(3):
        world.beat({"hour": crontab(0), "interval": 45})
    world.run(60)
    for entry in "hour", "interval":
        events = [event for event in world.events if event.key == f"beat:shop:{entry}"]
        assert [x.kind for x in events] == ["acquired", "released", "conflict", "conflict"]
        [message] = (message for message in world.sent if message.entry == entry)
        assert (events[-1].outcome, events[-1].task_name) == ("skipped", "report")
        assert events[-1].holder.task_id == message.headers["id"]


def test_a_stored_record_is_read(world):
    stored = {"v": 1, "task": "report", "id": "7", "host": "web1", "pid": 12, "entry": "hour"}
    stored |= {"at": START.timestamp() + 41, "unconfirmed": False, "lifetime": "?", "later": 1}
    claim = Claim("version", 1000, json.dumps(stored))
    world.store.backend.acquire(Name("beat:shop:hour", "beat"), claim)
    last = record.read(world.store, "beat:shop:hour")
    assert str(last) == "the last tick of 'hour' was sent by the beat on web1, pid 12"
    assert last.tick.at == stored["at"]


def test_another_apps_beat_is_left_alone(world):
    world.beat({})
    other = Celery("other", set_as_current=False)
    scheduler = started(Scheduler(other))
    assert type(scheduler) is Scheduler


def test_it_takes_an_app_or_celerys_proxy_for_one():
    with pytest.raises(ConfigurationError, match="takes a Celery app, not 'proj'"):
        dedupe_beat("proj")
    app = Celery("other", broker="memory://", set_as_current=False)
    dedupe_beat(type(current_app)(lambda: app))
    scheduler = started(Scheduler(app))
    assert type(scheduler) is not Scheduler


def test_a_wrong_store_stops_beat():
    app = Celery("other", broker="memory://", set_as_current=False)
    app.conf.dlock_backend_url = "nowhere://"
    dedupe_beat(app)
    scheduler = started(Scheduler(app))
    with pytest.raises(ConfigurationError, match="nowhere"):
        scheduler.tick()


def test_a_store_that_other_beats_cannot_see_stops_beat():
    app = Celery("other", broker="filesystem://", set_as_current=False)
    app.conf.dlock_backend_url = "memory://"
    dedupe_beat(app)
    with pytest.raises(ConfigurationError, match="other beats can't see"):
        started(Scheduler(app)).tick()
