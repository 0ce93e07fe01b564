"""Explains why a query is classified as its top class and not as the runner-up."""

from dataclasses import dataclass

import numpy as np

from zerobit.model.classes import Classes
from zerobit_service.catalog.queries.formatting import format_items
from zerobit_service.catalog.synchronizer import CatalogSnapshot
from zerobit_service.contract import filters
from zerobit_service.contract import queries as contract
from zerobit_service.index import reranking
from zerobit_service.index.hamming.top_k import EMPTY_RESULT, RANK_KEY_MASK


@dataclass(frozen=True)
class ExplanationConfig:
    """What an explanation lists. The values are presentation heuristics; not tuned."""

    max_attribute_count: int = 5  # attributes per explanation
    min_present_fraction: float = 0.25  # with explain="present": the top class's minimum fraction of an attribute
    min_present_log_odds: float = 0.05  # with explain="present": an attribute's minimum weight
    example_counts: tuple[int, int] = (3, 1)  # similar items of the top class, and of the runner-up


EXPLANATION = ExplanationConfig()

_MIN_PROBABILITY = 1e-30  # prevents division by zero


def explain_prediction(
    snapshot: CatalogSnapshot,
    embedding: np.ndarray,
    top_classes: Classes,
    probabilities: list[float],
    query_key: int | None,
    is_present_only: bool,
) -> list[contract.ExplanationEntry]:
    """Explain the prediction for a `(width,)` embedding, by attributes if the model names them, or else by examples.

    `top_classes` has the top class and, if there is one, the runner-up; `probabilities` is in the same order.
    `query_key` is the query's key if it is a stored item, which is then excluded from the examples.
    """
    if snapshot.model.has_named_attributes:
        return _explain_by_attributes(snapshot, embedding, top_classes, is_present_only)
    entries: list[contract.ExplanationEntry] = []
    for class_name, example_count in zip(top_classes.names, EXPLANATION.example_counts, strict=False):
        entries += _find_similar_examples(snapshot, embedding[None], class_name, example_count, query_key)
    if len(top_classes) == 2 and not snapshot.model.multi_label:  # its classes do not compete
        log_odds = float(np.log(probabilities[0] / max(probabilities[1], _MIN_PROBABILITY)))
        entries.append({"runner_up": top_classes.names[1], "weight": log_odds})
    return entries


def _explain_by_attributes(
    snapshot: CatalogSnapshot, embedding: np.ndarray, top_classes: Classes, is_present_only: bool
) -> list[contract.ExplanationEntry]:
    """List the attributes that contribute most to the log-odds of the top class over the runner-up.

    `is_present_only` keeps only attributes that the top class has, and to a greater degree than the runner-up.
    """
    if len(top_classes) != 2:
        return []
    model = snapshot.model
    top_attributes, runner_up_attributes = (snapshot.registry.entries[name].attributes for name in top_classes.names)
    if top_attributes is None or runner_up_attributes is None:
        return []
    contributions = model.explain(embedding, top_attributes, runner_up_attributes, None)
    if is_present_only and contributions:
        top_fractions = dict(zip(model.attribute_names, model.fractions(top_attributes), strict=True))
        runner_up_fractions = dict(zip(model.attribute_names, model.fractions(runner_up_attributes), strict=True))
        contributions = [
            (name, weight)
            for name, weight in contributions
            if top_fractions[name] >= EXPLANATION.min_present_fraction
            and not runner_up_fractions[name] >= top_fractions[name]  # unlike `<`, this is true for NaN
            and weight >= EXPLANATION.min_present_log_odds
        ]
    return [{"attribute": name, "weight": weight} for name, weight in contributions[: EXPLANATION.max_attribute_count]]


def _find_similar_examples(
    snapshot: CatalogSnapshot, embeddings: np.ndarray, class_name: str, example_count: int, query_key: int | None
) -> list[contract.SimilarExample]:
    """Return the items confirmed as `class_name` that are most similar to the `(1, width)` `embeddings`."""
    model, view = snapshot.model, snapshot.view
    class_filter = filters.parse_filter({filters.CLASS_FIELD: class_name})
    (ranks,), (scores,) = reranking.find_neighbors_by_score(
        view, model.codes(embeddings), model.rerank_query(embeddings), None, example_count + 1, None, class_filter, None
    )
    hit_indices = np.flatnonzero((ranks != EMPTY_RESULT) & (ranks & RANK_KEY_MASK != query_key))[:example_count]
    items = format_items(view.get_records(ranks[hit_indices] & RANK_KEY_MASK, include_predictions=False))
    examples: list[contract.SimilarExample] = []
    for item, score in zip(items, scores[hit_indices], strict=True):
        examples.append({"example": item["id"], "class": class_name, "similarity": round(float(score), 4)})
        if "text" in item:
            examples[-1]["text"] = item["text"]
    return examples
