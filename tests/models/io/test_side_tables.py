"""Reading ids and metadata from tables."""

import datetime

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from zerobit import InvalidInput
from zerobit.io.metadata_values import read_metadata_by_name
from zerobit.io.side_tables import read_ids
from zerobit.io.table_files import open_table


def write_file(directory, content, name="table.csv"):
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_metadata_records(path):
    table = open_table(path, "metadata")
    columns = read_metadata_by_name(table, range(len(table.column_names)), None)
    rows = zip(*columns.values(), strict=True)
    return [{name: value for name, value in zip(columns, row, strict=True) if value is not None} for row in rows]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ids.txt", "007\r\n\r\nb, c\r\n"),
        ("ids.csv", 'ID\n007\n"b, c"\n'),
        ("ids.csv", '007\n"b, c"\n'),
        ("ids.csv", "Export\nsize;id\n1;007\n2;b, c\n"),
    ],
)
def test_ids_are_read_as_strings(tmp_path, name, text):
    assert read_ids(write_file(tmp_path, text, name)) == ["007", "b, c"]


def test_ids_are_read_from_npy_array(tmp_path):
    np.save(tmp_path / "ids.npy", np.array([5, 7]))
    assert read_ids(tmp_path / "ids.npy") == ["5", "7"]


def test_csv_metadata_types_are_inferred_per_column(tmp_path):
    text = "ID;price;count;new;zip;size\n1;2,5;4000;Yes;01234;10\n2;1,125;n/a;no;99999;XL\n"
    assert read_metadata_records(write_file(tmp_path, text)) == [
        {"id": "1", "price": 2.5, "count": 4000, "new": True, "zip": "01234", "size": 10},
        {"id": "2", "price": 1.125, "new": False, "zip": "99999", "size": "XL"},
    ]


def test_parquet_metadata_keeps_its_types(tmp_path):
    columns = {"id": [1], "zip": ["123"], "tags": [["a"]], "day": [datetime.date(2020, 1, 2)], "missing": [np.nan]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "table.parquet")
    assert read_metadata_records(tmp_path / "table.parquet") == [
        {"id": "1", "zip": "123", "tags": ["a"], "day": "2020-01-02"}
    ]


def test_infinite_metadata_value_is_rejected(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"sizes": [[1.0], [2.0, -np.inf]]}), tmp_path / "table.parquet")
    with pytest.raises(InvalidInput, match=r"row 1 .*column 'sizes': metadata cannot hold an infinite"):
        read_metadata_records(tmp_path / "table.parquet")


def test_float_id_beyond_integer_precision_is_rejected(tmp_path):
    np.save(tmp_path / "ids.npy", np.array([5, 1e20]))
    with pytest.raises(InvalidInput, match="lost digits"):
        read_ids(tmp_path / "ids.npy")


def test_repeated_parquet_column_name_neither_shifts_nor_hides_columns(tmp_path):
    table = pyarrow.table([["s"], ["xl"], ["a1"], ["red"]], names=["size", "size", "id", "colour"])
    pyarrow.parquet.write_table(table, tmp_path / "table.parquet")
    assert read_ids(tmp_path / "table.parquet") == ["a1"]
    assert read_metadata_records(tmp_path / "table.parquet") == [{"size": ["s", "xl"], "id": "a1", "colour": "red"}]


def test_repeated_csv_columns_become_one_list(tmp_path):
    records = read_metadata_records(write_file(tmp_path, "id,Tags,Tags\na,web,urgent\nb,,web\nc,,\n"))
    assert records == [{"id": "a", "Tags": ["web", "urgent"]}, {"id": "b", "Tags": ["web"]}, {"id": "c"}]


@pytest.mark.parametrize(
    ("name", "template", "size"),
    [
        ("table.csv", "id,text\n1,short\n2,%s\n", 9_000_000),
        ("table.jsonl", '{"id": 1, "text": "short"}\n{"id": 2, "text": "%s"}\n', 9_000_000),
    ],
)
def test_large_cell_is_not_truncated(tmp_path, name, template, size):
    rows = read_metadata_records(write_file(tmp_path, template % ("w" * size), name))
    assert [len(row["text"]) for row in rows] == [5, size]
