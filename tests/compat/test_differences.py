"""Where we differ on purpose. Each case says what the real package does, too."""

import pickle
import time
import uuid
from contextlib import suppress

import pytest
import redis
from celery import chain, chord, group

from celery_dlock import LockTimeout, exclusive
from celery_dlock.compat import AlreadyQueued, QueueOnce, Singleton
from tests.compat.conftest import INCLUDE, WORKER, open_lab
from tests.support.lab import value
from tests.support.servers import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.server


def nothing():
    pass


def is_sent(names, task, *args, **options):
    with suppress(names.AlreadyQueued, names.DuplicateTaskError):
        return task.apply_async(args, **options)


def check_its_turn(lab, flavour, name, second):
    """While the holder runs, theirs runs the second call beside it, and ours keeps it waiting."""
    until(lambda: second.state == {"theirs": "SUCCESS", "ours": "RETRY"}[flavour])
    lab.open(name)
    assert value(second) == "second"
    assert lab.most_at_once(name) == {"theirs": 2, "ours": 1}[flavour]


def test_a_run_keeps_its_lock_past_the_timeout(lab, live, flavour, name):
    lab.hold(live.once_brief, name)
    time.sleep(2.5)  # The passing of its timeout is the condition.
    assert bool(is_sent(live, live.once_brief, name)) == (flavour == "theirs")


def test_a_killed_worker_s_lock_comes_free(own_redis, tmp_path):
    with open_lab(tmp_path, own_redis.url, dlock_ttl=2) as lab:
        worker = lab.start(INCLUDE, **WORKER)
        theirs, ours = lab.flavours.theirs, lab.flavours.ours
        for names in (theirs, ours):
            lab.hold(names.raising, "a"), lab.hold(names.by_name, "a")
        worker.kill()
        until(lambda: is_sent(ours, ours.raising, "a"))
        until(lambda: is_sent(ours, ours.by_name, "a"))
        assert not is_sent(theirs, theirs.raising, "a")
        assert not is_sent(theirs, theirs.by_name, "a")


def test_a_dead_holder_blocks_no_longer_than_its_timeout(lab, name):
    task = lab.flavours.ours.singleton_brief
    lab.hold(task, name)
    assert task.holders(name)[0].expires_in <= 2


def test_a_message_from_send_task_waits_for_the_holder(lab, live, flavour, name):
    lab.hold(live.on_name, name)
    check_its_turn(lab, flavour, name, lab.app.send_task(live.on_name.name, (name, "second")))


def test_under_unlock_before_run_the_next_run_waits(lab, live, flavour, name):
    lab.hold(live.unlocked, name)
    check_its_turn(lab, flavour, name, live.unlocked.delay(name, "second"))


def test_a_direct_call_waits_for_the_holder(lab, live, flavour, name):
    lab.hold(live.singleton_brief, name)
    if flavour == "theirs":
        assert live.singleton_brief(name, "direct") == "direct"
    else:
        with pytest.raises(LockTimeout):
            live.singleton_brief(name, "direct")


def test_a_step_that_other_calls_depend_on_is_sent(bench, idle, flavour):
    idle.singleton.delay("a")
    idle.graceful.delay("a")
    chord([idle.singleton.si("a"), idle.graceful.si("a")], idle.singleton.si("b"))()
    chain(idle.singleton.si("a"), idle.singleton.si("b"))()
    assert bench.queued() == {"theirs": 3, "ours": 6}[flavour]  # One polls for the chord.


def test_a_workflow_of_duplicates_completes(lab, name):
    task = lab.flavours.ours.by_name
    steps = chain(task.si(name, 1), group(task.si(name, 2), task.si(name, 3)), task.si(name, 4))
    assert value(steps()) == 4
    assert (sorted(lab.labels(name)), lab.most_at_once(name)) == ([1, 2, 3, 4], 1)


def test_a_singleton_s_retry_runs(lab, live, flavour, name):
    live.raising.delay(name, "done", how="retry")
    assert lab.seen(name, "retry")["label"] == {"theirs": "refused", "ours": "sent"}[flavour]
    if flavour == "ours":
        assert lab.seen(name, "end", count=2)["label"] == "done"


def test_clear_locks_leaves_a_running_task_its_lock(lab, live, flavour, name):
    lab.hold(live.raising, name)
    live.clear_locks(lab.app)
    assert bool(is_sent(live, live.raising, name)) == (flavour == "theirs")


