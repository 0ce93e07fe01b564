"""Connected components of the graph that links texts whose sets of adjacent word pairs have a high Jaccard similarity.

MinHash with banding proposes links (Leskovec, Rajaraman and Ullman, "Mining of Massive Datasets", chapter 3), and each
is verified on the sets. So no link is false, and time is linear in the length of the texts.
"""

import math
import re
import zlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from zerobit_service.index.view import IndexView
from zerobit_service.runtime.cancellation import raise_if_cancelled

DEFAULT_MIN_OVERLAP = 0.6  # four words with one more at each end reach it
MISS_PROBABILITY = 0.01  # that a pair at the threshold shares no band
HASHES_PER_BAND = 3
READ_BATCH_SIZE = 1_024  # items; at the limits of text and metadata, they fit one response
VERIFICATION_BATCH_SIZE = 1 << 14  # pairs; bounds memory
_WORD = re.compile(r"\w+")


def label_similar_items(
    view: IndexView, keys: np.ndarray, code_words: np.ndarray, min_overlap: float | None
) -> np.ndarray:
    """Return `(keys,)` component labels. Items that were stored without a text are linked by equal `code_words`."""

    def iter_texts() -> Iterator[str]:
        for start in range(0, len(keys), READ_BATCH_SIZE):
            raise_if_cancelled()
            records = view.get_records(keys[start : start + READ_BATCH_SIZE], include_predictions=False)
            for row, extra_fields in enumerate(records.fields.extras, start):
                yield (extra_fields or {}).get("text") or code_words[row].tobytes().hex()

    return label_similar_texts(iter_texts(), min_overlap or DEFAULT_MIN_OVERLAP)


def label_similar_texts(texts: Iterable[str], min_overlap: float) -> np.ndarray:
    """Return `(texts,)` component labels. There must be at least one text."""
    shingles = _build_shingle_matrix(texts)
    text_count, sizes, rng = shingles.shape[0], np.diff(shingles.indptr), np.random.default_rng(0)
    band_count = math.ceil(math.log(MISS_PROBABILITY) / math.log(max(1 - min_overlap**HASHES_PER_BAND, 1e-9)))
    labels = np.arange(text_count)
    for _ in range(band_count):
        band_hashes = np.zeros(text_count, np.uint64)
        for _ in range(HASHES_PER_BAND):
            permutation = rng.integers(2**64, size=shingles.shape[1], dtype=np.uint64)
            band_hashes = band_hashes * 3 + np.minimum.reduceat(permutation[shingles.indices], shingles.indptr[:-1])
        # Each text is compared with the next in its bucket, in a new random order for each band.
        order = rng.permutation(text_count)
        order = order[band_hashes[order].argsort(kind="stable")]
        first, second = order[:-1], order[1:]
        pairs = np.stack([first, second])[
            :, (band_hashes[first] == band_hashes[second]) & (labels[first] != labels[second])
        ]
        links = [pairs[:, :0]]
        for start in range(0, pairs.shape[1], VERIFICATION_BATCH_SIZE):
            first, second = batch = pairs[:, start : start + VERIFICATION_BATCH_SIZE]
            shared_counts = np.diff(shingles[first].multiply(shingles[second]).indptr)
            links.append(batch[:, shared_counts / (sizes[first] + sizes[second] - shared_counts) >= min_overlap])
        raise_if_cancelled()
        edges = labels[np.concatenate(links, axis=1)]
        graph = coo_array((np.ones(edges.shape[1], bool), edges), shape=(text_count, text_count))
        labels = connected_components(graph, directed=False)[1][labels]
    return labels


def _build_shingle_matrix(texts: Iterable[str]) -> csr_array:
    """Return bool `(texts, distinct word pairs)`. A text of fewer than two words is its own single shingle."""
    hashes, offsets = array("Q"), array("q", [0])
    for text in texts:
        words = [zlib.crc32(word.encode()) for word in _WORD.findall(text.casefold()) or [text.strip()]]
        hashes.extend({first << 32 | second for first, second in pairwise(words)} or words)
        offsets.append(len(hashes))
    distinct_hashes, columns = np.unique(hashes, return_inverse=True)
    matrix = csr_array((np.ones(len(columns), bool), columns, offsets), shape=(len(offsets) - 1, len(distinct_hashes)))
    matrix.sort_indices()
    return matrix
