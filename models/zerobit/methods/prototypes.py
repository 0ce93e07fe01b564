"""VPB and VCB, from "Visual Space Optimization for Zero-shot Learning".

A perceptron regresses from a class's attributes to its prototype in feature space. VPB learns the prototypes by
cross-entropy, alternating with that regression. VCB uses the class centroids.
"""

from zerobit.methods.base import FitContext, Hyperparameter, Method, MethodSettings
from zerobit.methods.training_set import TrainingSet
from zerobit.model.networks import L2Normalization, make_network
from zerobit.model.space import EmbeddingSpace


def fit_visual_prototypes(training_set: TrainingSet, settings: MethodSettings, context: FitContext) -> EmbeddingSpace:
    """Fit VPB, or VCB if `settings` has no `prototype_steps`."""
    from torch.nn.functional import cross_entropy

    from zerobit.methods.neural import LinearDecayAdam, Perceptron, TrainingTensors

    tensors = TrainingTensors(training_set, context)
    round_count = settings["rounds"]
    prototype_step_count = settings.get("prototype_steps", 0)
    prototypes = tensors.class_means.clone().requires_grad_()
    mean_norm = tensors.class_means.norm(dim=1).mean()
    perceptron = Perceptron.from_random_weights(
        tensors, tensors.attributes.shape[1], settings["hidden"], training_set.dims
    )
    perceptron_optimizer = LinearDecayAdam(
        perceptron.make_parameter_groups(settings["rate"], settings["decay"]), round_count * settings["embedding_steps"]
    )
    if prototype_step_count:
        learning_rate = settings["prototype_rate"] * float(mean_norm) / training_set.dims**0.5
        prototype_optimizer = LinearDecayAdam(
            [{"params": [prototypes], "lr": learning_rate}], round_count * prototype_step_count
        )
    for round_index in range(round_count):
        for _ in range(prototype_step_count):
            rows = tensors.sample_balanced_rows(settings["batch"])[0]
            logits = tensors.features[rows] @ prototypes.T * (settings["sharpness"] / mean_norm)  # Eq. 1
            prototype_optimizer.step(cross_entropy(logits, tensors.labels[rows]))  # Eqs. 2 and 3
        targets = prototypes.detach()
        for _ in range(settings["embedding_steps"]):
            perceptron_optimizer.step((perceptron(tensors.attributes) - targets).square().sum(1).mean())  # Eq. 5
        context.report_progress((round_index + 1) / round_count)
    feature_projection = make_network(L2Normalization(), tensors.feature_scaler)
    attribute_projection = perceptron.to_network(*tensors.attribute_transform_steps)
    seen_prototypes = attribute_projection(training_set.attributes)
    return EmbeddingSpace(feature_projection, attribute_projection, seen_prototypes, "euclidean")  # Eq. 6


_EMBEDDING_SEARCH_SPACE = {
    "decay": Hyperparameter(1e-3, (1e-4, 5e-4, 1e-3, 3e-3)),
    "hidden": Hyperparameter(512, minimum=1),
    "rate": Hyperparameter(3e-3),
    "rounds": Hyperparameter(4, minimum=1),
    "embedding_steps": Hyperparameter(50, minimum=1),
}
_PROTOTYPE_SEARCH_SPACE = {
    "prototype_rate": Hyperparameter(0.01, (0.002, 0.01, 0.03)),
    "prototype_steps": Hyperparameter(100),
    "sharpness": Hyperparameter(15.0),
    "batch": Hyperparameter(100, minimum=1),
}
VCB = Method(fit_visual_prototypes, _EMBEDDING_SEARCH_SPACE, fold_count=3)
VPB = Method(fit_visual_prototypes, _PROTOTYPE_SEARCH_SPACE | _EMBEDDING_SEARCH_SPACE, fold_count=3)
