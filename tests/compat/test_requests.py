"""What a call costs our store. Their own lock takes one more request at each end."""

from unittest.mock import patch

import pytest

from tests.compat.conftest import open_lab
from tests.operating.desk import Desk

pytestmark = pytest.mark.server


@pytest.mark.parametrize("name", ["once", "singleton"])
def test_a_call_makes_three_requests_to_be_sent_and_four_to_run(own_redis, tmp_path, name):
    with open_lab(tmp_path, own_redis.url) as lab:
        task = getattr(lab.flavours.ours, name)
        backend = task._dlock.store.backend
        task.delay("warm")
        Desk.work(lab)
        with patch.object(backend, "_run", wraps=backend._run) as requests:
            result = task.delay("a", "label")
            assert requests.call_count == 3
            Desk.work(lab)
            assert (result.result, requests.call_count) == ("label", 3 + 4)
        assert not list(backend.scan())
