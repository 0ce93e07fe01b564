"""The queries that a view sends to its segments or shards, their results, and the protocol that both implement."""

from typing import NamedTuple, Protocol

import numpy as np

from zerobit_service.contract.filters import FilterNode
from zerobit_service.contract.items import ItemPrediction
from zerobit_service.index.predictions.predictor import TargetClass
from zerobit_service.index.segments.rows import RecordFields

NO_RERANKING = np.empty((0, 0), np.int16)


class NeighborQuery(NamedTuple):
    code_words: np.ndarray  # int64 (queries, words)
    rerank_queries: np.ndarray  # int16 (queries, dims), or NO_RERANKING
    k: int
    capacity: int  # the width of the result: k, plus columns for ties with the k-th
    radius: int | None
    where: FilterNode | None
    class_probabilities: np.ndarray | None = None  # float32 (queries, classes), if the score includes class agreement


class NeighborCandidates(NamedTuple):
    ranks: np.ndarray  # int64 (queries, capacity): distances and keys (see `top_k`), best first
    scores: np.ndarray  # float32 (queries, capacity)


class ClassQuery(NamedTuple):
    target_class: TargetClass
    class_hash: int  # selects the items that are confirmed as this class
    code_words: np.ndarray  # int64 (words,): the class's code, from which distances are measured
    k: int
    radius: int | None
    where: FilterNode | None


class ClassMatches(NamedTuple):
    """Columns of shape `(matches,)`, best first."""

    keys: np.ndarray  # int64
    is_confirmed: np.ndarray  # bool
    log_odds: np.ndarray  # float32, in bits
    distances: np.ndarray  # int16


class IndexedRecords(NamedTuple):
    found_indices: np.ndarray  # ascending indices into the requested keys, of those that are present
    fields: RecordFields
    predictions: list[ItemPrediction | None]


class Searcher(Protocol):
    """Read access to a set of items: one segment (`SegmentSearcher`), or a union of searchers (`IndexView`)."""

    def search_by_distance(self, query: NeighborQuery, /) -> NeighborCandidates:
        """Return the nearest items by Hamming distance. Columns after the k-th and its ties are unspecified."""

    def search_by_score(self, query: NeighborQuery, /) -> NeighborCandidates:
        """Return the `query.k` items with the highest scores, with ties in order of insertion."""

    def score_keys(self, query: NeighborQuery, keys: np.ndarray, /) -> NeighborCandidates:
        """Score the int64 `keys` that are present and pass the filter, for one query. The columns are `(found,)`."""

    def locate_ids(self, keys: np.ndarray, /) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the int64 `keys` that are present, and their ids as an object array."""

    def search_by_class(self, query: ClassQuery, /) -> ClassMatches:
        """Return the items confirmed as the class, then those without a confirmed class, each group by log-odds."""

    def get_records(self, keys: np.ndarray, max_bytes: int, include_predictions: bool, /) -> IndexedRecords:
        """Return the records of the int64 `keys` that are present. Raises `TooLarge` above `max_bytes` of JSON."""

    def select_items(self, where: FilterNode | None, after: int, limit: int, /) -> tuple[np.ndarray, np.ndarray]:
        """Return int64 `(n,)` keys and `(n, words)` codes of the first `limit` matching items after the key `after`."""

    def count_items_by_class(self) -> np.ndarray:
        """Return int64 `(3, classes)`: the number of items whose `$predicted`, `$class` and `$label` is each class."""
