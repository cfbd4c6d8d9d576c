"""Each case runs on the real package and on ours."""

import pickle
import threading
import time
from contextlib import suppress
from unittest.mock import patch

import pytest
from celery import chain, group
from celery.result import EagerResult

from tests.compat.conftest import INCLUDE, WORKER, once_on
from tests.compat.tasks import define
from tests.support.lab import Lab, outcome, value
from tests.support.waiting import until

pytestmark = pytest.mark.server


def accepted(names, task, *args, **kwargs):
    """Send a call as soon as it is no duplicate. The peers unlock after they store the result."""

    def attempt():
        with suppress(names.AlreadyQueued, names.DuplicateTaskError):
            return task.delay(*args, **kwargs)

    return until(attempt)


def echo(name):
    return name


class TestQueueOnce:
    def test_a_duplicate_raises_and_is_not_sent(self, bench, idle):
        idle.once.delay("a")
        with pytest.raises(idle.AlreadyQueued) as raised:
            idle.once.delay(name="a")
        idle.once.delay("b")
        assert bench.queued() == 2
        for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
            assert 3500 < error.countdown <= 3600
            assert error.message == f"Expires in {error.countdown} seconds"
            assert str(error) == str(error.countdown)

    def test_a_graceful_duplicate_is_a_rejected_result(self, bench, idle):
        idle.graceful.delay("a")
        result = idle.graceful.delay("a")
        assert isinstance(result, EagerResult)
        assert (result.id, result.state, result.ready()) == (None, "REJECTED", True)
        assert result.get() is None
        assert bench.queued() == 1

    def test_one_call_can_override_graceful(self, idle):
        idle.once.delay("a"), idle.graceful.delay("a")
        assert idle.once.apply_async(("a",), once={"graceful": True}).state == "REJECTED"
        with pytest.raises(idle.AlreadyQueued):
            idle.graceful.apply_async(("a",), once={"graceful": False})

    def test_one_call_cannot_override_keys(self, bench, idle):
        for label in (1, 2):
            idle.once.apply_async(("a", label), once={"keys": ["name"]})
        assert bench.queued() == 2

    @pytest.mark.parametrize(
        ("task", "sent"), [("once", 3), ("once_unknown", 3), ("by_name", 2), ("by_nothing", 1)]
    )
    def test_keys_name_the_arguments_that_count(self, bench, idle, task, sent):
        for args in [("a", 1), ("a", 2), ("b", 1), ("a", 1)]:
            getattr(idle, task).apply_async(args, once={"graceful": True})
        assert bench.queued() == sent

    def test_the_timeout_is_the_call_s_or_the_task_s_or_the_app_s(self, bench, idle):
        def countdown(task, name, **options):
            task.apply_async((name,), **options)
            with pytest.raises(idle.AlreadyQueued) as raised:
                task.delay(name)
            return raised.value.countdown

        bench.conf.ONCE["settings"]["default_timeout"] = 500
        idle.by_name.once = {"keys": ["name"], "timeout": 300}
        assert idle.once.default_timeout == 500
        assert 450 < countdown(idle.once, "a") <= 500
        assert 450 < countdown(idle.once, "later", countdown=400) <= 500
        assert 250 < countdown(idle.by_name, "a") <= 300
        assert 850 < countdown(idle.by_name, "b", once={"timeout": 900}) <= 900

    def test_a_queued_call_stops_blocking_at_its_timeout(self, bench, idle):
        before = time.monotonic()
        idle.once_brief.delay("a")
        accepted(idle, idle.once_brief, "a")
        assert time.monotonic() - before > 1.9
        assert bench.queued() == 2

    @pytest.mark.parametrize("ids", [("one", "two"), ("same", "same")])
    def test_a_task_id_or_a_link_makes_no_difference(self, bench, idle, ids):
        idle.once.apply_async(("a",), task_id=ids[0])
        for options in ({"task_id": ids[1]}, {"link_error": idle.singleton.s()}):
            with pytest.raises(idle.AlreadyQueued) as raised:
                idle.once.apply_async(("a",), **options)
            assert raised.value.countdown > 3500
        assert bench.queued() == 1

    def test_a_blocking_sender_waits_and_then_raises(self, bench, idle):
        bench.conf.ONCE["settings"].update(blocking=True, blocking_timeout=0.5)
        idle.once.delay("a")
        before = time.monotonic()
        with pytest.raises(idle.AlreadyQueued):
            idle.once.delay("a")
        assert time.monotonic() - before > 0.35

    def test_a_blocking_sender_goes_on_when_the_lock_is_cleared(self, bench, idle):
        bench.conf.ONCE["settings"].update(blocking=True, blocking_timeout=None)
        task = idle.once
        task.delay("a")
        threading.Timer(0.3, task.once_backend.clear_lock, [task.get_key(("a",))]).start()
        task.delay("a")
        assert bench.queued() == 2

    def test_its_members(self, bench, idle):
        assert idle.once.config is bench.conf
        assert idle.once.once_config == bench.conf.ONCE
        assert (idle.once.unlock_before_run(), idle.unlocked.unlock_before_run()) == (False, True)
        assert idle.once.get_key(("a",)) == idle.once.get_key(kwargs={"name": "a"})

    def test_a_subclass_can_make_the_key(self, bench, idle):
        class Caseless(idle.QueueOnce):
            def get_key(self, args=None, kwargs=None):
                return super().get_key([args[0].lower()])

        task = bench.task(base=Caseless, name="caseless", shared=False)(echo)
        task.delay("Ann")
        with pytest.raises(idle.AlreadyQueued):
            task.delay("ANN")

    @pytest.mark.parametrize(("how", "state"), [(None, "SUCCESS"), ("fail", "FAILURE")])
    def test_a_call_is_a_duplicate_until_the_run_ends(self, lab, live, name, how, state):
        first = lab.hold(live.by_name, name, how=how)
        with pytest.raises(live.AlreadyQueued):
            live.by_name.delay(name)
        lab.open(name)
        assert outcome(first)[0] == state
        assert value(accepted(live, live.by_name, name, "next")) == "next"

    def test_under_unlock_before_run_one_more_call_is_sent_during_the_run(self, lab, live, name):
        lab.hold(live.unlocked, name)
        second = live.unlocked.delay(name, "second")
        lab.open(name)
        assert value(second) == "second"

    def test_a_retry_runs(self, lab, live, name):
        # Not by its result: Celery stores RETRY after it publishes, at times over the SUCCESS.
        live.by_name.delay(name, "done", how="retry")
        lab.seen(name, "end", count=2)
        assert lab.labels(name) == ["done", "done"]
        assert value(accepted(live, live.by_name, name, "next")) == "next"

    def test_a_call_is_a_duplicate_of_a_retry_unless_unlocked_before_run(self, live, name):
        firsts = [task.delay(name, how="retry later") for task in (live.by_name, live.unlocked)]
        until(lambda: all(first.state == "RETRY" for first in firsts))
        with pytest.raises(live.AlreadyQueued):
            live.by_name.delay(name)
        assert value(live.unlocked.delay(name, "sent")) == "sent"


