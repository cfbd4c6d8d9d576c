"""A TCP proxy on loopback that can cut, delay or silence what passes through it."""

import math
import socket
import threading
import time
from contextlib import suppress

from tests.support.servers import free_port


class Proxy:
    def __init__(self, target_port):
        self.target_port = target_port
        self.port = free_port()
        #: Close every new connection at once.
        self.refusing = False
        #: Pass nothing on, in either direction.
        self.silent = False
        #: Seconds to hold each chunk back.
        self.delay = 0
        #: How many of the next replies to swallow. The requests do reach the server.
        self.replies_to_drop = 0
        #: How many replies each new connection gets before it falls silent.
        self.replies_to_pass = math.inf
        #: Once this is set to a list, it gets (client's port, chunk) for all that clients send.
        self.requests = None
        self._sockets = set()
        self._listener = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Close the connections that are open now."""
        for end in self._sockets.copy():
            _hang_up(end)

    def down(self):
        self.refusing = True
        self.cut()

    def heal(self):
        self.refusing = self.silent = False
        self.delay = self.replies_to_drop = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._listener.close()
        self.down()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        address = ("127.0.0.1", self.target_port)
        with suppress(OSError), client, socket.create_connection(address) as server:
            self._sockets.update((client, server))
            if not self.refusing:
                replies = threading.Thread(target=self._pump, args=(server, client), daemon=True)
                replies.start()
                self._pump(client, server, requests=True)
                replies.join()
            self._sockets.difference_update((client, server))

    def _pump(self, source, sink, requests=False):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _, port = source.getpeername()
            broken = False  # A stream with a hole in it stays silent, as TCP's would.
            allowed = math.inf if requests else self.replies_to_pass
            while chunk := source.recv(1 << 16):
                if requests and self.requests is not None:
                    self.requests.append((port, chunk))
                if not (requests or broken) and self.replies_to_drop > 0:
                    self.replies_to_drop -= 1
                    broken = True
                allowed -= 1
                broken = broken or self.silent or allowed < 0
                if self.delay:
                    time.sleep(self.delay)
                if not broken:
                    sink.sendall(chunk)
        _hang_up(source)
        _hang_up(sink)


def _hang_up(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
