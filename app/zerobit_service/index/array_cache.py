"""Caches a list of arrays in an `.npz` file. A failure of either function only causes a cache miss."""

import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from zerobit.common.output_files import write_atomically
from zerobit.errors import InvalidInput


def save_arrays(path: Path, arrays: Sequence[np.ndarray]) -> None:
    """Do nothing if the disk is full, or if the directory has been deleted."""
    with suppress(OSError, InvalidInput), write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, *arrays)


def load_arrays(path: Path) -> list[np.ndarray] | None:
    """Return None if the file is missing, or fails the zip format's checksums."""
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), path.open("rb") as file:
        return list(np.lib.npyio.NpzFile(file).values())
    return None
