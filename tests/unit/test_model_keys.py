"""The keys of calls with pydantic models."""

from datetime import date
from uuid import UUID, uuid4

import celery
import pytest
from pydantic import (
    BaseModel,
    Field,
    RootModel,
    SecretBytes,
    SecretStr,
    computed_field,
    field_serializer,
    model_validator,
)

from tests.unit.helpers import define

validates = pytest.mark.skipif(celery.VERSION < (5, 5), reason="Celery has no pydantic=True")


class Login(BaseModel):
    token: SecretStr


class Base(BaseModel):
    id: int = 0


class Derived(Base):
    extra: int


class Hiding(BaseModel):
    logins: dict[str, list[Login]] = {}
    raw: SecretBytes | None = None
    excluded: int = Field(0, exclude=True)
    masked: int = 0
    base: Base = Base()

    @field_serializer("masked")
    def mask(self, _):
        return "***"


@pytest.mark.parametrize(
    "make",
    [
        lambda n: SecretStr(f"hunter{n}"),
        lambda n: Login(token=f"hunter{n}"),
        lambda n: RootModel[list[SecretStr]]([f"hunter{n}"]),
        lambda n: Hiding(logins={"a": [Login(token=f"hunter{n}")]}),
        lambda n: Hiding(raw=bytes([255, n])),
        lambda n: Hiding(excluded=n),
        lambda n: Hiding(masked=n),
        lambda n: Hiding(base=Derived(extra=n)),
    ],
    ids=["bare", "secret", "root", "nested", "bytes", "excluded", "masked", "subclass"],
)
def test_what_a_dump_hides_counts(app, make):
    task = define(app)
    assert task.keys_for(make(1)) == task.keys_for(make(1)) != task.keys_for(make(2))


@pytest.mark.parametrize("lock_key", ["{a.token}", "{a}", lambda a, b: a["token"]])
def test_a_lock_key_tells_secrets_apart_and_shows_none(app, lock_key):
    task = define(app, lock_key=lock_key, on_conflict="queue")
    (one,), (other,) = (task.keys_for(Login(token=x)) for x in ("hunter1", "hunter2"))
    assert one != other
    assert "hunter" not in one


class Twin(BaseModel):
    id: int = 0


def test_under_pickle_a_model_s_class_counts(app):
    task = define(app, serializer="pickle")
    calls = [Base(), Twin(), [Base(), Twin()], [Twin(), Base()], {"id": 0}]
    assert len({task.keys_for(call)[0] for call in calls}) == len(calls)
    assert task.keys_for({"id": 0})[0].endswith(define(app).keys_for({"id": 0})[0][-32:])


class Node(BaseModel):
    children: list["Node"] = []
    parent: object = Field(None, exclude=True)


@pytest.mark.parametrize("options", [{}, {"lock_key": "{a}", "on_conflict": "skip"}])
def test_an_excluded_field_may_point_back_or_have_no_plain_form(app, options):
    def tree():
        root = Node(parent=object())
        root.children.append(Node(parent=root))
        return root

    task = define(app, serializer="pickle", **options)
    assert task.keys_for(tree()) == task.keys_for(tree()) != task.keys_for(Node())


def test_the_order_of_a_set_does_not_count(app):
    tags, task = RootModel[set[int]], define(app)
    assert tags([0, 8]).model_dump(mode="json") != tags([8, 0]).model_dump(mode="json")
    assert task.keys_for(tags([0, 8])) == task.keys_for(tags([8, 0]))


def test_an_ordinary_model_keeps_the_key_of_its_dump(app):
    class Ordinary(BaseModel):
        day: date
        lines: dict[int, tuple[Base, float]]

        @computed_field
        def year(self) -> int:
            return self.day.year

    model, task = Ordinary(day="2030-01-02", lines={1: ({}, 1.5)}), define(app)
    assert task.keys_for(model) == task.keys_for(model.model_dump(mode="json"))


class Order(BaseModel):
    id: int
    note: str | None = None
    tags: list[str] = Field(default_factory=list)


@validates
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bind": True, "autoretry_for": [OSError]},
        {"pydantic_dump_kwargs": {"exclude_unset": True}},
        {"lock_key": "{order.id}:{order.note}", "on_conflict": "queue"},
    ],
)
def test_every_spelling_of_a_validated_model_has_one_key(app, options):
    def ship(self=None, order: Order | None = None): ...

    task = define(app, ship, pydantic=True, **options)
    spellings = [Order(id=1), {"id": 1}, {"id": "1", "unknown": 0}, Order(id=1).model_dump()]
    assert len({task.keys_for(order=order)[0] for order in spellings}) == 1
    assert task.keys_for(order={"id": 1}) != task.keys_for(order={"id": 2})


class Event(BaseModel):
    shop_id: int = Field(alias="shopId")
    id: UUID = Field(default_factory=uuid4)

    @model_validator(mode="before")
    @classmethod
    def unwrap(cls, data, info):
        return data.pop(info.context["envelope"])


@validates
def test_validating_for_a_key_changes_neither_the_argument_nor_the_next_key(app):
    def handle(event: Event):
        return event.shop_id

    options = {"pydantic": True, "pydantic_context": {"envelope": "body"}}
    task, event = define(app, handle, **options), {"body": {"shopId": 7}}
    assert task.keys_for(event) == task.keys_for({"body": {"shopId": "7"}})
    assert task(event) == 7
    keyed = define(app, handle, lock_key="{event[body][shopId]}", on_conflict="skip", **options)
    assert keyed.keys_for({"body": {"shopId": 7}}) == ["7"]