class TestSingleton:
    def test_a_duplicate_is_the_existing_call(self, bench, idle):
        first = idle.singleton.delay("a")
        assert idle.singleton.delay("a").id == first.id
        assert idle.singleton.apply_async(("a",), task_id="mine").id == first.id
        assert idle.singleton.delay("b").id != first.id
        assert bench.queued() == 2

    def test_a_call_due_later_counts(self, idle):
        assert idle.singleton.apply_async(("a",), countdown=600).id == idle.singleton.delay("a").id

    @pytest.mark.parametrize(("task", "sent"), [("on_name", 2), ("on_list", 3), ("singleton", 4)])
    def test_unique_on_names_the_arguments(self, bench, idle, task, sent):
        for args in [("a", 1), ("a", 2), ("b", 1), ("a", 1, "gate"), ("a", 1)]:
            getattr(idle, task).delay(*args)
        assert bench.queued() == sent

    def test_raise_on_duplicate(self, idle):
        first = idle.raising.delay("a")
        with pytest.raises(idle.DuplicateTaskError, match=first.id) as raised:
            idle.raising.delay("a")
        assert raised.value.task_id == first.id

    def test_the_task_s_raise_on_duplicate_beats_the_app_s(self, bench, idle):
        bench.conf.singleton_raise_on_duplicate = True
        assert idle.quiet.delay("a").id == idle.quiet.delay("a").id
        idle.singleton.delay("a")
        with pytest.raises(idle.DuplicateTaskError):
            idle.singleton.delay("a")

    @pytest.mark.parametrize(("task", "setting"), [("singleton_brief", 600), ("singleton", 2)])
    def test_the_expiry_is_the_task_s_or_the_app_s(self, bench, idle, task, setting):
        bench.conf.singleton_lock_expiry = setting
        before, task = time.monotonic(), getattr(idle, task)
        first = task.delay("a")
        until(lambda: task.delay("a").id != first.id)
        assert time.monotonic() - before > 1.9

    def test_a_failed_send_leaves_no_lock(self, idle):
        with pytest.raises(Exception, match="no-such"):
            idle.singleton.apply_async(("a",), serializer="no-such")
        task = idle.singleton
        assert task.get_existing_task_id(task.generate_lock(task.name, ["a"])) is None

    def test_a_lock_can_be_read_and_released_by_hand(self, bench, idle):
        task = idle.singleton
        lock = task.generate_lock(task.name, ["a"])
        assert lock.startswith("SINGLETONLOCK_")
        assert lock != task.generate_lock("another.task", ["a"])
        for release in (lambda: task.unlock(lock), lambda: task.release_lock(task_args=["a"])):
            assert task.delay("a").id == task.get_existing_task_id(lock)
            release()
            assert task.get_existing_task_id(lock) is None
        assert bench.queued() == 2

    def test_clear_locks_keeps_to_its_prefix(self, bench, idle):
        def send(prefix):
            bench.conf.singleton_key_prefix = prefix
            return idle.singleton.delay("a").id

        idle.once.delay("a")
        kept, cleared = send("red:"), send("blue:")
        assert kept != cleared
        assert idle.clear_locks(bench) is None
        assert send("blue:") != cleared
        assert send("red:") == kept
        with pytest.raises(idle.AlreadyQueued):
            idle.once.delay("a")

    def test_a_subclass_can_make_the_lock_and_answer_a_duplicate(self, bench, idle):
        class Caseless(idle.Singleton):
            def generate_lock(self, task_name, task_args=None, task_kwargs=None):
                return super().generate_lock(task_name, [task_args[0].lower()])

            def on_duplicate(self, existing_task_id):
                return f"see {existing_task_id}"

        task = bench.task(base=Caseless, name="caseless", shared=False)(echo)
        first = task.delay("Ann")
        assert task.delay("ANN") == f"see {first.id}"

    def test_a_duplicate_of_a_running_call_gets_its_result(self, lab, live, name):
        task = live.on_name
        first = lab.hold(task, name)
        second = task.delay(name, "second")
        assert task.get_existing_task_id(task.generate_lock(task.name, [name])) == first.id
        lab.open(name)
        assert value(second) == "holder"

    def test_a_task_that_sends_itself_meets_its_own_lock(self, live, name):
        first = live.on_name.delay(name, how="again")
        assert value(first) == first.id

    def test_a_failure_frees_the_lock(self, live, name):
        assert outcome(live.raising.delay(name, how="fail"))[0] == "FAILURE"
        assert value(accepted(live, live.raising, name, "next")) == "next"

    def test_a_running_call_s_lock_can_be_released_by_hand(self, lab, live, name):
        lab.hold(live.on_name, name)
        live.on_name.release_lock([name])
        assert value(live.on_name.delay(name, "beside")) == "beside"

    @pytest.mark.parametrize("calls_up", [False, True])
    def test_a_subclass_can_send_the_call_itself(self, bench, idle, calls_up):
        class Urgent(idle.Singleton):
            def lock_and_run(self, lock, *args, task_id=None, **options):
                options.update(task_id=task_id, queue="urgent")
                if calls_up:
                    return super().lock_and_run(lock, *args, **options)
                if self.aquire_lock(lock, task_id):
                    return super(idle.Singleton, self).apply_async(*args, **options)
                return None

        task = bench.task(base=Urgent, name="urgent", shared=False)(echo)
        assert task.delay("a").id == task.delay("a").id
        with bench.connection() as connection:
            assert (connection.default_channel.client.llen("urgent"), bench.queued()) == (1, 0)

    def test_generate_lock_is_given_what_it_was(self, idle, flavour):
        with patch.object(idle.util, "generate_lock", return_value="lock") as generate:
            idle.on_name.delay("a")
        # Release 0.3.1 has no encoder, and its repository has.
        encoder = {"json_encoder_class": None} if flavour == "ours" else {}
        generate.assert_called_once_with(
            idle.on_name.name, [], {"name": "a"}, key_prefix="SINGLETONLOCK_", **encoder
        )


