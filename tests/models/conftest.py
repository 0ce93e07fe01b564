"""Datasets and trained models that the tests of the `zerobit` package share."""

import pytest

import zerobit
from tests.support.synthetic import make_synthetic_dataset


@pytest.fixture(scope="session")
def planted():
    return make_synthetic_dataset()


@pytest.fixture(scope="session")
def planted_model(planted):
    return zerobit.train(planted)


@pytest.fixture(scope="session")
def quick_train():
    """`zerobit.train`, with short schedules and fixed hyperparameters for the torch methods."""
    prototype_settings = {"hidden": 64, "rounds": 2, "embedding_steps": 40, "rate": 0.02, "decay": 1e-3}
    ranking_settings = {"hidden": 128, "steps": 25, "rate": 1e-3, "visual_rate": 0.1}
    settings_by_method = {
        "vcb": prototype_settings,
        "vpb": prototype_settings | {"prototype_steps": 10, "prototype_rate": 0.01},
        "srs": ranking_settings,
        "brs": ranking_settings,
    }

    def train_model(dataset, method, **options):
        return zerobit.train(dataset, method, settings=settings_by_method.get(method), **options)

    return train_model
