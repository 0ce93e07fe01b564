"""Runs a temporary PostgreSQL server on loopback."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest


class TemporaryPostgresServer:
    """A context manager that creates, starts and deletes a cluster. `settings` are extra server options."""

    def __init__(self, settings=""):
        self.settings = settings

    def __enter__(self):
        pg_ctl_path = shutil.which("pg_ctl") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None)
        if not pg_ctl_path:
            pytest.skip("PostgreSQL is not installed")
        self.bin_directory = Path(pg_ctl_path).parent
        self.directory = Path(tempfile.mkdtemp(prefix="zerobit-postgres-"))
        self.user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL does not run as root
        if self.user:
            shutil.chown(self.directory, self.user)
        with socket.create_server(("127.0.0.1", 0)) as probe_socket:
            self.port = probe_socket.getsockname()[1]
        self.database_counter = itertools.count()
        self._run_program("initdb", "--auth=trust", "--username=zerobit", "--encoding=UTF8", "--no-locale", "--no-sync")
        self.start()
        return self

    def _run_program(self, program, *args):
        command = [self.bin_directory / program, "-D", self.directory / "data", *args]
        subprocess.run(command, check=True, capture_output=True, user=self.user, cwd=self.directory)

    def start(self):
        options = f"-c listen_addresses=127.0.0.1 -p {self.port} -k {self.directory} {self.settings}"
        self._run_program("pg_ctl", "-w", "-l", self.directory / "log", "-o", options, "start")

    def crash(self):
        """Stop the server without a shutdown checkpoint."""
        self._run_program("pg_ctl", "-w", "-m", "immediate", "stop")

    def create_database(self):
        """Create an empty database and return its URL."""
        server_url = f"postgresql://zerobit@127.0.0.1:{self.port}"
        name = f"catalog_{next(self.database_counter)}"
        with psycopg.connect(f"{server_url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server_url}/{name}"

    def __exit__(self, *exc_info):
        self.crash()
        shutil.rmtree(self.directory)
