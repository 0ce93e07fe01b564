"""Model-based and concurrency tests of the catalog, with segments small enough to trigger every type of merge."""

import itertools
import re
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from tests.support import reference, strategies
from tests.support.thread_server import serve_in_thread
from zerobit import InvalidInput
from zerobit_service import Catalog, Client
from zerobit_service.catalog.lifecycle.swap import ModelSwapper
from zerobit_service.errors import Conflict
from zerobit_service.index import local
from zerobit_service.index.hamming import planner
from zerobit_service.index.predictions import segment_predictions
from zerobit_service.index.segments import builder
from zerobit_service.store import history_tables, reader

id_strategy = st.integers(0, 30).map(str)
row_strategy = st.integers(0, 45)


@pytest.fixture
def tiny_segments(monkeypatch):
    for module, name, value in [
        (builder, "MIN_LARGE_SEGMENT_ROWS", 6),
        (reader, "READ_BATCH_SIZE", 4),
        (history_tables, "CHANGE_BATCH_SIZE", 3),
        (segment_predictions, "TOP_ROWS", segment_predictions.TopRowsConfig(min_segment_rows=5)),
        (local, "MERGE_POLICY", local.MergePolicyConfig(max_write_segment_rows=1, size_ratio=1)),
        (planner, "HAMMING_PLANNER", planner.HammingPlannerConfig(min_multi_index_rows=12)),
    ]:
        monkeypatch.setattr(module, name, value)


