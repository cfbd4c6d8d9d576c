import pytest

from tests.simulation.world import Stage


@pytest.fixture
def stage():
    with Stage().installed() as stage:
        yield stage
