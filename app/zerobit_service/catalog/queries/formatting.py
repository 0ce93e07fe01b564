"""Formats indexed items and search hits for responses."""

from itertools import compress
from typing import Any

import numpy as np

from zerobit_service.contract import limits
from zerobit_service.contract.label_sets import format_confirmation
from zerobit_service.index.query_types import IndexedRecords
from zerobit_service.index.view import IndexView
from zerobit_service.store.rows import Annotation


def format_labels(labels: Annotation) -> Any:
    """Return `labels` in the form of a complete label update."""
    return {**format_confirmation(labels.confirmed), "not": list(labels.rejected)}


def format_items(records: IndexedRecords) -> list[Any]:
    items = [
        {"id": item_id, "class": label, "metadata": metadata, "version": version, "predicted": prediction}
        for item_id, label, metadata, version, prediction in zip(*records.fields[:4], records.predictions, strict=True)
    ]
    return _add_extra_fields(items, records.fields.extras)


def _add_extra_fields(items: list[Any], extras: list[Any]) -> list[Any]:
    """Merge each non-empty entry of `extras` into its item, in place, and return `items`."""
    for item, extra_fields in zip(compress(items, extras), filter(None, extras), strict=True):
        item.update(extra_fields)
    return items


class HitReader:
    """Reads the hits of one request, and enforces `limits.MAX_RESPONSE_BYTES` over all of them."""

    def __init__(self, view: IndexView, k: int) -> None:
        self._view = view
        self._max_query_count = limits.compute_max_batch_rows(k)
        self._query_count = 0
        self._remaining_bytes = limits.MAX_RESPONSE_BYTES

    def read_hits(
        self, keys: np.ndarray, distances: np.ndarray, scores: np.ndarray | None, query_count: int
    ) -> list[Any]:
        """Format the concatenated hits of `query_count` queries. `keys`, `distances` and `scores` are `(hits,)`."""
        # An in-process batch may be as large as several HTTP requests, and gets a byte budget for each.
        if self._query_count >= self._max_query_count:
            self._query_count = 0
            self._remaining_bytes = limits.MAX_RESPONSE_BYTES
        records = self._view.get_records(keys, self._remaining_bytes)
        self._query_count += query_count
        self._remaining_bytes -= records.fields.size_bytes
        rounded_scores = [None] * len(keys) if scores is None else scores.astype(float).round(6).tolist()
        # Adding two keys to the result of `format_items` would resize every dictionary.
        hits = [
            {
                "id": item_id,
                "class": label,
                "metadata": metadata,
                "version": version,
                "predicted": prediction,
                "distance": distance,
                "score": score,
            }
            for item_id, label, metadata, version, prediction, distance, score in zip(
                *records.fields[:4], records.predictions, distances.tolist(), rounded_scores, strict=True
            )
        ]
        return _add_extra_fields(hits, records.fields.extras)
