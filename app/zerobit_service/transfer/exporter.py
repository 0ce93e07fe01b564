"""Writes the items of one catalog snapshot as a Parquet export."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from zerobit.io.result_files import write_results
from zerobit.model import Model
from zerobit_service.runtime.jobs import report_progress
from zerobit_service.store.reader import CatalogReader
from zerobit_service.store.rows import StoredFeatures, StoredItems, split_rows
from zerobit_service.transfer import parquet

PredictionColumnsBuilder = Callable[[StoredItems], dict[str, Any]]  # returns the columns of `parquet.PREDICTION_FIELDS`


def write_items_parquet(
    reader: CatalogReader,
    model: Model,
    build_prediction_columns: PredictionColumnsBuilder,
    path: Path,
    include_originals: bool,
) -> None:
    """Write all items to `path`. `include_originals` adds their features and thumbnails."""
    rank_by_label_order = {label_order: rank for rank, label_order in enumerate([0, *reader.list_label_orders()])}

    def build_table(items: StoredItems) -> pa.Table:
        report_progress("Exporting", (items.keys[-1] + 1) / reader.catalog_version.next_key)
        if include_originals:
            features = reader.read_features(items.keys)
            thumbnails = reader.read_thumbnails(items.keys)
        else:
            features = StoredFeatures([], np.empty((0, 0), np.float32))
            thumbnails = {}
        codes, quantized, is_code_only = items.encoded
        labels = reader.read_labels(items.keys) if any(items.classes) or any(items.rejected) else {}
        label_ranks = [rank_by_label_order[labels[key][1]] if key in labels else None for key in items.keys]
        columns = {
            "id": items.ids,
            **parquet.build_class_columns(items.classes),
            "metadata": items.metadata,
            "code": split_rows(codes),
            "compact": pa.array(split_rows(quantized), pa.binary(), mask=is_code_only),
            "thumbnail": [thumbnails.get(key) for key in items.keys],
            parquet.REJECTED_COLUMN: items.rejected if any(items.rejected) else None,
            parquet.TEXT_COLUMN: items.texts if any(items.texts) else None,
            parquet.LABEL_RANK_COLUMN: label_ranks,
            **build_prediction_columns(items),
        }
        return parquet.build_export_table(columns, np.isin(items.keys, features.keys), features.matrix)

    def iter_tables() -> Iterator[pa.Table]:
        for items in reader.iter_item_batches(model.bits):
            batches = reader.split_items_by_size(items, model.dims) if include_originals else [items]
            yield from map(build_table, batches)

    parquet.write_tables(path, parquet.build_header(model, model.digest, is_export=True), iter_tables())


def convert_export_to_text(export_path: Path, path: Path, suffix: str) -> None:
    """Write the Parquet export at `export_path` to `path`, which may be the same, in the format of `suffix`."""
    write_results(path, parquet.iter_text_export_batches(export_path), suffix)
