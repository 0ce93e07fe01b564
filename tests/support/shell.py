"""Runs shell commands, such as the examples in the documentation, in bash."""

import os
import subprocess
import sys
from pathlib import Path


def run_shell(commands, working_directory):
    """Run `commands` with this environment's `zerobit` on PATH, assert that all succeed, and return stdout."""
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", commands],
        cwd=working_directory,
        env={**os.environ, "PATH": search_path, "no_proxy": "127.0.0.1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
