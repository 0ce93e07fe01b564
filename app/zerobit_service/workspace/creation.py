"""Adds catalogs to a workspace. Each is built and opened in the scratch directory first, and then registered."""

import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from cachetools import TTLCache, cached

from zerobit.errors import InvalidInput, UnreadableFile
from zerobit.model import Model
from zerobit_service.catalog.facade import Catalog
from zerobit_service.contract import limits
from zerobit_service.contract.workspace import CreateCatalog, ItemType
from zerobit_service.errors import TooLarge, Unavailable
from zerobit_service.runtime.cancellation import raise_if_cancelled
from zerobit_service.runtime.locks import hold_lock
from zerobit_service.runtime.worker import WorkerProcess
from zerobit_service.store.catalog_registry import CatalogRegistry, make_name_conflict_error
from zerobit_service.store.sqlite import SQLiteDatabase
from zerobit_service.store.storage import (
    CATALOGS_DIRECTORY_NAME,
    DATABASE_FILE_NAME,
    CatalogStorage,
    check_catalog_file,
)

LOCK_FILE_NAME = "zerobit.lock"  # of `lock_directory`
SQLITE_MAGIC = b"SQLite format 3\0"
MAX_MODEL_WORKERS = 2  # each may load torch and a backbone
MODEL_WORKER_TIMEOUT_SECONDS = 600  # how long a creation waits for one of them
# Creating an initial model takes seconds, and catalogs are often created in a series.
MODEL_CACHE_SIZE = 4
MODEL_CACHE_TTL_SECONDS = 600


def _create_model_in_worker(items: ItemType, backbone: str | None, dims: int | None, multi_label: bool) -> bytes:
    """The import is local so that only the worker process loads the training code."""
    from zerobit.training.bootstrap import create_initial_model

    return create_initial_model(items, backbone, dims, multi_label).to_bytes()


class CatalogCreator:
    def __init__(self, registry: CatalogRegistry) -> None:
        self._registry = registry
        self._worker_semaphore = threading.Semaphore(MAX_MODEL_WORKERS)
        model_cache = TTLCache[object, bytes](MODEL_CACHE_SIZE, MODEL_CACHE_TTL_SECONDS)
        self._get_model_bytes = cached(model_cache, condition=threading.Condition())(self._create_model_bytes)

    def get_initial_model(self, items: ItemType, backbone: str | None, dims: int | None, multi_label: bool) -> Model:
        return Model.from_bytes(self._get_model_bytes(items, backbone, dims, multi_label))

    def _create_model_bytes(self, items: ItemType, backbone: str | None, dims: int | None, multi_label: bool) -> bytes:
        message = "Other catalogs are being created. Retry shortly."
        with (
            hold_lock(self._worker_semaphore, MODEL_WORKER_TIMEOUT_SECONDS, Unavailable, message),
            closing(WorkerProcess()) as worker,
        ):
            return worker.call(_create_model_in_worker, items, backbone, dims, multi_label)

    @contextmanager
    def _stage_catalog(self, name: str) -> Iterator[Path]:
        """Yield an empty directory, and register the catalog that the block leaves in it."""
        if self._registry.find_entry(name):
            raise make_name_conflict_error(name)
        with tempfile.TemporaryDirectory(dir=self._registry.scratch_directory) as parent_directory:
            directory = Path(parent_directory, "catalog")
            directory.mkdir()
            yield directory
            raise_if_cancelled()
            self._registry.add_catalog(name, directory)

    def create_catalog(self, request: CreateCatalog) -> None:
        """Raise Conflict if the name is taken."""
        with self._stage_catalog(request.name) as directory:
            model: Model | None
            if request.items:
                model = self.get_initial_model(request.items, request.backbone, request.dims, request.multi_label)
            elif isinstance(request.file, Model):
                model = request.file
            else:
                model = _read_model_or_restore_backup(Path(str(request.file)), directory)
            Catalog.open(directory, model, concurrent=False).close()

    def move_catalog(self, source_directory: Path, name: str, migration_backup: bool) -> None:
        """Copy the catalog in, and only then delete its files, so that a crash can leave two copies but never none."""
        check_catalog_file(source_directory, None)
        if source_directory.resolve().parent.name == CATALOGS_DIRECTORY_NAME:
            raise InvalidInput(f"{source_directory} belongs to a workspace. Create the catalog from a backup of it.")
        with ExitStack() as resources:
            with self._stage_catalog(name) as directory:
                source = CatalogStorage(source_directory, None, resources)
                source.prepare_catalog(None, migration_backup)
                assert isinstance(source.database, SQLiteDatabase)
                source.database.write_copy(directory / DATABASE_FILE_NAME)
                with suppress(OSError):  # a saved index is only a cache
                    shutil.copytree(source.index_directory, directory / source.index_directory.name)
                Catalog.open(directory, concurrent=False).close()
            source.database.close_and_remove_journal()
            (source_directory / DATABASE_FILE_NAME).unlink()
            for derived_directory in (source.index_directory, source.scratch_directory):
                shutil.rmtree(derived_directory, ignore_errors=True)
        with suppress(OSError):  # the directory stays if it holds other files
            (source_directory / LOCK_FILE_NAME).unlink(missing_ok=True)
            source_directory.rmdir()


def _read_model_or_restore_backup(path: Path, directory: Path) -> Model | None:
    """Return the model in the file `path`. If it is a backup, restore it into `directory` and return None."""
    with path.open("rb") as file:
        is_backup = file.read(len(SQLITE_MAGIC)) == SQLITE_MAGIC
    if is_backup:
        try:
            Catalog.restore(path, directory)
        except UnreadableFile as error:  # the path of an upload means nothing to the client
            raise UnreadableFile(str(error).replace(str(path), "The backup")) from error
        return None
    if path.stat().st_size > limits.MAX_MODEL_BYTES:
        raise TooLarge(f"The file is not a backup, and a model file may take {limits.MAX_MODEL_BYTES:,} bytes.")
    return Model.from_bytes(path.read_bytes(), "The file, which is not a backup,")
