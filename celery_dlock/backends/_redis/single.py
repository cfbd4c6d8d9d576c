"""One Redis server. Sentinel and Cluster build on it, and only find the server in another way."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import lru_cache, partial

import redis

from celery_dlock.backends._contract import Name
from celery_dlock.backends._redis import scripts
from celery_dlock.backends._redis.base import RedisBase, read_info
from celery_dlock.backends._redis.channel import subscribe
from celery_dlock.backends._redis.encoding import SHORT, decode, encode
from celery_dlock.backends._redis.errors import FAILURES
from celery_dlock.backends._redis.keys import ranges_of
from celery_dlock.backends._redis.old import RedisOldData, old_record
from celery_dlock.backends._redis.options import Options, address_of, one_server, pop_replicas
from celery_dlock.backends._redis.scripts import STEP, UPKEEP, Call, Part
from celery_dlock.backends._redis.server import Route, Server
from celery_dlock.backends._step import Alone, Batch, Delete, Notify, Reply, Step, is_index, is_list
from celery_dlock.backends._stepping import StepBackend
from celery_dlock.backends._urls import scheme_of
from celery_dlock.backends._wake_ups import Sleep, WakeUps

_NAMES_PER_REQUEST = 500


class RedisBackend(RedisBase, StepBackend):
    """One primary has all the data, so a step is one run of a script."""

    wake_ups = True
    #: Set if the options name another server or database than the URL does.
    _actual_url = ""

    def __init__(self, url: str, prefix: str, *, timeout: object = 2.0, **options: object) -> None:
        super().__init__(url, prefix, timeout=timeout)
        root = self._keys.root
        self._route = self._open(url, options)
        self._shared_keys = (root, root + b"stamp")
        # A release needs the same keys as the acquire before it.
        self._key_of = lru_cache(maxsize=256)(self._keys.of)
        self._wake_ups = WakeUps(partial(subscribe, self, self._route, root + b"wake-ups"))
        self.old = RedisOldData(self)

    def __repr__(self) -> str:
        return self._actual_url or super().__repr__()

    def names(self, families: Collection[str] | None = None) -> Iterator[tuple[Name, int]]:
        for member, load in self._listed(ranges_of(families)):
            for name in self._decode_names([member.partition(b":")[2]]):
                if isinstance(load, int) and not is_index(name):
                    yield name, load
                elif isinstance(load, bytes) and load:
                    self._damage.log(self._damage.error(name, load.decode()))

    def listen(self, id: str) -> AbstractContextManager[Sleep]:
        return self._wake_ups.listen(id)

    def purge(self) -> None:
        while self._run("the set of records", Call(UPKEEP, self._shared_keys, [b"purge"])):
            pass

    def refusals(self, *, parking: bool) -> list[str]:
        if not parking:
            return []
        try:
            primary = self._route.primary(self._keys.root)
            info = read_info(primary)
            keeps_nothing = self._keeps_nothing(primary, info)
        except FAILURES as error:
            raise self._failure(error) from None
        refusals = []
        if (policy := info.get("maxmemory_policy", "")).startswith(self._evicting):
            refusals.append(
                f"Redis at {primary.address} may evict waiting calls (maxmemory-policy is "
                f"{policy}). Set it to noeviction, or to a policy that starts with volatile-."
            )
        if keeps_nothing:
            refusals.append(
                f"Redis at {primary.address} would lose all waiting calls in a restart, since it "
                "has no append-only file, snapshot or replica. Set appendonly yes."
            )
        return refusals

    def _keeps_nothing(self, primary: Server, info: dict[str, str]) -> bool:
        if (info.get("aof_enabled"), info.get("connected_slaves")) != ("0", "0"):
            return False
        if len(self._servers(replicas=True)) > len(self._servers(replicas=False)):
            return False  # A replica is only away, as after a failover.
        try:
            setting = primary.command("CONFIG", "GET", "save")
        except redis.ResponseError:
            return False  # INFO does not tell of snapshots, and hosted servers refuse CONFIG.
        return setting in ([b"save", b""], {b"save": b""})

    def apply_alone(self, alone: Alone, *condition: bytes) -> int | Reply:
        name, id, owner, others, data, micros = alone
        if len(data) > SHORT or not others:
            return super().apply_alone(alone)
        keys = [self._key_of(name), *map(self._key_of, others), *self._shared_keys]
        args: Sequence[Part] = (b"Delete", id, owner)
        if micros or condition:
            args = (b"Put" if micros else b"Delete", id, owner, data, micros, *condition)
        reply = self._run(name, Call(STEP, keys, args, _always if micros else None))
        if isinstance(reply, int):
            return reply
        with suppress(ValueError):
            if reply[0][:1].isdigit():
                return (decoded := decode(alone.step, reply)).stamps[0] or decoded
        return super().apply_alone(alone)  # Nothing has changed, and this tells why.

    def _apply(self, step: Step) -> Reply:
        return self._step(step, None)

    def _apply_soon(self, step: Step, hurry: float) -> Reply:
        return self._step(step, min(hurry, self.timeout))

    def _step(self, step: Step, hurry: float | None) -> Reply:
        return self._send(step, hurry, b"step", self._shared_keys)

    def _send(
        self, step: Step, hurry: float | None, operation: bytes, shared_keys: Sequence[bytes]
    ) -> Reply:
        names, args = encode(step)
        keys = [*map(self._key_of, names), *shared_keys]
        call = Call(STEP, keys, [operation, *args], partial(_needs_replicas, step))
        about = names[0] if len(names) == 1 else None
        while (reply := self._run(about, call, hurry)) == [b"again"]:
            pass  # It has only deleted some of many ended rows.
        if reply[0][:1].isdigit():
            try:
                return decode(step, reply)
            except ValueError:
                raise self._damage.error(about or step.reads[0].name, "a row is damaged") from None
        raise self._refusal(names, reply)

    def _refusal(self, names: Sequence[Name], reply: scripts.Reply) -> Exception:
        """Why the script has changed nothing."""
        kind, index, text, *now = reply
        name = names[index - 1]
        if kind == b"damaged":
            return self._damage.error(name, text.decode())
        if is_list(name) or self._keys.of(name) != self._keys.json_record(name):
            return self._damage.error(name, "it has the wrong Redis type")
        return old_record(name, text, now[0] // 1000)

    def _listed(self, ranges: list[tuple[bytes, bytes]]) -> Iterator[tuple[bytes, int | bytes]]:
        bounds = [bound for each in ranges for bound in each]
        while bounds:
            args: list[Part] = [b"names", _NAMES_PER_REQUEST, *bounds]
            finished, page = self._run("the set of names", Call(UPKEEP, self._shared_keys, args))
            yield from page
            if bounds := bounds[2 * finished :]:
                bounds[0] = b"(" + page[-1][0]

    def _open(self, url: str, given: Options) -> Route:
        options = one_server(url, self.timeout, given)
        if given.keys() & {"host", "port", "db"} and "path" not in options:
            self._actual_url = f"{scheme_of(url)}://{address_of(options)}/{options.get('db', 0)}"
        replicas = pop_replicas(options)
        return Server(options, replicas)

    def _servers(self, *, replicas: bool) -> list[Server]:
        try:
            return self._route.servers(replicas=replicas)
        except FAILURES as error:
            raise self._failure(error) from None

    def _run(
        self, about: Name | str | None, call: Call, hurry: float | None = None
    ) -> scripts.Reply:
        try:
            return self._route.run(call, hurry)
        except FAILURES as error:
            raise self._failure(error, about) from None

    def _each(
        self, about: Name | str, command: str, keys: Sequence[bytes], *args: Part
    ) -> list[scripts.Reply]:
        try:
            return self._route.each(command, keys, *args)
        except FAILURES as error:
            raise self._failure(error, about) from None


def _always(reply: scripts.Reply) -> bool:
    return True


def _needs_replicas(step: Step, reply: scripts.Reply) -> bool:
    """A step that has only deleted does not.

    One that has changed nothing may, since it may repeat a step that the replicas lack.
    """
    if not reply[0][:1].isdigit():
        return False
    stamps = reply[0].partition(b"\xff")[0].split()[1:]
    applied = [x for x, stamp in zip(step.batches, stamps, strict=True) if int(stamp) and x.changes]
    return any(map(_stores, applied or step.batches))


def _stores(batch: Batch) -> bool:
    return not all(isinstance(change, Delete | Notify) for change in batch.changes)
