"""What a task of an exclusive workflow costs the store."""

import pytest
from celery import chord

from celery_dlock import exclusive
from tests.support.lab import value


@pytest.mark.server
def test_a_member_of_a_chord_costs_four_requests(lab, name):
    before, echo = len(lab.history("store")), lab.t.echo
    workflow = chord((echo.si(number) for number in range(50)), echo.s())
    assert value(exclusive(workflow, name).delay()) == list(range(50))
    assert len(lab.history("store")) - before < 5 * 50
