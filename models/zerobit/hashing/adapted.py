"""Fits a hash to the unlabelled collection that it will index, with nearest neighbours as positive pairs."""

from dataclasses import dataclass, replace

import numpy as np

from zerobit.common.algebra import find_nearest_neighbors
from zerobit.common.progress import ProgressCallback
from zerobit.hashing.contrastive import train_encoder
from zerobit.hashing.linear import fit_decoder
from zerobit.hashing.scatter import RERANK_PROJECTION, ScatterDecomposition
from zerobit.model.hash_codec import HashCodec
from zerobit.model.networks import Network, make_network


@dataclass(frozen=True)
class AdaptedHashConfig:
    """Hyperparameters of the adapted hash. They are fixed heuristics, as there are no labels to validate them on."""

    max_step_count: int = 1000  # bounds training time
    neighbor_count: int = 5  # out-degree of the nearest-neighbour graph
    random_walk_length: int = 3  # edges walked from an anchor to its positive
    reconstruction_weight: float = 0.2  # of the reconstruction loss, relative to InfoNCE
    openness: float = 0.05  # see `ScatterDecomposition.compute_weighted_axes`
    evenness: float = 0.1  # likewise


ADAPTED_HASH = AdaptedHashConfig()


def fit_adapted_codec(
    initial_projection: Network,
    embeddings: np.ndarray,
    bits: int,
    rng: np.random.Generator,
    report_progress: ProgressCallback,
    pseudo_labels: tuple[np.ndarray, np.ndarray] | None = None,
) -> HashCodec:
    """Fit a hash and a new rerank projection to float32 `(rows, width)` `embeddings`.

    A positive pair is the two ends of a random walk on the nearest-neighbour graph under `initial_projection`.
    `pseudo_labels` holds `(rows,)` labels and `(rows,)` confidences. With probability sqrt(confidence), a row is
    instead paired with a random row of the same label.
    """
    config = ADAPTED_HASH
    vectors = initial_projection(embeddings)
    neighbors = find_nearest_neighbors(vectors, config.neighbor_count)
    # The mean of a row's neighbours substitutes for its class mean.
    neighbor_means = np.mean([embeddings[column] for column in neighbors.T], axis=0)
    scatter = replace(
        ScatterDecomposition.from_means_and_residuals(neighbor_means, embeddings - neighbor_means),
        quantized_size=min(vectors.shape[1], RERANK_PROJECTION.text_quantized_size),
    )
    rerank_projection = scatter.build_rerank_projection(config.openness, config.evenness)
    vectors = rerank_projection(embeddings)

    labels, confidences = pseudo_labels or (np.zeros(len(vectors), np.intp), np.zeros(len(vectors)))
    label_order = np.argsort(labels, kind="stable")
    label_starts, label_ends = (np.searchsorted(labels[label_order], labels, side) for side in ("left", "right"))

    def sample_pairs(pair_count: int) -> np.ndarray:
        anchors = positives = rng.integers(len(vectors), size=pair_count)
        for _ in range(config.random_walk_length):
            positives = neighbors[positives, rng.integers(config.neighbor_count, size=pair_count)]
        if pseudo_labels:
            same_label_rows = label_order[rng.integers(label_starts[anchors], label_ends[anchors])]
            positives = np.where(rng.random(pair_count) < np.sqrt(confidences[anchors]), same_label_rows, positives)
        return vectors[np.r_[anchors, positives]]

    step_count = min(config.max_step_count, 100 + len(vectors) // 2)
    layers = train_encoder(sample_pairs, bits, step_count, config.reconstruction_weight, rng, report_progress)
    encoder = make_network(*rerank_projection.steps, *layers)
    return HashCodec(encoder, fit_decoder(encoder, embeddings, rng), rerank_projection)
