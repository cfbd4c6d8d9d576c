"""Redis Cluster. All keys of a prefix are in one slot, and `SlotRoute` finds its primary."""

from collections.abc import Sequence

from redis.exceptions import TryAgainError

from celery_dlock.backends._contract import Name
from celery_dlock.backends._redis import scripts
from celery_dlock.backends._redis.keys import ClusterKeys
from celery_dlock.backends._redis.old_slots import MaybeOld, OldSlots
from celery_dlock.backends._redis.options import Options, bad_url, each_server
from celery_dlock.backends._redis.single import RedisBackend
from celery_dlock.backends._redis.slots import SlotRoute
from celery_dlock.backends._step import Alone, Extend, Reply, Step
from celery_dlock.backends._stepping import StepBackend
from celery_dlock.errors import BackendUnavailable


class _SlotMoves(BackendUnavailable):
    """Nothing was changed."""


class ClusterBackend(RedisBackend):
    _layout = ClusterKeys

    def __init__(self, url: str, prefix: str, **options: object) -> None:
        super().__init__(url, prefix, **options)
        self.old = self._old_slots = OldSlots(self)

    def purge(self) -> None:
        super().purge()
        self._old_slots.look_for_workers()

    def _apply_soon(self, step: Step, hurry: float) -> Reply:
        try:
            return super()._apply_soon(step, hurry)
        except _SlotMoves:
            if not _only_renews(step):
                raise
        # While a slot moves, a script can have only one key.
        hurry = min(hurry, self.timeout)
        replies = [self._send(Step([batch]), hurry, b"alone", ()) for batch in step.batches]
        return Reply(replies[0].now, [reply.stamps[0] for reply in replies], ())

    def apply_alone(self, alone: Alone, *condition: bytes) -> int | Reply:
        if self._old_slots.in_use:  # An old record may be in another slot.
            return StepBackend.apply_alone(self, alone)
        return super().apply_alone(alone, b"unless old")

    def _step(self, step: Step, hurry: float | None) -> Reply:
        if not self._old_slots.in_use:
            try:
                return self._send(step, hurry, b"unless old", self._shared_keys)
            except MaybeOld as note:
                self._old_slots.consider(note, may_search=hurry is None)
        if self._old_slots.in_use:
            self._old_slots.claim(step, hurry)
        return super()._step(step, hurry)

    def _refusal(self, names: Sequence[Name], reply: scripts.Reply) -> Exception:
        return MaybeOld(*reply[1:]) if reply[0] == b"maybe old" else super()._refusal(names, reply)

    def _failure(self, error: Exception, about: Name | str | None = None) -> BackendUnavailable:
        failure = super()._failure(error, about)
        return _SlotMoves(*failure.args) if isinstance(error, TryAgainError) else failure

    def _open(self, url: str, given: Options) -> SlotRoute:
        seeds = each_server(url, self.timeout, given, port=6379)
        if any(seed.get("db") for seed in seeds):
            raise bad_url(url, "a cluster has only database 0")
        return SlotRoute(seeds, [self._keys.root, *self._keys.json_roots], self.timeout)


def _only_renews(step: Step) -> bool:
    return (
        bool(step.batches)
        and not step.reads
        and all(isinstance(change, Extend) for batch in step.batches for change in batch.changes)
        and all(len(set(Step([batch]).names())) == 1 for batch in step.batches)
    )
