"""Consul's key-value store through py-consul.

The agent's clock shows whole seconds, and the worker's supplies the fraction. All workers agree on
the second, so a lease ends on a whole one: then no worker's clock can end it early.
"""

from celery_dlock._base.values import switch
from celery_dlock.backends._consul.client import LAG, Client, parse
from celery_dlock.backends._consul.nodes import SECOND, ConsulNodes
from celery_dlock.backends._consul.old import ConsulOld
from celery_dlock.backends._nodes.backend import NodeBackend
from celery_dlock.backends._step import Change, Extend, Put, Step, is_list


class ConsulBackend(NodeBackend):
    _lag = LAG
    #: A transaction may have 512 KiB after base64.
    largest_message = 320 * 1024
    most_needs = 10

    def __init__(
        self,
        url: str,
        prefix: str,
        *,
        timeout: object = 2.0,
        trust_agent_clock: object = False,
        **options: object,
    ) -> None:
        super().__init__(url, prefix, timeout=timeout)
        trusted = switch("trust_agent_clock", trust_agent_clock)
        client = Client(self, {**parse(url), **options}, trusted)
        self._open(ConsulNodes(client))
        self.old = ConsulOld(self, client, self._nodes, self._damage, self._convert)

    def _timed(self, step: Step, now: int) -> Step:
        def lasting(micros: int) -> int:
            return -(-micros // SECOND) * SECOND + SECOND - now % SECOND

        def lengthened(change: Change) -> Change:
            match change:
                case Put(name, at=at, base="now") if at > 0 and not is_list(name):
                    return change._replace(at=lasting(at))
                case Extend(micros=micros) if micros > 0:
                    return change._replace(micros=lasting(micros))
            return change

        batches = [x._replace(changes=list(map(lengthened, x.changes))) for x in step.batches]
        return step._replace(batches=batches)
