"""Sends requests to Consul's key-value store through py-consul.

Sessions are not used, because their TTL is at least 10 s and they may last twice as long. So leases
expire by the only other clock that Consul shows: the ``Date`` header of the agent that answers.
"""

import base64
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import NamedTuple, Protocol
from urllib.parse import quote, unquote, urlsplit

from consul.std import Consul  # type: ignore[import-untyped]

from celery_dlock._base.values import switch, wrong
from celery_dlock.backends._connections import Connections
from celery_dlock.backends._contract import Backend
from celery_dlock.backends._urls import malformed
from celery_dlock.errors import BackendUnavailable, ConfigurationError

#: How many milliseconds the real time may be ahead of the header, which has whole seconds.
LAG = 1000
#: How many steps a transaction may have, besides the one that `Client.read` adds.
MOST_STEPS = 63

_Query = Sequence[tuple[str, str]]
_CONSISTENT = ("consistent", "1")
#: A key that is never written.
_ABSENT = "absent"


class _Denied(BackendUnavailable):
    """The token may not write."""


class _Reply(Protocol):
    code: int
    headers: Mapping[str, str]
    body: str


class Step(NamedTuple):
    """One operation of a transaction. Keys here are relative to the prefix's own folder."""

    verb: str
    key: str
    value: bytes = b""
    #: The ``ModifyIndex`` that the key must have, or 0 if it must not exist.
    expected: int = 0


class Pair(NamedTuple):
    key: str
    #: Empty in the result of a write.
    value: bytes
    modify_index: int
    create_index: int


class Found(NamedTuple):
    pairs: list[Pair]
    #: The agent's time in milliseconds.
    now: int

    def under(self, prefix: str) -> list[Pair]:
        return [pair for pair in self.pairs if pair.key.startswith(prefix)]


