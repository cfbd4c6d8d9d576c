import sqlite3
import threading
from contextlib import closing

import pytest

from celery_dlock.backends import open_backend
from celery_dlock.backends.suite import BackendSuite, StepSuite
from tests.stores import tables, unreadable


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


class TestSQLiteTables(tables.Suite):
    @pytest.fixture
    def url(self, tmp_path):
        return f"sqlite:///{tmp_path}/locks.db"

    @pytest.fixture
    def run(self, tmp_path):
        def run(*statements):
            with closing(sqlite3.connect(tmp_path / "locks.db", isolation_level=None)) as database:
                return [database.execute(each).fetchall() for each in statements][-1]

        return run

    @pytest.mark.parametrize(
        "damage",
        ["dlock_leases SET record = CAST(x'ff' AS TEXT)", "dlock_rows SET at = 'never'"],
    )
    def test_a_value_of_the_wrong_type_affects_only_its_key(self, url, run, damage):
        unreadable.hold_three(backend := open_backend(url))
        run(f"UPDATE {damage} WHERE {tables.of(backend, unreadable.BAD)}")
        unreadable.assert_only_that_key_fails(backend)
