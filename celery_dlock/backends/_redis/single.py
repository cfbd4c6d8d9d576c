"""One Redis server. Sentinel and Cluster build on it, and only find the server in another way."""

from collections.abc import Sequence

from celery_dlock.backends._contract import Answer, Claim, Name, Released, Tenure
from celery_dlock.backends._record import milliseconds, tenure
from celery_dlock.backends._redis.base import RedisBase, Renewable
from celery_dlock.backends._redis.errors import FAILURES
from celery_dlock.backends._redis.keys import SCHEDULE
from celery_dlock.backends._redis.options import Options, address_of, one_server, pop_replicas
from celery_dlock.backends._redis.scripts import (
    LEASES,
    RELEASED,
    Call,
    Part,
    Renewal,
    Reply,
    load_report,
)
from celery_dlock.backends._redis.server import Route, Server
from celery_dlock.backends._redis.waitlist import RedisWaitlist
from celery_dlock.backends._urls import scheme_of


class RedisBackend(RedisBase):
    """One primary has all the data of a key, so each operation is one run of a script."""

    #: Set if the options name another server or database than the URL does.
    _actual_url = ""
    _lists_holders = True

    def __init__(self, url: str, prefix: str, *, timeout: object = 2.0, **options: object) -> None:
        super().__init__(url, prefix, timeout=timeout)
        self._route = self._open(url, options)
        self.waitlist = RedisWaitlist(self)

    def __repr__(self) -> str:
        return self._actual_url or super().__repr__()

    def acquire(self, name: Name, claim: Claim, also: str = "") -> Answer:
        owner, ttl, info, limit, hold, tag, replacing, fair = claim
        keys = self._record_and_order(name)
        if also:
            keys += (self._keys.record(Name(name.key, also)),)
        # redis-py packs bytes fastest, and each argument shows in the cost of a lock.
        args: tuple[Part, ...] = (
            b"acquire", owner.encode(), b"%d" % milliseconds(ttl), info.encode(), tag.encode(),
        )  # fmt: skip
        if limit > 1 or hold or replacing:  # Otherwise the script's defaults apply.
            args += (int(fair), limit, milliseconds(hold), replacing)
        elif fair:
            args += (b"1",)
        reply = self._run(name, Call(LEASES, keys, args))
        if isinstance(reply, int):
            return Answer(reply)
        report = load_report(reply)
        return Answer(
            fence=int(report["fence"]) if "fence" in report else None,
            holders=[tenure(lease, report["now"]) for lease in report.get("holders", ())],
            repeated="repeated" in report,
            also=[tenure(lease, report["now"]) for lease in report["also"]],
        )

    def renew(self, leases: Sequence[Renewable], hurry: float) -> Sequence[bool | None]:
        replies = self._run(None, self._renewal(LEASES, leases), min(hurry, self.timeout))
        return self._renewed(leases, replies)

    def release(
        self, name: Name, owner: str, *, keep_hold: bool = True, unless_contested: bool = False
    ) -> Released:
        args = (b"release", owner.encode(), b"%d%d" % (keep_hold, unless_contested))
        keys = (*self._record_and_order(name), self._keys.root(name) + SCHEDULE)
        bits: int = self._run(name, Call(LEASES, keys, args))
        return RELEASED[bits]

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

    def _inspect(self, names: Sequence[Name]) -> list[list[Tenure]]:
        keys = [self._keys.record(name) for name in names]
        report = load_report(self._run(names[0], Call(LEASES, keys, (b"inspect",))))
        return [[tenure(lease, report["now"]) for lease in leases] for leases in report["records"]]

    def _renewed(self, leases: Sequence[Renewable], replies: list[Renewal]) -> list[bool | None]:
        fences = map(self._renewed_fence, (name for name, _, _ in leases), replies)
        return [None if fence is None else bool(fence) for fence in fences]

    def _run(self, about: Name | str | None, call: Call, hurry: float | None = None) -> Reply:
        try:
            return self._route.run(call, hurry)
        except FAILURES as error:
            raise self._failure(error, about) from None

    def _each(
        self, about: Name | str, command: str, keys: Sequence[bytes], *args: Part
    ) -> list[Reply]:
        try:
            return self._route.each(command, keys, *args)
        except FAILURES as error:
            raise self._failure(error, about) from None
