"""Handles the HTTP request of an operation: admission, parsing, execution and the response."""

import asyncio
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit_service.api import bodies, idempotency, parsing
from zerobit_service.api.admission import MAX_SMALL_BODY_BYTES, AdmissionLimiter
from zerobit_service.api.catalog_routing import CATALOG_PARAMETER, CATALOG_SCOPE_KEY
from zerobit_service.api.coalescing import QueryCoalescer
from zerobit_service.api.parsing import RequestType
from zerobit_service.catalog.executor import CatalogExecutor
from zerobit_service.contract import limits
from zerobit_service.contract.maintenance import DownloadRequest, SwapModel
from zerobit_service.contract.queries import SingleInputRequest
from zerobit_service.contract.request import FILE_MEDIA_TYPE, JobRequest
from zerobit_service.contract.values import to_json
from zerobit_service.errors import Cancelled
from zerobit_service.runtime.actor import bind_actor
from zerobit_service.runtime.cancellation import CancellationToken
from zerobit_service.runtime.worker import WorkerProcess
from zerobit_service.settings import Settings

CANCELLATION_SCOPE_KEY = "zerobit.work"  # the ASGI scope key of a request's CancellationToken, while a thread runs it
CATALOG_CACHE_SIZE = 1_024  # executors and limiters hold no state of their own, so evicting one is harmless
DOWNLOAD_CHUNK_BYTES = 1 << 20  # bounds memory
DISCONNECT_WATCH_DELAY_SECONDS = 0.2  # most reads finish sooner, and so avoid the cost of a task; not tuned


def make_json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def can_run_in_background(request_type: RequestType) -> bool:
    """Whether the route accepts `?wait=false`."""
    return issubclass(request_type, JobRequest) and not issubclass(request_type, DownloadRequest)


