"""Handles the HTTP requests that list, create and delete a workspace's catalogs."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fastapi import Request, Response

from zerobit.errors import InvalidInput
from zerobit_service.api import bodies, parsing
from zerobit_service.api.access import API_KEY_SCOPE_KEY
from zerobit_service.api.admission import MAX_SMALL_BODY_BYTES, AdmissionLimiter
from zerobit_service.api.catalog_routing import CATALOG_SCOPE_KEY
from zerobit_service.api.dispatcher import RequestDispatcher, make_json_response
from zerobit_service.api.parsing import RequestType
from zerobit_service.contract.request import FILE_MEDIA_TYPE
from zerobit_service.contract.workspace import CreateCatalog, ListCatalogs
from zerobit_service.errors import TooLarge
from zerobit_service.workspace.facade import Workspace, get_manager


class WorkspaceDispatcher:
    """Runs these requests on the threads of `dispatcher`, within its limits."""

    def __init__(self, workspace: Workspace, dispatcher: RequestDispatcher) -> None:
        self._workspace = workspace
        self._dispatcher = dispatcher

    async def handle_request(self, request_type: RequestType, http_request: Request) -> Response:
        if http_request.scope["query_string"]:
            raise InvalidInput("This request takes no query string.")
        name = http_request.scope.get(CATALOG_SCOPE_KEY)
        limiter = self._dispatcher.get_limiter(name)
        with ExitStack() as exit_stack:
            options = {} if name is None else {"name": name}
            if request_type is CreateCatalog:
                options |= await self._read_creation_options(http_request, limiter, exit_stack)

            def compute_response() -> Response:
                result: Any = getattr(self._workspace, request_type.operation_name)(**options)
                if request_type is ListCatalogs:
                    key = http_request.scope[API_KEY_SCOPE_KEY]
                    result["catalogs"] = [entry for entry in result["catalogs"] if key.can_use_catalog(entry["name"])]
                return make_json_response(result)

            with limiter.hold_capacity(requests=1, writes=request_type.is_write(), transfers="file" in options):
                return await self._dispatcher.run_in_thread(compute_response, http_request, cancel_on_disconnect=False)

    async def _read_creation_options(
        self, http_request: Request, limiter: AdmissionLimiter, exit_stack: ExitStack
    ) -> parsing.RequestOptions:
        """Return the options in a JSON body, or `file` for an upload. curl declares neither type by default."""
        media_type = http_request.headers.get("content-type", "")
        if media_type.startswith("application/json"):
            content = await bodies.read_body(http_request, limiter, exit_stack)
        else:
            exit_stack.enter_context(limiter.hold_capacity(files=1))
            scratch_directory = get_manager(self._workspace).registry.scratch_directory
            path = Path(exit_stack.enter_context(tempfile.TemporaryDirectory(dir=scratch_directory)), "file")
            await bodies.save_body(http_request, path, self._dispatcher.max_upload_bytes)
            with path.open("rb") as file:
                content = file.read(MAX_SMALL_BODY_BYTES + 1)
            if media_type == FILE_MEDIA_TYPE or b"\0" in content:  # unlike JSON, a model or a backup has NUL bytes
                return {"file": path}
        if len(content) > MAX_SMALL_BODY_BYTES:
            raise TooLarge("The body is too large for a catalog's options. Send a file as application/octet-stream.")
        return parsing.parse_json_body(CreateCatalog, content)
