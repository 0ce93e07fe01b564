"""Multi-label catalogs: label sets through every operation."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import zerobit
from tests.support.synthetic import list_label_sets, make_multi_label_dataset
from zerobit import InvalidInput
from zerobit.common.metrics import compute_micro_f1
from zerobit_service import Catalog, Workspace
from zerobit_service.cli import app
from zerobit_service.errors import Conflict, NotFound
from zerobit_service.index.predictions import segment_predictions

DATASET = make_multi_label_dataset()
IDS, LABEL_SETS = [f"item{row}" for row in range(600)], list_label_sets(DATASET)
STORED_FEATURES, TEST_FEATURES = DATASET.features[:600], DATASET.features[600:]
REGISTERED_NAMES = DATASET.class_names[:5]  # the tests register "f" later


@pytest.fixture(scope="module")
def model():
    """A model of described classes, trained without labels. It replaces the single-label one in `catalog`."""
    dataset = zerobit.Dataset(STORED_FEATURES, class_names=REGISTERED_NAMES, words=DATASET.words[:5], multi_label=True)
    return zerobit.train(dataset, hash="lsh")


def store_items(catalog, label_count):
    classes = [sorted(set(names) - {"f"}) for names in LABEL_SETS[:label_count]]
    catalog.upsert(IDS, STORED_FEATURES, classes=[*classes, *[None] * (len(IDS) - label_count)])


def register_last_class(catalog):
    catalog.put_class("f", examples=TEST_FEATURES[DATASET.label_matrix[600:, 5] == 1][:8])


def list_items(catalog, item_filter=None):
    return catalog.list_items(1_000, filter=item_filter)["items"]


def list_ids(catalog, item_filter):
    return [item["id"] for item in list_items(catalog, item_filter)]


def measure_f1(catalog, names=REGISTERED_NAMES):
    results = catalog.classify_batch(TEST_FEATURES)["results"]
    is_true = np.array([np.isin(names, label_set) for label_set in LABEL_SETS[600:]])
    return compute_micro_f1(is_true, np.array([np.isin(names, result["labels"]) for result in results]))


def assert_index_agrees_with_items(catalog, undecided_ids=()):
    """Check filters, counts and class search. The label sets of `undecided_ids` are older than the class "f"."""
    items = list_items(catalog)

    def get_labels(item):
        if item["classes"] is None:
            return item["predicted"]["labels"]
        is_undecided = item["id"] in undecided_ids and "f" in item["predicted"]["labels"]
        return [*item["classes"], *["f"] * is_undecided]

    fields = {
        "$class": ("confirmed", lambda item: item["classes"] or []),
        "$predicted": ("predicted", lambda item: item["predicted"]["labels"]),
        "$label": ("items", get_labels),
    }
    classes = catalog.list_classes()["classes"]
    for field, (count_name, get_names) in fields.items():
        assert list_ids(catalog, {field: None}) == [item["id"] for item in items if not get_names(item)]
        for entry in classes[:: len(classes) - 1]:
            expected_ids = [item["id"] for item in items if entry["name"] in get_names(item)]
            assert (list_ids(catalog, {field: entry["name"]}), entry[count_name]) == (expected_ids, len(expected_ids))
    assert list_ids(catalog, {"$none": True}) == [item["id"] for item in items if item["classes"] == []]
    for name in (classes[0]["name"], classes[-1]["name"]):
        results = catalog.classify_batch(items=[item["id"] for item in items], k=9)["results"]
        expected_scores = {}
        for item, result in zip(items, results, strict=True):
            assert set(item["predicted"]["labels"]) == set(result["labels"])
            if name in (item["classes"] or ()):
                expected_scores[item["id"]] = 1
            elif item["classes"] is None or (name == "f" and item["id"] in undecided_ids):
                probabilities = {entry["class"]: entry["probability"] for entry in result["predictions"]}
                if name in probabilities:  # the item may have rejected it
                    expected_scores[item["id"]] = probabilities[name]
        for k in (20, 1_000):
            hits = catalog.search(class_name=name, k=k)["hits"]
            assert [hit["score"] for hit in hits] == pytest.approx(
                [expected_scores[hit["id"]] for hit in hits], abs=2e-3
            )
            assert [hit["score"] for hit in hits] == pytest.approx(sorted(expected_scores.values())[::-1][:k], abs=2e-3)


def test_label_sets_are_stored_learnt_and_indexed(catalog):
    store_items(catalog, 150)
    zero_shot_f1 = measure_f1(catalog)
    catalog.confirm([{"id": IDS[200], "classes": ["e", "a", "e"]}, {"id": IDS[201], "not": "a"}])
    catalog.update_item(IDS[202], {"classes": []})
    catalog.delete_item(IDS[0])
    catalog.learn()
    assert 0.4 < zero_shot_f1 < 0.95 < measure_f1(catalog)
    items = [catalog.get_item(item_id) for item_id in IDS[200:203]]
    assert [(item["class"], item["classes"], item.get("none")) for item in items] == [
        (None, ["a", "e"], None),
        (None, None, None),
        (None, [], True),
    ]
    assert [item["predicted"] for item in items] == [item["predicted"] for item in list_items(catalog)[199:202]]
    assert_index_agrees_with_items(catalog)
    catalog.rename_class("e", "z")
    assert catalog.get_item(IDS[200])["classes"] == ["a", "z"]


def test_new_class_is_undecided_for_earlier_label_sets(local, monkeypatch):
    monkeypatch.setattr(segment_predictions, "TOP_ROWS", replace(segment_predictions.TOP_ROWS, min_segment_rows=1))
    store_items(local, 500)
    local.learn()
    register_last_class(local)
    assert_index_agrees_with_items(local, IDS[:500])
    described_f1 = measure_f1(local, ["f"])

    # Only items of the class are confirmed, as after a class search.
    rows = [row for row in range(500) if "f" in LABEL_SETS[row]][:10]
    local.confirm([{"id": IDS[row], "classes": LABEL_SETS[row]} for row in rows])
    resent_rows = [row for row in range(20) if row not in rows]
    classes = [sorted(set(LABEL_SETS[row]) - {"f"}) for row in resent_rows]
    local.upsert([IDS[row] for row in resent_rows], STORED_FEATURES[resent_rows], classes=classes)
    local.learn()
    assert measure_f1(local, ["f"]) > described_f1 > 0.4
    assert_index_agrees_with_items(local, set(IDS[:500]) - {IDS[row] for row in rows})
    assert any(item["classes"] is not None for item in local.review(50, class_name="f")["items"])

    local.confirm([{"id": item_id, "classes": names} for item_id, names in zip(IDS[:500], LABEL_SETS, strict=False)])
    local.learn()
    assert measure_f1(local, ["f"]) > 0.95
    assert_index_agrees_with_items(local)


def test_rejections_edit_a_label_set_and_undo_restores_it(local):
    store_items(local, 0)
    item_id = IDS[0]

    def confirm_labels(**update):
        response = local.confirm([{"id": item_id, **update}])
        item = local.get_item(item_id)
        return response, (item["classes"], item.get("not"))

    first_response, labels = confirm_labels(classes=["a", "b"])
    response, labels = confirm_labels(**{"not": "a"})
    assert labels == (["b"], ["a"])
    assert "a" not in local.classify(item=item_id)["labels"]
    with pytest.raises(Conflict):
        local.confirm(first_response["undo"])
    assert confirm_labels(**response["undo"][0])[1] == (["a", "b"], None)
    assert confirm_labels(**first_response["undo"][0])[1] == (None, None)
    assert confirm_labels(none=True)[1] == ([], None)
    local.upsert([item_id], STORED_FEATURES[:1])
    assert local.get_item(item_id)["classes"] == []
    assert confirm_labels(classes=None)[1] == (None, None)


def test_class_edits_and_deletions_are_reverted(local):
    store_items(local, 100)
    local.learn()
    original = [item["classes"] for item in list_items(local)]

    def revert_last_event():
        assert local.revert(local.history(1)["events"][0]["id"])["skipped"] == []
        assert [item["classes"] for item in list_items(local)] == original

    local.merge_class("a", "b")
    merged = [names and sorted({name.replace("a", "b") for name in names}) for names in original]
    assert [item["classes"] for item in list_items(local)] == merged
    local.learn()
    is_true = DATASET.label_matrix[600:, :2].any(axis=1)
    is_predicted = ["b" in result["labels"] for result in local.classify_batch(TEST_FEATURES)["results"]]
    assert compute_micro_f1(is_true, np.array(is_predicted)) > 0.9
    revert_last_event()
    local.rename_class("c", "new")
    revert_last_event()
    local.delete_items(filter={"$class": "d"})
    revert_last_event()
    local.confirm([{"id": IDS[0], "classes": ["a", "e"]}])
    (change,) = local.history(1, class_name="e")["events"][0]["items"]
    assert (change["before"]["classes"], change["after"]["classes"]) == (original[0], ["a", "e"])
    revert_last_event()

    local.delete_class("a")
    assert not any("a" in item["predicted"]["labels"] for item in list_items(local))
    local.put_class("a", examples=TEST_FEATURES[:3], replace=True)
    assert [item["classes"] for item in list_items(local)] == [
        names and [name for name in names if name != "a"] for names in original
    ]


def test_review_and_label_issues_find_uncertain_and_wrong_labels(local):
    store_items(local, 200)
    wrong_ids = IDS[:6]
    local.confirm(
        [{"id": item_id, "classes": sorted({*local.get_item(item_id)["classes"]} ^ {"b"})} for item_id in wrong_ids]
    )
    local.learn()
    issues = [issue for issue in local.label_issues(10)["items"] if issue["id"] in wrong_ids]
    assert len(issues) >= 4
    for issue in issues:
        assert (issue["class"], issue["suggested"]) == (("b", None) if "b" in issue["classes"] else (None, "b"))

    def count_errors(items):
        return np.mean(
            [len({*item["predicted"]["labels"]} ^ {*LABEL_SETS[IDS.index(item["id"])]} - {"f"}) for item in items]
        )

    reviewed_items = local.review(30)["items"]
    assert all(item["classes"] is None for item in reviewed_items)
    assert count_errors(reviewed_items) > 1.5 * count_errors(list_items(local)[200:])


def test_audit_measures_label_sets(local):
    store_items(local, 0)
    audited_items = local.audit(200, seed=0)["items"]
    true_sets = [set(LABEL_SETS[IDS.index(item["id"])]) - {"f"} for item in audited_items]
    pairs = list(zip(audited_items, true_sets, strict=True))
    local.confirm([{"id": item["id"], "classes": sorted(names)} for item, names in pairs])
    assert local.learn()["classes"] == 0  # the audit's labels are held out
    report = local.quality()
    is_true = np.array([np.isin(REGISTERED_NAMES, list(names)) for names in true_sets])
    is_predicted = np.array([np.isin(REGISTERED_NAMES, item["predicted"]["labels"]) for item in audited_items])
    expected = {
        "accuracy": np.mean([item["predicted"]["class"] in names for item, names in pairs if names]),
        "no_class": np.mean(~is_true.any(axis=1)),
        "exact_match": np.mean((is_true == is_predicted).all(axis=1)),
        "micro_f1": compute_micro_f1(is_true, is_predicted),
    }
    assert {name: report[name]["estimate"] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert report["micro_f1"]["low"] < expected["micro_f1"] < report["micro_f1"]["high"] < expected["micro_f1"] + 0.1
    assert report["classes"][0]["recall"]["estimate"] == pytest.approx(is_predicted[is_true[:, 0], 0].mean(), abs=1e-4)
    assert report["classes"][0]["precision"]["estimate"] == pytest.approx(
        is_true[is_predicted[:, 0], 0].mean(), abs=1e-4
    )

    assert local.set_policy(0.85)["certified"]
    accepted_items = list_items(local, {"$accepted": True})
    assert np.mean([item["predicted"]["class"] in LABEL_SETS[IDS.index(item["id"])] for item in accepted_items]) > 0.85
    register_last_class(local)
    report = local.quality()
    assert report["classes"][5]["recall"] is report["exact_match"] is None
    assert "200 audited items were confirmed before a class was registered" in report["notes"][-1]


def test_exports_and_backup_keep_label_sets(local, model, tmp_path):
    store_items(local, 100)
    local.confirm([{"id": IDS[100], "not": "a"}])
    local.learn()
    register_last_class(local)
    items = list_items(local)
    for name in ("items.parquet", "items.jsonl", "data.npz", "classifier.zb"):
        local.export(tmp_path / name)
    local.backup(tmp_path / "catalog.backup")

    Catalog.restore(tmp_path / "catalog.backup", tmp_path / "restored")
    with Catalog.open(tmp_path / "restored", concurrent=False) as restored:
        assert list_items(restored) == items
        assert list_ids(restored, {"$label": "f"}) == list_ids(local, {"$label": "f"})
    with Catalog.open(tmp_path / "imported", model, concurrent=False) as imported:
        imported.import_file(tmp_path / "items.parquet")
        assert [(item["classes"], item.get("not")) for item in list_items(imported)] == [
            (item["classes"], item.get("not")) for item in items
        ]
    rows = list(map(json.loads, (tmp_path / "items.jsonl").read_text().splitlines()))
    assert [(row["classes"], row["predicted_labels"]) for row in rows] == [
        (item["classes"], item["predicted"]["labels"]) for item in items
    ]
    assert [row["id"] for row in rows if "f" in row["labels"]] == list_ids(local, {"$label": "f"})
    label_matrix = zerobit.load_dataset(tmp_path / "data.npz").label_matrix
    assert label_matrix[:100].tolist() == [[*row[:5], -1] for row in DATASET.label_matrix[:100].tolist()]
    assert label_matrix[100:108].tolist() == [[-1, -1, -1, -1, -1, 1]] * 8
    classifier = zerobit.Model.load(tmp_path / "classifier.zb")
    assert classifier.predict_labels(classifier.embed(TEST_FEATURES), classifier.builtin_classes()) == [
        result["labels"] for result in local.classify_batch(TEST_FEATURES)["results"]
    ]


def test_unsupported_operations_are_refused_and_change_nothing(local, model, tmp_path):
    store_items(local, 10)
    items, single_label_model = list_items(local), zerobit.create_initial_model("features", dims=32)
    code = model.encode(STORED_FEATURES[:1])
    for call, message in [
        (lambda: local.confirm([{"id": IDS[0], "class": "a"}]), "is multi-label"),
        (lambda: local.update_item(IDS[0], {"class": "a"}), "is multi-label"),
        (lambda: local.upsert(IDS[:1], STORED_FEATURES[:1], classes=["a"]), "is multi-label"),
        (lambda: local.confirm([{"id": IDS[0], "class": "a", "classes": ["a"]}]), "either"),
        (lambda: local.confirm([{"id": IDS[0], "classes": ["a"], "not": "a"}]), "be and not be"),
        (lambda: local.confirm([{"id": IDS[0], "classes": ["a"], "none": True}]), "no class"),
        (lambda: local.confirm([{"id": IDS[0], "classes": [name * 900 for name in "abc"]}]), "2000 bytes"),
        (lambda: local.upsert(["code"], codes=code, model=model.digest), "code alone"),
        (lambda: local.classify(code=code[0], model=model.digest), "code alone"),
        (local.discover, "multi-label"),
        (local.retrain, "not retrained"),
        (lambda: local.swap_model(single_label_model, same_features=True), "a swap cannot change"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            call()
    with pytest.raises(NotFound, match="'unknown'"):
        local.confirm([{"id": IDS[0], "classes": ["a", "unknown"]}])
    assert list_items(local) == items

    local.export(tmp_path / "items.parquet")
    with Catalog.open(tmp_path / "single", single_label_model, concurrent=False) as single_label_catalog:
        single_label_catalog.upsert(IDS[:1], STORED_FEATURES[:1])
        for call in [
            lambda: single_label_catalog.confirm([{"id": IDS[0], "classes": []}]),
            lambda: single_label_catalog.import_file(tmp_path / "items.parquet"),
        ]:
            with pytest.raises(InvalidInput, match="'multi_label' option"):
                call()


def test_empty_workspace_catalog_stays_multi_label_through_its_refit(tmp_path):
    with Workspace.open(tmp_path, concurrent=False) as workspace:
        assert workspace.create_catalog("tags", "features", dims=32, multi_label=True)["multi_label"]
        with pytest.raises(Conflict):
            workspace.create_catalog("tags", "features", dims=32)
        catalog = workspace.open_catalog("tags")
        for index, name in enumerate(REGISTERED_NAMES):
            catalog.put_class(name, examples=STORED_FEATURES[DATASET.label_matrix[:600, index] == 1][:5])
        store_items(catalog, 150)
        digest = catalog.info()["digest"]
        catalog.learn()
        assert catalog.info()["digest"] != digest
        assert measure_f1(catalog) > 0.95


def test_commands_read_and_write_label_lists(tmp_path, monkeypatch):
    def run_command(command):
        result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def write_table(name, rows):
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows([["id", "labels", *(f"f{column}" for column in range(32))], *rows])

    monkeypatch.chdir(tmp_path)
    rows = [[f"item{row}", "|".join(LABEL_SETS[row]) or "[]", *DATASET.features[row]] for row in range(400)]
    write_table("train.csv", rows[:300])
    write_table("test.csv", rows[300:])
    assert "Cross-validated micro-F1" in run_command("train train.csv --hash lsh --out model.zb")
    assert json.loads(run_command("evaluate model.zb test.csv --json"))["micro_f1"] > 95
    assert "Micro-F1" in run_command("evaluate model.zb test.csv")
    run_command("classify model.zb test.csv --out result.jsonl")
    results = map(json.loads, (tmp_path / "result.jsonl").read_text().splitlines())
    assert (
        np.mean([sorted(row["labels"]) == names for row, names in zip(results, LABEL_SETS[300:], strict=False)]) > 0.85
    )

    run_command("import catalog test.csv --model model.zb --class-column labels")
    (tmp_path / "sheet.csv").write_text("id,class\nitem300,B|a\nitem301,(none)\nitem302,\n")
    run_command("confirm catalog sheet.csv")
    with Catalog.open("catalog", concurrent=False) as catalog:
        assert [item["classes"] for item in list_items(catalog)] == [["a", "b"], [], *LABEL_SETS[302:400]]
