"""Uses one backend from many greenlets and a real thread at once. Arguments: library, URL."""

import sys

if sys.argv[1] == "gevent":
    from gevent import monkey

    monkey.patch_all()
else:
    import eventlet

    eventlet.monkey_patch()

import secrets
from concurrent.futures import ThreadPoolExecutor

from celery_dlock._base.native import WakeUp, start_thread
from celery_dlock.backends import Claim, Name, open_backend

backend = open_backend(sys.argv[2], {"timeout": 20}, secrets.token_hex(4))
backend.acquire(Name("renewed"), Claim("a", 600))
renewals = []
renewed, enough, stopped = WakeUp(), WakeUp(), WakeUp()


def renew():
    while not enough.wait(0.01):
        renewals.extend(backend.renew([(Name("renewed"), "a", 600)], 20))
        renewed.send()
    stopped.send()


def use(key):
    backend.acquire(Name(key), Claim("a", 600))
    return backend.release(Name(key), "a").held


start_thread(renew)
# These waits block the hub, as a body that never yields does.
assert all(renewed.wait(30) for _ in range(3))
with ThreadPoolExecutor(40) as greenlets:
    assert all(greenlets.map(use, map(str, range(40))))
assert all(renewed.wait(30) for _ in range(3))
enough.send()
assert stopped.wait(30)
assert all(renewals)
print("done")
