"""Builds a `TrainingSet` from a `Dataset`, without test rows or the descriptions of unseen classes.

Without labelled classes there is no seen/unseen split, and all class names contribute to the text embedding statistics.
"""

from dataclasses import dataclass, replace

import numpy as np

from zerobit.data.dataset import Dataset
from zerobit.data.leakage_checks import check_label_leakage, check_time_leakage
from zerobit.encoders import create_encoder
from zerobit.errors import InvalidInput
from zerobit.methods.text_projection import detect_modality_gap, is_text_correlated
from zerobit.methods.training_set import TextEmbeddingStats, TrainingSet
from zerobit.model.attribute_schema import AttributeSchema
from zerobit.model.model import SupervisionKind
from zerobit.model.networks import Network, l2_normalize, make_network
from zerobit.training.clustering import cluster_unlabeled_rows


@dataclass(frozen=True)
class SupervisionConfig:
    """Thresholds that decide which data training uses. Validation dictates the first; the others are heuristics."""

    min_seen_classes: int = 3  # a fold trains on at least two classes and holds out at least one
    # From this many unlabelled rows per labelled row, their clusters describe the class structure better.
    min_unlabeled_ratio: float = 1.5
    min_unlabeled_rows: int = 48  # fewer are not clustered beside labelled rows


SUPERVISION = SupervisionConfig()

# The keys are (has attributes, has informative text embeddings).
_SUPERVISION_BY_MODALITY: dict[tuple[bool, bool], SupervisionKind] = {
    (False, False): "labels",
    (False, True): "words",
    (True, False): "attributes",
    (True, True): "attributes and words",
}


@dataclass(frozen=True, eq=False)
class TrainingInputs:
    """A training set, and the supervision that it provides."""

    supervision: SupervisionKind
    training_set: TrainingSet  # with "collection" supervision, its classes are clusters
    attribute_schema: AttributeSchema
    has_text_embedding_attributes: bool = False  # the dataset's attributes are vectors in the feature space
    has_informative_text: bool = False  # the dataset's text embeddings correlate with its classes


def prepare_training_inputs(dataset: Dataset, seed: int = 0, scaling: Network | None = None) -> TrainingInputs:
    """Validate `dataset`, and select the supervision to train with. `scaling` is applied as features are read."""
    scaling = scaling or make_network()
    rows = dataset.get_labeled_rows("train")
    is_seen = dataset.seen
    check_time_leakage(dataset, np.union1d(rows, dataset.unlabeled_rows))
    check_label_leakage(dataset, rows)
    attribute_count = dataset.attributes.shape[1]
    can_be_text = (
        attribute_count == dataset.features.shape[1]
        and not scaling.steps
        and not np.isnan(dataset.attributes[is_seen]).any()
    )
    if is_seen.sum() < SUPERVISION.min_seen_classes:
        if attribute_count and not can_be_text and dataset.words is None:
            raise InvalidInput(
                f"Training with attributes needs labelled rows of at least {SUPERVISION.min_seen_classes} classes, "
                f"got {is_seen.sum()}. Label more classes, or omit the attributes."
            )
        return _prepare_unsupervised_inputs(dataset, can_be_text, seed, scaling)

    labels = (np.cumsum(is_seen) - 1)[dataset.labels[rows]]
    training_set = TrainingSet(
        dataset.features, rows, labels, np.empty((is_seen.sum(), 0), np.float32), scaling=scaling
    )
    class_means = training_set.class_means
    if np.ptp(class_means, axis=0).max() < 1e-6:
        raise InvalidInput("All seen classes have the same features, up to scale. Check the feature extractor.")
    seen_attributes = dataset.attributes[is_seen]
    has_text_attributes = can_be_text and is_text_correlated(class_means, l2_normalize(seen_attributes))
    schema = AttributeSchema.fit(dataset.attribute_names, seen_attributes, has_common_unit=has_text_attributes)
    text_embeddings = dataset.attributes if has_text_attributes else dataset.words
    if text_embeddings is not None:
        informative_embeddings = _prepare_text_embeddings(text_embeddings[is_seen], class_means)
        text_stats = _compute_text_stats(dataset, training_set, text_embeddings[is_seen])
        training_set = replace(
            training_set,
            text_embeddings=informative_embeddings,
            text_stats=text_stats._replace(name_embeddings=text_embeddings[:0]),
        )
    has_informative_text = training_set.text_embeddings is not None
    if attribute_count and not has_text_attributes:
        attributes = schema.impute_attributes(dataset.attributes[is_seen])
        if np.ptp(attributes, axis=0).max() < 1e-6:
            raise InvalidInput(
                "All seen classes have the same attributes, up to scale. Add attributes that distinguish them."
            )
        training_set = replace(
            training_set,
            attributes=attributes,
            instance_attributes=dataset.instance_attributes,
            impute_attributes=schema.impute_attributes,
        )
    if (
        not training_set.has_descriptions
        and np.count_nonzero(training_set.class_counts > 1) < SUPERVISION.min_seen_classes
    ):
        # Too few classes have both a support row and a query row for validation.
        return _prepare_unsupervised_inputs(dataset, False, seed, scaling)
    if len(dataset.unlabeled_rows) >= max(SUPERVISION.min_unlabeled_ratio * len(rows), SUPERVISION.min_unlabeled_rows):
        rng = np.random.default_rng(seed)
        clusters = cluster_unlabeled_rows(dataset.features, dataset.unlabeled_rows, scaling, rng)
        training_set = replace(training_set, unlabeled_clusters=clusters)
    supervision = _SUPERVISION_BY_MODALITY[training_set.attributes.shape[1] > 0, has_informative_text]
    return TrainingInputs(supervision, training_set, schema, has_text_attributes, has_informative_text)


