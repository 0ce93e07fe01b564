"""Opens a catalog's storage: its directory lock, its database and its working directories."""

import logging
import shutil
from contextlib import ExitStack, closing
from pathlib import Path

from zerobit.common.directories import create_temporary_directory, lock_directory, sync_directory
from zerobit.common.output_files import write_atomically
from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit_service.errors import Conflict, ModelMismatch, StorageFull
from zerobit_service.store import migrations
from zerobit_service.store.copying import write_backup
from zerobit_service.store.database import Database
from zerobit_service.store.reader import CatalogReader
from zerobit_service.store.sqlite import SQLiteDatabase, SQLiteMode

DATABASE_FILE_NAME = "catalog.sqlite"
CATALOGS_DIRECTORY_NAME = "zerobit-catalogs"  # in a workspace's directory

logger = logging.getLogger(__name__)


def make_no_catalog_error(location: object) -> InvalidInput:
    return InvalidInput(f"There is no catalog in {location}. Give a model to start one.")


def check_catalog_file(directory: str | Path | None, database_url: str | None) -> None:
    """Raise InvalidInput if `directory` has no catalog. Call this before `CatalogStorage`, which would create it."""
    if directory is not None and not database_url and not Path(directory, DATABASE_FILE_NAME).exists():
        _reject_workspace(Path(directory))
        raise make_no_catalog_error(directory)


def _reject_workspace(directory: Path) -> None:
    if (directory / CATALOGS_DIRECTORY_NAME).exists():
        raise InvalidInput(f"{directory} is a workspace, not a single catalog. Give it as the 'workspace' option.")


class CatalogStorage:
    """A catalog's database and directories, which stay open and locked until `resources` closes.

    `postgres` is a URL or an opened database. With it, each process gets a private temporary directory, and `mode` is
    ignored.
    """

    def __init__(
        self,
        directory: str | Path | None,
        postgres: str | Database | None,
        resources: ExitStack,
        mode: SQLiteMode = "concurrent",
    ) -> None:
        self._backup_directory = Path(directory or ".")
        if postgres:
            from zerobit_service.store.postgres import PostgresDatabase

            database = PostgresDatabase(postgres) if isinstance(postgres, str) else postgres
            self.database: Database = resources.enter_context(closing(database))
            self.directory = resources.enter_context(create_temporary_directory(directory))
        elif directory is None:
            raise InvalidInput("Give the catalog's directory, or a PostgreSQL URL.")
        else:
            self.directory = Path(directory)
            _reject_workspace(self.directory)
            create_and_lock_directory(self.directory, resources)
            self.database = resources.enter_context(closing(SQLiteDatabase(self.directory / DATABASE_FILE_NAME, mode)))
        self.scratch_directory = reset_scratch_directory(self.directory)
        self.index_directory = self.directory / "zerobit-index"

    def _back_up_before_migration(self, version_name: str) -> None:
        path = self._backup_directory / f"catalog-{version_name}.backup"
        try:
            with write_atomically(path) as temporary_path:
                write_backup(self.database, temporary_path)
                temporary_path.chmod(0o600)  # nobody asked for this copy, so it must not widen access to the data
        except (OSError, StorageFull) as error:
            raise StorageFull(
                f"The catalog was not migrated, because its backup {path.resolve()} could not be written: {error} "
                "Make that directory writable with enough free space, or set ZEROBIT_MIGRATION_BACKUP=false."
            ) from error
        logger.warning("Migrating the catalog. The earlier release can restore it from %s", path.resolve())

    def prepare_catalog(self, model: Model | None, migration_backup: bool) -> None:
        """Create or migrate the catalog, and raise ModelMismatch if `model` differs from the stored one."""
        initial_model = None if model is None else (model.digest, model.to_bytes())
        before_migration = self._back_up_before_migration if migration_backup else None
        if not migrations.create_or_migrate_catalog(self.database, initial_model, before_migration):
            raise make_no_catalog_error(self.database.name)
        if isinstance(self.database, SQLiteDatabase):
            self.database.clear_checksum()
        with self.database.begin_read() as connection:
            reader = CatalogReader(connection)
            digest = reader.catalog_version.model_digest
            if model is None or model.digest == digest:
                return
            # A catalog replaces an initial model by itself, so the call that created it must also reopen it.
            is_compatible = model.is_initial and model.shares_features_with(Model.from_bytes(reader.read_model_bytes()))
        if not is_compatible:
            raise ModelMismatch(
                f"The catalog in {self.database.name} belongs to model {digest[:12]}, not {model.digest[:12]}. "
                "Omit the model to keep the stored one, or swap the new one in."
            )


def reset_scratch_directory(parent: Path) -> Path:
    """Return an empty directory in `parent`, which this process must have locked."""
    scratch_directory = parent / "zerobit-scratch"
    shutil.rmtree(scratch_directory, ignore_errors=True)
    scratch_directory.mkdir(exist_ok=True)
    return scratch_directory


def create_and_lock_directory(directory: Path, resources: ExitStack) -> None:
    missing_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    for created_directory in missing_directories:
        sync_directory(created_directory.parent)
    try:
        resources.enter_context(lock_directory(directory))
    except TimeoutError:
        raise Conflict(f"Another process is using {directory}. Stop it, or connect to its service by URL.") from None