class _TemporaryFileResponse(StreamingResponse):
    """Streams the file `path`, and closes `exit_stack` when the download completes or fails."""

    def __init__(self, path: Path, exit_stack: ExitStack) -> None:
        self._exit_stack = exit_stack
        file = exit_stack.enter_context(path.open("rb"))
        chunks = iter(lambda: file.read(DOWNLOAD_CHUNK_BYTES), b"")
        super().__init__(chunks, headers={"content-length": str(path.stat().st_size)}, media_type=FILE_MEDIA_TYPE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._exit_stack:
            await super().__call__(scope, receive, send)


class RequestDispatcher:
    """Executes lightweight queries on the event loop, and all other operations in a thread pool."""

    def __init__(self, get_executor: Callable[[Any], CatalogExecutor], settings: Settings) -> None:
        """`get_executor` receives the name of a workspace's catalog, or None if there is a single catalog."""
        self._get_executor = lru_cache(CATALOG_CACHE_SIZE)(get_executor)
        self.get_limiter = lru_cache(CATALOG_CACHE_SIZE)(AdmissionLimiter(settings.max_requests).limit_to_catalog)
        self._coalescer = QueryCoalescer()
        self._parser_process = WorkerProcess()
        self.max_upload_bytes = int(settings.max_upload_gib * 2**30)
        # One thread per admitted request, so that no request queues behind another.
        self._thread_pool = ThreadPoolExecutor(settings.max_requests, "zerobit-request")

    def close(self) -> None:
        self._parser_process.close()
        self._thread_pool.shutdown(wait=False)

    async def handle_request(self, request_type: RequestType, http_request: Request) -> Response:
        route = request_type.route
        catalog_name = http_request.scope.get(CATALOG_SCOPE_KEY)
        executor, limiter = self._get_executor(catalog_name), self.get_limiter(catalog_name)
        if catalog_name:
            http_request.path_params.pop(CATALOG_PARAMETER, None)
        query = dict(http_request.query_params) if http_request.scope["query_string"] else {}
        wait_option = query.pop("wait", "true") if can_run_in_background(request_type) else "true"
        if wait_option not in ("true", "false"):
            raise InvalidInput("Expected wait as true or false.")

        with ExitStack() as exit_stack:
            url_options = (
                parsing.parse_parameters(request_type, "path", http_request.path_params) if "{" in route.path else {}
            )
            if route.has_json_body:
                content = await bodies.read_body(http_request, limiter, exit_stack)
            else:
                content = b""
                url_options |= parsing.parse_parameters(request_type, "payload", query)
            file_path = None
            if route.body == FILE_MEDIA_TYPE or issubclass(request_type, DownloadRequest):
                exit_stack.enter_context(limiter.hold_capacity(files=1))
                if catalog_name:  # a missing catalog is reported before the upload
                    await self.run_in_thread(executor.get_sizes, http_request, cancel_on_disconnect=False)
                file_path = await self._prepare_transfer_file(request_type, http_request, executor, exit_stack)

            # Dispatching a lightweight query to a thread would cost as much as executing it.
            is_quick_query = (
                issubclass(request_type, SingleInputRequest)
                and len(content) <= MAX_SMALL_BODY_BYTES
                and not query
                and executor.can_answer_quickly()
            )
            if is_quick_query and (response := await self._coalescer.execute_query(executor, request_type, content)):
                return make_json_response(response)

            def parse_request() -> Any:
                options = url_options
                if route.has_json_body:
                    options = options | parsing.parse_body(request_type, content, query, self._parser_process)
                return _build_request(request_type, options, file_path, executor)

            # The catalog may have changed while the coalescer waited.
            request = parse_request() if is_quick_query and executor.can_answer_quickly() else None
            if request and request.is_lightweight():
                return make_json_response(executor.execute_request(request))

            loop = asyncio.get_running_loop()
            is_write = request_type.is_write()

            def compute_response() -> Response:
                key = idempotency.read_idempotency_key(http_request, query, file_path or content) if is_write else None
                if wait_option == "false":
                    job_status = executor.start_job(parse_request(), key, _detach_cleanup(exit_stack, loop))
                    return make_json_response(job_status, 202)
                result = executor.execute_request(request or parse_request(), key)
                if not route.response_media_type:
                    return make_json_response(result)
                if file_path is None:
                    return Response(result, media_type=route.response_media_type)
                # The file is complete before streaming starts, so a failure never yields a truncated download.
                return _TemporaryFileResponse(file_path, exit_stack.pop_all())

            with limiter.hold_capacity(requests=1, writes=is_write, transfers=file_path is not None):
                # A write continues after a disconnect, which may only be a client-side timeout.
                return await self.run_in_thread(compute_response, http_request, cancel_on_disconnect=not is_write)

    async def _prepare_transfer_file(
        self, request_type: RequestType, http_request: Request, executor: CatalogExecutor, exit_stack: ExitStack
    ) -> Path:
        """Return a temporary path that is valid until `exit_stack` closes. An uploaded body is saved to it."""
        directory = exit_stack.enter_context(tempfile.TemporaryDirectory(dir=executor.scratch_directory))
        file_path = Path(directory, "file")
        if request_type.route.body == FILE_MEDIA_TYPE:
            max_bytes = limits.MAX_MODEL_BYTES if request_type is SwapModel else self.max_upload_bytes
            await bodies.save_body(http_request, file_path, max_bytes)
        return file_path

    async def run_in_thread[Result](
        self, function: Callable[[], Result], http_request: Request, cancel_on_disconnect: bool
    ) -> Result:
        """Call `function` in the thread pool, as the current actor and under a new CancellationToken."""
        token = CancellationToken()
        http_request.scope[CANCELLATION_SCOPE_KEY] = token

        def run_with_token() -> Result:
            with token.activate():
                return function()

        async def watch_for_disconnect() -> None:
            while (await http_request.receive())["type"] != "http.disconnect":
                pass
            token.cancel(Cancelled("The client disconnected."))

        def start_watching() -> None:
            watch_handles.append(loop.create_task(watch_for_disconnect()))

        loop = asyncio.get_running_loop()
        watch_handles: list[asyncio.TimerHandle | asyncio.Task[None]] = []
        if cancel_on_disconnect:
            watch_handles.append(loop.call_later(DISCONNECT_WATCH_DELAY_SECONDS, start_watching))
        try:
            return await loop.run_in_executor(self._thread_pool, bind_actor(run_with_token))
        except asyncio.CancelledError:
            token.cancel(Cancelled("The server cancelled the request."))
            raise
        finally:
            del http_request.scope[CANCELLATION_SCOPE_KEY]
            for handle in watch_handles:
                handle.cancel()


def _build_request(
    request_type: RequestType, options: parsing.RequestOptions, file_path: Path | None, executor: CatalogExecutor
) -> Any:
    """Construct and check the request. An operation that transfers a file takes it as its first field."""
    args: list[Any] = []
    if file_path is not None:
        args.append(Model.from_bytes(file_path.read_bytes()) if request_type is SwapModel else file_path)
    request = request_type(*args, **options)
    request.check_constraints()
    _, _, dims = executor.get_sizes()
    request.check_size_limits(dims)
    return request


def _detach_cleanup(exit_stack: ExitStack, loop: asyncio.AbstractEventLoop) -> Callable[[], object]:
    """Move the resources of `exit_stack`, such as an upload, to a job that outlives its request.

    The returned function releases them on `loop`, because AdmissionLimiter is not thread-safe.
    """
    job_stack = exit_stack.pop_all()
    return lambda: job_stack.close() if loop.is_closed() else loop.call_soon_threadsafe(job_stack.close)