@pytest.mark.parametrize("name_of_base", ["QueueOnce", "Singleton"])
def test_a_subclass_can_send_without_the_lock(bench, idle, name_of_base):
    base = getattr(idle, name_of_base)
    task = bench.task(base=base, name="forced", shared=False, lazy=False)(echo)
    task.delay("a")
    assert len({super(base, task).apply_async(("a",)).id for _ in range(3)}) == 3
    assert bench.queued() == 4


def test_calls_that_are_sent_without_the_lock_all_run(lab, live, name):
    results = [super(live.QueueOnce, live.by_name).apply_async((name, n)) for n in range(3)]
    assert [value(result) for result in results] == [0, 1, 2]


def test_a_lock_that_a_subclass_acquires_itself_is_cleared_by_the_run(lab, live, name):
    task = live.by_name

    def lock():
        with suppress(live.AlreadyQueued):
            task.once_backend.raise_or_lock(task.get_key((name,)), timeout=600)
            return True

    for n in range(3):
        until(lock)
        assert value(super(live.QueueOnce, task).apply_async((name, n))) == n


@pytest.mark.parametrize("task", ["graceful", "singleton"])
def test_a_group_that_is_sent_again_does_not_pile_up(bench, idle, task):
    for _ in range(10):
        group(getattr(idle, task).si(name) for name in "ab").delay()
    assert bench.queued() == 2


