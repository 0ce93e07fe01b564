"""Reads Parquet and JSON, the table formats whose values are typed."""

import itertools
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from zerobit.errors import InvalidInput
from zerobit.io.table import TABLE_BATCH_SIZE, RowBatch, Table, open_text_file, translate_read_errors

IMAGE_READ_BATCH_SIZE = 16  # rows of embedded images; bounds memory
JSONL_BATCH_SIZE = TABLE_BATCH_SIZE // 4  # records held as Python objects; bounds memory
# Half of a surrogate pair, which remains where a program cut an emoji. The group matches the escapes that are valid.
_LONE_SURROGATE_PATTERN = re.compile(r"(?i)(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..")


def open_parquet_table(path: Path) -> Table:
    """Open a Parquet file with its pandas index, and its Hugging Face label names and embedded images."""
    schema = pq.read_schema(path)
    row_count = pq.read_metadata(path).num_rows
    hub_metadata = orjson.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    hub_features = hub_metadata.get("info", {}).get("features") or {}
    label_names_by_column = {
        name: feature["names"]
        for name, feature in hub_features.items()
        if isinstance(feature, dict) and "names" in feature
    }
    media_columns = [field.name for field in schema if _is_media_type(field.type)]
    image_columns = [name for name in media_columns if hub_features.get(name, {}).get("_type", "Image") == "Image"]
    # Selecting the paths leaves the embedded bytes on disk.
    projection = [f"{name}.path" if name in media_columns else name for name in schema.names] if media_columns else None
    pandas_indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    # A RangeIndex is in the metadata and not in a column. The default one equals the row numbers, and is omitted.
    range_indexes = [
        index
        for index in pandas_indexes
        if isinstance(index, dict)
        and len(range(index["start"], index["stop"], index["step"])) == row_count
        and (index["name"], index["start"], index["step"]) != (None, 0, 1)
    ]
    range_index_names = [str(index["name"] or "__index_level_0__") for index in range_indexes]

    def decode_column(name: str, column: pa.Array) -> pa.Array:
        if pa.types.is_dictionary(column.type):
            return column.dictionary_decode()
        if name in label_names_by_column and pa.types.is_integer(column.type):
            label_indices = pc.if_else(pc.less(column, 0), None, column)  # a negative ClassLabel means unlabelled
            return pa.array(label_names_by_column[name], pa.string()).take(label_indices)
        if name in media_columns:
            return pc.struct_field(column, "path")
        return column.storage if isinstance(column.type, pa.FixedShapeTensorType) else column

    def read_batches() -> Iterator[RowBatch]:
        start = 0
        for batch in _read_record_batches(path, TABLE_BATCH_SIZE, projection):
            row_numbers = np.arange(start, start + len(batch))
            start += len(batch)
            range_columns = (pa.array(index["start"] + index["step"] * row_numbers) for index in range_indexes)
            yield RowBatch(row_numbers, [*map(decode_column, schema.names, batch.columns, strict=True), *range_columns])

    return Table(
        path,
        schema.names + range_index_names,
        read_batches,
        row_count,
        index_columns=(*(name for name in pandas_indexes if name in schema.names), *range_index_names),
        label_columns=tuple(name for name in label_names_by_column if name in schema.names),
        image_readers={name: partial(_read_images, path, name) for name in image_columns},
    )


def _is_media_type(column_type: pa.DataType) -> bool:
    """Whether `column_type` is the struct in which Hugging Face stores an image, audio or video file."""
    return pa.types.is_struct(column_type) and {field.name for field in column_type} == {"bytes", "path"}


def _read_record_batches(path: Path, batch_size: int, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
    with translate_read_errors(path, "a table"), pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
        yield from file.iter_batches(batch_size, columns=columns)


def _read_images(path: Path, column_name: str) -> Iterator[bytes | None]:
    for batch in _read_record_batches(path, IMAGE_READ_BATCH_SIZE, [f"{column_name}.bytes"]):
        yield from pc.struct_field(batch.column(0), "bytes").to_pylist()


def open_json_table(path: Path, is_array: bool, string_column_name: str) -> Table:
    """Open a JSON array or JSON Lines, reading it once to collect the field names and count the rows.

    A row is an object, or a string, which becomes the value of `string_column_name`.
    Arrow's JSON reader is not used: it rejects a field of mixed types, and converts some strings to timestamps.
    """
    read_records = partial(_read_json_records, path, is_array, string_column_name)
    field_names: dict[str, None] = {}  # an ordered set
    row_count = 0
    for record in read_records():
        field_names |= dict.fromkeys(record)
        row_count += 1

    def read_batches() -> Iterator[RowBatch]:
        for index, records in enumerate(itertools.batched(read_records(), JSONL_BATCH_SIZE, strict=False)):
            columns = [_build_json_column([record.get(name) for record in records]) for name in field_names]
            yield RowBatch(index * JSONL_BATCH_SIZE + np.arange(len(records)), columns)

    return Table(path, list(field_names), read_batches, row_count)


def _read_json_records(path: Path, is_array: bool, string_column_name: str) -> Iterator[dict[str, Any]]:
    with open_text_file(path) as file:
        for line_number, text in enumerate([file.read()] if is_array else file, 1):
            if is_array and not text.lstrip().startswith("["):
                raise InvalidInput(f"{path} is not a JSON array of rows. If it has a row on each line, name it .jsonl.")
            if not text.strip():
                continue
            try:
                value = orjson.loads(_LONE_SURROGATE_PATTERN.sub(lambda match: match[1] or "\ufffd", text))
                for row in value if is_array else [value]:
                    yield {string_column_name: row} if type(row) is str else {**row}
            except (ValueError, TypeError) as error:
                cause = " is not an array of objects" if is_array else f", line {line_number} is not one JSON object"
                raise InvalidInput(f"{path}{cause}: {error}.") from error


def _build_json_column(values: list[Any]) -> pa.Array:
    """A typed array for strings, booleans or floats, or for lists of one of those. Otherwise a JSON array."""
    value_types = {type(value) for value in values if value is not None}
    is_list = value_types == {list}
    leaf_types = set(map(type, itertools.chain.from_iterable(filter(None, values)))) if is_list else value_types
    if leaf_types == {str} or leaf_types == {bool} or (float in leaf_types and leaf_types <= {int, float}):
        return pa.array(values, pa.list_(pa.float64()) if is_list and float in leaf_types else None)
    json_texts = pa.array([None if value is None else orjson.dumps(value) for value in values], pa.string())
    return pa.ExtensionArray.from_storage(pa.json_(), json_texts)
