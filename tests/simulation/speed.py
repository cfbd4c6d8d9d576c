"""Parsing is most of a run's cost. These pure functions parse each text once."""

import sys
from functools import lru_cache

from celery_dlock._core import holders
from celery_dlock._waitlist import waiter


def shortcuts():
    """Yields (module, name, function) for each place that has imported one of them."""
    infos, parse = lru_cache(4096)(_info_of_text), lru_cache(4096)(waiter.read)
    quicker = {holders.info_of: lambda tenure: infos(tenure.info), waiter.read: parse}
    for name, module in list(sys.modules.items()):
        for slow, quick in quicker.items() if name.startswith(_PACKAGES) else ():
            if vars(module).get(slow.__name__) is slow:
                yield module, slow.__name__, quick


_PACKAGES = ("celery_dlock", "tests.simulation")


def _info_of_text(text, info_of=holders.info_of):
    return info_of(holders.Tenure("", text, "", 0, 0, True, False))
