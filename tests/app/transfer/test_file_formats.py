"""Reading the file layouts that other programs write, as training data and as imports."""

import dataclasses
import datetime
import decimal
import json
import logging
import re
import unicodedata
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import zerobit
from tests.support.matfiles import save_mat
from tests.support.processes import run_cli
from zerobit import InvalidInput, load_dataset
from zerobit.data.class_tables import read_class_table
from zerobit.data.feature_readers import open_features
from zerobit.encoders.image import shapes
from zerobit_service import Catalog
from zerobit_service.demo.sample import train_demo_model

IDS = ["a.jpg", "b.jpg", "c.jpg"]
FEATURE_NAMES = [f"f{column}" for column in range(48)]


@pytest.fixture
def frame(data):
    return pd.DataFrame(data.features[:3], columns=FEATURE_NAMES)


@pytest.fixture
def vectors(data):
    return {"vector": data.features[:3].tolist()}


def write_text_file(path, text):
    path.write_text(text)
    return path


def read_metadata_by_id(catalog):
    return {item["id"]: item["metadata"] for item in catalog.list_items()["items"]}


def prepend_column(frame, name, values):
    return pd.concat([pd.Series(values, name=name), frame], axis=1)


def write_hugging_face_parquet(path, columns):
    schema_metadata = {"info": {"features": {"label": {"names": ["ant", "bee"], "_type": "ClassLabel"}}}}
    pq.write_table(pa.table(columns).replace_schema_metadata({"huggingface": json.dumps(schema_metadata)}), path)


UUIDS = [uuid.UUID(int=number) for number in (1, 2, 3)]
# By file name: a function that writes the file, and the expected ids.
ID_FILES = {
    "numbered.csv": (
        lambda path, frame, vectors: prepend_column(frame.set_axis(range(48), axis=1), "where", IDS).to_csv(
            path, index=False
        ),
        IDS,
    ),
    "index.csv": (lambda path, frame, vectors: frame.set_axis([51, 52, 53]).to_csv(path), ["51", "52", "53"]),
    "twice-saved.csv": (
        lambda path, frame, vectors: prepend_column(frame, "Unnamed: 0", [0, 1, 2]).to_csv(path),
        ["0", "1", "2"],
    ),
    "lightly.csv": (
        lambda path, frame, vectors: prepend_column(frame, "filenames", IDS).assign(labels=0).to_csv(path, index=False),
        IDS,
    ),
    "index.parquet": (lambda path, frame, vectors: frame.set_axis(IDS).to_parquet(path), IDS),
    "sorted.parquet": (lambda path, frame, vectors: frame.set_axis([7, 2, 9]).to_parquet(path), ["7", "2", "9"]),
    "range.parquet": (
        lambda path, frame, vectors: frame.set_axis(pd.RangeIndex(10, 16, 2, name="n")).to_parquet(path),
        ["10", "12", "14"],
    ),
    "float.parquet": (
        lambda path, frame, vectors: frame.assign(id=[1.0, 2.0, 1234567890123.0]).to_parquet(path),
        ["1", "2", "1234567890123"],
    ),
    "uuid.parquet": (
        lambda path, frame, vectors: write_hugging_face_parquet(
            path, vectors | {"id": pa.array([id.bytes for id in UUIDS], pa.uuid())}
        ),
        [*map(str, UUIDS)],
    ),
    "image.parquet": (
        lambda path, frame, vectors: write_hugging_face_parquet(
            path, vectors | {"image": [{"bytes": b"x", "path": id} for id in IDS]}
        ),
        IDS,
    ),
    "paths.npz": (lambda path, frame, vectors: np.savez(path, embeddings=frame, filenames=IDS), IDS),
    "lines.jsonl.gz": (
        lambda path, frame, vectors: pd.DataFrame(vectors | {"id": [4, 5, 6]}).to_json(
            path, orient="records", lines=True
        ),
        [*"456"],
    ),
}


