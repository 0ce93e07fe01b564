"""The protocol between the catalog and an index, which is either in this process or on a Ray cluster."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np

from zerobit_service.index.predictions.predictor import ClassPredictor
from zerobit_service.index.segments.rows import SegmentRows
from zerobit_service.index.view import IndexView

RowSupplier = Callable[[], Iterable[SegmentRows]]  # yields batches in key order; may be called more than once
# Takes (shard_index, shard_count), and yields the rows whose `key % shard_count == shard_index`.
ShardLoader = Callable[[int, int], Iterable[SegmentRows]]


class SearchIndex(Protocol):
    view: IndexView

    def is_search_fast(self) -> bool:
        """Return whether one search is certain to take no more than about a millisecond."""

    def apply_changes(self, removed_keys: np.ndarray, get_added_rows: RowSupplier, predictor: ClassPredictor) -> None:
        """Remove distinct keys, add rows and publish a new view. If `get_added_rows` raises, nothing changes."""

    def merge_segments(self, merge_all: bool = False) -> bool:
        """Run the large merge that is due, or merge all segments, while writes continue. True if `view` changed."""

    def update_predictions(self) -> None:
        """Compute the predictions for the current classes, which a request would otherwise compute on first use."""

    def precompute_predictions(self, predictor: ClassPredictor) -> None:
        """Compute the predictions for a `predictor` that is about to be published."""

    def save_view(self, view: IndexView, catalog_version: Any) -> None:
        """Persist `view` for the next start, if this index supports that."""

    def is_complete(self) -> bool:
        """Return False if a shard is unreachable or has lost its data."""

    def repair_shards(self, load_shard: ShardLoader) -> None:
        """Reload the shards that have lost their data."""
