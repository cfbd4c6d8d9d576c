"""The checker, on made-up journals: each excuse holds for its own case and no other."""

import subprocess
import sys

import pytest

from tests.faults.checker.manual import Allowance
from tests.faults.story import Story
from tests.support.servers import ROOT

CLEAN = (set(), [])
SKIPPED = ["REVOKED", "TaskSkipped"]


def broken(*rules):
    return set(rules), []


def excused(*causes):
    return set(), list(causes)


@pytest.fixture
def story():
    return Story()


def test_the_checker_loads_nothing_of_the_library():
    code = "import sys, tests.faults.checker.history; sys.exit('celery_dlock' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize("allowance", Allowance)
def test_the_manual_has_the_sentence_that_an_excuse_rests_on(allowance):
    page = (ROOT / "docs" / allowance.page).read_text()
    assert allowance.sentence in " ".join(page.split())


def test_an_excuse_names_its_run_its_fault_and_its_sentence(story):
    story.send("a")
    story.run("a", 1, 2, "w1", killed=True)
    story.fault("kill_worker", "w2", 1, 2)
    story.fault("kill_worker", "w1", 2, 3)
    story.run("a", 5, 6, "w2")
    story.judge()
    ((run, allowance, fault),) = story.excuses
    assert (str(run), str(fault)) == ("charge[a] on w2 at 5.000", "kill_worker of w1 at 2.000")
    assert allowance is Allowance.INTERRUPTED


class TestExclusion:
    @pytest.mark.parametrize(
        ("kinds", "verdict"),
        [
            ("reader reader reader", CLEAN),
            ("reader writer", broken(1)),
            ("writer reader", broken(1)),
            ("lock move", broken(1)),
        ],
    )
    def test_only_readers_share_a_key(self, story, kinds, verdict):
        for number, kind in enumerate(kinds.split(), 1):
            story.send(str(number), kind)
            story.run(str(number), number, 9)
        assert story.judge() == verdict

    @pytest.mark.parametrize(("bodies", "verdict"), [(2, CLEAN), (3, broken(1))])
    def test_calls_on_different_keys_share_the_slots(self, story, bodies, verdict):
        for number in range(1, bodies + 1):
            story.send(str(number), "export", a=number)
            story.run(str(number), number, 9)
        assert story.judge() == verdict

    @pytest.mark.parametrize(
        ("kind", "bodies", "verdict"),
        [
            ("charge", 1, CLEAN),
            ("charge", 2, broken(1)),
            ("pooled", 3, CLEAN),
            ("pooled", 4, broken(1)),
        ],
    )
    def test_a_key_takes_bodies_up_to_its_limit(self, story, kind, bodies, verdict):
        for number in range(1, bodies + 1):
            story.send(str(number), kind)
            story.run(str(number), number, 9)
        assert story.judge() == verdict

    @pytest.mark.parametrize(
        ("fault", "told", "verdict"),
        [
            (("long_freeze", "w1", 11, 16), True, excused("long_freeze")),
            (("restart_backend", None, 11, 14), True, excused("restart_backend")),
            (("long_freeze", "w1", 11, 16), False, broken(1)),
            (("long_freeze", "w2", 11, 16), True, broken(1)),
            (("long_freeze", "w1", 4, 9), True, broken(1)),
            (("long_freeze", "w1", 15.5, 19), True, broken(1)),
            (("short_freeze", "w1", 11, 11.9), True, broken(1)),
            (("clock_jump", "w1", 11, 16), True, broken(1)),
            (("lose_minority", None, 11, 16), True, broken(1)),
        ],
    )
    def test_only_a_holder_that_was_cut_off_and_told_is_excused(self, story, fault, told, verdict):
        story.send("old")
        story.send("new")
        story.run("old", 10, 20, "w1", lost=told)
        story.run("new", 15, 16, "w2")
        story.fault(*fault)
        assert story.judge() == verdict

    def test_a_stale_holder_excuses_no_overlap_between_two_others(self, story):
        for id in "abc":
            story.send(id)
        story.run("a", 10, 20, "w1", lost=True)
        story.fault("long_freeze", "w1", 11, 19)
        story.run("b", 15, 18, "w2")
        story.run("c", 16, 17, "w3")
        assert story.judge() == ({1}, ["long_freeze"])