@pytest.mark.parametrize("name", ID_FILES)
def test_id_column_is_inferred_and_excluded_from_features(name, frame, vectors, model, tmp_path):
    write_file, expected_ids = ID_FILES[name]
    write_file(tmp_path / name, frame, vectors)
    for optional_model in (model, None):
        (chunk,) = open_features(tmp_path / name, optional_model)
        assert chunk.ids == expected_ids
        np.testing.assert_allclose(chunk.features, frame, atol=1e-6)


def test_cell_that_resembles_column_name_is_read_as_value(frame, model, tmp_path):
    frame.assign(id=IDS, kind=["photo", "text", "photo"]).to_csv(tmp_path / "a.csv", index=False)
    assert next(iter(open_features(tmp_path / "a.csv", model))).ids == IDS
    assert read_class_table(write_text_file(tmp_path / "a.txt", "date\nname\nplace\n")).names == (
        "date",
        "name",
        "place",
    )


def test_pickled_array_is_rejected_with_remedy(frame, tmp_path):
    np.savez(tmp_path / "a.npz", features=frame, ids=np.array(IDS, object))
    with pytest.raises(InvalidInput, match=r"'ids' holds Python objects.*dtype=str"):
        open_features(tmp_path / "a.npz")


def test_metadata_is_joined_by_column_that_matches_ids(local, frame, tmp_path):
    prepend_column(frame, "filename", IDS).assign(price=[1, 2, 3]).to_csv(path := tmp_path / "f.csv", index=False)
    local.import_file(path, metadata=write_text_file(tmp_path / "m.csv", "id,photo\n17,c.jpg\n18,a.jpg\n"))
    assert read_metadata_by_id(local) == {
        "a.jpg": {"price": 1, "id": "18"},
        "b.jpg": {"price": 2},
        "c.jpg": {"price": 3, "id": "17"},
    }
    unmatched_path = write_text_file(tmp_path / "m.csv", "filename,n\nx/c.jpg,3\nx/a.jpg,1\nx/b.jpg,2\n")
    with pytest.raises(InvalidInput, match=r"No value in 'filename'.*'key_column' option"):
        local.import_file(path, metadata=unmatched_path)
    local.import_file(path, metadata=unmatched_path, key_column="none", reset=True)
    assert read_metadata_by_id(local)["a.jpg"] == {"price": 1, "filename": "x/c.jpg", "n": 3}


def test_labels_are_joined_by_id(frame, tmp_path):
    frame.assign(id=IDS).to_parquet(tmp_path / "f.parquet")
    data = load_dataset(
        tmp_path / "f.parquet", labels=write_text_file(tmp_path / "l.csv", "id,label\nc.jpg,cat\na.jpg,ant\n")
    )
    assert (data.class_names, data.labels.tolist()) == (("ant", "cat"), [0, -1, 1])


def test_csv_cell_types_are_inferred(local, frame, tmp_path, caplog):
    np.save(tmp_path / "x.npy", frame)
    table = """id,at,price,tags,kg,shelves
a,1700000000000001,12.5,"['red', ""it's""]",1.250,"1,2"
b,1700000000000002,40,['x' 'y'],2.500,"3,4"
c,,TBD,[],,
"""
    local.import_file(tmp_path / "x.npy", metadata=write_text_file(tmp_path / "m.csv", table))
    assert read_metadata_by_id(local) == {
        "a": {"at": 1700000000000001, "price": 12.5, "tags": ["red", "it's"], "kg": 1.25, "shelves": 1.2},
        "b": {"at": 1700000000000002, "price": 40, "tags": ["x", "y"], "kg": 2.5, "shelves": 3.4},
        "c": {"price": "TBD", "tags": []},
    }
    assert "'price' holds numbers, but 1 of its cells stay text, such as 'TBD'" in caplog.text


