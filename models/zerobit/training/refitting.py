"""Fits the model of a catalog that started empty to its items, and tests the result against the current model.

No label is trained on. So any label can test the result, and removing a label or auditing its item takes full effect.
"""

from dataclasses import replace

import numpy as np

from zerobit.classifier.fitting import learn_classes
from zerobit.classifier.sample import UNLABELED, Sample
from zerobit.common.progress import StageProgressCallback, ignore_progress
from zerobit.data.dataset import Dataset
from zerobit.hashing.adapted import fit_adapted_codec
from zerobit.model import Model
from zerobit.model.classes import Classes
from zerobit.training.pipeline import train

TEST_LABEL_FRACTION = 0.25  # of the labels outside the audit, as in one fold of the classifier's cross-validation


def fit_collection_model(
    model: Model, features: np.ndarray, text_embeddings: np.ndarray, progress: StageProgressCallback | None = None
) -> Model:
    """Train on the unlabelled `(rows, dims)` `features`, with a hash adapted to them and no built-in classes.

    `text_embeddings` is `(classes, dims)`, of the classes that have a text. `model` supplies the feature source.
    """
    class_names = tuple(map(str, range(len(text_embeddings))))
    words = text_embeddings if model.has_text_projection else None
    dataset = Dataset(
        features, class_names=class_names, words=words, source=model.source, multi_label=model.multi_label
    )
    fitted = train(dataset, bits=model.bits, unlabelled=features, progress=progress)
    return replace(
        fitted,
        class_names=(),
        class_attributes=fitted.class_attributes[:0],
        seen=fitted.seen[:0],
        class_text_embeddings=None,
    )


def refit_codes(model: Model, features: np.ndarray) -> Model:
    """Fit only the hash to `(rows, dims)` `features`. Unlike `refit_hash`, it keeps the quantized embeddings."""
    projection = model.codec.rerank_projection
    codec = fit_adapted_codec(projection, model.embed(features), model.bits, np.random.default_rng(0), ignore_progress)
    codec = replace(codec, rerank_projection=projection)
    return replace(model, codec=codec, settings={**model.settings, "hash": "adapted"})


def is_less_accurate(
    new: tuple[Model, Classes],
    old: tuple[Model, Classes],
    features: np.ndarray,
    sample: Sample,
    audit_labels: np.ndarray,
) -> bool:
    """Return whether `new` makes more errors than `old` on held-out labels, by over one standard error.

    Each is a model with its classes before learning. `features` is `(rows, dims)`, of the rows of `sample`.
    `audit_labels` is `(rows,)`, with the class indices that `sample` withholds, and negative values elsewhere.
    A multi-label model's errors are its wrong and missing labels, and the audit is not used.
    """
    is_held_out = np.random.default_rng(0).random(len(features)) < TEST_LABEL_FRACTION
    is_held_out &= sample.labels >= 0
    test_matrix = None if sample.label_matrix is None else sample.label_matrix[is_held_out]
    test_labels = np.where(is_held_out, sample.labels, audit_labels)
    is_test = test_labels >= 0 if test_matrix is None else is_held_out
    if not is_test.any():
        return False

    def count_errors(model: Model, classes: Classes) -> np.ndarray:
        embeddings = model.embed(features)
        training_sample = sample.remove_labels(is_test)._replace(quantized=model.compact(embeddings))
        classes = learn_classes(model, classes, training_sample)
        if test_matrix is None:
            return model.classify(embeddings[is_test], classes, k=1).indices[:, 0] != test_labels[is_test]
        is_predicted = model.compute_probabilities(embeddings[is_test], classes)[0] > 0
        return np.sum(is_predicted != test_matrix, axis=1, where=test_matrix != UNLABELED)

    losses = count_errors(*new).astype(int) - count_errors(*old)
    return bool(losses.sum() > np.linalg.norm(losses))
