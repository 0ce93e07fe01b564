"""The untrained baseline: classification and retrieval on raw features, which shows what training adds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from zerobit.common import metrics
from zerobit.common.batching import map_rows
from zerobit.data.dataset import Dataset
from zerobit.methods.training_set import TrainingSet
from zerobit.model.attribute_schema import AttributeSchema
from zerobit.model.bits import pack_bits
from zerobit.model.networks import l2_normalize


@dataclass(frozen=True)
class BaselineConfig:
    """Parameters of the baseline. The first is a heuristic; the others bound memory."""

    nearest_seen_class_count: int = 3  # seen class means that are averaged into an unseen class's prototype
    max_unprojected_values: int = 1 << 27  # test features with more values are reduced by a random projection
    projected_dims: int = 256  # of that projection


BASELINE = BaselineConfig()


@dataclass(frozen=True, eq=False)
class UntrainedBaseline:
    """The baseline's outputs for the test rows."""

    method_description: str  # the classifier, as a phrase for the report
    scores: np.ndarray | None  # (rows, classes); None if no classifier applies, so that accuracy is at chance
    normalized_features: np.ndarray  # (rows, dims) centred and L2-normalized, after any random projection
    codes: np.ndarray  # uint8 (rows, bits / 8): signs of random projections


def compute_untrained_baseline(
    dataset: Dataset, test_rows: np.ndarray, is_seen: np.ndarray, bits: int, support_rows: np.ndarray
) -> UntrainedBaseline:
    """Score `test_rows` with every applicable untrained classifier, and keep the most accurate one.

    `is_seen` is the model's `(classes,)` mask of seen classes. `support_rows` are the examples of few-shot classes.
    """
    scores_by_method = _compute_candidate_scores(dataset, test_rows, is_seen, support_rows)
    labels = dataset.labels[test_rows]
    # Classifiers are compared by zero-shot accuracy, or by seen accuracy if no test row is of an unseen class.
    class_mask = ~is_seen if (~is_seen)[labels].any() else is_seen
    row_mask = class_mask[labels]

    def compute_accuracy(method: str) -> float:
        predicted = np.where(class_mask, scores_by_method[method][row_mask], -np.inf).argmax(axis=1)
        return metrics.compute_mean_class_accuracy(labels[row_mask], predicted)

    best_method = max(scores_by_method, key=compute_accuracy, default="guessing, as the data has no training rows")

    rng = np.random.default_rng(0)
    dims = dataset.features.shape[1]
    is_large = len(test_rows) * dims > BASELINE.max_unprojected_values and dims > BASELINE.projected_dims
    projection = rng.standard_normal((dims, BASELINE.projected_dims), np.float32)
    vectors = _map_normalized_rows(dataset, test_rows, lambda features: features @ projection if is_large else features)
    vectors -= vectors.mean(axis=0)
    codes = pack_bits(vectors @ rng.standard_normal((vectors.shape[1], bits), np.float32))
    return UntrainedBaseline(best_method, scores_by_method.get(best_method), l2_normalize(vectors), codes)


def _compute_candidate_scores(
    dataset: Dataset, test_rows: np.ndarray, is_seen: np.ndarray, support_rows: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the `(rows, classes)` scores of each applicable classifier, keyed by its description."""
    scores_by_method = {}
    for name, class_vectors in (("a description", dataset.attributes), ("a class's text embedding", dataset.words)):
        if class_vectors is not None and class_vectors.shape[1] == dataset.features.shape[1]:
            method = f"the cosine between an item and {name}"
            scores_by_method[method] = _compute_cosines(dataset, test_rows, np.nan_to_num(class_vectors))
    has_training_rows = dataset.seen.any()
    has_only_seen_rows = is_seen[dataset.labels[test_rows]].all()
    if len(support_rows) or (has_training_rows and not dataset.attribute_names and has_only_seen_rows):
        method = "the nearest mean of a class's training rows or examples"
        scores_by_method[method] = _score_by_centroids(dataset, test_rows, support_rows)
    elif has_training_rows and dataset.attribute_names:
        method = (
            "the nearest class mean, which for an unseen class averages the "
            f"{BASELINE.nearest_seen_class_count} seen classes with the most similar attributes"
        )
        scores_by_method[method] = _score_by_imputed_centroids(dataset, test_rows)
    return scores_by_method


def _compute_cosines(dataset: Dataset, test_rows: np.ndarray, class_vectors: np.ndarray) -> np.ndarray:
    return _map_normalized_rows(dataset, test_rows, lambda features: features @ l2_normalize(class_vectors).T)


def _score_by_centroids(dataset: Dataset, test_rows: np.ndarray, support_rows: np.ndarray) -> np.ndarray:
    """Return `(rows, classes)` cosines with the mean of each class's training and support rows."""
    labeled_rows = np.union1d(dataset.get_labeled_rows("train"), support_rows)
    class_indices, labels = np.unique(dataset.labels[labeled_rows], return_inverse=True)
    training_set = TrainingSet(dataset.features, labeled_rows, labels, dataset.attributes[class_indices])
    centroids = np.zeros((len(dataset.class_names), dataset.features.shape[1]), np.float32)
    centroids[class_indices] = training_set.class_means
    return _compute_cosines(dataset, test_rows, centroids)


def _score_by_imputed_centroids(dataset: Dataset, test_rows: np.ndarray) -> np.ndarray:
    """Return `(rows, classes)` cosines with class means, centred on the mean of the seen classes.

    An unseen class's mean is the average over its nearest seen classes in attribute space.
    """
    is_seen = dataset.seen
    training_rows = dataset.get_labeled_rows("train")
    labels = (np.cumsum(is_seen) - 1)[dataset.labels[training_rows]]
    seen_means = TrainingSet(dataset.features, training_rows, labels, dataset.attributes[is_seen]).class_means
    center = seen_means.mean(axis=0)

    schema = AttributeSchema.fit(dataset.attribute_names, dataset.attributes[is_seen])
    attributes = schema.impute_attributes(dataset.attributes)
    directions = l2_normalize(attributes - attributes[is_seen].mean(axis=0))
    ranked_seen_classes = np.argsort(-directions @ directions[is_seen].T, axis=1, kind="stable")
    prototypes = seen_means[ranked_seen_classes[:, : BASELINE.nearest_seen_class_count]].mean(axis=1)
    prototypes[is_seen] = seen_means
    prototypes = l2_normalize(prototypes - center)
    return _map_normalized_rows(dataset, test_rows, lambda features: l2_normalize(features - center) @ prototypes.T)


def _map_normalized_rows(
    dataset: Dataset, rows: np.ndarray, transform: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    return map_rows(dataset.features, rows, lambda features: transform(l2_normalize(features)))
