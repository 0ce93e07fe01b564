"""Moves class prototypes toward their items, in closed form and for each class independently.

A prototype update is one float32 vector: the mean embedding of the class's items, their weighted count, and the
fraction of the prototype that they determine. It is all zeros for a class without items.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from zerobit.classifier.sample import Sample
from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit.model.classes import Classes
from zerobit.model.networks import l2_normalize


@dataclass(frozen=True)
class PrototypeUpdateConfig:
    """The values were chosen on the datasets of docs/accuracy.md. Weights are in unlabelled items."""

    description_weight: float = 1.5
    training_weight: float = 60.0
    label_weight: float = 4.0
    max_unlabeled_weight: float = 60.0  # so that a label still has an effect in a large collection
    max_label_rate: float = 0.85  # the fraction of a prototype that many labels determine
    half_rate_weight: float = 3.0  # the weight of labels that gives half of that
    # `(constant, slope)`: n items score `constant + slope / n` lower with their own mean than with a trained prototype.
    score_bonus: tuple[float, float] = (0.035, 0.07)
    # The online correction for labels that the classifier has not been fitted to.
    max_logit_increase: float = 2.0
    logit_decrease: float = 4.0
    relative_ridge: float = 0.5


PROTOTYPE_UPDATES = PrototypeUpdateConfig()

MAX_ONLINE_LABELS = 256  # the confirmations of a class that `apply_updates` uses, and as many rejections; bounds time


def get_update_size(model: Model) -> int:
    """Return the length of a prototype update."""
    return model.width + 2


def _build_updates(classes: Classes, sums: np.ndarray, counts: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """A class that has components gets a rate of 0, because they were fitted to its prototype as it is."""
    return np.c_[sums / np.maximum(counts, 1e-9)[:, None], counts, rates * ~classes.has_components].astype(np.float32)


def estimate_updates(
    classes: Classes, embeddings: np.ndarray, memberships: np.ndarray, rates: np.ndarray
) -> np.ndarray:
    """Return `(classes, update size)` updates from `(rows, classes)` memberships and `(classes,)` adaptation rates."""
    counts = memberships.sum(axis=0)
    updates = _build_updates(classes, memberships.T @ embeddings, counts, rates * counts / (counts + 1))
    return np.where(updates[:, -1:] > 0.01, updates, 0)


def add_labels(model: Model, classes: Classes, updates: np.ndarray, labeled: Sample) -> np.ndarray:
    """Return `updates` with the confirmed items of `labeled` added."""
    config, labeled = PROTOTYPE_UPDATES, labeled.select_rows(labeled.labels >= 0)
    label_weights = config.label_weight * np.bincount(labeled.labels, minlength=len(classes))
    counts, rates = np.minimum(updates[:, -2], config.max_unlabeled_weight), updates[:, -1]
    sums = updates[:, :-2] * counts[:, None]
    embeddings = model.scorer.reconstruct_embeddings(labeled.quantized, labeled.is_code_only)
    np.add.at(sums, labeled.labels, config.label_weight * embeddings)
    label_fractions = label_weights / (label_weights + config.half_rate_weight + classes.examples)
    rates = rates + np.maximum(config.max_label_rate - rates, 0) * label_fractions
    return _build_updates(classes, sums, counts + label_weights, rates)


def apply_updates(model: Model, classes: Classes, updates: np.ndarray, labeled: Sample | None = None) -> Classes:
    """Return `classes` moved by their `(classes, update size)` `updates`, and corrected for the labels of `labeled`.

    A class's result depends only on its own update and labels, bit for bit, so replicas agree.
    """
    if updates.shape != (len(classes), get_update_size(model)):
        raise InvalidInput(
            f"Expected updates of shape {(len(classes), get_update_size(model))}, got {updates.shape}. "
            "Learn again with this model and these classes."
        )
    labeled = labeled or Sample.from_quantized(np.empty((0, model.compact_size), np.int8))
    prototypes, rates, biases = classes.prototypes.copy(), classes.adapted_fraction.copy(), classes.bias.copy()
    confirmed_rows = _group_rows_by_class(enumerate(labeled.labels.tolist()))
    rejected_rows = _group_rows_by_class(labeled.rejected.tolist())
    for index in {*np.flatnonzero(updates[:, -1]).tolist(), *confirmed_rows, *rejected_rows}:
        confirmed, rejected = (
            Sample(labeled.quantized[rows], labeled.is_code_only[rows], np.zeros(len(rows), int), labeled.rejected[:0])
            for rows in (confirmed_rows.get(index, []), rejected_rows.get(index, []))
        )
        prototypes[index], rate, bias = _update_class(
            model, classes.select([index]), updates[[index]], confirmed, rejected
        )
        rates[index] += (1 - rates[index]) * rate
        biases[index] += bias
    return replace(classes, prototypes=prototypes, adapted_fraction=rates, bias=biases)


def _group_rows_by_class(pairs: Iterable[Sequence[int]]) -> dict[int, list[int]]:
    """Return the first `MAX_ONLINE_LABELS` rows of each class in `(row, class index)` pairs."""
    rows_by_class: dict[int, list[int]] = defaultdict(list)
    for row, class_index in pairs:
        if class_index >= 0 and len(rows_by_class[class_index]) < MAX_ONLINE_LABELS:
            rows_by_class[class_index].append(row)
    return rows_by_class


def _update_class(
    model: Model, base: Classes, update: np.ndarray, confirmed: Sample, rejected: Sample
) -> tuple[np.ndarray, float, float]:
    """Return the prototype, adapted fraction and added bias of the single class in `base`."""
    config, scorer, space = PROTOTYPE_UPDATES, model.scorer, model.space
    (update,) = add_labels(model, base, update, confirmed).astype(np.float64)
    mean, count, rate = update[:-2], update[-2], update[-1]
    prototype, example_count = base.prototypes[0], base.examples[0]
    prior_weight = config.training_weight if base.seen[0] else config.description_weight + example_count
    item_fraction = count / (prior_weight + count)
    target = (1 - item_fraction) * space.normalize_embeddings(prototype) + item_fraction * mean
    if space.metric != "euclidean":
        target = l2_normalize(target) * np.linalg.norm(space.reference_prototypes, axis=1).mean()
    prototype = prototype + rate * (target - prototype)
    constant, slope = config.score_bonus
    item_count = count - (config.label_weight - 1) * len(confirmed.labels) + example_count
    bias = 0.0 if base.seen[0] else rate * (constant + slope / (item_count + 2))
    if not len(confirmed.labels) + len(rejected.labels):
        return prototype, rate, bias

    # Ridge regression: the smallest change that keeps the logit of the class's typical item, raises those of confirmed
    # items that are below it, and lowers those of rejected items.
    direction = l2_normalize(base.prototypes[0] - space.reference_prototypes.mean(axis=0))
    typical = (1 - item_fraction) * (
        scorer.center + 0.6 * scorer.typical_distances[0] * direction
    ) + item_fraction * mean
    positives, negatives = (scorer.reconstruct_embeddings(*items[:2]) - typical for items in (confirmed, rejected))
    temperature = 1 / model.calibration.inverse_temperature
    deficits = -positives @ (prototype - scorer.center * scorer.is_euclidean)
    increases = np.clip(deficits, 0, config.max_logit_increase * temperature)
    offsets = np.r_[positives, negatives]
    gram = offsets @ offsets.T + config.relative_ridge * scorer.typical_distances[0] ** 2 * np.eye(len(offsets))
    targets = np.r_[increases, np.full(len(negatives), -config.logit_decrease * temperature)]
    correction = np.linalg.solve(gram, targets) @ offsets
    bias += correction @ ((prototype + correction / 2) * scorer.is_euclidean - typical)
    return prototype + correction, rate, float(bias)
