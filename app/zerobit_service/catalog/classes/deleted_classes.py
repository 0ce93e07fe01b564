"""Lists deleted classes and releases their names. A deleted class retains its labels and, with `keep`, its row."""

from collections.abc import Sequence

from zerobit_service.catalog.classes.registry import ClassRegistry
from zerobit_service.errors import Conflict
from zerobit_service.store.rows import StoredClass
from zerobit_service.store.writer import CatalogWriter


def list_deleted_classes(class_rows: Sequence[StoredClass]) -> dict[str, StoredClass]:
    """Return the deleted classes by name, without the tombstones that hide the old names of renamed model classes."""
    renamed_model_classes = {
        row.description.model_class_name
        for row in class_rows
        if row.description and row.description.model_class_name != row.name
    }
    return {
        row.name: row
        for row in class_rows
        if row.is_deleted and (row.description or row.name not in renamed_model_classes)
    }


def list_restorable_classes(class_rows: Sequence[StoredClass], registry: ClassRegistry) -> list[str]:
    """Return the names of the deleted classes that have a kept registration or are built into the model."""
    return [
        name
        for name, row in list_deleted_classes(class_rows).items()
        if row.description or name in registry.model_registry.entries
    ]


def release_class_name(writer: CatalogWriter, row: StoredClass, replace: bool) -> None:
    """Make the name of `row`, which is not a current class, available to another class.

    Raises Conflict if a kept registration or any label has that name. With `replace`, the labels are removed instead.
    """
    label_count = len(writer.find_labeled_keys(row.name))
    if not replace and (label_count or row.description):
        remaining_data = ["a kept registration"] if row.description else []
        if label_count:
            remaining_data.append(f"labels on {label_count} items")
        # The console matches the prefix "The deleted class".
        raise Conflict(
            f"The deleted class {row.name!r:.100} still has {' and '.join(remaining_data)}. "
            "Choose another name, or use the 'replace' option to discard them. To keep the labels, restore the class "
            "or register it with the 'keep_labels' option."
        )
    if label_count:
        writer.replace_labels(row.name, None)
