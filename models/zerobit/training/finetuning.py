"""Fine-tunes a dataset's text backbone by self-training, and keeps the result if held-out labels favour it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize_scalar

from zerobit.classifier.cross_validation import assign_folds
from zerobit.classifier.fitting import MIN_LABEL_COUNT, learn_classes
from zerobit.classifier.sample import Sample
from zerobit.common.algebra import find_nearest_neighbors
from zerobit.common.progress import StageProgressCallback
from zerobit.common.sources import attach_tuned_weights, get_base_source
from zerobit.data.dataset import UNLABELED, Dataset
from zerobit.data.dataset_builders import match_tuned_backbone
from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit.model.calibration import softmax
from zerobit.model.classes import PackedClasses
from zerobit.model.networks import l2_normalize

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FinetuningConfig:
    """docs/finetuning.md says which data the values were chosen on."""

    kept_fractions: tuple[float, float] = (0.6, 0.8)  # in each round: of the unlabelled rows predicted as a class
    epoch_count: int = 2  # in each round
    neighbor_count: int = 10  # over which probabilities are smoothed
    max_novelty: float = 0.5  # under the frozen backbone; a row above it may be of no class, and gets no pseudo-label
    max_held_out_rows: int = 1_000
    # These bound time.
    max_unlabeled_rows: int = 8_000
    max_round_rows: int = 20_000


FINETUNING = FinetuningConfig()


class Predictions(NamedTuple):
    """For every row of a dataset, by a model that has learnt from them all."""

    logits: np.ndarray  # (rows, classes); very low for a class that the model lacks
    novelty: np.ndarray  # (rows,)


class HeldOutScore(NamedTuple):
    accuracy: float  # in percent
    brier_score: float  # at `logit_scale`, which minimises it
    logit_scale: float


def train_finetuned_model(
    dataset: Dataset,
    fit_model: Callable[[Dataset], Model],
    fit_teacher: Callable[[Dataset], Model],
    rejected: ArrayLike | None,
    seed: int,
    progress: StageProgressCallback,
) -> Model:
    """Return `fit_model` of the dataset under the tuned backbone, or under the frozen one if that is no worse.

    `fit_teacher` is a faster `fit_model`, whose codes are not used. `rejected` is bool `(rows, classes)`, true for the
    classes that a row is not. A row that rejects all of them is of no class.
    """
    _check_dataset(dataset)
    from zerobit.encoders.text.tuning import TextTuner, TuningExamples

    config, rng = FINETUNING, np.random.default_rng(seed)
    original = dataset = match_tuned_backbone(dataset, get_base_source(dataset.source))
    dataset, rejected = _select_training_rows(dataset, rejected, rng)
    tuner = TextTuner(dataset.source, seed)
    held_out_rows = _select_held_out_rows(dataset.labels, rng)
    hidden_labels = np.where(np.isin(np.arange(len(rejected)), held_out_rows), UNLABELED, dataset.labels)
    progress("Scoring the frozen backbone", 0.0)
    frozen_predictions = _predict_rows(fit_teacher, replace(dataset, labels=hidden_labels))
    is_familiar = frozen_predictions.novelty < config.max_novelty

    def run_round(index: int, current: Dataset, labels: np.ndarray, predictions: Predictions) -> Dataset:
        kept_fraction = config.kept_fractions[index]
        labels = _add_pseudo_labels(current.features, labels, predictions, rejected, is_familiar, kept_fraction)
        examples = TuningExamples(*_build_examples(current, labels, rejected, rng))
        tuner.run_epochs(examples, config.epoch_count, lambda fraction: progress("Fine-tuning", (index + fraction) / 2))
        weights = tuner.export_weights()
        return match_tuned_backbone(dataset, attach_tuned_weights(dataset.source, weights))

    tuned = run_round(0, dataset, hidden_labels, frozen_predictions)
    predictions = _predict_rows(fit_teacher, replace(tuned, labels=hidden_labels))
    if not len(held_out_rows):
        log.warning(
            "There are too few labels to hold %d out, so nothing shows that fine-tuning helps.", MIN_LABEL_COUNT
        )
        return fit_model(run_round(1, tuned, dataset.labels, predictions))
    frozen_score, tuned_score = (
        _score_held_out_rows(entry.logits[held_out_rows], dataset.labels[held_out_rows])
        for entry in (frozen_predictions, predictions)
    )
    if tuned_score.brier_score >= frozen_score.brier_score:
        log.warning(
            "The frozen backbone is kept. On %d held-out labels it has %s, and the tuned one %s.",
            len(held_out_rows),
            *(
                f"{score.accuracy}% accuracy and a Brier score of {score.brier_score:.3f}"
                for score in (frozen_score, tuned_score)
            ),
        )
        return fit_model(original)
    model = fit_model(run_round(1, tuned, dataset.labels, predictions))
    # The backbone has seen every label, so the model's own validation is too optimistic and too confident.
    classes = model.builtin_classes()
    classifier = PackedClasses.from_classes(replace(classes, logit_scale=classes.logit_scale * tuned_score.logit_scale))
    expected = {
        "accuracy": tuned_score.accuracy,
        "frozen_accuracy": frozen_score.accuracy,
        "accuracy_rows": len(held_out_rows),
    }
    return replace(model, classifier=classifier, expected=expected)


def _check_dataset(dataset: Dataset) -> None:
    if dataset.source.get("items") != "text" or not dataset.texts:
        raise InvalidInput("Fine-tuning needs the items' texts, and the data has only features or images.")
    if len(dataset.class_names) < 2:
        raise InvalidInput(f"Fine-tuning needs at least 2 classes, as labels or names, got {len(dataset.class_names)}.")


def _select_training_rows(
    dataset: Dataset, rejections: ArrayLike | None, rng: np.random.Generator
) -> tuple[Dataset, np.ndarray]:
    """Return the labelled rows, those with a rejection, and a sample of the other training rows."""
    shape = len(dataset.labels), len(dataset.class_names)
    rejected = np.zeros(shape, bool) if rejections is None else np.asarray(rejections, bool)
    if rejected.shape != shape:
        raise InvalidInput(
            f"Expected rejected with one row per item and one column per class, {shape}, got {rejected.shape}."
        )
    has_rejection = rejected[dataset.unlabeled_rows].any(axis=1)
    sampled_rows = rng.permutation(dataset.unlabeled_rows[~has_rejection])[: FINETUNING.max_unlabeled_rows]
    rows = np.sort(np.r_[dataset.get_labeled_rows("train"), dataset.unlabeled_rows[has_rejection], sampled_rows])
    return dataset.select_rows(rows), rejected[rows]


def _select_held_out_rows(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a stratified quarter of the labelled rows, without any class's only one; or none if they are too few."""
    rows = np.flatnonzero(assign_folds(labels, int(rng.integers(2**32))) == 0)
    rows = rng.permutation(rows[np.bincount(labels[labels >= 0], minlength=1)[labels[rows]] > 1])
    return rows[: FINETUNING.max_held_out_rows if len(rows) >= MIN_LABEL_COUNT else 0]


