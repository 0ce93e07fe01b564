"""Backward compatibility with the catalogs, exports and documented code of earlier releases."""

import json
import re
import shutil

import pytest

from tests.support.paths import CATALOG_FIXTURES, DOCS
from zerobit import Model
from zerobit.data.readers import save_dataset
from zerobit_service import Catalog
from zerobit_service.store.migrations import get_latest_format


def assert_recorded_fields_equal(actual_rows, expected_rows):
    """Later releases may add fields, so only those of `expected_rows` are compared."""
    pairs = zip(actual_rows, expected_rows, strict=True)
    assert [{name: actual[name] for name in expected} for actual, expected in pairs] == expected_rows


@pytest.mark.parametrize("version", range(1, get_latest_format() + 1))
@pytest.mark.parametrize("source_type", ["directory", "backup", "export"])
def test_released_format_opens_without_data_loss(version, source_type, tmp_path):
    database_path = CATALOG_FIXTURES / f"catalog-{version}.sqlite"
    expected = json.loads((CATALOG_FIXTURES / f"catalog-{version}.json").read_text())
    if source_type == "directory":
        shutil.copy(database_path, tmp_path / "catalog.sqlite")
    else:
        Catalog.restore(database_path, tmp_path)
    with Catalog.open(tmp_path) as catalog:
        if source_type == "export":
            catalog.delete_items([item["id"] for item in expected["items"]])
            catalog.import_file(CATALOG_FIXTURES / f"export-{version}.parquet")
        items = [catalog.get_item(item["id"], features=True) for item in catalog.list_items()["items"]]
        assert_recorded_fields_equal(items, expected["items"])
        assert_recorded_fields_equal(catalog.list_classes()["classes"], expected["classes"])
        assert catalog.get_class("zebra")["fractions"] == pytest.approx(expected["zebra"], abs=1e-5)
        assert [hit["id"] for hit in catalog.search(item="a")["hits"]][: len(expected["hits"])] == expected["hits"]
        if version >= 4:
            classes = Model.from_bytes(catalog.classifier_file()).builtin_classes()
            assert (classes.has_components.all(), classes.no_class is not None) == (True, True)
        if version >= 5 and source_type != "export":
            assert catalog.quality()["accuracy"] == expected["accuracy"]
            assert catalog.get_policy()["certified"]
        if source_type != "export":
            assert [item["version"] for item in items] == expected.get("versions", [1] * len(items))
            assert_recorded_fields_equal(catalog.history()["events"], expected.get("events", []))
            (event_id,) = catalog.confirm([{"id": "a", "none": True, "if_version": items[0]["version"]}])["events"]
            event_ids = [event_id, *(event["id"] for event in expected.get("events", []))]
            assert [catalog.revert(event_id)["skipped"] for event_id in event_ids] == [[]] * len(event_ids)
            assert catalog.get_item("a")["class"] == items[0]["class"]
        assert catalog.thumbnail("a") == b"jpeg"


def test_python_docs_example_runs(data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_dataset(data, "birds.npz")
    exec(re.search(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL)[1], {})
    assert "photo-" in capsys.readouterr().out
