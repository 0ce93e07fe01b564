"""Import, export, backup and restore through `Catalog`, `Client` and the CLI."""

import dataclasses
import json
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np
import pyarrow.parquet as pq
import pytest

import zerobit
from tests.support.processes import run_cli
from tests.support.synthetic import JPEG_BYTES
from tests.support.versions import omit_versions
from zerobit import InvalidInput, UnreadableFile
from zerobit_service import Catalog, Client
from zerobit_service.demo.sample import train_demo_model
from zerobit_service.errors import Conflict, ModelMismatch, NotFound
from zerobit_service.store import rows


@pytest.fixture
def features_path(tmp_path, data):
    np.save(path := tmp_path / "features.npy", data.features[:3])
    return path


def write_text_file(path, text):
    path.write_text(text)
    return path


def populate_catalog(catalog, data):
    catalog.put_class("new", data.attributes[-1], examples=data.features[-2:])
    catalog.upsert(
        ["b", "a/1", "code_only"],
        [data.features[0], data.features[-3], None],
        codes=[None, None, "0f" * 8],
        metadata=[{"x": [1, "=2"]}, None, {"y": None}],
        classes=["class00", "new", None],
        thumbnails=[JPEG_BYTES, None, None],
    )


def read_all_items(catalog):
    return [omit_versions(catalog.get_item(item["id"], features=True)) for item in catalog.list_items()["items"]]


def test_default_ids_overwrite_only_with_replace(catalog, features_path):
    assert catalog.import_file(features_path) == {"imported": 3, "skipped": []}
    with pytest.raises(Conflict, match="'replace' option"):
        catalog.import_file(features_path)
    catalog.import_file(features_path, replace=True)
    assert [item["id"] for item in read_all_items(catalog)] == ["0", "1", "2"]


def test_metadata_is_joined_by_id_or_else_by_row(catalog, features_path, tmp_path):
    ids = write_text_file(tmp_path / "ids.txt", "x\ny\nz\n")
    catalog.import_file(
        features_path,
        ids=ids,
        metadata=write_text_file(tmp_path / "m.csv", "id,n,kind\nz,3,\nx,1,Class01\n"),
        class_column="Kind",
    )
    catalog.import_file(features_path, metadata=write_text_file(tmp_path / "m.csv", "n;m\n7;a\n8;b\n9;c\n"))
    actual = {item["id"]: (item["metadata"].get("n"), item["class"]) for item in read_all_items(catalog)}
    assert actual == {
        "x": (1, "class01"),
        "y": (None, None),
        "z": (3, None),
        "0": (7, None),
        "1": (8, None),
        "2": (9, None),
    }


def test_invalid_import_stores_nothing(catalog, features_path, data, tmp_path):
    matrix = np.tile(data.features, (20, 1))
    np.save(tmp_path / "many.npy", matrix)
    matrix[-1, 4] = np.nan
    np.save(tmp_path / "nan.npy", matrix)
    duplicate_ids = write_text_file(tmp_path / "repeated.txt", "\n".join(map(str, [*range(len(matrix) - 1), 0])))
    for error_type, message, path, options in [
        (InvalidInput, r"\[11999\]\[4\] is NaN", tmp_path / "nan.npy", {}),
        (InvalidInput, "'0' comes twice", tmp_path / "many.npy", {"ids": duplicate_ids}),
        (InvalidInput, "has 2 rows", features_path, {"ids": write_text_file(tmp_path / "short.txt", "x\ny\n")}),
        (
            InvalidInput,
            "has 4 rows for 3",
            features_path,
            {"metadata": write_text_file(tmp_path / "long.csv", "n,m\n" + "1,2\n" * 4)},
        ),
        (
            NotFound,
            "no class named 'cat'",
            features_path,
            {"metadata": write_text_file(tmp_path / "c.csv", "n,c\n" + "1,cat\n" * 3), "class_column": "c"},
        ),
    ]:
        with pytest.raises(error_type, match=message):
            catalog.import_file(path, **options)
    assert catalog.info()["items"] == 0