def _predict_rows(fit_model: Callable[[Dataset], Model], dataset: Dataset) -> Predictions:
    model = fit_model(dataset)
    columns = np.array([dataset.class_names.index(name) for name in model.class_names])
    embeddings, classes = model.embed(dataset.features), model.builtin_classes()
    if not classes.has_components.all():  # as a catalog would
        classes = learn_classes(model, classes, Sample.from_quantized(model.compact(embeddings)))
    logits = np.full((len(embeddings), len(dataset.class_names)), -1e4, np.float32)
    logits[:, columns], _, novelty = model.compute_probabilities(embeddings, classes)
    return Predictions(logits, novelty)


def _score_held_out_rows(logits: np.ndarray, labels: np.ndarray) -> HeldOutScore:
    targets = labels[:, None] == np.arange(logits.shape[1])

    def compute_brier_score(log_scale: float) -> float:
        return float(np.square(softmax(np.exp(log_scale) * logits) - targets).sum(axis=1).mean())

    solution = minimize_scalar(compute_brier_score, bounds=(-1.5, 0.5), method="bounded")
    accuracy = round(100 * float(np.mean(logits.argmax(axis=1) == labels)), 1)
    return HeldOutScore(accuracy, float(solution.fun), float(np.exp(solution.x)))


def _add_pseudo_labels(
    features: np.ndarray,
    labels: np.ndarray,
    predictions: Predictions,
    rejected: np.ndarray,
    is_familiar: np.ndarray,
    kept_fraction: float,
) -> np.ndarray:
    """Return `labels` with the surest `kept_fraction` of each class's predictions, smoothed over their neighbours."""
    probabilities = softmax(predictions.logits)
    probabilities[labels >= 0] = labels[labels >= 0, None] == np.arange(probabilities.shape[1])
    neighbors = find_nearest_neighbors(l2_normalize(features), min(FINETUNING.neighbor_count, len(features) - 1))
    probabilities += sum(probabilities[column] for column in neighbors.T) / neighbors.shape[1]
    predicted, confidences, labels = probabilities.argmax(axis=1), probabilities.max(axis=1), labels.copy()
    is_eligible = (labels == UNLABELED) & ~rejected[np.arange(len(labels)), predicted]
    for label in np.unique(predicted[is_eligible]):
        rows = np.flatnonzero(is_eligible & (predicted == label))
        rows = rows[np.argsort(-confidences[rows], kind="stable")[: round(kept_fraction * len(rows))]]
        labels[rows[is_familiar[rows]]] = label
    return labels


