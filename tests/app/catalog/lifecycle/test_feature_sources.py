"""Swaps, imports and dataset merges agree on which feature sources are the same."""

from contextlib import nullcontext
from dataclasses import replace

import pytest

import zerobit
from tests.support.synthetic import make_synthetic_dataset
from zerobit import InvalidInput
from zerobit_service import Catalog
from zerobit_service.errors import SwapBlocked
from zerobit_service.transfer.dataset_merge import merge_datasets

IMAGE_SOURCE = {
    "backbone": "maker/net",
    "revision": "a",
    "weights": "0" * 64,
    "preprocessing": {"size": {"height": 224}},
}
TEXT_SOURCE = {"backbone": "maker/net", "revision": "a", "weights": "0" * 64, "items": "text"}
DATASET = make_synthetic_dataset()


@pytest.fixture(scope="module")
def model():
    return zerobit.train(DATASET, hash="itq")


@pytest.mark.parametrize(
    ("old_source", "new_source", "is_same_source"),
    [
        (IMAGE_SOURCE, IMAGE_SOURCE | {"revision": "b"}, True),
        (IMAGE_SOURCE, IMAGE_SOURCE | {"backbone": "/copy", "revision": None}, True),
        (TEXT_SOURCE | {"name": "a"}, TEXT_SOURCE | {"backbone": "/copy", "name": "b"}, True),
        ({"backbone": "resnet"}, {"backbone": "resnet", "name": "a"}, True),
        (IMAGE_SOURCE, IMAGE_SOURCE | {"weights": "1" * 64}, False),
        (IMAGE_SOURCE, IMAGE_SOURCE | {"preprocessing": {"size": {"height": 448}}}, False),
        (IMAGE_SOURCE, IMAGE_SOURCE | {"pooling": "mean"}, False),
        (IMAGE_SOURCE, IMAGE_SOURCE | {"decoding": 2}, False),
        ({"name": "a"}, {"name": "b"}, False),
        ({"backbone": "resnet", "weights": "imagenet"}, {"backbone": "vit", "weights": "imagenet"}, False),
    ],
)
def test_swap_import_and_merge_compare_sources_consistently(tmp_path, model, old_source, new_source, is_same_source):
    old_model, new_model = replace(model, source=old_source), replace(model, source=new_source)

    def expect_error(error_type, pattern):
        return nullcontext() if is_same_source else pytest.raises(error_type, match=pattern)

    assert new_model.shares_features_with(old_model) == is_same_source
    with expect_error(InvalidInput, "The dataset has features from"):
        merge_datasets(replace(DATASET, source=old_source), replace(DATASET, source=new_source))
    with Catalog.open(tmp_path / "old", old_model) as catalog:
        catalog.upsert(["a"], features=DATASET.features[:1])
        catalog.export(tmp_path / "items.parquet")
        with expect_error(SwapBlocked, "Only the image decoding" if "decoding" in new_source else "same extractor"):
            report = catalog.swap_model(new_model)
            assert (report["model"], report["items"]) == (new_model.digest, 1)
    with Catalog.open(tmp_path / "new", new_model) as catalog:
        with expect_error(InvalidInput, "The export's features come from"):
            catalog.import_file(tmp_path / "items.parquet")
        assert catalog.info()["items"] == int(is_same_source)