def test_export_and_import_round_trip(catalog, data, model, next_model, tmp_path):
    populate_catalog(catalog, data)
    catalog.export(tmp_path / "items.parquet")
    catalog.export(tmp_path / "items.faiss", "faiss")
    assert pq.read_table(tmp_path / "items.parquet")["id"].to_pylist() == ["b", "a/1", "code_only"]
    index = faiss.read_index_binary(str(tmp_path / "items.faiss"))
    assert [code.tobytes().hex() for code in index.reconstruct_n(0, 3)] == [
        item["code"] for item in read_all_items(catalog)
    ]
    with (
        Catalog.open(tmp_path / "parquet", model) as parquet_catalog,
        Catalog.open(tmp_path / "faiss", model) as faiss_catalog,
    ):
        for target in (parquet_catalog, faiss_catalog):  # predictions depend on classes, which an export lacks
            target.put_class("new", data.attributes[-1], examples=data.features[-2:])
        parquet_catalog.import_file(tmp_path / "items.parquet")
        faiss_catalog.import_file(tmp_path / "items.faiss")
        assert (read_all_items(parquet_catalog), parquet_catalog.thumbnail("b")) == (
            read_all_items(catalog),
            JPEG_BYTES,
        )
        assert faiss_catalog.search(data.features[0]) == catalog.search(data.features[0])
    expected = read_all_items(catalog)
    catalog.import_file(tmp_path / "items.parquet")
    assert read_all_items(catalog) == expected
    with Catalog.open(tmp_path / "other", next_model) as other_catalog, pytest.raises(ModelMismatch):
        other_catalog.import_file(tmp_path / "items.parquet")


def test_import_keeps_existing_fields_unless_reset(catalog, features_path, data, tmp_path):
    ids = write_text_file(tmp_path / "ids.txt", "x\ny\nz\n")
    catalog.import_file(features_path, ids=ids)
    catalog.export(tmp_path / "before.parquet", "codes")
    catalog.upsert(
        ["x"], data.features[:1], metadata=[{"n": 1, "by": "me"}], classes=["class01"], thumbnails=[JPEG_BYTES]
    )
    expected = read_all_items(catalog)
    catalog.import_file(features_path, ids=ids)
    catalog.import_file(tmp_path / "before.parquet")
    assert (read_all_items(catalog), catalog.thumbnail("x")) == (expected, JPEG_BYTES)
    catalog.import_file(features_path, ids=ids, metadata=write_text_file(tmp_path / "m.csv", "id,n\nx,2\n"))
    assert (catalog.get_item("x")["class"], catalog.get_item("x")["metadata"]) == ("class01", {"n": 2, "by": "me"})
    catalog.import_file(features_path, ids=ids, reset=True)
    assert (catalog.get_item("x")["class"], catalog.get_item("x")["metadata"]) == (None, {})
    with pytest.raises(NotFound):
        catalog.thumbnail("x")


def test_default_id_keeps_class_only_if_features_are_unchanged(catalog, features_path, data):
    catalog.import_file(features_path)
    for id in "01":
        catalog.update_item(id, {"class": "class00"})
    np.save(features_path, data.features[[0, 300, 2]])
    catalog.import_file(features_path, replace=True)
    assert [item["class"] for item in read_all_items(catalog)] == ["class00", None, None]


def test_import_does_not_block_writes_while_encoding(local, features_path, data):
    def upsert_during_import(stage, fraction):
        if stage == "Importing":
            with ThreadPoolExecutor(1) as pool:
                pool.submit(local.upsert, ["first"], data.features[:1]).result(timeout=20)

    local.import_file(features_path, progress=upsert_during_import)
    assert [item["id"] for item in read_all_items(local)] == ["first", "0", "1", "2"]


