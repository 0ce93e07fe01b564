"""Handlers that store, read, update and delete items."""

from itertools import compress
from typing import Any

import numpy as np
import orjson

from zerobit.model import Model
from zerobit_service.catalog.encoder_service import EncoderService, check_same_feature_source
from zerobit_service.catalog.idempotency import record_response
from zerobit_service.catalog.item_writer import UpsertPolicy, store_items
from zerobit_service.catalog.label_writer import apply_label_updates
from zerobit_service.catalog.queries.filter_checks import check_deletion_fields, check_filter_conditions
from zerobit_service.catalog.queries.formatting import format_items
from zerobit_service.catalog.queries.query_resolver import make_item_not_found_error
from zerobit_service.catalog.synchronizer import IndexSynchronizer
from zerobit_service.catalog.versions import check_item_versions
from zerobit_service.contract import items as contract
from zerobit_service.contract.label_sets import format_confirmation
from zerobit_service.contract.request import handles
from zerobit_service.errors import NotFound
from zerobit_service.index.predictions.segment_predictions import predict_unindexed_items
from zerobit_service.runtime.actor import check_write_permission
from zerobit_service.store.item_batch import ItemBatch
from zerobit_service.store.reader import CatalogReader


class ItemHandlers:
    def __init__(self, synchronizer: IndexSynchronizer, encoder_service: EncoderService, keep_features: bool) -> None:
        self._synchronizer = synchronizer
        self._encoder_service = encoder_service
        self._keep_features = keep_features

    @handles(contract.UpsertItems)
    def upsert_items(self, request: contract.UpsertItems) -> contract.UpsertResponse:
        return self.upsert_columns(request.to_upsert())

    @handles(contract.Upsert)
    def upsert_columns(self, request: contract.Upsert) -> contract.UpsertResponse:
        model = self._synchronizer.get_current_snapshot().model
        self._embed_images_and_texts(model, request)
        items = ItemBatch.from_request(request, model.dims, model.bits)
        encoded = items.encode(model)  # outside the write lock, so that other writers do not wait for it
        response = contract.UpsertResponse(upserted=len(items.ids))
        if request.texts and (unreadable_ids := list(compress(request.ids, ~encoded.quantized.any(axis=1)))):
            response["unreadable"] = unreadable_ids
        policy = UpsertPolicy(keep_labels=not request.reset)
        with self._synchronizer.begin_write() as (writer, snapshot):
            check_same_feature_source(snapshot.model, model)
            check_item_versions(writer, zip(request.ids, request.if_versions or (), strict=False))
            valid_encoding = encoded if snapshot.model is model else None
            store_items(writer, snapshot, items, valid_encoding, self._keep_features, policy)
            return record_response(writer, response)

    def _embed_images_and_texts(self, model: Model, request: contract.Upsert) -> None:
        """Set `request.features` for each item that has an image or a text, and `request.thumbnails` for each image."""
        empty_column: Any = [None] * len(request.ids)
        for input_type, column in (("image", request.images), ("text", request.texts)):
            contents_by_row = {row: content for row, content in enumerate(column or ()) if content is not None}
            if not contents_by_row:
                continue
            features = list(request.features or empty_column)
            thumbnails = list(request.thumbnails or empty_column)
            encoder_outputs = self._encoder_service.embed_inputs(model, input_type, list(contents_by_row.values()))
            for row, feature_vector, thumbnail in zip(contents_by_row, *encoder_outputs, strict=True):
                features[row] = feature_vector
                thumbnails[row] = thumbnail or thumbnails[row]
            request.features, request.thumbnails = features, thumbnails

    @handles(contract.UpdateItem)
    def update_item(self, request: contract.UpdateItem) -> contract.UpdateItemResponse:
        changes = request.changes
        if "metadata" in changes:
            check_write_permission("change an item's metadata")
        with self._synchronizer.begin_write() as (writer, snapshot):
            check_item_versions(writer, [(request.id, changes.get("if_version"))])
            key = _read_item_key(writer, request.id)
            if labels := {field: value for field, value in changes.items() if field in ("class", "classes")}:
                apply_label_updates(writer, snapshot, [{"id": request.id, **labels}])
            if "metadata" in changes:
                writer.put_metadata(key, request.metadata_json)
            return record_response(writer, contract.UpdateItemResponse(updated=1))

    @handles(contract.GetItem)
    def get_item(self, request: contract.GetItem) -> contract.ItemDetails:
        with self._synchronizer.begin_read() as (reader, snapshot):
            item = reader.read_items_by_id([request.id], snapshot.model.bits)
            if not item.keys:
                raise make_item_not_found_error(request.id)
            features = reader.read_features(item.keys).matrix if request.features else None
        codes, quantized, is_code_only = item.encoded
        response: Any = {
            "id": request.id,
            **format_confirmation(item.classes[0], snapshot.model.multi_label),
            "metadata": orjson.loads(item.metadata[0]),
            "version": item.versions[0],
            "predicted": predict_unindexed_items(quantized, is_code_only, item.rejected, snapshot.registry.predictor)[
                0
            ],
            "code": codes.tobytes().hex(),
            "model": snapshot.model.digest,
        }
        if item.texts[0] is not None:
            response["text"] = item.texts[0]
        if item.rejected[0]:
            response["not"] = list(item.rejected[0])
        if features is not None:
            response["features"] = features.ravel().tolist() or None
        return response

    @handles(contract.Thumbnail)
    def get_thumbnail(self, request: contract.Thumbnail) -> bytes:
        with self._synchronizer.begin_read() as (reader, _):
            keys = list(reader.read_keys_by_id([request.id]).values())
            thumbnails_by_key = reader.read_thumbnails(keys)
        if not thumbnails_by_key:
            raise NotFound(f"There is no thumbnail for the id {request.id!r:.100}.")
        return thumbnails_by_key[keys[0]]

    @handles(contract.ListItems)
    def list_items(self, request: contract.ListItems) -> contract.ListItemsResponse:
        snapshot = self._synchronizer.get_current_snapshot()
        limit = request.limit
        keys, code_words = snapshot.view.select_items(request.parsed_filter, int(request.cursor or -1), limit + 1)
        items = format_items(snapshot.view.get_records(keys[:limit]))
        for item, code in zip(items, code_words.view(np.uint8)[:, : snapshot.model.bits // 8], strict=False):
            item["code"] = code.tobytes().hex()
        next_cursor = str(keys[limit - 1]) if len(keys) > limit else None
        response = contract.ListItemsResponse(items=items, next_cursor=next_cursor, model=snapshot.model.digest)
        if request.count:
            response["total"] = len(snapshot.view.select_items(request.parsed_filter)[0])
        return response

    @handles(contract.DeleteItem)
    def delete_item(self, request: contract.DeleteItem) -> contract.DeleteResponse:
        with self._synchronizer.begin_write() as (writer, _):
            check_item_versions(writer, [(request.id, request.if_version)])
            keys = list(writer.read_keys_by_id([request.id]).values())
            erased_count = writer.erase_deleted_items([request.id]) if request.erase else 0
            if not keys and not erased_count:
                raise make_item_not_found_error(request.id)
            writer.delete_items(keys, request.erase)
            return record_response(writer, contract.DeleteResponse(deleted=len(keys)))

    @handles(contract.DeleteItems)
    def delete_items(self, request: contract.DeleteItems) -> contract.DeleteResponse:
        item_filter = request.parsed_filter
        with self._synchronizer.begin_write() as (writer, snapshot):
            if item_filter is None:
                keys = np.array(list(writer.read_keys_by_id(request.ids or ()).values()), np.int64)
                if request.erase:
                    writer.erase_deleted_items(request.ids or ())
            else:
                # The engine's check ran outside the write lock, so a class may have been renamed since.
                check_filter_conditions(snapshot, item_filter)
                keys = snapshot.view.select_items(item_filter)[0]
                if len(keys):
                    check_deletion_fields(snapshot, item_filter)
            writer.delete_items(keys, request.erase)
            return record_response(writer, contract.DeleteResponse(deleted=len(keys)))


def _read_item_key(reader: CatalogReader, item_id: str) -> int:
    keys_by_id = reader.read_keys_by_id([item_id])
    if not keys_by_id:
        raise make_item_not_found_error(item_id)
    return keys_by_id[item_id]
