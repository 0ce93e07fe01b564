"""Ranks the items of a text catalog by the words that they share with a query, alone or with the semantic score."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zerobit.errors import InvalidInput
from zerobit_service.contract import limits
from zerobit_service.index.hamming.top_k import EMPTY_RESULT, RANK_DISTANCE_SHIFT, RANK_KEY_MASK
from zerobit_service.index.query_types import NeighborCandidates
from zerobit_service.store.database import DatabaseConnection
from zerobit_service.store.text_index import find_matching_keys, read_text_lengths

BM25_K1, BM25_B = 1.2, 0.75  # the usual values


@dataclass(frozen=True)
class HybridSearchConfig:
    """Which exact matches are rare enough to outrank similarity. docs/texts.md says which data they were chosen on."""

    max_phrase_matches: int = 1_000  # of the whole query; it also bounds time
    max_identifier_matches: int = 20
    min_identifier_length: int = 4  # letters and digits, of which at least one is a digit


@dataclass(frozen=True)
class KeywordSearchConfig:
    """Bounds on time; not tuned."""

    length_sample_size: int = 1_000  # matches whose mean length stands for that of all
    growth_factor: int = 16  # multiplies the number of candidates while too few of them pass the filter


HYBRID_SEARCH = HybridSearchConfig()
KEYWORD_SEARCH = KeywordSearchConfig()


class WordMatches(NamedTuple):
    keys: np.ndarray  # int64 (items,), ascending
    scores: np.ndarray  # (items,)


def _split_terms(text: str) -> list[str]:
    """Return the distinct parts between spaces. One with punctuation, such as INV-4821, is matched as a phrase."""
    return list({term.lower(): term for term in text.split() if any(map(str.isalnum, term))}.values())


def _sum_weights(weighted_keys: Sequence[tuple[np.ndarray, float]]) -> WordMatches:
    """Each array of keys is sorted, which a stable sort exploits."""
    keys = np.concatenate([np.empty(0, np.int64), *(keys for keys, _ in weighted_keys)])
    weights = np.repeat([weight for _, weight in weighted_keys], [len(keys) for keys, _ in weighted_keys])
    order = keys.argsort(kind="stable")
    keys = keys[order]
    is_first = np.diff(keys, prepend=-1) > 0
    return WordMatches(keys[is_first], np.bincount(is_first.cumsum() - 1, weights[order]))


def iter_best_word_matches(
    connection: DatabaseConnection, text: str, item_count: int, first_count: int
) -> Iterator[WordMatches]:
    """Yield the items with the `first_count` highest word scores and their ties, then ever more, and finally all.

    An item that has a term of `text` scores BM25, scaled to at most 1, plus `score_rare_matches`. A term counts once in
    an item. A text's length only lowers its score, so it is read only if the item could otherwise be among the best.
    """
    terms = _split_terms(text)
    if len(terms) > limits.MAX_KEYWORD_COUNT:
        raise InvalidInput(f"A keyword search takes up to {limits.MAX_KEYWORD_COUNT} words, got {len(terms)}.")
    key_arrays = [find_matching_keys(connection, term, RANK_KEY_MASK) for term in terms]
    weights = np.log1p(max(item_count, 1) / (np.array(list(map(len, key_arrays))) + 1))
    keys, shares = _sum_weights(list(zip(key_arrays, weights / weights.sum(), strict=True)))
    rare_matches, bonuses = score_rare_matches(connection, text), np.zeros(len(keys))
    is_matched = np.isin(rare_matches.keys, keys)
    bonuses[keys.searchsorted(rare_matches.keys[is_matched])] = rare_matches.scores[is_matched]
    sampled_lengths = read_text_lengths(connection, keys[:: len(keys) // KEYWORD_SEARCH.length_sample_size + 1])
    length_factor = BM25_K1 * BM25_B * len(sampled_lengths) / max(sampled_lengths.sum(), 1)
    min_denominator, max_scores = 1 + BM25_K1 * (1 - BM25_B), shares + bonuses

    def compute_scores(rows: np.ndarray) -> np.ndarray:
        denominators = min_denominator + length_factor * read_text_lengths(connection, keys[rows])
        return shares[rows] * (min_denominator / denominators) + bonuses[rows]

    count = first_count
    while count < len(keys):
        min_score = compute_scores(np.sort(np.argpartition(max_scores, -count)[-count:])).min()
        scores = compute_scores(rows := np.flatnonzero(max_scores >= min_score))
        is_best = scores >= np.partition(scores, -count)[-count]
        yield WordMatches(keys[rows[is_best]], scores[is_best])
        count *= KEYWORD_SEARCH.growth_factor
    yield WordMatches(keys, compute_scores(np.arange(len(keys))))


def score_rare_matches(connection: DatabaseConnection, text: str) -> WordMatches:
    """Give an item 1 for each rare exact match: of all of `text`, and of each identifier in it.

    An ordinary sentence seldom has one, so its semantic ranking stays as it is.
    """
    config, terms = HYBRID_SEARCH, _split_terms(text)
    identifiers = [
        term
        for term in terms
        if any(map(str.isdigit, term)) and sum(map(str.isalnum, term)) >= config.min_identifier_length
    ]
    probes = [(term, config.max_identifier_matches) for term in identifiers[: limits.MAX_KEYWORD_COUNT]]
    if terms and len(text.split()) <= limits.MAX_KEYWORD_COUNT:
        probes.append((text, config.max_phrase_matches))
    matches = ((find_matching_keys(connection, phrase, limit + 1), limit) for phrase, limit in probes)
    return _sum_weights([(keys, 1.0) for keys, limit in matches if 0 < len(keys) <= limit])


def rank_matches(
    matches: WordMatches,
    matched: NeighborCandidates,
    neighbors: NeighborCandidates | None,
    k: int,
    max_distance: int | None,
) -> NeighborCandidates:
    """Return up to `k` candidates, best first. All columns are one-dimensional.

    `matched` has the semantic scores of those of `matches` that pass the filter. With the semantic top `k` as
    `neighbors`, a score is the sum of both. Without them it is the word score, and the semantic score breaks ties.
    """
    if max_distance is not None:
        is_near = matched.ranks >> RANK_DISTANCE_SHIFT <= max_distance
        matched = NeighborCandidates(matched.ranks[is_near], matched.scores[is_near])
    ranks, similarities = matched
    scores = matches.scores[np.searchsorted(matches.keys, ranks & RANK_KEY_MASK)]
    if neighbors is not None:
        is_other = (neighbors.ranks != EMPTY_RESULT) & ~np.isin(neighbors.ranks, ranks)
        ranks = np.r_[ranks, neighbors.ranks[is_other]]
        scores = similarities = np.r_[similarities + scores, neighbors.scores[is_other]]
    top_indices = np.lexsort((ranks & RANK_KEY_MASK, -similarities, -scores))[:k]
    return NeighborCandidates(ranks[top_indices], scores[top_indices])
