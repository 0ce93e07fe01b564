"""Compares a catalog's current model with its replacement: on an audit, or else on held-out rows."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from zerobit.classifier.fitting import learn_classes
from zerobit.classifier.prototypes import MAX_ONLINE_LABELS
from zerobit.classifier.sample import Sample
from zerobit.common.batching import map_rows
from zerobit.data.dataset import UNLABELED, Dataset
from zerobit.evaluation.class_join import join_classes
from zerobit.evaluation.figures import Estimate
from zerobit.evaluation.intervals import PairedOutcomes
from zerobit.model import Model
from zerobit.model.classes import Classes


class AuditSample(NamedTuple):
    """The counted items of an audit that may belong to a class."""

    features: np.ndarray  # (rows, dims)
    labels: np.ndarray  # (rows,) class names; "" for a skipped item
    predicted: np.ndarray  # (rows,) class names, by the classifier that is served
    unscorable_count: int  # further items, which were deleted or have no features


class Comparison(NamedTuple):
    """All values are fractions."""

    old_accuracy: float
    new_accuracy: float
    difference: Estimate  # new less old
    description: str  # of the rows that it was measured on


class CatalogData(NamedTuple):
    """A model, and a catalog's content as its backbone embeds it."""

    model: Model
    dataset: Dataset
    confirmed_rows: np.ndarray  # the training rows that are confirmed items, even if the model was not trained on them
    collection: np.ndarray  # (rows, dims) features of unlabelled items

    def learn_classes(self) -> Classes:
        """Return the dataset's classes as the catalog would have them after learning."""
        model, dataset = self.model, self.dataset

        def quantize_features(features: np.ndarray) -> np.ndarray:
            return model.compact(model.embed(features))

        classes, support_rows = join_classes(model, dataset, MAX_ONLINE_LABELS)
        rows = np.setdiff1d(self.confirmed_rows, support_rows)
        quantized = np.r_[map_rows(dataset.features, rows, quantize_features), quantize_features(self.collection)]
        labels = np.r_[dataset.labels[rows], np.full(len(self.collection), UNLABELED)].astype(np.intp)
        return learn_classes(model, classes, Sample.from_quantized(quantized, labels))


def _predict_labels(model: Model, classes: Classes, features: np.ndarray) -> np.ndarray:
    """Predict as a catalog predicts its stored items."""
    embeddings = model.scorer.reconstruct_embeddings(model.compact(model.embed(features)))
    return model.classify(embeddings, classes, k=1).indices[:, 0]


def compare_on_audit(audit: AuditSample, new: CatalogData, class_names: Sequence[str]) -> Comparison:
    """Compare the accuracy of `new`, among the catalog's `class_names`, with that of the served classifier."""
    model, classes = new.model, new.learn_classes()
    classes = classes.select(np.isin(classes.names, class_names))
    predicted, is_labeled = np.array(classes.names)[_predict_labels(model, classes, audit.features)], audit.labels != ""
    outcomes = PairedOutcomes(
        (audit.predicted == audit.labels)[is_labeled],
        (predicted == audit.labels)[is_labeled],
        np.ones(is_labeled.sum()),
        audit.unscorable_count + int(np.count_nonzero((predicted != audit.predicted) & ~is_labeled)),
    )
    description = f"Measured on {is_labeled.sum():,} audit labels, a uniform random sample that neither was trained on."
    accuracies = float(outcomes.is_old_correct.mean()), float(outcomes.is_new_correct.mean())
    return Comparison(*accuracies, outcomes.estimate_difference(), description)


def compare_on_test_rows(old: CatalogData, new: CatalogData) -> Comparison:
    """Compare the mean class accuracy on the dataset's test rows.

    A class without test rows may have lost every row of the collection that the new model takes from it, so the
    interval widens by that share.
    """
    test_rows = np.r_[old.dataset.get_labeled_rows("test_seen"), old.dataset.get_labeled_rows("test_unseen")]
    labels, class_count = old.dataset.labels[test_rows], len(old.dataset.class_names)

    def predict_rows(data: CatalogData) -> tuple[np.ndarray, np.ndarray]:
        predict_labels = partial(_predict_labels, data.model, data.learn_classes())
        return map_rows(data.dataset.features, test_rows, predict_labels) == labels, predict_labels(data.collection)

    (is_old_correct, old_labels), (is_new_correct, new_labels) = predict_rows(old), predict_rows(new)
    test_counts = np.bincount(labels, minlength=class_count)
    tested_count = int(np.count_nonzero(test_counts))
    weights = len(labels) / tested_count / test_counts[labels]
    difference = PairedOutcomes(is_old_correct, is_new_correct, weights).estimate_difference()

    def sum_untested_changes(predicted: np.ndarray) -> float:
        change_counts = np.bincount(predicted, old_labels != new_labels, class_count)
        return float((change_counts / np.bincount(predicted, minlength=class_count).clip(1))[test_counts == 0].sum())

    difference["low"] = min(
        (tested_count * difference["low"] - sum_untested_changes(old_labels)) / class_count, difference["low"]
    )
    difference["high"] = max(
        (tested_count * difference["high"] + sum_untested_changes(new_labels)) / class_count, difference["high"]
    )
    description = (
        f"Measured on {len(labels):,} held-out rows of {tested_count:,} of the {class_count:,} classes, as the mean "
        "over classes. They are not a random sample of the collection; an audit would be."
    )
    accuracies = (float(np.average(is_correct, weights=weights)) for is_correct in (is_old_correct, is_new_correct))
    return Comparison(next(accuracies), next(accuracies), difference, description)
