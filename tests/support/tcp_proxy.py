"""A loopback TCP proxy that drops one response to simulate a network failure."""

import select
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class LossyProxy:
    """Forwards connections to the loopback port of `url`. `self.url` is the same URL with the proxy's port."""

    def __init__(self, url):
        self._upstream_port = urlsplit(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._upstream_port}", f":{self._listener.getsockname()[1]}")
        self._marker = None
        self._trigger = None
        self.dropped_count = 0
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def drop_response_to(self, marker, after=b""):
        """Forward the next request that contains `marker`, and close its connection when the response arrives.

        The request must be on a connection that has sent the bytes `after`.
        """
        self._trigger = after
        self._marker = marker

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay_connection, args=(client,), daemon=True).start()

    def _relay_connection(self, client):
        is_triggered = is_dropping = False
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._upstream_port)) as server:
            for connection in (client, server):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                readable_sockets, _, _ = select.select([client, server], [], [])
                source = readable_sockets[0]
                content = source.recv(1 << 16)
                if not content:
                    return
                if source is server and is_dropping:
                    self.dropped_count += 1
                    return
                if source is client and self._marker:
                    is_triggered |= self._trigger in content
                    if is_triggered and self._marker in content:
                        is_dropping = True
                        self._marker = None
                destination = server if source is client else client
                destination.sendall(content)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
