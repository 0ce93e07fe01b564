"""Class previews, and preservation of a class's data when it is edited, renamed or restored."""

import dataclasses

import numpy as np
import pytest

import zerobit
from tests.support.versions import omit_versions
from zerobit_service import Catalog
from zerobit_service.errors import Conflict, NotFound


@pytest.fixture
def populated_catalog(catalog, data):
    catalog.upsert(range(len(data.features[::3])), data.features[::3])
    return catalog


def get_hit_scores(response):
    return [(hit["id"], hit["score"]) for hit in response["hits"]]


def test_preview_matches_search_after_registration(populated_catalog, data):
    populated_catalog.put_class("first", data.attributes[-1], examples=data.features[-3:])
    base = populated_catalog.get_class("first")["attributes"]
    registration = {
        "base": base,
        "attributes": {"attribute00": True},
        "items": ["199", "198"],
        "examples_from": "first",
    }
    for name in ("second", "first"):
        preview = populated_catalog.preview({"name": name, **registration}, 20)
        assert populated_catalog.put_class(name, **registration)["examples"] == 4  # one item is already an example
        search_response = populated_catalog.search(class_name=name, k=20)
        assert get_hit_scores(preview) == [
            (item_id, pytest.approx(score, abs=1e-3)) for item_id, score in get_hit_scores(search_response)
        ]
    assert populated_catalog.put_class("second", base=base)["attributes"] == base


@pytest.mark.parametrize("name", ["class00", "class29", "custom"])
def test_rename_preserves_search_results_and_labels(name, populated_catalog, data):
    model = zerobit.train(data, "gaussian", hash="itq")  # includes the unseen classes, unlike the `model` fixture
    populated_catalog.swap_model(model)
    populated_catalog.put_class("custom", examples=data.features[100:104])
    populated_catalog.confirm([{"id": "1", "class": name}, {"id": "2", "not": name}])
    populated_catalog.learn()
    expected_response = populated_catalog.search(class_name=name, k=30)
    details = populated_catalog.get_class(name)
    renamed_details = populated_catalog.rename_class(name, "a new name")
    assert omit_versions(renamed_details) == omit_versions(
        details | {"name": "a new name"} | ({} if name == "custom" else {"renames": name})
    )
    assert get_hit_scores(populated_catalog.search(class_name="a new name", k=30)) == get_hit_scores(expected_response)
    assert (populated_catalog.get_item("1")["class"], populated_catalog.get_item("2")["not"]) == (
        "a new name",
        ["a new name"],
    )
    assert populated_catalog.list_classes(deleted=True)["deleted"] == []
    with pytest.raises(Conflict):
        populated_catalog.rename_class("a new name", "class01")
    populated_catalog.swap_model(dataclasses.replace(model, trust=0.1))
    assert populated_catalog.get_class("a new name")["seen"] == details["seen"]
    assert populated_catalog.rename_class("a new name", name)["origin"] == details["origin"]


@pytest.mark.parametrize("name", ["class00", "custom"])
def test_restore_after_swap_keeps_class_examples(name, catalog, data, model):
    saved_details = catalog.put_class(name, data.attributes[0], examples=data.features[:3])
    catalog.delete_class(name, keep=True)
    catalog.delete_class("class01")
    catalog.swap_model(dataclasses.replace(model, trust=0.1))
    class_list = catalog.list_classes(deleted=True)
    assert class_list["deleted"] == sorted([name, "class01"])
    assert name not in [entry["name"] for entry in class_list["classes"]]
    catalog.restore_class("class01")
    assert omit_versions(catalog.restore_class(name)) == omit_versions(saved_details)
    catalog.delete_class("custom" if name == "custom" else "class01")
    with pytest.raises(NotFound):
        catalog.restore_class("custom")


def test_examples_from_inherits_builtin_class_examples(data, tmp_path):
    labels = np.where(data.labels < 2, data.labels, -1)
    model = zerobit.train(zerobit.Dataset(data.features, labels, data.class_names[:2]), hash="itq")
    with Catalog.open(tmp_path, model) as catalog:
        builtin_example_count = catalog.get_class("class00")["examples"]
        edited_details = catalog.put_class("class00", examples=data.features[:1], examples_from="class00")
        assert edited_details["examples"] == builtin_example_count + 1 > 2
        assert catalog.put_class("copy", examples_from="class00")["nearest"][0] == {"class": "class00", "similarity": 1}


def test_contains_filter_matches_id_substring(catalog, data):
    ids = ["Birds/Émeu.JPG", 'say "id"', "back\\slash", "class"]
    catalog.upsert(ids, data.features[:4], metadata=[{"note": "birds"}] * 4)
    for substring, expected in {
        "s/É": ids[:1],
        "bIRDS": ids[:1],
        '"': ids[1:2],
        "\\": ids[2:3],
        "class": ids[3:],
    }.items():
        assert [
            item["id"] for item in catalog.list_items(filter={"$id": {"$contains": substring}})["items"]
        ] == expected


def test_present_explanation_lists_only_attributes_of_top_class(local, data, model):
    response = local.classify(data.features[0], explain="present")
    top_fractions, runner_up_fractions = (
        local.get_class(entry["class"])["fractions"] for entry in response["predictions"][:2]
    )
    attribute_indices = [model.attribute_names.index(entry["attribute"]) for entry in response["explanation"]]
    assert attribute_indices
    assert all(top_fractions[index] > max(runner_up_fractions[index], 0.24) for index in attribute_indices)
