import gc

import pytest

from tests.support.servers import Redis

pytest.register_assert_rewrite("celery_dlock.backends.suite")


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Keep what earlier files have left out of this one's garbage collections.

    A collection of all that stops every thread for longer than a store's timeout.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def redis_server():
    """Shared, so a test keeps to a prefix of its own and never stops it."""
    with Redis() as server:
        yield server
