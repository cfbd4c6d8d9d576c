"""Publishes stored messages to an app's broker, on connections of its own."""

import struct
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import permutations

from amqp.exceptions import ChannelError, FrameSyntaxError, MessageNacked
from celery import Celery
from kombu import Connection

from celery_dlock._admission.couriers import BrokerUnavailable
from celery_dlock._base.native import Pool
from celery_dlock._celery import internals
from celery_dlock._celery.broker import routing
from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._celery.broker.routing import TIMEOUT
from celery_dlock.backends._urls import redact, scrub

#: The transport options that make another broker of the same address.
_NAMING_OPTIONS = (
    "global_keyprefix",
    "master_name",
    "data_folder_out",
    "queue_name_prefix",
    "region",
)
_LOOPBACK = list(permutations(("//localhost:", "//127.0.0.1:", "//::1:"), 2))
_UNWRITABLE = (TypeError, ValueError, LookupError, AttributeError, struct.error, FrameSyntaxError)
_SQS_REFUSALS = {
    *("AWS.SimpleQueueService.NonExistentQueue", "QueueDoesNotExist", "UndefinedQueueException"),
    *("AccessDenied", "InvalidMessageContents", "InvalidParameterValue", "MissingParameter"),
}
_Send = Callable[[Connection, StoredMessage], None]


class Publisher:
    def __init__(self, app: Celery) -> None:
        self._app = app
        self._idle: Pool[Connection | None] = Pool(lambda: None)
        #: The positions in the failover list, the one that last worked first.
        self._order = list(range(len(self._connection(0).alt) or 1))
        #: One for each address, since workers may list the addresses in different orders.
        self.names = [_name(self._connection(position)) for position in self._order]
        self.broker = self.names[0]
        self.names += [x.replace(a, b) for x in self.names for a, b in _LOOPBACK if a in x]
        self._lowest_is_first = self.broker.startswith(("redis", "sentinel"))

    def tier(self, priority: object) -> int:
        """Lower is more urgent, as this broker ranks a message's priority."""
        level = min(max(priority, 0), 255) if isinstance(priority, int) else 0
        return level if self._lowest_is_first else -level

    def publish(self, message: StoredMessage) -> None:
        """Raises `BrokerUnavailable`, or `ValueError` if the message or its queue is at fault."""
        self._attempt(partial(routing.publish, self._app), message)

    def publish_later(self, message: StoredMessage, seconds: float) -> None:
        """As `publish`, after a delay in the broker. For RabbitMQ only."""
        self._attempt(partial(routing.publish_later, seconds=seconds), message)

    def _attempt(self, send: _Send, message: StoredMessage) -> None:
        if idle := self._idle.borrow():
            began = time.monotonic()
            try:
                return self._send_on(idle, send, message)
            except BrokerUnavailable:
                if time.monotonic() - began >= TIMEOUT:
                    raise
            # A broker closes idle connections. But it may also have taken the message.
            message = message.amended(copied=True)
        return self._send_on(self._connect(), send, message)

    def _send_on(self, connection: Connection, send: _Send, message: StoredMessage) -> None:
        try:
            send(connection, message)
        except Exception as error:
            reason = _discard(connection, error)
            if _is_refusal(error, connection):
                raise ValueError(f"sending to {message.routing_key!r}: {reason}") from None
            raise BrokerUnavailable(f"{self.broker} is unavailable: {reason}") from None
        self._idle.put_back(connection)

    def _connect(self) -> Connection:
        """Try each address once. kombu's own failover may try one twice and another never."""
        order = self._order
        for position in order:
            connection = self._connection(position)
            try:
                connection.ensure_connection(max_retries=0)
                internals.limit_amqp_waits(connection, TIMEOUT)
            except Exception as error:
                reason = _discard(connection, error)
            else:
                self._order = [position, *(other for other in order if other != position)]
                return connection
        raise BrokerUnavailable(f"{self.broker} is unavailable: {reason}")

    def _connection(self, position: int) -> Connection:
        theirs = self._app.conf.broker_transport_options
        boto = {"connect_timeout": TIMEOUT, "read_timeout": TIMEOUT, "retries": {"max_attempts": 0}}
        options = {
            "socket_timeout": theirs.get("socket_timeout") or TIMEOUT,
            "socket_connect_timeout": theirs.get("socket_connect_timeout") or TIMEOUT,
            "client-config": boto | (theirs.get("client-config") or {}),
            # An entry is removed once it is published, so RabbitMQ must confirm that it has it.
            "confirm_publish": True,
        }
        connection = self._app.connection_for_write(
            transport_options=options,
            connect_timeout=self._app.conf.broker_connection_timeout or TIMEOUT,
        )
        if position:
            connection.switch(connection.alt[position])
        return connection


def _name(connection: Connection) -> str:
    info = connection.info()
    host = str(info["hostname"])
    place = f"{redact(host) if '://' in host else host}:{info['port']}"
    options = info["transport_options"]
    extras = "".join(f" {name}={options[name]}" for name in _NAMING_OPTIONS if name in options)
    return f"{info['transport']}://{place}/{str(info['virtual_host']).strip('/')}{extras}"


def _discard(connection: Connection, error: Exception) -> str:
    """Returns the error as text, with no password."""
    with suppress(Exception):
        connection.collect(socket_timeout=0.1)
    return scrub(repr(error), connection.as_uri(include_password=True))


def _is_refusal(error: Exception, connection: Connection) -> bool:
    """Whether the broker would take another message, for another queue."""
    if isinstance(error, _UNWRITABLE):
        return True
    match connection.transport.driver_type:
        case "amqp":
            return isinstance(error, ChannelError | MessageNacked)
        case "sqs":
            return internals.sqs_error_code(error) in _SQS_REFUSALS
    return "WRONGTYPE" in str(error)  # In Redis, the queue's name is taken by something else.
