"""Opens a table that was uploaded to the server, for its preview or its import."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import numpy as np

from zerobit.data.feature_readers import ItemTable, get_expected_input
from zerobit.encoders.text.readability import format_unreadable_warning
from zerobit.errors import InvalidInput
from zerobit.io import table_files
from zerobit.io.column_names import TEXT_COLUMN_NAME, ColumnOptions
from zerobit.io.column_roles import get_sample_cells, has_identifier_name, is_key_column
from zerobit.io.table import Table
from zerobit.model import Model
from zerobit_service.contract.maintenance import Import, ImportResponse, TablePreview
from zerobit_service.store.item_batch import ItemBatch
from zerobit_service.transfer.importer import ImportSource, open_import_source

# Formats that can refer to other files, such as HDF5, are not among them.
UPLOAD_SUFFIXES = (
    *table_files.TEXT_TABLE_SUFFIXES,
    *table_files.EXCEL_SUFFIXES,
    *table_files.JSONL_SUFFIXES,
    table_files.JSON_SUFFIX,
)
PREVIEW_ROW_COUNT, PREVIEW_COLUMN_COUNT, PREVIEW_CELL_LENGTH = 5, 100, 200
MAX_LISTED_ROWS = 1_000


class TableUpload:
    """The body of an `Import` request that has a `filename`. The name is only data: the file gets only its suffix."""

    def __init__(self, request: Import, model: Model) -> None:
        self._request, self._model = request, model
        self._filename = PurePosixPath(str(request.filename))
        suffix = self._filename.suffix.lower()
        if suffix not in UPLOAD_SUFFIXES:
            raise InvalidInput(f"Expected a table that is one of {', '.join(UPLOAD_SUFFIXES)}, got {request.filename}.")
        self._path: Path = request.source.rename(request.source.with_suffix(suffix))
        self._options = ColumnOptions(text_column=request.text_column, id_column=request.id_column)
        self._skip_messages: list[str] = []
        self._unreadable_ids: list[str] = []

    @contextmanager
    def hide_server_path(self) -> Iterator[None]:
        """Make the errors of the block name the user's file."""
        try:
            yield
        except InvalidInput as error:
            raise InvalidInput(self._replace_path(error)) from None

    def _replace_path(self, error: InvalidInput) -> str:
        pattern = rf"{re.escape(str(self._path))}|\b{re.escape(self._path.name)}"
        return re.sub(pattern, lambda _: str(self._filename), str(error))

    def build_preview(self) -> TablePreview:
        preview = TablePreview(columns=[], rows=[], text_columns=[], id_column=None, error=None)
        try:
            table, roles = ItemTable.open(self._path, self._options, get_expected_input(self._model))
            preview["text_columns"] = [table.column_names[column] for column in roles.text_columns]
            if roles.id_column is not None and roles.has_explicit_ids:
                preview["id_column"] = table.column_names[roles.id_column]
        except InvalidInput as error:
            table = table_files.open_table(self._path, "metadata", [TEXT_COLUMN_NAME])
            id_columns = (column for column in range(len(table.column_names)) if _is_id_column(table, column))
            preview["id_column"] = next(map(table.column_names.__getitem__, id_columns), None)
            preview["error"] = self._replace_path(error)
        preview["columns"] = table.column_names[:PREVIEW_COLUMN_COUNT]
        columns = [get_sample_cells(table, column)[:PREVIEW_ROW_COUNT] for column in range(len(preview["columns"]))]
        preview["rows"] = [[cell[:PREVIEW_CELL_LENGTH] for cell in row] for row in zip(*columns, strict=True)]
        return preview

    def open_source(self, embed_texts: Callable[[Sequence[str]], np.ndarray]) -> ImportSource:
        """Rows without ids get ones from the file's digest, so only the same file overwrites them."""

        def run_encoder(_: object, texts: Sequence[str]) -> np.ndarray:  # these formats cannot hold images
            return embed_texts(texts)

        class_column = self._request.class_column
        source = open_import_source(self._path, self._model, None, None, class_column, run_encoder, self._options)
        id_prefix = ""
        if source.has_default_ids:
            with self._path.open("rb") as file:
                id_prefix = f"{hashlib.file_digest(file, 'sha256').hexdigest()[:10]}-"
        self._skip_messages = source.skipped
        source.batches, source.has_default_ids = self._iter_batches(source.batches, id_prefix), False
        return source

    def _iter_batches(self, batches: Iterator[ItemBatch], id_prefix: str) -> Iterator[ItemBatch]:
        for items in batches:
            items.ids = [id_prefix + item_id for item_id in items.ids]
            if items.texts:
                self._unreadable_ids += (items.ids[row] for row in np.flatnonzero(~items.features.any(axis=1)))
            yield items

    def build_response(self, imported_count: int) -> ImportResponse:
        return ImportResponse(
            imported=imported_count,
            left_out=self._skip_messages[:MAX_LISTED_ROWS],
            left_out_count=len(self._skip_messages),
            warnings=[format_unreadable_warning(self._unreadable_ids)] if self._unreadable_ids else [],
        )


def _is_id_column(table: Table, column: int) -> bool:
    return has_identifier_name(table, column) and is_key_column(table, column)
