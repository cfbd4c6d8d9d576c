"""Puts a server at a distance: ``python proxy.py PORT TARGET LEAST MOST``.

It is a process of its own, so that its threads do not compete with those of a client.
"""

import random
import socket
import sys
import threading
import time
from contextlib import suppress


def _pump(source: socket.socket, sink: socket.socket, least: float, most: float) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while chunk := source.recv(1 << 18):
            time.sleep(random.uniform(least, most) / 2)
            sink.sendall(chunk)
    with suppress(OSError):  # After a reset too, or a killed client's transaction stays open.
        sink.shutdown(socket.SHUT_RDWR)


def serve(port: int, target: int, least: float, most: float) -> None:
    """A round trip takes between ``least`` and ``most`` seconds longer."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", target))
            for way in ends, ends[::-1]:
                threading.Thread(target=_pump, args=(*way, least, most), daemon=True).start()


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:3]), *map(float, sys.argv[3:]))
