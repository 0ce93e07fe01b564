"""Reads the chunks of a feature file."""

import numpy as np


def concatenate_chunk_features(reader):
    """Return the `(rows, dims)` features of all chunks of `reader`, a result of `open_features`."""
    return np.concatenate([chunk.features for chunk in reader])
