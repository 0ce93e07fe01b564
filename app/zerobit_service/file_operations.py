"""Import, export, backup and retraining: the methods of `Catalog` and `Client` that read or write local files."""

from __future__ import annotations  # so that inspect.signature works without the TYPE_CHECKING imports

import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TypedDict, cast

from zerobit.common.devices import use_device
from zerobit.common.output_files import check_output_path, check_suffix, write_atomically
from zerobit.common.progress import StageProgressCallback
from zerobit.data.dataset import Dataset
from zerobit.errors import InvalidInput
from zerobit.io.column_names import ColumnOptions
from zerobit_service.contract.maintenance import Backup, Export, Import, ImportResponse, Retrain, RetrainResponse
from zerobit_service.contract.operations import BlockingOperations
from zerobit_service.retraining.training_files import TrainingFiles
from zerobit_service.runtime.worker import WorkerProcess

# A suffix that two formats share selects the first of them.
SUFFIXES_BY_EXPORT_FORMAT = {
    "parquet": (".parquet",),
    "codes": (".parquet",),
    "faiss": (".faiss", ".index"),
    "dataset": (".npz",),
    "csv": (".csv", ".tsv"),
    "jsonl": (".jsonl", ".ndjson"),
    "classifier": (".zb",),
}


class FileImportResult(ImportResponse):
    """The result of `import_file`."""

    skipped: list[str]  # "id: reason" for each image or text that could not be used


class FileExportResult(TypedDict):
    """The result of `export`."""

    format: str
    notes: list[str]  # which items were omitted, and why


