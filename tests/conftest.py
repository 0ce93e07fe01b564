"""Configures Hypothesis and the environment for all tests."""

import atexit
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Tests run in parallel, and OpenMP thread pools are very slow when they oversubscribe the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A developer's ZEROBIT_ variables must not direct the tests to a real catalog.
for name in [name for name in os.environ if name.startswith("ZEROBIT_")]:
    if name not in ("ZEROBIT_DATA", "ZEROBIT_CACHE", "ZEROBIT_CRASH_ROUNDS"):
        del os.environ[name]

os.environ["ZEROBIT_LEARN"] = "false"  # background learning would change predictions during unrelated tests

if "TEST_SESSION_DIRECTORY" not in os.environ:  # xdist workers and subprocesses inherit it
    os.environ["TEST_SESSION_DIRECTORY"] = tempfile.mkdtemp(prefix="zerobit-tests-")
    atexit.register(shutil.rmtree, os.environ["TEST_SESSION_DIRECTORY"], ignore_errors=True)
os.environ.setdefault("ZEROBIT_CACHE", os.environ["TEST_SESSION_DIRECTORY"])


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("ZEROBIT_DATA"):
        pytest.skip("set ZEROBIT_DATA to the directory of real datasets")
    return Path(os.environ["ZEROBIT_DATA"]).resolve()


@pytest.fixture(scope="module")
def fast_tuning():
    """A tiny random network needs more epochs and a far higher learning rate than a pretrained one."""
    pytest.importorskip("sentence_transformers")
    from zerobit.encoders.text import tuning
    from zerobit.training import finetuning

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "TUNING", replace(tuning.TUNING, learning_rate=1e-2, masked_fraction=0))
        patch.setattr(finetuning, "FINETUNING", replace(finetuning.FINETUNING, epoch_count=10))
        yield
