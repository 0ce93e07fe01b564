"""The blocking HTTP client, which has the same methods, responses and errors as a Catalog."""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import orjson

from zerobit.errors import ZerobitError
from zerobit.model import Model
from zerobit_service.client import exchange
from zerobit_service.client.messages import build_message
from zerobit_service.contract.maintenance import DownloadRequest, Import, ModelFile, SwapModel
from zerobit_service.contract.request import JobRequest, OperationRequest
from zerobit_service.contract.workspace import CreateCatalog, WorkspaceMethods
from zerobit_service.file_operations import FileOperations

PROGRESS_POLL_INTERVAL_SECONDS = 1  # not tuned


class Client(FileOperations, WorkspaceMethods):
    """A client for a running service, with the same methods, responses and errors as a `Catalog`.

    Large batches are split into several requests, each of which is atomic. An upsert is validated in full before its
    first request is sent. It also has the methods of a `Workspace` that list, create and delete catalogs.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        catalog: str | None = None,
        timeout: float = 120,
        retries: int = 3,
    ) -> None:
        """Connect to the service at `url`. `timeout` is in seconds, and does not apply to long-running operations.

        `catalog` names the workspace's catalog that the methods act on.
        A request that gets 502, 503 or 504, or a write whose connection breaks, is retried up to `retries` times.
        """
        self._send_options = exchange.create_send_options(url, retries, catalog)
        self._http_client = httpx.Client(**exchange.build_client_options(api_key, timeout))

    def close(self) -> None:
        """Close the connections to the service."""
        self._http_client.close()

    @property
    def model(self) -> Model:
        """The service's current model, downloaded on each access."""
        return Model.from_bytes(self._execute_request(ModelFile()))

    def _execute_request[Response](self, request: OperationRequest[Response]) -> Response:
        if isinstance(request, JobRequest):
            return self._execute_job(request)
        if isinstance(request, CreateCatalog) and request.file is not None:
            upload = request.file.to_bytes() if isinstance(request.file, Model) else Path(request.file)
            steps = exchange.send_with_retries(build_message(request, upload), True, self._send_options)
            return orjson.loads(self._run_exchange(steps))
        return self._run_exchange(exchange.execute_request(request, self._send_options))

    def _execute_job(self, request: JobRequest[Any]) -> Any:
        with ExitStack() as exit_stack:
            upload: bytes | Path | None = None
            if isinstance(request, SwapModel):
                upload = request.load_model().to_bytes()
            elif isinstance(request, Import):
                directory = exit_stack.enter_context(tempfile.TemporaryDirectory())
                upload = _write_import_as_parquet(request, Path(directory, "items"))
            exit_stack.enter_context(self._forward_progress(request))
            steps = exchange.send_with_retries(
                build_message(request, upload), True, self._send_options, request.is_write()
            )
            if not isinstance(request, DownloadRequest):
                return orjson.loads(self._run_exchange(steps))
            self._run_exchange(steps, exit_stack.enter_context(request.path.open("wb")).write)
            return None

    @contextmanager
    def _forward_progress(self, request: JobRequest[Any]) -> Iterator[None]:
        """Poll the newest running job of the same operation, and pass its progress to `request.progress`."""
        finished = threading.Event()
        progress = request.progress

        def poll_progress() -> None:
            while progress and not finished.wait(PROGRESS_POLL_INTERVAL_SECONDS):
                with suppress(ZerobitError, StopIteration):
                    running_jobs = (job for job in self.list_jobs()["jobs"] if job["state"] == "running")
                    job = next(job for job in running_jobs if job["kind"] == request.operation_name)
                    progress(job["stage"], job["progress"])

        polling_thread = threading.Thread(target=poll_progress, daemon=True)
        polling_thread.start()
        try:
            yield
        finally:
            finished.set()
            polling_thread.join()

    def _run_exchange(self, steps: exchange.ExchangeSteps, write_chunk: Callable[[bytes], Any] | None = None) -> Any:
        """Perform the I/O of `steps`, and return its result. `write_chunk` receives a successful response's body."""
        outcome: Any = None
        while True:
            try:
                step = steps.send(outcome)
                if isinstance(step, dict):
                    outcome = self._send_request(step, write_chunk)
                else:
                    time.sleep(step)
            except StopIteration as stop:
                return stop.value
            except httpx.TransportError as error:
                outcome = error

    def _send_request(
        self, options: dict[str, Any], write_chunk: Callable[[bytes], Any] | None
    ) -> tuple[httpx.Response, bytes]:
        content = options.get("content")
        if isinstance(content, Path):
            with content.open("rb") as file:
                return self._send_request(options | {"content": file}, write_chunk)
        with self._http_client.stream(**options) as response:
            if not (write_chunk and response.is_success):
                return response, response.read()
            for chunk in response.iter_bytes():
                write_chunk(chunk)
            return response, b""


def _write_import_as_parquet(request: Import, path: Path) -> Path:
    """Write the items of `request.source` to `path` in the export format, which the import route accepts."""
    from zerobit_service.transfer import parquet

    source = request.source
    header = parquet.build_header(source.model, source.model_digest, source.is_export, source.has_default_ids)
    parquet.write_tables(
        path,
        header,
        map(parquet.convert_items_to_table, source.iter_batches_with_progress("Reading", request.progress)),
    )
    return path
