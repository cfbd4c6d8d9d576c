import re
from itertools import pairwise

import pytest

pytestmark = pytest.mark.slow


def test_a_singleton_skips_its_duplicate_and_no_other_call(playground):
    output = playground.run("singleton.py")
    assert "The duplicate was skipped: key 'singleton.rebuild_index:" in output
    assert "['rebuilt shop 1', 'rebuilt shop 2']" in output
    assert "Runs: 3." in output


def test_two_beats_give_one_run_a_period(playground):
    output = playground.run("two_beats.py")
    assert set(re.findall(r"beat-\d", output)) == {"beat-1", "beat-2"}
    assert "skipped" in output
    # A run takes its key between its tick and its start.
    runs = re.findall(r"([\d.]+) s  beat-\d  ran at ([\d.]+) s", output)
    assert runs
    for (tick, _), (_, next_start) in pairwise(sorted(runs, key=lambda run: float(run[1]))):
        assert float(next_start) - float(tick) >= 1.49, output


def test_a_fence_refuses_the_write_of_a_frozen_holder(playground):
    output = playground.run("fencing.py")
    assert "its write is refused" in output
    assert output.endswith("Balance: 160\n")


def test_without_the_fence_that_write_loses_a_deposit(playground):
    playground.edit("fencing.py", " AND fence = :fence", "")
    assert playground.run("fencing.py").endswith("Balance: 110\n")


def test_no_update_of_an_account_is_lost(playground):
    output = playground.run("accounts.py")
    assert re.findall(r"(\w+): 100 .* = (\d+)", output) == [("alice", "200"), ("bob", "200")]
    assert "Runs: 16." in output


def test_a_burst_of_changes_gives_one_more_build_with_the_last(playground):
    output = playground.run("rebuild.py")
    assert "Built: revision 1, revision 10\nSkipped for a later call: 8\n" in output


def test_a_flask_task_has_its_context_and_its_lock(playground):
    output = playground.run("with_flask.py")
    assert "First click:  SUCCESS: May of Corner Shop" in output
    assert "Second click: REVOKED: key 'with_flask.export:" in output


def test_django_sends_once_for_many_commits_and_never_for_a_rollback(playground):
    assert playground.run("with_django.py").splitlines() == [
        "Rolled back: HTTP 409, messages on the broker: 0",
        *["Committed:   HTTP 201, messages on the broker: 1"] * 3,
        "Indexed: bread, milk, tea",
        "Indexed: bread, jam, milk, tea",
    ]
