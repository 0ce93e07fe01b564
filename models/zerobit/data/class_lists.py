"""Separates the names in a one-column class list from its comments, headings and bullets."""

import logging
import re

from zerobit.errors import InvalidInput
from zerobit.io.table import Table

log = logging.getLogger(__name__)

_COMMENT_PATTERN = re.compile(r"#+(\s|$)")
_UNDERLINE_PATTERN = re.compile(r"={3,}|-{3,}")
_BULLET_PATTERN = re.compile(r"^[-*•]\s+")


def select_class_names(table: Table, lines_by_row: dict[int, str]) -> dict[int, str]:
    """Return the names among the stripped `lines_by_row`, by row number."""
    names = {row: line for row, line in lines_by_row.items() if not _COMMENT_PATTERN.match(line)}
    if table.separator is not None and table.header_row is None:  # text that a person may have formatted
        names = _strip_bullets({row: line for row, line in names.items() if not _is_heading(lines_by_row, row)})
    if not names:
        raise InvalidInput(f"{table.path} names no class: it has only comments and headings.")
    for row in sorted(lines_by_row.keys() - names.keys()):
        log.info("Left out the comment or heading in row %d of %s.", row, table.path)
    return names


def _is_heading(lines_by_row: dict[int, str], row: int) -> bool:
    """Whether the line ends with a colon, is an underline, or is the first line and has one."""
    is_underlined = _UNDERLINE_PATTERN.fullmatch(lines_by_row.get(row + 1, "")) and row == min(lines_by_row)
    return bool(lines_by_row[row].endswith(":") or _UNDERLINE_PATTERN.fullmatch(lines_by_row[row]) or is_underlined)


def _strip_bullets(lines_by_row: dict[int, str]) -> dict[int, str]:
    """If most lines have a bullet, return only those, without it. The others are then headings."""
    names = {row: _BULLET_PATTERN.sub("", line) for row, line in lines_by_row.items() if _BULLET_PATTERN.match(line)}
    return names if 2 * len(names) > len(lines_by_row) else lines_by_row