class FileOperations(BlockingOperations):
    """The file operations of `Catalog` and `Client`. Paths always refer to the caller's file system."""

    _device: str | None = None  # of the networks that these methods run on the caller's host; None is the setting

    def import_file(
        self,
        path: str | Path,
        *,
        ids: str | Path | None = None,
        metadata: str | Path | None = None,
        class_column: str | None = None,
        replace: bool = False,
        reset: bool = False,
        progress: StageProgressCallback | None = None,
        id_column: str | None = None,
        feature_columns: str | Sequence[str] | None = None,
        text_column: str | Sequence[str] | None = None,
        key_column: str | None = None,
    ) -> FileImportResult:
        """Import items from a file or a directory. The import is atomic: it stores all items or none.

        An item with an explicit id replaces the stored item with that id, and keeps the labels, metadata fields and
        thumbnail that the import does not set.

        Args:
            path: A file of feature vectors, texts or images, a directory of images, or a Parquet or Faiss file from
                `export`. An export accepts neither `ids`, `metadata` nor the column options.
            ids: A file with one id for each item, in the order of `path`. Without it, ids come from an id column,
                or else default to row numbers or to the images' relative paths.
            metadata: A table whose columns are added to the items' metadata. It is joined by id, or else by row.
            class_column: The metadata column that holds each item's confirmed class. The classes must exist. In a
                multi-label catalog, a cell lists all of the item's classes.
            replace: Whether default ids may overwrite stored items. Otherwise a stored id raises `Conflict`.
            reset: Whether a replaced item loses the labels, metadata and thumbnail that the import does not set.
            progress: Called with the name of the current stage and its completed fraction, from 0 to 1.
            id_column: The column of ids in `path`, or `"none"` to use row numbers. Inferred by default.
            feature_columns: The columns of features in `path`, or its column of images: a list of names, or a string
                such as `"a,b,c"`, `"f0:f9"` or `"f*"`. Inferred by default.
            text_column: The column of texts in `path`, or several that make one text. The default is `text`.
            key_column: The column of `metadata` that holds the items' ids, or `"none"` to join by row. Inferred by
                default.

        Returns:
            `imported`, the number of stored items, and `skipped`, a message for each unusable image or text.
        """
        from zerobit_service.transfer.importer import open_import_source

        column_options = ColumnOptions(
            id_column=id_column, feature_columns=feature_columns, text_column=text_column, key_column=key_column
        )
        ids_path = Path(ids) if ids else None
        metadata_path = Path(metadata) if metadata else None
        with use_device(self._device), closing(WorkerProcess()) as worker:
            source = open_import_source(
                Path(path), self.model, ids_path, metadata_path, class_column, worker.call, column_options
            )
            request = Import(source, replace or not source.has_default_ids, reset, progress=progress)
            return {**self._execute_request(request.validate_options()), "skipped": source.skipped}

    def export(self, path: str | Path, format: str | None = None, *, base: Dataset | None = None) -> FileExportResult:
        """Write all items or the classifier, from one consistent snapshot, to a file.

        An export of items does not contain the registered classes or the model; `backup` does.

        Args:
            path: The output file. A suffix that belongs to another format raises `InvalidInput`.
            format: `"parquet"` (with features and thumbnails), `"codes"` (Parquet without them), `"faiss"` (a binary
                index, with a `codes` export beside it at `path` + `.parquet`), `"csv"`, `"jsonl"`, `"dataset"`
                (training data from the confirmed items and the registered examples), or `"classifier"` (a model file
                that predicts what the catalog does). By default the suffix of `path`
                selects the format, and an unknown suffix selects `"parquet"`. `import_file` reads the first three.
            base: Earlier training data to merge into a `"dataset"` export. A row that occurs in both is kept once,
                with the catalog's class.

        Returns:
            `format`, the format that was written, and `notes`, messages about omitted or merged rows.
        """
        path = Path(path)
        suffix = path.suffix.lower()
        format = format or next(
            (name for name, suffixes in SUFFIXES_BY_EXPORT_FORMAT.items() if suffix in suffixes), "parquet"
        )
        if format not in SUFFIXES_BY_EXPORT_FORMAT:
            raise InvalidInput(f"Expected a format among {', '.join(SUFFIXES_BY_EXPORT_FORMAT)}, got {format!r}.")
        if base is not None and format != "dataset":
            raise InvalidInput("Only the dataset format can be joined with other training data.")
        format_suffixes = SUFFIXES_BY_EXPORT_FORMAT[format]
        check_suffix(path, *format_suffixes)
        check_output_path(path)
        notes = []
        if format == "dataset":
            notes = self._write_dataset(path, base)
        elif format == "classifier":
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(self.classifier_file())
        elif format == "faiss":
            self._write_faiss(path)
        elif format in ("csv", "jsonl"):
            self._write_text(path, suffix if suffix in format_suffixes else format_suffixes[0])
        else:
            with write_atomically(path) as temporary_path:
                self._execute_request(Export(temporary_path, "codes" if format == "codes" else "parquet"))
        return {"format": format, "notes": notes}

    def backup(self, path: str | Path) -> None:
        """Write a consistent snapshot of the whole catalog, including its model and classes, to one file.

        Args:
            path: The output file, conventionally with the suffix `.backup` or `.sqlite`. `Catalog.restore` reads it.
        """
        check_suffix(path, ".backup", ".sqlite")
        with write_atomically(path) as temporary_path:
            self._execute_request(Backup(temporary_path))

    def retrain(
        self,
        data: Dataset | TrainingFiles | None = None,
        *,
        drop: bool = False,
        force: bool = False,
        finetune: bool | None = None,
        progress: StageProgressCallback | None = None,
    ) -> RetrainResponse:
        """Train a new model, and swap it in if there is evidence that it is more accurate than the current one.

        Training runs on the caller's host, on the confirmed items, the registered examples and `data`. The models are
        compared on the audit, or without one on held-out rows.

        Args:
            data: The earlier training data, as a `Dataset` or as `TrainingFiles`. The default is the files that the
                model's provenance records, if their digests still match.
            drop: Whether the swap deletes the items, examples and descriptions that the new model cannot use.
                Otherwise they make the swap fail.
            force: Whether to swap whatever the comparison shows.
            finetune: Whether to fine-tune the text backbone, from its original weights. The default is whether the
                current model's is fine-tuned.
            progress: Called with the name of the current stage and its completed fraction, from 0 to 1.

        Returns:
            `old_accuracy` and `new_accuracy`, in percent; their `difference` with its 95% interval, which must be above
            zero for a swap; `measured_on`, a description of the test rows; `trained_rows` and `tested_rows`;
            `data`, the path of the earlier training data if it was read from a file; `swap`, the report of
            `swap_model`, or None if the current model was kept; and `notes`.
        """
        from zerobit_service.retraining.pipeline import retrain_catalog

        options = Retrain(drop, force, finetune, progress=progress)
        with use_device(self._device):
            return retrain_catalog(self._execute_request, lambda: self.learn(progress=progress), options, data)

    def _write_dataset(self, path: Path, base: Dataset | None) -> list[str]:
        from zerobit.data.dataset_builders import match_tuned_backbone
        from zerobit.data.readers import read_dataset_file, save_dataset
        from zerobit_service.retraining.class_renames import get_catalog_renames, rename_dataset_classes
        from zerobit_service.transfer import dataset_merge, datasets

        if base is None:
            with write_atomically(path) as temporary_path:
                self._execute_request(Export(temporary_path, "dataset"))
                return datasets.read_dataset_notes(temporary_path)
        with tempfile.TemporaryDirectory() as directory:
            export_path = Path(directory, "catalog.npz")
            notes = self._write_dataset(export_path, None)
            exported = cast("Dataset", read_dataset_file(export_path))
        base, _ = rename_dataset_classes(base, self.model, get_catalog_renames(self.list_classes()["classes"]))
        dataset, duplicate_count = dataset_merge.merge_datasets(match_tuned_backbone(base, exported.source), exported)
        save_dataset(dataset, path)
        if duplicate_count:
            notes.append(f"{duplicate_count} rows are in both datasets. Each is kept once, for training.")
        return notes

    def _write_faiss(self, path: Path) -> None:
        from zerobit_service.index.hamming.faiss_io import write_faiss_index
        from zerobit_service.transfer import importer, parquet

        with write_atomically(path) as index_path, write_atomically(importer.get_sidecar_path(path)) as sidecar_path:
            self._execute_request(Export(sidecar_path, "codes"))
            bits = (parquet.read_header(sidecar_path) or {})["bits"]
            write_faiss_index(parquet.iter_code_batches(sidecar_path), bits, index_path)

    def _write_text(self, path: Path, suffix: str) -> None:
        from zerobit_service.transfer.exporter import convert_export_to_text

        with tempfile.TemporaryDirectory() as directory:
            export_path = Path(directory, "items")
            self._execute_request(Export(export_path, "codes"))
            convert_export_to_text(export_path, path, suffix)
