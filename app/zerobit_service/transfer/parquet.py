"""Reads and writes the Parquet export format, which is also the format in which a client uploads an import."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from zerobit.errors import InvalidInput, UnreadableFile
from zerobit.model import Model
from zerobit_service.contract import limits
from zerobit_service.contract.label_sets import format_confirmation
from zerobit_service.contract.values import NO_CLASS_NAME, as_text, validate_names
from zerobit_service.errors import ModelMismatch, TooLarge
from zerobit_service.store.item_batch import ItemBatch
from zerobit_service.store.rows import MAX_BATCH_BYTES, split_rows


@dataclass(frozen=True)
class ParquetReadConfig:
    """Limits on reading an export. The values bound memory; they are not tuned."""

    batch_size: int = 4_096  # rows per batch of items; fewer if they would exceed MAX_BATCH_BYTES
    code_batch_size: int = 1 << 16  # rows per batch when only the codes are read
    max_row_group_bytes: int = 1 << 30  # uncompressed: a small file can decompress to far more than its size


PARQUET_READ = ParquetReadConfig()

HEADER_METADATA_KEY = b"zerobit"  # the key of the JSON header in the schema's metadata
EXPORT_FORMAT_VERSION = 1
REQUIRED_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("class", pa.string()),
        ("metadata", pa.string()),
        ("code", pa.binary()),
        ("compact", pa.binary()),  # the int8 quantized embedding
        ("features", pa.list_(pa.float32())),
        ("thumbnail", pa.binary()),
    ]
)
# Exports from earlier releases lack these columns. An import ignores the prediction fields, the labels and `accepted`.
REJECTED_COLUMN = "not"
TEXT_COLUMN = "text"
LABEL_RANK_COLUMN = "label_rank"
NO_CLASS_COLUMN = "none"
LABEL_COLUMN = "label"
ACCEPTED_COLUMN = "accepted"
# Only a multi-label catalog fills these: the confirmed classes, the predicted ones, and those of `$label`.
CLASSES_COLUMN, PREDICTED_LABELS_COLUMN, LABELS_COLUMN = LABEL_SET_COLUMNS = "classes", "predicted_labels", "labels"
PREDICTION_FIELDS = [("predicted", pa.string()), ("probability", pa.float64()), ("novelty", pa.float64())]
EXPORT_SCHEMA = pa.schema(
    [
        *REQUIRED_SCHEMA,
        (REJECTED_COLUMN, pa.list_(pa.string())),
        *PREDICTION_FIELDS,
        (TEXT_COLUMN, pa.string()),
        (LABEL_RANK_COLUMN, pa.uint32()),
        (LABEL_COLUMN, pa.string()),
        (NO_CLASS_COLUMN, pa.bool_()),
        (ACCEPTED_COLUMN, pa.bool_()),
        *((name, pa.list_(pa.string())) for name in LABEL_SET_COLUMNS),
    ]
)


def build_export_table(columns: Mapping[str, Any], has_features: np.ndarray, features: np.ndarray) -> pa.Table:
    """Build a table with EXPORT_SCHEMA. A column that is absent from `columns`, or None, is all null.

    `has_features` is bool `(items,)`, and `features` is float32 `(items with features, dims)`.
    """
    offsets = np.concatenate([[0], np.cumsum(has_features * features.shape[1])]).astype(np.int32)
    feature_lists = pa.ListArray.from_arrays(offsets, features.reshape(-1), mask=pa.array(~has_features))
    arrays = {"features": feature_lists} | {name: column for name, column in columns.items() if column is not None}
    nulls = [None] * len(feature_lists)
    return pa.table({name: arrays.get(name, nulls) for name in EXPORT_SCHEMA.names}, EXPORT_SCHEMA)


def build_class_columns(classes: Sequence[str | None]) -> dict[str, Any]:
    """Return the columns for items' stored classes."""
    fields_by_value = {value: format_confirmation(value) for value in set(classes)}
    column_names = {name for fields in fields_by_value.values() for name in fields}
    return {name: [fields_by_value[value].get(name) for value in classes] for name in column_names}


def convert_items_to_table(items: ItemBatch) -> pa.Table:
    columns = {
        "id": items.ids,
        **build_class_columns(items.classes),
        "metadata": items.metadata,
        "code": items.expand_code_column(split_rows(items.codes)),
        "compact": items.expand_code_column(items.quantized or ()),
        "thumbnail": items.thumbnails,
        REJECTED_COLUMN: items.rejected,
        TEXT_COLUMN: items.texts,
        LABEL_RANK_COLUMN: items.label_ranks,
    }
    return build_export_table(columns, items.has_features, items.features)


