"""Reads a table in which a person has entered the classes of stored items."""

from collections.abc import Collection
from pathlib import Path

from zerobit.common.names import format_name_list, match_spellings, normalize_name
from zerobit.common.output_files import unescape_spreadsheet_formula
from zerobit.errors import InvalidInput
from zerobit.io.column_names import ID_COLUMN_NAMES, LABEL_COLUMN_NAMES
from zerobit.io.column_values import read_text_column
from zerobit.io.label_cells import NO_CLASS_CELL, list_cell_names, parse_label_cells
from zerobit.io.table_files import open_table

NO_CLASS_LABELS = (NO_CLASS_CELL, "none")  # unless a class has that name


def read_label_sheet(
    path: Path, class_names: Collection[str], multi_label: bool = False
) -> tuple[dict[str, list[str]], int]:
    """Return each id's classes, of which there may be none, and the number of rows whose class is empty.

    Classes are matched to `class_names` ignoring case, spacing and underscores. Other columns are ignored.
    """
    table = open_table(path, "metadata", (*ID_COLUMN_NAMES, *LABEL_COLUMN_NAMES))
    id_column, label_column = table.find_column(*ID_COLUMN_NAMES), table.find_column(*LABEL_COLUMN_NAMES)
    if id_column is None or label_column is None:
        raise InvalidInput(f"{path} needs the columns 'id' and 'class', got {format_name_list(table.column_names)}.")
    ids, labels = read_text_column(table, id_column, required=True), read_text_column(table, label_column)
    if table.separator:
        ids, labels = (list(map(unescape_spreadsheet_formula, cells)) for cells in (ids, labels))
    cells = parse_label_cells([label if label.strip() else "" for label in labels], class_names, multi_label)
    labeled_rows = [row for row in zip(table.read_row_numbers(), ids, cells, strict=True) if row[2] != ""]
    written_names = list({name for cell in cells for name in list_cell_names(cell)})
    spellings = dict(zip(written_names, match_spellings(written_names, class_names), strict=True))
    classes_by_id: dict[str, list[str]] = {}
    for row_number, item_id, cell in labeled_rows:
        names = sorted({spellings[name] for name in list_cell_names(cell)})
        if len(names) > 1 and not multi_label:
            raise table.make_cell_error(row_number, label_column, "the catalog is not multi-label, so give one class")
        if unknown_names := [name for name in names if name not in class_names]:
            if len(names) > 1 or normalize_name(names[0]) not in NO_CLASS_LABELS:
                cause = f"there is no class named {unknown_names[0]!r:.60}"
                advice = "Register it, or write (none) for an item of no class"
                raise table.make_cell_error(row_number, label_column, f"{cause}. {advice}")
            names = []
        if classes_by_id.setdefault(item_id, names) != names:
            raise table.make_cell_error(row_number, id_column, f"an earlier row gives {item_id!r:.60} another class")
    return classes_by_id, len(ids) - len(labeled_rows)