class TestFences:
    @pytest.mark.parametrize(("fence", "verdict"), [(8, CLEAN), (7, broken(2)), (6, broken(2))])
    @pytest.mark.parametrize("kind", ["charge", "pooled"])
    def test_a_later_grant_has_a_higher_fence(self, story, kind, fence, verdict):
        story.send("a", kind)
        story.send("b", kind)
        story.run("a", 1, 2, fence=7)
        story.run("b", 3, 4, fence=fence)
        assert story.judge() == verdict

    @pytest.mark.parametrize(
        ("kind", "woken", "direct", "verdict"),
        [
            ("reader", 0.9, True, CLEAN),
            ("reader", 1.5, True, broken(2)),
            ("reader", 0.9, False, broken(2)),
            ("writer", 0.9, True, broken(2)),
        ],
    )
    def test_a_direct_start_has_its_fence_from_its_wake_up(
        self, story, kind, woken, direct, verdict
    ):
        story.send("a", kind)
        story.send("b", kind)
        story.note("wake", woken, id="b", wake="w")
        story.run("a", 1, 1.2, fence=8)
        story.run("b", 2, 3, fence=7, direct=direct)
        assert story.judge() == verdict

    @pytest.mark.parametrize(("value", "verdict"), [(5, CLEAN), (4, broken(2))])
    def test_a_counter_has_every_write(self, story, value, verdict):
        story.counters["account:0"] = [value, 5]
        assert story.judge() == verdict

    @pytest.mark.parametrize(("told", "verdict"), [(True, CLEAN), (False, broken(2))])
    def test_a_counter_turns_away_only_a_holder_that_was_told(self, story, told, verdict):
        story.send("a")
        story.run("a", 1, 2, refused=True, lost=told)
        assert story.judge() == verdict


