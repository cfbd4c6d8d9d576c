import dataclasses
import enum
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kombu import serialization
from kombu.utils import json as kombu_json

from celery_dlock import ConfigurationError
from celery_dlock._keys.canonical import canonical
from tests.unit.helpers import define

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
KEYED = {"on_conflict": "retry"}


class Colour(str, enum.Enum):
    RED = "red"


class Size(enum.Enum):
    SMALL = 1


class Order(pydantic.BaseModel):
    id: UUID
    note: str = ""


@dataclasses.dataclass
class Point:
    x: int


def nested(leaves, keys=st.text(max_size=3)):  # noqa: B008 (a strategy is immutable)
    def containers(items):
        return (
            st.lists(items, max_size=3)
            | st.tuples(items)
            | st.dictionaries(keys, items, max_size=3)
        )

    return st.recursive(leaves, containers, max_leaves=8)


simple = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text()
simple |= st.binary()
zones = st.sampled_from([None, timezone.utc, ZoneInfo("Europe/Oslo"), ZoneInfo("Asia/Kolkata")])
rich = simple | st.uuids() | st.decimals() | st.dates() | st.times() | st.datetimes(timezones=zones)
rich |= st.integers() | st.just(Colour.RED)
CARRIES = {
    "json": nested(rich, st.text("abc") | st.integers() | st.none()),
    "pickle": nested(rich | st.frozensets(st.text()) | st.timedeltas()),
    "msgpack": nested(simple),
    "yaml": nested(simple),
}


@pytest.mark.parametrize("serializer", CARRIES)
@seeded
@given(data=st.data())
def test_a_value_is_spelt_the_same_after_any_serializer(serializer, data):
    sent = data.draw(CARRIES[serializer])
    kind, encoding, payload = serialization.dumps([sent], serializer)
    (received,) = serialization.loads(payload, kind, encoding, accept=[kind])
    assert canonical(received) == canonical(sent)


def meaning(value):
    """What must tell two values apart, worked out without the code under test."""
    if isinstance(value, list | tuple):
        return [meaning(item) for item in value]
    if isinstance(value, dict):
        return {key: meaning(item) for key, item in value.items()}
    return ("number" if type(value) in (int, float) else type(value), value)


near = st.sampled_from(
    [None, True, False, 0, 1, 1.0, 1.5, "", "1", "0x1", "None", '","', b"", b"1"]
)
near |= st.sampled_from([Decimal(1), Decimal("1.0"), Decimal(10), UUID(int=1), date(2030, 1, 1)])


@seeded
@given(nested(near), nested(near))
@example(["a", "b"], ['a","b'])
@example({"a": 1}, [["a", 1]])
@example(Decimal("1." + "0" * 40 + "1"), Decimal(1))
def test_values_are_spelt_alike_only_if_they_are_equal(one, other):
    assert (canonical(one) == canonical(other)) == (meaning(one) == meaning(other))


def test_derived_keys_never_change(app):
    task = define(app, lambda a=None, b=2, *rest, **more: None, name="shop.rebuild")
    when = datetime(2030, 1, 2, 3, 4, 5, 6, tzinfo=timezone.utc)
    calls = [
        ((), {}),
        ((1,), {}),
        (("é\U0001f512", 1.5, True, None), {"z": {"b": [1], "a": b"\xff"}}),
        (([UUID(int=1), Decimal("-1.50"), when, when.replace(tzinfo=None), when.date()],), {}),
        (([time(1, 2), timedelta(1), {2, 1}, Size.SMALL, Point(1)],), {}),
    ]
    assert [task.keys_for(*args, **kwargs)[0] for args, kwargs in calls] == [
        "shop.rebuild:e3b0c44298fc1c149afbf4c8996fb924",
        "shop.rebuild:274dc0c07e6dcf1f33591abe5712830f",
        "shop.rebuild:7e14f062edc4535af0376530fe8f2d5a",
        "shop.rebuild:e289fd998a9957c30b298e5307949e91",
        "shop.rebuild:e147c4fa10de695e1cc47aa3fa8a4380",
    ]


