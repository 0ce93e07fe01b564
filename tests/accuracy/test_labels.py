"""The accuracy that labels must give on real data. One seed here, with floors about a point below it."""

import numpy as np
import pytest

from benchmarks.labels import TASKS, LabelTrial
from tests.support.real_models import mark_extended


@pytest.mark.parametrize(
    ("name", "floors"), [("other", {150: 92.5, 1_200: 97.3}), mark_extended("banking", {600: 83, 4_000: 91})]
)
def test_confirmations_reach_the_floors_and_logistic_regression(data_dir, name, floors):
    rng = np.random.default_rng(0)
    trial = LabelTrial(TASKS[name][1](data_dir, rng), 0, rng)
    model = trial.train_model()
    with trial.open_catalog(model) as catalog:
        for label_count, floor in floors.items():
            trial.confirm_rows(catalog, trial.stored_rows[:label_count])
            catalog.learn()
            accuracy, calibration_error = trial.measure_catalog(catalog)
            assert accuracy >= max(floor, trial.measure_logistic(label_count) - 0.5)
            assert calibration_error <= 0.04
    if name == "banking":
        assert trial.measure_label_issues(model, rng) >= 80
