"""Determines what has happened since an event. A change and its own revert cancel out."""

from collections.abc import Iterable, Sequence
from functools import cache, cached_property

from zerobit_service.store.history_tables import Change, ChangeKind, HistoryTables, StoredEvent, parse_transition
from zerobit_service.store.rows import Annotation


class LaterChanges:
    """The events after `event` and before `stop_id`. Each `find_` method returns the last one that is in effect."""

    def __init__(self, history: HistoryTables, event: StoredEvent, stop_id: int) -> None:
        self._history = history
        self._event = event
        self._event_ids = range(event.id + 1, stop_id)
        self._events: dict[int, StoredEvent] = {}  # a cache
        self.rename_labels = cache(self._rename_labels)

    def _cancel_reverted_events(self, event_ids: Iterable[int]) -> list[StoredEvent]:
        """Return those of the ascending `event_ids` of one item or class that remain after reverts are paired off."""
        unique_ids = dict.fromkeys(event_ids)
        if missing_ids := [event_id for event_id in unique_ids if event_id not in self._events]:
            self._events |= self._history.read_events(missing_ids)
        stack: list[StoredEvent] = []
        for event in map(self._events.__getitem__, unique_ids):
            if stack and self._find_original_id(stack[-1]) == self._find_original_id(event):
                stack.pop()
            else:
                stack.append(event)
        return stack

    def _find_original_id(self, event: StoredEvent) -> int:
        """Follow a chain of reverts to its start. On one subject, the events of a chain alternately undo and redo."""
        while (reverted_id := event.reverted_id) is not None:
            if reverted_id not in self._events:
                self._events |= self._history.read_events([reverted_id])
            if reverted_id not in self._events:  # it has expired
                return reverted_id
            event = self._events[reverted_id]
        return event.id

    def _find_last_event(self, event_ids: Iterable[int]) -> StoredEvent | None:
        return next(reversed(self._cancel_reverted_events(event_ids)), None)

    def _list_event_ids(self, kind: ChangeKind) -> list[int]:
        return [change.event_id for change in self._history.read_catalog_changes([kind], self._event_ids)]

    def find_catalog_event(self, kind: ChangeKind) -> StoredEvent | None:
        """`kind` is POLICY or MODEL."""
        return self._find_last_event(self._list_event_ids(kind))

    @cached_property
    def _swap_ids(self) -> set[int]:
        return set(self._list_event_ids(ChangeKind.MODEL))

    def find_class_event(self, name: str) -> StoredEvent | None:
        """A model swap does not count: it only converts the registration."""
        event_ids = self._history.list_class_event_ids(name, self._event_ids)
        return self._find_last_event(event_id for event_id in event_ids if event_id not in self._swap_ids)

    def find_item_events(self, keys: Sequence[int]) -> dict[int, StoredEvent]:
        """Return the events by key. Renames and merges do not count: `rename_labels` follows them."""
        ignored_ids = {change.event_id for change in self._name_changes}
        ids_by_key: dict[int, list[int]] = {}
        for change in self._history.read_item_changes(keys, self._event_ids):
            if change.event_id not in ignored_ids:
                ids_by_key.setdefault(change.key, []).append(change.event_id)
        return {key: event for key, event_ids in ids_by_key.items() if (event := self._find_last_event(event_ids))}

    @cached_property
    def _name_changes(self) -> list[Change]:
        return self._history.read_catalog_changes([ChangeKind.RENAME, ChangeKind.MERGE], self._event_ids)

    @cached_property
    def _name_replacements(self) -> list[tuple[str, str]]:
        """The old and new name of each rename and merge that is in effect.

        A rename's revert is a rename of all labels, so the two cancel out only with no other name change in between.
        """
        merge_ids_by_name: dict[str, list[int]] = {}
        event_ids: list[int] = []
        for change in self._name_changes:
            is_merge = change.kind == ChangeKind.MERGE
            (merge_ids_by_name.setdefault(change.name, []) if is_merge else event_ids).append(change.event_id)
        event_ids += [event.id for ids in merge_ids_by_name.values() for event in self._cancel_reverted_events(ids)]
        changes_by_id = {change.event_id: change for change in self._name_changes}
        changes = (changes_by_id[event.id] for event in self._cancel_reverted_events(sorted(event_ids)))
        return [(change.name, change.new_value) for change in changes if change.new_value]

    def _rename_labels(self, labels: Annotation) -> Annotation:
        """Return `labels` from the time of the event, with the names that their classes have now."""
        for old_name, new_name in self._name_replacements:
            labels = labels.replace_name(old_name, new_name)
        return labels

    @cached_property
    def has_same_features(self) -> bool:
        """Whether every swap since just before the event has kept the stored features."""
        changes = self._history.read_catalog_changes([ChangeKind.MODEL], range(self._event.id, self._event_ids.stop))
        return all(parse_transition(change).has_same_features for change in changes)
