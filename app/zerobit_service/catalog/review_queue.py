"""Divides the ranked items of a review between concurrent reviewers."""

from collections.abc import Callable
from itertools import islice

import numpy as np
import xxhash

from zerobit_service.contract.learning import Review
from zerobit_service.contract.request import Permission
from zerobit_service.contract.values import to_json
from zerobit_service.errors import Forbidden, StorageFull, Unavailable
from zerobit_service.index.view import IndexView
from zerobit_service.runtime.actor import get_actor, has_permission
from zerobit_service.store.leases import Lease, LeaseStore

# Ranked items per requested one. The surplus replaces those that a simultaneous review leases first. Not tuned.
RANKING_FACTOR = 4


class ReviewQueue:
    """The leases of one request. A read-only key ignores all leases, and a request without any name takes none."""

    def __init__(self, store: LeaseStore, request: Review) -> None:
        names, can_label = (get_actor(), request.reviewer), has_permission(Permission.LABEL)
        self._store = store
        self._limit = request.limit
        self._holder = to_json(names).decode() if can_label and any(names) else None
        self._query_hash = xxhash.xxh32_intdigest(to_json([request.class_name, request.filter]))
        leases = store.list_leases() if can_label else []
        self._unavailable_keys = {lease.key for lease in leases if lease.holder != self._holder}
        self.leased_versions = {
            lease.key: lease.item_version
            for lease in leases
            if (lease.holder, lease.query_hash) == (self._holder, self._query_hash)
        }

    def select_keys(
        self, view: IndexView, sample_keys: np.ndarray, rank_items: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        """Return the keys to list: the reviewer's unchanged items among `sample_keys`, and the best available ones.

        `rank_items(count)` returns the keys of up to `count` items, the most informative first.
        """
        versions = _read_versions(view, sample_keys[np.isin(sample_keys, list(self.leased_versions))].tolist())
        kept_keys = [key for key, version in versions.items() if version == self.leased_versions[key]]
        count = self._limit * (RANKING_FACTOR if self._holder else 1) + len(self._unavailable_keys)
        selected_keys: list[int] = []
        while True:
            ranks = {key: rank for rank, key in enumerate(rank_items(count).tolist())}
            candidates = (
                key
                for key in dict.fromkeys([*_sort_by_rank(kept_keys, ranks), *ranks])
                if key not in self._unavailable_keys
            )
            while keys := list(islice(candidates, self._limit - len(selected_keys))):
                selected_keys += self._acquire_leases(view, keys)
                self._unavailable_keys.update(keys)
            if len(selected_keys) == self._limit or len(ranks) < count:
                return np.array(_sort_by_rank(selected_keys, ranks), np.int64)
            count *= RANKING_FACTOR

    def _acquire_leases(self, view: IndexView, keys: list[int]) -> list[int]:
        """Return those of `keys` that this reviewer now holds. If the database refuses writes, return all."""
        if self._holder is None:
            return keys
        versions = _read_versions(view, keys)
        leases = [Lease(key, self._holder, self._query_hash, versions.get(key, 0)) for key in keys]
        try:
            return list(self._store.acquire_leases(leases))
        except Forbidden, StorageFull, Unavailable:
            return keys


def _sort_by_rank(keys: list[int], ranks: dict[int, int]) -> list[int]:
    """The keys without a rank come last."""
    return sorted(keys, key=lambda key: (ranks.get(key, len(ranks)), key))


def _read_versions(view: IndexView, keys: list[int]) -> dict[int, int]:
    key_array = np.array(keys, np.int64)
    records = view.get_records(key_array, include_predictions=False)
    return dict(zip(key_array[records.found_indices].tolist(), records.fields.versions, strict=True))
