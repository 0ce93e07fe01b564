"""Infers which columns of an item table hold the ids, inputs (features, texts or images), labels and metadata."""

import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zerobit.common.names import format_name_list, normalize_name
from zerobit.errors import InvalidInput
from zerobit.io.column_names import (
    ID_COLUMN_NAMES,
    LABEL_COLUMN_NAMES,
    NON_FEATURE_COLUMN_NAMES,
    PATH_COLUMN_NAMES,
    SPLIT_COLUMN_NAME,
    TEXT_COLUMN_NAME,
    VECTOR_COLUMN_NAMES,
    ColumnOptions,
)
from zerobit.io.column_roles import (
    find_index_columns,
    get_sample_cells,
    has_identifier_name,
    is_key_column,
    is_metadata_column,
    is_row_counter,
    resolve_column,
    resolve_columns,
)
from zerobit.io.column_values import get_vector_width, infer_column_kind
from zerobit.io.table import Table


@dataclass(frozen=True)
class FeatureInferenceConfig:
    """Thresholds that distinguish feature columns from numeric metadata. Heuristics; not tuned."""

    # Beside a text or image column, up to this many numeric values a row are metadata, and more are features.
    max_numeric_metadata_columns: int = 32
    # This many columns whose names differ only in a number (f0, f1, f2) are the components of one vector.
    min_series_columns: int = 3
    min_sentence_words: int = 4  # a column whose median cell has this many words may hold the items


FEATURE_INFERENCE = FeatureInferenceConfig()
_WORD_PATTERN = re.compile(r"[^\s\u3040-\u9fff]+|\S")  # Chinese and Japanese have no spaces, so each character counts


class ExpectedInput(NamedTuple):
    """The input that a model accepts. None means that it is inferred from the table."""

    takes_texts: bool | None = None
    dims: int | None = None
    feature_names: Sequence[str] = ()
    takes_images: bool | None = None


@dataclass(frozen=True)
class ItemColumnRoles:
    """Column indices by role. The items come from `text_columns`, `image_column` or `feature_columns`."""

    id_column: int | None
    has_explicit_ids: bool  # False if the ids are only row numbers
    text_columns: list[int]
    image_column: int | None
    feature_columns: list[int]
    has_vector_cells: bool  # each cell of `feature_columns` holds a vector
    label_column: int | None
    split_column: int | None
    metadata_columns: list[int]  # includes the label and split columns
    unusable_columns: list[int]


def infer_item_roles(table: Table, options: ColumnOptions, expected: ExpectedInput) -> ItemColumnRoles:
    """Assign a role to each column. Raises InvalidInput, naming the option to set, if the table is ambiguous."""
    all_columns = range(len(table.column_names))
    column_kinds = [infer_column_kind(table, column) for column in all_columns]
    index_columns = find_index_columns(table)
    text_selection = options.get("text_column")
    text_columns = resolve_columns(table, options, "text_column", TEXT_COLUMN_NAME)
    split_column = resolve_column(table, options, "split_column", SPLIT_COLUMN_NAME)
    label_column = _find_label_column(table, options, split_column, has_vectors="vector" in column_kinds)
    requested_id_column = resolve_column(table, options, "id_column")
    assigned_columns = (*text_columns, split_column, label_column, requested_id_column, *index_columns)
    unassigned_columns = [column for column in all_columns if column not in assigned_columns]
    is_headerless = table.separator is not None and table.header_row is None
    if is_headerless and column_kinds == ["text"]:
        text_columns = [0]
        unassigned_columns = []

    numeric_columns = [
        column
        for column in unassigned_columns
        if (
            column_kinds[column] == "number"
            or (is_headerless and column > 0)
            or (table.normalized_names[column][-1:].isdigit() and column_kinds[column] == "empty")
        )
        and table.normalized_names[column] not in NON_FEATURE_COLUMN_NAMES
    ]
    vector_columns = [column for column in unassigned_columns if column_kinds[column] == "vector"]
    max_metadata_count = 0 if expected.takes_texts is False else FEATURE_INFERENCE.max_numeric_metadata_columns
    has_features = bool(vector_columns) or len(numeric_columns) > max_metadata_count
    image_column = _find_image_column(table, options, expected, text_columns, vector_columns, numeric_columns)
    feature_columns: list[int] = []
    if image_column is not None:
        text_columns = []
    elif selection := options.get("feature_columns"):
        feature_columns = table.select_columns("feature_columns", selection)
    elif not text_columns or (has_features and not expected.takes_texts and not text_selection):
        if vector_columns:
            feature_columns = [_select_feature_column(table, vector_columns, VECTOR_COLUMN_NAMES, "vectors")]
        else:
            other_columns = [] if text_selection or text_columns else unassigned_columns
            feature_columns = _select_numeric_columns(table, numeric_columns, other_columns, expected)
    if feature_columns:
        text_columns = []
        if expected.feature_names and column_kinds[feature_columns[0]] != "vector" and not is_headerless:
            feature_columns = _order_feature_columns(table, feature_columns, expected.feature_names)

    non_input_columns = sorted(set(all_columns).difference(text_columns, feature_columns))
    if options.get("id_column"):
        id_column = requested_id_column
    else:
        id_candidates = [column for column in non_input_columns if column != label_column]
        id_column = _infer_id_column(table, id_candidates, has_texts=bool(text_columns))
    remaining_columns = [
        column
        for column in non_input_columns
        if column not in (id_column, image_column) and (table.column_names[column] or column_kinds[column] != "empty")
    ]
    metadata_columns = [
        column for column in remaining_columns if is_metadata_column(table, column) and column_kinds[column] != "vector"
    ]
    has_explicit_ids = id_column is not None and (
        id_column == requested_id_column or id_column not in index_columns or not is_row_counter(table, id_column)
    )
    return ItemColumnRoles(
        id_column=id_column,
        has_explicit_ids=has_explicit_ids,
        text_columns=text_columns,
        image_column=image_column,
        feature_columns=feature_columns,
        has_vector_cells=bool(feature_columns) and column_kinds[feature_columns[0]] == "vector",
        label_column=label_column,
        split_column=split_column,
        metadata_columns=metadata_columns,
        unusable_columns=sorted(set(remaining_columns) - set(metadata_columns)),
    )