def test_a_hook_that_releases_by_hand_spares_the_next_call(bench, idle, flavour):
    sent = []

    class Tidy(idle.Singleton):
        def on_success(self, retval, task_id, args, kwargs):
            sent.append(self.delay())
            self.release_lock(args, kwargs)

    @bench.task(base=Tidy, shared=False)
    def task():
        pass

    task.apply(throw=True)
    assert (task.delay().id == sent[0].id) == (flavour == "ours")


def test_a_revoked_call_is_no_longer_queued(bench, idle, flavour):
    bench.backend.mark_as_revoked(idle.once.delay("a").id)
    assert bool(is_sent(idle, idle.once, "a")) == (flavour == "ours")


def test_a_failed_send_leaves_no_lock(idle, flavour):
    with pytest.raises(Exception, match="no-such"):
        idle.once.apply_async(("a",), serializer="no-such")
    assert bool(is_sent(idle, idle.once, "a")) == (flavour == "ours")


def test_a_lost_message_does_not_block_for_ever(own_redis, bench):
    task = bench.task(base=Singleton, name="lost", reservation_ttl=0.3, shared=False)(nothing)
    first = task.delay()
    own_redis.client.delete("celery")
    until(lambda: task.get_existing_task_id(task.generate_lock(task.name)) is None)
    assert task.delay().id != first.id


def test_a_call_is_sent_while_the_store_is_away(bench, idle, flavour):
    bench.conf.singleton_backend_url = f"redis://127.0.0.1:{free_port()}/0"
    bench.conf.ONCE["settings"]["url"] = bench.conf.singleton_backend_url
    with suppress(redis.ConnectionError):
        idle.singleton.delay("a")
    assert bench.queued() == {"theirs": 0, "ours": 1}[flavour]


def test_calls_are_equal_by_their_meaning(idle, flavour):
    ours = flavour == "ours"
    idle.once.delay("a"), idle.once.delay(1)
    assert bool(is_sent(idle, idle.once, "a", None)) != ours
    assert bool(is_sent(idle, idle.once, "1")) == ours
    assert (idle.singleton.delay("a").id == idle.singleton.delay(name="a").id) == ours


def test_a_key_may_name_an_omitted_default_or_hold_a_uuid(bench, idle, flavour):
    with suppress(KeyError):
        idle.on_list.delay("a")
    with suppress(TypeError):
        idle.singleton.delay(uuid.uuid4())
    assert bench.queued() == {"theirs": 0, "ours": 2}[flavour]


def test_an_empty_unique_on_is_read_as_after_celery_singleton_s_last_release(idle, flavour):
    assert (idle.on_empty.delay("a").id == idle.on_empty.delay("b").id) == (flavour == "ours")


def test_the_errors_survive_pickle_and_json(bench):
    theirs, ours = bench.flavours.theirs, bench.flavours.ours
    with pytest.raises(TypeError):
        pickle.loads(pickle.dumps(theirs.DuplicateTaskError("busy", task_id="7")))
    for error in (ours.DuplicateTaskError("busy", task_id="7"), ours.AlreadyQueued(1.5)):
        stored = bench.backend.exception_to_python(bench.backend.prepare_exception(error))
        for copy in (stored, pickle.loads(pickle.dumps(error))):
            assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_a_minimum_hold_turns_a_duplicate_away(bench):
    def ran(base):
        task = bench.task(base=base, name=base.__name__, lock_min_hold=600, shared=False)(nothing)
        return task, task.apply(throw=True)

    task, first = ran(Singleton)
    assert task.delay().id == first.id
    with pytest.raises(AlreadyQueued) as raised:
        ran(QueueOnce)[0].delay()
    assert 500 < raised.value.countdown <= 600
    assert bench.queued() == 0


def test_a_duplicate_in_an_exclusive_workflow_waits(lab, name):
    task = lab.flavours.ours.by_name
    lab.hold(task, name)
    waits = lab.logs().count("is waiting")
    result = exclusive(task.si(name, 1) | task.si(name, 2), name).delay()
    until(lambda: lab.logs().count("is waiting") > waits, what=lab.logs)
    lab.open(name)
    assert (value(result), lab.labels(name)) == (2, ["holder", 1, 2])


def test_a_member_with_a_policy_of_its_own_is_sent(bench):
    task = bench.flavours.ours.singleton
    group(task.si("a").set(on_conflict="retry") for _ in range(2)).delay()
    assert bench.queued() == 2
