"""`Catalog`, the in-process Python API. Its methods return the same values as the REST API's response bodies."""

from contextlib import ExitStack, closing
from pathlib import Path

from zerobit.common.devices import is_accelerator_requested, resolve_device, use_device
from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit_service.catalog.backend import LocalBackend
from zerobit_service.catalog.engine import CatalogEngine
from zerobit_service.catalog.executor import CatalogExecutor
from zerobit_service.contract.request import OperationRequest
from zerobit_service.file_operations import FileOperations
from zerobit_service.runtime.worker import WorkerProcess
from zerobit_service.store.storage import CatalogStorage, check_catalog_file
from zerobit_service.transfer.backup import restore_catalog


class Catalog(FileOperations):
    """A thread-safe catalog in this process. A write is durable when its method returns."""

    def __init__(self, engine: CatalogExecutor, resources: ExitStack) -> None:
        self._engine = engine
        self._resources = resources
        self._device = engine.device

    @classmethod
    def open(
        cls,
        directory: str | Path | None = None,
        model: Model | str | Path | None = None,
        *,
        database_url: str | None = None,
        ray_address: str | None = None,
        shards: int | None = None,
        keep_features: bool = True,
        concurrent: bool = True,
        learn: bool = True,
        migration_backup: bool = True,
        device: str | None = None,
    ) -> Catalog:
        """Open the catalog in `directory` or at the PostgreSQL `database_url`. Only a new catalog needs `model`.

        `concurrent=False` declares that only one thread will use the catalog, which speeds up large imports.
        It also disables background learning, as `learn=False` does; `learn()` can still be called.
        A catalog of an earlier format is migrated, after a backup into `directory` unless `migration_backup=False`.
        `device` is where its networks run, as for `zerobit.use_device`. The default is that setting, or ZEROBIT_DEVICE.
        """
        model = Model.load(model) if isinstance(model, str | Path) else model
        if model is None:
            check_catalog_file(directory, database_url)
        with use_device(device), ExitStack() as resources:
            if concurrent:
                check_device()
            storage = CatalogStorage(directory, database_url, resources, "concurrent" if concurrent else "exclusive")
            storage.prepare_catalog(model, migration_backup)
            if ray_address:
                from zerobit_service.catalog.ray_backend import RayBackend

                backend: LocalBackend = resources.enter_context(
                    closing(RayBackend(storage.index_directory, ray_address, shards))
                )
            else:
                backend = LocalBackend(
                    storage.index_directory, precompile_kernels=concurrent, is_shared=storage.database.is_shared
                )
            engine = CatalogEngine(storage, backend, resources, keep_features, concurrent, learn)
            return cls(engine, resources.pop_all())

    @staticmethod
    def restore(
        backup: str | Path,
        directory: str | Path | None = None,
        *,
        database_url: str | None = None,
        overwrite: bool = False,
    ) -> None:
        """Create a catalog from the file `backup`. An existing catalog is replaced only with `overwrite`."""
        restore_catalog(Path(backup), directory, database_url, overwrite)

    def _execute_request[Response](self, request: OperationRequest[Response]) -> Response:
        return self._engine.execute_request(request)

    @property
    def model(self) -> Model:
        return self._engine.get_current_model()

    def close(self) -> None:
        """Release all resources. Running jobs are cancelled without changing the catalog."""
        self._resources.close()


def get_engine(catalog: Catalog) -> CatalogEngine:
    if not isinstance(catalog._engine, CatalogEngine):
        raise InvalidInput("This catalog belongs to a workspace. Serve the workspace, with the `catalog` setting.")
    return catalog._engine


def check_device() -> None:
    """Raise InvalidInput if the requested accelerator is unavailable, so that a server fails at start-up."""
    if is_accelerator_requested():
        with closing(WorkerProcess()) as worker:
            worker.call(resolve_device)
