"""Parses the text of a cell: missing values, booleans, vectors, and numbers with a decimal point or decimal comma."""

import ast
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import orjson

# The tokens are case-folded.
MISSING_VALUE_TOKENS = frozenset(
    {"", "?", "-", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "#n/a", "nan", "null", "unknown"}
)
BOOLEANS_BY_TOKEN = {"yes": True, "true": True, "y": True, "no": False, "false": False, "n": False}
CHECK_MARK_TOKENS = frozenset({"1", "x", "yes", "y", "true", "\N{CHECK MARK}", "\N{HEAVY CHECK MARK}"})

# Thousands separators that are valid with either decimal mark.
_GROUPING_CHARACTERS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_STRING_LITERAL_REGEX = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


def _compile_number_pattern(decimal_mark: str, thousands_separator: str) -> re.Pattern[str]:
    """A pattern for a number with an optional sign, digit grouping, exponent and percent sign."""
    integer_part = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands_separator}{_GROUPING_CHARACTERS}][0-9]{{3}})+)"
    mantissa = rf"(?:{integer_part}(?:[{decimal_mark}][0-9]*)?|[{decimal_mark}][0-9]+)"
    return re.compile(rf"[-+\N{{MINUS SIGN}}]?{mantissa}(?:[eE][-+]?[0-9]+)?(?:\s?%)?")


_NUMBER_PATTERNS_BY_MARK = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}
# `str.translate` tables that convert a number to the syntax of `float`.
_FLOAT_TRANSLATIONS_BY_MARK = {
    mark: str.maketrans({**dict.fromkeys(f"{_GROUPING_CHARACTERS}%{separator}"), mark: ".", "\N{MINUS SIGN}": "-"})
    for mark, separator in ((".", ","), (",", "."))
}
_VECTOR_PREFIX_PATTERN = re.compile(
    r"(array\(|tensor\()?[\[{]+\s*-?\.?\d[\d.eE+-]*[\s,\]}]|(-?\d*\.\d[\deE+-]*[\s,;|]+){2}-?\d*\.\d"
)


def list_valid_decimal_marks(cell: str) -> list[str]:
    """The decimal marks ("." and ",") with which `cell` parses as a number. Empty if it is not a number."""
    return [mark for mark, pattern in _NUMBER_PATTERNS_BY_MARK.items() if pattern.fullmatch(cell)]


def is_vector(cell: str) -> bool:
    """Whether `cell` starts like a Python, numpy, torch, JSON or PostgreSQL vector, or with 3 delimited decimals."""
    return bool(_VECTOR_PREFIX_PATTERN.match(cell[:200]))


def find_unambiguous_decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks of the cells that parse with only one decimal mark, as "0,5" does and "1,234" does not."""
    return {marks[0] for cell in cells if len(marks := list_valid_decimal_marks(cell)) == 1}


def infer_decimal_marks(column_cells: Iterable[str], other_cells: Iterable[str], separator: str | None) -> set[str]:
    """The decimal marks that `column_cells` use. Two marks mean that the column is ambiguous.

    `other_cells`, from the table's other columns, never determine the mark. If `separator` is ";", they can make a
    decimal point ambiguous.
    """
    unique_cells = set(column_cells)
    marks = find_unambiguous_decimal_marks(unique_cells)
    if marks or separator != ";":
        return marks
    if not any("." in cell for cell in unique_cells):
        return {","}
    return {".", *find_unambiguous_decimal_marks(other_cells)}


def parse_number(cell: str, column_marks: set[str]) -> float:
    """The value of `cell`, with its column's decimal marks resolving ambiguity. Raises ValueError with the cause."""
    marks = list_valid_decimal_marks(cell)
    if not marks:
        raise ValueError(f"expected a number, got {cell[:40]!r}" if cell else "expected a number, got an empty cell")
    if len(marks) == 2 and ("," in cell or "." in cell):
        if column_marks:
            marks = list(column_marks)
        elif "." in cell:
            marks = ["."]
        if len(marks) == 2:
            raise ValueError(
                f"{cell!r} could have a decimal mark or a thousands separator. "
                "Write numbers with a decimal point and no separator"
            )
    value = float(cell.translate(_FLOAT_TRANSLATIONS_BY_MARK[marks[0]]))
    if math.isinf(value):
        raise ValueError(f"{cell[:40]!r} is too large for float64")
    return value / 100 if cell.endswith("%") else value


def parse_container(cell: str) -> Any:
    """Parse JSON, or a list of strings as Python or numpy prints it. None if `cell` is neither."""
    with suppress(ValueError):
        return orjson.loads(cell)
    with suppress(ValueError, SyntaxError):
        if re.fullmatch(rf"\[(?:(?:{_STRING_LITERAL_REGEX}),?\s*)+\]", cell):
            return list(map(ast.literal_eval, re.findall(_STRING_LITERAL_REGEX, cell)))
    return None
