"""Processes feature rows in chunks, because the features may be a memory map that is larger than RAM."""

from collections.abc import Callable

import numpy as np

from zerobit.common.arrays import as_features

CHUNK_ROW_COUNT = 4096  # bounds memory; not tuned


def map_rows(features: np.ndarray, rows: np.ndarray, transform: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Apply `transform` to float32 `(chunk rows, dims)` chunks of `features[rows]`, and concatenate the results."""
    chunks = np.split(rows, range(CHUNK_ROW_COUNT, len(rows), CHUNK_ROW_COUNT))
    return np.concatenate([transform(as_features(features[chunk])) for chunk in chunks])