def build_header(
    model: Model, model_digest: str | None, is_export: bool, has_default_ids: bool = False
) -> dict[str, Any]:
    """Build a file's header. `model_digest` is that of its codes, and `is_export` is false for other uploaded data."""
    return {
        "format": EXPORT_FORMAT_VERSION,
        "model": model_digest,
        "bits": model.bits,
        "source": dict(model.source),
        "multi_label": model.multi_label,
        "exported": is_export,
        "default_ids": has_default_ids,
    }


def write_tables(path: Path, header: Mapping[str, Any], tables: Iterable[pa.Table]) -> None:
    """Write `tables` to one file. A background thread writes each table while the next one is built."""
    schema = EXPORT_SCHEMA.with_metadata({HEADER_METADATA_KEY: orjson.dumps(header)})
    options = {"use_dictionary": ["class", "predicted", LABEL_COLUMN], "write_statistics": ["id", "class"]}
    with pq.ParquetWriter(path, schema, **options) as writer, ThreadPoolExecutor(1) as pool:
        pending_write = pool.submit(lambda: None)
        for table in tables:
            pending_write.result()
            pending_write = pool.submit(writer.write_table, table)
        pending_write.result()


def read_header(path: Path) -> dict[str, Any] | None:
    """Return the header with the row count under "rows", or None for a file that `write_tables` did not write."""
    try:
        schema = pq.read_schema(path)
        header = orjson.loads((schema.metadata or {})[HEADER_METADATA_KEY])
        is_newer_format = header["format"] > EXPORT_FORMAT_VERSION
    except pa.ArrowException, OSError, LookupError, ValueError, TypeError:
        return None
    if is_newer_format:
        raise UnreadableFile(
            f"The export has format {header['format']}; this release reads up to {EXPORT_FORMAT_VERSION}. "
            "Upgrade zerobit."
        )
    if not set(REQUIRED_SCHEMA.names) <= set(schema.names) or not {"model", "source", "exported"} <= set(header):
        raise InvalidInput(f"Expected an export with its header and the columns {', '.join(REQUIRED_SCHEMA.names)}.")
    if not isinstance(header["model"], str | None):
        raise InvalidInput(f"Expected the export's model digest as a string, got {type(header['model']).__name__}.")
    return {**header, "rows": pq.read_metadata(path).num_rows}


def iter_item_batches(path: Path, header: Mapping[str, Any], model: Model) -> Iterator[ItemBatch]:
    """Yield the items of an untrusted file as validated batches. An item's code is used only if it has no features."""
    try:
        with pq.ParquetFile(path) as file:
            column_names = {*file.schema_arrow.names} - {*dict(PREDICTION_FIELDS), LABEL_COLUMN, ACCEPTED_COLUMN}
            column_names -= {PREDICTED_LABELS_COLUMN, LABELS_COLUMN}
            schema = pa.schema(field for field in EXPORT_SCHEMA if field.name in column_names)
            for group_index in range(file.num_row_groups):
                batch_size = _compute_batch_size(file.metadata.row_group(group_index))
                for batch in file.iter_batches(batch_size, [group_index], schema.names):
                    yield _parse_batch(batch.cast(schema), model, header["model"], header["exported"])
    except (pa.ArrowException, OSError, orjson.JSONDecodeError) as error:
        raise UnreadableFile(f"The export is damaged: {error}") from error


