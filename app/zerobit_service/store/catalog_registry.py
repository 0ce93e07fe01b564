"""The registry of a workspace, which maps each catalog's name to a random id, and its implementation for a directory.

Only the id names a directory or a schema. Adding and removing a catalog are atomic and durable.
"""

import logging
import shutil
import threading
import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import orjson

from zerobit.common.directories import sync_directory
from zerobit.common.output_files import sync_file
from zerobit.errors import InvalidInput
from zerobit_service.contract.workspace import make_missing_catalog_error, validate_catalog_name
from zerobit_service.errors import Conflict, Unavailable
from zerobit_service.store.sqlite import SQLiteMode
from zerobit_service.store.storage import (
    CATALOGS_DIRECTORY_NAME,
    DATABASE_FILE_NAME,
    CatalogStorage,
    create_and_lock_directory,
    reset_scratch_directory,
)

ENTRY_FILE_NAME = "entry.json"

logger = logging.getLogger(__name__)


class CatalogEntry(NamedTuple):
    name: str
    id: str  # differs between a deleted catalog and a later one of the same name
    created: float  # Unix time

    @classmethod
    def generate(cls, name: str) -> Self:
        return cls(name, uuid.uuid4().hex, time.time())


class CatalogStorageMissing(Unavailable):
    """A catalog's tables do not exist, normally because another replica has deleted it."""


def make_name_conflict_error(name: str) -> Conflict:
    return Conflict(f"There is already a catalog named {name!r}. Delete it first, or choose another name.")


class CatalogRegistry(Protocol):
    scratch_directory: Path  # private to this process, and emptied after a crash

    def list_entries(self) -> list[CatalogEntry]: ...

    def find_entry(self, name: str) -> CatalogEntry | None: ...

    def add_catalog(self, name: str, directory: Path) -> None:
        """Register the closed catalog in `directory`, a subdirectory of `scratch_directory`, or raise Conflict."""

    def remove_catalog(self, entry: CatalogEntry) -> None:
        """Delete a catalog that this process has closed, or raise NotFound."""

    def purge_deleted_catalogs(self) -> None:
        """Free the storage that `remove_catalog` had to leave."""

    def open_storage(self, entry: CatalogEntry, resources: ExitStack, mode: SQLiteMode) -> CatalogStorage: ...


class DirectoryRegistry:
    """Catalogs in subdirectories, each with a file that holds its name. Renaming one adds or removes the catalog."""

    def __init__(self, directory: Path, resources: ExitStack) -> None:
        if (directory / DATABASE_FILE_NAME).exists():
            raise InvalidInput(
                f"{directory} holds a single catalog. Give the workspace another directory, and move the catalog in "
                "with `zerobit catalogs move`."
            )
        directory = directory.absolute()
        create_and_lock_directory(directory, resources)
        self.scratch_directory = reset_scratch_directory(directory)
        self._catalogs_directory = directory / CATALOGS_DIRECTORY_NAME
        self._catalogs_directory.mkdir(exist_ok=True)
        sync_directory(directory)
        self._lock = threading.Lock()
        self._entries: dict[str, CatalogEntry] = {}
        for catalog_directory in sorted(self._catalogs_directory.glob("*/")):
            try:
                fields = orjson.loads((catalog_directory / ENTRY_FILE_NAME).read_bytes())
                name = validate_catalog_name(fields["name"])
                if name in self._entries:
                    raise make_name_conflict_error(name)
                self._entries[name] = CatalogEntry(name, catalog_directory.name, float(fields["created"]))
            except (OSError, ValueError, LookupError, TypeError, InvalidInput, Conflict) as error:
                logger.warning("Ignoring %s, whose %s is invalid: %s", catalog_directory, ENTRY_FILE_NAME, error)

    def list_entries(self) -> list[CatalogEntry]:
        return list(self._entries.values())

    def find_entry(self, name: str) -> CatalogEntry | None:
        return self._entries.get(name)

    def add_catalog(self, name: str, directory: Path) -> None:
        entry = CatalogEntry.generate(name)
        (directory / ENTRY_FILE_NAME).write_bytes(orjson.dumps({"name": name, "created": entry.created}))
        for file_name in (ENTRY_FILE_NAME, DATABASE_FILE_NAME):
            sync_file(directory / file_name)
        sync_directory(directory)
        with self._lock:
            if name in self._entries:
                raise make_name_conflict_error(name)
            directory.rename(self._catalogs_directory / entry.id)
            self._entries[name] = entry
            sync_directory(self._catalogs_directory)

    def remove_catalog(self, entry: CatalogEntry) -> None:
        with self._lock:
            if self._entries.get(entry.name) != entry:
                raise make_missing_catalog_error(entry.name)
            (self._catalogs_directory / entry.id).rename(self.scratch_directory / entry.id)
            del self._entries[entry.name]
            sync_directory(self._catalogs_directory)
        shutil.rmtree(self.scratch_directory / entry.id, ignore_errors=True)

    def purge_deleted_catalogs(self) -> None:
        """Do nothing: what a crash leaves is in the scratch directory, which the next start empties."""

    def open_storage(self, entry: CatalogEntry, resources: ExitStack, mode: SQLiteMode) -> CatalogStorage:
        return CatalogStorage(self._catalogs_directory / entry.id, None, resources, mode)
