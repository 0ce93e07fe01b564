"""Data frames, Series, Arrow data and tensors as inputs; negation, existence and time filters; and AsyncClient."""

import asyncio
import datetime
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from tests.support.thread_server import serve_in_thread
from zerobit import Dataset, InvalidInput
from zerobit_service import AsyncClient, Client
from zerobit_service.contract.operations import OperationMethods
from zerobit_service.errors import NotFound, Unavailable


def make_reverse_indexed_frame(values):
    return pd.DataFrame(values, index=np.arange(len(values))[::-1]).add_prefix("f")


MATRIX_CONVERTERS = {
    "pandas": make_reverse_indexed_frame,
    "pandas, nullable": lambda matrix: make_reverse_indexed_frame(matrix).astype("Float32"),
    "pandas, a column of vectors": lambda matrix: pd.Series(list(matrix), index=np.arange(len(matrix))[::-1]),
    "polars": lambda matrix: pl.DataFrame(matrix, orient="row"),
    "polars, a column of lists": lambda matrix: pl.Series(matrix.tolist()),
    "arrow": lambda matrix: pa.table({f"f{index}": column for index, column in enumerate(matrix.T)}),
    "arrow, a column of lists": lambda matrix: pa.chunked_array([matrix.tolist()]),
    "bfloat16": lambda matrix: torch.tensor(matrix, dtype=torch.bfloat16),
    "gradients": lambda matrix: torch.tensor(matrix, requires_grad=True),
    "tensors in a list": lambda matrix: list(torch.tensor(matrix, requires_grad=True)),
}


@pytest.mark.parametrize("matrix_type", MATRIX_CONVERTERS)
def test_matrix_types_are_read_by_position(matrix_type, catalog, data, model):
    array = torch.tensor(data.features[::100]).bfloat16().float().numpy()
    converted = MATRIX_CONVERTERS[matrix_type](array)
    np.testing.assert_array_equal(model.encode(converted), model.encode(array))
    np.testing.assert_array_equal(Dataset(converted).features, array)
    np.testing.assert_array_equal(model.prototype(None, converted), model.prototype(None, array))
    assert catalog.classify_batch(converted) == catalog.classify_batch(array)
    assert catalog.put_class("a", examples=converted)["examples"] == len(array)
    catalog.upsert(np.arange(len(array)), converted)
    assert catalog.get_item(1, features=True)["features"] == array[1].tolist()


@pytest.mark.parametrize("convert_frame", [lambda frame: frame, pl.from_pandas, pa.Table.from_pandas])
def test_upsert_accepts_frame_columns_and_metadata(convert_frame, catalog, data):
    times = pd.to_datetime(["2024-03-04 10:00", None], utc=True)
    columns = {
        "id": [7, 8],
        "label": ["class01", None],
        "n": pd.array([1, None], "Int64"),
        "at": times,
        "x": [np.nan, 2],
    }
    frame = convert_frame(pd.DataFrame(columns))
    catalog.upsert(frame["id"], data.features[:2], classes=frame["label"], metadata=frame)
    assert [(item["id"], item["class"], item["metadata"]) for item in catalog.list_items()["items"]] == [
        ("7", "class01", {"id": 7, "label": "class01", "n": 1, "at": "2024-03-04T10:00:00+00:00"}),
        ("8", None, {"id": 8, "x": 2}),
    ]
    assert catalog.delete_items(frame["id"]) == {"deleted": 2}


def test_attribute_series_is_aligned_by_label(catalog, data):
    expected = catalog.put_class("a", data.attributes[-1])["attributes"]
    series = pd.Series(data.attributes[-1], data.attribute_names)
    for attributes in (series[::-1], pl.Series(series.to_numpy()), torch.tensor(series.to_numpy(), requires_grad=True)):
        assert catalog.put_class("a", attributes)["attributes"] == expected
    assert catalog.put_classes([{"name": 5, "attributes": series[::-1]}]) == {"registered": 1}
    assert catalog.get_class("5")["attributes"] == expected


