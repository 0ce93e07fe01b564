"""The asyncio HTTP client."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Self

import httpx

from zerobit.model import Model
from zerobit_service.client import exchange
from zerobit_service.client.client import Client
from zerobit_service.contract.operations import OperationMethods
from zerobit_service.contract.request import AsyncMarker, JobRequest, OperationRequest
from zerobit_service.contract.workspace import CreateCatalog, WorkspaceMethods


def _make_threaded_method[**Options, Response](
    method: Callable[Concatenate[Client, Options], Response],
) -> Callable[Concatenate[AsyncClient, Options], Coroutine[Any, Any, Response]]:
    """Return an async method that runs the blocking `method` in a thread."""

    async def call_in_thread(self: AsyncClient, /, *args: Options.args, **options: Options.kwargs) -> Response:
        return await asyncio.to_thread(method, self._blocking_client, *args, **options)

    functools.update_wrapper(call_in_thread, method)
    return call_in_thread


class AsyncClient(OperationMethods, WorkspaceMethods, AsyncMarker):
    """A `Client` whose methods are coroutines. Jobs, file operations and training run in a thread."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        catalog: str | None = None,
        timeout: float = 120,
        retries: int = 3,
    ) -> None:
        self._blocking_client = Client(url, api_key, catalog=catalog, timeout=timeout, retries=retries)
        self._http_client = httpx.AsyncClient(**exchange.build_client_options(api_key, timeout))

    import_file = _make_threaded_method(Client.import_file)
    export = _make_threaded_method(Client.export)
    backup = _make_threaded_method(Client.backup)
    retrain = _make_threaded_method(Client.retrain)

    @property
    def model(self) -> Coroutine[Any, Any, Model]:
        """The service's current model, downloaded on each access: `await client.model`."""
        return asyncio.to_thread(self._get_current_model)

    def _get_current_model(self) -> Model:
        return self._blocking_client.model

    async def _execute_request[Response](self, request: OperationRequest[Response]) -> Response:
        if isinstance(request, JobRequest | CreateCatalog):
            return await asyncio.to_thread(self._blocking_client._execute_request, request)
        steps = exchange.execute_request(request, self._blocking_client._send_options)
        outcome: Any = None
        while True:
            try:
                step = steps.send(outcome)
                if isinstance(step, dict):
                    response = await self._http_client.request(**step)
                    outcome = response, response.content
                else:
                    await asyncio.sleep(step)
            except StopIteration as stop:
                return stop.value
            except httpx.TransportError as error:
                outcome = error

    async def close(self) -> None:
        self._blocking_client.close()
        await self._http_client.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()
