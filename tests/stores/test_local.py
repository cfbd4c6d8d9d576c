import threading

import pytest

from celery_dlock.backends import Name, open_backend
from celery_dlock.backends.suite import BackendSuite, StepSuite
from tests.stores import unreadable


class TestMemory(BackendSuite, StepSuite):
    @pytest.fixture
    def url(self):
        return "memory://"

    @pytest.fixture
    def spawn(self):
        return threading.Thread


class TestSQLite(BackendSuite, StepSuite):
    @pytest.fixture
    def url(self, tmp_path):
        return f"sqlite:///{tmp_path}/locks.db"


@pytest.mark.parametrize("url", ["memory://", "sqlite:///{}/locks.db"])
def test_a_record_that_cannot_be_read_affects_only_its_key(url, tmp_path, caplog):
    backend = open_backend(url.format(tmp_path))
    unreadable.check_every_text(backend, lambda text: unreadable.overwrite(backend, text), caplog)


def test_sqlite_goes_on_past_values_of_the_wrong_type(tmp_path):
    backend = open_backend(f"sqlite:///{tmp_path}/locks.db")
    unreadable.hold_three(backend)
    backend._run(
        "UPDATE dlock_leases SET record = CAST(x'ff' AS TEXT) WHERE digest = :digest",
        unreadable.BAD,
    )
    unreadable.assert_only_that_key_fails(backend)
    backend.waitlist.park(Name("job"), "a", b"", due=60, room=9)
    backend._run("UPDATE dlock_waiters SET data = 'text', place = 'first'")
    assert backend.waitlist.first(Name("job"), 1) == [("a", 0, b"text")]
