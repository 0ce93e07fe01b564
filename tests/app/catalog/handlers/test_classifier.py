"""The fitted classifier in a catalog: stored predictions, `$label`, no class, merging, label issues and its export."""

import csv
from dataclasses import replace

import numpy as np
import pytest

import zerobit
from tests.support.processes import run_cli
from tests.support.synthetic import make_multimodal_dataset
from tests.support.versions import omit_versions
from zerobit import InvalidInput, Model
from zerobit_service import Catalog
from zerobit_service.errors import NotFound

STORED_COUNT = 900


@pytest.fixture(scope="module")
def data():
    return make_multimodal_dataset()


@pytest.fixture(scope="module")
def model(data):
    return zerobit.train(replace(data, features=data.features[:STORED_COUNT], labels=None, split=None), hash="itq")


def populate_catalog(catalog, data, label_count=400, has_no_class=False):
    """Store and label items, and learn. With `has_no_class`, class3 is deleted and its items are of no class."""
    catalog.upsert(list(map(str, range(STORED_COUNT))), data.features[:STORED_COUNT])
    if has_no_class:
        catalog.delete_class("class3")
    catalog.confirm(
        [
            {"id": str(row), **({"none": True} if has_no_class and label == 3 else {"class": f"class{label}"})}
            for row, label in enumerate(data.labels[:label_count])
        ]
    )
    catalog.learn()


def classify_rows(catalog, features):
    return np.array([result["predictions"][0]["class"] for result in catalog.classify_batch(features, 1)["results"]])


def list_ids(catalog, item_filter):
    return [item["id"] for item in catalog.list_items(1_000, filter=item_filter)["items"]]


@pytest.mark.parametrize("has_no_class", [False, True])
def test_stored_predictions_classify_and_class_search_agree(catalog, data, has_no_class):
    populate_catalog(catalog, data, has_no_class=has_no_class)
    items = catalog.list_items(1_000)["items"]
    results = catalog.classify_batch(items=[item["id"] for item in items], k=4)["results"]
    for item, result in zip(items, results, strict=True):
        top = result["predictions"][0]
        expected = {"class": top["class"], "probability": top["probability"], "novelty": result["novelty"]}
        assert item["predicted"] == pytest.approx(expected, abs=3e-3)
    assert catalog.get_item("899")["predicted"] == items[899]["predicted"]
    assert list_ids(catalog, {"$probability": {"$lt": 0.5}}) == [
        i["id"] for i in items if i["predicted"]["probability"] < 0.5
    ]
    hits = catalog.search(class_name="class1", k=60, filter={"$class": None})["hits"]
    assert np.mean([data.labels[int(hit["id"])] == 1 for hit in hits]) > 0.95


def test_incremental_updates_of_components_match_a_restart(tmp_path, data, model):
    def collect_responses(catalog):
        searches = [catalog.search(class_name=name, k=30, filter={"$class": None}) for name in ("class0", "class2")]
        return catalog.list_items(1_000), catalog.list_classes(), searches

    with Catalog.open(tmp_path, model) as catalog:
        catalog.put_classes([{"name": f"extra{row}", "examples": -data.features[[row]]} for row in range(8)])
        populate_catalog(catalog, data, has_no_class=True)
        catalog.upsert([f"copy{row}" for row in range(4_800)], np.tile(data.features, (4, 1)))
        catalog.compact()
        for change in (
            lambda: catalog.confirm([{"id": "500", "class": "class2"}]),
            lambda: catalog.delete_class("class1"),
            lambda: catalog.put_class("new", examples=data.features[-3:]),
        ):
            collect_responses(catalog)
            change()
        expected = collect_responses(catalog)
    with Catalog.open(tmp_path) as catalog:
        assert collect_responses(catalog) == expected


def test_label_after_learning_shows_at_once_and_is_undoable(local, data):
    populate_catalog(local, data)
    query = data.features[data.labels[:STORED_COUNT].tolist().index(1, 400)]
    initial = local.classify(query, classes=["class1", "class2"])
    response = local.confirm([{"id": str(data.labels.tolist().index(1, 400)), "class": "class2"}])
    changed = local.classify(query, classes=["class1", "class2"])
    assert changed["predictions"][1]["probability"] > 2 * initial["predictions"][1]["probability"]
    local.confirm(response["undo"])
    assert local.classify(query, classes=["class1", "class2"]) == initial


def test_confirmed_item_is_listed_counted_and_exported_under_its_class(catalog, data, tmp_path):
    populate_catalog(catalog, data)
    first, second = list_ids(catalog, {"$predicted": "class0", "$class": None})[:2]
    catalog.confirm([{"id": first, "class": "class1"}, {"id": second, "none": True}])
    assert catalog.get_item(first)["predicted"]["class"] == "class0"
    ids_by_label = {name: list_ids(catalog, {"$label": name}) for name in (*data.class_names, None)}
    assert (first in ids_by_label["class1"], ids_by_label[None]) == (True, [second])
    assert sum(map(len, ids_by_label.values())) == STORED_COUNT
    for summary in catalog.list_classes()["classes"]:
        assert summary["items"] == len(ids_by_label[summary["name"]])
    catalog.export(tmp_path / "items.csv")
    with (tmp_path / "items.csv").open(encoding="utf-8-sig") as file:
        assert [row["id"] for row in csv.DictReader(file) if row["label"] == "class1"] == ids_by_label["class1"]
    with pytest.raises(NotFound):
        list_ids(catalog, {"$label": {"$ne": "typo"}})


