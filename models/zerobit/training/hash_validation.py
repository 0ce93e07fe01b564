"""Tunes the rerank projection for the mean average precision of retrieving held-out classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from zerobit.common.metrics import compute_average_precision
from zerobit.hashing.trainer import HashTrainer
from zerobit.methods.base import Hyperparameter, MethodSettings
from zerobit.model.bits import pack_bits, unpack_signs
from zerobit.model.hash_codec import HashCodec
from zerobit.model.networks import Network
from zerobit.training.validation import FittedFold, run_coordinate_search

PROJECTION_SEARCH_SPACE = {  # the parameters of `ScatterDecomposition.build_rerank_projection`
    "openness": Hyperparameter(0.15, (0.005, 0.04, 0.15, 0.5, 1.5)),
    "evenness": Hyperparameter(0.1, (0.0, 0.1, 0.2, 0.3)),
}
_DISTANCE_SCALE = -30_000  # maps cosines to distances within the range of int16


@dataclass(frozen=True)
class ProjectionTuningConfig:
    """The search for the projection's settings. The sizes bound training time; the margin is a heuristic."""

    max_rows_per_fold: int = 4_000  # training rows that the projection is fitted to
    max_queries_per_fold: int = 100  # rows of held-out classes that serve as queries
    min_improvement: float = 0.001  # in log mAP, required to move a setting


PROJECTION_TUNING = ProjectionTuningConfig()


def tune_rerank_projection(
    fitted_folds: Sequence[FittedFold], hash_name: str, bits: int, rng: np.random.Generator
) -> tuple[MethodSettings, list[HashCodec], list[FittedFold]]:
    """Return the best projection settings, each fold's codec, and the folds with embeddings decoded from codes."""
    trainers = [
        HashTrainer(fitted.space, fitted.fold.training_set, rng, PROJECTION_TUNING.max_rows_per_fold)
        for fitted in fitted_folds
    ]

    def compute_log_map(settings: MethodSettings) -> float:
        precisions = [
            _compute_mean_average_precision(fitted_fold, trainer.scatter.build_rerank_projection(**settings))
            for fitted_fold, trainer in zip(fitted_folds, trainers, strict=True)
        ]
        return float(np.log(np.mean(precisions) + 1e-9))

    settings = run_coordinate_search(PROJECTION_SEARCH_SPACE, {}, compute_log_map, PROJECTION_TUNING.min_improvement)
    codecs = [trainer.fit_codec(hash_name, bits, settings, None) for trainer in trainers]
    decoded_folds = []
    for fitted_fold, codec in zip(fitted_folds, codecs, strict=True):
        decoded = codec.decoder(unpack_signs(pack_bits(codec.encoder(fitted_fold.embeddings))))
        decoded_folds.append(replace(fitted_fold, embeddings=fitted_fold.space.normalize_embeddings(decoded)))
    return settings, codecs, decoded_folds


def _compute_mean_average_precision(fitted_fold: FittedFold, rerank_projection: Network) -> float:
    """Return the mAP when rows of held-out classes rank all other validation rows by projected cosine."""
    vectors = rerank_projection(fitted_fold.embeddings)
    labels = fitted_fold.fold.labels
    queries = np.flatnonzero(fitted_fold.unseen_row_mask)[: PROJECTION_TUNING.max_queries_per_fold]
    distances = (vectors[queries] @ vectors.T * _DISTANCE_SCALE).astype(np.int16)
    precisions = [
        compute_average_precision(np.delete(query_distances, query), np.delete(labels == labels[query], query))
        for query, query_distances in zip(queries, distances, strict=True)
    ]
    return float(np.mean(precisions))
