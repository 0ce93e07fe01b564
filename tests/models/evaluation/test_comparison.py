"""The comparison of two models on held-out rows, with synthetic data."""

from dataclasses import replace

import numpy as np

import zerobit
from tests.support.synthetic import make_synthetic_dataset
from zerobit.evaluation.comparison import CatalogData, compare_on_test_rows


def test_gain_on_a_few_classes_is_no_evidence_for_the_others():
    """Only two classes have test rows, and the old model confuses those."""
    data = make_synthetic_dataset(class_count=12, unseen_count=0, rows_per_class=60)
    data = replace(data, split=np.where(data.labels < 2, data.split, "train"))

    def train_model(new_labels):
        return zerobit.train(replace(data, labels=new_labels[data.labels], split=None), "gaussian", hash="itq")

    def compare_models(new_model):
        old = CatalogData(old_model, data, np.empty(0, int), data.features[::3])
        return compare_on_test_rows(old, old._replace(model=new_model))

    old_model = train_model(np.r_[1, 0, 2:12])
    comparison = compare_models(train_model(np.r_[0, 1, 3:12, 2]))
    assert (comparison.old_accuracy, comparison.new_accuracy) == (0, 1)
    assert comparison.difference["low"] < 0
    assert "2 of the 12 classes" in comparison.description
    assert compare_models(train_model(np.arange(12))).difference["low"] > 0