def test_export_format_follows_suffix(catalog, data, tmp_path):
    catalog.export(tmp_path / "empty.csv")
    assert (tmp_path / "empty.csv").read_text().split() == [
        "id,class,predicted,probability,novelty,metadata,code,not,label,none,accepted"
    ]
    populate_catalog(catalog, data)
    catalog.upsert(["=1+1"], data.features[:1])
    for name in ("items.FAISS", "items.npz", "items.tsv", "items.jsonl", "items"):
        catalog.export(tmp_path / name)
    assert (
        faiss.read_index_binary(str(tmp_path / "items.FAISS")).ntotal == pq.read_table(tmp_path / "items").num_rows == 4
    )
    assert len(zerobit.load_dataset(tmp_path / "items.npz").labels) == 4
    assert [line.split("\t")[0] for line in (tmp_path / "items.tsv").read_text().splitlines()][-2:] == [
        "code_only",
        "'=1+1",
    ]
    lines = [json.loads(line) for line in (tmp_path / "items.jsonl").read_text().splitlines()]
    assert [(line["metadata"], line["code"]) for line in lines] == [
        (item["metadata"], item["code"]) for item in read_all_items(catalog)
    ]
    for call in (
        lambda: catalog.export(tmp_path / "wrong.xlsx"),
        lambda: catalog.export(tmp_path / "wrong.csv", "parquet"),
        lambda: catalog.backup(tmp_path / "wrong.zip"),
    ):
        with pytest.raises(InvalidInput, match="would not be a"):
            call()
    assert not list(tmp_path.glob("wrong*"))


