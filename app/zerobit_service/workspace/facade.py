"""`Workspace`, the in-process Python API for named catalogs."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from zerobit.common.devices import use_device
from zerobit.errors import InvalidInput
from zerobit_service.catalog.engine import CatalogEngine
from zerobit_service.catalog.facade import Catalog, check_device
from zerobit_service.contract import workspace as contract
from zerobit_service.contract.maintenance import Info
from zerobit_service.errors import Conflict
from zerobit_service.index.warmup import compile_kernels
from zerobit_service.runtime.cancellation import raise_if_cancelled
from zerobit_service.store.catalog_registry import CatalogRegistry, DirectoryRegistry
from zerobit_service.store.storage import CATALOGS_DIRECTORY_NAME
from zerobit_service.workspace.creation import CatalogCreator
from zerobit_service.workspace.handle import CatalogHandle
from zerobit_service.workspace.manager import CatalogManager, WorkspaceOptions

MIN_OPEN_FILE_LIMIT = 65_536  # a loaded catalog holds some tens of files, and the usual soft limit is 1,024


class Workspace(contract.WorkspaceMethods):
    """Thread-safe named catalogs in this process, which share encoder processes, threads and connections."""

    _get_current_model = None  # no option of a workspace's request depends on a model

    def __init__(self, manager: CatalogManager, resources: ExitStack) -> None:
        self._manager = manager
        self._creator = CatalogCreator(manager.registry)
        self._resources = resources

    @classmethod
    def open(
        cls,
        directory: str | Path | None = None,
        *,
        database_url: str | None = None,
        create: bool = True,
        idle_seconds: float = 600,
        max_loaded: int = 256,
        keep_features: bool = True,
        concurrent: bool = True,
        learn: bool = True,
        migration_backup: bool = True,
        device: str | None = None,
    ) -> Workspace:
        """Open the workspace in `directory` or at the PostgreSQL `database_url`.

        A directory without a workspace gets an empty one, unless `create` is false. A catalog is unloaded after
        `idle_seconds` without a request, or sooner while more than `max_loaded` are loaded. The other options apply
        to every catalog, as in `Catalog.open`. This raises the process's soft limit of open files.
        """
        directory = None if directory is None else Path(directory)
        options = WorkspaceOptions(keep_features, concurrent, learn, migration_backup, idle_seconds, max_loaded)
        _raise_open_file_limit()
        with use_device(device), ExitStack() as resources:
            if concurrent:
                check_device()
            if database_url:
                from zerobit_service.store.postgres_registry import PostgresRegistry

                registry: CatalogRegistry = PostgresRegistry(directory, database_url, resources)
            elif directory is None:
                raise InvalidInput("Give the workspace's directory, or a PostgreSQL URL.")
            elif create or (directory / CATALOGS_DIRECTORY_NAME).is_dir():
                registry = DirectoryRegistry(directory, resources)
            else:
                raise InvalidInput(f"There is no workspace in {directory}. Creating a catalog starts one.")
            return cls(CatalogManager(registry, options, resources), resources.pop_all())

    def open_catalog(self, name: str) -> Catalog:
        """Return the catalog `name`. It is usable until the workspace closes, and needs no closing of its own."""
        handle = CatalogHandle(self._manager, contract.validate_catalog_name(name))
        handle.get_current_model()  # raises NotFound now, instead of in the first call
        return Catalog(handle, ExitStack())

    def move_catalog(self, directory: str | Path, name: str) -> contract.CatalogDetails:
        """Move the single catalog in `directory`, which must not be in use, into the workspace as `name`.

        Its database is copied, and is deleted once the copy is registered. Other files in `directory` stay.
        """
        with self._manager.shutdown_token.activate():
            raise_if_cancelled()
            migration_backup = self._manager.options.migration_backup
            self._creator.move_catalog(Path(directory), contract.validate_catalog_name(name), migration_backup)
        return self._describe_catalog(name)

    def _execute_request(self, request: contract.WorkspaceRequest[Any]) -> Any:
        with self._manager.shutdown_token.activate(), use_device(self._manager.device):
            raise_if_cancelled()
            match request:
                case contract.CreateCatalog():
                    return self._create_catalog(request)
                case contract.GetCatalog():
                    return self._describe_catalog(request.name)
                case contract.DeleteCatalog():
                    self._manager.delete_catalog(request.name)
                    return {"deleted": request.name}
                case _:
                    return self._list_catalogs()

    def _list_catalogs(self) -> contract.ListCatalogsResponse:
        return {
            "catalogs": [
                {"name": name, "created": created, "loaded": self._manager.get_loaded_engine(name) is not None}
                for name, _, created in sorted(self._manager.registry.list_entries())
            ]
        }

    def _create_catalog(self, request: contract.CreateCatalog) -> contract.CatalogDetails:
        try:
            self._creator.create_catalog(request)
        except Conflict:
            details: Any = self._describe_catalog(request.name) if request.items else None
            options = {option: getattr(request, option) for option in ("items", "backbone", "dims", "multi_label")}
            if not details or any(value not in (None, details[option]) for option, value in options.items()):
                raise
        return self._describe_catalog(request.name)

    def _describe_catalog(self, name: str) -> contract.CatalogDetails:
        def describe_engine(engine: CatalogEngine) -> contract.CatalogDetails:
            info = engine.execute_request(Info())
            if not (entry := self._manager.registry.find_entry(name)):
                raise contract.make_missing_catalog_error(name)
            return {
                "name": name,
                "created": entry.created,
                "loaded": True,
                "items": "text" if info["texts"] else "image" if info["pictures"] else "features",
                "backbone": info["source"].get("backbone") if info["texts"] or info["pictures"] else None,
                "dims": info["dims"],
                "multi_label": info["multi_label"],
                "item_count": info["items"],
                "class_count": info["classes"],
            }

        return self._manager.call_engine(name, describe_engine)

    def close(self) -> None:
        """Close all catalogs. Running jobs are cancelled without changing them."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def get_manager(workspace: Workspace) -> CatalogManager:
    return workspace._manager


def precompile_kernels(workspace: Workspace) -> None:
    """Compile the search kernels, for which a server's first request would otherwise wait. Any model suffices."""
    model = workspace._creator.get_initial_model("features", None, 64, False)
    compile_kernels(model.bits, model.scorer)


def _raise_open_file_limit() -> None:
    with suppress(ImportError, ValueError, OSError):  # Windows has no such limit, and macOS may refuse the value
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        target = MIN_OPEN_FILE_LIMIT if hard_limit == resource.RLIM_INFINITY else min(MIN_OPEN_FILE_LIMIT, hard_limit)
        if 0 <= soft_limit < target:
            resource.setrlimit(resource.RLIMIT_NOFILE, (target, hard_limit))
