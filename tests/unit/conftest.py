import secrets

import pytest
from celery import Celery

from celery_dlock._process.runtime import runtime


@pytest.fixture
def app():
    app = Celery("unit", broker="memory://", backend="cache+memory://")
    app.conf.dlock_prefix = secrets.token_hex(4)
    app.finalize()  # So that a task is bound as it is defined.
    yield app
    app.close()  # Or a later test's waiters could be published through it.


@pytest.fixture
def told(monkeypatch):
    """The events of this test."""
    seen = []
    monkeypatch.setattr(runtime.events, "subscribers", [*runtime.events.subscribers, seen.append])
    return seen
