"""The micro-F1 that label sets must give on real texts."""

import pytest

from benchmarks.multi_label import MultiLabelTrial, load_nlupp_task


@pytest.mark.extended
def test_training_and_confirmations_reach_the_required_micro_f1(data_dir):
    dataset, training_counts = load_nlupp_task(data_dir)
    for training_count, floor in zip(training_counts, (72, 84.5), strict=True):
        trial = MultiLabelTrial(dataset, training_count, 0)
        assert min(trial.measure_training(), trial.measure_confirmations()[1]) >= floor
