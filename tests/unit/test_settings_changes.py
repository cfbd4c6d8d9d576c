"""A store is found once, and again after any change of the settings."""

import subprocess
import sys
from types import ModuleType, SimpleNamespace

import pytest
from celery import Celery

from celery_dlock._celery import app as module
from celery_dlock._celery.app import runtime_of

ONE, TWO = "redis://127.0.0.1:1/1", "redis://127.0.0.1:1/2"


@pytest.fixture
def app():
    with Celery(set_as_current=False) as app:
        yield app


def store(app):
    return runtime_of(app).store()


def as_module():
    (source := ModuleType("settings")).broker_url = ONE
    return source, source


def as_instance():
    return (source := SimpleNamespace(broker_url=ONE)), source


def as_subclass():
    base = type("Base", (), {"broker_url": ONE})
    return type("Settings", (base,), {}), base


def as_property():
    hidden = SimpleNamespace(broker_url=ONE)
    return type("Settings", (), {"broker_url": property(lambda _: hidden.broker_url)})(), hidden


@pytest.mark.parametrize("make", [as_module, as_instance, as_subclass, as_property])
def test_a_change_in_the_source_is_seen(app, make, monkeypatch):
    source, holder = make()
    app.config_from_object(source)
    assert repr(store(app).backend) == ONE
    if make is not as_property:
        with monkeypatch.context() as patch:
            patch.setattr(module, "address_of", None)
            assert repr(store(app).backend) == ONE
    holder.broker_url = TWO
    assert repr(store(app).backend) == TWO


@pytest.mark.parametrize(
    "change",
    [
        lambda app, _: app.conf.update(dlock_prefix="other"),
        lambda app, _: app.conf.dlock_backend_options.update(timeout=9),
        lambda app, _: app.add_defaults({"dlock_backend_url": TWO}),
        lambda app, _: app.config_from_object({"dlock_backend_url": TWO}),
        lambda _, monkeypatch: monkeypatch.setenv("CELERY_BROKER_URL", TWO),
    ],
    ids=["set", "in place", "defaults", "another source", "environment"],
)
def test_any_other_change_is_seen(app, change, monkeypatch):
    app.config_from_object({"broker_url": ONE, "dlock_backend_options": {"timeout": 1}})
    before = store(app)
    change(app, monkeypatch)
    assert store(app) is not before


DJANGO = f"""
from celery import Celery
from django.conf import settings
from django.test import override_settings
from celery_dlock import Lock
from celery_dlock._celery import app as module

settings.configure(CELERY_BROKER_URL={ONE!r})
app = Celery()
app.config_from_object("django.conf:settings", namespace="CELERY")

def show():
    for backend in None, None, None, "memory://":
        found = Lock("k", backend=backend)._store().backend
    original, module.address_of = module.address_of, None
    print(Lock("k")._store().backend, found.prefix)
    module.address_of = original

show()
with override_settings(CELERY_DLOCK_PREFIX="other"):
    show()
    settings.CELERY_DLOCK_BACKEND_URL = {TWO!r}
    show()
show()
"""


def test_djangos_override_settings_is_seen():
    shown = subprocess.check_output([sys.executable, "-c", DJANGO], text=True).split()
    assert shown == [ONE, "dlock", ONE, "other", TWO, "other", ONE, "dlock"]
