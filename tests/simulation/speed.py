"""Parsing and hashing are much of a run's cost, so these pure functions do each text once."""

import sys
from functools import lru_cache

from celery_dlock._core import holders, ids
from celery_dlock._keys.maker import KeyMaker
from celery_dlock.backends import Tenure

_PACKAGES = ("celery_dlock", "tests.simulation")
_remembered = lru_cache(4096)


def shortcuts():
    """Yields (owner, name, function) for each place that has one of them."""
    info_of, make_keys = holders.info_of, KeyMaker.__call__
    infos = _remembered(lambda text: info_of(Tenure("", text, "", 0, 0, True, False)))
    keys = _remembered(lambda maker, args: make_keys(maker, args, {}))
    yield KeyMaker, "__call__", lambda maker, args, *_: keys(maker, (args[0], args[1]))
    quicker = {
        info_of: lambda tenure: infos(tenure.info),
        ids.digest: _remembered(ids.digest),
    }
    for name, module in list(sys.modules.items()):
        for slow, quick in quicker.items() if name.startswith(_PACKAGES) else ():
            if vars(module).get(slow.__name__) is slow:
                yield module, slow.__name__, quick
