"""Executes concurrent queries by feature vector as one batch, which costs far less than executing each of them."""

import asyncio
from contextlib import suppress
from dataclasses import fields
from functools import lru_cache
from typing import Any

import numpy as np

from zerobit.errors import ZerobitError
from zerobit_service.api import parsing
from zerobit_service.catalog.executor import CatalogExecutor
from zerobit_service.contract import queries

MAX_COALESCED_QUERIES = 16  # bounds how long a batch blocks the event loop; not tuned
OPTIONS_CACHE_SIZE = 64  # bounds memory; not tuned
BATCH_TYPE_BY_QUERY_TYPE: dict[type, Any] = {
    queries.Search: queries.SearchBatch,
    queries.Classify: queries.ClassifyBatch,
    queries.Encode: queries.EncodeBatch,
}


@lru_cache(OPTIONS_CACHE_SIZE)
def _parse_batch_options(query_type: Any, options_json: bytes) -> parsing.RequestOptions | None:
    """Return the options of the batch type, from a body whose vector is replaced by null.

    The result is shared, and is None unless the query is valid and lightweight.
    """
    with suppress(ZerobitError):
        options = parsing.parse_json_body(query_type, options_json)
        if options.pop("features") is None:
            query = query_type(np.zeros(1), **options)
            if query.is_lightweight():
                query.check_constraints()
                batch_fields = fields(BATCH_TYPE_BY_QUERY_TYPE[query_type])
                return {entry.name: options[entry.name] for entry in batch_fields if entry.name in options}
    return None


class QueryCoalescer:
    """The first query of a batch executes it, as soon as the event loop has no further query to add."""

    def __init__(self) -> None:
        self._followers_by_key: dict[tuple[Any, ...], list[tuple[np.ndarray, asyncio.Future[Any]]]] = {}

    async def execute_query(self, executor: CatalogExecutor, query_type: Any, content: bytes) -> Any:
        """Return the response to the JSON body `content`, or None if the caller must parse and execute it.

        That is so unless it is a lightweight query by vector. It is also so if `executor` would now block, or if the
        batch has failed, so that each query gets its own error.
        """
        if not (parts := parsing.split_vector_body(content)):
            return None
        vector_json, options_json = parts
        options = _parse_batch_options(query_type, options_json)
        if options is None or (vector := parsing.parse_vector(vector_json)) is None:
            return None
        key = executor, query_type, len(vector), options_json
        followers = self._followers_by_key.get(key)
        if followers is not None and len(followers) + 1 < MAX_COALESCED_QUERIES:
            followers.append((vector, future := asyncio.get_running_loop().create_future()))
            return await future
        followers = self._followers_by_key[key] = []
        responses = [None] * MAX_COALESCED_QUERIES
        try:
            await asyncio.sleep(0)  # the loop reads its sockets, and starts their requests in its next iteration
            follower_count = -1
            while follower_count < len(followers):
                follower_count = len(followers)
                await asyncio.sleep(0)
            if executor.can_answer_quickly():
                with suppress(ZerobitError):
                    features = np.array([vector, *(other for other, _ in followers)])
                    request = BATCH_TYPE_BY_QUERY_TYPE[query_type](features, **options)
                    request.check_constraints()
                    responses = executor.execute_request(request)["results"]
            return responses[0]
        finally:
            if self._followers_by_key.get(key) is followers:
                del self._followers_by_key[key]
            for (_, future), response in zip(followers, responses[1:], strict=False):
                if not future.cancelled():
                    future.set_result(response)
