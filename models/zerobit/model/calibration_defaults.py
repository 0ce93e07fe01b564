"""Default values for the calibration parameters that validation did not fit.

Files of format 1 lack those parameters, and very small classes have no rows to hold out for fitting them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from zerobit.model.calibration import Calibration, ExampleBonus
from zerobit.model.space import EmbeddingSpace


@dataclass(frozen=True)
class CalibrationDefaultsConfig:
    """Typical results of validation on image and text features.

    They vary little between datasets, because each method keeps its scores on a fixed scale.
    """

    # By metric.
    example_bonus: Mapping[str, ExampleBonus] = field(
        default_factory=lambda: {"cosine": (0.02, 0.07), "euclidean": (0.025, 0.13), "dot": (-0.025, 0.13)}
    )
    # By metric. A decoded code is biased toward the seen classes, so it scores lower than the embedding does against
    # a class built from examples.
    code_bonus: Mapping[str, float] = field(default_factory=lambda: {"cosine": 0.09, "euclidean": 0.04, "dot": 0.0})
    seen_prototype_norm: float = 0.7  # under the cosine metric
    class_cosine: float = 0.4  # between an item and its class, near a decision boundary
    harmonic_range: tuple[float, float] = (30, 65)  # the expected H, in percent, over which the adaptation rate rises
    max_adaptation_rate: float = 0.6  # at the upper end of `harmonic_range`


CALIBRATION_DEFAULTS = CalibrationDefaultsConfig()


def estimate_few_classes_penalty(space: EmbeddingSpace, seen_class_count: int) -> float:
    """The excess cosine between items of unseen classes when there are few seen classes.

    Embeddings are centred on the seen classes' mean. With few of those, all other items share one offset from it.
    """
    return max(1.1 / seen_class_count - 0.06, 0.0) if space.metric == "cosine" else 0.0


def estimate_example_bonus(
    space: EmbeddingSpace, description_weight: float, code_penalty_gap: float | None = None
) -> ExampleBonus:
    """The bonus of a class built from examples and from a description that counts as `description_weight` examples.

    For classification from codes, `code_penalty_gap` is the code calibration's `seen_penalty` minus the exact one's.
    """
    constant, slope = CALIBRATION_DEFAULTS.example_bonus[space.metric]
    if space.metric == "cosine":
        mean_norm = float(np.linalg.norm(space.reference_prototypes, axis=1).mean())
        constant += CALIBRATION_DEFAULTS.class_cosine * (mean_norm - CALIBRATION_DEFAULTS.seen_prototype_norm)
    constant -= estimate_few_classes_penalty(space, len(space.reference_prototypes))
    example_fraction = 1 / (1 + description_weight / 2)
    if code_penalty_gap is not None:
        constant += code_penalty_gap + example_fraction * CALIBRATION_DEFAULTS.code_bonus[space.metric]
    return constant, example_fraction * slope


def estimate_adaptation_rate(expected_metrics: Mapping[str, float]) -> float:
    """`Model.trust` where it was not tuned. Unlabelled items cluster by class only if the expected H is high."""
    harmonic = expected_metrics.get("harmonic", 0.0)
    rate_range = (0.0, CALIBRATION_DEFAULTS.max_adaptation_rate)
    return float(np.interp(harmonic, CALIBRATION_DEFAULTS.harmonic_range, rate_range))


def upgrade_v1_calibrations(
    exact_calibration: Calibration,
    code_calibration: Calibration,
    space: EmbeddingSpace,
    description_weight: float,
    expected_metrics: Mapping[str, float],
) -> list[Calibration]:
    """The two calibrations of a format 1 file, with defaults for the fields that later formats added."""
    # The higher H is, the more a seen class's items outscore those of a described class.
    novelty_offset = 0.1 + 0.9 * (expected_metrics.get("harmonic", 80.0) / 100) ** 2
    code_penalty_gap = code_calibration.seen_penalty - exact_calibration.seen_penalty
    return [
        replace(
            calibration,
            example_bonus=estimate_example_bonus(space, 0.0, penalty_gap),
            described_example_bonus=estimate_example_bonus(space, description_weight, penalty_gap),
            novelty_offset=novelty_offset,
        )
        for calibration, penalty_gap in ((exact_calibration, None), (code_calibration, code_penalty_gap))
    ]
