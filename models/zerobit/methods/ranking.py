"""SRS and BRS, from "Visual Space Optimization for Zero-shot Learning".

Two perceptrons embed features and attributes in a shared space, which is initialised as the feature space. A ranking
loss, simple in SRS and bidirectional in BRS, minimises the distance between an item and its class. A structure loss
minimises the distance between items of one class.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from zerobit.methods.base import FitContext, Hyperparameter, Method, MethodSettings
from zerobit.methods.training_set import TrainingSet
from zerobit.model.networks import L2Normalization
from zerobit.model.space import EmbeddingSpace

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class WarmUpConfig:
    """Pretraining of the attribute branch on the class means, so that items are not optimised toward untrained
    prototypes. The values are heuristics; validation does not tune them.
    """

    step_count: int = 60  # full-batch steps
    learning_rate: float = 3e-3  # at the first step


WARM_UP = WarmUpConfig()


def compute_hinge_loss(positive_distances: Tensor, negative_distances: Tensor, margin: float) -> Tensor:
    """Eqs. 11 and 15 on `(items,)` squared distances. The adaptive margin (Eqs. 12, 13, 16) has no gradient."""
    adaptive_margins = margin * (positive_distances + negative_distances).detach()
    return (adaptive_margins + positive_distances - negative_distances).relu().mean()


def find_hardest_negatives(distances: Tensor, is_same_class: Tensor) -> Tensor:
    """`(rows,)`: each row's minimum distance to another class. Where there is none, a value beyond any margin."""
    return distances.masked_fill(is_same_class, 1e9).min(dim=1).values


def compute_simple_ranking_loss(distances: Tensor, is_true_class: Tensor, settings: MethodSettings) -> Tensor:
    """Eq. 8, from `(items, classes)` squared distances and a one-hot mask of the same shape."""
    return (distances * is_true_class).sum(1).mean()


def compute_bidirectional_ranking_loss(distances: Tensor, is_true_class: Tensor, settings: MethodSettings) -> Tensor:
    """Eq. 11: each item against its hardest negative class, and its class against the batch's hardest negative item."""
    margin = settings["margin"]
    positive_distances = (distances * is_true_class).sum(1)
    negative_item_distances = is_true_class.float() @ find_hardest_negatives(distances.T, is_true_class.T)
    item_to_class_loss = compute_hinge_loss(
        positive_distances, find_hardest_negatives(distances, is_true_class), margin
    )
    class_to_item_loss = compute_hinge_loss(positive_distances, negative_item_distances, margin)
    return item_to_class_loss + settings["balance"] * class_to_item_loss


def fit_ranking_networks(
    compute_ranking_loss: Callable[[Tensor, Tensor, MethodSettings], Tensor],
    training_set: TrainingSet,
    settings: MethodSettings,
    context: FitContext,
) -> EmbeddingSpace:
    """Minimise the ranking loss plus `settings["structure"]` times the structure loss."""
    from torch.nn.functional import one_hot

    from zerobit.methods.neural import LinearDecayAdam, Perceptron, TrainingTensors, compute_squared_distances

    tensors = TrainingTensors(training_set, context)
    dims = training_set.dims
    # Initialised as the identity. `relu_shift` lets negative features pass the ReLU unchanged.
    feature_branch = Perceptron(tensors, np.eye(dims), np.eye(dims), relu_shift=-float(tensors.features.min()))
    attribute_branch = Perceptron.from_random_weights(tensors, tensors.attributes.shape[1], settings["hidden"], dims)
    warm_up_optimizer = LinearDecayAdam(
        attribute_branch.make_parameter_groups(WARM_UP.learning_rate, settings["decay"]), WARM_UP.step_count
    )
    for _ in range(WARM_UP.step_count):
        warm_up_optimizer.step((attribute_branch(tensors.attributes) - tensors.class_means).square().sum(1).mean())

    parameter_groups = [
        *feature_branch.make_parameter_groups(settings["visual_rate"] / dims, 0),
        *attribute_branch.make_parameter_groups(settings["rate"], settings["decay"]),
    ]
    step_count = settings["steps"]
    optimizer = LinearDecayAdam(parameter_groups, step_count)
    for step in range(step_count):
        rows = tensors.sample_balanced_rows(settings["batch"], view_count=2).ravel()
        embeddings = feature_branch(tensors.features[rows])
        labels = tensors.labels[rows]
        is_true_class = one_hot(labels, len(tensors.attributes)).bool()
        class_distances = compute_squared_distances(embeddings, attribute_branch(tensors.attributes))
        loss = compute_ranking_loss(class_distances, is_true_class, settings)
        if settings["structure"]:
            # Rows i and i + batch are a positive pair.
            positive_distances = (embeddings - embeddings.roll(settings["batch"], 0)).square().sum(1)
            item_distances = compute_squared_distances(embeddings, embeddings)
            negative_distances = find_hardest_negatives(item_distances, labels[:, None] == labels)
            structure_loss = compute_hinge_loss(positive_distances, negative_distances, settings["structure_margin"])
            loss = loss + settings["structure"] * structure_loss  # Eqs. 15, 17 and 18
        optimizer.step(loss)
        context.report_progress((step + 1) / step_count)
    attribute_projection = attribute_branch.to_network(*tensors.attribute_transform_steps)
    feature_projection = feature_branch.to_network(L2Normalization(), tensors.feature_scaler)
    seen_prototypes = attribute_projection(training_set.attributes)
    return EmbeddingSpace(feature_projection, attribute_projection, seen_prototypes, "euclidean")  # Eq. 19


_SHARED_SEARCH_SPACE = {
    "structure_margin": Hyperparameter(0.1),
    "decay": Hyperparameter(1e-3),
    "hidden": Hyperparameter(512, minimum=1),
    "batch": Hyperparameter(64, minimum=2),
    "steps": Hyperparameter(200, minimum=1),
}
_SIMPLE_SEARCH_SPACE = {
    "visual_rate": Hyperparameter(0.1, (0.1, 0.3)),
    "rate": Hyperparameter(1e-3),
    "structure": Hyperparameter(3.0),
}
_BIDIRECTIONAL_SEARCH_SPACE = {
    "rate": Hyperparameter(3e-4, (3e-4, 1e-3)),
    "visual_rate": Hyperparameter(0.1),
    "structure": Hyperparameter(1.0),
    "margin": Hyperparameter(0.04),
    "balance": Hyperparameter(0.5),
}
SRS = Method(
    partial(fit_ranking_networks, compute_simple_ranking_loss),
    _SIMPLE_SEARCH_SPACE | _SHARED_SEARCH_SPACE,
    fold_count=2,
)
BRS = Method(
    partial(fit_ranking_networks, compute_bidirectional_ranking_loss),
    _BIDIRECTIONAL_SEARCH_SPACE | _SHARED_SEARCH_SPACE,
    fold_count=2,
)
