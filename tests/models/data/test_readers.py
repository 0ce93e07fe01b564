"""Joining labels to classes in `load_dataset`, and rejecting the options that would have no effect."""

import logging

import numpy as np
import pytest
from PIL import Image

from zerobit import InvalidInput, load_dataset
from zerobit.encoders.image.shapes import SHAPES_BACKBONE_NAME


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_label_names(dataset):
    return [dataset.class_names[label] if label >= 0 else None for label in dataset.labels]


def load_labels(directory, labels, class_file_name=None, class_text=""):
    (directory / "data.csv").write_text("x,label\n" + "".join(f"0.5,{label}\n" for label in labels))
    if class_file_name:
        (directory / class_file_name).write_text(class_text)
    return load_dataset("data.csv", class_file_name)


def save_images(directory, *relative_paths):
    for relative_path in relative_paths:
        path = directory / "photos" / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), "red").save(path)


@pytest.mark.parametrize("class_text", ["id,name\n7,ant\n0,bee\n", "Name,legs,Class_ID\nant,6,7.0\nbee,5,0.0\n"])
def test_labels_may_be_ids_of_the_class_table(tmp_path, class_text):
    dataset = load_labels(tmp_path, ["0", "7.0", "-1"], "classes.csv", class_text)
    assert (dataset.class_names, get_label_names(dataset)) == (("ant", "bee"), ["bee", "ant", None])


@pytest.mark.parametrize(("name", "class_text"), [("a.txt", "c1 ant\nc2 bee\n"), ("a.csv", "id,name\nc1,ant\n")])
def test_labels_that_share_no_name_with_the_classes_are_refused(tmp_path, name, class_text):
    with pytest.raises(InvalidInput, match=f"No label is a class name in {name}"):
        load_labels(tmp_path, ["c1", "c2"], name, class_text)


def test_class_list_needs_only_one_of_the_labels(tmp_path):
    assert load_labels(tmp_path, ["cat", "Ant"], "a.txt", "ant\nbee\n").class_names == ("Ant", "bee", "cat")


@pytest.mark.parametrize(
    ("labels", "class_text", "expected_labels"),
    [
        (["0", "1", "2", "-1"], "", ["0", "1", "2", None]),
        (["ant", "-1", "N/A"], "", ["ant", None, None]),
        (["0.0", "2.0", "-1.0"], "", ["0.0", "2.0", None]),
        (["2.000e+00", "-1.000e+00"], "", ["2.000e+00", None]),
        (["1.0", "-1.0"], "", ["1.0", "-1.0"]),
        (["-1.0", "2.0"], "-1.0\n2.0\n", ["-1.0", "2.0"]),
        (["1", "-1"], "", ["1", "-1"]),
        (["-2", "-1", "0"], "", ["-2", "-1", "0"]),
        (["-1", "0", "1"], "0\n1\n", [None, "0", "1"]),
        (["-1", "0", "1"], "-1\n0\n1\n", ["-1", "0", "1"]),
        (["null", "wave"], "null\nwave\n", ["null", "wave"]),
    ],
)
def test_missing_labels_are_unlabelled_and_counted(tmp_path, caplog, labels, class_text, expected_labels):
    assert get_label_names(load_labels(tmp_path, labels, class_text and "a.txt", class_text)) == expected_labels
    assert (f"{expected_labels.count(None)} rows are unlabelled" in caplog.text) == (None in expected_labels)


def test_class_list_without_names_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match="names no class"):
        load_labels(tmp_path, [""], "a.txt", "# Version 2\nInsects:\n")


def test_ambiguous_minus_one_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match=r"-1 may be a class.*'classes' option"):
        load_labels(tmp_path, ["-1", "0", "1"])


@pytest.mark.parametrize(
    ("name", "class_text", "expected_names"),
    [
        ("a.txt", "# Version: 3\nant\n#1 fan\n", ("ant", "#1 fan")),
        ("a.txt", "ant, emmet\nbee, honey bee\n", ("ant, emmet", "bee, honey bee")),
        ("a.txt", "Insects:\nant\nbee\n\nBirds:\nowl\n", ("ant", "bee", "owl")),
        ("a.txt", "Insects\n=======\n\nant\nbee\n", ("ant", "bee")),
        ("a.txt", "Insects\n-------\nant\nbee\n---\nowl\n", ("ant", "bee", "owl")),
        ("a.txt", "Insects\n\n- ant\n- bee\n", ("ant", "bee")),
        ("a.txt", "# Insects\n\n* ant\n* bee\n", ("ant", "bee")),
        ("a.txt", "ant\n\nbee\n\nowl\n", ("ant", "bee", "owl")),
        ("a.txt", "class\nother\n\nant\nRe:\n", ("other", "ant", "Re:")),
        ("a.json", '["ant:", "- bee", "- owl"]', ("ant:", "- bee", "- owl")),
        ("a.json", '["ant", "bee"]', ("ant", "bee")),
        ("a.json", '[{"name": "ant", "description": "small"}]', ("ant",)),
    ],
)
def test_class_list_gives_only_its_names(tmp_path, name, class_text, expected_names):
    dataset = load_labels(tmp_path, [""], name, class_text)
    assert (dataset.class_names, dataset.attribute_names) == (expected_names, ())


