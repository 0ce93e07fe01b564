"""An installed copy runs outside the checkout, in a directory with the user's own app.py and models.py."""

import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile

import httpx
import pytest

from tests.support.paths import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def build_wheel(directory):
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", directory, ROOT], check=True)
    (wheel_path,) = directory.glob("*.whl")
    names = zipfile.ZipFile(wheel_path).namelist()
    assert {"zerobit/py.typed", "zerobit_service/py.typed", "zerobit_service/console/index.html"} <= set(names)
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"zerobit", "zerobit_service"}
    return wheel_path


def install_package(requirement, install_directory):
    subprocess.run(
        [*PIP, "install", "--no-deps", "--no-compile", "--target", install_directory, requirement], check=True
    )
    return install_directory


def read_installed_files(install_directory):
    """Return the content of each installed file by its relative path, without those that record the source."""
    return {
        path.relative_to(install_directory): path.read_bytes()
        for path in install_directory.rglob("*")
        if path.is_file() and path.name not in ("RECORD", "direct_url.json") and "__pycache__" not in path.parts
    }


@pytest.fixture(scope="module")
def wheel_installation(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    return install_package(build_wheel(directory), directory / "site")


def test_package_from_wheel_runs_demo(wheel_installation, tmp_path):
    check_demo(wheel_installation, tmp_path / "project")


def test_package_from_git_equals_the_wheel_or_runs_demo(wheel_installation, tmp_path):
    """The two differ if there are uncommitted changes. Each demo compiles the kernels, so equal files run only once."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("not a git checkout")
    git_installation = install_package(f"git+{ROOT.as_uri()}", tmp_path / "site")
    if read_installed_files(git_installation) != read_installed_files(wheel_installation):
        check_demo(git_installation, tmp_path / "project")


def check_demo(install_directory, project_directory):
    project_directory.mkdir()
    for name in ("app.py", "models.py"):
        (project_directory / name).write_text("raise SystemExit('a module of the user was imported')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (project_directory, install_directory)))}
    options = {"cwd": project_directory, "env": environment, "text": True}
    module_path = subprocess.check_output(
        [sys.executable, "-c", "import zerobit_service as z; print(z.__file__)"], **options
    )
    assert module_path.startswith(str(install_directory))
    with subprocess.Popen(
        [install_directory / "bin" / "zerobit", "demo", "--port", "0"], stdout=subprocess.PIPE, **options
    ) as process:
        try:
            url = next(match[0] for line in process.stdout if (match := re.search(r"http://127\.0\.0\.1:\d+", line)))
            assert "<html" in httpx.get(url, timeout=30).text
            assert httpx.get(f"{url}/v1/items?limit=1").json()["items"]
        finally:
            process.send_signal(signal.SIGINT)
