import threading

import pytest

from celery_dlock.backends.suite import BackendSuite, StepSuite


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