class TestOutcomes:
    @pytest.mark.parametrize(
        ("kind", "state", "verdict"),
        [
            ("skip", SKIPPED, CLEAN),
            ("raise", ["FAILURE", "DuplicateTask"], CLEAN),
            ("impatient", ["FAILURE", "LockTimeout"], CLEAN),
            ("charge", SKIPPED, broken(3)),
            ("charge", ["FAILURE", "LockTimeout"], broken(3)),
            ("charge", ["RETRY", "TaskError"], broken(3)),
            ("raise", ["FAILURE", "BackendUnavailable"], broken(3)),
            ("skip", ["SUCCESS", None], broken(3)),
        ],
    )
    def test_a_task_that_did_not_run_has_a_state_of_its_policy(self, story, kind, state, verdict):
        story.send("rival", kind)
        story.run("rival", 0.5, 2)
        story.send("a", kind)
        story.visit("a", 1)
        story.states["a"] = state
        assert story.judge() == verdict

    def test_a_retry_is_not_skipped(self, story):
        story.send("a", "skip_flaky")
        story.run("a", 1, 2)
        story.put("a", 2, "again", attempt=1)
        story.visit("a", 3, tag="again", attempt=1)
        story.states["a"] = SKIPPED
        assert story.judge() == broken(3)

    @pytest.mark.parametrize(
        ("ran", "skipped", "verdict"), [("b", "a", CLEAN), ("a", "b", broken(3))]
    )
    def test_coalescing_keeps_the_last_call(self, story, ran, skipped, verdict):
        story.send("a", "coalesce", at=0)
        story.send("b", "coalesce", at=1)
        story.run(ran, 2, 3)
        story.visit(skipped, 2)
        story.states[skipped] = SKIPPED
        assert story.judge() == verdict

    @pytest.mark.parametrize(("victim", "verdict"), [("w2", CLEAN), ("w3", broken(3))])
    def test_a_direct_start_that_was_killed_may_be_superseded(self, story, victim, verdict):
        story.send("a", "coalesce", at=0)
        story.run("a", 1, 2, "w2", tag="direct", direct=True, killed=True)
        story.fault("kill_worker", victim, 2, 2.1)
        story.send("b", "coalesce", at=3)
        story.visit("a", 6)
        story.run("b", 7, 8)
        story.states["a"] = SKIPPED
        assert story.judge() == verdict

    @pytest.mark.parametrize(
        ("state", "verdict"), [(SKIPPED, CLEAN), (["PENDING", None], broken(3))]
    )
    def test_the_rest_of_a_chain_ends_with_a_skipped_link(self, story, state, verdict):
        story.call("skip", "a", "b", answer="b")
        story.put("a", 0)
        story.visit("a", 1)
        story.send("rival", "skip")
        story.run("rival", 0.5, 2)
        story.states |= {"a": SKIPPED, "b": state}
        assert story.judge() == verdict

    @pytest.mark.parametrize(
        ("kind", "at", "verdict"),
        [
            ("queue_once", 1, CLEAN),
            ("queue_once", 3, broken(3)),
            ("skip_once", 3, CLEAN),
            ("skip_once", 5, broken(3)),
        ],
    )
    def test_a_call_is_merged_only_into_a_pending_one(self, story, kind, at, verdict):
        story.send("a", kind)
        story.run("a", 2, 4)
        story.call(kind, at=at, answer="a")
        assert story.judge() == verdict

    @pytest.mark.parametrize(
        ("kind", "fault", "verdict"),
        [
            ("queue", ("kill_worker", "w1", 2, 3), excused("kill_worker")),
            ("queue", ("kill_child", "w1", 2, 3, 1), excused("kill_child")),
            ("queue", ("kill_child", "w1", 2, 3, 2), broken(3)),
            ("queue", ("kill_worker", "w2", 2, 3), broken(3)),
            ("queue", ("warm_shutdown", "w1", 2, 3), broken(3)),
            ("charge", ("kill_worker", "w1", 2, 3), broken(3)),
        ],
    )
    def test_only_a_task_acknowledged_early_dies_with_its_worker(self, story, kind, fault, verdict):
        story.send("a", kind)
        story.run("a", 1, 2, killed=True)
        story.fault(*fault)
        assert story.judge() == verdict

    @pytest.mark.parametrize(
        ("asked", "verdict"), [(True, excused("kill_worker")), (False, broken(3))]
    )
    def test_a_woken_call_is_not_lost_before_it_has_its_keys(self, story, asked, verdict):
        story.send("a", "queue")
        story.park("a", 1)
        delivery = story.fetch("a", 2, tag="woken")
        if asked:
            story.note("ask", 2.1, delivery=delivery)
        story.fault("kill_worker", "w1", 2.2, 3)
        assert story.judge() == verdict

    def test_a_parked_message_does_not_die_with_the_worker_that_parked_it(self, story):
        story.send("a", "queue")
        story.visit("a", 1)
        story.fault("kill_worker", "w1", 2, 3)
        assert story.judge() == broken(3)

    @pytest.mark.parametrize(
        ("ids", "at", "verdict"),
        [
            ("a", 11, excused("kill_worker")),
            ("ab", 11, ({3}, ["kill_worker"])),
            ("a", 5, broken(3)),
            ("a", 60, broken(3)),
        ],
    )
    def test_a_kill_loses_the_one_message_that_was_being_popped(self, story, ids, at, verdict):
        for id in ids:
            story.send(id, at=10)
        story.send("later", at=11)
        story.run("later", 12, 13, "w2")
        story.fault("kill_worker", "w1", at, at + 0.1)
        assert story.judge() == verdict

    @pytest.mark.parametrize(
        ("answer", "verdict"), [(None, excused("kill_sender")), ("a", broken(3))]
    )
    def test_only_a_sender_killed_in_the_call_may_not_have_sent(self, story, answer, verdict):
        story.call("charge", "a", answer=answer)
        story.fault("kill_sender", "sender", 1, 2)
        assert story.judge() == verdict

    @pytest.mark.parametrize(
        ("worker", "verdict"), [("solo0", excused("cold_shutdown")), ("prefork0", broken(3))]
    )
    def test_a_cold_shutdown_fails_a_task_only_on_the_solo_pool(self, story, worker, verdict):
        story.send("a")
        story.run("a", 1, 2, worker, killed=True)
        story.fault("cold_shutdown", worker, 2, 3)
        story.states["a"] = ["FAILURE", "NotImplementedError"]
        assert story.judge() == verdict

    @pytest.mark.parametrize(
        ("stopping", "verdict"), [("w1", excused("kill_worker")), ("w3", broken(3))]
    )
    def test_a_worker_that_is_shutting_down_keeps_a_popped_message(self, story, stopping, verdict):
        story.send("a", at=10)
        story.send("later", at=11)
        story.run("later", 12, 13, "w2")
        story.fault("warm_shutdown", stopping, 10, 40)
        story.fault("kill_worker", "w1", 40, 40.1)
        assert story.judge() == verdict

    @pytest.mark.parametrize(("until", "verdict"), [(9, excused("long_freeze")), (5, broken(3))])
    def test_only_a_frozen_copy_hides_a_success(self, story, until, verdict):
        story.send("a")
        story.note("done", 10, delivery=story.fetch("a", 1))
        story.fault("long_freeze", "w1", 1.1, until)
        story.run("a", 6, 7, "w2")
        story.states["a"] = ["RETRY", None]
        assert story.judge() == verdict

    def test_rabbitmq_loses_no_message_in_a_fetch(self, story):
        story.broker = "rabbitmq"
        story.send("a", at=10)
        story.fault("kill_worker", "w1", 11, 11.1)
        assert story.judge() == broken(3)

    @pytest.mark.parametrize(
        ("kind", "fault", "at", "verdict"),
        [
            ("ordered", "fail_over", 0, excused("fail_over")),
            ("ordered", "fail_over", 9, broken(3)),
            ("charge", "fail_over", 0, broken(3)),
            ("charge", "restart_broker", 0, excused("restart_broker")),
        ],
    )
    def test_a_call_raises_only_while_its_server_is_down(self, story, kind, fault, at, verdict):
        story.call(kind, "a")
        story.note("answer", 1, "sender", id=None)
        story.fault(fault, None, at, at + 2)
        assert story.judge() == verdict


