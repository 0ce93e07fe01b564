"""The retrieval metrics of the evaluation protocol: search by class, and search by item."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from zerobit.common import metrics
from zerobit.model.bits import compute_hamming_distances
from zerobit.model.classes import Classes

QUERY_STRIDE = 3  # the protocol uses every third test row as a query


@dataclass(frozen=True)
class QuerySamplingConfig:
    """Limits that bound time and memory. Each query ranks all test rows, so the cost would otherwise be quadratic."""

    max_queries: int = 5_000  # more queries are sampled evenly
    max_query_item_pairs: int = 100_000_000  # lowers that limit for large test sets
    min_queries: int = 1_000  # the lowest that the limit goes; also the baseline's limit
    batch_size: int = 64  # queries whose distances are computed together


QUERY_SAMPLING = QuerySamplingConfig()


def select_database_rows(row_count: int) -> np.ndarray:
    """Return the indices of the test rows that form the collection: all but every third, from the first."""
    return np.flatnonzero(np.arange(row_count) % QUERY_STRIDE)


def evaluate_class_search(
    labels: np.ndarray, classes: Classes, score_rows: Callable[[np.ndarray], np.ndarray]
) -> dict[str, float]:
    """Return `class_map`: the mAP, in percent, when each unseen class ranks the collection.

    `score_rows` maps `(rows,)` indices into `labels` to `(rows, classes)` scores. The result is empty if the collection
    has no row of an unseen class.
    """
    database_rows = select_database_rows(len(labels))
    if classes.seen[labels[database_rows]].all():
        return {}
    scores = score_rows(database_rows)
    precisions = metrics.compute_class_average_precisions(scores, labels[database_rows], ~classes.seen)
    return {"class_map": 100 * float(precisions.mean())}


def evaluate_item_search(
    query_vectors: np.ndarray,
    item_vectors: np.ndarray,
    codes: np.ndarray,
    labels: np.ndarray,
    is_unseen: np.ndarray,
    max_queries: int,
) -> tuple[dict[str, float], np.ndarray]:
    """Rank all other test rows for every third row of an unseen class, by Hamming distance and by cosine.

    Every array has one entry per test row: `(rows, size)` unit vectors, uint8 `(rows, bits / 8)` `codes`, and `(rows,)`
    `labels` and `is_unseen`. Returns the metrics, and `(points, 2)` precision and recall by Hamming radius, in percent.
    """
    bits = 8 * codes.shape[1]
    queries = np.flatnonzero(is_unseen)[::QUERY_STRIDE]
    queries = queries[np.bincount(labels)[labels[queries]] > 1]
    if not len(queries):
        return {}, np.empty((0, 2))
    config = QUERY_SAMPLING
    max_queries = min(max_queries, max(config.max_query_item_pairs // len(labels), config.min_queries))
    queries = queries[:: -(-len(queries) // max_queries)]
    metric_sums = np.zeros(3)
    distance_histograms = np.zeros((2, bits + 1))  # of all rows and of relevant rows, summed over the queries
    for batch in np.split(queries, range(config.batch_size, len(queries), config.batch_size)):
        batch_distances = compute_hamming_distances(codes[batch], codes)
        batch_scores = query_vectors[batch] @ item_vectors.T
        for query, distances, scores in zip(batch, batch_distances, batch_scores, strict=True):
            # The query's own row ranks last, and is not relevant.
            scores[query] = -np.inf
            distances[query] = bits + 1
            relevant_rows = np.setdiff1d(np.flatnonzero(labels == labels[query]), query, assume_unique=True)
            row_counts = np.bincount(distances, minlength=bits + 2)[:-1]
            relevant_counts = np.bincount(distances[relevant_rows], minlength=bits + 2)[:-1]
            top_start = max(len(scores) - 10, 1)
            top_rows = np.argpartition(scores, top_start)[top_start:]
            metric_sums += (
                metrics.compute_tied_average_precision(np.cumsum(row_counts) - row_counts, row_counts, relevant_counts),
                metrics.compute_average_precision(-scores, relevant_rows),
                np.sum(labels[top_rows] == labels[query]) / min(10, len(relevant_rows)),
            )
            distance_histograms += row_counts, relevant_counts
    retrieved_counts, hit_counts = np.cumsum(distance_histograms, axis=1)
    precision = hit_counts / np.maximum(retrieved_counts, 1)
    recall = hit_counts / hit_counts[-1]
    curve = 100 * np.stack([precision, recall], axis=1)[retrieved_counts > 0]
    metric_names = ("map", "map_reranked", "precision_at_10")
    return dict(zip(metric_names, (100 * metric_sums / len(queries)).tolist(), strict=True)), curve