def _has_sentences(table: Table, column: int) -> bool:
    cells = get_sample_cells(table, column) if infer_column_kind(table, column) == "text" else []
    word_counts = [len(_WORD_PATTERN.findall(cell)) for cell in cells if cell]
    return statistics.median(word_counts or [0]) >= FEATURE_INFERENCE.min_sentence_words


def _find_label_column(table: Table, options: ColumnOptions, split_column: int | None, has_vectors: bool) -> int | None:
    """By the option, a conventional name, the only ClassLabel column, or "y" beside a vector column, in that order."""
    candidate_names = list(LABEL_COLUMN_NAMES)
    declared_names = [name for name in table.label_columns if table.find_column(name) != split_column]
    if len(declared_names) == 1:
        candidate_names += declared_names
    if has_vectors:
        candidate_names.append("y")
    return resolve_column(table, options, "label_column", *candidate_names)


def _find_image_column(
    table: Table,
    options: ColumnOptions,
    expected: ExpectedInput,
    text_columns: list[int],
    vector_columns: list[int],
    numeric_columns: list[int],
) -> int | None:
    """The column of embedded images that are the items, or None if the items are features or texts."""
    image_columns = [column for column, name in enumerate(table.column_names) if name in table.image_readers]
    if selection := options.get("feature_columns"):
        columns = table.select_columns("feature_columns", selection)
        return columns[0] if len(columns) == 1 and columns[0] in image_columns else None
    if not image_columns or (text_columns and options.get("text_column")):
        return None
    if expected.takes_images is None:
        # A short vector or a few numbers beside an image are annotations, such as a bounding box or a size.
        widths = [get_vector_width(table, column) for column in vector_columns]
        series_columns = [column for column in numeric_columns if table.normalized_names[column][-1:].isdigit()]
        has_named_vector = any(table.normalized_names[column] in VECTOR_COLUMN_NAMES for column in vector_columns)
        if has_named_vector or max([len(series_columns), *widths]) > FEATURE_INFERENCE.max_numeric_metadata_columns:
            return None
    elif not expected.takes_images and (text_columns if expected.takes_texts else vector_columns or numeric_columns):
        return None
    return _select_feature_column(table, image_columns, ["image"], "images")


def _select_feature_column(table: Table, columns: list[int], names: Sequence[str], content: str) -> int:
    """The one of `columns` whose name comes first in `names`, or else the only one. `content` is for errors."""
    named_columns = _filter_columns_by_name(table, columns, names)
    if not named_columns and len(columns) > 1:
        raise InvalidInput(
            f"{table.path} has {content} in {table.format_columns(columns)}. Choose with the 'feature_columns' option."
        )
    return (named_columns or columns)[0]


def _filter_columns_by_name(table: Table, columns: list[int], names: Sequence[str]) -> list[int]:
    """The `columns` whose normalised name is in `names`, in the order of `names`."""
    return [column for name in names for column in columns if table.normalized_names[column] == name]


