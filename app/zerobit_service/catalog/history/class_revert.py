"""Reverts an event's changes to classes."""

from functools import cached_property

import numpy as np

from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit_service.catalog.auditing.leakage import mark_audited_examples
from zerobit_service.catalog.classes.renaming import rename_class
from zerobit_service.catalog.history.revert_context import RevertContext
from zerobit_service.catalog.lifecycle.reencoding import FeatureReencoder
from zerobit_service.catalog.lifecycle.swap_plan import SwapPlan, plan_class
from zerobit_service.contract.maintenance import SwapModel
from zerobit_service.errors import Conflict, NotFound
from zerobit_service.store.history_tables import Change, ChangeKind
from zerobit_service.store.rows import ClassDescription, StoredClass


def revert_rename(context: RevertContext, change: Change) -> bool:
    """Rename the class back, with all the labels that it has now. Returns False if that was skipped."""
    old_name, new_name = change.name, str(change.new_value)
    for name in (new_name, old_name):
        if later_event := context.later_changes.find_class_event(name):
            context.report_skipped_class(name, later_event)
            return False
    try:
        rename_class(context.writer, context.registry, new_name, old_name, replace=False)
    except (Conflict, NotFound) as error:
        context.report_skipped_class(new_name, str(error))
        return False
    context.registry = context.registry.reload_classes(context.writer, [old_name, new_name])
    context.response["reverted"] += 1
    return True


class ClassReverter:
    def __init__(self, context: RevertContext) -> None:
        self._context = context

    def restore_rows(self, changes: list[Change]) -> list[str]:
        """Write the old rows of `changes` where nothing prevents it, and return the names of those classes."""
        context, writer = self._context, self._context.writer
        rows: dict[str, StoredClass | None] = {}
        for name, change in sorted({change.name: change for change in reversed(changes)}.items()):
            if later_event := context.later_changes.find_class_event(name):
                context.report_skipped_class(name, later_event)
                continue
            try:
                row = self._build_old_row(change)
                if context.registry.build_entry(name, row) is None:
                    self._check_can_remove(name, row)
            except (Conflict, InvalidInput) as error:
                context.report_skipped_class(name, str(error))
            else:
                rows[name] = row
        if names := list(rows):
            stored_rows = [row for row in rows.values() if row is not None]
            writer.delete_class_rows(names)
            writer.put_classes(stored_rows)
            mark_audited_examples(writer, stored_rows)
            old_registry, context.registry = context.registry, context.registry.reload_classes(writer, names)
            writer.delete_class_fits(
                [
                    name
                    for name in names
                    if not (name in old_registry.entries and context.registry.has_same_description(old_registry, name))
                ]
            )
            context.response["reverted"] += len(names)
        return names

    def _check_can_remove(self, name: str, row: StoredClass | None) -> None:
        """Raise Conflict if `row`, which defines no class, would void later labels or is not what the class was."""
        context = self._context
        if name not in context.registry.entries:
            if row is None:
                raise Conflict("The class was defined by a model that has since been replaced.")
        elif later_events := context.later_changes.find_item_events(context.writer.find_labeled_keys(name)):
            raise Conflict(f"{len(later_events):,} items were labelled with the class later. Delete it instead.")

    def _build_old_row(self, change: Change) -> StoredClass | None:
        """Return the row before `change`, converted for the current model, or None if there was none."""
        if change.old_value is None:
            return None
        if change.old_value == "null":
            return StoredClass(change.name, None)
        description = ClassDescription.from_json(change.old_value)
        row = StoredClass(change.name, description, np.frombuffer(change.content, "<f4") if change.content else None)
        is_same_model = self._context.event.model_digest == self._context.snapshot.model.digest
        return row if is_same_model else self._convert_row(row, description)

    @cached_property
    def _old_model(self) -> Model | None:
        content = self._context.writer.history.read_previous_model_bytes(self._context.event.model_digest)
        return None if content is None else Model.from_bytes(content, "The catalog's earlier model")

    def _convert_row(self, row: StoredClass, description: ClassDescription) -> StoredClass | None:
        """Convert `row` as a swap from the event's model would."""
        context, model, old_model = self._context, self._context.snapshot.model, self._old_model
        has_same_features = context.later_changes.has_same_features
        if old_model is None:  # texts and examples depend only on the features
            if not has_same_features or description.attributes or description.base_attributes:
                raise Conflict("The registration belongs to a model that the history no longer keeps.")
            old_model, row = model, row._replace(description=description._replace(merged_functions=None))
        plan, reencoder = SwapPlan(), FeatureReencoder(old_model, model, has_same_features, context.encoder_service)
        plan_class(context.writer, row, old_model, model, SwapModel(model), reencoder, plan)
        if plan.dropped_descriptions or plan.dropped_examples:
            raise Conflict("The current model cannot represent the earlier registration.")
        for kept_row in plan.kept_classes:
            assert kept_row.description is not None
            return kept_row._replace(description=kept_row.description._replace(is_deleted=description.is_deleted))
        return StoredClass(row.name, None) if description.is_deleted else None


def revert_classes(context: RevertContext) -> bool:
    """Revert the rows and any merge of an event without a rename. Returns whether a class has changed."""
    names = ClassReverter(context).restore_rows(context.read_changes(ChangeKind.CLASS))
    for change in context.read_changes(ChangeKind.MERGE):
        if change.name in names:
            context.writer.recorder.record_name_change(
                ChangeKind.MERGE, change.name, change.new_value, change.old_value
            )
    return bool(names)
