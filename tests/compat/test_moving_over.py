"""What a program relies on besides `delay`: keys, backends, members and modules."""

import importlib
import json
import pkgutil
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import celery_once.helpers
import celery_singleton
import pytest
import redis
from celery import Celery
from celery.exceptions import NotRegistered

from celery_dlock import compat
from celery_dlock._celery.app import runtime_of
from celery_dlock.compat import AlreadyQueued, QueueOnce, Singleton
from celery_dlock.compat.celery_once.backends import Redis as OnceRedis
from celery_dlock.compat.celery_singleton.backends import BaseBackend, RedisBackend
from tests.compat.conftest import once_on
from tests.compat.test_differences import is_sent
from tests.support.lab import value
from tests.support.servers import Redis, free_port
from tests.support.waiting import until

pytestmark = pytest.mark.server


def echo(name=None, other=None):
    return name


def define(app, base, body=echo, **options):
    return app.task(**{"name": "t", **options}, base=base, shared=False, lazy=False)(body)


def make_app(**conf):
    app = Celery(set_as_current=False)
    app.conf.update(conf)
    return app


class Account:
    def __init__(self, number):
        self.number = number

    def __repr__(self):
        return f"Account {self.number}"


class AccountEncoder(json.JSONEncoder):
    def default(self, o):
        return str(o)


class ClientOnly(OnceRedis):
    def __init__(self, settings):
        self._redis = redis.Redis("127.0.0.1", settings["port"], db=3)


class UrlOnly(RedisBackend):
    def __init__(self, url, port):
        super().__init__(f"redis://127.0.0.1:{port}/3")


class InDict(BaseBackend):
    def __init__(self, url):
        self.locks = {}

    def lock(self, lock, task_id, expiry=None):
        return self.locks.setdefault(lock, task_id) == task_id

    def unlock(self, lock):
        self.locks.pop(lock, None)

    def get(self, lock):
        return self.locks.get(lock)

    def clear(self, key_prefix):
        self.locks.clear()


@pytest.mark.parametrize("library", [celery_once, celery_singleton])
def test_each_of_their_modules_has_a_counterpart(library):
    found = pkgutil.walk_packages(library.__path__, f"{library.__name__}.")
    missing = set()
    for path in (library.__name__, *(module.name for module in found)):
        ours = importlib.import_module(f"celery_dlock.compat.{path}")
        for name, member in vars(importlib.import_module(path)).items():
            own = str(getattr(member, "__module__", "")).startswith(path)
            if own and not hasattr(ours, name):
                missing.add(name)
    assert missing <= {"items_sorted_by_key", "order_dict_to_string"}


