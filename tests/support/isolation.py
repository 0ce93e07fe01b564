"""Runs a command in new network and PID namespaces, with only a loopback interface."""

import shutil
import subprocess

# In a separate PID namespace, no descendant process can outlive the command.
UNSHARE_COMMAND = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]


def prepare_offline_ray_environment(home):
    """Return environment variables that bind Ray to loopback, disable its telemetry and put its token in `home`."""
    # Without this file, Ray queries cloud metadata endpoints to detect its provider, even with telemetry disabled.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "none",  # otherwise Ray sends one report that telemetry is disabled
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this binds Ray to loopback on Linux too
        "RAY_health_check_period_ms": "1000",
        "RAY_health_check_initial_delay_ms": "1000",
    }


def can_isolate():
    return (
        bool(shutil.which("ip") and shutil.which("unshare"))
        and subprocess.run([*UNSHARE_COMMAND, "true"]).returncode == 0
    )


def build_isolated_command(*command):
    return [*UNSHARE_COMMAND, "sh", "-c", 'ip link set lo up && "$@"', "sh", *map(str, command)]