@pytest.mark.usefixtures("tiny_segments")
@pytest.mark.parametrize("backend", ["sqlite", "postgres", "http"])
def test_catalog_matches_reference_dictionary(backend, request, data, model, next_model):
    class CatalogStateMachine(RuleBasedStateMachine):
        """Mirrors the catalog in `items`, a dict from item id to (dataset row, metadata) in insertion order.

        `labels` has, by key, each item's class and a token of the write that set it. A revert may change an item only
        while it has the token that the event gave it.
        """

        def __init__(self):
            super().__init__()
            self.directory = tempfile.TemporaryDirectory()
            self.exit_stack = ExitStack()
            self.database_url = request.getfixturevalue("postgres").create_database() if backend == "postgres" else None
            self.items = {}
            self.keys = {}  # by id, of the latest item with that id
            self.counter = itertools.count()
            self.labels = {}
            self.label_events = {}  # by event id: {key: (old entry of `labels`, new entry)}
            self.deletion_events = {}  # by event id: {key: (id, entry of `items`)}, without the erased items
            self.versions = {}  # by id, as last read
            self.written_ids = set()  # since then
            self.user_classes = set()
            self.model = model
            self.reopen_catalog()

        def teardown(self):
            self.exit_stack.close()
            self.directory.cleanup()

        @rule()
        def reopen_catalog(self):
            self.exit_stack.close()
            self.catalog = self.exit_stack.enter_context(
                Catalog.open(self.directory.name, self.model, database_url=self.database_url)
            )
            if backend == "http":
                url = self.exit_stack.enter_context(serve_in_thread(self.catalog))
                self.catalog = self.exit_stack.enter_context(Client(url))

        @rule(
            batch=st.dictionaries(
                id_strategy, st.tuples(row_strategy, strategies.metadata_strategy), min_size=1, max_size=14
            )
        )
        def upsert_items(self, batch):
            rows, metadata = zip(*batch.values(), strict=True)
            self.catalog.upsert(list(batch), data.features[list(rows)], metadata=metadata)
            self.store_items(batch)

        def store_items(self, batch):
            for item_id in batch:
                if item_id not in self.items:
                    self.keys[item_id] = key = next(self.counter)
                    self.labels[key] = None, None
            self.items.update(batch)
            self.written_ids.update(batch)

        @rule(ids=st.lists(id_strategy, max_size=5))
        def delete_items(self, ids):
            deleted = {self.keys[item_id]: (item_id, self.items.pop(item_id)) for item_id in set(ids) & set(self.items)}
            assert self.catalog.delete_items(ids)["deleted"] == len(deleted)
            if deleted and all(item for _, item in deleted.values()):
                self.deletion_events[self.catalog.history(1)["events"][0]["id"]] = deleted

        @precondition(lambda self: self.items)
        @rule(draw=st.data(), name=st.sampled_from([None, "class00", "class01"]), is_stale=st.booleans())
        def confirm_items(self, draw, name, is_stale):
            ids = draw.draw(st.lists(st.sampled_from(list(self.items)[:6]), min_size=1, unique=True))
            updates = [{"id": item_id, "class": name, "if_version": self.versions[item_id]} for item_id in ids]
            if is_stale:
                with pytest.raises(Conflict, match="if_version"):
                    self.catalog.confirm([*updates[:-1], updates[-1] | {"if_version": self.versions[ids[-1]] - 1}])
            changed_keys = [self.keys[item_id] for item_id in ids if self.labels[self.keys[item_id]][0] != name]
            event_ids = self.catalog.confirm(updates)["events"]
            assert len(event_ids) == bool(changed_keys)
            self.store_labels(dict.fromkeys(changed_keys, (name, next(self.counter))), *event_ids)

        def store_labels(self, labels, event_id=None):
            if labels:
                self.label_events[event_id] = {key: (self.labels[key], entry) for key, entry in labels.items()}
                self.labels |= labels
                self.written_ids.update(item_id for item_id, key in self.keys.items() if key in labels)

        @precondition(lambda self: self.label_events)
        @rule(draw=st.data())
        def revert_labels(self, draw):
            event_id = draw.draw(st.sampled_from(list(self.label_events)))
            changes, live_keys = self.label_events[event_id], {self.keys[item_id] for item_id in self.items}
            labels = {key: old for key, (old, new) in changes.items() if key in live_keys and self.labels[key] == new}
            response = self.catalog.revert(event_id)
            assert response["reverted"] == len(labels)
            assert response["skipped_count"] + response["erased"] == len(changes) - len(labels)
            self.store_labels(labels, response["event"])

        @precondition(lambda self: self.deletion_events)
        @rule(draw=st.data())
        def revert_deletion(self, draw):
            event_id = draw.draw(st.sampled_from(list(self.deletion_events)))
            deleted = self.deletion_events[event_id]
            restored_keys = [key for key, (item_id, _) in deleted.items() if item_id not in self.items]
            assert self.catalog.revert(event_id)["reverted"] == len(restored_keys)
            for key in restored_keys:
                item_id, item = deleted.pop(key)
                self.items[item_id], self.keys[item_id] = item, key
                self.written_ids.add(item_id)
            self.items = dict(sorted(self.items.items(), key=lambda entry: self.keys[entry[0]]))

        @contextmanager
        def allow_filter_refusal(self):
            """A range may be refused if no item has a number in its field, and so may a deletion that is too broad."""
            try:
                yield
            except InvalidInput as error:
                if match := re.match(r"The range on '(\w)'", str(error)):
                    any_number = {match[1]: {"$gte": -np.inf}}
                    assert not any(reference.matches_filter(item[1], any_number) for item in self.items.values())
                elif "matches every item" not in str(error):
                    raise

        @rule(filter_spec=strategies.filter_strategy)
        def delete_by_filter(self, filter_spec):
            remaining_items = {
                item_id: item
                for item_id, item in self.items.items()
                if not reference.matches_filter(item[1], filter_spec)
            }
            with self.allow_filter_refusal():
                deleted_count = self.catalog.delete_items(filter=filter_spec)["deleted"]
                assert deleted_count == len(self.items) - len(remaining_items)
                self.items = remaining_items

        @rule(name=st.sampled_from("xy"))
        def toggle_class(self, name):
            if name in self.user_classes:
                self.catalog.delete_class(name)
            else:
                self.catalog.put_class(name, like="class00")
            self.user_classes ^= {name}

        @rule()
        def compact_catalog(self):
            self.catalog.compact()
            self.deletion_events = {event_id: {} for event_id in self.deletion_events}

        @rule(
            concurrent_writes=st.lists(st.tuples(id_strategy, st.none() | st.just("code") | row_strategy), max_size=4)
        )
        def swap_model(self, concurrent_writes):
            """Each concurrent write commits after the swap reads a batch's features and before it stores the codes."""
            old_model = self.model
            new_model = next_model if self.model is model else model
            pending_writes = list(concurrent_writes)
            code_only_ids = set()
            open_transaction = ModelSwapper._open_transaction

            def write_then_open_transaction(swapper):
                if pending_writes:
                    item_id, row = pending_writes.pop()
                    code_only_ids.discard(item_id)
                    if row is None:
                        self.delete_items([item_id])
                    elif row == "code":
                        self.catalog.upsert(
                            [item_id], codes=old_model.encode(data.features[:1]), model=old_model.digest
                        )
                        self.store_items({item_id: None})
                        code_only_ids.add(item_id)
                    else:
                        self.upsert_items({item_id: (row, {})})
                return open_transaction(swapper)

            with patch.object(ModelSwapper, "_open_transaction", write_then_open_transaction):
                assert self.catalog.swap_model(new_model, drop=True)["dropped_items"] == len(code_only_ids)
            self.model = new_model
            self.items = {item_id: item for item_id, item in self.items.items() if item_id not in code_only_ids}

        @rule(
            row=row_strategy,
            k=st.integers(1, 12),
            radius=st.none() | st.integers(0, 30),
            filter_spec=st.none() | strategies.filter_strategy,
        )
        def check_search(self, row, k, radius, filter_spec):
            codes = self.model.encode(data.features[:46])
            allowed = np.array(
                [
                    not filter_spec or reference.matches_filter(metadata, filter_spec)
                    for _, metadata in self.items.values()
                ],
                bool,
            )
            item_codes = codes[[item_row for item_row, _ in self.items.values()]]
            neighbors = reference.find_nearest_codes(item_codes, codes[row], k, radius, allowed)
            ids = list(self.items)
            expected = [(distance, ids[index]) for distance, index in neighbors]
            with self.allow_filter_refusal():
                query = data.features[row]
                hits = self.catalog.search(query, k, rerank=False, max_distance=radius, filter=filter_spec)["hits"]
                assert [(hit["distance"], hit["id"]) for hit in hits] == expected

        @invariant()
        def check_labels_and_versions(self):
            items = self.catalog.list_items()["items"]
            assert [item["class"] for item in items] == [self.labels[self.keys[item_id]][0] for item_id in self.items]
            for item in items:
                old_version = self.versions.get(item["id"], 0)
                assert (
                    item["version"] > old_version if item["id"] in self.written_ids else item["version"] == old_version
                )
                self.versions[item["id"]] = item["version"]
            self.written_ids.clear()

        @invariant()
        def check_listings(self):
            codes = self.model.encode(data.features[:46])
            listed_items = [(item["id"], item["code"], item["metadata"]) for item in self.catalog.list_items()["items"]]
            assert listed_items == [
                (item_id, codes[row].tobytes().hex(), metadata) for item_id, (row, metadata) in self.items.items()
            ]
            predicted_counts = {entry["name"]: entry["predicted"] for entry in self.catalog.list_classes()["classes"]}
            assert set(predicted_counts) == {*self.model.class_names, *self.user_classes}
            # `get_item` computes each prediction from the database.
            predictions = [self.catalog.get_item(item_id)["predicted"] for item_id in self.items]
            assert [item["predicted"] for item in self.catalog.list_items()["items"]] == predictions
            assert +Counter(predicted_counts) == Counter(prediction["class"] for prediction in predictions)

    run_state_machine_as_test(
        CatalogStateMachine, settings=settings(max_examples=30 if backend == "sqlite" else 8, stateful_step_count=30)
    )