class TestRivals:
    @pytest.mark.parametrize(
        ("kind", "at", "verdict"),
        [
            ("skip", 1.1, CLEAN),
            ("skip", 0.5, broken(3)),
            ("skip", 1.5, broken(3)),
            ("raise", 1.5, broken(3)),
            ("rested", 1.5, CLEAN),
            ("rested", 2.5, broken(3)),
        ],
    )
    def test_a_call_is_refused_only_while_a_run_holds_the_key(self, story, kind, at, verdict):
        story.send("rival", kind)
        story.run("rival", 1, 1.2)
        story.send("a", kind)
        story.visit("a", at)
        story.states["a"] = ["FAILURE", "DuplicateTask"] if kind == "raise" else SKIPPED
        assert story.judge() == verdict

    def test_two_calls_are_not_skipped_for_each_other(self, story):
        for id in "ab":
            story.send(id, "skip")
            story.visit(id, 1)
            story.states[id] = SKIPPED
        assert story.judge() == broken(3)

    @pytest.mark.parametrize(
        ("notes", "at", "verdict"),
        [
            ("ask", 3, excused("kill_worker")),
            ("ask", 6, broken(3)),
            ("ask busy", 3, broken(3)),
            ("", 3, broken(3)),
        ],
    )
    def test_a_holder_that_died_before_its_body_counts_for_one_ttl(self, story, notes, at, verdict):
        story.send("rival", "skip_once")
        delivery = story.fetch("rival", 1)
        for event in notes.split():
            story.note(event, 1.1, delivery=delivery)
        story.fault("kill_worker", "w1", 1, 2)
        story.run("rival", 12, 13, "w2")
        story.send("a", "skip_once")
        story.visit("a", at, "w2")
        story.states["a"] = SKIPPED
        assert story.judge() == verdict

    @pytest.mark.parametrize(
        ("at", "a", "verdict"), [(1.5, 0, CLEAN), (3, 0, broken(3)), (1.5, 1, broken(3))]
    )
    def test_a_joiner_gets_the_result_of_a_run_that_it_met(self, story, at, a, verdict):
        story.send("run", "join")
        story.run("run", 1, 2)
        story.send("joiner", "join", a=a)
        story.visit("joiner", at)
        story.states["joiner"], story.values["joiner"] = ["SUCCESS", None], story.values["run"]
        assert story.judge() == verdict


