"""Hugging Face Parquet files whose images are embedded in a `struct<bytes, path>` column."""

import csv
import io
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import zerobit
from tests.support.processes import run_cli
from zerobit import InvalidInput, load_dataset
from zerobit.data.feature_readers import open_features
from zerobit.encoders.image import shapes
from zerobit.io.table_files import open_table
from zerobit_service import Catalog
from zerobit_service.demo.drawings import draw_image
from zerobit_service.demo.sample import TRAINED_CLASSES

SHAPE_CLASSES = TRAINED_CLASSES[::7][:4]
CLASS_NAMES = [shape_class.name for shape_class in SHAPE_CLASSES]
LABELS = [0, 1, 2, 3] * 5
IMAGE_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
PATHS = [f"{index:02}.png" for index in range(len(LABELS))]
ROW_NUMBERS = list(map(str, range(len(LABELS))))


def encode_image(label, seed):
    output = io.BytesIO()
    draw_image(SHAPE_CLASSES[label], random.Random(seed)).save(output, "PNG")
    return output.getvalue()


ENCODED_IMAGES = [encode_image(label, seed) for seed, label in enumerate(LABELS)]


def build_image_column(contents=ENCODED_IMAGES, paths=PATHS):
    return pa.array(
        [{"bytes": content, "path": path} for content, path in zip(contents, paths, strict=True)], IMAGE_TYPE
    )


def write_parquet(path, columns=None, label_columns=("label",), media_type="Image"):
    features = {name: {"names": CLASS_NAMES, "_type": "ClassLabel"} for name in label_columns}
    metadata = {"huggingface": json.dumps({"info": {"features": features | {"image": {"_type": media_type}}}})}
    table = pa.table({"image": build_image_column(), **dict.fromkeys(label_columns, LABELS), **(columns or {})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata(metadata), path, row_group_size=7)
    return path


def get_label_names(dataset):
    return [dataset.class_names[label] for label in dataset.labels]


def read_ids(reader):
    return [item_id for chunk in reader for item_id in chunk.ids]


@pytest.fixture(scope="module")
def expected_dataset(tmp_path_factory):
    """The same images, read from a directory."""
    directory = tmp_path_factory.mktemp("images")
    for path, content in zip(PATHS, ENCODED_IMAGES, strict=True):
        (directory / path).write_bytes(content)
    return load_dataset(directory, backbone=shapes.SHAPES_BACKBONE_NAME)


def test_train_evaluate_classify_and_import_read_sharded_images(tmp_path):
    repository = tmp_path / "repository"
    model_path = tmp_path / "model.zb"
    write_parquet(repository / "data/train-00000-of-00001.parquet", {"width": range(20)})
    test_images = build_image_column([encode_image(label, 100 + seed) for seed, label in enumerate(LABELS)])
    test_path = write_parquet(repository / "data/test-00000-of-00001.parquet", {"image": test_images, "width": LABELS})
    names = [CLASS_NAMES[label] for label in LABELS]
    assert (
        load_dataset(repository, backbone=shapes.SHAPES_BACKBONE_NAME).split.tolist()
        == ["test_seen"] * 20 + ["train"] * 20
    )

    run_cli("train", repository, "--backbone", shapes.SHAPES_BACKBONE_NAME, "--hash", "itq", "--out", model_path)
    model = zerobit.Model.load(model_path)
    assert zerobit.evaluate(model, load_dataset(repository, model=model)).figures["seen"] == 100
    run_cli("classify", model_path, test_path, "--out", tmp_path / "result.csv")
    with (tmp_path / "result.csv").open() as file:
        assert [(row["id"], row["class"]) for row in csv.DictReader(file)] == list(zip(PATHS, names, strict=True))
    with Catalog.open(tmp_path / "catalog", model) as catalog:
        catalog.import_file(test_path)
        assert {item["id"]: item["metadata"] for item in catalog.list_items()["items"]} == {
            path: {"label": name, "width": label} for path, name, label in zip(PATHS, names, LABELS, strict=True)
        }
        assert catalog.thumbnail(PATHS[0]).startswith(b"\xff\xd8")


@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"text": ["a caption"] * 20},
        {"width": range(20), "height": range(20)},
        {"bbox": [[1.0, 2.0, 3.0, 4.0]] * 20},
        {"polygon": [[1.0] * (40 + index) for index in range(20)]},
        {"mask": build_image_column(ENCODED_IMAGES[::-1])},
    ],
    ids=lambda columns: "+".join(columns),
)
def test_image_column_is_preferred_to_annotation_columns(tmp_path, expected_dataset, columns):
    dataset = load_dataset(write_parquet(tmp_path / "a.parquet", columns), backbone=shapes.SHAPES_BACKBONE_NAME)
    np.testing.assert_array_equal(dataset.features, expected_dataset.features)
    assert get_label_names(dataset) == [CLASS_NAMES[label] for label in LABELS]
    assert dataset.source == expected_dataset.source


