"""Draws the deterministic samples of stored items that learning, review and discovery use."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zerobit.classifier.sample import SAMPLING, Sample, get_sample_size
from zerobit_service.catalog.synchronizer import CatalogSnapshot
from zerobit_service.contract.filters import FilterNode
from zerobit_service.store.reader import CatalogReader
from zerobit_service.store.samples import build_sample

RECENT_LABEL_COUNT = 2_000  # this many most recently labelled items are in a review's sample. A heuristic; not tuned.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2 ** 64 divided by the golden ratio


class CatalogSample(NamedTuple):
    sample: Sample
    keys: np.ndarray  # int64 (rows,)
    ids: list[str]
    items_per_row: float  # the inverse of the sampling rate


def _hash_keys(keys: np.ndarray) -> np.ndarray:
    """Return a uint64 multiply-xorshift-multiply hash of each key."""
    hashes = keys.astype(np.uint64) * _HASH_MULTIPLIER
    return (hashes ^ hashes >> np.uint64(29)) * _HASH_MULTIPLIER


def _select_bottom_keys(keys: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` keys with the smallest hashes, sorted. They are the same on every replica."""
    return keys if len(keys) <= count else np.sort(keys[np.argpartition(_hash_keys(keys), count)[:count]])


def _read_sample(
    reader: CatalogReader, snapshot: CatalogSnapshot, keys: np.ndarray, items_per_row: float
) -> CatalogSample:
    """An audited item is in the sample like any other, but without its labels."""
    batches = list(reader.iter_item_batches(snapshot.model.bits, keys=keys, stop=0))
    sample = build_sample(
        snapshot.model, snapshot.registry.base_classes, batches, snapshot.registry.predictor.generations
    )
    row_keys = np.array([key for batch in batches for key in batch.keys], np.int64)
    sample = sample.remove_labels(np.isin(row_keys, reader.audit.read_rows().keys))
    return CatalogSample(sample, row_keys, [item_id for batch in batches for item_id in batch.ids], items_per_row)


def sample_items(
    reader: CatalogReader,
    snapshot: CatalogSnapshot,
    item_filter: FilterNode | None = None,
    extra_keys: Sequence[int] = (),
    excluded_keys: np.ndarray | None = None,
) -> CatalogSample:
    """Sample the items that match `item_filter` uniformly, and add those of `extra_keys` that match too."""
    keys = snapshot.view.select_items(item_filter)[0]
    if excluded_keys is not None:
        keys = keys[~np.isin(keys, excluded_keys)]
    sample_size = get_sample_size(len(snapshot.registry.base_classes))
    required_keys = np.array(extra_keys, np.int64)
    sampled_keys = np.union1d(_select_bottom_keys(keys, sample_size), required_keys[np.isin(required_keys, keys)])
    return _read_sample(reader, snapshot, sampled_keys, max(len(keys) / sample_size, 1.0))


def sample_labeled_items(reader: CatalogReader, snapshot: CatalogSnapshot) -> CatalogSample:
    """Read the items that have a label, or a uniform sample of them if they are too many to fit."""
    return _read_sample(
        reader, snapshot, _select_bottom_keys(reader.list_labeled_keys(), SAMPLING.max_labeled_rows), 1.0
    )
