"""Reads delimited text files and xlsx workbooks, detecting the separator and the header. Every cell is text."""

import csv
import datetime
import itertools
import logging
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from zerobit.common.names import format_name_list, normalize_name
from zerobit.errors import InvalidInput, import_extra
from zerobit.io.cells import is_vector, list_valid_decimal_marks
from zerobit.io.table import TABLE_BATCH_SIZE, RowBatch, Table, open_text_file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LayoutDetectionConfig:
    """How much of a file is inspected to detect its layout. Heuristics; not tuned."""

    sample_row_count: int = 50  # the leading rows from which the separator, margins and worksheet are detected
    header_search_row_count: int = 5  # the leading rows that are searched for a known column name


LAYOUT_DETECTION = LayoutDetectionConfig()

CSV_BLOCK_BYTES = 4 << 20  # Arrow's read block; bounds memory
MAX_BATCH_CELLS = 1 << 20  # of rows that are parsed into Python strings; bounds memory

# Pseudo-separators, for files without a delimiter character.
LINE_SEPARATOR = "\n"  # one cell per line, without quoting
WHITESPACE_SEPARATOR = " "  # any run of whitespace, without quoting
NO_SEPARATOR = "\x1f"  # one cell per row, with CSV quoting; also the `Table.separator` of a workbook

_MARKDOWN_ROW_PATTERN = re.compile(r"```\w*|:?-{3,}:?(\|:?-{3,}:?)+")  # a code fence, or a table's delimiter row
CellRows = list[list[str]]
csv.field_size_limit(2**31 - 1)


class _TableLayout(NamedTuple):
    """The location of a table within a sheet."""

    start_row: int  # the row number of the header or, if there is none, of the first data row
    start_column: int
    stop_column: int
    row_width: int  # the cell count of `start_row`, including its empty margins
    has_header: bool
    column_names: list[str]


def read_sample_lines(path: Path) -> list[str]:
    with open_text_file(path) as file:
        return list(itertools.islice(file, LAYOUT_DETECTION.sample_row_count))


def detect_separator(lines: list[str], header_names: Sequence[str]) -> str | None:
    """The separator that delimits one of `header_names`, or else that gives the most `lines` the same cell count.

    None if that is less than a third of the non-empty lines.
    """
    for line, separator in itertools.product(lines[: LAYOUT_DETECTION.header_search_row_count], ",\t;|"):
        if {normalize_name(cell).strip('"') for cell in line.split(separator, 64)} & set(header_names):
            return separator if separator in line else NO_SEPARATOR

    def count_consistent_rows(separator: str) -> int:
        width_counts = Counter(len(row) for row in _split_lines(lines, separator) if len(row) > 1)
        return max(width_counts.values(), default=0)

    best_separator = max("\t;,|", key=count_consistent_rows)  # the comma, also a decimal mark, loses a tie with ";"
    non_empty_count = sum(bool(line.strip()) for line in lines)
    return best_separator if 3 * count_consistent_rows(best_separator) >= non_empty_count else None


