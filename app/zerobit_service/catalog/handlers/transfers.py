"""Handlers that import, export and back up a catalog. `zerobit_service.transfer` implements the file formats."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

import numpy as np

from zerobit.common.names import match_spellings
from zerobit_service.catalog.auditing.state import AuditState
from zerobit_service.catalog.classes.registry import ClassRegistry
from zerobit_service.catalog.encoder_service import EncoderService, check_same_feature_source
from zerobit_service.catalog.idempotency import record_response
from zerobit_service.catalog.item_writer import UpsertPolicy, store_items
from zerobit_service.catalog.queries.query_resolver import check_model_digest
from zerobit_service.catalog.synchronizer import CatalogSnapshot, IndexSynchronizer
from zerobit_service.contract import maintenance as contract
from zerobit_service.contract.label_sets import LabelSet, list_confirmed_names, parse_label_set
from zerobit_service.contract.request import handles
from zerobit_service.contract.values import NO_CLASS_NAME
from zerobit_service.index.predictions.segment_predictions import predict_unindexed_items
from zerobit_service.index.segments.rows import NO_SIZE_LIMIT
from zerobit_service.index.view import IndexView
from zerobit_service.runtime.jobs import report_progress
from zerobit_service.store.copying import write_backup
from zerobit_service.store.item_batch import ItemBatch
from zerobit_service.store.rows import EncodedItems, StoredItems

if TYPE_CHECKING:
    from zerobit_service.transfer.importer import ImportSource

MIN_INDEXED_EXPORT_CLASSES = 1_000  # with fewer, predicting an item is faster than reading its record in the index

type EncodedBatches = Iterable[tuple[ItemBatch, EncodedItems]]


class TransferHandlers:
    """The file readers and writers are imported on first use, because they load pyarrow and scipy."""

    def __init__(
        self,
        synchronizer: IndexSynchronizer,
        encoder_service: EncoderService,
        scratch_directory: Path,
        keep_features: bool,
        is_only_writer: bool,
    ) -> None:
        self._synchronizer = synchronizer
        self._encoder_service = encoder_service
        self._scratch_directory = scratch_directory
        self._keep_features = keep_features
        self._is_only_writer = is_only_writer

    @handles(contract.Import)
    def import_items(self, request: contract.Import) -> contract.ImportResponse:
        from zerobit_service.transfer.importer import open_upload
        from zerobit_service.transfer.table_upload import TableUpload

        model = self._synchronizer.get_current_snapshot().model
        if not request.filename:
            source = open_upload(request.source, model) if isinstance(request.source, Path) else request.source
            return self._store_source(request, source, lambda count: {"imported": count})
        upload = TableUpload(request, model)
        with upload.hide_server_path():
            if request.preview:
                return {"imported": 0, "preview": upload.build_preview()}
            source = upload.open_source(lambda texts: self._encoder_service.embed_inputs(model, "text", texts)[0])
            return self._store_source(request, source, upload.build_response)

    def _store_source(
        self, request: contract.Import, source: ImportSource, build_response: Callable[[int], contract.ImportResponse]
    ) -> contract.ImportResponse:
        initial_snapshot = self._synchronizer.get_current_snapshot()
        model = initial_snapshot.model
        policy = UpsertPolicy(
            allow_overwrite=request.replace,
            keep_labels=not request.reset,
            keep_content=not request.reset,
            has_default_ids=source.has_default_ids,
            check_classes=not source.is_export,
        )
        check_same_feature_source(model, source.model)
        with ExitStack() as exit_stack:
            validated_batches = (
                _validate_batch(initial_snapshot, items, source.is_export)
                for items in source.iter_batches_with_progress("Importing", report_progress)
            )
            encoded_batches: EncodedBatches = self._synchronizer.backend.encode_batches(model, validated_batches)
            if not self._is_only_writer:
                spool_file = exit_stack.enter_context(tempfile.TemporaryFile(dir=self._scratch_directory))
                encoded_batches = _spool_batches(encoded_batches, spool_file)
            with self._synchronizer.begin_write() as (writer, snapshot):
                check_same_feature_source(snapshot.model, model)
                imported_count = 0
                for items, encoded in encoded_batches:
                    valid_encoding = encoded if snapshot.model.digest == model.digest else None
                    store_items(writer, snapshot, items, valid_encoding, self._keep_features, policy)
                    imported_count += len(items.ids)
                report_progress("Indexing", 0)
                return record_response(writer, build_response(imported_count))

    @handles(contract.Export)
    def export_items(self, request: contract.Export) -> None:
        from zerobit_service.catalog.auditing.retraining_evidence import read_retraining_evidence
        from zerobit_service.transfer import datasets, exporter

        with self._synchronizer.begin_read() as (reader, snapshot):
            registry, audit = snapshot.registry, snapshot.audit
            is_current = reader.catalog_version == snapshot.catalog_version
            if not is_current:  # the classes must match the transaction's items
                audit = AuditState.load(reader, snapshot.model)
                registry = audit.certify_registry(registry.reload_classes(reader))
            if request.format == "dataset":
                side_information = {
                    name: datasets.ClassSideInformation(
                        entry.attributes, entry.text, entry.text_embedding, entry.generation
                    )
                    for name, entry in registry.entries.items()
                }
                datasets.write_dataset(reader, snapshot.model, side_information, request.path)
                if request.evidence:
                    read_retraining_evidence(reader, registry, audit).append_to_file(request.path)
            else:
                view = snapshot.view if is_current and len(registry.entries) >= MIN_INDEXED_EXPORT_CLASSES else None
                if view:
                    view.count_items_by_class()  # loads or computes the index's predictions
                predict_items = partial(_compute_prediction_columns, registry, view)
                exporter.write_items_parquet(
                    reader, snapshot.model, predict_items, request.path, request.format == "parquet"
                )
        if request.format == "csv":
            exporter.convert_export_to_text(request.path, request.path, ".csv")

    @handles(contract.Backup)
    def back_up_catalog(self, request: contract.Backup) -> None:
        write_backup(self._synchronizer.database, request.path, partial(report_progress, "Backing up"))


def _compute_prediction_columns(registry: ClassRegistry, view: IndexView | None, items: StoredItems) -> dict[str, Any]:
    """Return an export's prediction columns for `items`. `label`, or `labels`, is their `$label`."""
    if view:
        predictions = view.get_records(np.array(items.keys, np.int64), NO_SIZE_LIMIT).predictions
    else:
        encoded = items.encoded
        predictions = predict_unindexed_items(encoded.quantized, encoded.code_only, items.rejected, registry.predictor)
    columns = {
        column: [prediction and prediction.get(field) for prediction in cast("list[Any]", predictions)]
        for column, field in (
            ("predicted", "class"),
            ("probability", "probability"),
            ("novelty", "novelty"),
            ("accepted", "accepted"),
            ("predicted_labels", "labels"),
        )
    }
    if registry.model.multi_label:
        labels = map(partial(_resolve_labels, registry), items.classes, columns["predicted_labels"], strict=True)
        return columns | {"labels": list(labels)}
    columns["label"] = [
        None if name == NO_CLASS_NAME else name if name in registry.entries else predicted
        for name, predicted in zip(items.classes, columns["predicted"], strict=True)
    ]
    return columns