def test_remaining_columns_become_metadata(local, vectors, tmp_path):
    columns = {"id": IDS, "label": [1, 0, -1], "price": [decimal.Decimal("12.50")] * 3, "raw": [b"x"] * 3}
    write_hugging_face_parquet(
        tmp_path / "a.parquet", vectors | columns | {"at": [datetime.datetime(2024, 1, 2, 3)] * 3}
    )
    local.import_file(tmp_path / "a.parquet")
    assert read_metadata_by_id(local)["a.jpg"] == {"label": "bee", "price": 12.5, "at": "2024-01-02T03:00:00"}
    assert load_dataset(tmp_path / "a.parquet").labels.tolist() == [1, 0, -1]
    records = [{"n": 2**60, "v": "TBD"}, {"n": {"a": [1]}, "v": 1.5}, {"late": True, "class": "class01"}]
    lines = (
        json.dumps(record | {"x": row, "id": id})
        for record, row, id in zip(records, vectors["vector"], IDS, strict=True)
    )
    local.import_file(write_text_file(tmp_path / "a.jsonl", "\n".join(lines)), reset=True, class_column="class")
    assert list(read_metadata_by_id(local).values()) == [*records[:2], {"late": True}]
    assert local.get_item("c.jpg")["class"] == "class01"


def test_duplicate_id_in_different_batches_is_rejected(local, data, tmp_path):
    np.savez(tmp_path / "a.npz", features=np.tile(data.features, (10, 1))[:5_000], ids=np.arange(5_000) % 4_999)
    with pytest.raises(InvalidInput, match="'0' comes twice"):
        local.import_file(tmp_path / "a.npz")


@pytest.fixture
def labeled_frame(data):
    rows = data.get_labeled_rows("train")
    return pd.DataFrame(data.features[rows], columns=FEATURE_NAMES).assign(
        label=np.array(data.class_names)[data.labels[rows]]
    )


def test_columns_that_leak_label_are_not_trained_on(labeled_frame, tmp_path):
    path = tmp_path / "a.csv"
    label_indices = labeled_frame["label"].factorize()[0]
    labeled_frame.assign(
        when="2024-01-01 10:00", target=label_indices, product_id=labeled_frame.index * 7 % 1009
    ).to_csv(path)
    assert load_dataset(path).feature_names == tuple(FEATURE_NAMES)
    labeled_frame.assign(kind=label_indices).to_csv(path)
    with pytest.raises(InvalidInput, match=r"numbers in 'kind' beside.*'feature_columns' option, as in f0:f47"):
        load_dataset(path)
    for selector in ("f0:f47", "f*", FEATURE_NAMES, ",".join(FEATURE_NAMES)):
        assert load_dataset(path, feature_columns=selector).feature_names == tuple(FEATURE_NAMES)
    with pytest.raises(InvalidInput, match=r"'kind' of the features.*gives the label away"):
        zerobit.train(load_dataset(path, feature_columns="f*,kind"))
    with pytest.raises(InvalidInput, match="'label_column' option names 'lable'"):
        load_dataset(path, label_column="lable")


def test_feature_columns_are_selected_by_name(frame, model, tmp_path):
    named_model = dataclasses.replace(model, feature_names=tuple(FEATURE_NAMES))
    path = tmp_path / "a.csv"
    for table in (frame.assign(year=1).iloc[:, ::-1], frame.add_prefix("other").iloc[:, ::-1]):
        table.to_csv(path, index=False)
        np.testing.assert_allclose(next(iter(open_features(path, named_model))).features, frame, atol=1e-6)
    frame.rename(columns={"f3": "g3"}).to_csv(path, index=False)
    with pytest.raises(InvalidInput, match="lacks 'f3'"):
        open_features(path, named_model)


def test_class_table_order_does_not_affect_predictions(data, labeled_frame, tmp_path):
    order = np.random.default_rng(0).permutation(len(data.class_names))
    models = []
    table = pd.DataFrame(data.attributes, pd.Index(data.class_names, name="class"), data.attribute_names)
    labeled_frame.to_csv(tmp_path / "f.csv")
    for rows in (table, table.iloc[order]):
        rows.to_csv(tmp_path / "t.csv")
        models.append(zerobit.train(load_dataset(tmp_path / "f.csv", tmp_path / "t.csv"), "gaussian", hash="itq"))
        assert models[-1].class_names == tuple(rows.index)
    np.testing.assert_array_equal(*(model.encode(data.features) for model in models))
    np.testing.assert_allclose(
        models[0].builtin_classes().prototypes[order], models[1].builtin_classes().prototypes, atol=1e-5
    )