def _split_lines(lines: Iterable[str], separator: str, has_quoting: bool = True) -> Iterator[list[str]]:
    if separator == WHITESPACE_SEPARATOR or not has_quoting:
        return (line.split(None if separator == WHITESPACE_SEPARATOR else separator) for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _detect_quoting(path: Path, separator: str) -> bool:
    """Whether quotation marks delimit cells. Lenient parsers join the rows between two stray marks into one cell."""
    padding_pattern = re.compile(rf'(?<=") +(?=[{separator}\r\n]|$)')
    tab_counts: dict[int, int] = {}  # by line number, for the lines of the row that is being parsed

    def read_quoted_lines(file: Iterable[str]) -> Iterator[str]:
        for line_number, line in enumerate(file, 1):
            if '"' in line:
                tab_counts[line_number] = line.count("\t")
                yield padding_pattern.sub("", line)

    with open_text_file(path) as file, suppress(csv.Error):
        for row in csv.reader(read_quoted_lines(file), delimiter=separator, skipinitialspace=True, strict=True):
            if separator == "\t" and len(tab_counts) > 1 < len(row) and {*tab_counts.values()} == {len(row) - 1}:
                message = "%s: lines %d to %d look like rows, but are read as one, because quotation marks join them."
                log.warning(message, path, min(tab_counts), max(tab_counts))
            tab_counts.clear()
        return True
    cause = f"{path}, line {min(tab_counts)} has a quotation mark that is never closed at the end of a cell."
    if separator not in ("\t", NO_SEPARATOR):
        raise InvalidInput(f"{cause} Quote that cell, and double the quotation marks in it.")
    log.warning("%s All quotation marks are read as text.", cause)
    return False


def open_sheet(
    path: Path, separator: str | None, header_names: Sequence[str], has_header: Callable[[CellRows], bool]
) -> Table:
    """Open a text file or, if `separator` is None, a workbook.

    The header is a row with one of `header_names`, or the first row if `has_header(rows)`.
    """
    log_once = cache(log.info)  # a table is read several times
    if separator:
        has_quoting = separator not in (LINE_SEPARATOR, WHITESPACE_SEPARATOR) and _detect_quoting(path, separator)
        sample_rows = _split_lines(read_sample_lines(path), separator, has_quoting)
    else:
        sample_rows = itertools.islice(_read_excel_rows(path, log_once), LAYOUT_DETECTION.sample_row_count)
    layout = _detect_layout(path, separator, sample_rows, header_names, has_header)

    def read_batches() -> Iterator[RowBatch]:
        if separator:
            raw_batches = _read_text_batches(path, separator, has_quoting, layout.row_width)
        else:
            raw_batches = _batch_rows(_read_excel_rows(path, log_once), layout.row_width)
        skipped_rows: list[int] = []
        batch = None
        for batch in filter(None, map(partial(_extract_data_rows, path, layout, skipped_rows), raw_batches)):
            yield batch
        if batch:
            _check_totals_row(path, batch)
        if skipped_rows:
            message = "Left out %d rows of %s as titles, repeated headers or Markdown. The first is row %d."
            log_once(message, len(skipped_rows), path, skipped_rows[0])

    header_row = layout.start_row if layout.has_header else None
    return Table(path, layout.column_names, read_batches, None, separator or NO_SEPARATOR, header_row=header_row)


def _detect_layout(
    path: Path,
    separator: str | None,
    sample_rows: Iterable[list[str]],
    header_names: Sequence[str],
    has_header: Callable[[CellRows], bool],
) -> _TableLayout:
    """Locate the table below any titles and between any empty margins."""
    stripped_rows = ([cell.strip() for cell in row] for row in sample_rows)
    rows_by_number = {row_number: row for row_number, row in enumerate(stripped_rows, 1) if any(row)}
    if not rows_by_number:
        raise InvalidInput(f"{path} is empty.")
    is_list = separator == LINE_SEPARATOR
    search_row_count = 1 if is_list else LAYOUT_DETECTION.header_search_row_count
    named_header_row = _find_named_header_row(list(rows_by_number.items())[:search_row_count], header_names)
    start_row = named_header_row or _find_first_full_row(rows_by_number)
    table_rows = [row for row_number, row in rows_by_number.items() if row_number >= start_row]
    start_column = min(next(column for column, cell in enumerate(row) if cell) for row in table_rows)
    stop_column = max(column for column, cell in enumerate(table_rows[0]) if cell) + 1
    row_width = 1 if is_list else len(table_rows[0])
    if named_header_row or (not is_list and has_header([row[start_column:stop_column] for row in table_rows])):
        column_names = table_rows[0][start_column:stop_column]
        return _TableLayout(start_row, start_column, stop_column, row_width, True, column_names)
    for row_number, row in rows_by_number.items():
        # A skipped row that ends in a number is incomplete data and not a title, unless it is a comment.
        if row_number < start_row and list_valid_decimal_marks(row[-1]) and not row[0].startswith("#"):
            raise InvalidInput(f"{path}, row {row_number} has fewer values than the rows below it.")
    return _TableLayout(start_row, start_column, stop_column, row_width, False, [""] * (stop_column - start_column))


def _find_named_header_row(numbered_rows: list[tuple[int, list[str]]], header_names: Sequence[str]) -> int | None:
    """The number of the first row with one of `header_names`. A later row than the first must have no numbers."""
    for index, (row_number, row) in enumerate(numbered_rows):
        is_data_row = index > 0 and any(list_valid_decimal_marks(cell) or is_vector(cell) for cell in row)
        if not is_data_row and set(map(normalize_name, row)) & set(header_names):
            return row_number
    return None


def _find_first_full_row(rows_by_number: dict[int, list[str]]) -> int:
    """The number of the first row with the median count of non-empty cells, or more.

    Its first cell may be empty, as in the header above a pandas index.
    """
    cell_counts = {row_number: sum(map(bool, row)) for row_number, row in rows_by_number.items()}
    median_count = statistics.median_high([count for count in cell_counts.values() if count > 1] or [1])
    return next(
        row_number
        for row_number, count in cell_counts.items()
        if count >= median_count or (not rows_by_number[row_number][0] and count == median_count - 1 > 1)
    )


def _extract_data_rows(
    path: Path, layout: _TableLayout, skipped_rows: list[int], raw_batch: RowBatch
) -> RowBatch | None:
    """The trimmed data rows, or None. Appends the numbers of the other filled rows to `skipped_rows`."""
    row_numbers, raw_columns = raw_batch
    row_count = len(row_numbers)
    cells = pc.utf8_trim_whitespace(pa.concat_arrays(raw_columns))  # column-major
    is_filled = pc.binary_length(cells).to_numpy().reshape(len(raw_columns), -1) > 0  # (columns, rows)
    leading_cells = cells.take(is_filled.argmax(axis=0) * row_count + np.arange(row_count))
    is_data_row = is_filled.any(axis=0) & (row_numbers >= layout.start_row + layout.has_header)
    # Only rows that start like the header or like Markdown are compared in full.
    is_like_header = np.asarray(pc.equal(leading_cells, max(layout.column_names, key=bool)))
    is_like_markdown = np.asarray(pc.match_substring_regex(leading_cells, "^(```|:?---)"))
    for row in np.flatnonzero(is_data_row & (is_like_header | is_like_markdown)):
        texts = cells[row::row_count].to_pylist()
        is_header = texts[layout.start_column : layout.stop_column] == layout.column_names
        is_data_row[row] = not (is_header or _MARKDOWN_ROW_PATTERN.fullmatch("|".join(filter(None, texts))))
    skipped_rows += row_numbers[is_filled.any(axis=0) & ~is_data_row & (row_numbers != layout.start_row)].tolist()
    has_margin_cells = is_filled[: layout.start_column].any(axis=0) | is_filled[layout.stop_column :].any(axis=0)
    overlong_rows = row_numbers[is_data_row & has_margin_cells]
    if len(overlong_rows):
        raise InvalidInput(
            f"{path}, row {overlong_rows[0]} has more cells than the {len(layout.column_names)} of row "
            f"{layout.start_row}. Give every column a name, and quote cells that contain the separator."
        )
    columns = [cells.slice(column * row_count, row_count) for column in range(layout.start_column, layout.stop_column)]
    if not is_data_row.all():
        columns = [column.filter(is_data_row) for column in columns]
    return RowBatch(row_numbers[is_data_row], columns) if is_data_row.any() else None


def _check_totals_row(path: Path, last_batch: RowBatch) -> None:
    first_cell, *other_cells = (column[-1].as_py() for column in last_batch.columns)
    if normalize_name(first_cell).rstrip(":") in ("total", "totals", "grand total") and any(other_cells):
        raise InvalidInput(
            f"{path}, row {last_batch.row_numbers[-1]} seems to hold totals. Remove it or, if it is data, move it up."
        )


def _batch_rows(rows: Iterable[list[str]], width: int, skip_count: int = 0) -> Iterator[RowBatch]:
    """Batches of `width + 1` string columns. Short rows are padded, and the last column joins any extra cells."""
    numbered_rows = itertools.islice(enumerate(rows, 1), skip_count, None)
    while rows_by_number := dict(itertools.islice(numbered_rows, min(TABLE_BATCH_SIZE, MAX_BATCH_CELLS // width + 1))):
        padded = ([*row[:width], *[""] * (width - len(row)), "".join(row[width:])] for row in rows_by_number.values())
        columns = [pa.array(column, pa.string()) for column in zip(*padded, strict=True)]
        yield RowBatch(np.array(list(rows_by_number), int), columns)


def _read_text_batches(path: Path, separator: str, has_quoting: bool, width: int) -> Iterator[RowBatch]:
    """Every row of a text file, in batches as from `_batch_rows`.

    Arrow is faster. `csv` takes over at a ragged row, one larger than a block, or a space before an opening quote.
    """
    column_names = list(map(str, range(width)))
    read_options = pyarrow.csv.ReadOptions(use_threads=False, block_size=CSV_BLOCK_BYTES, column_names=column_names)
    parse_options = pyarrow.csv.ParseOptions(
        delimiter=NO_SEPARATOR if separator == LINE_SEPARATOR else separator,
        quote_char='"' if has_quoting else False,
        newlines_in_values=True,
        ignore_empty_lines=False,
    )
    convert_options = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(column_names, pa.string()))
    row_count = 0
    with suppress(pa.ArrowInvalid):
        for batch in filter(len, pyarrow.csv.open_csv(path, read_options, parse_options, convert_options)):
            if has_quoting and any(map(_has_padded_quotes, batch.columns)):
                break
            yield RowBatch(row_count + 1 + np.arange(len(batch)), [*batch.columns, pa.repeat("", len(batch))])
            row_count += len(batch)
        else:
            return
    with open_text_file(path) as file:
        yield from _batch_rows(_split_lines(file, separator, has_quoting), width, row_count)


def _has_padded_quotes(cells: pa.Array) -> bool:
    return b' "' in bytes(cells.buffers()[2] or b"") and pc.any(pc.match_substring_regex(cells, '^ +"')).as_py()


def _format_excel_cell(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else repr(value)
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    return "" if value is None else str(value)


def _read_excel_rows(path: Path, log_once: Callable[..., None]) -> Iterator[list[str]]:
    """The rows of the first visible worksheet that holds a table, skipping cover sheets and notes."""
    workbook = import_extra("openpyxl", "formats").load_workbook(path, read_only=True, data_only=True)

    def read_rows(sheet: Any) -> Iterator[list[str]]:
        sheet.reset_dimensions()  # some writers record the wrong size
        return ([_format_excel_cell(value) for value in values] for values in sheet.iter_rows(values_only=True))

    def has_table(sheet: Any) -> bool:
        sample_rows = itertools.islice(read_rows(sheet), LAYOUT_DETECTION.sample_row_count)
        return sum(sum(map(bool, row)) > 1 for row in sample_rows) > 1

    try:
        sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"] or workbook.worksheets
        sheet = next(filter(has_table, sheets), sheets[0])
        if other_names := [name for name in workbook.sheetnames if name != sheet.title]:
            log_once("Left out the worksheets %s of %s.", format_name_list(other_names), path)
        yield from read_rows(sheet)
    finally:
        workbook.close()