@pytest.mark.parametrize(("name", "width"), [("embeddings", 6), ("clip", 40)])
def test_stored_features_are_preferred_unless_option_or_model_selects_images(tmp_path, expected_dataset, name, width):
    vectors = np.random.default_rng(0).random((20, width), np.float32)
    path = write_parquet(tmp_path / "a.parquet", {name: vectors.tolist()})
    np.testing.assert_array_equal(load_dataset(path).features, vectors)
    image_dataset = load_dataset(path, backbone=shapes.SHAPES_BACKBONE_NAME, feature_columns="image")
    np.testing.assert_array_equal(image_dataset.features, expected_dataset.features)
    np.testing.assert_array_equal(
        np.vstack([chunk.features for chunk in open_features(path, expected_dataset)]), expected_dataset.features
    )


@pytest.mark.parametrize("paths", [[None] * 20, [*PATHS[:19], None], PATHS[:10] * 2])
def test_missing_or_repeated_paths_give_row_numbers_as_ids(tmp_path, expected_dataset, paths, monkeypatch):
    monkeypatch.setattr("zerobit.io.table.TABLE_BATCH_SIZE", 8)
    path = write_parquet(tmp_path / "a.parquet", {"image": build_image_column(paths=paths)})
    assert read_ids(open_features(path, expected_dataset)) == ROW_NUMBERS


def test_skipped_rows_do_not_shift_labels(tmp_path, expected_dataset):
    (tmp_path / "01.png").write_bytes(ENCODED_IMAGES[1])
    images = build_image_column([b"damaged", None, *ENCODED_IMAGES[2:]]).to_pylist()
    path = write_parquet(tmp_path / "a.parquet", {"image": pa.array([*images[:2], None, *images[3:]], IMAGE_TYPE)})
    dataset = load_dataset(path, backbone=shapes.SHAPES_BACKBONE_NAME)
    np.testing.assert_array_equal(dataset.features, expected_dataset.features[3:])
    assert get_label_names(dataset) == [CLASS_NAMES[label] for label in LABELS[3:]]
    reader = open_features(path, expected_dataset)
    assert read_ids(reader) == ROW_NUMBERS[3:]
    assert reader.skip_messages[0].startswith("0: not an image")
    assert reader.skip_messages[1:] == [f"{row}: the row has no embedded image bytes" for row in (1, 2)]


def test_single_class_label_column_supplies_labels(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", label_columns=["species"])
    assert get_label_names(load_dataset(path, backbone=shapes.SHAPES_BACKBONE_NAME))[:4] == CLASS_NAMES
    write_parquet(path, label_columns=["fine_label", "coarse_label"])
    with pytest.raises(InvalidInput, match=r"'fine_label', 'coarse_label'\. Choose with the 'label_column' option"):
        load_dataset(path, backbone=shapes.SHAPES_BACKBONE_NAME)
    assert (
        get_label_names(load_dataset(path, backbone=shapes.SHAPES_BACKBONE_NAME, label_column="fine_label"))[:4]
        == CLASS_NAMES
    )


def test_invalid_file_error_names_cause(tmp_path, expected_dataset):
    path = tmp_path / "a.parquet"
    with pytest.raises(InvalidInput, match="Only a model trained on images"):
        open_features(write_parquet(path))
    with pytest.raises(InvalidInput, match="no column of features or of texts"):
        open_features(write_parquet(path, media_type="Audio"), expected_dataset)
    with pytest.raises(InvalidInput, match="Index 4 out of bounds"):
        open_features(write_parquet(path, {"label": [4] * 20}), expected_dataset)
    pq.write_table(pa.table({"left": build_image_column(), "right": build_image_column()}), path)
    with pytest.raises(InvalidInput, match=r"images in 'left', 'right'\. Choose with the 'feature_columns' option"):
        open_features(path, expected_dataset)


@pytest.mark.parametrize("row_group_size", [16, 512])
def test_memory_does_not_grow_with_file_size(tmp_path, row_group_size):
    generator = random.Random(0)
    path = tmp_path / "a.parquet"
    images = build_image_column([generator.randbytes(2**17) for _ in range(512)], map(str, range(512)))
    pq.write_table(pa.table({"image": images}), path, row_group_size=row_group_size, write_batch_size=8)
    baseline_bytes = pa.total_allocated_bytes()
    table = open_table(path, "items")
    allocated_bytes = [pa.total_allocated_bytes() for reader in (table, table.image_readers["image"]()) for _ in reader]
    assert len(allocated_bytes) == 1 + 512
    assert max(allocated_bytes) - baseline_bytes < path.stat().st_size / 5
