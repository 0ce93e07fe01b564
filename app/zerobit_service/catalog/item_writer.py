"""Writes the items of an upsert or import to the database, merging them with the stored items that they overwrite."""

from collections.abc import Container
from itertools import compress
from typing import NamedTuple

import numpy as np
import orjson

from zerobit.errors import InvalidInput
from zerobit.model.networks import l2_normalize
from zerobit_service.catalog.queries.query_resolver import check_model_digest
from zerobit_service.catalog.synchronizer import CatalogSnapshot
from zerobit_service.contract.label_sets import list_confirmed_names, make_label_type_error, parse_label_set
from zerobit_service.contract.values import serialize_metadata
from zerobit_service.errors import Conflict
from zerobit_service.store.item_batch import ItemBatch
from zerobit_service.store.rows import Annotation, EncodedItems, StoredItems
from zerobit_service.store.writer import CatalogWriter

# The cosine above which two quantized embeddings count as the same input. Measured: one photo embedded twice gave at
# least 0.9985, and two different photos at most 0.89.
MIN_SAME_ITEM_COSINE = 0.995


class UpsertPolicy(NamedTuple):
    """How a batch is validated, and merged with stored items that have the same ids."""

    allow_overwrite: bool = True  # if False, an id that is already stored raises Conflict
    keep_labels: bool = True  # keep the confirmed and rejected classes that the batch does not contradict
    keep_content: bool = False  # keep the metadata, text, features and thumbnail that the batch does not supply
    # The ids are row numbers or paths, so one may now denote another item, which must not inherit labels or metadata.
    has_default_ids: bool = False
    check_classes: bool = True  # raise NotFound for a confirmed class that is not registered


def store_items(
    writer: CatalogWriter,
    snapshot: CatalogSnapshot,
    items: ItemBatch,
    encoded: EncodedItems | None,
    keep_features: bool,
    policy: UpsertPolicy,
) -> None:
    """Write `items` in `writer`'s transaction. Pass `encoded=None` if the model has changed since they were encoded."""
    model = snapshot.model
    if len(items.codes):
        check_model_digest(snapshot, items.model_digest)
    for confirmation in filter(None, set(items.classes)):
        if (parse_label_set(confirmation) is not None) != model.multi_label:
            raise make_label_type_error(model.multi_label)
        for name in list_confirmed_names(confirmation) if policy.check_classes else ():
            snapshot.registry.check_class_exists(name)
    existing_keys_by_id = writer.read_keys_by_id(items.ids)
    if existing_keys_by_id and not policy.allow_overwrite:
        raise Conflict(
            f"The id {next(iter(existing_keys_by_id))!r} is already stored, and this import may not overwrite it. "
            "Give the items explicit ids with the 'ids' option, or use the 'replace' option."
        )
    encoded = encoded or items.encode(model)
    merged = _MergedColumns(items, encoded)
    if model.multi_label:
        merged.set_generation(snapshot.registry.generation)
    if existing_keys_by_id and policy.keep_content:
        stored_items = writer.read_items_by_id(list(existing_keys_by_id), model.bits)
        merged.merge_content(stored_items, keep_features, policy.has_default_ids)
    if model.multi_label and encoded.code_only.any():
        item_id = items.ids[int(encoded.code_only.argmax())]
        raise InvalidInput(f"A multi-label catalog cannot predict from a code alone. Give {item_id!r:.60} features.")
    if existing_keys_by_id and policy.keep_labels:
        stored_labels = writer.read_labels(list(existing_keys_by_id.values()))
        merged.merge_labels(existing_keys_by_id, stored_labels, snapshot.registry.entries)
    keys = writer.put_items(
        items.ids,
        existing_keys_by_id,
        merged.classes,
        merged.rejected,
        merged.metadata,
        encoded,
        merged.texts,
        label_ranks=items.label_ranks,
        kept_feature_keys=merged.kept_feature_keys,
        kept_thumbnail_keys=merged.kept_thumbnail_keys,
    )
    if keep_features and len(items.features):
        writer.add_features(list(compress(keys, items.has_features)) if len(items.codes) else keys, items.features)
    if items.thumbnails:
        writer.add_thumbnails(
            {key: thumbnail for key, thumbnail in zip(keys, items.thumbnails, strict=True) if thumbnail is not None}
        )