class TestRepeats:
    @pytest.mark.parametrize(
        ("copied", "verdict"), [(False, excused("restart_broker")), (True, broken(3))]
    )
    def test_a_message_that_has_waited_stops_its_copy(self, story, copied, verdict):
        story.send("a")
        story.run("a", 1, 2, unacked=True, copied=copied)
        story.fault("restart_broker", None, 2, 3)
        story.run("a", 5, 6)
        assert story.judge() == verdict

    @pytest.mark.parametrize(
        ("fault", "verdict"),
        [
            (("kill_worker", "w1", 2, 3), excused("kill_worker")),
            (("restart_broker", None, 2, 3), excused("restart_broker")),
            (("kill_worker", "w3", 2, 3), broken(3)),
            (("clock_jump", "w1", 1, 3), broken(3)),
            (("drop_replies", "w1", 1, 2), broken(3)),
        ],
    )
    def test_a_second_run_needs_a_fault_on_the_first_delivery(self, story, fault, verdict):
        story.send("a")
        story.run("a", 1, 2, "w1", unacked=True)
        story.run("a", 5, 6, "w2")
        story.fault(*fault)
        assert story.judge() == verdict

    @pytest.mark.parametrize(
        ("waited", "reported", "child", "verdict"),
        [
            (True, False, None, excused("kill_worker")),
            (False, False, None, broken(3)),
            (True, True, None, broken(3)),
            (True, False, 1, broken(3)),
        ],
    )
    def test_without_acks_late_a_run_is_repeated_only_if_the_store_had_not_heard_of_it(
        self, story, waited, reported, child, verdict
    ):
        story.send("a", "queue")
        if waited:
            story.park("a", 0.5)
        story.run("a", 1, 2, "w1", tag="woken", killed=True)
        if reported:
            story.note("start_reported", 1.1, "w1", id="a", attempt=0)
        story.fault("kill_child" if child else "kill_worker", "w1", 2, 3, child)
        story.run("a", 5, 6, "w2", tag="copy")
        assert story.judge() == verdict

    def test_a_kill_after_the_acknowledgement_explains_nothing(self, story):
        story.send("a")
        story.run("a", 1, 2, "w1")
        story.fault("kill_worker", "w1", 3, 4)
        story.run("a", 5, 6, "w2")
        assert story.judge() == broken(3)

    @pytest.mark.parametrize(
        ("frozen", "verdict"), [("w1", excused("restart_broker")), ("w2", broken(3))]
    )
    def test_a_frozen_worker_learns_late_of_the_brokers_restart(self, story, frozen, verdict):
        story.send("a")
        story.fault("long_freeze", frozen, 1, 9)
        story.fault("restart_broker", None, 2, 3)
        story.run("a", 9.1, 9.2, "w1", unacked=True)
        story.run("a", 10, 11, "w1")
        assert story.judge() == verdict

    def test_one_kill_explains_one_repeat(self, story):
        story.send("a")
        story.run("a", 1, 2, "w1", killed=True)
        story.fault("kill_worker", "w1", 2, 3)
        story.run("a", 5, 6, "w2")
        story.run("a", 7, 8, "w2", tag="copy")
        assert story.judge() == ({3}, ["kill_worker"])

    def test_a_copy_that_met_its_original_must_not_run(self, story):
        story.send("a")
        story.run("a", 1, 6, "w1", unacked=True)
        story.fault("restart_broker", None, 2, 3)
        story.visit("a", 4, "w2")
        story.run("a", 7, 8, "w2", tag="sent back")
        assert story.judge() == broken(3)

    def test_a_link_that_ran_twice_sends_the_next_twice(self, story):
        story.call("charge", "a", "b", answer="b")
        story.run("a", 1, 2, "w1", unacked=True)
        story.fault("kill_worker", "w1", 2, 3)
        story.run("a", 4, 5, "w2")
        story.run("b", 6, 7, "w2")
        story.run("b", 8, 9, "w2", tag="second")
        assert story.judge() == excused("kill_worker", "kill_worker")


