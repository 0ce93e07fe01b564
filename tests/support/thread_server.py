"""Serves a catalog over HTTP from a thread of the test process."""

import socket
import threading
from contextlib import contextmanager

import uvicorn

from zerobit_service.api.app import create_app
from zerobit_service.api.server import UVICORN_OPTIONS
from zerobit_service.settings import Settings


@contextmanager
def serve_in_thread(catalog, /, app=None, **settings):
    """Yield the loopback URL of a uvicorn server for `catalog`. This avoids the start-up time of a subprocess."""
    server = uvicorn.Server(uvicorn.Config(app or create_app(catalog, Settings(**settings)), **UVICORN_OPTIONS))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
