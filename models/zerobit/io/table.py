"""`Table`, the format-independent view of a file: column names and a stream of batches of Arrow columns."""

import fnmatch
import io
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from zerobit.common.names import format_name_list, normalize_name
from zerobit.errors import InvalidInput, ZerobitError

TABLE_BATCH_SIZE = 4_096  # the maximum rows in a batch, and so in `Table.sample`; bounds memory


class RowBatch(NamedTuple):
    """A batch of rows, stored by column."""

    row_numbers: np.ndarray  # (rows,) int, for error messages: from 1 in text files and workbooks, else from 0
    columns: list[pa.Array]

    def slice_rows(self, start: int, stop: int) -> RowBatch:
        return RowBatch(self.row_numbers[start:stop], [column[start:stop] for column in self.columns])


def open_text_file(path: Path) -> io.TextIOWrapper:
    """Open a UTF-8 file, which is decompressed according to its suffix."""
    return io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig", newline="")


@contextmanager
def translate_read_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert a parser's exception for a missing or corrupt file to an InvalidInput that names `path`."""
    if not path.exists():
        raise InvalidInput(f"{path} does not exist.")
    try:
        yield
    except ZerobitError:
        raise
    except UnicodeDecodeError as error:
        raise InvalidInput(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    except (OSError, ValueError, LookupError, EOFError, SyntaxError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidInput(f"Cannot read {path} as {format_name}: {error}") from error


@dataclass(frozen=True)
class Table:
    """An iterable of RowBatch. Each iteration reads the file again from its start."""

    path: Path
    column_names: list[str]  # "" for an unnamed column
    read_batches: Callable[[], Iterator[RowBatch]]
    row_count: int | None = None  # None if counting would require reading the whole file
    separator: str | None = None  # None unless every cell is text, as in CSV and xlsx
    index_columns: tuple[str, ...] = ()  # the columns that the pandas metadata declares as the index
    header_row: int | None = None  # the header's row number in a text file or workbook
    label_columns: tuple[str, ...] = ()  # the columns of Hugging Face's type ClassLabel
    # By column name, a generator of each row's encoded image or None. In a RowBatch, such a column holds the paths.
    image_readers: Mapping[str, Callable[[], Iterator[bytes | None]]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[RowBatch]:
        with translate_read_errors(self.path, "a table"):
            for batch in self.read_batches():
                row_count = len(batch.row_numbers)
                for start in range(0, row_count, TABLE_BATCH_SIZE):
                    yield batch if row_count <= TABLE_BATCH_SIZE else batch.slice_rows(start, start + TABLE_BATCH_SIZE)

    @cached_property
    def sample(self) -> RowBatch:
        """The first batch, from which column kinds and roles are inferred. It has no rows if the table has none."""
        first_batch = next(iter(self), None)
        return first_batch or RowBatch(np.empty(0, int), [pa.array([], pa.string())] * len(self.column_names))

    def read_row_numbers(self) -> np.ndarray:
        return np.concatenate([np.empty(0, int), *(batch.row_numbers for batch in self)])

    @cached_property
    def normalized_names(self) -> list[str]:
        return list(map(normalize_name, self.column_names))

    def find_column(self, *names: str) -> int | None:
        """The column index of the first of `names` that the table has, comparing normalised names."""
        for name in map(normalize_name, names):
            if name in self.normalized_names:
                return self.normalized_names.index(name)
        return None

    def select_columns(self, option_name: str, selection: str | Sequence[str]) -> list[int]:
        """The distinct column indices that `selection` matches, in its order.

        Each selector is a column name, an inclusive range `first:last`, or a glob. `option_name` is for errors.
        """
        if isinstance(selection, str):
            selection = [selection] if self.find_column(selection) is not None else selection.split(",")
        columns_by_name = {name: column for column, name in enumerate(self.column_names)}
        selected_columns = []
        for selector in map(str, selection):
            endpoint_names = [selector] if selector in columns_by_name else selector.split(":")
            endpoints = [columns_by_name.get(name, self.find_column(name)) for name in endpoint_names]
            if len(endpoints) <= 2 and None not in endpoints:
                columns = list(range(endpoints[0] or 0, (endpoints[-1] or 0) + 1))
            else:
                pattern = normalize_name(selector)
                columns = [
                    column for column, name in enumerate(self.normalized_names) if fnmatch.fnmatchcase(name, pattern)
                ]
            if not columns:
                raise InvalidInput(
                    f"The '{option_name}' option names {selector!r}, "
                    f"but {self.path} has only {format_name_list(self.column_names, 8)}."
                )
            selected_columns += columns
        return list(dict.fromkeys(selected_columns))

    def format_columns(self, columns: Sequence[int]) -> str:
        """The names of `columns` for a message. More than four are abbreviated to the first and the last."""
        names = [
            repr(self.column_names[column]) if self.column_names[column] else f"column {column + 1}"
            for column in columns
        ]
        return ", ".join(names) if len(names) <= 4 else f"{names[0]} to {names[-1]} ({len(names):,} columns)"

    def make_cell_error(self, row_number: object, column: int, cause: object) -> InvalidInput:
        """An error that names the file, row and column of a cell. `cause` has no final full stop."""
        numbering_note = "" if self.separator else " (counting from 0)"
        column_label = repr(self.column_names[column]) if self.column_names[column] else column + 1
        return InvalidInput(f"{self.path}, row {row_number}{numbering_note}, column {column_label}: {cause}.")