def test_a_group_that_is_sent_while_it_runs_does_not_run_again(lab, live, flavour, name):
    def send():
        return group(live.graceful.si(name, n, gate=name) for n in range(2)).delay()

    first = send()
    lab.seen(name, count=2)
    later = [result for _ in range(9) for result in send().results]
    lab.open(name)
    assert [value(result) for result in first.results] == [0, 1]
    assert {result.state for result in later} == {"REVOKED" if flavour == "ours" else "PENDING"}
    assert sorted(lab.labels(name)) == [0, 1]


def test_a_chain_that_is_sent_again_does_not_pile_up(bench, idle, flavour):
    ends = [chain(idle.graceful.si("a"), idle.once.si("b")).delay() for _ in range(3)]
    assert bench.queued() == 1
    assert ends[-1].state == ("REVOKED" if flavour == "ours" else "PENDING")


@pytest.mark.parametrize("canvas", [group, chain])
def test_the_sender_of_a_workflow_is_told_of_a_duplicate(idle, canvas):
    idle.once.delay("a")
    with pytest.raises(idle.AlreadyQueued):
        canvas(idle.once.si("a"), idle.once.si("b")).delay()


def test_a_call_is_a_duplicate_of_a_retry_from_before_start(lab, live, name):
    lab.logged(live.by_name.delay(name, how="retry early"), "retry")
    value(live.by_name.delay(f"{name}-other"))
    with pytest.raises(live.AlreadyQueued):
        live.by_name.delay(name)


def test_a_call_that_fails_before_it_starts_frees_its_lock(own_redis, tmp_path):
    with Lab(tmp_path, own_redis.url, None, ONCE=once_on(own_redis.url)) as lab:
        own_redis.client.flushall()
        flavours, keys = define(lab.app, tmp_path), own_redis.client.keys
        lab.start(INCLUDE, **WORKER)
        for names in (flavours.theirs, flavours.ours):
            for task in (names.by_name, names.raising):
                task.delay(task.name, how="fail early")
                lab.seen(task.name, "refused")
                until(lambda: not (keys("qo_*") or keys("SINGLETONLOCK_*")))
                task.delay(task.name)
                lab.seen(task.name, "end")