@pytest.mark.parametrize(
    ("text", "names", "columns", "values"),
    [
        (
            "class,p,q,n\nant,1,,6\nbee,,x,\ncat,?,X,4\n",
            "ant bee cat",
            "p q n",
            [[1, 0, 6], [0, 1, np.nan], [np.nan, 1, 4]],
        ),
        ("species\tmass\tn\nvole\t30\t-1\nmole\t-999.00\t2\n", "vole mole", "mass n", [[30, -1], [np.nan, 2]]),
        ("No.,name,legs\n1,ant,6\n2,cat,4\n", "ant cat", "legs", [[6], [4]]),
        ("pos,species,legs\n1,ant,6\n2,cat,4\n3,eel,0\n", "ant cat eel", "legs", [[6], [4], [0]]),
    ],
)
def test_class_table_layout_and_missing_values_are_inferred(text, names, columns, values, tmp_path):
    table = read_class_table(write_text_file(tmp_path / "t.csv", text))
    assert (" ".join(table.names), " ".join(table.attribute_names)) == (names, columns)
    np.testing.assert_equal(table.attributes, values)


@pytest.mark.parametrize("text", ["Seq,Species,legs\n31,vole,4\n17,hen,2\n", "Class,Species,legs\nA,vole,4\nA,hen,2\n"])
def test_ambiguous_name_column_requires_option(text, tmp_path):
    with pytest.raises(InvalidInput, match="'name_column' option"):
        read_class_table(path := write_text_file(tmp_path / "t.csv", text))
    table = read_class_table(path, name_column="species", attribute_columns="legs")
    assert (table.names, table.attribute_names) == (("vole", "hen"), ("legs",))


def test_dataframe_index_is_not_an_attribute(tmp_path):
    frame = pd.DataFrame({"animal": ["ox", "hen", "ant"], "legs": [4, 2, 6]})
    for table in (frame.set_index("animal"), frame.sort_values("legs")):
        table.to_parquet(tmp_path / "t.parquet")
        class_table = read_class_table(tmp_path / "t.parquet")
        assert dict(zip(class_table.names, class_table.attributes.tolist(), strict=True)) == {
            "ox": [4],
            "hen": [2],
            "ant": [6],
        }


def test_cub_directory_is_read_as_class_table(tmp_path):
    (tmp_path / "CUB/attributes").mkdir(parents=True)
    write_text_file(tmp_path / "attributes.txt", "1 has_a::x\n2 has_a::y\n")
    write_text_file(tmp_path / "CUB/classes.txt", "1 001.Ant\n2 002.Bee\n")
    write_text_file(tmp_path / "CUB/attributes/class_attribute_labels_continuous.txt", "0 2.5\n50 1\n")
    table = read_class_table(tmp_path / "CUB")
    assert (table.names, table.attribute_names) == (("001.Ant", "002.Bee"), ("has_a::x", "has_a::y"))


def test_ambiguous_numeric_label_requires_option(tmp_path):
    save_mat(table := tmp_path / "t.mat", {"allclasses_names": ["002.Bee", "001.Ant"], "att": np.eye(2)}, "5")
    path = write_text_file(tmp_path / "a.csv", "x,y,z,label\n1,2,3,1\n")
    with pytest.raises(InvalidInput, match="'label_numbers' option"):
        load_dataset(path, table)
    assert [
        load_dataset(path, table, label_numbers=interpretation).labels[0] for interpretation in ("position", "name")
    ] == [0, 1]


def test_renamed_trained_classes_are_not_scored_as_unseen(data, model, labeled_frame, tmp_path):
    table = pd.DataFrame(data.attributes, pd.Index(data.class_names, name="class"), data.attribute_names)

    def load_with_prefix(prefix):
        labeled_frame.assign(label=prefix + labeled_frame["label"]).to_csv(tmp_path / "f.csv")
        table.rename(index=lambda name: prefix + name).to_csv(tmp_path / "t.csv")
        return load_dataset(tmp_path / "f.csv", tmp_path / "t.csv", model=model)

    assert set(load_with_prefix("01.").split) == {"test_seen"}
    with pytest.raises(InvalidInput, match="described exactly as the trained class"):
        load_with_prefix("my ")


