"""``dlock_key_headers``, the app's own task class, and the options of one call."""

import pytest
from celery import Celery, Task, signals

from celery_dlock import ConfigurationError, SingletonTask, Slots, current_lease
from celery_dlock.compat import QueueOnce
from tests.support.keyed import add_tenant, as_tenant, tenant
from tests.unit.helpers import define


def key_of(a=None):
    return current_lease().key


def under(task, **headers):
    return task.apply((1,), headers=headers).get()


def test_a_call_without_the_headers_keeps_its_key(app):
    task = define(app, key_of, name="shop.rebuild")
    unchanged = "shop.rebuild:274dc0c07e6dcf1f33591abe5712830f"
    assert under(task) == under(task, _schema_name=None, other="x") == unchanged
    assert unchanged != under(task, _schema_name="a") == under(task, _schema_name=b"a")


@pytest.mark.parametrize("setting", [["org", "region"], "region, org", {"org", "region"}])
def test_the_setting_names_the_headers_that_count_whatever_unique_on_says(app, setting):
    app.conf.dlock_key_headers = setting
    task = define(app, key_of, unique_on=[])
    assert len({under(task), under(task, org="a"), under(task, region="a")}) == 3
    assert under(task, _schema_name="a") == under(task)


@pytest.mark.parametrize("setting", [7, b"org", [b"org"], [""], ["group"], {"org": "a"}])
def test_a_wrong_setting_is_refused(app, setting):
    app.conf.dlock_key_headers = setting
    with pytest.raises(ConfigurationError, match="dlock_key_headers="):
        define(app)


@pytest.mark.parametrize(
    ("lock_key", "key"),
    [
        ("account:{a}", "account:1"),
        ("{_schema_name}:{a}", "acme:1"),
        (lambda a, _schema_name: f"{_schema_name}:{a}", "acme:1"),
        (lambda **given: ",".join(given), "a"),
    ],
)
def test_a_lock_key_has_the_header_only_if_it_names_it(app, lock_key, key):
    task = define(app, key_of, lock_key=lock_key, on_conflict="skip")
    assert under(task, _schema_name="acme") == key


@pytest.mark.parametrize(
    "needs", [[Slots("db:{_schema_name}", 2)], lambda _schema_name: Slots(f"db:{_schema_name}", 2)]
)
def test_a_need_may_name_the_header(app, needs):
    task = define(app, lambda: list(current_lease().fences), lock_needs=needs)
    assert "db:acme" in task.apply(headers={"_schema_name": "acme"}).get()


def test_a_call_without_a_message_has_the_headers_of_the_task_that_makes_it(app):
    inner = define(app, key_of)
    outer = define(app, lambda a: {inner(1), inner.apply((1,)).get(), *inner.keys_for(1)})
    assert under(outer, _schema_name="a") == {under(inner, _schema_name="a")} != {inner(1)}


def test_a_function_in_the_setting_gives_the_header_of_a_call_without_a_message(app):
    app.conf.update(dlock_key_headers={"org": tenant.get}, task_always_eager=True)
    task = define(app, key_of)
    with as_tenant("a"):
        keys = {task(1), task.delay(1).get(), *task.keys_for(1)}
    assert keys == {under(task, org="a")} != {task(1)}


def test_a_duplicate_that_is_found_late_pairs_the_signals_and_is_no_child(app):
    task, ended = define(app, dedupe_on_send=True), []

    def after(headers, **_):
        ended.append(headers["id"])

    def parent(self):
        with as_tenant("a"):
            return [task.delay(1).id, task.delay(1).id], [x.id for x in self.request.children]

    signals.before_task_publish.connect(add_tenant)
    signals.after_task_publish.connect(after)
    try:
        (first, second), children = define(app, parent, bind=True).apply().get()
    finally:
        signals.before_task_publish.disconnect(add_tenant)
        signals.after_task_publish.disconnect(after)
    assert children == [first] == [second]
    assert len(ended) == 2


def test_a_base_class_may_add_an_argument_and_put_the_sending_off(app):
    later = []

    class OnCommit(Task):
        def apply_async(self, args=None, kwargs=None, **options):
            send, kwargs = super().apply_async, {"b": tenant.get()}
            later.append(lambda: send(args, kwargs, queue=self.name, **options))

    app.Task = OnCommit
    task = define(app, dedupe_on_send=True)
    for name in "aab":
        with as_tenant(name):
            task.delay(1)
    for send in later:
        send()
    with app.connection() as connection:
        assert connection.SimpleQueue(task.name).qsize() == 2


class InContext(Task):
    acks_late = True
    lock_timeout = "the app's own"

    def __init__(self):
        self.context = "context"

    def __call__(self, *args, **kwargs):
        return self.context, self.run(*args, **kwargs)


class Queued(SingletonTask):
    on_conflict = "queue"


class Other(Task):
    pass


def on_app(task_cls, base):
    with Celery(broker="memory://", task_cls=task_cls, set_as_current=False) as app:
        return app.task(key_of, name="job", base=base, shared=False, lazy=False)


@pytest.mark.parametrize("base", [SingletonTask, Queued])
def test_the_app_s_task_class_still_applies(base):
    task = on_app(InContext, base)
    assert task(1) == task.apply((1,)).get() == ("context", *task.keys_for(1))
    assert task.acks_late


def test_the_app_s_task_class_may_be_locked_itself():
    assert on_app(Queued, SingletonTask).on_conflict == "queue"


@pytest.mark.parametrize("base", [type("Both", (SingletonTask, Other), {}), QueueOnce])
def test_a_base_that_replaces_the_app_s_class_without_a_lock_does_so_with_one(base):
    assert not isinstance(on_app(InContext, base), InContext)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lock_key": "x"}, "give lock_key to the task"),
        ({"lock_tll": 5}, "give lock_ttl to the task"),
        ({"on_confict": "queue"}, "Did you mean on_conflict"),
        ({"ON_CONFLICT": "queue"}, "Did you mean on_conflict"),
        ({"once": {"graceful": True}}, "celery-once's"),
    ],
)
def test_a_call_refuses_an_option_that_would_be_ignored(app, options, message):
    task = define(app)
    for send in task.apply_async, task.apply, task.s().apply_async:
        with pytest.raises(ConfigurationError, match=message):
            send((1,), **options)


def test_a_stamp_may_have_the_name_of_an_option(app):
    signature = define(app, lambda: "ran").s()
    signature.stamp(lock_key="x")
    assert signature.apply().get() == "ran"
