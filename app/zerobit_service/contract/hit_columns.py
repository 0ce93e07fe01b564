"""The columnar result of a batch of searches, and its conversion from the other forms."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np

from zerobit_service.contract import fields

# Each column's dtype, and its value where a query has fewer than `k` hits.
_COLUMN_TYPES = {"ids": (object, None), "scores": (np.float32, np.nan), "distances": (np.int16, -1)}


class HitColumns(TypedDict):
    """`(queries, k)` columns. A missing hit has a null id, and a null (in Python, NaN) score or the distance -1."""

    ids: Annotated[np.ndarray, fields.make_list_schema(list[str | None])]
    scores: NotRequired[Annotated[np.ndarray, fields.make_list_schema(list[float | None])]]
    distances: NotRequired[Annotated[np.ndarray, fields.make_list_schema(list[int])]]


def create_empty_hit_columns(query_count: int, k: int, has_scores: bool) -> HitColumns:
    names = "ids", "scores" if has_scores else "distances"
    columns: Any = {name: np.full((query_count, k), _COLUMN_TYPES[name][1], _COLUMN_TYPES[name][0]) for name in names}
    return columns


def parse_hit_columns(document: Mapping[str, Any], k: int) -> HitColumns:
    """Convert the nested lists of a JSON response to arrays."""
    columns: Any = {name: np.array(rows, _COLUMN_TYPES[name][0]).reshape(-1, k) for name, rows in document.items()}
    return columns


def convert_hits_to_columns(results: Sequence[Mapping[str, Any]], k: int, has_scores: bool) -> HitColumns:
    """Convert the `results` of `search_batch`."""
    columns: Any = create_empty_hit_columns(len(results), k, has_scores)
    for row, result in enumerate(results):
        for name, column in columns.items():
            values = [hit[name.removesuffix("s")] for hit in result["hits"]]
            column[row, : len(values)] = np.array(values, column.dtype)
    return columns