@pytest.mark.parametrize("class_file_name", [None, "classes.csv"])
def test_few_numbers_beside_sentences_are_not_taken_for_features(tmp_path, class_file_name):
    (tmp_path / "classes.csv").write_text("class,size\nlate,1\n")
    (tmp_path / "data.csv").write_text("Description,Replies,Minutes,Category\nMy parcel is not here,0,3,late\n")
    with pytest.raises(InvalidInput, match=r"texts in 'Description'.*'text_column' option"):
        load_dataset("data.csv", class_file_name)
    assert load_dataset("data.csv", class_file_name, feature_columns="Replies,Minutes").features.tolist() == [[0, 3]]


def test_series_of_numbers_beside_sentences_are_features(tmp_path):
    (tmp_path / "data.csv").write_text("caption,f0,f1,f2,class\nA bird on a branch,1,2,3,bird\n")
    assert load_dataset("data.csv").features.tolist() == [[1, 2, 3]]


def test_labels_file_is_joined_to_images_by_path(tmp_path, caplog):
    save_images(tmp_path, "a.png", "b.png", "more/c.png")
    (tmp_path / "labels.csv").write_text("file_name,label\nmore/c.png,cat\na.png,ant\n")
    dataset = load_dataset("photos", backbone=SHAPES_BACKBONE_NAME, labels="labels.csv")
    assert get_label_names(dataset) == ["ant", None, "cat"]
    assert "no row for 1 items, such as 'b.png'" in caplog.text
    (tmp_path / "labels.csv").write_text("ant\nbee\ncat\n")
    with pytest.raises(InvalidInput, match="needs the images' relative paths"):
        load_dataset("photos", backbone=SHAPES_BACKBONE_NAME, labels="labels.csv")


def test_directory_that_wraps_the_classes_is_refused(tmp_path):
    save_images(tmp_path, "images/ant/a.png", "images/bee/b.png")
    with pytest.raises(InvalidInput, match="give photos/images"):
        load_dataset("photos", backbone=SHAPES_BACKBONE_NAME)


def test_recycle_bin_is_not_a_class(tmp_path, caplog):
    caplog.set_level(logging.INFO, "zerobit")
    save_images(tmp_path, "ant/a.png", "#recycle/b.png", "bee/c.png")
    assert get_label_names(load_dataset("photos", backbone=SHAPES_BACKBONE_NAME)) == ["ant", "bee"]
    assert "system directories '#recycle'" in caplog.text


@pytest.mark.parametrize(
    ("path", "other_options", "option_name"),
    [
        ("data.csv", {}, "name_column"),
        ("data.csv", {}, "key_column"),
        ("data.csv", {"labels": "labels.txt"}, "key_column"),
        ("data.csv", {"attributes": "labels.txt"}, "label_numbers"),
        ("data.csv", {"feature_columns": "x"}, "text_column"),
        ("data.npz", {}, "split_column"),
        ("photos", {}, "label_column"),
    ],
)
def test_option_without_effect_is_refused(tmp_path, path, other_options, option_name):
    (tmp_path / "data.csv").write_text("x,label\n0.5,ant\n")
    (tmp_path / "labels.txt").write_text("ant\n")
    np.savez("data.npz", features=[[0.5]], labels=[0], class_names=["ant"])
    save_images(tmp_path, "ant/a.png")
    with pytest.raises(InvalidInput, match=f"The '{option_name}' option has no effect"):
        load_dataset(path, **other_options, **{option_name: "x"})


def test_option_for_one_column_refuses_several(tmp_path):
    (tmp_path / "data.csv").write_text("x,kind,group\n0.5,ant,insect\n")
    with pytest.raises(InvalidInput, match="'label_column' option takes one column"):
        load_dataset("data.csv", label_column="kind,group")