class TestDuplicates:
    @pytest.mark.parametrize(
        ("sent", "stopped", "verdict"), [(2, 2.5, CLEAN), (2, 6, broken(3)), (-1, 2.5, broken(3))]
    )
    def test_a_run_is_cancelled_soon_and_only_for_a_later_call(self, story, sent, stopped, verdict):
        story.send("a", "cancel")
        story.run("a", 1, stopped, killed=True)
        story.states["a"] = SKIPPED
        story.send("b", "cancel", at=sent)
        story.run("b", 7, 8)
        assert story.judge() == verdict

    @pytest.mark.parametrize(
        ("first", "second", "verdict"),
        [
            ("ab", "c", CLEAN),
            ("a", "c", broken(3)),
            ("abb", "c", broken(3)),
            ("abc", "c", broken(3)),
            ("ac", "b", broken(5)),
        ],
    )
    def test_each_item_is_collected_once_and_in_order(self, story, first, second, verdict):
        for at, id in enumerate("abc"):
            story.send(id, "collected", at=at)
        story.run(first[0], 4, 5, items=first)
        story.run(second[0], 6, 7, items=second)
        assert story.judge() == verdict

    def test_a_collected_call_has_the_result_of_its_own_run(self, story):
        for id in "abc":
            story.send(id, "collected")
        story.run("a", 4, 5, items="ab")
        story.run("c", 6, 7, items="c")
        story.values["b"] = story.values["c"]
        assert story.judge() == broken(3)

    @pytest.mark.parametrize(
        ("fails", "at", "runs", "verdict"),
        [
            (False, 2.5, False, CLEAN),
            (False, 2.5, True, broken(3)),
            (False, 4, False, broken(3)),
            (False, 4, True, CLEAN),
            (True, 2.5, False, broken(3)),
            (True, 2.5, True, CLEAN),
        ],
    )
    def test_only_a_success_is_remembered_and_for_its_time(self, story, fails, at, runs, verdict):
        story.send("a", "remembered")
        story.run("a", 1, 2, fails=fails)
        story.send("b", "remembered")
        if runs:
            story.run("b", at, at + 0.1)
        else:
            story.visit("b", at)
            story.states["b"] = SKIPPED
        assert story.judge() == verdict


class TestDraining:
    @pytest.mark.parametrize(
        ("calm", "misses", "busy", "verdict"),
        [
            (0, 0, False, broken(4)),
            (25, 0, False, CLEAN),
            (0, 4, False, CLEAN),
            (0, 0, True, CLEAN),
        ],
    )
    def test_no_key_stands_idle_for_long_while_a_task_waits(
        self, story, calm, misses, busy, verdict
    ):
        story.calm = calm
        story.send("a")
        if busy:
            story.send("b")
            story.run("b", 1, 29)
        story.put("a", 29, "woken")
        story.run("a", 30, 31, tag="woken", misses=misses)
        assert story.judge() == verdict

    def test_nothing_stays_in_the_store(self, story):
        story.leftovers.append("dlock:names")
        assert story.judge() == broken(4)