@pytest.mark.usefixtures("tiny_segments")
def test_reads_are_consistent_during_writes_merges_and_swaps(catalog, data, model, next_model):
    """Each write sets all items of a group to one dataset row, and records that row in their metadata."""
    groups = {name: [f"{name}{index}" for index in range(9)] for name in "ab"}
    stop_event = threading.Event()
    codes_by_model = [hash_model.encode(data.features) for hash_model in (model, next_model)]

    def write_group(name, rows):
        for row in rows:
            catalog.upsert(groups[name], data.features[[row] * 9], metadata=[{"row": row}] * 9)

    def check_reads():
        read_count = 0
        while not stop_event.is_set():
            hits = catalog.search(data.features[0], 100, rerank=False)["hits"]
            assert sorted(hit["id"] for hit in hits) == groups["a"] + groups["b"]
            assert len({(hit["id"][0], hit["metadata"]["row"]) for hit in hits}) == 2
            hit_rows = [hit["metadata"]["row"] for hit in hits]
            distances_by_model = [
                reference.compute_reference_distances(codes[hit_rows], codes[0]).tolist() for codes in codes_by_model
            ]
            assert [hit["distance"] for hit in hits] in distances_by_model
            read_count += 1
        return read_count

    def swap_and_compact():
        for new_model in (next_model, model) * 3:
            catalog.swap_model(new_model)
            catalog.compact()

    for name in groups:
        write_group(name, [0])
    with ThreadPoolExecutor(5) as pool:
        reader_futures = [pool.submit(check_reads) for _ in range(2)]
        try:
            writer_futures = [pool.submit(swap_and_compact)]
            writer_futures += [pool.submit(write_group, name, range(0, 600, 15)) for name in groups]
            for future in writer_futures:
                future.result()
        finally:
            stop_event.set()
        assert all(future.result() for future in reader_futures)
    assert {item["code"] for item in catalog.list_items()["items"]} == {codes_by_model[0][585].tobytes().hex()}
