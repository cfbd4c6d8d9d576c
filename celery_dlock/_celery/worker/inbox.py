"""Carries woken messages from any process or thread of a worker to its main process."""

import mmap
import os
import socket
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress

_LARGEST = 300_000
_FLAGS = 4096


class SharedNames:
    """A set that the pool's children see too. It may seem to have names that it has not."""

    def __init__(self) -> None:
        self._flags = mmap.mmap(-1, _FLAGS)

    def replace(self, names: Iterable[str]) -> None:
        flags = bytearray(_FLAGS)
        for name in names:
            flags[_position(name)] = 1
        self._flags[:] = flags

    def __contains__(self, name: object) -> bool:
        return bool(self._flags[_position(str(name))])


class Inbox:
    """Make it before the pool forks. It needs Unix sockets."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        for end, option in (self._reader, socket.SO_RCVBUF), (self._writer, socket.SO_SNDBUF):
            end.setblocking(False)
            end.setsockopt(socket.SOL_SOCKET, option, _LARGEST)
        self._identity = os.fstat(self._writer.fileno())
        self._buffer = memoryview(bytearray(_LARGEST))
        self._queues = SharedNames()
        #: The keys whose waiters are to go through the broker for now.
        self.closed_keys = SharedNames()

    def fileno(self) -> int:
        return self._reader.fileno()

    def open_for(self, queues: Iterable[str]) -> None:
        self._queues.replace(queues)

    def is_open_for(self, queue: str) -> bool:
        """A hint that saves a detour. The main process checks again."""
        return queue in self._queues

    def send(self, data: bytes) -> bool:
        """Never blocks. Returns false if there is no room."""
        with suppress(OSError):
            # An embedded beat closes the files that it inherits, and their numbers are reused.
            ours = os.path.samestat(os.fstat(self._writer.fileno()), self._identity)
            return ours and len(data) <= _LARGEST and bool(self._writer.send(data))
        return False

    def wake_reader(self) -> None:
        self.send(b"\0")

    def receive(self) -> Iterator[bytes]:
        """All that has arrived. For one thread at a time."""
        with suppress(BlockingIOError):
            while True:
                if (size := self._reader.recv_into(self._buffer)) > 1:
                    yield bytes(self._buffer[:size])


def _position(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace")) % _FLAGS