class TestOrder:
    @pytest.mark.parametrize(("sent", "verdict"), [(0, CLEAN), (1, broken(5))])
    def test_calls_may_swap_only_if_they_were_made_at_once(self, story, sent, verdict):
        story.send("a", "ordered", at=0)
        story.send("b", "ordered", at=sent)
        story.run("b", 2, 3)
        story.run("a", 4, 5)
        assert story.judge() == verdict

    def test_a_killed_call_runs_again_before_the_next(self, story):
        story.send("a", "ordered", at=0)
        story.send("b", "ordered", at=1)
        story.run("a", 2, 3, killed=True)
        story.fault("kill_worker", "w1", 3, 4)
        story.run("b", 7, 8, "w2")
        story.run("a", 9, 10, "w2")
        assert story.judge() == ({5}, ["kill_worker"])

    @pytest.mark.parametrize(("victim", "verdict"), [("w1", excused("cut")), ("w2", broken(5))])
    def test_a_retry_is_passed_only_if_the_store_was_away(self, story, victim, verdict):
        story.send("a", "ordered_flaky", at=0)
        story.send("b", "ordered", at=1)
        story.run("a", 2, 3)
        story.fault("cut", victim, 2.5, 3)
        story.run("b", 4, 5)
        story.run("a", 6, 7, attempt=1, tag="retry")
        assert story.judge() == verdict

    @pytest.mark.parametrize(
        ("waiter", "later", "count", "verdict"),
        [
            ("charge", "charge", 1, broken(5)),
            ("lock", "charge", 1, broken(5)),
            ("charge", "lock", 1, broken(5)),
            ("writer", "reader", 1, broken(5)),
            ("move", "charge", 2, CLEAN),
            ("move", "charge", 3, broken(5)),
            ("charge", "transfer", 3, CLEAN),
        ],
    )
    def test_later_calls_do_not_pass_a_waiter(self, story, waiter, later, count, verdict):
        story.send("waiter", waiter, b=1)
        story.park("waiter", 1)
        for number in range(count):
            story.send(str(number), later, at=2)
            story.run(str(number), 3 + number, 3.5 + number)
        story.run("waiter", 9, 10)
        assert story.judge() == verdict

    @pytest.mark.parametrize(
        ("killed", "first", "verdict"),
        [(False, 1.1, CLEAN), (False, 3, broken(5)), (True, 3, CLEAN), (True, 8, broken(5))],
    )
    def test_a_free_key_is_used_while_a_waiter_s_other_key_is_held(
        self, story, killed, first, verdict
    ):
        story.send("holder", "transfer", a=1, b=1)
        story.run("holder", 0.5, 2, "w2", killed=killed)
        if killed:
            story.fault("kill_worker", "w2", 2, 2.1)
            story.run("holder", 20, 21, fence=100)
        story.send("waiter", "move", b=1)
        story.park("waiter", 1)
        for number in range(3):
            story.send(str(number), at=1.05)
            story.run(str(number), first + number / 4, first + number / 4 + 0.1)
        story.run("waiter", 9, 10)
        assert story.judge()[0] == verdict[0]

    @pytest.mark.parametrize(("called_off", "verdict"), [(False, CLEAN), (True, broken(5))])
    def test_a_woken_call_that_is_late_may_be_passed(self, story, called_off, verdict):
        story.send("waiter")
        story.park("waiter", 1)
        story.note("wake", 2, id="waiter", wake="w")
        if called_off:
            story.note("wake_called_off", 2.1, id="waiter", wake="w")
        story.send("later", at=2)
        story.run("later", 6, 7)
        story.run("waiter", 9, 10)
        assert story.judge() == verdict