def _compute_batch_size(row_group: pq.RowGroupMetaData) -> int:
    """Return the number of rows that take about MAX_BATCH_BYTES at most, or raise TooLarge for an oversized group."""
    if row_group.total_byte_size > PARQUET_READ.max_row_group_bytes:
        raise TooLarge(
            f"A row group holds more than {PARQUET_READ.max_row_group_bytes >> 20} MiB. Write smaller row groups."
        )
    return min(PARQUET_READ.batch_size, 1 + row_group.num_rows * MAX_BATCH_BYTES // max(row_group.total_byte_size, 1))


def _parse_batch(batch: pa.RecordBatch, model: Model, model_digest: str | None, is_export: bool) -> ItemBatch:
    feature_lists = batch["features"]
    codes = None
    if not feature_lists.null_count and (feature_lists.value_lengths().to_numpy() == model.dims).all():
        features = feature_lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, model.dims)
    else:
        features = list(feature_lists.to_numpy(zero_copy_only=False))
        codes = [
            code if vector is None else None for vector, code in zip(features, batch["code"].to_pylist(), strict=True)
        ]
        if model_digest not in (None, model.digest) and any(codes):
            raise ModelMismatch(
                f"Some items in the export have only a code, made by another model ({model_digest:.12})."
            )
    thumbnails = _read_optional_column(batch, "thumbnail")
    classes = _read_optional_column(batch, "class")
    if name_lists := _read_optional_column(batch, CLASSES_COLUMN):
        classes = [
            name if names is None else names for name, names in zip(batch["class"].to_pylist(), name_lists, strict=True)
        ]
    items = ItemBatch.from_columns(
        batch["id"].to_pylist(),
        model,
        features=features,
        codes=codes,
        classes=classes,
        metadata=[metadata_json and orjson.loads(metadata_json) for metadata_json in batch["metadata"].to_pylist()],
        # An export's thumbnails are not validated: whatever a catalog has stored must be importable again.
        thumbnails=None if is_export else thumbnails,
    )
    if no_class_flags := _read_optional_column(batch, NO_CLASS_COLUMN):
        items.classes = [
            name or (NO_CLASS_NAME if flag else None) for name, flag in zip(items.classes, no_class_flags, strict=True)
        ]
    items.thumbnails = thumbnails
    items.model_digest = model_digest
    items.rejected = _read_rejected_column(batch)
    if texts := _read_optional_column(batch, TEXT_COLUMN):
        items.texts = [None if text is None else as_text(text) for text in texts]
    items.label_ranks = _read_optional_column(batch, LABEL_RANK_COLUMN)
    if codes:
        embeddings = batch["compact"].to_pylist()
        items.quantized = [embedding for embedding, code in zip(embeddings, codes, strict=True) if code is not None]
        if any(embedding is not None and len(embedding) != model.compact_size for embedding in items.quantized):
            raise InvalidInput(f"Expected {model.compact_size} bytes in each value of the export's compact column.")
    return items


def _read_optional_column(batch: pa.RecordBatch, name: str) -> list[Any] | None:
    """Return the values of the column `name`, or None if it is absent or all null."""
    if name not in batch.schema.names or batch[name].null_count == len(batch):
        return None
    return batch[name].to_pylist()


def _read_rejected_column(batch: pa.RecordBatch) -> list[tuple[str, ...]] | None:
    """Return each item's negative labels, sorted and limited in number, or None if no item has any."""
    if REJECTED_COLUMN not in batch.schema.names or not len(all_names := batch[REJECTED_COLUMN].flatten()):
        return None
    validate_names(all_names.to_pylist(), "class name")
    return [
        tuple(sorted(set(names or ())))[: limits.MAX_REJECTED_CLASSES] for names in batch[REJECTED_COLUMN].to_pylist()
    ]


def iter_code_batches(path: Path) -> Iterator[np.ndarray]:
    """Yield an export's codes as uint8 `(rows, bits / 8)`."""
    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches(PARQUET_READ.code_batch_size, columns=["code"]):
            yield np.frombuffer(b"".join(batch["code"].to_pylist()), np.uint8).reshape(len(batch), -1)


def iter_text_export_batches(path: Path) -> Iterator[pa.RecordBatch]:
    """Yield the columns of a CSV or JSON Lines export, with the codes in hex.

    The first batch is empty, so that an export without items still has a schema.
    """
    with pq.ParquetFile(path) as file:
        header = read_header(path) or {}
        has_texts = header["source"].get("items") == TEXT_COLUMN
        text_columns = [TEXT_COLUMN] if has_texts else []
        column_names = [
            "id",
            *text_columns,
            "class",
            *dict(PREDICTION_FIELDS),
            "metadata",
            "code",
            REJECTED_COLUMN,
            LABEL_COLUMN,
            NO_CLASS_COLUMN,
            ACCEPTED_COLUMN,
        ]
        if header.get("multi_label"):
            replacements = {"class": [CLASSES_COLUMN], LABEL_COLUMN: [PREDICTED_LABELS_COLUMN, LABELS_COLUMN]}
            column_names = [new_name for name in column_names for new_name in replacements.get(name, [name])]
        empty_batch = pa.RecordBatch.from_pylist([], pa.schema(map(EXPORT_SCHEMA.field, column_names)))
        batches = file.iter_batches(PARQUET_READ.batch_size, columns=column_names) if file.num_row_groups else ()
        for batch in chain([empty_batch], batches):
            hex_codes = pa.array([code.hex() for code in batch["code"].to_pylist()], pa.string())
            yield batch.set_column(column_names.index("code"), "code", hex_codes)
