"""Fits a trained model's classifier to its labelled training rows, and cross-validates it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from zerobit.classifier.cross_validation import (
    MIN_LABEL_COUNT,
    Fold,
    cross_validate,
    fit_validated_head,
    select_validation_splits,
)
from zerobit.classifier.fitted import hash_labeled_rows
from zerobit.classifier.fitting import Transduction
from zerobit.classifier.sample import SAMPLING, Sample, get_sample_size
from zerobit.classifier.supervised import LabelProblem
from zerobit.common.batching import map_rows
from zerobit.common.progress import ProgressCallback, scale_progress
from zerobit.data.dataset import Dataset
from zerobit.model import Model
from zerobit.model.classes import PackedClasses

MAX_CLASS_COUNT = SAMPLING.max_logits // SAMPLING.size_range[1]  # more classes keep their prototypes alone
# Validation balanced the prototypes against unseen classes, so a zero-shot model keeps them unless the classifier
# removes this fraction of their errors, and gains this much accuracy. Heuristics; not tuned.
MIN_ERROR_REDUCTION = 0.15
MIN_ACCURACY_GAIN = 0.02


def attach_classifier(
    model: Model,
    dataset: Dataset,
    refit_model: Callable[[np.ndarray], Model],
    seed: int,
    report_progress: ProgressCallback,
) -> Model:
    """Return `model` with components for the classes that have training rows, and their accuracy in `expected`.

    `refit_model` trains the model again on some of the labelled rows, so that no fold has seen its held-out rows.
    """
    rng, names = np.random.default_rng(seed), [dataset.class_names[index] for index in np.flatnonzero(dataset.seen)]
    all_labeled_rows = dataset.get_labeled_rows("train")
    if not 2 <= len(names) <= MAX_CLASS_COUNT or len(all_labeled_rows) < MIN_LABEL_COUNT:
        return model
    class_indices = np.array([model.class_names.index(name) for name in names])
    labels = np.append(np.cumsum(dataset.seen) - 1, -1)[dataset.labels]
    labeled_rows = np.sort(rng.permutation(all_labeled_rows)[: SAMPLING.max_labeled_rows])
    sample_rows = np.sort(
        rng.permutation(np.r_[all_labeled_rows, dataset.unlabeled_rows])[: get_sample_size(len(names))]
    )

    def quantize_rows(encoder: Model, rows: np.ndarray) -> Sample:
        quantized = map_rows(dataset.features, rows, lambda features: encoder.compact(encoder.embed(features)))
        return Sample.from_quantized(quantized, labels[rows])

    classes, labeled = model.builtin_classes(), quantize_rows(model, labeled_rows)
    transduction = Transduction.from_sample(
        model, classes.select(class_indices), quantize_rows(model, sample_rows), labeled
    )
    sample_rows = sample_rows[transduction.sample.rows]

    def build_problem(encoder: Model, labeled: Sample) -> LabelProblem:
        prior, collection = encoder.builtin_classes().select(class_indices), quantize_rows(encoder, sample_rows)
        return LabelProblem(encoder, prior, labeled, collection, transduction.pool, has_no_class=False)

    folds = []
    for training_indices, held_out_indices in select_validation_splits(labeled.labels, seed):
        training_rows, held_out_rows = labeled_rows[training_indices], labeled_rows[held_out_indices]
        # Every class needs a training row, so a class's only row is not held out.
        first_rows = all_labeled_rows[np.unique(labels[all_labeled_rows], return_index=True)[1]]
        training_rows = np.union1d(training_rows, first_rows[~np.isin(labels[first_rows], labels[training_rows])])
        if len(held_out_rows := np.setdiff1d(held_out_rows, training_rows)):
            fold_model = refit_model(training_rows)
            problem = build_problem(fold_model, quantize_rows(fold_model, training_rows))
            folds.append(Fold(problem, quantize_rows(fold_model, held_out_rows)))
    if not folds:
        return model
    validation = cross_validate(folds, scale_progress(report_progress, 0.3, 0.8))
    is_prototype_correct = np.concatenate(
        [
            fold.problem.model.scorer.compute_logits(fold.held_out.quantized, fold.problem.classes).argmax(axis=1)
            == fold.held_out.labels
            for fold in folds
        ]
    )
    is_zero_shot = model.has_named_attributes or not dataset.seen.all()
    if is_zero_shot and not _is_clear_gain(validation.is_correct, is_prototype_correct):
        return _add_expected_accuracy(model, is_prototype_correct)
    problem = build_problem(model, labeled)
    fitted_classes = problem.build_classes(fit_validated_head(problem, validation))
    classes = replace(classes.select(np.arange(len(classes))), logit_scale=fitted_classes.logit_scale)
    classes.overwrite(class_indices, fitted_classes)
    return replace(
        _add_expected_accuracy(model, validation.is_correct),
        classifier=PackedClasses.from_classes(classes),
        training_row_hashes=np.unique(hash_labeled_rows(problem.classes, labeled)),
    )


def _is_clear_gain(is_correct: np.ndarray, was_correct: np.ndarray) -> bool:
    """Return whether the gain exceeds both minimums, and two standard errors (McNemar's test)."""
    gain = int(is_correct.sum()) - int(was_correct.sum())
    min_gain = max(MIN_ERROR_REDUCTION * np.sum(~was_correct), MIN_ACCURACY_GAIN * len(is_correct))
    return bool(gain > min_gain and gain > 2 * np.sqrt(np.sum(is_correct != was_correct)))


def _add_expected_accuracy(model: Model, is_correct: np.ndarray) -> Model:
    accuracy = {"accuracy": round(100 * float(is_correct.mean()), 1), "accuracy_rows": len(is_correct)}
    return replace(model, expected={**model.expected, **accuracy})