class TestTiming:
    @pytest.mark.parametrize(
        ("starts", "verdict"),
        [
            ([1, 1, 1.2, 1.4], CLEAN),
            ([1, 1, 1], broken(6)),
            ([1 + n * 0.15 for n in range(9)], broken(6)),
        ],
    )
    def test_a_rate_allows_its_burst_and_then_its_interval(self, story, starts, verdict):
        for number, start in enumerate(starts):
            story.send(str(number), "metered")
            story.run(str(number), start, start + 0.01)
        assert story.judge() == verdict

    @pytest.mark.parametrize(("start", "verdict"), [(1.9, CLEAN), (3, broken(6)), (4, CLEAN)])
    def test_nothing_starts_on_a_paused_key(self, story, start, verdict):
        story.note("pause", 2, key="ledger", until=4)
        story.send("a", "reader")
        story.run("a", start, 5)
        assert story.judge() == verdict

    @pytest.mark.parametrize(
        ("first", "start", "verdict"), [(4, 5.5, CLEAN), (4, 5.1, broken(6)), (3, 5.1, CLEAN)]
    )
    def test_a_debounced_call_waits_unless_its_burst_is_overdue(self, story, first, start, verdict):
        story.send("a", "debounced", at=first)
        story.send("b", "debounced", at=5)
        story.park("a", first + 0.01)
        story.park("b", 5.01)
        story.visit("a", 5)
        story.states["a"] = SKIPPED
        story.run("b", start, 6)
        assert story.judge() == verdict


class TestBacklog:
    @pytest.mark.parametrize(
        ("at", "count", "verdict"),
        [
            (0.5, 0, CLEAN),
            (0.5, 1, broken(7)),
            (2, 1, CLEAN),
            (2, 0, broken(7)),
            (2, 2, broken(7)),
            (7, 0, CLEAN),
            (7, 1, broken(7)),
        ],
    )
    def test_a_call_counts_from_its_parking_to_its_start(self, story, at, count, verdict):
        story.send("a")
        story.park("a", 1)
        story.run("a", 5, 9, tag="woken")
        story.note("start_reported", 5.1, "w1", id="a", attempt=0)
        story.note("backlog", at, began=at - 0.1, waiting={"charge": count})
        story.note("backlog", 20, began=19, waiting={})
        assert story.judge() == verdict

    @pytest.mark.parametrize(("attempt", "verdict"), [(0, broken(7)), (1, CLEAN)])
    def test_only_the_report_of_its_own_start_ends_the_count(self, story, attempt, verdict):
        story.send("a")
        story.park("a", 1)
        story.run("a", 5, 9, tag="woken")
        story.note("start_reported", 5.1, "w1", id="a", attempt=attempt)
        story.note("backlog", 7, began=6.9, waiting={"charge": 1})
        story.note("backlog", 20, began=19, waiting={})
        assert story.judge() == verdict

    @pytest.mark.parametrize(("victim", "verdict"), [("w1", CLEAN), ("w2", broken(7))])
    def test_a_run_counts_again_only_if_it_was_cut_off(self, story, victim, verdict):
        story.send("a")
        story.park("a", 1)
        story.run("a", 5, 12, tag="woken")
        story.note("start_reported", 5.1, "w1", id="a", attempt=0)
        story.fault("long_freeze", victim, 6, 11)
        story.note("backlog", 10, began=9.9, waiting={"charge": 1})
        story.note("backlog", 30, began=29, waiting={})
        assert story.judge() == verdict

    @pytest.mark.parametrize(("since", "verdict"), [(8.9, CLEAN), (9.1, broken(7))])
    def test_or_if_it_was_cut_off_from_its_release(self, story, since, verdict):
        story.send("a")
        story.park("a", 1)
        story.run("a", 5, 9, tag="woken")
        story.note("start_reported", 5.1, "w1", id="a", attempt=0)
        story.fault("cut", "w1", since, 14)
        story.note("backlog", 13, began=12.9, waiting={"charge": 1})
        story.note("backlog", 30, began=29, waiting={})
        assert story.judge() == verdict
