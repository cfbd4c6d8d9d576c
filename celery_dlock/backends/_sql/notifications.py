"""Wake-ups on PostgreSQL, through LISTEN and NOTIFY."""

import selectors
from collections.abc import Callable
from contextlib import ExitStack

import psycopg

from celery_dlock.backends._contract import Backend
from celery_dlock.backends._sql.pg_session import Session
from celery_dlock.backends._wake_ups import Refused


class Subscription:
    def __init__(self, backend: Backend, connect: Callable[[], Session], channel: str) -> None:
        self._backend = backend
        try:
            with ExitStack() as unless_subscribed:
                self._session = session = connect()
                unless_subscribed.callback(session.close)
                if not session.direct:  # LISTEN would stay on a session that others use.
                    raise Refused
                session.connection.execute(f"LISTEN {channel}")
                unless_subscribed.pop_all()
        except psycopg.NotSupportedError:
            raise Refused from None
        except (psycopg.Error, OSError) as error:
            raise backend.unavailable(error) from None

    def read(self, timeout: float) -> list[str]:
        libpq = self._session.connection.pgconn
        try:
            with selectors.DefaultSelector() as selector:
                selector.register(libpq.socket, selectors.EVENT_READ)
                selector.select(timeout)
            libpq.consume_input()
        except (psycopg.Error, OSError) as error:
            raise self._backend.unavailable(error) from None
        return [each.extra.decode() for each in iter(libpq.notifies, None)]

    def close(self) -> None:
        self._session.close()
