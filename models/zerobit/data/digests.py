"""Computes content digests of training data, which do not depend on where the data is stored."""

import hashlib
import json
from pathlib import Path

import numpy as np

from zerobit.data.class_tables import XLSA_FEATURES_FILE_NAME, XLSA_SPLITS_FILE_NAME
from zerobit.data.dataset import Dataset
from zerobit.encoders.image.image_files import IMAGE_SUFFIXES, walk_files
from zerobit.errors import InvalidInput
from zerobit.io.table_files import list_shard_files

XLSA_FILE_NAMES = (XLSA_SPLITS_FILE_NAME, XLSA_FEATURES_FILE_NAME)
DIGEST_BATCH_SIZE = 4096  # bounds the memory used for a memory-mapped feature matrix


def compute_dataset_digest(dataset: Dataset) -> str:
    """SHA-256 of the features as float32 and of each row's class name, in hex."""
    class_names = (*dataset.class_names, None)  # UNLABELED is index -1
    digest = hashlib.sha256(json.dumps([class_names[label] for label in dataset.labels.tolist()]).encode())
    if dataset.label_matrix is not None:
        digest.update(json.dumps(class_names).encode() + dataset.label_matrix.tobytes())
    for start in range(0, len(dataset.features), DIGEST_BATCH_SIZE):
        digest.update(np.ascontiguousarray(dataset.features[start : start + DIGEST_BATCH_SIZE], np.float32).data)
    return digest.hexdigest()


def compute_path_digest(path: Path) -> str | None:
    """SHA-256 of a file, or of the names and content of the files that `load_dataset` reads in a directory, in hex.

    None if `path` is missing or unreadable, or is a pipe or a device, which is never opened.
    """
    try:
        directory = path.parent if path.name in XLSA_FILE_NAMES else path
        if path.name in XLSA_FILE_NAMES or (path / XLSA_SPLITS_FILE_NAME).exists():
            files = [directory / name for name in XLSA_FILE_NAMES]
        elif path.is_dir():
            image_files = [file for file in walk_files(path) if file.suffix.lower() in IMAGE_SUFFIXES]
            files = image_files or list_shard_files(path)
        else:
            return _compute_file_digest(path) if path.is_file() else None
        digests = {
            file.relative_to(directory).as_posix(): _compute_file_digest(file) for file in files if file.is_file()
        }
    except OSError, InvalidInput:
        return None
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def _compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
