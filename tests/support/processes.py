"""Runs the `zerobit` CLI and server as subprocesses, on loopback."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from zerobit_service import Client
from zerobit_service.errors import Unavailable

ZEROBIT_COMMAND = [sys.executable, "-m", "zerobit_service"]


def run_cli(*args, check=True, env=None, **options):
    command = [*ZEROBIT_COMMAND, *map(str, args)]
    result = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, **(env or {})}, timeout=600, **options
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def wait_until(condition, timeout_seconds=60):
    """Poll `condition`, and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} seconds"
        time.sleep(0.02)
    return result


class ServerProcess:
    """`zerobit serve` on a free port. `directory` is None for a catalog in PostgreSQL."""

    def __init__(self, directory, *flags, env=None):
        self._log_file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [*ZEROBIT_COMMAND, "serve", *([directory] if directory else []), "--port", 0, *flags]
        self.process = subprocess.Popen(
            list(map(str, command)), stderr=self._log_file, env={**os.environ, **(env or {})}
        )
        try:
            self.url = wait_until(self._find_url, 240)
        except BaseException:
            self.kill()
            raise

    @property
    def log(self):
        return Path(self._log_file.name).read_text()

    def _find_url(self):
        """Return the URL from the "serving" log record, or a falsy value if it has not been logged yet."""
        assert self.process.poll() is None, self.log
        lines = [line for line in self.log.split("\n")[:-1] if '"message":"serving"' in line]
        return lines and json.loads(lines[0])["url"]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Send SIGTERM and return the exit code."""
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.kill()

    def __enter__(self):
        return self

    def __exit__(self, exception_type, *exc_info):
        if exception_type:
            print(self.log[-5_000:], file=sys.stderr)
        self.stop()


def repeat_until_killed(url, action, catalog_name=None):
    """Call `action(client)` until the server stops answering."""
    with Client(url, catalog=catalog_name, retries=0) as client, suppress(Unavailable):
        while True:
            action(client)
