"""Applies fixed defaults to a model whose validation had only clusters or few rows, and is therefore unreliable."""

from dataclasses import dataclass, replace

from zerobit.hashing.scatter import RERANK_PROJECTION
from zerobit.methods.training_set import TrainingSet
from zerobit.model import Model


@dataclass(frozen=True)
class UnvalidatedDefaultsConfig:
    """Values that replace validated ones, chosen on the datasets under "Starting from less" in docs/accuracy.md.

    Accuracy on clusters does not predict accuracy on real classes. Scores have a fixed scale, so a typical inverse
    temperature transfers between datasets.
    """

    inverse_temperature: float = 28.0  # typical for text features
    cross_modal_inverse_temperature: float = 38.0  # typical for an image-text backbone
    small_dataset_adaptation_rate: float = 0.25  # see `compute_max_adaptation_rate`


UNVALIDATED_DEFAULTS = UnvalidatedDefaultsConfig()


def finalize_unsupervised_model(model: Model, training_set: TrainingSet) -> Model:
    """Move the prototypes of a model fitted to clusters to `cluster_prototypes`, and reset its temperatures."""
    inverse_temperature = UNVALIDATED_DEFAULTS.inverse_temperature
    if training_set.text_stats and training_set.text_stats.has_modality_gap:
        inverse_temperature = UNVALIDATED_DEFAULTS.cross_modal_inverse_temperature
    factor = inverse_temperature / model.calibration.inverse_temperature
    calibration, code_calibration = (
        fitted.replace_inverse_temperature(factor * fitted.inverse_temperature)
        for fitted in (model.calibration, model.code_calibration)
    )
    prototypes = model.space.seen_prototypes
    space = replace(model.space, seen_prototypes=prototypes[:0], cluster_prototypes=prototypes)
    return replace(model, space=space, calibration=calibration, code_calibration=code_calibration, expected={})


def compute_max_adaptation_rate(model: Model, training_set: TrainingSet) -> float:
    """Return an upper bound on the adaptation rate.

    With fewer rows than embedding dimensions, the rerank projection may discard the directions of new classes, which
    makes adaptation from quantized embeddings less reliable.
    """
    if training_set.is_open_set and model.width > max(len(training_set), RERANK_PROJECTION.max_principal_axes + 1):
        return UNVALIDATED_DEFAULTS.small_dataset_adaptation_rate
    return 1.0
