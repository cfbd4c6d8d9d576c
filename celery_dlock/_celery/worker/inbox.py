"""Carries woken messages from any process or thread of a worker to its main process."""

import mmap
import os
import socket
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress

_LARGEST = 300_000
_FLAGS = 4096


class Inbox:
    """Make it before the pool forks. It needs Unix sockets."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        for end, option in (self._reader, socket.SO_RCVBUF), (self._writer, socket.SO_SNDBUF):
            end.setblocking(False)
            end.setsockopt(socket.SOL_SOCKET, option, _LARGEST)
        self._identity = os.fstat(self._writer.fileno())
        self._buffer = memoryview(bytearray(_LARGEST))
        #: Shared with the children: a flag for each queue that is read, by the hash of its name.
        self._queues = mmap.mmap(-1, _FLAGS)

    def fileno(self) -> int:
        return self._reader.fileno()

    def open_for(self, queues: Iterable[str]) -> None:
        flags = bytearray(_FLAGS)
        for queue in queues:
            flags[_position(queue)] = 1
        self._queues[:] = flags

    def is_open_for(self, queue: str) -> bool:
        """A hint that saves a detour. The main process checks again."""
        return bool(self._queues[_position(queue)])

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


def _position(queue: str) -> int:
    return zlib.crc32(queue.encode(errors="replace")) % _FLAGS
