"""Opens the files of an import (features, images, texts, codes or an export) as validated batches of items."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from zerobit.common.names import normalize_name
from zerobit.common.progress import StageProgressCallback
from zerobit.common.sources import is_same_source
from zerobit.data.feature_readers import FeatureChunk, FeatureReader, open_features
from zerobit.errors import InvalidInput
from zerobit.io import side_tables
from zerobit.io.column_names import ITEM_OPTION_NAMES, ColumnOptions, reject_options
from zerobit.io.label_cells import parse_label_cells
from zerobit.io.metadata_values import read_metadata_by_name
from zerobit.model import Model
from zerobit_service.store.item_batch import ItemBatch
from zerobit_service.transfer import parquet

FAISS_FLAT_INDEX_MAGIC = b"IBxF"
CODE_BATCH_SIZE = 8_192  # rows per batch of a Faiss file; bounds memory


@dataclass
class ImportSource:
    """An opened import. `batches` reads and validates the files lazily, and can be consumed once."""

    model: Model  # that the batches are validated against
    batches: Iterator[ItemBatch]
    row_count: int | None  # None if it is unknown until the whole file has been read
    has_default_ids: bool = False  # the ids are row numbers or paths, so a collision with a stored id is unintended
    is_export: bool = False  # its classes were validated when they were confirmed, and may since have been deleted
    model_digest: str | None = None  # of the model that produced the codes
    skipped: list[str] = field(default_factory=list)  # a message for each unusable item, filled in during reading

    def iter_batches_with_progress(self, stage: str, progress: StageProgressCallback | None) -> Iterator[ItemBatch]:
        item_count = 0
        for items in self.batches:
            yield items
            item_count += len(items.ids)
            if progress:
                progress(stage, item_count / self.row_count if self.row_count else 0)


def get_sidecar_path(faiss_path: Path) -> Path:
    """Return the path of the Parquet file with the ids, metadata and model digest, which a Faiss file cannot store."""
    return faiss_path.with_name(f"{faiss_path.name}.parquet")


def open_export(path: Path, header: dict[str, Any], model: Model) -> ImportSource:
    """Open the Parquet export at `path`, whose `header` comes from `parquet.read_header`."""
    if header["source"] and model.source and not is_same_source(header["source"], model.source):
        raise InvalidInput(
            f"The export's features come from {header['source']}, and the model's from {dict(model.source)}."
        )
    return ImportSource(
        model,
        parquet.iter_item_batches(path, header, model),
        header["rows"],
        has_default_ids=bool(header.get("default_ids")),
        is_export=header["exported"],
        model_digest=header["model"],
    )


def open_upload(path: Path, model: Model) -> ImportSource:
    """Open the body of an import request, which must be in the export format."""
    if (header := parquet.read_header(path)) is None:
        raise InvalidInput("Expected a Parquet file from export. The client and `zerobit import` read other files.")
    return open_export(path, header, model)


def open_import_source(
    path: Path,
    model: Model,
    ids_path: Path | None,
    metadata_path: Path | None,
    class_column: str | None,
    run_encoder: Callable[..., Any],
    options: ColumnOptions,
) -> ImportSource:
    """Open a local file or directory in any importable format. `run_encoder` is as in `open_features`."""
    is_faiss = path.is_file() and _has_magic_bytes(path, FAISS_FLAT_INDEX_MAGIC)
    export_path = get_sidecar_path(path) if is_faiss else path
    if export_path.is_file() and (header := parquet.read_header(export_path)):
        if ids_path or metadata_path or class_column or any(options.values()):
            raise InvalidInput(f"{path} is an export, which has its own ids, classes and metadata.")
        if is_faiss:
            _check_sidecar_codes(path, export_path)
        return open_export(export_path, header, model)

    if not metadata_path:
        reject_options(options, ["key_column"], "without the 'metadata' option")
    reader = _open_faiss_file(path) if is_faiss else open_features(path, model, run_encoder=run_encoder, **options)
    if is_faiss:
        reject_options(options, ITEM_OPTION_NAMES, "on a Faiss file")
    elif reader.item_table is None and ids_path:
        raise InvalidInput("Images use their relative paths as ids. Omit the id file.")
    ids, columns = _read_ids_and_metadata(reader, ids_path, metadata_path, class_column, options)
    classes = None
    if class_column:
        cells = [cell or "" for cell in _pop_class_column(columns, class_column, metadata_path or path)]
        classes = [
            None if cell == "" else cell for cell in parse_label_cells(cells, model.class_names, model.multi_label)
        ]

    def iter_batches() -> Iterator[ItemBatch]:
        item_count = 0
        for item_indices, chunk_ids, matrix, thumbnails, texts in reader:
            metadata = None
            if columns:
                metadata = [
                    {name: column[index] for name, column in columns.items() if column[index] is not None}
                    for index in item_indices
                ]
            items = ItemBatch.from_columns(
                chunk_ids if ids is None else [ids[index] for index in item_indices],
                model,
                features=None if is_faiss else matrix,
                codes=matrix if is_faiss else None,
                classes=classes and [classes[index] for index in item_indices],
                metadata=metadata,
                thumbnails=thumbnails,
            )
            items.texts = texts  # the reader has validated them
            yield items
            item_count += len(chunk_ids)
        if not is_faiss:
            reader.log_summary(item_count, "metadata")

    has_explicit_ids = ids is not None or (reader.item_table is not None and reader.item_table.roles.has_explicit_ids)
    return ImportSource(
        model, iter_batches(), reader.row_count, has_default_ids=not has_explicit_ids, skipped=reader.skip_messages
    )


def _read_ids_and_metadata(
    reader: FeatureReader,
    ids_path: Path | None,
    metadata_path: Path | None,
    class_column: str | None,
    options: ColumnOptions,
) -> tuple[Sequence[str] | None, dict[str, list[Any]]]:
    """Return the ids from the side files (None if they have none), and the metadata columns by name.

    A column of `metadata_path` replaces the item table's column of the same name.
    """
    ids = side_tables.read_ids(ids_path) if ids_path else None
    columns = {}
    if item_table := reader.item_table:
        columns = read_metadata_by_name(item_table.table, item_table.roles.metadata_columns, class_column)
    if not (ids_path or metadata_path):
        return None, columns
    identifiers = reader.read_identifiers()
    if ids is not None:
        if len(ids) != identifiers.item_count:
            raise InvalidInput(
                f"{ids_path} has {len(ids)} rows for {identifiers.item_count} items. Give one id for each item."
            )
        identifiers = side_tables.ItemIdentifiers(identifiers.item_count, ids)
    if metadata_path:
        metadata_ids, metadata_columns = side_tables.read_metadata(metadata_path, options, identifiers, class_column)
        return ids or metadata_ids, columns | metadata_columns
    return ids, columns


def _pop_class_column(columns: dict[str, list[Any]], class_column: str, table_path: Path) -> list[Any]:
    """Remove the first column whose normalized name matches `class_column` from `columns`, and return it."""
    matches = [name for name in columns if normalize_name(name) == normalize_name(class_column)]
    classes = columns.pop(matches[0]) if matches else []
    if not any(classes):
        raise InvalidInput(f"{table_path} has no value in a column named {class_column!r}.")
    return classes


def _check_sidecar_codes(faiss_path: Path, sidecar_path: Path) -> None:
    faiss_bytes = _read_faiss_codes(faiss_path).tobytes()
    if faiss_bytes != b"".join(codes.tobytes() for codes in parquet.iter_code_batches(sidecar_path)):
        raise InvalidInput(
            f"{faiss_path} and {sidecar_path} hold different codes. Keep the two files of one export together."
        )


def _open_faiss_file(path: Path) -> FeatureReader:
    """Return a reader whose chunks have codes instead of features, and row numbers as ids."""
    codes = _read_faiss_codes(path)
    code_count = len(codes)
    if not code_count:
        raise InvalidInput(f"{path} holds no items.")
    ranges = [range(start, min(start + CODE_BATCH_SIZE, code_count)) for start in range(0, code_count, CODE_BATCH_SIZE)]
    chunks = (FeatureChunk(rows, list(map(str, rows)), codes[rows.start : rows.stop]) for rows in ranges)
    return FeatureReader(lambda _: chunks, code_count, lambda: side_tables.ItemIdentifiers(code_count))


def _has_magic_bytes(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def _read_faiss_codes(path: Path) -> np.ndarray:
    from zerobit_service.index.hamming.faiss_io import read_faiss_codes

    return read_faiss_codes(path)