def _build_examples(
    dataset: Dataset, labels: np.ndarray, rejected: np.ndarray, rng: np.random.Generator
) -> tuple[list[str], list[str], np.ndarray, np.ndarray, float]:
    """Return the fields of `TuningExamples`. A class without rows takes part by its name, if unlabelled rows exist."""
    rows = rng.permutation(np.flatnonzero((labels >= 0) | rejected.any(axis=1)))[: FINETUNING.max_round_rows]
    features = l2_normalize(dataset.features)
    words = np.zeros((len(dataset.class_names), features.shape[1])) if dataset.words is None else dataset.words
    words = l2_normalize(np.nan_to_num(words))
    has_text = words.any(axis=1) & np.array(dataset.class_texts or "", bool)
    classes = np.union1d(labels[labels >= 0], np.flatnonzero(has_text & (dataset.labels < 0).any()))
    is_member = labels[rows, None] == classes
    candidates = np.where(labels[rows, None] >= 0, is_member, ~rejected[rows][:, classes])
    directions = l2_normalize(is_member.T @ features[rows] + words[classes])
    # A row of no class is pushed below the cosine that a labelled row typically has with its nearest wrong class.
    wrong_cosines = np.where(is_member, -1, features[rows] @ directions.T).max(axis=1)
    no_class_cosine = (
        float(np.median(wrong_cosines[labels[rows] >= 0] if is_member.any() else wrong_cosines))
        if rejected.any()
        else -1.0
    )
    # A name that is no nearer to its own class than to most others, such as "A17" or "other", is not an example.
    cosines = words[classes] @ directions.T
    has_name = has_text[classes] & (cosines.diagonal() >= np.quantile(cosines, 0.9, axis=1, method="lower"))
    names = list(compress((dataset.class_texts[label] for label in classes), has_name))
    candidates = np.r_[
        np.c_[candidates, labels[rows] < 0], np.eye(len(classes), len(classes) + 1, dtype=bool)[has_name]
    ]
    return (
        [*(dataset.texts[row] for row in rows), *names],
        ["text"] * len(rows) + ["words"] * len(names),
        candidates,
        directions,
        no_class_cosine,
    )