def _resolve_labels(registry: ClassRegistry, confirmation: str | None, predicted_labels: list[str] | None) -> list[str]:
    """Return an item's confirmed classes, and the predicted ones that its label set has not decided."""
    labels, entries = predicted_labels or [], registry.entries
    if (label_set := parse_label_set(confirmation)) is None:
        return labels
    undecided_labels = [name for name in labels if not label_set.has_decided(name, entries[name].generation)]
    return [name for name in label_set.names if name in entries] + undecided_labels


def _validate_batch(snapshot: CatalogSnapshot, items: ItemBatch, is_export: bool) -> ItemBatch:
    """Check the batch's model digest and class names as it is read, so that a long import fails early.

    Unless the file is an export, class names are replaced in place by their registered spellings. In a multi-label
    catalog, a single class becomes a label set.
    """
    if len(items.codes):
        check_model_digest(snapshot, items.model_digest)
    registry, names_by_value = snapshot.registry, {value: list_confirmed_names(value) for value in set(items.classes)}
    spellings = {}
    if not is_export:
        unknown_names = list({name for names in names_by_value.values() for name in names} - registry.entries.keys())
        spellings = dict(zip(unknown_names, match_spellings(unknown_names, registry.entries), strict=True))
        for name in spellings.values():
            registry.check_class_exists(name)
    if snapshot.model.multi_label:
        replacements = {
            value: LabelSet.from_names(spellings.get(name, name) for name in names).serialize()
            for value, names in names_by_value.items()
            if value
        }
    else:
        replacements = spellings
    if replacements:
        items.classes = [value and replacements.get(value, value) for value in items.classes]
    return items


def _spool_batches(batches: EncodedBatches, spool_file: IO[bytes]) -> EncodedBatches:
    """Write all `batches` to the private `spool_file` now, and return an iterator that reads them back.

    The input is thus read and encoded before the write lock is taken, so other writers do not wait for that.
    """
    batch_count = 0
    for batch in batches:
        pickle.dump(batch, spool_file, pickle.HIGHEST_PROTOCOL)
        batch_count += 1
    spool_file.seek(0)

    def iter_spooled_batches() -> Iterator[tuple[ItemBatch, EncodedItems]]:
        for batch_index in range(batch_count):
            report_progress("Storing", batch_index / batch_count)
            yield pickle.load(spool_file)

    return iter_spooled_batches()
