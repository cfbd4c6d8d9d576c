"""Consul's key-value store through py-consul. A record is the key ``PREFIX.leases/DIGEST``.

Sessions are not used, because their TTL is at least 10 s and they may last twice as long. So leases
expire by the only other clock that Consul shows: the ``Date`` header of the agent that answers.
"""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import NamedTuple, Protocol
from urllib.parse import quote, unquote, urlsplit

from consul.std import Consul  # type: ignore[import-untyped]

from celery_dlock._values import switch
from celery_dlock.backends._connections import Connections
from celery_dlock.backends._contract import Name
from celery_dlock.backends._record import load_json, load_name
from celery_dlock.backends._swap import Cell, SwapBackend, digest
from celery_dlock.backends._urls import malformed


class _Reply(Protocol):
    code: int
    headers: Mapping[str, str]
    body: str


class _Pair(NamedTuple):
    """A key and its value, as read."""

    key: str
    #: In base64.
    value: str
    modify_index: int
    now: int


class ConsulBackend(SwapBackend):
    _lag = 1000  # The header has whole seconds.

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
        self._arguments = {"connections_timeout": self.timeout, **_parse(url), **options}
        client = self._connect()  # Opens nothing, but refuses a wrong option now.
        # py-consul would prefer the environment's token to the one that it was given.
        token = str(self._arguments.get("token") or client.token or "").strip()
        if not re.fullmatch(r"[!-~]*", token):  # The error from requests would show it.
            raise TypeError("the token has a character that no token has")
        self._headers = {"X-Consul-Token": token} if token else {}
        self._datacenter = [("dc", client.dc)] if client.dc else []
        self._clients = Connections(self._connect, lambda client: client.http.session.close())
        self._clock_trusted = switch("trust_agent_clock", trust_agent_clock)
        self._root = f"{quote(prefix, safe='')}.leases/"

    def _read(self, name: Name) -> Cell | None:
        pairs = self._get(digest(*name))
        return self._unpack(pairs[0], name)[1] if pairs else None

    def _create(self, name: Name) -> None:
        self._commit(name, 0, "cas", Value=_pack(name, ""))

    def _swap(self, name: Name, cell: Cell, text: str, expires: int) -> bool:
        return self._commit(name, cell.version, "cas", Value=_pack(name, text))

    def _delete(self, name: Name, cell: Cell) -> bool:
        # A conditional delete alone would succeed on a key that is gone.
        return self._commit(name, cell.version, "check-index", "delete")

    def _cells(self) -> Iterator[tuple[Name, Cell]]:
        for digit in "0123456789abcdef":  # In parts, to keep each reply small.
            for pair in self._get(digit, ("recurse", "1")):
                with self._damage.skipping():
                    yield self._unpack(pair)

    def _get(self, key: str, *query: tuple[str, str]) -> list[_Pair]:
        self._check_clock()
        path, query = f"/v1/kv/{self._root}{key}", (("consistent", "1"), *query)
        reply = self._request("get", path, HTTPStatus.NOT_FOUND, query)
        if reply.code == HTTPStatus.NOT_FOUND:
            return []
        with self._understood():
            now = int(parsedate_to_datetime(reply.headers["Date"]).timestamp()) * 1000
            found = json.loads(reply.body)
            return [_Pair(x["Key"], x["Value"] or "", x["ModifyIndex"], now) for x in found]

    def _unpack(self, pair: _Pair, name: Name | None = None) -> tuple[Name, Cell]:
        try:
            match load_json(base64.b64decode(pair.value)):
                case [stored_name, str(text)]:
                    index = pair.modify_index
                    return load_name(stored_name), Cell(text, index, pair.now, floor=index)
            raise ValueError("it is not a lease record")
        except ValueError as error:
            raise self._damage.error(name or "a key", f"{error} ({pair.key})") from None

    def _commit(self, name: Name, index: int, *verbs: str, **members: str) -> bool:
        step = {"Key": self._root + digest(*name), "Index": index, **members}
        steps = json.dumps([{"KV": {"Verb": verb, **step}} for verb in verbs])
        reply = self._request("put", "/v1/txn", HTTPStatus.CONFLICT, data=steps)
        if reply.code == HTTPStatus.CONFLICT and "Permission denied" in reply.body:
            raise self.unavailable(f"the token may not write to the keys under {self._root}")
        return reply.code == HTTPStatus.OK

    def _check_clock(self) -> None:
        """Refuse a client agent. It usually runs on the worker's host, and so has its clock."""
        if self._clock_trusted:
            return
        reply = self._request("get", "/v1/agent/self", HTTPStatus.FORBIDDEN)
        if reply.code == HTTPStatus.FORBIDDEN:
            fault = f"the token may not ask whether the agent is a server ({reply.body.strip()})"
            raise self.unavailable(f"{fault}. Give a valid one, with agent:read")
        with self._understood():
            is_server = json.loads(reply.body)["Config"]["Server"]
        if not is_server:
            raise self.unavailable(
                "the agent is no server, so leases would expire by its own host's clock. "
                "Point the URL at the servers, or set the backend option trust_agent_clock"
            )
        self._clock_trusted = True

    def _request(
        self,
        method: str,
        path: str,
        allowed: HTTPStatus,
        query: tuple[tuple[str, str], ...] = (),
        **body: str,
    ) -> _Reply:
        """Return the whole reply. py-consul's own methods would drop its ``Date`` header."""
        try:
            with self._clients.borrow(self.timeout) as client:
                reply: _Reply = getattr(client.http, method)(
                    lambda reply: reply,
                    path,
                    params=[*query, *self._datacenter],
                    headers=self._headers,
                    **body,
                )
        except OSError as error:
            raise self.unavailable(error) from None
        if reply.code not in (HTTPStatus.OK, allowed):
            raise self.unavailable(f"{reply.code} {reply.body.strip()[:200]}")
        return reply

    @contextmanager
    def _understood(self) -> Iterator[None]:
        """Wrap the parsing of a reply, which may be a proxy's error page."""
        try:
            yield
        except (ValueError, TypeError, KeyError):
            raise self.unavailable("the reply is not one of Consul's") from None

    def _connect(self) -> Consul:
        return Consul(**self._arguments)


def _parse(url: str) -> dict[str, object]:
    example = "consul://:token@host:8500"
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port or 8500
    except ValueError:
        raise malformed(url, "its host or its port can't be read", example) from None
    if not host or parts.username or parts.path.strip("/") or parts.query or parts.fragment:
        raise malformed(url, "it takes a token, a host and a port, and nothing else", example)
    host = f"[{host}]" if ":" in host else host
    return {"host": host, "port": port, "token": unquote(parts.password or "")}


def _pack(name: Name, text: str) -> str:
    return base64.b64encode(json.dumps([name, text]).encode()).decode()
