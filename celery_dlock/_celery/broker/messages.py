"""A message, byte for byte as it was received, so that it can be sent again with nothing lost."""

import base64
from collections.abc import Mapping
from typing import Any, NamedTuple

from kombu.utils import json

from celery_dlock._celery.broker.source import (
    REDELIVERED,
    REJECTED,
    RETURNS,
    Source,
    earlier_returns,
)
from celery_dlock._celery.internals.revocations import Revocations
from celery_dlock._celery.types import TaskRequest
from celery_dlock._core.header import HEADER

# These belong to one trip. Without "expiration" no broker drops the message in silence: the worker
# that gets it reads the "expires" header, and stores REVOKED. RabbitMQ routes by "CC".
_TRIP_HEADERS = {"redelivered", "x-death", "x-delivery-count", "x-acquired-count", "CC", "BCC"}
_TRIP_HEADER_PREFIXES = ("x-first-death-", "x-last-death-")
_TRIP_PROPERTIES = {
    *("delivery_info", "delivery_tag", "redelivered", "expiration", "body_encoding", "user_id"),
    *("application_headers", "content_type", "content_encoding"),
    *("MessageDeduplicationId", "DelaySeconds", "delay_seconds"),
}
#: The property in which the worker's main process passes a `ReceivedMessage` to the pool. It goes
#: as a plain tuple, which is far quicker to pickle.
RECEIVED = "dlock_received"
#: The field of our header that holds the `Route`.
_ROUTE = "route"


class ReceivedMessage(NamedTuple):
    #: Is in the owner of every lease of this delivery, so the main process can find them.
    token: str
    #: Unix time in the main process, which receives messages in order.
    received: float
    headers: dict[str, Any]
    body: bytes | str
    content_type: str
    content_encoding: str
    source_fields: tuple[Any, ...] = ()
    #: ``None`` if a broker has delivered it. Otherwise see `Woken`.
    handover: bytes | None = None
    #: For a call that will collect others.
    revocations: Revocations | None = None

    @classmethod
    def of(cls, properties: dict[str, Any]) -> "ReceivedMessage":
        return cls(*properties[RECEIVED])

    @property
    def source(self) -> Source:
        return Source(*self.source_fields)


class Route(NamedTuple):
    """How a message first reached its queue. After a wait it comes by the default exchange."""

    exchange: str
    routing_key: str
    queue: str

    @classmethod
    def read(cls, headers: dict[str, Any]) -> "Route | None":
        match headers.get(HEADER):
            case {"route": [str(exchange), str(routing_key), str(queue)]}:
                return cls(exchange, routing_key, queue)
        return None


class StoredMessage(NamedTuple):
    body: bytes
    content_type: str
    content_encoding: str
    headers: dict[str, Any]
    properties: dict[str, Any]
    # Where to publish it: the default exchange and the queue's name, if the queue is known.
    exchange: str
    exchange_type: str
    routing_key: str
    #: The queue that it came from. Release 0.1.0 did not record it for a named exchange.
    queue: str = ""
    #: See `Source`.
    dead_letters: bool = False

    @classmethod
    def of(cls, request: TaskRequest) -> "StoredMessage":
        received = ReceivedMessage.of(request.properties)
        exchange = request.delivery_info.get("exchange") or ""
        routing_key = request.delivery_info.get("routing_key") or ""
        queue = received.source.queue or ("" if exchange else routing_key)
        headers = {
            name: value
            for name, value in received.headers.items()
            if name not in _TRIP_HEADERS and not name.startswith(_TRIP_HEADER_PREFIXES)
        }
        headers |= {"eta": None, HEADER: {}}
        if queue and (exchange, routing_key) != ("", queue):
            headers[HEADER] = {_ROUTE: [exchange, routing_key, queue]}
        if returns := max(received.source.returns, earlier_returns(received.headers)):
            headers[HEADER][RETURNS] = returns
        body = received.body
        if isinstance(body, str):  # py-amqp has decoded it.
            body = body.encode(received.content_encoding or "utf-8")
        return cls(
            body=bytes(body),
            content_type=received.content_type,
            content_encoding=received.content_encoding,
            headers=headers,
            properties=_lasting(request.properties),
            exchange="" if queue else exchange,
            exchange_type="",
            routing_key=queue or routing_key,
            queue=queue,
            dead_letters=received.source.dead_letters,
        )

    @property
    def route(self) -> Route:
        return Route.read(self.headers) or Route(self.exchange, self.routing_key, self.queue)

    def with_header(self, header: Mapping[str, object]) -> "StoredMessage":
        """With another header of ours, but the same route and count of returns."""
        header = {name: value for name, value in header.items() if name != _ROUTE}
        if route := Route.read(self.headers):
            header[_ROUTE] = list(route)
        if returns := earlier_returns(self.headers):
            header[RETURNS] = returns
        return self._replace(headers={**self.headers, HEADER: header})

    def for_queue(self, queue: str) -> "StoredMessage":
        """It forgets its first route too, or a retry would go back to the old queue."""
        header = {name: value for name, value in self.headers[HEADER].items() if name != _ROUTE}
        moved = self._replace(exchange="", exchange_type="", routing_key=queue, queue=queue)
        return moved._replace(headers={**self.headers, HEADER: header})

    def amended(self, **fields: object) -> "StoredMessage":
        return self.with_header({**self.headers[HEADER], **fields})

    def as_redelivered(self) -> "StoredMessage":
        """It may have run since it waited, so its wait begins anew."""
        return self.amended(since=0, **{REDELIVERED: True})

    def as_requeued(self) -> "StoredMessage":
        """Its turn may have become the lease of a body that is still running."""
        return self.as_redelivered().amended(turn="")

    def as_rejected(self) -> "StoredMessage":
        """The worker that gets it rejects it at once."""
        return self.amended(since=0, **{REJECTED: True})

    def pack(self) -> bytes:
        """Raises `ValueError` if JSON can't hold a header or a property."""
        try:
            text = json.dumps({**self._asdict(), "body": base64.b64encode(self.body).decode()})
        except (TypeError, RecursionError) as error:
            raise ValueError(repr(error)) from None
        packed: bytes = text.encode()
        if b'"__type__"' in packed:  # kombu's way to write a type, which a header can resemble.
            self.unpack(packed)
        return packed

    @classmethod
    def unpack(cls, packed: bytes) -> "StoredMessage":
        """Raises `ValueError` if it is damaged."""
        try:
            stored = json.loads(packed)
            message = cls(**{name: stored[name] for name in cls._fields if name in stored})
            return message.amended()._replace(
                body=base64.b64decode(message.body),
                properties=_lasting(message.properties),
                queue="" if message.exchange else message.routing_key,
            )
        except Exception as error:  # kombu runs the decoders that the app has registered.
            raise ValueError(f"the stored message can't be read: {error!r}") from None


def _lasting(properties: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in properties.items() if k not in _TRIP_PROPERTIES and k != RECEIVED}
