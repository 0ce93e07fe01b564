"""Selects the adaptation rate (`Model.trust`) by simulating unsupervised adaptation on the validation folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from zerobit.classifier.fitting import fit_classifier
from zerobit.classifier.prototypes import apply_updates
from zerobit.classifier.sample import Sample
from zerobit.common import metrics
from zerobit.model import Model
from zerobit.model.hash_codec import HashCodec
from zerobit.training.validation import FittedFold


@dataclass(frozen=True)
class AdaptationTuningConfig:
    """The search for the adaptation rate. The sizes bound training time; the other values are heuristics."""

    rate_grid: tuple[float, ...] = (0.0, 0.25, 0.5, 0.7)  # the first rate is the baseline that gains are measured from
    max_fold_count: int = 3  # folds that are simulated
    max_unseen_rows_per_fold: int = 700  # of held-out classes; seen classes contribute up to half as many
    negative_gain_weight: float = 2.0  # a loss counts more than a gain, because catalogs adapt automatically
    min_relative_gain: float = 0.85  # a few folds cannot distinguish a gain above this fraction of the best
    max_rate_above_harmonic: float = 0.05  # the rate may exceed the expected harmonic mean by this much


ADAPTATION_TUNING = AdaptationTuningConfig()


def tune_adaptation_rate(model: Model, fitted_folds: Sequence[FittedFold], codecs: Sequence[HashCodec]) -> float:
    """Return the highest rate whose gain in the harmonic mean is near the best. `codecs` has one codec per fold."""
    config = ADAPTATION_TUNING
    rates = np.array(config.rate_grid)
    gains = np.array(
        [
            _compute_harmonic_gains(model, fitted_fold, codec, rates)
            for fitted_fold, codec in zip(fitted_folds[: config.max_fold_count], codecs, strict=False)
        ]
    )
    scores = np.minimum(gains, config.negative_gain_weight * gains).mean(axis=0)
    best_rate = rates[scores >= config.min_relative_gain * scores.max()].max()
    # Where most items are misclassified, a gain on a few held-out classes is too likely to be noise.
    return min(float(best_rate), model.expected.get("harmonic", 100.0) / 100 + config.max_rate_above_harmonic)


def _compute_harmonic_gains(model: Model, fitted_fold: FittedFold, codec: HashCodec, rates: np.ndarray) -> np.ndarray:
    """Return each rate's change in the harmonic mean on all validation rows, after adapting to a subset of them."""
    model = replace(model, space=fitted_fold.space, codec=codec, trust=1.0)
    is_unseen = fitted_fold.unseen_row_mask
    labels = fitted_fold.fold.labels
    max_rows = ADAPTATION_TUNING.max_unseen_rows_per_fold
    stored_rows = np.r_[np.flatnonzero(is_unseen)[:max_rows], np.flatnonzero(~is_unseen)[: max_rows // 2]]
    sample = Sample.from_quantized(model.compact(fitted_fold.embeddings[stored_rows]))
    updates = fit_classifier(model, fitted_fold.classes, sample).updates
    harmonic_means = []
    for rate in rates:
        classes = apply_updates(model, fitted_fold.classes, np.c_[updates[:, :-1], rate * updates[:, -1]])
        predicted = model.classify(fitted_fold.embeddings, classes, k=1).indices[:, 0]
        accuracies = [
            metrics.compute_mean_class_accuracy(labels[row_mask], predicted[row_mask])
            for row_mask in (is_unseen, ~is_unseen)
            if row_mask.any()
        ]
        harmonic_means.append(metrics.compute_harmonic_mean(accuracies[0], accuracies[-1]))
    return np.array(harmonic_means) - harmonic_means[0]
