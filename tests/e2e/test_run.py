"""The ./run script: which interpreter it selects, and what it installs with pip."""

import shutil
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

VERSION = (ROOT / ".python-version").read_text().strip()
# A stub interpreter. `-m venv` creates an environment with a copy of the stub, and commands that echo their arguments.
PYTHON_STUB = """#!/bin/sh
[ "$2" = venv ] || exec echo {version}
[ "$3" = --clear ] && rm -rf "$4" && mkdir -p "$4/bin" && cp "$0" "$4/bin/python"
for name in pip zerobit pytest; do printf '#!/bin/sh\\necho %s "$@"\\n' $name >"$4/bin/$name"; done
chmod +x "$4"/bin/*
"""


@pytest.fixture
def checkout(tmp_path):
    """A copy of the script, with a PATH that has the shell's utilities and no interpreter."""
    for name in ("run", "pyproject.toml", "requirements.lock", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "bin").mkdir()
    for name in ("cat", "chmod", "cksum", "cp", "cut", "dirname", "echo", "mkdir", "rm", "touch", "uname"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return tmp_path


def write_executable(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(script)
    path.chmod(0o755)


def run_script(checkout, *command, **environment_variables):
    environment = {"PATH": str(checkout / "bin"), **environment_variables}
    return subprocess.run([checkout / "run", *command], env=environment, capture_output=True, text=True)


def list_installs(checkout, *command, **environment_variables):
    result = run_script(checkout, *command, **environment_variables)
    assert result.stdout.split() == list(command), result.stderr
    return [" ".join(line.split()[-2:]) for line in result.stderr.splitlines() if line.startswith("pip")]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a separate CPU build")
@pytest.mark.parametrize("has_gpu", [False, True])
def test_installs_only_the_required_extras_once(checkout, has_gpu):
    write_executable(checkout / "bin" / "python3", PYTHON_STUB.format(version=VERSION))
    write_executable(checkout / "bin" / "nvidia-smi", f"#!/bin/sh\nexit {int(not has_gpu)}\n")
    torch_installs = [] if has_gpu else ["https://download.pytorch.org/whl/cpu torch"]
    assert list_installs(checkout, "zerobit", "demo") == [*torch_installs, "--editable ."]
    assert list_installs(checkout, "zerobit", "demo") == []
    expected = [*torch_installs, "--editable .[formats,images,text,postgres]"]
    assert list_installs(checkout, "zerobit", "serve", "--database-url", "x") == expected
    assert list_installs(checkout, "pytest") == [*torch_installs, "--editable .[dev]"]
    assert list_installs(checkout, "zerobit", "train") == []


def test_rebuilds_an_environment_of_another_version(checkout):
    write_executable(checkout / "bin" / "python3", PYTHON_STUB.format(version="3.99"))
    write_executable(checkout / "bin" / f"python{VERSION}", PYTHON_STUB.format(version=VERSION))
    assert list_installs(checkout, "pytest")
    write_executable(checkout / ".venv" / "bin" / "python", PYTHON_STUB.format(version="3.11"))
    assert list_installs(checkout, "pytest")[-1] == "--editable .[dev]"
    assert VERSION in (checkout / ".venv" / "bin" / "python").read_text()


def test_rebuilds_an_environment_without_pip(checkout):
    for path in (checkout / "bin" / "python3", checkout / ".venv" / "bin" / "python"):
        write_executable(path, PYTHON_STUB.format(version=VERSION))
    assert list_installs(checkout, "pytest")[-1] == "--editable .[dev]"


def test_missing_interpreter_is_reported_in_one_line(checkout):
    write_executable(checkout / "bin" / "python3", PYTHON_STUB.format(version="3.99"))
    write_executable(checkout / ".venv" / "bin" / "python", PYTHON_STUB.format(version="3.11"))
    result = run_script(checkout, "pytest")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, f"needs Python {VERSION}" in line) == (1, True)
    assert (checkout / ".venv" / "bin" / "python").exists()
    write_executable(checkout / "custom-python", PYTHON_STUB.format(version=VERSION))
    assert list_installs(checkout, "pytest", PYTHON=str(checkout / "custom-python"))


def test_other_files_name_the_same_python_version():
    assert f'requires-python = ">={VERSION}"' in (ROOT / "pyproject.toml").read_text()
    assert f"BASE=python:{VERSION}-" in (ROOT / "Dockerfile").read_text()
