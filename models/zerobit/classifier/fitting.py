"""Fits the classifier of a collection: the prototypes by transduction, and then the components to the labels."""

from dataclasses import dataclass

import numpy as np

from zerobit.classifier.cross_validation import (
    MIN_LABEL_COUNT,
    Fold,
    ValidationResult,
    cross_validate,
    fit_validated_head,
    select_validation_splits,
)
from zerobit.classifier.fitted import FittedClassifier, find_training_rows
from zerobit.classifier.mixture import Mixture, fit_mixture
from zerobit.classifier.multi_label import MultiLabelProblem
from zerobit.classifier.prototypes import add_labels, apply_updates, estimate_updates, get_update_size
from zerobit.classifier.sample import NO_CLASS, UNLABELED, ProjectedSample, Sample, get_sample_size
from zerobit.classifier.supervised import LabelProblem, PseudoLabelPool
from zerobit.common.progress import ProgressCallback, StageProgressCallback, ignore_progress, scale_progress
from zerobit.model import Model
from zerobit.model.classes import Classes

MIN_SAMPLE_ROWS = 12  # fewer distinct rows are not clustered


@dataclass(frozen=True, eq=False)
class Transduction:
    """What the unlabelled items contribute to a fit. Class indices are those of `sample.classes`."""

    sample: ProjectedSample
    labeled: Sample
    labeled_rows: np.ndarray  # (labeled rows,) indices into the `labeled` that was passed
    updates: np.ndarray
    pool: PseudoLabelPool | None

    @classmethod
    def from_sample(
        cls,
        model: Model,
        classes: Classes,
        sample: Sample,
        labeled: Sample,
        report_progress: ProgressCallback = ignore_progress,
    ) -> Transduction:
        projected = ProjectedSample.from_sample(model, classes, sample, np.unique(labeled.labels[labeled.labels >= 0]))
        class_count, items = len(projected.classes), projected.items
        labeled = labeled.select_classes(projected.class_indices)
        rows = np.flatnonzero(labeled.has_feedback)
        labeled = labeled.select_rows(rows)
        rejects_all = np.bincount(labeled.rejected[:, 0], minlength=len(rows)) == class_count
        labeled = labeled._replace(labels=np.where(rejects_all, NO_CLASS, labeled.labels))
        if len(projected.rows) < MIN_SAMPLE_ROWS or (items.labels != UNLABELED).all():
            return cls(projected, labeled, rows, np.zeros((class_count, get_update_size(model)), np.float32), None)
        mixture = fit_mixture(projected, labeled, report_progress)
        memberships = mixture.memberships[:, :class_count] * (items.labels == UNLABELED)[:, None]
        updates = estimate_updates(projected.classes, projected.embeddings, memberships, mixture.adaptation_rates)
        label_count, unlabeled_count = np.sum(labeled.labels != UNLABELED), np.sum(items.labels == UNLABELED)
        can_self_train = MIN_LABEL_COUNT <= label_count < unlabeled_count
        return cls(projected, labeled, rows, updates, _build_pool(projected, mixture) if can_self_train else None)

    def build_problem(self, rows: np.ndarray) -> tuple[LabelProblem, np.ndarray]:
        """Return the problem of fitting `rows` of `labeled`, and the prototype updates that include those labels."""
        model, classes, labeled = self.sample.model, self.sample.classes, self.labeled.select_rows(rows)
        updates = add_labels(model, classes, self.updates, labeled)
        has_no_class = classes.no_class is not None or NO_CLASS in self.labeled.labels
        prior = apply_updates(model, classes, updates)
        return LabelProblem(model, prior, labeled, self.sample.items, self.pool, has_no_class), updates

    def build_fold(self, training_rows: np.ndarray, held_out_rows: np.ndarray) -> Fold:
        return Fold(self.build_problem(training_rows)[0], self.labeled.select_rows(held_out_rows))

    def select_hyperparameters(self, report_progress: ProgressCallback = ignore_progress) -> ValidationResult:
        """Cross-validate the fit to `labeled`, which has at least `MIN_LABEL_COUNT` labels."""
        splits = select_validation_splits(self.labeled.labels)
        return cross_validate([self.build_fold(*split) for split in splits], report_progress)


