"""Fits a `HashCodec` with any of the named hashes to a sample of the training set."""

from dataclasses import dataclass, replace

import numpy as np

from zerobit.common.progress import ProgressCallback
from zerobit.hashing import linear
from zerobit.hashing.learned import build_initial_encoder, fit_learned_encoder
from zerobit.hashing.scatter import RERANK_PROJECTION, ScatterDecomposition
from zerobit.methods.base import MethodSettings
from zerobit.methods.training_set import TrainingSet
from zerobit.model.hash_codec import HashCodec
from zerobit.model.networks import l2_normalize
from zerobit.model.space import EmbeddingSpace

LINEAR_HASHES = {"itq": linear.fit_itq_encoder, "lsh": linear.fit_lsh_encoder, "sign": linear.fit_sign_encoder}
HASH_NAMES = ("learned", *LINEAR_HASHES)


@dataclass(frozen=True)
class HashSampleConfig:
    """Sizes of the sample that a hash is fitted to. They are heuristics, and are not tuned by validation."""

    max_rows: int = 16_000  # bounds training time and memory
    min_unlabeled_rows: int = 20  # the smallest collection that an adapted hash accepts
    min_rows_without_padding: int = 300  # fewer rows do not span the directions in which unseen classes differ
    rows_per_padding_class: int = 3  # rows in each random class that pads a smaller sample


HASH_SAMPLE = HashSampleConfig()


class HashTrainer:
    """Embeds and decomposes a sample of a training set once, so that several hashes can be fitted to it."""

    def __init__(
        self,
        space: EmbeddingSpace,
        training_set: TrainingSet,
        rng: np.random.Generator,
        max_rows: int = HASH_SAMPLE.max_rows,
    ) -> None:
        source_set = training_set.unlabeled_clusters or training_set
        sample = source_set.sample_rows(max_rows, rng)
        embeddings = np.concatenate([space.feature_projection(features) for features, _ in sample.iter_chunks()])
        labels = sample.labels
        quantized_size = RERANK_PROJECTION.default_quantized_size
        if training_set.text_stats and not training_set.text_stats.has_modality_gap:
            quantized_size = RERANK_PROJECTION.text_quantized_size
        missing_row_count = HASH_SAMPLE.min_rows_without_padding - len(source_set)
        if training_set.is_open_set and missing_row_count > 0:
            class_count = missing_row_count // HASH_SAMPLE.rows_per_padding_class + 1
            embeddings, labels = _pad_with_random_classes(embeddings, labels, class_count, rng)
            if len(sample) < RERANK_PROJECTION.default_quantized_size:
                quantized_size = RERANK_PROJECTION.max_principal_axes
        self.embeddings = embeddings
        self.scatter = replace(ScatterDecomposition.from_labels(embeddings, labels), quantized_size=quantized_size)
        self.rng = rng

    def fit_codec(
        self, hash_name: str, bits: int, projection_settings: MethodSettings, report_progress: ProgressCallback | None
    ) -> HashCodec:
        """Fit the hash `hash_name`. If `report_progress` is None, the learned hash is initialized but not trained."""
        if hash_name in LINEAR_HASHES:
            encoder = LINEAR_HASHES[hash_name](self.embeddings, bits, self.rng)
        elif report_progress is None:
            encoder = build_initial_encoder(self.scatter, projection_settings, bits, self.rng)
        else:
            encoder = fit_learned_encoder(self.scatter, projection_settings, bits, self.rng, report_progress)
        decoder = linear.fit_decoder(encoder, self.embeddings, self.rng)
        return HashCodec(encoder, decoder, self.scatter.build_rerank_projection(**projection_settings))


def _pad_with_random_classes(
    embeddings: np.ndarray, labels: np.ndarray, class_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Append `class_count` classes in random directions. Otherwise all bits would encode the span of a few rows."""
    center = embeddings.mean(axis=0)
    radius = np.linalg.norm(embeddings - center, axis=1).mean()
    padding_labels = np.arange(class_count).repeat(HASH_SAMPLE.rows_per_padding_class)
    means = l2_normalize(rng.standard_normal((class_count, len(center)), np.float32))
    residuals = l2_normalize(rng.standard_normal((len(padding_labels), len(center)), np.float32))
    padding_rows = center + radius * l2_normalize(means[padding_labels] + residuals)
    return np.r_[embeddings, padding_rows], np.r_[labels, labels.max() + 1 + padding_labels]
