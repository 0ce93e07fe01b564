"""Dataset validation, and saving and loading dataset files."""

import dataclasses

import numpy as np
import pytest

from tests.support.synthetic import make_synthetic_dataset
from zerobit import InvalidInput, load_dataset
from zerobit.data.readers import save_dataset

DATASET = make_synthetic_dataset(class_count=4, unseen_count=1, dims=3, attribute_count=2, rows_per_class=5)


def replace_element(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"features": DATASET.features[0]}, r"\(rows, dims\) matrix"),
        ({"features": DATASET.features.astype(str)}, "Expected numbers in features"),
        ({"features": replace_element(DATASET.features, (7, 2), np.nan)}, r"features\[7\]\[2\] is NaN"),
        ({"labels": DATASET.labels[1:]}, "one label per row"),
        ({"labels": DATASET.labels + 1}, "count from 1"),
        ({"labels": DATASET.labels - 2}, r"labels\[0\] is -2"),
        ({"labels": DATASET.labels + 0.5}, "labels as integers"),
        ({"class_names": ("a", "b", "a", "c")}, "repeats 'a'"),
        ({"class_names": ("a", "b", " ", "c")}, r"class_names\[2\] is empty"),
        ({"class_names": ("a", None, "b", "c")}, r"class_names\[1\] is empty"),
        ({"class_names": ("a", "b", "c", np.nan)}, r"class_names\[3\] is empty"),
        ({"attributes": np.ma.masked_invalid(replace_element(DATASET.attributes, (1, 0), np.inf))}, "masked values"),
        ({"attributes": DATASET.attributes.T}, "may need transposing"),
        ({"attributes": replace_element(DATASET.attributes, (1, 0), np.inf)}, r"attributes\[1\]\[0\] is infinite"),
        ({"attributes": replace_element(DATASET.attributes, 1, np.nan)}, "No attribute is known for 'class01'"),
        ({"attribute_names": ("one",)}, "2 columns, but there are 1"),
        ({"split": replace_element(DATASET.split, 3, "val")}, r"split\[3\] is 'val'"),
        (
            {"split": replace_element(DATASET.split, 0, "test_unseen")},
            "test_unseen rows but also train rows: 'class00'",
        ),
        ({"split": replace_element(DATASET.split, -1, "test_seen")}, "test_seen rows but no train row: 'class03'"),
        ({"instance_attributes": np.ones((20, 3))}, "instance_attributes has 3 columns"),
        ({"source": {"made by": object()}}, "JSON"),
    ],
)
def test_invalid_field_error_names_cause(overrides, message):
    with pytest.raises(InvalidInput, match=message):
        dataclasses.replace(DATASET, **overrides)


class ShuffledFrame:
    """Like a pandas Series or DataFrame after a shuffle: `[]` indexes by label, and `__array__` is positional."""

    def __init__(self, values):
        self._values = np.array(values)

    def __len__(self):
        return len(self._values)

    def __getitem__(self, label):
        return self._values[::-1][label]

    def __iter__(self):
        return iter(self._values if self._values.ndim == 1 else range(self._values.shape[1]))

    def __array__(self, dtype=None, copy=None):
        return np.array(self._values, dtype)


def test_frame_rows_are_read_by_position_not_index_label():
    field_names = ("features", "labels", "class_names", "attributes", "attribute_names", "split")
    dataset = dataclasses.replace(DATASET, **{name: ShuffledFrame(getattr(DATASET, name)) for name in field_names})
    for name in field_names:
        np.testing.assert_equal(getattr(dataset, name), getattr(DATASET, name))


def test_attributes_get_default_names():
    assert dataclasses.replace(DATASET, attribute_names=()).attribute_names == ("attribute_0", "attribute_1")


def test_save_and_load_preserve_every_field(tmp_path):
    saved = dataclasses.replace(DATASET, instance_attributes=np.ones((20, 2)), source={"name": "résnet"})
    save_dataset(saved, tmp_path / "data.npz")
    loaded = load_dataset(tmp_path / "data.npz")
    for field in dataclasses.fields(saved):
        np.testing.assert_equal(getattr(loaded, field.name), getattr(saved, field.name))


def test_load_rejects_missing_or_pickled_arrays(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, features=DATASET.features, attributes=DATASET.attributes)
    with pytest.raises(InvalidInput, match="lacks 'class_names'"):
        load_dataset(path)
    names = np.array(DATASET.class_names, dtype=object)
    np.savez(path, features=DATASET.features, labels=DATASET.labels, attributes=DATASET.attributes, class_names=names)
    with pytest.raises(InvalidInput, match=r"'class_names'.*dtype=str"):
        load_dataset(path)


def test_class_table_replaces_saved_attributes_by_class_name(tmp_path):
    save_dataset(DATASET, tmp_path / "data.npz")
    (tmp_path / "table.csv").write_text("class,size\nCLASS03,3\nclass01,1\nextra,9\nclass00,0\nclass02,2\n")
    loaded = load_dataset(tmp_path / "data.npz", tmp_path / "table.csv")
    assert loaded.attributes[loaded.labels, 0].tolist() == DATASET.labels.tolist()
    assert loaded.class_names == ("class03", "class01", "extra", "class00", "class02")
    assert loaded.seen.tolist() == [False, True, False, True, True]
