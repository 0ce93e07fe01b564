"""Parses the filter language into a tree of FilterNode and enforces its limits. The index evaluates the tree."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np

from zerobit.common.arrays import as_list
from zerobit.errors import InvalidInput
from zerobit_service.contract import fields, limits
from zerobit_service.contract.values import as_name, validate_names

ID_FIELD = "$id"
CLASS_FIELD = "$class"  # the confirmed class
PREDICTED_CLASS_FIELD = "$predicted"
LABEL_FIELD = "$label"  # the confirmed class, or else the predicted one
NO_CLASS_FIELD = "$none"  # whether the item is confirmed as belonging to no class
PROBABILITY_FIELD = "$probability"
NOVELTY_FIELD = "$novelty"
ACCEPTED_FIELD = "$accepted"
CLASS_NAME_FIELDS = (CLASS_FIELD, PREDICTED_CLASS_FIELD, LABEL_FIELD)
PREDICTION_FILTER_FIELDS = (LABEL_FIELD, PREDICTED_CLASS_FIELD, PROBABILITY_FIELD, NOVELTY_FIELD, ACCEPTED_FIELD)
RANGE_OPERATORS = ("$gt", "$gte", "$lt", "$lte")
MATCH_OPERATORS = ("$eq", "$ne", "$in", "$nin", "$exists")
_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")
_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class FilterNode(NamedTuple):
    """A hashable node of a parsed filter. The content of `operands` depends on `operator`:

    - `$and`, `$or`, `$not`: child nodes. `field` is None.
    - `$in`: tokens from `encode_filter_token`.
    - `$contains`: one substring of the id.
    - `$exists`: nothing.
    - `$range`, `$during`: (range operator, bound) pairs, with numbers and microsecond timestamps respectively.
    """

    operator: str
    operands: tuple[Any, ...]
    field: str | None = None

    def has_prediction_field(self) -> bool:
        if self.field is None:
            return any(child.has_prediction_field() for child in self.operands)
        return self.field in PREDICTION_FILTER_FIELDS


def encode_filter_token(value: str | float | bool | None) -> str:
    """Return a canonical token for a JSON scalar: 1 and 1.0 share a token, which differs from true and "1"."""
    if isinstance(value, str):
        return '"' + value
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def parse_timestamp_microseconds(value: Any) -> int | None:
    """Return an ISO date or time as microseconds since the Unix epoch, or None for any other value.

    A date means its midnight, and the default time zone is UTC.
    """
    if isinstance(value, str) and _ISO_DATE_PATTERN.match(value):
        with suppress(ValueError):
            timestamp = datetime.fromisoformat(value)
            return (timestamp.replace(tzinfo=timestamp.tzinfo or UTC) - _UNIX_EPOCH) // timedelta(microseconds=1)
    return None


def parse_filter(spec: Any) -> FilterNode:
    return _FilterParser().parse_conjunction(spec, 1)


@dataclass(kw_only=True)
class FilterOptions:
    """Mixin for requests that accept a filter."""

    filter: fields.FilterSpec | None = None

    def validate_filter(self) -> None:
        """Set `parsed_filter` for a read, where an absent or empty filter selects all items and yields None."""
        is_unfiltered = self.filter is None or (isinstance(self.filter, Mapping) and not self.filter)
        self.parsed_filter = None if is_unfiltered else parse_filter(self.filter)


def _as_json_scalar(value: Any, field: str) -> Any:
    """Convert a numpy scalar or a date to a JSON scalar, and validate it as an operand for `field`."""
    value = value.astype("datetime64[us]") if isinstance(value, np.datetime64) else value
    value = value.item() if isinstance(value, np.generic) else value
    value = value.isoformat() if isinstance(value, date) else value
    if not isinstance(value, str | int | float | None):
        raise InvalidInput(
            f"The filter on {field!r} needs text, a number, a boolean or null, got a {type(value).__name__}. "
            'For one of several values, use {"$in": [...]}.'
        )
    is_non_finite = isinstance(value, float) and not math.isfinite(value)
    exceeds_64_bits = isinstance(value, int) and not -(2**63) <= value < 2**64
    if is_non_finite or exceeds_64_bits:
        raise InvalidInput(f"The filter on {field!r} needs finite numbers, and integers of at most 64 bits.")
    return value


class _FilterParser:
    """A recursive descent parser for one filter, which counts its conditions, values and fields."""

    def __init__(self) -> None:
        self.condition_count = self.value_count = 0
        self.field_names: set[str] = set()

    def count_toward_limits(self, conditions: int = 0, values: int = 0) -> None:
        self.condition_count += conditions
        self.value_count += values
        if self.condition_count > limits.MAX_FILTER_CONDITIONS or self.value_count > limits.MAX_FILTER_VALUES:
            raise InvalidInput(
                f"A filter may hold {limits.MAX_FILTER_CONDITIONS} conditions and {limits.MAX_FILTER_VALUES} values. "
                "Use $in for many values of one field, or split the request."
            )

    def parse_conjunction(self, spec: Any, depth: int) -> FilterNode:
        if depth > limits.MAX_FILTER_DEPTH:
            raise InvalidInput(f"A filter may nest {limits.MAX_FILTER_DEPTH} deep. Flatten it.")
        if not isinstance(spec, Mapping) or not spec:
            raise InvalidInput('A filter must be an object with at least one condition, such as {"colour": "red"}.')
        self.count_toward_limits(conditions=len(spec))
        if not all(isinstance(key, str) for key in spec):
            raise InvalidInput("The field names in a filter must be strings.")
        return FilterNode("$and", tuple(self.parse_condition(key, value, depth) for key, value in spec.items()))

    def parse_condition(self, key: str, value: Any, depth: int) -> FilterNode:
        if key == "$not":
            return FilterNode(key, (self.parse_conjunction(value, depth + 1),))
        if key in ("$and", "$or"):
            if not isinstance(value, list | tuple) or not value:
                raise InvalidInput(f"{key} takes a list of at least one filter.")
            return FilterNode(key, tuple(self.parse_conjunction(child, depth + 1) for child in value))
        if key == ID_FIELD:
            substring = value.get("$contains") if isinstance(value, Mapping) and len(value) == 1 else None
            if not isinstance(substring, str):
                raise InvalidInput('$id takes a substring of an id, as in {"$contains": "2024"}.')
            validate_names([substring], "id substring")
            return FilterNode("$contains", (substring,), key)
        if key.startswith("$") and key not in (CLASS_FIELD, NO_CLASS_FIELD, *PREDICTION_FILTER_FIELDS):
            builtin_fields = ", ".join((CLASS_FIELD, NO_CLASS_FIELD, ID_FIELD, *PREDICTION_FILTER_FIELDS))
            raise InvalidInput(
                f"Unknown filter operator {key!r}. Expected a metadata field, {builtin_fields}, $and, $or or $not."
            )
        self.field_names.add(key)
        if len(self.field_names) > limits.MAX_FILTER_FIELDS:
            raise InvalidInput(f"A filter may name {limits.MAX_FILTER_FIELDS} different fields.")
        comparisons = value if isinstance(value, Mapping) else {"$eq": value}
        if not comparisons or not set(comparisons) <= {*MATCH_OPERATORS, *RANGE_OPERATORS}:
            raise InvalidInput(
                f"The filter on {key!r} takes a value, or any of {', '.join(MATCH_OPERATORS + RANGE_OPERATORS)}. "
                'Select a nested field with a dot, as in "camera.make".'
            )
        if key in (PROBABILITY_FIELD, NOVELTY_FIELD) and not set(comparisons) <= set(RANGE_OPERATORS):
            raise InvalidInput(f'{key} takes a range between 0 and 1, such as {{"$gte": 0.5}}.')
        if key in (NO_CLASS_FIELD, ACCEPTED_FIELD) and not isinstance(value, bool | np.bool_):
            raise InvalidInput(f"{key} takes true or false.")
        if key in CLASS_NAME_FIELDS and set(comparisons) & set(RANGE_OPERATORS):
            raise InvalidInput(f"{key} takes the name of a class, or $in with several.")
        nodes = [
            self.parse_match(key, operator, comparisons[operator])
            for operator in comparisons
            if operator in MATCH_OPERATORS
        ]
        bounds = tuple(
            (operator, _as_json_scalar(comparisons[operator], key))
            for operator in RANGE_OPERATORS
            if operator in comparisons
        )
        if bounds:
            nodes.append(self.parse_range(key, bounds))
        return FilterNode("$and", tuple(nodes))

    def parse_range(self, field: str, bounds: tuple[tuple[str, Any], ...]) -> FilterNode:
        if all(type(bound) in (int, float) for _, bound in bounds):
            return FilterNode("$range", bounds, field)
        time_bounds = tuple((operator, parse_timestamp_microseconds(bound)) for operator, bound in bounds)
        if field.startswith("$") or any(bound is None for _, bound in time_bounds):
            raise InvalidInput(f"The range on {field!r} needs numbers, or ISO dates or times such as 2024-01-31.")
        return FilterNode("$during", time_bounds, field)

    def parse_match(self, field: str, operator: str, operand: Any) -> FilterNode:
        if operator == "$exists":
            if not isinstance(operand, bool | np.bool_):
                raise InvalidInput(f"$exists on {field!r} takes true or false.")
            if field.startswith("$"):
                return self.parse_match(field, "$ne" if operand else "$eq", None)
            exists_node = FilterNode(operator, (), field)
            return exists_node if operand else FilterNode("$not", (exists_node,))
        if operator in ("$in", "$nin") and not (isinstance(operand, list | tuple) or getattr(operand, "shape", None)):
            raise InvalidInput(f"{operator} on {field!r} takes a list.")
        values = [operand] if operator in ("$eq", "$ne") else as_list(operand)
        self.count_toward_limits(values=len(values))
        if field in CLASS_NAME_FIELDS:
            values = [as_name(_as_json_scalar(value, field)) for value in values]
            validate_names([name for name in values if name is not None], f"class name in {field}")
        in_node = FilterNode(
            "$in", tuple(encode_filter_token(_as_json_scalar(value, field)) for value in values), field
        )
        return in_node if operator in ("$eq", "$in") else FilterNode("$not", (in_node,))
