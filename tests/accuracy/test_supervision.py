"""The accuracy that must be kept with weaker supervision. Floors are about 2 points below measurements."""

import numpy as np
import pytest

from benchmarks import supervision
from tests.support.real_models import mark_extended


@pytest.mark.parametrize(
    ("name", "measure", "floors"),
    [
        ("clinc150-minilm", lambda data: supervision.train_and_evaluate(data, 0, "zsl"), [89]),
        mark_extended(
            "cub100-siglip2", lambda data: supervision.train_and_evaluate(data, 0, "zsl", "harmonic"), [93, 90.5]
        ),
        ("banking77-minilm", lambda data: supervision.measure_without_labels(data, 0), [65]),
        ("clinc150-minilm", lambda data: supervision.measure_without_labels(data, 0), [81.5]),
        ("banking77-minilm", lambda data: supervision.measure_labels_only(data, 0), [83.2]),
        # The benchmark's three seeds, because they range from 57 to 65.
        mark_extended(
            "tep",
            lambda data: np.mean([supervision.measure_process_faults(data, seed) for seed in range(3)], axis=0),
            [60],
        ),
    ],
)
def test_the_default_keeps_its_accuracy(data_dir, name, measure, floors):
    for (_, accuracy), floor in zip(measure(supervision.load_named_dataset(data_dir, name)), floors, strict=True):
        assert accuracy >= floor
