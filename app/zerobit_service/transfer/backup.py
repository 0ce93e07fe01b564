"""Backs up a catalog that is not open, and validates and restores backups."""

from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import orjson

from zerobit.classifier.prototypes import get_update_size
from zerobit.common.directories import sync_directory
from zerobit.common.output_files import check_suffix, sync_file, write_atomically
from zerobit.common.progress import ignore_progress
from zerobit.errors import InvalidInput, UnreadableFile
from zerobit.model import Model
from zerobit.model.bits import unpack_signs
from zerobit_service.contract.label_sets import list_confirmed_names
from zerobit_service.contract.values import NO_CLASS_NAME, validate_names
from zerobit_service.store import backup_file, migrations
from zerobit_service.store.copying import copy_catalog, make_catalog_exists_error, write_backup
from zerobit_service.store.item_batch import ItemBatch
from zerobit_service.store.reader import CatalogReader
from zerobit_service.store.rows import StoredItems
from zerobit_service.store.sqlite import SQLiteDatabase
from zerobit_service.store.storage import DATABASE_FILE_NAME, CatalogStorage, check_catalog_file, make_no_catalog_error

# The fraction of a stored code's bits that may differ from the recomputed code. A heuristic; not tuned.
MAX_FLIPPED_BIT_FRACTION = 0.25


def back_up_unopened_catalog(directory: Path | None, database_url: str | None, path: Path) -> None:
    """Back up a catalog in its current format, without migrating it or loading its index."""
    check_suffix(path, ".backup", ".sqlite")
    check_catalog_file(directory, database_url)
    with ExitStack() as resources:
        database = CatalogStorage(directory, database_url, resources, "existing").database
        with database.begin_read() as connection:
            if not migrations.read_catalog_format(database, connection):
                raise make_no_catalog_error(database.name)
        with write_atomically(path) as temporary_path:
            write_backup(database, temporary_path)


def restore_catalog(backup_path: Path, directory: str | Path | None, database_url: str | None, overwrite: bool) -> None:
    """Restore a backup. It is copied, validated and migrated in the scratch directory before anything is replaced."""
    with ExitStack() as resources:
        storage = CatalogStorage(directory, database_url, resources)
        database_path = storage.directory / DATABASE_FILE_NAME
        copy_path = storage.scratch_directory / DATABASE_FILE_NAME
        resources.callback(copy_path.unlink, missing_ok=True)
        if database_path.exists() and not overwrite:
            raise make_catalog_exists_error(storage.directory)
        has_checksum = backup_file.copy_and_verify_backup(backup_path, copy_path)
        with closing(SQLiteDatabase(copy_path, "temporary")) as source:
            source.name = str(backup_path)
            _migrate_and_validate(source, has_checksum)
            if not isinstance(storage.database, SQLiteDatabase):
                return copy_catalog(source, storage.database, overwrite, ignore_progress)
        # The old file may be damaged, so it is replaced instead of being written to.
        sync_file(copy_path)
        storage.database.close_and_remove_journal()
        copy_path.replace(database_path)
        sync_directory(storage.directory)


def _migrate_and_validate(source: SQLiteDatabase, has_checksum: bool) -> None:
    try:
        if not migrations.create_or_migrate_catalog(source):
            raise ValueError("it contains no catalog.")
        if not has_checksum:
            with source.begin_read() as connection:
                _check_content(CatalogReader(connection))
    except UnreadableFile:
        raise
    except Exception as error:  # corrupt data can raise any type of exception
        raise UnreadableFile(
            f"{source.name} is damaged, or is not a file that `zerobit backup` wrote: {error}"
        ) from error


def _check_content(reader: CatalogReader) -> None:
    """Validate a backup that has no checksum: every row must parse, and the stored codes must match the features."""
    model = Model.from_bytes(reader.read_model_bytes(), "The backup's model")
    if model.digest != reader.catalog_version.model_digest or reader.read_changes(reader.catalog_version) is None:
        raise ValueError("its model and its change log do not match its version.")
    for stored_class in reader.read_classes():
        validate_names([stored_class.name], "class name")
        examples = None if stored_class.examples is None else stored_class.examples.reshape(-1, model.dims)
        if stored_class.description is not None:
            model.prototype(
                stored_class.description.resolve_attributes(model),
                examples,
                words=stored_class.description.text_embedding,
            )
    for name, fit in reader.read_class_fits().items():
        has_update = name == NO_CLASS_NAME or len(fit.update) == get_update_size(model)
        if not has_update or (fit.components is not None and len(fit.components) % (model.width + 1)):
            raise ValueError("a class's fit has the wrong length for its model.")
    item_count = 0
    for items in reader.iter_item_batches(model.bits):
        _check_items(reader, model, items)
        item_count += len(items.keys)
    if item_count != reader.count_items() or reader.has_orphans():
        raise ValueError("some items have no code or an invalid key.")


def _check_items(reader: CatalogReader, model: Model, items: StoredItems) -> None:
    validate_names(
        [*items.ids, *(name for value in items.classes for name in list_confirmed_names(value))], "id and class"
    )
    if not all(isinstance(orjson.loads(metadata_json), dict) for metadata_json in items.metadata):
        raise ValueError("an item's metadata is not an object.")
    codes, quantized, _ = items.encoded
    # Quantization scales the largest magnitude of a nonzero embedding to 127.
    if (np.abs(quantized, dtype=np.int16).max(axis=1) % 127).any():
        raise ValueError("an item's quantized embedding has the wrong scale.")
    if quantized.shape[1] != model.compact_size:
        raise ValueError("an item's quantized embedding has the wrong length.")
    features = reader.read_features(items.keys)
    if features.keys:
        rows = np.searchsorted(items.keys, features.keys)
        expected = ItemBatch.from_features(features.matrix).encode(model)
        # Another CPU rounds differently, which may change a value by 1 and flip the bits whose projection is near 0.
        is_mismatch = np.abs(quantized[rows].astype(np.int16) - expected.quantized).max(axis=1) > 1
        flipped_fractions = (unpack_signs(codes[rows]) != unpack_signs(expected.codes)).mean(axis=1)
        is_mismatch |= flipped_fractions > MAX_FLIPPED_BIT_FRACTION
        if is_mismatch.any():
            id = items.ids[rows[is_mismatch.argmax()]]
            raise InvalidInput(f"the features of {id!r} do not match its stored code.")