def _build_pool(sample: ProjectedSample, mixture: Mixture) -> PseudoLabelPool:
    """A row is of a known class if it belongs to a class that is present, or to a cluster with a labelled row."""
    is_labeled = sample.items.labels != UNLABELED
    is_known = np.minimum(mixture.memberships[is_labeled].sum(axis=0), 1)
    is_known[: len(sample.classes)] = mixture.presence
    return PseudoLabelPool(sample.neighbors, mixture.memberships @ is_known * ~is_labeled)


def fit_classifier(
    model: Model,
    classes: Classes,
    sample: Sample,
    labeled: Sample | None = None,
    progress: StageProgressCallback | None = None,
) -> FittedClassifier:
    """Learn from a collection's items and labels.

    Args:
        model: The model that quantized the items.
        classes: The classes as they were trained or described, without the result of an earlier fit.
        sample: A uniform sample of the collection, of about `get_sample_size` rows.
        labeled: The items that have a label or a rejection. The default is those of `sample`.
        progress: Called with a stage's name and its completed fraction.
    """
    report_progress = (lambda fraction: progress("Learning", fraction)) if progress else ignore_progress
    result = FittedClassifier(
        np.zeros((len(classes), get_update_size(model)), np.float32),
        np.full(len(classes), None),
        np.zeros(len(classes), np.float32),
    )
    labeled = labeled or sample
    labeled = labeled.select_rows(labeled.has_feedback & ~find_training_rows(model, classes, labeled))
    if model.multi_label:  # transduction assumes that each item has one class
        if len(classes) and len(labeled.labels):
            label_problem = MultiLabelProblem(model, classes, labeled, sample)
            label_validation = label_problem.cross_validate(0, scale_progress(report_progress, 0.0, 0.8))
            result = result._replace(components=label_problem.fit_components(label_validation))
    elif len(classes) and len(sample.labels):
        transduction = Transduction.from_sample(
            model, classes, sample, labeled, scale_progress(report_progress, 0.0, 0.3)
        )
        class_indices, labels = transduction.sample.class_indices, transduction.labeled.labels
        result.updates[class_indices] = transduction.updates
        if np.count_nonzero(labels != UNLABELED) >= MIN_LABEL_COUNT:
            validation = transduction.select_hyperparameters(scale_progress(report_progress, 0.3, 0.8))
            problem, result.updates[class_indices] = transduction.build_problem(np.arange(len(labels)))
            fitted_classes = problem.build_classes(fit_validated_head(problem, validation))
            result.components[class_indices] = fitted_classes.components
            result.novelty_biases[class_indices] = fitted_classes.novelty_bias
            result = result._replace(
                no_class_components=fitted_classes.no_class_components, logit_scale=fitted_classes.logit_scale
            )
    report_progress(1.0)
    return result


def learn_classes(
    model: Model, classes: Classes, sample: Sample, progress: StageProgressCallback | None = None
) -> Classes:
    """Return `classes` as a catalog would have them after learning from all of `sample`. See `fit_classifier`."""
    rows = np.sort(np.random.default_rng(0).permutation(len(sample.labels))[: get_sample_size(len(classes))])
    classifier = fit_classifier(model, classes, sample.select_rows(rows), sample, progress)
    if model.multi_label:
        return classifier.apply_to_classes(model, classes)
    is_unfitted = np.append(~classifier.is_fitted, [False, False])  # UNLABELED and NO_CLASS index the end
    labels = np.where(is_unfitted[sample.labels], sample.labels, UNLABELED)
    return classifier.apply_to_classes(
        model, classes, sample._replace(labels=labels, rejected=sample.rejected[is_unfitted[sample.rejected[:, 1]]])
    )
