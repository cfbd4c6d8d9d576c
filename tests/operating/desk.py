"""The command in this process, and the two kinds of lab that it is tried in."""

import json

from celery.bin.base import CLIContext
from click.testing import CliRunner
from kombu.serialization import prepare_accept_content

from celery_dlock import SingletonTask
from celery_dlock._celery.worker.request import LockingRequest
from celery_dlock._cli import dlock
from celery_dlock._core.holders import Caller
from celery_dlock._core.ids import token
from celery_dlock.backends import Claim, Name
from celery_dlock.backends._step import Batch, Put, Step
from tests.support.lab import Lab
from tests.support.tasks import OPTIONS


def invoke(app, *arguments, input=None, status=0, only_stdout=False):
    context = CLIContext(app, no_color=True, workdir=None)
    # With colour on, click strips no escape sequence that we let through.
    result = CliRunner().invoke(
        dlock, arguments, input=input, obj=context, catch_exceptions=False, color=True
    )
    assert result.exit_code == status, result.output
    return result.stdout if only_stdout else result.output


class RedisLab(Lab):
    """For real workers, with one Redis as broker, result backend and store."""

    def __init__(self, folder, server, **config):
        super().__init__(folder, server.url, server.url, **config)


class Desk(Lab):
    """Has no process but this one: its broker is in memory, and the test plays the worker."""

    def __init__(self, folder, **config):
        super().__init__(folder, "memory://", "cache+memory://", **config)
        if config.get("parking", True):
            # No turn may end by itself while a test looks at it.
            options = {**OPTIONS["ordered_late"], "base": SingletonTask, "lock_ttl": 600}
            body = self.t.ordered.run.__func__
            define = self.app.task(name="ordered_long", bind=True, shared=False, **options)
            self.t.ordered_long = define(body)

    def run(self, *arguments, **options):
        return invoke(self.app, *arguments, **options)

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json", only_stdout=True))

    def occupy(self, key, task_id="holder-id", **terms):
        """Take a key as a task elsewhere would, and return the owner."""
        claim = Claim(token(), 600, Caller("their.task", task_id).info(), **terms)
        assert self.backend.acquire(Name(key), claim).fence
        return claim.owner

    def define(self, name, **options):
        """A task that takes any arguments, and returns them."""

        def body(*args, **kwargs):
            return args

        return self.app.task(body, name=name, base=SingletonTask, shared=False, **options)

    def plant(self, name, id, data):
        """Store a row, as another program might have."""
        self.backend.apply(Step([Batch((), [Put(name, id, "", data, 0)])]))

    def work(self, most=None, queue=None, worker=None):
        """Deliver every message that is in the broker, and return their ids."""
        ids = []
        while len(ids) != most and (message := self.take_message(queue)):
            message.accept = prepare_accept_content(self.app.conf.accept_content)
            request = LockingRequest(message, app=self.app, hostname=worker)
            request.execute()
            ids.append(request.id)
        return ids

    def queue_up(self, name, count=1):
        """Park calls behind ``res:NAME``, which must be taken."""
        results = [self.t.queue.delay(name, label) for label in range(count)]
        self.work()
        return results