def test_neither_library_has_to_be_installed(own_redis):
    program = f"""
import sys
sys.modules["celery_once"] = sys.modules["celery_singleton"] = None
from celery import Celery
from celery_dlock.compat import QueueOnce, Singleton
def nothing(): pass
app = Celery(broker="memory://")
app.conf.ONCE = {once_on(own_redis.url)}
app.conf.singleton_backend_url = {own_redis.url!r}
app.conf.singleton_backend_class = "celery_singleton.backends.redis.RedisBackend"
once = app.task(base=QueueOnce, name="once", once={{"graceful": True}})(nothing)
singleton = app.task(base=Singleton, name="singleton")(nothing)
assert once.delay().id and not once.delay().id and singleton.delay().id == singleton.delay().id
assert once.once_backend.redis.exists("qo_once")
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "argument", ["é", (1, "2"), [1, {"b": {}, "a": [None]}], {"x": {"y": 1}, "w": "{}"}, {1: 2.5}]
)
def test_their_keys_are_spelt_as_they_spell_them(argument):
    def keys(once, singleton):
        app = make_app(task_always_eager=True)
        return [
            define(app, once).get_key([argument], {"other": 1}),
            define(app, singleton, name="s").generate_lock("s", [argument], {"other": 1}),
            define(app, singleton, name="u", unique_on="name").generate_lock("u", [argument, 1]),
        ]

    assert keys(QueueOnce, Singleton) == keys(celery_once.QueueOnce, celery_singleton.Singleton)
    spelt = celery_once.helpers.queue_once_key("t", {"a": argument, "b": 1}, ["a"])
    assert compat.queue_once_key("t", {"a": argument, "b": 1}, ["a"]) == spelt


def test_the_keys_of_leases_never_change():
    class Prefixed(QueueOnce):
        def get_key(self, args=None, kwargs=None):
            return f"shop:{super().get_key(args, kwargs)}"

    keys = [define(make_app(), base).keys_for(7)[0] for base in (QueueOnce, Singleton, Prefixed)]
    digest = "4b7fa29fe5df9d228d4492abc643fabc"
    assert keys == [f"t:{digest}", f"SINGLETONLOCK_t:{digest}", f"shop:t:{digest}"]


@pytest.mark.parametrize("kind", ["QueueOnce", "Singleton"])
def test_old_and_new_senders_turn_each_other_s_duplicates_away(bench, kind):
    names = bench.flavours
    with make_app(broker_url=bench.conf.broker_url, ONCE=bench.conf.ONCE) as other:
        options = {"raise_on_duplicate": True} if kind == "Singleton" else {}
        old = define(other, getattr(names.theirs, kind), **options)
        new = define(bench, getattr(names.ours, kind), **options)
        old.delay("a"), new.delay("b")
        assert not is_sent(names.ours, new, "a")
        assert not is_sent(names.theirs, old, "b")
        new.apply(("a",), throw=True)
        assert is_sent(names.theirs, old, "a")


@pytest.mark.parametrize("task", ["by_name", "raising"])
def test_a_task_id_that_is_used_again_makes_one_run(lab, name, task):
    ours = lab.flavours.ours
    task = getattr(ours, task)
    lab.app.backend.mark_as_done(name, "of an earlier call")
    time.sleep(0.01)  # The store's clock counts milliseconds.

    def send(_):
        return bool(is_sent(ours, task, name, "again", name, task_id=name))

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(send, range(4))) == 1
    lab.seen(name)
    assert not any(map(send, range(4)))


@pytest.mark.parametrize("task", ["by_name", "on_name"])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_task_can_free_its_lock_and_send_itself(lab, name, task, by_name):
    task = getattr(lab.flavours.ours, task)
    send = partial(lab.app.send_task, task.name) if by_name else task.apply_async
    assert value(task.AsyncResult(value(send((name,), {"how": "free and again"})))) == "next"


@pytest.mark.parametrize("base", [QueueOnce, Singleton])
@pytest.mark.parametrize("has_url", [True, False])
def test_a_direct_call_needs_no_store(base, has_url):
    url = f"redis://127.0.0.1:{free_port()}"
    conf = {"ONCE": once_on(url), "singleton_backend_url": url} if has_url else {}
    task = define(make_app(broker_url="amqp://mq.invalid", **conf), base)
    assert (task("a"), task.apply(("b",)).get()) == ("a", "b")


def test_an_eager_task_that_sends_itself_is_turned_away(bench, idle):
    bench.conf.task_always_eager = True
    first = idle.on_name.delay("a", how="again")
    assert first.get() == first.id
    assert isinstance(idle.by_name.delay("a", how="again").result, idle.AlreadyQueued)
    assert idle.unlocked.delay("a", how="again").successful()
    assert idle.by_name.delay("a", "next").get() == "next"


def test_once_s_lock_can_be_acquired_read_and_deleted_by_hand(idle):
    task = idle.once
    backend, key = task.once_backend, task.get_key(("a",))
    backend.raise_or_lock(key, timeout=60)
    assert not is_sent(idle, task, "a")
    backend.clear_lock(key)
    assert is_sent(idle, task, "a")
    assert backend.redis.keys("qo_*") == [key.encode()]
    backend.redis.delete(key)
    assert [bool(is_sent(idle, task, "a")) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("overruled", [False, True])
def test_singleton_s_lock_can_be_acquired_by_hand(own_redis, bench, idle, overruled):
    bench.conf.dlock_backend_url = own_redis.url[:-1] + "4" if overruled else None
    task = idle.singleton
    lock = task.generate_lock(task.name, ["a"])
    assert task.lock_and_run(lock, args=["a"], task_id="mine").id == "mine"
    assert not task.aquire_lock(lock, "another")
    assert task.delay("a").id == task.singleton_backend.get(lock) == "mine"
    task.singleton_backend.clear(task.singleton_config.key_prefix)
    assert task.delay("a").id != "mine"


@pytest.mark.parametrize("base", [QueueOnce, Singleton])
def test_a_backend_that_brings_its_client_has_the_leases_too(own_redis, base):
    app = make_app(
        broker_url="memory://",
        ONCE={"backend": f"{__name__}.ClientOnly", "settings": {"port": own_redis.port}},
        singleton_backend_class=UrlOnly,
        singleton_backend_kwargs={"port": own_redis.port},
    )
    store = redis.Redis("127.0.0.1", own_redis.port, db=3)
    store.flushdb()

    def count_leases():
        return len(store.keys(f"*{task.keys_for()[0]}*"))

    task = define(app, base, count_leases)
    assert task() == 1
    first = task.delay()
    assert (is_sent(compat, task) or first).id == first.id
    assert len(store.keys("qo_*") + store.keys("SINGLETONLOCK_*")) == 1


def test_a_backend_s_sentinel_client_gives_the_store():
    class Guarded(RedisBackend):
        def __init__(self, url):
            sentinel = redis.Sentinel([("a.invalid", 1), ("b.invalid", 2)], password="secret")
            self.redis = sentinel.master_for("main", db=2)

    app = make_app(singleton_backend_class=Guarded)
    define(app, Singleton)
    url, options, _ = runtime_of(app).address()
    assert url == "sentinel://a.invalid:1/2;sentinel://b.invalid:2/2"
    assert (options["master_name"], options["password"]) == ("main", "secret")


def test_a_backend_without_redis_has_their_locks(bench):
    bench.conf.singleton_backend_class = InDict
    task = define(bench, Singleton)
    first = task.delay()
    assert task.delay().id == first.id
    assert list(task.singleton_backend.locks.values()) == [first.id]
    task.apply(task_id=first.id, throw=True)
    assert task.singleton_backend.locks == {}


def test_a_subclass_can_pick_the_arguments(bench, idle):
    class ByInitial(idle.QueueOnce):
        def _get_call_args(self, args, kwargs):
            return {"initial": super()._get_call_args(args, kwargs)["name"][0]}

    task = define(bench, ByInitial, once={"keys": ["initial"]})
    assert [bool(is_sent(idle, task, x)) for x in ("Ann", "Abe", "Bo")] == [True, False, True]


def test_a_subclass_hears_of_each_lock_and_unlock(bench, idle):
    heard = []

    class Told(idle.Singleton):
        def aquire_lock(self, lock, task_id):
            heard.append("lock")
            return super().aquire_lock(lock, task_id)

        def unlock(self, lock):
            heard.append("unlock")
            super().unlock(lock)

    bench.conf.task_always_eager = True
    task = define(bench, Told)
    assert [task.delay("a").get() for _ in range(2)] == ["a", "a"]
    assert heard == ["lock", "unlock"] * 2


def test_a_pickled_object_is_keyed_by_its_text(lab, live, name):
    def send(number):
        return is_sent(live, live.once, name, None, name, Account(number), serializer="pickle")

    sent = [send(number) for number in (1, 1, 2)]
    assert list(map(bool, sent)) == [True, False, True]
    lab.open(name)
    assert value(sent[0]) is None
    until(lambda: send(1))


@pytest.mark.parametrize("encoder", [AccountEncoder, f"{__name__}.AccountEncoder"])
def test_the_json_encoder_says_which_arguments_are_equal(bench, encoder):
    bench.conf.update(singleton_json_encoder_class=encoder, task_serializer="pickle")
    task, id = define(bench, Singleton), uuid.uuid4()
    ids = [task.delay(x).id for x in (Account(1), Account(1), id, str(id))]
    assert ids[0] == ids[1] != ids[2] == ids[3]


@pytest.mark.parametrize(
    ("login", "user", "password"),
    [
        (":p%41ss", "default", "p%41ss"),
        ("ignored:secret", "default", "secret"),
        ("ann:p%41ss", "ann", "pAss"),
    ],
)
def test_the_login_in_once_s_url(login, user, password):
    with Redis() as server:
        server.client.execute_command("ACL", "SETUSER", "default", ">unknown")
        server.client.execute_command("ACL", "SETUSER", user, "on", f">{password}", "~*", "+@all")
        once = once_on(f"redis://{login}@127.0.0.1:{server.port}/0")
        task = define(make_app(broker_url="memory://", ONCE=once), QueueOnce)
        task.delay()
        with pytest.raises(AlreadyQueued):
            task.delay()
        assert task.once_backend.redis.exists("qo_t")


def test_once_default_timeout_is_read(bench):
    bench.conf.ONCE_DEFAULT_TIMEOUT = 90
    assert bench.flavours.ours.once.default_timeout == 90


def test_a_call_that_no_worker_knows_keeps_its_lock_for_a_moment_only(bench):
    task = bench.flavours.ours.singleton
    began, first = time.monotonic(), task.delay("a")
    bench.backend.mark_as_failure(first.id, NotRegistered(task.name))
    until(lambda: task.delay("a").id != first.id)
    assert time.monotonic() - began > 0.9
