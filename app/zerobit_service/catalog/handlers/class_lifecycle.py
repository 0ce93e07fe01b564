"""Handlers that delete, restore, reset, rename and merge classes."""

from zerobit_service.catalog.classes.deleted_classes import list_restorable_classes
from zerobit_service.catalog.classes.details import build_class_details
from zerobit_service.catalog.classes.merging import build_merged_row
from zerobit_service.catalog.classes.renaming import rename_class
from zerobit_service.catalog.idempotency import record_response
from zerobit_service.catalog.synchronizer import IndexSynchronizer
from zerobit_service.catalog.versions import check_class_version
from zerobit_service.contract import classes as contract
from zerobit_service.contract.items import DeleteResponse
from zerobit_service.contract.request import handles
from zerobit_service.errors import NotFound
from zerobit_service.store.rows import StoredClass


class ClassLifecycleHandlers:
    def __init__(self, synchronizer: IndexSynchronizer) -> None:
        self._synchronizer = synchronizer

    @handles(contract.DeleteClass)
    def delete_class(self, request: contract.DeleteClass) -> DeleteResponse:
        name = request.name
        with self._synchronizer.begin_write() as (writer, snapshot):
            check_class_version(snapshot.registry, name, request.if_version)
            snapshot.registry.check_class_exists(name)
            _, description, examples = writer.read_class(name)
            if description and request.keep:
                writer.put_classes([StoredClass(name, description._replace(is_deleted=True), examples)])
            else:
                writer.put_classes([StoredClass(name, None)])
            writer.delete_class_fits([name])
            return record_response(writer, DeleteResponse(deleted=1))

    @handles(contract.RestoreClass)
    def restore_class(self, request: contract.RestoreClass) -> contract.ClassDetails:
        name = request.name
        with self._synchronizer.begin_write() as (writer, snapshot):
            if name not in list_restorable_classes(writer.read_classes(), snapshot.registry):
                raise NotFound(f"There is no deleted class named {name!r:.100} to restore.")
            (row,) = writer.read_classes([name])
            writer.delete_class_rows([name])
            if row.description:
                writer.put_classes([row._replace(description=row.description._replace(is_deleted=False))])
            return record_response(writer, build_class_details(snapshot.registry.reload_classes(writer, [name]), name))

    @handles(contract.ResetClass)
    def reset_class(self, request: contract.ResetClass) -> contract.ClassDetails:
        name = request.name
        with self._synchronizer.begin_write() as (writer, snapshot):
            check_class_version(snapshot.registry, name, request.if_version)
            if name not in snapshot.registry.model_registry.entries:
                raise NotFound(f"The model has no class named {name!r:.100} to go back to.")
            is_merged = name in snapshot.registry.entries and snapshot.registry.entries[name].merged_functions
            writer.delete_class_rows([name])
            writer.delete_class_fits([] if snapshot.registry.is_trained(name) and not is_merged else [name])
            return record_response(writer, build_class_details(snapshot.registry.reload_classes(writer, [name]), name))

    @handles(contract.MergeClass)
    def merge_class(self, request: contract.MergeClass) -> contract.ClassDetails:
        names = source_name, target_name = [request.name, request.into]
        with self._synchronizer.begin_write() as (writer, snapshot):
            check_class_version(snapshot.registry, source_name, request.if_version)
            for name in names:
                snapshot.registry.check_class_exists(name)
            merged_row = build_merged_row(writer, snapshot.registry, source_name, target_name)
            writer.put_classes([StoredClass(source_name, None), merged_row])
            writer.merge_labels(source_name, target_name)
            writer.delete_class_fits(names)
            return record_response(
                writer, build_class_details(snapshot.registry.reload_classes(writer, names), target_name)
            )

    @handles(contract.RenameClass)
    def rename_class(self, request: contract.RenameClass) -> contract.ClassDetails:
        with self._synchronizer.begin_write() as (writer, snapshot):
            check_class_version(snapshot.registry, request.name, request.if_version)
            rename_class(writer, snapshot.registry, request.name, request.to, request.replace)
            registry = snapshot.registry.reload_classes(writer, [request.name, request.to])
            return record_response(writer, build_class_details(registry, request.to))