def test_shard_file_names_determine_split(labeled_frame, tmp_path):
    labeled_frame[::2].to_parquet(tmp_path / "train-00000.parquet", index=False)
    labeled_frame[1::2].to_parquet(tmp_path / "validation-00000.parquet", index=False)
    data = load_dataset(tmp_path)
    assert len(data.get_labeled_rows("train")) == len(data.get_labeled_rows("test_seen")) == len(labeled_frame) / 2


def test_image_directory_supports_symlinks_unicode_and_heic(tmp_path, caplog):
    pytest.importorskip("pillow_heif").register_heif_opener()
    caplog.set_level(logging.INFO, "zerobit")
    accented_name = unicodedata.normalize("NFD", "train/bee/é.heic")
    root = tmp_path / "photos"
    names = ["train/ant/1.ppm", accented_name, "train/cat/1.jpe", "val/ant/2.png"]
    for index, name in enumerate(names):
        (root / name).parent.mkdir(parents=True)
        Image.effect_mandelbrot((64, 64), (-2, -1, index, 1), 50).convert("RGB").save(root / name)
    (root / "train/ant/also").symlink_to(root / "train/bee")
    (root / "train/dog").symlink_to(root / "gone")
    (root / "train/cat/notes.txt").touch()
    data = load_dataset(root, backbone=shapes.SHAPES_BACKBONE_NAME)
    assert [data.class_names[label] for label in data.labels] == ["ant", "bee", "cat", "ant"]
    assert data.split.tolist() == ["train"] * 3 + ["test_seen"]
    assert "train/dog: it is a broken symbolic link" in caplog.text
    assert "1 with .txt" in caplog.text
    with Catalog.open(tmp_path / "catalog", zerobit.Model.load(train_demo_model(tmp_path / "demo"))) as catalog:
        catalog.import_file(
            root, metadata=write_text_file(tmp_path / "m.csv", "id,file_name\n17,train/bee/\u00e9.heic\n")
        )
        assert catalog.get_item(accented_name)["metadata"] == {"id": "17"}


def test_cli_reports_columns_read_and_names_its_options(model, frame, tmp_path):
    model.save(tmp_path / "m.zb")
    frame.assign(sku=[7, 8, 9], price=1).to_csv(tmp_path / "a.csv", index=False)
    stderr = run_cli("import", "c", "a.csv", "--model", "m.zb", "--id-column", "sku", cwd=tmp_path).stderr
    assert "Read 3 rows of a.csv; ids: 'sku'; features: 'f0' to 'f47' (48 columns); metadata: 'price'." in stderr
    assert "left out: 'sku', 'price'" in run_cli("classify", "m.zb", "a.csv", "--out", "o.jsonl", cwd=tmp_path).stderr
    assert "--feature-columns, as in" in run_cli("train", "a.csv", "--out", "n.zb", cwd=tmp_path, check=False).stderr


@pytest.mark.parametrize(
    ("field", "bound", "text", "valid_value"),
    [("created", "2026-04-01", "16/05/2026", "2026-05-16"), ("amount", 20, "$25.00", 25)],
)
def test_range_on_field_of_texts_is_refused(local, tmp_path, frame, field, bound, text, valid_value):
    frame.assign(id=IDS, **{field: text}).to_csv(tmp_path / "a.csv", index=False)
    local.import_file(tmp_path / "a.csv")
    with pytest.raises(InvalidInput, match=f"holds text such as '{re.escape(text)}'"):
        local.list_items(filter={field: {"$gte": bound}})
    assert not local.list_items(filter={"absent": {"$gte": bound}})["items"]
    frame[:1].assign(id="d", **{field: valid_value}).to_csv(tmp_path / "b.csv", index=False)
    local.import_file(tmp_path / "b.csv", feature_columns="f*")
    assert [item["id"] for item in local.list_items(filter={field: {"$gte": bound}})["items"]] == ["d"]
    assert not local.list_items(filter={field: {"$lt": bound}})["items"]