def test_dataset_infers_names_from_labels_and_frames():
    table = pd.DataFrame({"legs": [4, 2, 6], "wings": [0, 2, None]}, ["ox", "hen", "ant"], dtype="Int64")
    data = Dataset(np.eye(3), pd.Series(["hen", None, "ox"], [2, 1, 0], dtype="category"), attributes=table)
    assert (data.class_names, data.attribute_names) == (("ox", "hen", "ant"), ("legs", "wings"))
    assert (data.labels.tolist(), np.isnan(data.attributes[2, 1])) == ([1, -1, 0], True)
    assert Dataset(np.eye(3), pl.Series(["b", "a", "b"])).labels.tolist() == [1, 0, 1]
    with pytest.raises(InvalidInput, match="Give class_names"):
        Dataset(np.eye(2), ["a", "b"], attributes=np.eye(2))


METADATA_BY_ID = {
    "a": {"at": "2024-01-01", "c": "red"},
    "b": {"at": "2024-01-01T01:00:00+02:00", "c": ["red", "blue"]},
    "c": {"at": "2024-06-01 12:00:00.000001Z", "c": {"deep": 1}},
    "d": {"at": 1_800_000_000_000_000, "c": None},
    "e": {"at": "2024-13-45"},
}


@pytest.mark.parametrize(
    ("filter_spec", "expected_ids"),
    [
        ({"c": {"$ne": "blue"}}, "acde"),
        ({"c": {"$nin": np.array(["red", "green"])}}, "cde"),
        ({"c": {"$exists": True}}, "abc"),
        ({"c": {"$exists": False}}, "de"),
        ({"$class": {"$exists": True}}, "a"),
        ({"at": {"$gte": "2024-01-01"}}, "ac"),
        ({"at": {"$lt": datetime.date(2024, 1, 1)}}, "b"),
        ({"at": {"$gt": pd.Timestamp("2024-06-01 14:00+02:00")}}, "c"),
        ({"at": {"$gt": 0}}, "d"),
    ],
)
def test_negation_existence_and_time_filters_select_expected_items(filter_spec, expected_ids, catalog, data):
    catalog.upsert(
        list(METADATA_BY_ID),
        data.features[:5],
        metadata=list(METADATA_BY_ID.values()),
        classes=["class00"] + [None] * 4,
    )
    assert "".join(item["id"] for item in catalog.list_items(filter=filter_spec)["items"]) == expected_ids


@pytest.mark.parametrize("condition", [{"$gt": "May"}, {"$gt": 1, "$lt": "2024-01-01"}, {"$exists": 1}, {"$nin": "a"}])
def test_invalid_filter_operands_are_rejected(condition, local):
    with pytest.raises(InvalidInput, match="'at'"):
        local.list_items(filter={"at": condition})


def test_async_client_matches_catalog(local, data, tmp_path):
    async def exercise_client(url):
        async with AsyncClient(url) as client:
            await client.upsert(range(300), data.features[:300])
            responses = await asyncio.gather(*(client.search(row, 3) for row in data.features[:20]))
            assert responses == [local.search(row, 3) for row in data.features[:20]]
            assert (await client.model).digest == local.model.digest
            assert await client.compact() == {"items": 300}
            await client.export(tmp_path / "items.parquet")
            assert (await client.import_file(tmp_path / "items.parquet"))["imported"] == 300
            with pytest.raises(NotFound):
                await client.get_item("none")

    async def request_info(url):
        async with AsyncClient(url) as client:
            await client.info()

    with ThreadPoolExecutor(1) as pool:  # after a browser test, Playwright's loop runs in the main thread
        with serve_in_thread(local) as url:
            pool.submit(asyncio.run, exercise_client(url)).result()
        with pytest.raises(Unavailable, match="No response"):
            pool.submit(asyncio.run, request_info(url)).result()
    assert {name for name in dir(Client) if name[0] != "_"} == {name for name in dir(AsyncClient) if name[0] != "_"}
    assert issubclass(AsyncClient, OperationMethods)
