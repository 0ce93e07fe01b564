import os
import subprocess
import sys

import pytest

from tests.support.isolation import build_isolated_command, can_isolate, prepare_offline_ray_environment


def test_sharded_index_matches_local_index_and_recovers_from_node_failure(tmp_path):
    if not can_isolate():
        pytest.skip("a network namespace needs root, unshare and ip")
    command = build_isolated_command(sys.executable, "-m", "tests.app.index.distributed.ray_scenario", tmp_path)
    result = subprocess.run(
        command, env=os.environ | prepare_offline_ray_environment(tmp_path), capture_output=True, text=True, timeout=500
    )
    assert result.returncode == 0, result.stderr[-10_000:]