def test_no_class_label_is_stored_exported_and_undoable(catalog, data, tmp_path):
    populate_catalog(catalog, data, label_count=2)
    undo = catalog.confirm([{"id": "0", "none": True}])["undo"]
    item = catalog.get_item("0")
    assert (item["class"], item["none"], list_ids(catalog, {"$none": True})) == (None, True, ["0"])
    assert catalog.list_items(1)["items"][0]["none"]
    assert "0" not in [hit["id"] for hit in catalog.search(class_name=item["predicted"]["class"], k=900)["hits"]]
    assert "0" not in [listed["id"] for listed in catalog.review(1_000)["items"]]
    catalog.export(tmp_path / "items.parquet")
    catalog.upsert(["0"], data.features[:1])
    assert omit_versions(catalog.get_item("0")) == omit_versions(item)
    catalog.delete_item("0")
    catalog.import_file(tmp_path / "items.parquet")
    assert omit_versions(catalog.get_item("0")) == omit_versions(item)
    redo = catalog.confirm(undo)["undo"]
    assert (catalog.get_item("0")["class"], "none" in catalog.get_item("0")) == (f"class{data.labels[0]}", False)
    catalog.confirm(redo)
    assert omit_versions(catalog.get_item("0")) == omit_versions(item)
    with pytest.raises(InvalidInput, match="cannot both"):
        catalog.confirm([{"id": "0", "class": "class1", "none": True}])


def test_items_of_no_class_teach_novelty(local, data):
    populate_catalog(local, data, has_no_class=True)
    novelty = np.array([result["novelty"] for result in local.classify_batch(data.features[STORED_COUNT:])["results"]])
    is_no_class = data.labels[STORED_COUNT:] == 3
    assert np.mean(novelty[is_no_class] > 0.5) > 0.85
    assert np.mean(novelty[~is_no_class] > 0.5) < 0.25


def test_merge_moves_labels_rejections_examples_and_predictions(catalog, data):
    catalog.upsert(list(map(str, range(STORED_COUNT))), data.features[:STORED_COUNT])
    catalog.put_class("source", examples=data.features[:STORED_COUNT][data.labels[:STORED_COUNT] == 0][:20])
    catalog.delete_class("class0")
    catalog.confirm([{"id": "1", "class": "source", "not": "class1"}, {"id": "2", "not": "source"}])
    queries = data.features[STORED_COUNT:]
    before = classify_rows(catalog, queries)
    assert catalog.merge_class("source", "class1")["examples"] == 20
    assert (catalog.get_item("1")["class"], "not" in catalog.get_item("1")) == ("class1", False)
    assert catalog.get_item("2")["not"] == ["class1"]
    assert np.mean(classify_rows(catalog, queries)[np.isin(before, ["source", "class1"])] == "class1") > 0.9
    catalog.merge_class("class1", "class2")
    catalog.rename_class("class2", "all")
    catalog.learn()
    assert np.mean(classify_rows(catalog, queries)[np.isin(before, ["source", "class1", "class2"])] == "all") > 0.85
    with pytest.raises(NotFound):
        catalog.merge_class("source", "all")
    with pytest.raises(InvalidInput, match="itself"):
        catalog.merge_class("all", "all")


def test_label_issues_list_changed_labels(catalog, data):
    assert catalog.label_issues() == {"items": []}
    populate_catalog(catalog, data)
    catalog.confirm([{"id": str(row), "class": f"class{(data.labels[row] + 1) % 4}"} for row in range(10)])
    issues = [issue for issue in catalog.label_issues(12)["items"] if int(issue["id"]) < 10]
    assert len(issues) >= 8
    for issue in issues:
        assert (issue["class"], issue["suggested"]) == (
            catalog.get_item(issue["id"])["class"],
            f"class{data.labels[int(issue['id'])]}",
        )


def test_exported_classifier_predicts_what_the_catalog_does(catalog, data, tmp_path):
    populate_catalog(catalog, data, has_no_class=True)
    catalog.put_class("added", examples=data.features[-2:])
    catalog.rename_class("class0", "renamed")
    catalog.confirm([{"id": "500", "class": "class2"}])
    queries = data.features[STORED_COUNT:]
    expected = catalog.classify_batch(queries, 1)["results"]
    assert catalog.export(tmp_path / "live.zb")["format"] == "classifier"
    exported = Model.load(tmp_path / "live.zb")
    predictions = exported.classify(exported.embed(queries), exported.builtin_classes(), k=1)
    assert [exported.class_names[index] for index in predictions.indices[:, 0]] == classify_rows(
        catalog, queries
    ).tolist()
    np.testing.assert_allclose(predictions.novelty, [result["novelty"] for result in expected], atol=1e-5)
    with Catalog.open(tmp_path / "copy", exported) as copy:
        assert copy.classify_batch(queries, 1)["results"] == expected


def test_cli_lists_label_issues_merges_and_exports_the_classifier(tmp_path, data, model):
    directory = tmp_path / "catalog"
    with Catalog.open(directory, model) as catalog:
        populate_catalog(catalog, data)
        catalog.confirm([{"id": "0", "class": f"class{(data.labels[0] + 1) % 4}"}])
    assert "0" in [line.split("\t")[0] for line in run_cli("label-issues", directory).stdout.splitlines()]
    run_cli("merge", directory, "--class", "class0", "--into", "class1")
    run_cli("export", directory, tmp_path / "live.zb")
    np.save(tmp_path / "queries.npy", data.features[STORED_COUNT:])
    run_cli("classify", tmp_path / "live.zb", tmp_path / "queries.npy", "--out", tmp_path / "out.csv")
    with Catalog.open(directory) as catalog, (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        expected = classify_rows(catalog, data.features[STORED_COUNT:]).tolist()
        assert [row["class"] for row in csv.DictReader(file)] == expected
    assert "class0" not in expected