def _prepare_unsupervised_inputs(
    dataset: Dataset, has_text_attributes: bool, seed: int, scaling: Network
) -> TrainingInputs:
    """Cluster all training rows, ignoring any labels."""
    rows = np.union1d(dataset.get_labeled_rows("train"), dataset.unlabeled_rows)
    if not len(rows):
        raise InvalidInput("The dataset has only test rows. Mark some rows as train in its `split`.")
    training_set = cluster_unlabeled_rows(dataset.features, rows, scaling, np.random.default_rng(seed))
    text_embeddings = dataset.attributes if has_text_attributes else dataset.words
    if text_embeddings is not None:
        training_set = replace(training_set, text_stats=_compute_text_stats(dataset, training_set, text_embeddings))
    columns = slice(None if has_text_attributes else 0)
    schema = AttributeSchema.fit(dataset.attribute_names[columns], dataset.attributes[:, columns], has_common_unit=True)
    return TrainingInputs("collection", training_set, schema, has_text_attributes, text_embeddings is not None)


def _prepare_text_embeddings(text_embeddings: np.ndarray, class_means: np.ndarray) -> np.ndarray | None:
    """L2-normalize `(classes, dims)` `text_embeddings`, or return None if they do not correlate with `class_means`.

    A NaN row is imputed as the class mean plus the other classes' mean offset from class mean to text embedding.
    """
    has_text = ~np.isnan(text_embeddings).any(axis=1)
    text_embeddings = l2_normalize(np.nan_to_num(text_embeddings))
    if has_text.sum() < max(SUPERVISION.min_seen_classes, len(has_text) / 2):
        return None
    if not is_text_correlated(class_means[has_text], text_embeddings[has_text]):
        return None
    mean_offset = (text_embeddings - class_means)[has_text].mean(axis=0)
    return np.where(has_text[:, None], text_embeddings, l2_normalize(class_means + mean_offset))


def _compute_text_stats(dataset: Dataset, training_set: TrainingSet, text_embeddings: np.ndarray) -> TextEmbeddingStats:
    """Take the modality gap from the dataset's encoder if it has one, and otherwise detect it from the data."""
    name_embeddings = l2_normalize(text_embeddings[~np.isnan(text_embeddings).any(axis=1)])
    encoder = create_encoder(dataset.source)
    if encoder is None:
        return TextEmbeddingStats(name_embeddings, detect_modality_gap(training_set.class_means, name_embeddings))
    return TextEmbeddingStats(name_embeddings, encoder.typical_match_cosine is not None, encoder.typical_match_cosine)