def _select_numeric_columns(
    table: Table, numeric_columns: list[int], other_columns: list[int], expected: ExpectedInput
) -> list[int]:
    """The columns that the model names, or the numeric ones but for ids, unless `other_columns` may hold the items."""
    names = table.normalized_names
    if expected.feature_names and set(map(normalize_name, expected.feature_names)) <= set(names):
        return table.select_columns("feature_columns", expected.feature_names)
    measurement_columns = [column for column in numeric_columns if not has_identifier_name(table, column)]
    if not measurement_columns:
        if not len(table.sample.row_numbers):
            raise InvalidInput(f"{table.path} holds no feature vectors or texts.")
        raise InvalidInput(
            f"{table.path} has no column of features or of texts, only {format_name_list(table.column_names, 8)}. "
            "Name one in the 'text_column' option or the 'feature_columns' option."
        )
    name_templates = {column: re.sub(r"\d+", "#", names[column]) for column in measurement_columns}
    template_counts = Counter(name_templates.values())
    series_columns = [
        column
        for column, template in name_templates.items()
        if "#" in template and template_counts[template] >= FEATURE_INFERENCE.min_series_columns
    ]
    is_few = not series_columns and len(measurement_columns) <= FEATURE_INFERENCE.max_numeric_metadata_columns
    may_have_texts = is_few and (expected.takes_texts or not expected.dims)
    if may_have_texts and (text_columns := [column for column in other_columns if _has_sentences(table, column)]):
        raise InvalidInput(
            f"{table.path} has texts in {table.format_columns(text_columns)}, and no column named 'text'. "
            "Name the items' columns in the 'text_column' option, or in the 'feature_columns' option."
        )
    if expected.dims:
        candidates = (series_columns, measurement_columns, numeric_columns)
        return next((columns for columns in candidates if len(columns) == expected.dims), measurement_columns)
    if len(measurement_columns) > len(series_columns) > len(measurement_columns) / 2:
        extra_columns = sorted(set(measurement_columns) - set(series_columns))
        raise InvalidInput(
            f"{table.path} has numbers in {table.format_columns(extra_columns)} "
            f"beside {table.format_columns(series_columns)}. "
            "Select the features with the 'feature_columns' option, as in "
            f"{table.column_names[series_columns[0]]}:{table.column_names[series_columns[-1]]}."
        )
    return measurement_columns


def _order_feature_columns(table: Table, feature_columns: list[int], feature_names: Sequence[str]) -> list[int]:
    """`feature_columns` in the order of a model's `feature_names`.

    Columns are matched by name or, failing that, by the rank of the integers in their names. If those integers are
    not unique, the table's order is kept.
    """
    columns_by_name = {table.normalized_names[column]: column for column in feature_columns}
    expected_names = list(map(normalize_name, feature_names))
    if columns_by_name.keys() >= set(expected_names):
        return [columns_by_name[name] for name in expected_names]
    if columns_by_name.keys() & set(expected_names) and not all(name.isdecimal() for name in columns_by_name):
        missing_names = [name for name in feature_names if normalize_name(name) not in columns_by_name]
        raise InvalidInput(
            f"{table.path} lacks {format_name_list(missing_names)}, of the features that the model was trained on."
        )
    table_numbers, model_numbers = (
        [tuple(map(int, re.findall(r"\d+", name))) for name in names] for names in (columns_by_name, expected_names)
    )
    if not len(set(table_numbers)) == len(set(model_numbers)) == len(feature_columns) == len(feature_names):
        return feature_columns
    table_numbers_by_model = dict(zip(sorted(model_numbers), sorted(table_numbers), strict=True))
    columns_by_numbers = dict(zip(table_numbers, feature_columns, strict=True))
    return [columns_by_numbers[table_numbers_by_model[numbers]] for numbers in model_numbers]


def _infer_id_column(table: Table, columns: list[int], has_texts: bool) -> int | None:
    """The id column among `columns`: one named as an id, or else the first candidate with unique values.

    Beside texts, a column such as `name` or `user_id` is metadata. Beside features or images it is a candidate,
    because nothing else identifies the items.
    """
    names = table.normalized_names
    index_columns = [column for column in find_index_columns(table) if column in columns]
    candidate_names = ID_COLUMN_NAMES if has_texts else (*ID_COLUMN_NAMES, *PATH_COLUMN_NAMES, "name")
    named_columns = _filter_columns_by_name(table, columns, candidate_names)
    if named_columns and names[named_columns[0]] in ID_COLUMN_NAMES:
        return named_columns[0]
    candidates = named_columns + [column for column in index_columns[:1] if not is_row_counter(table, column)]
    if not has_texts:
        candidates += [column for column in columns if table.column_names[column] in table.image_readers]
        candidates += [
            column for column in columns if column not in index_columns and has_identifier_name(table, column)
        ]
        candidates += [
            column
            for column in columns[:1]
            if column <= len(index_columns)
            and infer_column_kind(table, column) == "text"
            and names[column] != TEXT_COLUMN_NAME
        ]
    return next((column for column in [*candidates, *index_columns[:1]] if is_key_column(table, column)), None)
