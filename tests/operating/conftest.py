"""`store` and `parking_store` give the settings for each backend that the command is tried on."""

import pytest

from tests.operating.desk import Desk, RedisLab
from tests.support.databases import PostgreSQL


@pytest.fixture
def sqlite_settings(tmp_path):
    return {"dlock_backend_url": f"sqlite:///{tmp_path}/locks.db"}


@pytest.fixture
def redis_settings(redis_server):
    return {"dlock_backend_url": redis_server.url}


@pytest.fixture(scope="package")
def postgresql_server():
    with PostgreSQL() as server:
        yield server


@pytest.fixture
def postgresql_settings(postgresql_server):
    return {"dlock_backend_url": postgresql_server.url}


WITH_WAITLIST = ["sqlite", pytest.param("redis", marks=pytest.mark.server)]
WITHOUT_WAITLIST = []


@pytest.fixture(params=WITH_WAITLIST + WITHOUT_WAITLIST)
def store(request):
    return request.getfixturevalue(f"{request.param}_settings")


@pytest.fixture(params=WITH_WAITLIST)
def parking_store(request):
    return request.getfixturevalue(f"{request.param}_settings")


@pytest.fixture
def desk(tmp_path, store):
    with Desk(tmp_path, parking=False, **store) as desk:
        yield desk


@pytest.fixture
def parking_desk(tmp_path, parking_store):
    with Desk(tmp_path, **parking_store) as desk:
        yield desk


@pytest.fixture
def lab(tmp_path, redis_server):
    with RedisLab(tmp_path, redis_server) as lab:
        yield lab
