"""Recognising feature vectors by their sketches."""

import numpy as np
import pytest

from zerobit.model.sketches import FeatureSketches


@pytest.mark.parametrize(("dims", "offset"), [(4, 0), (52, 1_000), (384, 0)])
def test_members_are_found_and_their_class_neighbors_are_not(dims, offset):
    rng = np.random.default_rng(0)
    means = rng.normal(size=(10, dims))
    features = (offset + means[np.arange(1_000) % 10] + 0.4 * rng.normal(size=(1_000, dims))).astype(np.float32)
    sketches = FeatureSketches.from_reference(features, np.arange(500)).replace_rows(features[:500])
    assert sketches.contains_rows(features[:500]).all()
    assert sketches.contains_rows(features[500:]).mean() <= (0.03 if dims == 4 else 0)


def test_real_features_are_found_after_a_relative_error_of_two_percent(data_dir):
    features = np.load(data_dir / "cub100-dinov2.npz")["features"].astype(np.float32)
    sketches = FeatureSketches.from_reference(features, np.arange(len(features))).replace_rows(features[::2])
    noise = 1 + 0.02 * np.random.default_rng(0).normal(size=features[::2].shape)
    assert sketches.contains_rows(features[::2] * noise).mean() > 0.999
    assert sketches.contains_rows(features[1::2]).mean() < 0.005
