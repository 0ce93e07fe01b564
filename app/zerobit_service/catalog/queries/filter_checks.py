"""Validates a filter against a catalog's content, so that a misspelt name does not select the wrong items."""

from collections.abc import Iterator

from zerobit.errors import InvalidInput
from zerobit_service.catalog.synchronizer import CatalogSnapshot
from zerobit_service.contract.filters import (
    ACCEPTED_FIELD,
    CLASS_FIELD,
    CLASS_NAME_FIELDS,
    FilterNode,
    encode_filter_token,
)

_VALUE_TYPES_BY_OPERATOR = {"$range": "numbers, such as 12.5", "$during": "ISO dates, such as 2026-05-16"}
_UNBOUNDED_RANGE = (("$gte", float("-inf")),)


def _iter_conditions(node: FilterNode, is_negated: bool = False) -> Iterator[tuple[FilterNode, bool]]:
    """Yield each leaf of the filter tree, and whether it is under an odd number of `$not` operators."""
    if node.field is not None:
        yield node, is_negated
    else:
        for operand in node.operands:
            yield from _iter_conditions(operand, is_negated ^ (node.operator == "$not"))


def _matches_any_item(snapshot: CatalogSnapshot, item_filter: FilterNode) -> bool:
    return bool(len(snapshot.view.select_items(item_filter, -1, 1)[0]))


def _check_range_field(snapshot: CatalogSnapshot, operator: str, field: str) -> None:
    """Raise InvalidInput if the metadata `field` has a text, and no value of the type that `operator` compares."""
    if field.startswith("$") or _matches_any_item(snapshot, FilterNode(operator, _UNBOUNDED_RANGE, field)):
        return
    keys = snapshot.view.select_items(FilterNode("$exists", (), field), -1, 1)[0]
    for metadata in snapshot.view.get_records(keys, include_predictions=False).fields.metadata:
        if isinstance(value := metadata.get(field), str):
            raise InvalidInput(
                f"The range on {field!r:.100} can match no item, because the field holds text such as {value!r:.60}. "
                f"Store {_VALUE_TYPES_BY_OPERATOR[operator]}."
            )


def check_filter_conditions(snapshot: CatalogSnapshot, item_filter: FilterNode) -> None:
    """Raise InvalidInput for a range on a field of texts, and NotFound for an unknown class.

    `$class` may also name a deleted class that an item is confirmed as.
    """
    for condition, _ in _iter_conditions(item_filter):
        if condition.operator in _VALUE_TYPES_BY_OPERATOR:
            _check_range_field(snapshot, condition.operator, str(condition.field))
        if condition.field == ACCEPTED_FIELD and snapshot.audit.precision is None:
            raise InvalidInput(f"{ACCEPTED_FIELD} needs a policy. Set one with the precision that you require.")
        if condition.field not in CLASS_NAME_FIELDS:
            continue
        for token in condition.operands:
            if token == encode_filter_token(None):
                continue
            class_name = token.removeprefix('"')
            if class_name in snapshot.registry.entries:
                continue
            class_filter = FilterNode("$in", (token,), CLASS_FIELD)
            if not (condition.field == CLASS_FIELD and _matches_any_item(snapshot, class_filter)):
                snapshot.registry.check_class_exists(class_name)


def check_deletion_fields(snapshot: CatalogSnapshot, item_filter: FilterNode) -> None:
    """Raise InvalidInput for a condition that matches every item: an empty `$nin`, or one on an absent field."""
    for condition, is_negated in _iter_conditions(item_filter):
        field = str(condition.field)
        if is_negated and condition.operator == "$in" and not condition.operands:
            raise InvalidInput(f"The empty $nin list of {field!r:.100} matches every item. Nothing was deleted.")
        is_null_test = condition.operator == "$in" and encode_filter_token(None) in condition.operands
        is_true_when_missing = is_negated ^ is_null_test
        if not is_true_when_missing or field.startswith("$"):
            continue
        if not _matches_any_item(snapshot, FilterNode("$exists", (), field)):
            raise InvalidInput(
                f"No item has the metadata field {field!r:.100}, so its condition matches every item. "
                "Check the field's spelling, or remove the condition. Nothing was deleted."
            )
