import re
from datetime import timedelta
from unittest import mock

import pytest

from celery_dlock import ConfigurationError, SingletonTask
from tests.unit.helpers import define

COLLECT = {"unique_on": "a", "on_conflict": "coalesce", "lock_collect": "b"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lock_ttl": 0}, "lock_ttl=0: give seconds"),
        ({"lock_ttl": "soon"}, "lock_ttl='soon'"),
        ({"lock_ttl": True}, "lock_ttl=True"),
        ({"lock_ttl": float("nan")}, "lock_ttl=nan"),
        ({"lock_min_hold": -1}, "lock_min_hold=-1"),
        ({"lock_max_hold": float("inf")}, "lock_max_hold=inf"),
        ({"lock_limit": 1.5, "on_conflict": "retry"}, "lock_limit=1.5: give a whole number"),
        ({"on_conflict": "wait"}, "on_conflict='wait': use one of 'skip'"),
        ({"dedupe_on_send": "maybe"}, "give True or False"),
        ({"unique_on": ["c"]}, "'c' is no parameter. The task has: a, b"),
        ({"unique_on": 1}, "unique_on=1"),
        ({"lock_key": "k:{c}", "on_conflict": "skip"}, "'c' is no parameter"),
        ({"lock_key": "k:{}", "on_conflict": "skip"}, "'' is no parameter"),
        ({"lock_key": "k:{a", "on_conflict": "skip"}, "Write it as"),
        ({"lock_key": "{a!r}", "on_conflict": "skip"}, "!r is not the same"),
        ({"lock_key": [], "on_conflict": "skip"}, "give lock_needs too"),
        ({"lock_key": lambda: "k", "on_conflict": "skip"}, "must take the task's arguments"),
        ({"lock_key": "k"}, "give on_conflict too"),
        ({"lock_limit": 2}, "give on_conflict too"),
        ({"lock_key": "k", "unique_on": [], "on_conflict": "skip"}, "not both"),
        ({"lock_key": ["k", "l"], "on_conflict": "coalesce"}, "one key only"),
        ({"lock_limit": 2, "on_conflict": "coalesce"}, "needs lock_limit=1"),
        ({"lock_limit": 2, "lock_min_hold": 1, "on_conflict": "skip"}, "needs lock_limit=1"),
        ({"dedupe_on_send": True, "on_conflict": "coalesce"}, "does not go with"),
        ({"dedupe_on_send": True, "lock_key": "k", "on_conflict": "skip"}, "does not go with"),
        ({"skip_result": None, "on_conflict": "raise"}, "skips nothing"),
        ({"lock_remember": True}, "lock_remember=True: give seconds"),
        ({"lock_remember": 5, "lock_key": "k", "on_conflict": "queue"}, "Use unique_on"),
        ({"lock_remember": 5, "lock_limit": 2, "on_conflict": "queue"}, "needs lock_limit=1"),
        ({"on_conflict": "cancel", "lock_limit": 2}, "needs lock_limit=1"),
        ({"on_conflict": "cancel", "lock_key": ["k", "l"]}, "one key only"),
        ({"on_conflict": "cancel", "lock_debounce": 1}, 'lock_debounce needs "coalesce"'),
        ({"on_conflict": "cancel", "lock_ordered": True}, 'lock_ordered needs "queue"'),
        ({"on_conflict": "cancel", "dedupe_on_send": True}, "does not go with"),
        ({**COLLECT, "on_conflict": "queue"}, 'lock_collect needs "coalesce"'),
        ({**COLLECT, "on_conflict": "cancel"}, 'lock_collect needs "coalesce"'),
        ({**COLLECT, "lock_collect": "c"}, "'c' is no parameter"),
        ({**COLLECT, "lock_collect": ["b"]}, "the name of one argument"),
        ({**COLLECT, "unique_on": None}, "counts towards the key"),
        ({**COLLECT, "unique_on": None, "lock_key": "k:{b}"}, "counts towards the key"),
        ({**COLLECT, "lock_collect_max": 0}, "lock_collect_max=0: give a whole number"),
        ({**COLLECT, "lock_remember": 5}, "later items would be lost"),
        ({**COLLECT, "lock_ordered": True}, "in order anyway"),
        ({**COLLECT, "skip_result": None}, "skips no call"),
        ({**COLLECT, "lock_needs": lambda a, b: []}, "only the first call's items"),
        ({**COLLECT, "dedupe_on_send": True}, "does not go with"),
        ({"lock_collect_max": 5}, "give lock_collect too"),
        ({"lock_tll": 5}, "Did you mean lock_ttl?"),
        ({"LOCK_KEYS": "k"}, "Did you mean lock_key?"),
        ({"once": {"graceful": True}}, "celery-once"),
        ({"lock_expiry": 5}, "celery-singleton"),
        ({"raise_on_duplicate": True}, "celery-singleton"),
    ],
)
def test_a_wrong_option_is_refused_when_the_task_is_bound(app, options, message):
    with pytest.raises(ConfigurationError, match=f"task billing.run: .*{re.escape(message)}"):
        define(app, name="billing.run", **options)


def test_options_are_read_as_people_write_them(app):
    app.conf.dlock_ttl = " 12.5 "
    task = define(
        app,
        on_conflict=" RETRY",
        lock_limit="3",
        lock_max_wait=timedelta(minutes=1),
        dedupe_on_send="False",
        rate_limit="1/s",
        lock_owner_team="ours",
    )
    read = task._dlock.options
    assert (read.ttl, read.policy.name, read.limit, read.max_wait) == (12.5, "retry", 3, 60)
    assert read.dedupe is False


def test_a_base_class_can_give_some_of_the_options(app):
    class PerAccount(SingletonTask):
        on_conflict = "retry"

    assert define(app, base=PerAccount, lock_key="k:{a}").keys_for(1) == ["k:1"]


def test_a_task_written_as_a_class_is_read_too(app):
    class Charge(SingletonTask):
        name = "charge"
        lock_key = "account:{account}"
        on_conflict = "retry"

        def run(self, account):
            return self.lease.key

    assert app.register_task(Charge())(7) == "account:7"


def test_a_policy_for_one_call_is_checked_as_it_is_sent(app):
    task = define(app, lock_key=["k", "l"], on_conflict="retry")
    for policy in "later", "coalesce":
        with pytest.raises(ConfigurationError, match=f"on_conflict='{policy}'"):
            task.apply_async(on_conflict=policy)


def test_sending_leaves_the_caller_s_headers_alone(app):
    headers = {"beat": True}
    define(app).apply_async(headers=headers)
    assert headers == {"beat": True}


def test_a_task_can_be_mocked(app):
    assert callable(mock.create_autospec(define(app)).delay)
