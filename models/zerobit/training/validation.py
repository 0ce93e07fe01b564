"""Class-wise cross-validation, in which held-out seen classes simulate unseen ones, and the search that it scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from zerobit.common import metrics
from zerobit.methods.base import Hyperparameter, MethodSettings
from zerobit.methods.training_set import TrainingSet, compute_class_means
from zerobit.model.classes import Classes
from zerobit.model.space import EmbeddingSpace

# Increasing seen-class penalties, and the seen and the unseen accuracy at each: see `compute_seen_unseen_curve`.
SeenUnseenCurve = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class ValidationConfig:
    """Sizes of the folds. The maximums bound validation time on large datasets; the other values are heuristics."""

    max_rows: int = 20_000  # more rows are sampled
    max_classes: int = 1_000  # more classes are sampled
    max_held_out_rows: int = 1_500  # per fold, for the seen and for the held-out classes separately
    support_rows_per_class: int = 5  # examples that define a held-out class when classes have no descriptions
    text_equivalent_example_count: int = 2  # examples that are about as informative as a class name
    min_relative_harmonic: float = 0.98  # penalties that reach this fraction of the best harmonic mean are its peak


VALIDATION = ValidationConfig()


@dataclass(frozen=True, eq=False)
class ValidationFold:
    """A split that holds out a fifth of the classes, and a fifth of the other classes' rows."""

    training_set: TrainingSet
    full_set: TrainingSet  # before the split; has the descriptions of all classes
    seen: np.ndarray  # (classes,) bool: False for held-out classes
    features: np.ndarray  # (rows, dims) validation rows, of held-out and then of seen classes
    labels: np.ndarray  # (rows,) class indices in `full_set`
    support_rows: np.ndarray  # rows of `full_set` that define the held-out classes when there are no descriptions


def _count_support_rows(training_set: TrainingSet) -> int:
    if training_set.has_descriptions:
        return 0
    return VALIDATION.text_equivalent_example_count if training_set.text_stats else VALIDATION.support_rows_per_class


def _sample_classes(training_set: TrainingSet, rng: np.random.Generator) -> TrainingSet:
    """Keep at most `max_classes` random classes. Without descriptions, single-row classes are dropped first."""
    class_count = len(training_set.class_counts)
    if class_count <= VALIDATION.max_classes:
        return training_set
    is_unusable = (training_set.class_counts < 2) & (not training_set.has_descriptions)
    priorities = rng.permutation(class_count) + class_count * is_unusable
    is_kept = priorities <= np.sort(priorities)[VALIDATION.max_classes - 1]
    return training_set.select_rows(np.flatnonzero(is_kept[training_set.labels]))


