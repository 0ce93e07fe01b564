"""Recognises feature vectors by a 256-bit SimHash, also after a backbone has rounded them differently.

Texts are recognised by an exact hash, because a fine-tuned backbone gives different texts nearly equal features.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from zerobit.common.batching import map_rows

SKETCH_BITS = 256
MAX_SKETCH_DISTANCE = 10  # a cosine of about 0.993 between standardised features, which allows for bfloat16
DIMS_PER_DISTANCE_BIT = 16  # distinct rows of few dimensions can be that close, so their distance limit is lower
MAX_STATISTICS_ROWS = 4_096  # bounds time


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    """Return a uint64 hash of each text, ignoring case and whitespace."""
    return np.array([xxhash.xxh3_64_intdigest("".join(text.casefold().split()).encode()) for text in texts], np.uint64)


@dataclass(frozen=True, eq=False)
class FeatureSketches:
    """A set of rows that answers membership queries. `mean` and `scale`, both `(dims,)`, standardise the features."""

    mean: np.ndarray
    scale: np.ndarray
    sketches: np.ndarray  # uint32 (rows, 8)

    @classmethod
    def from_reference(cls, features: np.ndarray, rows: np.ndarray) -> FeatureSketches:
        """Return an empty set that standardises by the mean and the deviation of `features[rows]`."""
        sample = np.asarray(features[rows[:: len(rows) // MAX_STATISTICS_ROWS + 1]], np.float64)
        deviations = sample.std(axis=0)
        scale = deviations + 0.01 * deviations.mean() + 1e-12  # so that a constant column's rounding has no weight
        return cls(sample.mean(axis=0).astype(np.float32), scale.astype(np.float32), np.empty((0, 8), np.uint32))

    def replace_rows(self, features: np.ndarray, rows: np.ndarray | None = None) -> FeatureSketches:
        """Return the set of `features[rows]`, or of all `features`."""
        rows = np.arange(len(features)) if rows is None else rows
        return FeatureSketches(self.mean, self.scale, map_rows(features, rows, self._compute_sketches))

    @cached_property
    def _hyperplanes(self) -> np.ndarray:
        """`(dims + 1, SKETCH_BITS)`. They are not stored, so they come from SHAKE, whose output never changes."""
        values = np.frombuffer(hashlib.shake_256(b"zerobit").digest((len(self.mean) + 1) * SKETCH_BITS), np.uint8)
        return values.reshape(-1, SKETCH_BITS) - np.float32(127.5)

    def _compute_sketches(self, features: np.ndarray) -> np.ndarray:
        projections = (features - self.mean) / self.scale @ self._hyperplanes[1:] + self._hyperplanes[0]
        return np.packbits(projections > 0, axis=1).view("<u4")

    @cached_property
    def _row_orders(self) -> np.ndarray:
        return np.ascontiguousarray(self.sketches.T).argsort(axis=1)

    def contains_rows(self, features: np.ndarray) -> np.ndarray:
        """Return bool `(rows,)`, true for the rows of `(rows, dims)` `features` that are in the set.

        A candidate is a sketch with one equal 32-bit band, and the Hamming distance confirms it.
        """
        is_member = np.zeros(len(features), bool)
        if not len(features):
            return is_member
        queries = self._compute_sketches(features)
        max_distance = min(MAX_SKETCH_DISTANCE, len(self.mean) // DIMS_PER_DISTANCE_BIT)
        for band, order in enumerate(self._row_orders):
            values = self.sketches[order, band]
            starts, stops = (np.searchsorted(values, queries[:, band], side) for side in ("left", "right"))
            while len(rows := np.flatnonzero(~is_member & (starts < stops))):
                differences = self.sketches[order[starts[rows]]] ^ queries[rows]
                is_member[rows] = np.bitwise_count(differences).sum(axis=1) <= max_distance
                starts += 1
        return is_member
