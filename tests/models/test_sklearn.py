"""The scikit-learn classifier and cross-validator."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from tests.support.synthetic import make_synthetic_dataset
from zerobit import InvalidInput
from zerobit.sklearn import ClassKFold, ZeroShotClassifier

DATASET = make_synthetic_dataset()
LABELS = np.array(DATASET.class_names)[DATASET.labels]
CLASS_TABLE = pd.DataFrame(DATASET.attributes, DATASET.class_names)
FAST_OPTIONS = {"method": "gaussian", "hash": "itq"}


@parametrize_with_checks([ZeroShotClassifier(**FAST_OPTIONS)])
def test_classifier_passes_estimator_checks(estimator, check):
    check(estimator)


def test_pipeline_predicts_unseen_classes():
    pipeline = make_pipeline(StandardScaler(), ZeroShotClassifier(CLASS_TABLE[::-1], among="unseen", **FAST_OPTIONS))
    assert cross_val_score(pipeline, DATASET.features, LABELS, cv=ClassKFold(5), error_score="raise").mean() > 0.97


def test_classifier_predicts_all_described_classes_and_transforms_to_codes():
    rows = DATASET.get_labeled_rows("train")
    classifier = ZeroShotClassifier(dict(enumerate(DATASET.attributes)), **FAST_OPTIONS).fit(
        DATASET.features[rows], DATASET.labels[rows]
    )
    assert classifier.classes_.tolist() == list(range(len(DATASET.class_names)))
    assert classifier.score(DATASET.features, DATASET.labels) > 0.97
    np.testing.assert_array_equal(
        classifier.transform(DATASET.features), classifier.model_.encode(DATASET.features), strict=True
    )
    with pytest.raises(InvalidInput, match="does not describe the class 'class00'"):
        ZeroShotClassifier(CLASS_TABLE[1:]).fit(DATASET.features, LABELS)


def test_class_k_fold_holds_out_each_class_once():
    held_out_classes = []
    for training_rows, test_rows in ClassKFold(4, seen_fraction=0.25).split(DATASET.features, LABELS):
        held_out_classes += set(LABELS[test_rows]) - set(LABELS[training_rows])
        assert np.isin(LABELS[test_rows], LABELS[training_rows]).sum() * 3 == len(training_rows)
    assert sorted(held_out_classes) == sorted(DATASET.class_names)
