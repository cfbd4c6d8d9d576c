"""Steps that the tests of stores often need."""

from celery_dlock.backends._contract import UNLIMITED
from celery_dlock.backends._step import Batch, Put, Read, Step


def change(backend, *changes):
    return backend.apply(Step([Batch((), changes)])).stamps[0]


def park(backend, name, id="a", data=""):
    return change(backend, Put(name, id, "", data, 0, "stamp"))


def rows(backend, name):
    return list(backend.apply(Step(reads=[Read(name, count=UNLIMITED)])).found[0].rows)