def make_folds(training_set: TrainingSet, fold_count: int, rng: np.random.Generator) -> list[ValidationFold]:
    """Split a sample of `training_set` `fold_count` times, holding out successive fifths of the shuffled classes."""
    full_set = _sample_classes(training_set, rng).sample_rows(VALIDATION.max_rows, rng)
    labels, class_counts = full_set.labels, full_set.class_counts
    support_counts = np.minimum(_count_support_rows(full_set), class_counts // 2)
    class_order = rng.permutation(len(class_counts))
    if not full_set.has_descriptions:
        class_order = class_order[support_counts[class_order] > 0]
    held_out_count = min(max(2, round(len(class_order) / 5)), len(class_counts) - 2)
    folds = []
    for fold_index in range(fold_count):
        is_seen_class = np.ones(len(class_counts), bool)
        is_seen_class[np.roll(class_order, -(fold_index * len(class_order) // 5))[:held_out_count]] = False
        ranks = full_set.sample_within_class_ranks(rng)
        is_seen_row = is_seen_class[labels]
        is_seen_query = is_seen_row & (ranks < ((class_counts + 3) // 5)[labels])  # a class's only row is trained on
        is_support = ~is_seen_row & (ranks < support_counts[labels])
        query_rows = np.concatenate(
            [_sample_balanced_rows(row_mask, ranks) for row_mask in (~is_seen_row & ~is_support, is_seen_query)]
        )
        folds.append(
            ValidationFold(
                training_set=full_set.select_rows(np.flatnonzero(is_seen_row & ~is_seen_query)),
                full_set=full_set,
                seen=is_seen_class,
                features=full_set.read_features(query_rows),
                labels=labels[query_rows],
                support_rows=np.flatnonzero(is_support),
            )
        )
    return folds


def _sample_balanced_rows(row_mask: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return at most `max_held_out_rows` rows of `row_mask`, by within-class rank, so that classes stay balanced."""
    rows = np.flatnonzero(row_mask)
    return rows[np.argsort(ranks[rows], kind="stable")[: VALIDATION.max_held_out_rows]]


@dataclass(frozen=True, eq=False)
class FittedFold:
    """An embedding space fitted to one fold's training set, with the embeddings of that fold's validation rows."""

    fold: ValidationFold
    space: EmbeddingSpace
    embeddings: np.ndarray  # (rows, width)

    @classmethod
    def from_space(cls, fold: ValidationFold, space: EmbeddingSpace) -> FittedFold:
        return cls(fold, space, space.feature_projection(fold.features))

    @cached_property
    def classes(self) -> Classes:
        """Trained prototypes for the seen classes; the others come from their descriptions or support rows."""
        space, fold = self.space, self.fold
        full_set = fold.full_set
        has_only_text = full_set.text_embeddings is not None and not full_set.attributes.shape[1]
        prototypes = space.combine_descriptions(
            None if has_only_text else space.attribute_projection(full_set.attributes), full_set.text_embeddings
        )
        if len(fold.support_rows):
            support_embeddings = space.feature_projection(full_set.read_features(fold.support_rows))
            support_labels = (np.cumsum(~fold.seen) - 1)[full_set.labels[fold.support_rows]]
            support_means = compute_class_means(support_embeddings, support_labels)
            prototypes[~fold.seen] = space.refine_prototypes(None, 0, support_means, 1)
        prototypes[fold.seen] = space.seen_prototypes
        return replace(Classes.from_prototypes(prototypes), seen=fold.seen)

    @cached_property
    def scores(self) -> np.ndarray:
        """`(rows, classes)` uncalibrated scores."""
        return self.space.compute_scores(self.embeddings, self.classes)

    @cached_property
    def unseen_row_mask(self) -> np.ndarray:
        """`(rows,)` bool: True for the rows of held-out classes."""
        return ~self.fold.seen[self.fold.labels]

    @cached_property
    def zero_shot_class_accuracies(self) -> np.ndarray:
        """`(held-out classes,)` accuracies, with only the held-out classes as candidates."""
        predicted = np.where(self.fold.seen, -np.inf, self.scores[self.unseen_row_mask]).argmax(axis=1)
        accuracies = metrics.compute_class_accuracies(
            self.fold.labels[self.unseen_row_mask], predicted, len(self.fold.seen)
        )
        return accuracies[~self.fold.seen]

    @cached_property
    def seen_unseen_curve(self) -> SeenUnseenCurve:
        return metrics.compute_seen_unseen_curve(self.scores, self.fold.labels, self.fold.seen)


def find_best_seen_penalty(curves: Sequence[SeenUnseenCurve]) -> tuple[float, float]:
    """Return the seen-class penalty that maximizes the harmonic mean of the averaged `curves`, and that maximum."""
    min_penalty, max_penalty = np.quantile(np.concatenate([curve[0] for curve in curves]), (0.02, 0.98))
    penalties = np.linspace(min_penalty, max_penalty, 101)
    interpolated_curves = [
        [np.interp(penalties, curve_penalties, accuracies) for accuracies in seen_and_unseen]
        for curve_penalties, *seen_and_unseen in curves
    ]
    seen_accuracies, unseen_accuracies = np.mean(interpolated_curves, axis=0)
    harmonic_means = metrics.compute_harmonic_mean(seen_accuracies, unseen_accuracies)
    if not harmonic_means.any():
        # The seen classes have no validation rows. A high penalty leaves them only the rows with the largest margins.
        return float(penalties[-10]), 0.0
    # The peak is flat and noisy, so its median is a better estimate than the argmax.
    is_peak = harmonic_means >= VALIDATION.min_relative_harmonic * harmonic_means.max()
    return float(np.median(penalties[is_peak])), float(harmonic_means.max())


def compute_zero_shot_accuracy(fitted_folds: Sequence[FittedFold]) -> float:
    return float(np.mean([fitted.zero_shot_class_accuracies for fitted in fitted_folds]))


def compute_validation_score(fitted_folds: Sequence[FittedFold]) -> float:
    """Return the tuning objective: the mean of the zero-shot accuracy and the best harmonic mean."""
    _, harmonic_mean = find_best_seen_penalty([fitted.seen_unseen_curve for fitted in fitted_folds])
    return (compute_zero_shot_accuracy(fitted_folds) + harmonic_mean) / 2


def run_coordinate_search(
    search_space: Mapping[str, Hyperparameter],
    fixed_settings: MethodSettings,
    compute_score: Callable[[MethodSettings], float],
    margin: float,
) -> dict[str, float]:
    """Maximize `compute_score` greedily, in one pass over the settings that are not in `fixed_settings`.

    Each setting moves up its grid from the default, or else down, while a step gains more than `margin`.
    """
    best_settings = {name: parameter.default for name, parameter in search_space.items()} | dict(fixed_settings)
    best_score = compute_score(best_settings)
    for name, parameter in search_space.items():
        if name in fixed_settings or not parameter.grid:
            continue
        default_index = parameter.grid.index(parameter.default)
        for values in (parameter.grid[default_index + 1 :], parameter.grid[:default_index][::-1]):
            for value in values:
                candidate = best_settings | {name: value}
                score = compute_score(candidate)
                if score <= best_score + margin:
                    break
                best_settings, best_score = candidate, score
            if best_settings[name] != parameter.default:
                break
    return best_settings
