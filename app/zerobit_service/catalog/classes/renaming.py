"""Renames a class and its labels."""

from zerobit_service.catalog.classes.deleted_classes import release_class_name
from zerobit_service.catalog.classes.registry import ClassRegistry
from zerobit_service.errors import Conflict
from zerobit_service.store.rows import ClassDescription, StoredClass
from zerobit_service.store.writer import CatalogWriter


def rename_class(writer: CatalogWriter, registry: ClassRegistry, old_name: str, new_name: str, replace: bool) -> None:
    """Raises NotFound or Conflict before it writes anything. `replace` is as for `release_class_name`.

    The model is immutable, so a built-in class is renamed with two rows: a tombstone for the old name, and a
    registration of the new name whose `model_class_name` refers to the built-in class.
    """
    registry.check_class_exists(old_name)
    row = writer.read_class(old_name, ClassDescription(model_class_name=old_name))
    assert row.description is not None
    model_class_name = old_name if registry.is_trained(old_name) else row.description.model_class_name
    if new_name in registry.entries or (registry.is_trained(new_name) and new_name != model_class_name):
        raise Conflict(f"The catalog or its model already has a class named {new_name!r:.100}. Choose another name.")
    release_class_name(writer, writer.read_class(new_name), replace)
    row = row._replace(name=new_name, description=row.description._replace(model_class_name=model_class_name))
    writer.delete_class_rows([old_name, new_name])
    writer.put_classes([StoredClass(old_name, None)] if old_name in registry.model_registry.entries else [])
    is_builtin = new_name == model_class_name and row.is_rename_only and not registry.entries[old_name].merged_functions
    writer.put_classes([] if is_builtin else [row])
    writer.rename_class(old_name, new_name)