class _MergedColumns:
    """Copies of a batch's columns, into which the values of the overwritten items are merged."""

    def __init__(self, items: ItemBatch, encoded: EncodedItems) -> None:
        self._items = items
        self._encoded = encoded
        self.classes = list(items.classes)
        self.metadata = list(items.metadata)
        self.rejected = list(items.rejected or [()] * len(items.ids))
        self.texts = list(items.texts or [None] * len(items.ids))
        self.kept_feature_keys: set[int] = set()
        self.kept_thumbnail_keys: set[int] = set()
        self._reused_keys: set[int] = set()  # keys whose default id now denotes a different item

    def set_generation(self, generation: int) -> None:
        """Make the batch's label sets decide the classes up to `generation`."""
        label_sets = map(parse_label_set, self.classes)
        self.classes = [labels._replace(generation=generation).serialize() if labels else None for labels in label_sets]

    def merge_labels(
        self, keys_by_id: dict[str, int], labels_by_key: dict[int, tuple[Annotation, int]], class_names: Container[str]
    ) -> None:
        """Add the stored labels that the batch does not contradict.

        An export may name a class that has since been renamed, so only one of `class_names` replaces a confirmation.
        A label set that is sent again keeps its generation.
        """
        if not labels_by_key:
            return
        for row, item_id in enumerate(self._items.ids):
            if (key := keys_by_id.get(item_id)) in labels_by_key and key not in self._reused_keys:
                (confirmed, rejected), _ = labels_by_key[key]
                names, stored_names = list_confirmed_names(self.classes[row]), list_confirmed_names(confirmed)
                if (
                    confirmed
                    and self.classes[row]
                    and (names == stored_names or not all(name in class_names for name in names))
                ):
                    self.classes[row] = None
                if self.classes[row] is None:
                    stored = Annotation(confirmed, ())
                    for name in self.rejected[row]:
                        stored = stored.replace_name(name, None)
                    self.classes[row] = stored.confirmed
                rejected_names = {*rejected, *self.rejected[row]}.difference(list_confirmed_names(self.classes[row]))
                self.rejected[row] = tuple(sorted(rejected_names))

    def merge_content(self, stored_items: StoredItems, keep_features: bool, has_default_ids: bool) -> None:
        """Keep the stored metadata, texts, features and thumbnails that the batch does not supply.

        Texts and features are kept only for unchanged items. With `has_default_ids`, a changed item keeps nothing.
        """
        items, encoded = self._items, self._encoded
        rows_by_id = dict(zip(items.ids, range(len(items.ids)), strict=True))
        rows = np.array([rows_by_id[item_id] for item_id in stored_items.ids])
        unchanged_mask = self._find_unchanged_items(rows, stored_items.encoded)
        # An unchanged item that is sent as only a code keeps its stored embedding, which is more precise.
        restore_mask = unchanged_mask & encoded.code_only[rows]
        encoded.quantized[rows[restore_mask]] = stored_items.encoded.quantized[restore_mask]
        encoded.code_only[rows[restore_mask]] = stored_items.encoded.code_only[restore_mask]
        stored_columns = stored_items.keys, stored_items.metadata, stored_items.texts
        for row, is_unchanged, key, stored_metadata, stored_text in zip(
            rows.tolist(), unchanged_mask.tolist(), *stored_columns, strict=True
        ):
            if has_default_ids and not is_unchanged:
                self._reused_keys.add(key)
                continue
            if self.metadata[row] == "{}":
                self.metadata[row] = stored_metadata
            elif stored_metadata not in ("{}", self.metadata[row]):
                self.metadata[row] = serialize_metadata(
                    orjson.loads(stored_metadata) | orjson.loads(self.metadata[row]), items.ids[row]
                )
            if is_unchanged:
                self.texts[row] = self.texts[row] or stored_text
            if is_unchanged and not (keep_features and items.has_features[row]):
                self.kept_feature_keys.add(key)
            if not (items.thumbnails and items.thumbnails[row]):
                self.kept_thumbnail_keys.add(key)

    def _find_unchanged_items(self, rows: np.ndarray, old: EncodedItems) -> np.ndarray:
        """Return a bool `(rows,)` mask of the batch's `rows` whose encoding equals `old` up to rounding.

        Codes are compared if either side has only a code. Otherwise the quantized embeddings are compared.
        """
        new = self._encoded
        is_code_only = new.code_only[rows] | old.code_only
        has_same_embedding = np.abs(new.quantized[rows].astype(np.int16) - old.quantized).max(axis=1) <= 1
        if self._items.thumbnails or self._items.texts:  # a backbone's rounding depends on the CPU and on the batch
            new_directions = l2_normalize(new.quantized[rows].astype(np.float32))
            old_directions = l2_normalize(old.quantized.astype(np.float32))
            has_same_embedding |= np.einsum("ij,ij->i", new_directions, old_directions) > MIN_SAME_ITEM_COSINE
        return np.where(is_code_only, (new.codes[rows] == old.codes).all(axis=1), has_same_embedding)
