"""Catches a message that Celery is about to publish, so that it can be parked instead."""

from collections.abc import Callable
from typing import Any

from kombu import Exchange, Producer, compression, serialization
from kombu.entity import maybe_delivery_mode

from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._conditions.base import Parcel
from celery_dlock._core.call import attempt_of
from celery_dlock.errors import ConfigurationError

#: Arguments of `Producer.publish` that are no properties of the message.
_NOT_PROPERTIES = (
    *("exchange", "routing_key", "serializer", "compression", "headers", "declare", "expiration"),
    *("retry", "retry_policy", "timeout", "confirm_timeout", "mandatory", "immediate"),
)


class Capturing:
    """Stands in for a `Producer`, for one ``apply_async``."""

    def __init__(self, producer: Producer, intercept: Callable[[Parcel], bool]) -> None:
        self._producer = producer
        self._intercept: Callable[[Parcel], bool] | None = intercept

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
            if intercept(_pack(body, options)):
                return
        self._producer.publish(body, **options)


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