def test_cli_output_format_follows_suffix(model_file, features_path, model, data, tmp_path):
    run_cli("classify", model_file, features_path, "--out", tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])["class"] == "class00"
    run_cli("encode", model_file, features_path, "--out", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["code"][0].as_py() == model.encode(data.features[0]).tobytes().hex()
    assert (
        "would not be a .xlsx"
        in run_cli("classify", model_file, features_path, "--out", tmp_path / "a.xlsx", check=False).stderr
    )


def test_export_and_backup_of_large_thumbnails_use_bounded_memory(local, data, tmp_path, monkeypatch):
    local.upsert(list(map(str, range(100))), data.features[:100], thumbnails=[JPEG_BYTES + bytes(500_000)] * 100)
    monkeypatch.setattr(rows, "MAX_BATCH_BYTES", 2 << 20)
    local.export(tmp_path / "warm.parquet", "codes")
    tracemalloc.start()
    local.export(tmp_path / "items.parquet")
    local.backup(tmp_path / "backup")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10 << 20  # the thumbnails total 48 MiB
    assert pq.read_table(tmp_path / "items.parquet")["thumbnail"].null_count == 0


def test_dataset_includes_classes_without_attributes_and_reports_omissions(catalog, data, tmp_path):
    catalog.put_class("examples_only", examples=data.features[-3:])
    catalog.upsert(
        list("abcd"), data.features[[-4, -5, 0, 20]], classes=["examples_only", "examples_only", "class00", "class01"]
    )
    catalog.upsert(["code_only"], codes=["00" * 8], classes=["class00"])
    catalog.delete_class("class01")
    notes = " ".join(catalog.export(tmp_path / "catalog.npz", base=data)["notes"])
    assert re.search(
        "1 confirmed items that have no stored features.*deleted: 'class01'.*only examples.*'examples_only'", notes
    )
    joined = zerobit.load_dataset(tmp_path / "catalog.npz")
    assert np.count_nonzero(joined.labels == joined.class_names.index("examples_only")) == 5
    next_model = zerobit.train(joined, "gaussian", hash="itq")
    assert zerobit.evaluate(next_model, joined).figures["seen"] > 90
    assert catalog.swap_model(next_model, drop=True)["now_seen"] == ["examples_only"]


def test_merged_row_is_never_in_both_training_and_test_splits(local, data, tmp_path):
    test_rows = data.get_labeled_rows("test_seen")[:10]
    local.upsert(
        list(map(str, test_rows)),
        data.features[test_rows],
        classes=[data.class_names[i] for i in data.labels[test_rows]],
    )
    base = dataclasses.replace(data, features=data.features.astype(np.float16))
    assert "10 rows are in both" in local.export(tmp_path / "joined.npz", base=base)["notes"][0]
    joined = zerobit.load_dataset(tmp_path / "joined.npz")
    assert (len(joined.labels), len(joined.get_labeled_rows("test_seen"))) == (
        600,
        len(data.get_labeled_rows("test_seen")) - 10,
    )


def test_image_directory_can_be_joined(tmp_path):
    model = train_demo_model(tmp_path)
    image_path = next((tmp_path / "pictures").glob("*/*.jpg"))
    with Catalog.open(tmp_path / "catalog", model) as catalog:
        catalog.upsert(["a"], images=[image_path.read_bytes()], classes=[image_path.parent.name])
        batch = catalog.classify_batch(images=[image_path.read_bytes()] * 2, k=1)["results"]
        assert [result["predictions"][0]["class"] for result in batch] == [image_path.parent.name] * 2
    run_cli("export", tmp_path / "catalog", tmp_path / "next.npz", "--join", tmp_path / "pictures")
    assert len(zerobit.load_dataset(tmp_path / "next.npz").get_labeled_rows("train")) == len(
        list(image_path.parents[1].glob("*/*"))
    )


def test_described_class_with_examples_is_seen_by_next_model(catalog, data, tmp_path):
    catalog.put_class("class29", data.attributes[29], examples=data.features[-2:])
    catalog.upsert(list("abcde"), data.features[-7:-2], classes=["class29"] * 4 + [None])
    catalog.export(tmp_path / "catalog.npz", "dataset")
    assert len(zerobit.load_dataset(tmp_path / "catalog.npz").labels) == 6
    catalog.export(tmp_path / "joined.npz", "dataset", base=data)
    report = catalog.swap_model(zerobit.train(zerobit.load_dataset(tmp_path / "joined.npz"), "gaussian", hash="itq"))
    assert report["now_seen"] == ["class29"]


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_restore_is_complete_and_overwrites_only_on_request(catalog, data, tmp_path, backend, request):
    populate_catalog(catalog, data)
    catalog.backup(backup := tmp_path / "backup")
    url = request.getfixturevalue("postgres").create_database() if backend == "postgres" else None
    Catalog.restore(backup, tmp_path / "copy", database_url=url)
    with Catalog.open(tmp_path / "copy", database_url=url) as copy:
        copy.upsert(["later"], data.features[:1])
    with pytest.raises(Conflict, match="'overwrite' option"):
        Catalog.restore(backup, tmp_path / "copy", database_url=url)
    (tmp_path / "truncated").write_bytes(backup.read_bytes()[:-20_000])
    with pytest.raises(UnreadableFile):
        Catalog.restore(tmp_path / "truncated", tmp_path / "copy", database_url=url, overwrite=True)
    Catalog.restore(backup, tmp_path / "copy", database_url=url, overwrite=True)
    with Catalog.open(tmp_path / "copy", database_url=url) as copy:
        assert (read_all_items(copy), copy.get_class("new")) == (read_all_items(catalog), catalog.get_class("new"))
        assert copy.search(data.features[0]) == catalog.search(data.features[0])


def test_cli_commands_work_on_running_service(server, features_path, next_model, tmp_path):
    next_model.save(tmp_path / "next.zb")
    assert "Imported 3 items" in run_cli("import", features_path, "--url", server.url).stdout
    assert json.loads(run_cli("swap", tmp_path / "next.zb", "--url", server.url).stdout)["items"] == 3
    run_cli("export", "--url", server.url, "--out", tmp_path / "items.faiss")
    run_cli("backup", "--url", server.url, tmp_path / "backup")
    run_cli("restore", tmp_path / "backup", tmp_path / "copy")
    assert faiss.read_index_binary(str(tmp_path / "items.faiss")).d == 128
    with Client(server.url) as client:
        assert json.loads(run_cli("info", tmp_path / "copy", "--json").stdout) == client.info()
    result = run_cli("import", tmp_path / "served", features_path, check=False)
    assert (result.returncode, "Another process" in result.stderr, "Traceback" in result.stderr) == (1, True, False)
