"""Default models of the real datasets, trained once in a test session and shared by its xdist workers."""

import os
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock

import zerobit


@cache
def load_and_train(path):
    dataset = zerobit.load_dataset(path)
    model_path = Path(os.environ["TEST_SESSION_DIRECTORY"], f"{path.stem}.zb")
    with FileLock(model_path.with_suffix(".lock")):
        if not model_path.exists():
            zerobit.train(dataset).save(model_path)
    return zerobit.Model.load(model_path), dataset


def mark_extended(*values):
    """Return the parameters `values` as a case that only `pytest -m extended` runs."""
    return pytest.param(*values, marks=pytest.mark.extended)
