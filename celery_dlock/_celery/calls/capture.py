"""Catches a message that Celery is about to publish, so that it can be parked instead."""

from contextlib import suppress
from typing import Any

from kombu import Exchange, Producer, compression, serialization
from kombu.entity import maybe_delivery_mode

from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._conditions.base import Outgoing, Parcel
from celery_dlock._core.call import attempt_of
from celery_dlock._core.header import HEADER
from celery_dlock.errors import ConfigurationError

#: Arguments of `Producer.publish` that are no properties of the message.
_NOT_PROPERTIES = (
    *("exchange", "routing_key", "serializer", "compression", "headers", "declare", "expiration"),
    *("retry", "retry_policy", "timeout", "confirm_timeout", "mandatory", "immediate"),
)
_LONGEST_SQS_DELAY = 900
#: The header in which beat names a tick that it may send again. No message leaves with it.
TICK = "dlock_tick"


class Capturing:
    """Stands in for a `Producer`, for one ``apply_async``."""

    def __init__(self, producer: Producer, call: Outgoing) -> None:
        self._producer, self._call, self._intercept = producer, call, call.intercept

    def __getattr__(self, name: str) -> object:
        return getattr(self._producer, name)

    def publish(self, body: object, **options: Any) -> None:
        """The first message is the call's. A ``task-sent`` event may follow."""
        intercept, self._intercept = self._intercept, None
        if intercept:
            policy = options.get("retry_policy") or {}
            for entity in options.get("declare") or ():
                bound = entity(self._producer.channel)  # kombu 5.3 can't retry with an unbound one.
                self._producer.maybe_declare(bound, bool(options.get("retry")), **policy)
            tick = options["headers"].pop(TICK, "")
            parcel = _pack(body, options)._replace(tick=tick)
            is_sqs = self._call.broker.startswith("sqs")
            if intercept(_as_sqs_reads_it(parcel, options) if is_sqs else parcel):
                return
            options["headers"][HEADER] = self._call.header.as_stored()
        self._producer.publish(body, **options)


def _as_sqs_reads_it(parcel: Parcel, options: dict[str, Any]) -> Parcel:
    """A FIFO queue takes no delay, and only a FIFO queue drops duplicates."""
    if parcel.queue.endswith(".fifo") or not parcel.queue:
        parcel = parcel._replace(deduplication_id=str(options.get("MessageDeduplicationId") or ""))
    if not parcel.queue.endswith(".fifo"):
        with suppress(ValueError, TypeError, OverflowError):  # kombu ignores such a value.
            delay = int(options.get("delay_seconds") or options.get("DelaySeconds") or 0)
            parcel = parcel._replace(delay=min(max(delay, 0), _LONGEST_SQS_DELAY))
    return parcel


def _pack(body: object, options: dict[str, Any]) -> Parcel:
    content_type, encoding, data = serialization.dumps(body, options.get("serializer"))
    headers = {**options["headers"], "eta": None}
    if method := options.get("compression"):
        headers["compression"] = compression.compress(b"", method)[1]
    properties = {name: x for name, x in options.items() if name not in _NOT_PROPERTIES}
    properties["delivery_mode"] = maybe_delivery_mode(properties.get("delivery_mode"))
    exchange, routing_key = options.get("exchange") or "", options.get("routing_key") or ""
    name = exchange.name if isinstance(exchange, Exchange) else exchange
    message = StoredMessage(
        body=data.encode(encoding) if isinstance(data, str) else data,
        content_type=content_type,
        content_encoding=encoding,
        headers=headers,
        properties=properties,
        exchange=name,
        exchange_type=exchange.type if isinstance(exchange, Exchange) else "",
        routing_key=routing_key,
        queue="" if name else routing_key,
    )
    try:
        return Parcel(message.pack(), len(message.body), message.queue, attempt_of(headers))
    except ValueError as error:
        raise ConfigurationError(
            f"a header or an option of this call can't be stored: {error}"
        ) from None
