"""Brute-force reference implementations of Hamming search and metadata filters."""

import operator

import numpy as np

COMPARISON_FUNCTIONS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def compute_reference_distances(codes, query):
    """Return the `(rows,)` int64 Hamming distances from `query` to the `(rows, code_bytes)` uint8 `codes`."""
    return np.unpackbits(codes ^ query, axis=1).sum(axis=1, dtype=np.int64)


def find_nearest_codes(codes, query, k, radius=None, allowed=None):
    """Return the `k` nearest `(distance, row)` pairs within `radius` and the mask `allowed`, ties in row order."""
    distances = compute_reference_distances(codes, query)
    is_candidate = np.ones(len(codes), bool) if allowed is None else allowed.copy()
    if radius is not None:
        is_candidate &= distances <= radius
    rows = np.flatnonzero(is_candidate)
    return [(int(distances[row]), int(row)) for row in rows[np.argsort(distances[rows], kind="stable")][:k]]


def _evaluate_operator(value, operator_name, operand):
    if operator_name in COMPARISON_FUNCTIONS:
        return type(value) in (int, float) and COMPARISON_FUNCTIONS[operator_name](value, operand)
    options = operand if operator_name == "$in" else [operand]
    return any(value == option and isinstance(value, bool) == isinstance(option, bool) for option in options)


def _matches_condition(field_value, condition):
    """Return whether `field_value`, or one of its elements if it is a list, satisfies every operator."""
    values = field_value if isinstance(field_value, list) else [field_value]
    operands = condition if isinstance(condition, dict) else {"$eq": condition}
    return any(all(_evaluate_operator(value, name, operand) for name, operand in operands.items()) for value in values)


def matches_filter(metadata, spec):
    for key, operand in spec.items():
        if key == "$not":
            is_match = not matches_filter(metadata, operand)
        elif key == "$and":
            is_match = all(matches_filter(metadata, clause) for clause in operand)
        elif key == "$or":
            is_match = any(matches_filter(metadata, clause) for clause in operand)
        else:
            is_match = _matches_condition(metadata.get(key), operand)
        if not is_match:
            return False
    return True
