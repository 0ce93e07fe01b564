"""Reverts an event: the one place that orders the steps."""

from functools import partial

import orjson

from zerobit_service.catalog.history.class_revert import ClassReverter, revert_classes, revert_rename
from zerobit_service.catalog.history.item_revert import ItemReverter
from zerobit_service.catalog.history.revert_context import RevertContext
from zerobit_service.store.history_tables import ChangeKind
from zerobit_service.store.rows import Annotation


def revert_changes(context: RevertContext, keep_features: bool) -> bool:
    """Revert all of the event but a change of the model. Returns whether that has replaced a class's registration."""
    writer, undo_rename, has_class_changed = context.writer, None, False
    writer.recorder.reverted_id = context.event.id
    if renames := context.read_changes(ChangeKind.RENAME):
        (rename,) = renames
        if not revert_rename(context, rename):
            return False
        new_name = str(rename.new_value)
        undo_rename = partial(Annotation.replace_name, old_name=new_name, new_name=rename.name)
        # The rename may have replaced a deleted class.
        changes = context.read_changes(ChangeKind.CLASS)
        ClassReverter(context).restore_rows(
            [change for change in changes if change.name == new_name and change.old_value]
        )
    else:
        has_class_changed = revert_classes(context)
    for change in context.read_changes(ChangeKind.POLICY):
        if later_event := context.later_changes.find_catalog_event(ChangeKind.POLICY):
            context.report_skip(later_event, "The policy")
        else:
            writer.put_precision(orjson.loads(str(change.old_value)))
            context.response["reverted"] += 1
    ItemReverter(context, keep_features, undo_rename).revert_items()
    context.response["event"] = writer.recorder.resolve_event_id()
    return has_class_changed
