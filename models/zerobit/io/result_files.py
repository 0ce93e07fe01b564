"""Writes result tables as CSV, TSV, JSON Lines or Parquet, according to the file's suffix."""

import csv
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from zerobit.common.output_files import check_suffix, escape_spreadsheet_formula, write_atomically

TEXT_RESULT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
RESULT_SUFFIXES = (*TEXT_RESULT_SUFFIXES, ".parquet")


def write_results(path: Path, batches: Iterable[pa.RecordBatch | dict[str, Any]], suffix: str | None = None) -> int:
    """Write one or more `batches` atomically, and return the row count.

    The format is that of `suffix`, or else of the suffix of `path`, and CSV by default. A column named "metadata"
    must hold serialised JSON.
    """
    check_suffix(path, *RESULT_SUFFIXES)
    suffix = suffix or path.suffix.lower()
    record_batches = map(pa.record_batch, batches)
    first_batch = next(record_batches)
    row_count = 0
    with write_atomically(path) as temporary_path:
        if suffix == ".parquet":
            with pq.ParquetWriter(temporary_path, first_batch.schema) as parquet_writer:
                for batch in chain([first_batch], record_batches):
                    parquet_writer.write_batch(batch)
                    row_count += len(batch)
            return row_count
        with temporary_path.open("w", encoding="utf-8", newline="") as file:
            is_jsonl = suffix in (".jsonl", ".ndjson")
            csv_writer = csv.writer(file, "excel-tab" if suffix == ".tsv" else "excel")
            if not is_jsonl:
                csv_writer.writerow(first_batch.schema.names)
            for batch in chain([first_batch], record_batches):
                row_count += len(batch)
                if is_jsonl:
                    file.writelines(map(_format_json_line, batch.to_pylist()))
                else:
                    csv_writer.writerows(zip(*map(_format_csv_cells, batch.columns), strict=True))
    return row_count


def _format_json_line(record: dict[str, object]) -> str:
    if "metadata" in record:
        record["metadata"] = orjson.Fragment(str(record["metadata"]))
    return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE).decode()


def _format_csv_cells(column: pa.Array) -> list[object]:
    """A list becomes a JSON array, and an empty list an empty cell. Strings are escaped against formula injection."""
    values = column.to_pylist()
    if pa.types.is_list(column.type):
        return [orjson.dumps(value).decode() if value else None for value in values]
    if column.type == pa.string():
        return [value and escape_spreadsheet_formula(value) for value in values]
    return values
