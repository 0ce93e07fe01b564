"""Opens a file or a directory of shards as a Table, selecting the reader by suffix and detecting the header."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import pyarrow as pa

from zerobit.common.names import format_name_list, normalize_name
from zerobit.errors import InvalidInput
from zerobit.io.cells import is_vector, list_valid_decimal_marks
from zerobit.io.column_names import NON_FEATURE_COLUMN_NAMES, SPLIT_COLUMN_NAME, SPLITS_BY_ALIAS, VECTOR_COLUMN_NAMES
from zerobit.io.formats import array_files, spreadsheets, typed_tables
from zerobit.io.table import RowBatch, Table, translate_read_errors

CSV_SUFFIXES = (".csv", ".tsv", ".tab")
TEXT_TABLE_SUFFIXES = (*CSV_SUFFIXES, ".txt")
JSONL_SUFFIXES = (".jsonl", ".ndjson")
JSON_SUFFIX = ".json"  # not among TABLE_SUFFIXES, because a JSON file beside shards describes them
EXCEL_SUFFIXES = (".xlsx", ".xlsm")
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (
    *TEXT_TABLE_SUFFIXES,
    *JSONL_SUFFIXES,
    *EXCEL_SUFFIXES,
    *PARQUET_SUFFIXES,
    *array_files.ARRAY_READERS_BY_SUFFIX,
)
# A split's name at the start of any path component.
_SPLIT_PREFIX_PATTERN = re.compile(rf"(?<![^/])({'|'.join(SPLITS_BY_ALIAS)})(?![a-z])")
# Determines header detection. The header is optional for "items" and required for "metadata". A "list" or "classes"
# file has one if it has several columns or a recognised column name.
TablePurpose = Literal["items", "list", "classes", "metadata"]


def get_format_suffix(path: Path) -> str:
    """The lower-case suffix of `path`, ignoring a compression suffix: ".csv" for "a.CSV.gz"."""
    return Path(re.sub(r"\.(gz|bz2|zst|lz4)$", "", path.name)).suffix.lower()


def open_table(
    path: Path,
    purpose: TablePurpose,
    header_names: Sequence[str] = (),
    feature_array_names: Sequence[str] = (),
    dims: int | None = None,
) -> Table:
    """Open a file, or a directory of shards.

    In a text file or workbook, a row that contains one of `header_names` is the header. In a file of arrays,
    `feature_array_names` selects the feature matrix, and its expected width `dims` orients a MATLAB matrix.
    """
    if path.is_dir():
        shards = [open_table(file, purpose, header_names, feature_array_names, dims) for file in list_shard_files(path)]
        return _concatenate_shards(path, shards)
    suffix = get_format_suffix(path)
    header_names = list(map(normalize_name, header_names))

    def has_header(rows: spreadsheets.CellRows) -> bool:
        if purpose == "items":
            return _has_item_header(rows)
        return purpose == "metadata" or len(rows[0]) > 1

    with translate_read_errors(path, "a table"):
        if path.suffix.lower() in array_files.ARRAY_READERS_BY_SUFFIX:
            matrix_names = [*feature_array_names, *VECTOR_COLUMN_NAMES] if purpose == "items" else None
            return array_files.open_array_table(path, matrix_names, dims)
        if suffix in PARQUET_SUFFIXES:
            return typed_tables.open_parquet_table(path)
        if suffix in (*JSONL_SUFFIXES, JSON_SUFFIX):
            return typed_tables.open_json_table(path, suffix == JSON_SUFFIX, next(iter(header_names), "value"))
        if suffix in EXCEL_SUFFIXES:
            return spreadsheets.open_sheet(path, None, header_names, has_header)
        if suffix in TEXT_TABLE_SUFFIXES or purpose == "list":
            sample_lines = spreadsheets.read_sample_lines(path)
            separator = _select_separator(sample_lines, suffix in CSV_SUFFIXES, purpose, header_names)
            return spreadsheets.open_sheet(path, separator, header_names, has_header)
    suffixes = ", ".join([*TABLE_SUFFIXES, JSON_SUFFIX])
    raise InvalidInput(f"Cannot read {path}. Expected one of {suffixes}, or text compressed as .gz.")


def _select_separator(lines: list[str], is_csv: bool, purpose: TablePurpose, header_names: Sequence[str]) -> str:
    """The delimiter detected in `lines`, or the pseudo-separator of `spreadsheets` that suits `purpose`."""
    separator = spreadsheets.detect_separator(lines, header_names)
    if purpose == "items" and any(map(_is_numeric_line, lines[:5])):
        return separator or spreadsheets.WHITESPACE_SEPARATOR
    if is_csv or purpose == "metadata":
        return separator or spreadsheets.NO_SEPARATOR
    # A .txt file has one entry per line, unless a column name or a delimiter in every line shows that it is a table.
    if not separator or separator == spreadsheets.NO_SEPARATOR:
        return spreadsheets.LINE_SEPARATOR
    has_header = any(normalize_name(cell) in header_names for line in lines[:1] for cell in re.split("[\t,;|]", line))
    delimiter_pattern = r",(?! +\D)" if separator == "," else re.escape(separator)  # "a, b" is punctuation
    is_delimited = purpose == "classes" and all(re.search(delimiter_pattern, line) for line in lines if line.strip())
    return separator if has_header or is_delimited else spreadsheets.LINE_SEPARATOR


def _is_numeric_line(line: str) -> bool:
    """Whether the first nine tokens are numbers. With three tokens or more, one may be an id or a label."""
    tokens = re.split(r"[\s,;|]+", line.strip())[:9]
    number_count = sum(bool(list_valid_decimal_marks(token)) for token in tokens)
    return number_count >= min(max(2, len(tokens) - 1), len(tokens))


def _has_item_header(rows: spreadsheets.CellRows) -> bool:
    """Whether `rows[0]` has a known column name, or column numbers, or fewer numbers than other cells."""
    cells = [cell for cell in rows[0] if cell]
    if any(map(is_vector, cells)):
        return False
    numeric_cells = [
        cell for cell in cells if list_valid_decimal_marks(cell) or cell.casefold().lstrip("+-") in ("nan", "inf")
    ]
    number_count = len(numeric_cells)
    # pandas numbers columns from 0, and other tools from 1.
    is_numbered_from_zero = len(rows[0]) > 2 and numeric_cells == list(map(str, range(number_count)))
    is_numbered_from_one = number_count > 4 and numeric_cells == list(map(str, range(1, number_count + 1)))
    has_fractions_below = len(rows) > 1 and not all(cell.isdecimal() for cell in rows[1][-number_count:])
    return (
        not NON_FEATURE_COLUMN_NAMES.isdisjoint(map(normalize_name, cells))
        or is_numbered_from_zero
        or (is_numbered_from_one and has_fractions_below)
        or 2 * number_count < len(cells)
    )


def list_shard_files(directory: Path) -> list[Path]:
    """The table files under `directory` in natural sort order, without paths that start with "." or "_"."""
    paths = (path for path in directory.rglob("*") if get_format_suffix(path) in TABLE_SUFFIXES and path.is_file())
    shard_paths = [path for path in paths if not any(part[0] in "._" for part in path.relative_to(directory).parts)]
    suffixes = sorted(set(map(get_format_suffix, shard_paths)))
    if len(suffixes) != 1:
        cause = f"files of several formats: {format_name_list(suffixes)}" if suffixes else "no images, tables or arrays"
        raise InvalidInput(f"{directory} holds {cause}. Give one file, or a directory of shards of one format.")
    return sorted(shard_paths, key=lambda path: re.sub(r"\d+", lambda match: match[0].zfill(20), path.as_posix()))


def _parse_partition_values(directory: Path, shards: list[Table]) -> list[dict[str, str]]:
    """For each shard, the constant columns that its path defines.

    A subdirectory such as `label=ant` defines a column. So do path components that start with a split's name, if
    every shard has one, they are not all the same, and the shards have no split column.
    """
    relative_paths = [shard.path.relative_to(directory).as_posix() for shard in shards]
    partitions = [dict(re.findall(r"([^/=]+)=([^/]*)/", path)) for path in relative_paths]
    splits = [match[0] for path in relative_paths if (match := _SPLIT_PREFIX_PATTERN.search(path.lower()))]
    if len(splits) == len(shards) and len(set(splits)) > 1 and shards[0].find_column(SPLIT_COLUMN_NAME) is None:
        return [{SPLIT_COLUMN_NAME: split} | partition for partition, split in zip(partitions, splits, strict=True)]
    return partitions


def _concatenate_shards(directory: Path, shards: list[Table]) -> Table:
    """One table of all the shards' rows, with the columns in the first shard's order and then the partition columns."""
    first_shard = shards[0]
    partitions = _parse_partition_values(directory, shards)
    column_names = [*first_shard.column_names, *partitions[0]]
    for shard, partition in zip(shards, partitions, strict=True):
        has_same_names = sorted([*shard.column_names, *partition]) == sorted(column_names)
        if not has_same_names or shard.image_readers.keys() != first_shard.image_readers.keys():
            raise InvalidInput(
                f"{shard.path} has different columns from {first_shard.path}. All shards must have the same columns."
            )

    def read_batches() -> Iterator[RowBatch]:
        for shard, partition in zip(shards, partitions, strict=True):
            column_order = (
                range(len(first_shard.column_names))
                if shard.column_names == first_shard.column_names
                else list(map(shard.column_names.index, first_shard.column_names))
            )
            for row_numbers, columns in shard:
                partition_columns = [pa.repeat(partition[name], len(row_numbers)) for name in partitions[0]]
                yield RowBatch(row_numbers, [columns[index] for index in column_order] + partition_columns)

    def read_images(column_name: str) -> Iterator[bytes | None]:
        for shard in shards:
            yield from shard.image_readers[column_name]()

    return replace(
        first_shard,
        path=directory,
        column_names=column_names,
        read_batches=read_batches,
        row_count=None if first_shard.row_count is None else sum(shard.row_count or 0 for shard in shards),
        image_readers={name: partial(read_images, name) for name in first_shard.image_readers},
    )