class Client:
    """Its methods raise `BackendUnavailable`."""

    def __init__(self, backend: Backend, arguments: dict[str, object], clock_trusted: bool) -> None:
        self._unavailable, self._timeout = backend.unavailable, backend.timeout
        self._arguments = {"connections_timeout": backend.timeout, **_with_tls(arguments)}
        client = self.connect()  # Opens nothing, but refuses a wrong option now.
        # py-consul would prefer the environment's token to the one that it was given.
        token = str(self._arguments.get("token") or client.token or "").strip()
        if not re.fullmatch(r"[!-~]*", token):  # The error from requests would show it.
            raise TypeError("the token has a character that no token has")
        self._headers = {"X-Consul-Token": token} if token else {}
        self._datacenter = [("dc", client.dc)] if client.dc else []
        self._pool = Connections(self._open, close, (OSError,))
        self._clock_trusted = clock_trusted
        self._may_write = True
        self.root = f"{quote(backend.prefix, safe='')}.leases/"

    def connect(self) -> Consul:
        return Consul(**self._arguments)

    def _open(self) -> Consul:
        """A client whose connection the agent has accepted. It takes only so many from one host."""
        client = self.connect()
        try:
            if (
                client.http.get(lambda x: x.code, "/v1/status/leader")
                == HTTPStatus.TOO_MANY_REQUESTS
            ):
                raise ConnectionRefusedError("the agent takes no more connections from this host")
        except BaseException:
            close(client)
            raise
        return client

    @contextmanager
    def _borrow(self) -> Iterator[Consul]:
        with self._pool.borrow(self._timeout) as borrowed:
            yield borrowed.connection

    def read(self, *prefixes: str) -> Found:
        """The keys that start with any of the prefixes, all as of one moment."""
        # Consul leaves out the keys that a token may not read, as if they did not exist. It does
        # refuse a check, which takes the right to write, and the read of a single key.
        steps = [Step("get-tree", prefix) for prefix in prefixes]
        try:
            found = self.commit([*steps, *[Step("check-not-exists", _ABSENT)] * self._may_write])
        except _Denied:
            self._may_write = False
            found = self.commit(steps)
        if found and not (found.pairs or self._may_write):
            self._check_reading()
        if found is None:
            raise self._unavailable("it refused a read")
        return found

    def commit(self, steps: Sequence[Step]) -> Found | None:
        """Run a transaction. Return ``None`` if it lost a race."""
        self._check_clock()
        data = json.dumps([{"KV": self._encode(step)} for step in steps])
        reply = self._request("put", "/v1/txn", [HTTPStatus.CONFLICT], [_CONSISTENT], data=data)
        if reply.code == HTTPStatus.CONFLICT:
            if "Permission denied" in reply.body:
                fault = f"the token may not write to the keys under {self.root}"
                raise _Denied(str(self._unavailable(fault)))
            return None
        with self._understood():
            now = int(parsedate_to_datetime(reply.headers["Date"]).timestamp()) * 1000
            results = json.loads(reply.body)["Results"] or ()
            return Found([self._decode(**result["KV"]) for result in results], now)

    def keys(self, prefix: str) -> list[str]:
        """The keys that start with the prefix, without their values."""
        query, allowed = [("keys", "1"), _CONSISTENT], [HTTPStatus.NOT_FOUND]
        reply = self._request("get", f"/v1/kv/{self.root}{prefix}", allowed, query)
        with self._understood():
            found = json.loads(reply.body) if reply.code == HTTPStatus.OK else ()
            return [key.removeprefix(self.root) for key in found]

    def watch(self, on: Consul, prefix: str, after: int, seconds: float) -> tuple[list[Pair], int]:
        """Wait until the keys' index has passed ``after``. Return the keys and their index."""
        query = [("recurse", "1"), ("index", str(after)), ("wait", f"{seconds:g}s")]
        reply = self._request(
            "get", f"/v1/kv/{self.root}{prefix}", [HTTPStatus.NOT_FOUND], query, on
        )
        with self._understood():
            found = json.loads(reply.body) if reply.code == HTTPStatus.OK else ()
            return [self._decode(**x) for x in found], int(reply.headers["X-Consul-Index"])

    def _encode(self, step: Step) -> dict[str, object]:
        key, value = self.root + step.key, base64.b64encode(step.value).decode()
        return {"Verb": step.verb, "Key": key, "Value": value, "Index": step.expected}

    def _decode(self, **stored: str) -> Pair:
        key, value = stored["Key"].removeprefix(self.root), base64.b64decode(stored["Value"] or "")
        return Pair(key, value, int(stored["ModifyIndex"]), int(stored["CreateIndex"]))

    def _check_reading(self) -> None:
        path = f"/v1/kv/{self.root}{_ABSENT}"
        reply = self._request("get", path, [HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN])
        if reply.code == HTTPStatus.FORBIDDEN:
            raise self._unavailable(
                f"the token may not read the keys under {self.root} ({reply.body.strip()})"
            )

    def _check_clock(self) -> None:
        """Refuse a client agent. It usually runs on the worker's host, and so has its clock."""
        if self._clock_trusted:
            return
        reply = self._request("get", "/v1/agent/self", [HTTPStatus.FORBIDDEN])
        if reply.code == HTTPStatus.FORBIDDEN:
            fault = f"the token may not ask whether the agent is a server ({reply.body.strip()})"
            raise self._unavailable(f"{fault}. Give a valid one, with agent:read")
        with self._understood():
            is_server = json.loads(reply.body)["Config"]["Server"]
        if not is_server:
            raise self._unavailable(
                "the agent is no server, so leases would expire by its own host's clock. "
                "Point the URL at the servers, or set the backend option trust_agent_clock"
            )
        self._clock_trusted = True

    def _request(
        self,
        method: str,
        path: str,
        allowed: Sequence[HTTPStatus],
        query: _Query = (),
        on: Consul | None = None,
        **body: str,
    ) -> _Reply:
        """Return the whole reply. py-consul's own methods would drop its ``Date`` header."""
        try:
            with nullcontext(on) if on else self._borrow() as client:
                reply: _Reply = getattr(client.http, method)(
                    lambda reply: reply,
                    path,
                    params=[*query, *self._datacenter],
                    headers=self._headers,
                    **body,
                )
        except OSError as error:
            raise self._unavailable(error) from None
        if reply.code not in (HTTPStatus.OK, *allowed):
            raise self._unavailable(f"{reply.code} {reply.body.strip()[:200]}")
        return reply

    @contextmanager
    def _understood(self) -> Iterator[None]:
        """Wrap the parsing of a reply, which may be a proxy's error page."""
        try:
            yield
        except (ValueError, TypeError, KeyError):
            raise self._unavailable("the reply is not one of Consul's") from None


def close(client: Consul) -> None:
    client.http.session.close()


def _with_tls(given: Mapping[str, object]) -> dict[str, object]:
    """Read the options, and Consul's own variables. py-consul takes only "true" for true."""
    verify, cert, variable = given.get("verify"), given.get("cert"), os.environ.get
    if isinstance(verify, str):
        with suppress(ConfigurationError):  # Then it is the path of an authority's certificate.
            verify = switch("verify", verify)
    if not (scheme := given.get("scheme")):
        is_on = switch("CONSUL_HTTP_SSL", variable("CONSUL_HTTP_SSL") or False)
        scheme = "https" if is_on or cert or isinstance(verify, str | os.PathLike) else "http"
    if str(scheme).lower() not in ("http", "https"):
        raise wrong("scheme", scheme, "give 'http' or 'https'")
    if verify is None:
        verify = switch("CONSUL_HTTP_SSL_VERIFY", variable("CONSUL_HTTP_SSL_VERIFY") or True)
    if verify is True:
        verify = variable("CONSUL_CACERT") or variable("CONSUL_CAPATH") or True
    elif isinstance(verify, os.PathLike):  # requests would check against its own authorities.
        verify = os.fspath(verify)
    if not cert and variable("CONSUL_CLIENT_CERT"):
        cert = variable("CONSUL_CLIENT_CERT"), variable("CONSUL_CLIENT_KEY")
    return {**given, "scheme": str(scheme).lower(), "verify": verify, "cert": cert}


def parse(url: str) -> dict[str, object]:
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