def test_every_spelling_of_one_call_has_one_key(app):
    task = define(app, lambda self, x, y=(1, 2), z=object(): None, bind=True)  # noqa: B008
    assert task.keys_for(1) == task.keys_for(x=1) == task.keys_for(1, [1, 2]) == task.keys_for(1.0)
    assert len({task.keys_for(x)[0] for x in (1, "1", True, [1])}) == 4
    assert task.keys_for(1, y=(True, 2)) != task.keys_for(1) != task.keys_for(1, stranger=0)


def test_a_new_parameter_changes_no_key(app):
    old = define(app, lambda x: None, name="f").keys_for("secret")
    del app.tasks["f"]
    assert define(app, lambda x, y=0: None, name="f").keys_for("secret") == old
    assert "secret" not in old[0]


@pytest.mark.parametrize("unique_on", ["a", ["a"], ("a",)])
def test_unique_on_picks_arguments(app, unique_on):
    task = define(app, unique_on=unique_on)
    assert task.keys_for(1, object()) == task.keys_for(a=1) != task.keys_for(2)


def test_unique_on_nothing_gives_one_key_for_each_task(app):
    one, other = define(app, unique_on=[]), define(app, unique_on=[])
    assert one.keys_for(1) == one.keys_for(2) != other.keys_for(1)


def test_a_model_has_the_key_of_the_dict_that_the_worker_sees(app):
    order = Order(id=UUID(int=1))
    for options in (
        {},
        {"lock_key": "{a.id}/{a[id]}", **KEYED},
        {"lock_key": lambda a, b: a["id"], **KEYED},
    ):
        task = define(app, **options)
        assert task.keys_for(order) == task.keys_for(order.model_dump(mode="json"))


def test_a_type_that_kombu_was_taught_has_a_key(monkeypatch):
    monkeypatch.setattr(kombu_json, "_encoders", dict(kombu_json._encoders))
    kombu_json.register_type(complex, "complex", str, complex)
    assert canonical(1j) == canonical(1j) != canonical("1j") != canonical(2j)


@pytest.mark.parametrize(
    ("lock_key", "argument", "keys"),
    [
        ("account:{a}", 7, ["account:7"]),
        ("account:{a}:{b}", "{b}", ["account:{b}:2"]),
        ("{a}", Colour.RED, ["red"]),
        ("{a}", Decimal("7.00"), ["7"]),
        ("{a:03d}", 7, ["007"]),
        ("{a[1]}", {"1": "x"}, ["x"]),
        ("{a:%Y}", date(2030, 1, 1), ["2030"]),
        (["k{b}", "k{a}"], 1, ["k1", "k2"]),
        (["k{b}", "k{a}"], 2, ["k2"]),
        (lambda a, b: [f"k{a}", f"k{b}"], 3, ["k2", "k3"]),
        (lambda a, **_: f"k{a}", 1, ["k1"]),
        (lambda x, y: f"k{x}{y}", 1, ["k12"]),
        (staticmethod(lambda *args: f"k{args}"), 1, ["k(1, 2)"]),
    ],
)
def test_lock_key(app, lock_key, argument, keys):
    task = define(app, lock_key=lock_key, **KEYED)
    assert task.keys_for(argument) == task.keys_for(a=argument) == keys


def looped():
    (loop := []).append(loop)
    return loop


@pytest.mark.parametrize(
    ("options", "argument", "message"),
    [
        ({}, object(), "no stable form. Name the others in unique_on"),
        ({}, looped(), "nested more than 100"),
        ({}, {1: 0, "1": 0}, "two keys"),
        ({"lock_key": "{a}", **KEYED}, object(), "no stable form"),
        ({"lock_key": "{a[id]}", **KEYED}, {}, "does not fit"),
        ({"lock_key": "{a}", **KEYED}, "x" * 4097, "limit is 4096"),
        ({"lock_key": lambda a, b: a, **KEYED}, None, "must be a string"),
        ({"lock_key": lambda a, b: a, **KEYED}, [], "gave 0 keys"),
        ({"lock_key": lambda a, b: a, **KEYED}, list(map(str, range(1001))), "gave 1001 keys"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_a_call_with_no_usable_key_is_refused_as_it_is_sent(app, options, argument, message):
    task = define(app, **options)
    with pytest.raises(ConfigurationError, match=f"task {task.name}: .*{message}"):
        task.delay(argument)
