"""What every store must do when its server stops answering, at any step of a new connection."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.errors import BackendUnavailable
from tests.support.proxy import Proxy

#: Enough replies for a greeting, a TLS handshake and a login.
STEPS = 8
TIMEOUT = 0.5
#: Under every client's own default, the shortest of which is redis-py's 5 s.
PROMPTLY = 4.5


def check_each_step(url, options, port):
    def call(replies):
        with Proxy(port) as proxy:
            proxy.replies_to_pass = replies
            through = url.replace(f":{port}", f":{proxy.port}")
            backend = open_backend(through, {**options, "timeout": TIMEOUT}, f"silence{replies}")
            started, answer = time.monotonic(), None
            with suppress(BackendUnavailable):
                answer = backend.acquire(Name("job"), Claim("a", 1))
            return answer, time.monotonic() - started

    with ThreadPoolExecutor(STEPS) as threads:
        answers, waits = zip(*threads.map(call, range(STEPS)), strict=True)
    assert answers[:2] == (None, None)
    assert max(waits) < PROMPTLY
