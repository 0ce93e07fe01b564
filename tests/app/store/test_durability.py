"""Durability of a catalog after SIGKILL, on a full disk and with damaged files."""

import itertools
import os
import random
import shutil
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tests.support.processes import ServerProcess, repeat_until_killed, run_cli
from tests.support.tracking_writer import TrackingWriter
from zerobit import UnreadableFile
from zerobit_service import Catalog, Client
from zerobit_service.errors import Conflict, ModelMismatch, StorageFull
from zerobit_service.index.segments.rows import SegmentRows

CRASH_ROUND_COUNT = int(os.environ.get("ZEROBIT_CRASH_ROUNDS", 6))


def populate_catalog(catalog, data, row_count=40_000):
    """Insert enough items for a memory-mapped segment."""
    catalog.upsert(
        [f"bulk{i}" for i in range(row_count)], np.resize(data.features, (row_count, data.features.shape[1]))
    )


class RevertingLabeler:
    """Alternately confirms `IDS` with their versions, and reverts that. Each write must be atomic with its event."""

    IDS = tuple(f"bulk{i}" for i in range(50))

    def __init__(self):
        self.acknowledged_id = None  # of the latest acknowledged event

    def write_batch(self, client):
        items = client.list_items(len(self.IDS))["items"]
        if items[0]["class"]:
            self.acknowledged_id = client.revert(items[0]["version"])["event"]
        else:
            updates = [{"id": item["id"], "class": "class00", "if_version": item["version"]} for item in items]
            (self.acknowledged_id,) = client.confirm(updates)["events"]

    def verify_writes(self, client):
        events = client.history(2, item=self.IDS[-1])["events"]
        if self.acknowledged_id:
            assert self.acknowledged_id in [event["id"] for event in events], "an acknowledged event was lost"
        for event in events[:1]:
            labels = {(item["class"], item["version"]) for item in client.list_items(len(self.IDS))["items"]}
            assert labels == {(None if event["reverts"] else "class00", event["id"])}
            assert event["labeled"] == len(self.IDS)
            self.acknowledged_id = event["id"]


def swap_or_revert_model(client, model, next_model):
    """Swap `next_model` in, or revert the event that did."""
    if client.info()["digest"] == model.digest:
        return client.swap_model(next_model)
    return client.revert(find_model_event(client)["id"])


def find_model_event(client):
    page = {"next_cursor": None}
    while True:
        page = client.history(1_000, cursor=page["next_cursor"])
        event = next((event for event in page["events"] if "model" in event), None)
        if event or not page["next_cursor"]:
            return event


def test_sigkill_loses_no_acknowledged_write(tmp_path, data, model, next_model):
    directory = tmp_path / "catalog"
    rng = random.Random(0)
    with Catalog.open(directory, model) as catalog:
        populate_catalog(catalog, data)
    writers = [TrackingWriter(name, data) for name in "ab"]
    labeler = RevertingLabeler()
    operations = {
        "writes": lambda client: time.sleep(0.05) or client.info(),
        "compaction": lambda client: client.compact(),
        "backup": lambda client: client.backup(tmp_path / "backup"),
        "swap": lambda client: swap_or_revert_model(client, model, next_model),
    }

    for round_index, operation in zip(
        range(CRASH_ROUND_COUNT + 1), itertools.cycle(reversed(operations.values())), strict=False
    ):
        with ServerProcess(directory) as server, Client(server.url) as client, ThreadPoolExecutor(4) as pool:
            current_model = client.model
            assert client.info()["items"] == 40_000 + sum(writer.verify_writes(client) for writer in writers)
            labeler.verify_writes(client)
            model_event = find_model_event(client)
            assert current_model.digest == (model_event["model"]["after"] if model_event else model.digest)
            for row in (0, 20_000, 39_999):
                assert (
                    client.get_item(f"bulk{row}")["code"]
                    == current_model.encode(data.features[row % 600]).tobytes().hex()
                )
            if round_index < CRASH_ROUND_COUNT:
                futures = [
                    pool.submit(repeat_until_killed, server.url, action)
                    for action in (operation, *(writer.write_batch for writer in (*writers, labeler)))
                ]
                time.sleep(rng.uniform(0.05, 2))
                server.kill()
                for future in futures:
                    future.result()
            assert '"level":"error"' not in server.log
    assert all(writer.acknowledged_count for writer in writers)
    assert labeler.acknowledged_id
    with closing(sqlite3.connect(directory / "catalog.sqlite")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    if (tmp_path / "backup").exists():
        Catalog.restore(tmp_path / "backup", tmp_path / "restored")
        with Catalog.open(tmp_path / "restored") as restored:
            assert restored.info()["items"] % TrackingWriter.BATCH_SIZE == 0
    print(f"{CRASH_ROUND_COUNT} kills, {sum(writer.acknowledged_count for writer in writers)} acknowledged batches")


@pytest.fixture
def small_disk(tmp_path):
    if (
        not shutil.which("mount")
        or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", tmp_path]).returncode
    ):
        pytest.skip("mounting a small disk needs root")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


def test_full_disk_raises_storage_full_and_loses_no_data(small_disk, model_file, data, next_model, tmp_path_factory):
    (small_disk / "padding").write_bytes(bytes(8 << 20))
    stored_count = 0

    def upsert_batch(client):
        nonlocal stored_count
        client.upsert([str(stored_count + i) for i in range(600)], data.features)
        stored_count += 600

    with ServerProcess(small_disk / "catalog", "--model", model_file) as server, Client(server.url) as client:
        with pytest.raises(StorageFull):
            list(map(upsert_batch, [client] * 100))
        for operation in (
            client.compact,
            lambda: client.swap_model(next_model),
            lambda: client.backup(tmp_path_factory.mktemp("out") / "backup"),
        ):
            with pytest.raises(StorageFull):
                operation()
        assert client.info()["items"] == stored_count > 0
        assert client.search(item="0")["hits"][0]["id"] == "0"
        (small_disk / "padding").unlink()
        upsert_batch(client)
        server.kill()
    with Catalog.open(small_disk / "catalog") as catalog:
        assert catalog.info()["items"] == stored_count


def test_index_is_served_from_memory_when_its_disk_is_full(small_disk, tmp_path_factory, data, model):
    directory = tmp_path_factory.mktemp("catalog")
    (directory / "zerobit-index").symlink_to(small_disk)
    (small_disk / "padding").write_bytes(bytes(11 << 20))
    with Catalog.open(directory, model) as catalog:
        populate_catalog(catalog, data)
        assert catalog.search(item="bulk39999", rerank=False)["hits"][0]["distance"] == 0
        assert catalog.info()["items"] == 40_000


def test_saved_index_is_reused_unless_damaged(tmp_path, data, model, monkeypatch):
    with Catalog.open(tmp_path, model) as catalog:
        populate_catalog(catalog, data)
        catalog.delete_items(["bulk0", "bulk600"])
        expected = catalog.search_batch(data.features[:5], 100)
    indexed_keys = []
    build_rows = SegmentRows.build
    monkeypatch.setattr(SegmentRows, "build", lambda keys, *args: indexed_keys.extend(keys) or build_rows(keys, *args))

    def is_index_rebuilt_on_open():
        indexed_keys.clear()
        with Catalog.open(tmp_path) as reopened:
            assert reopened.search_batch(data.features[:5], 100) == expected
        return len(indexed_keys) > 30_000

    def flip_bit(path):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)

    index_directory = tmp_path / "zerobit-index"
    assert not is_index_rebuilt_on_open()
    for damage, pattern in [
        (flip_bit, "*/code_words"),
        (flip_bit, "manifest"),
        (Path.unlink, "*/record_json"),
        (None, None),
    ]:
        if pattern is None:
            shutil.rmtree(index_directory)
        else:
            damage(next(index_directory.glob(pattern)))
        assert is_index_rebuilt_on_open()
        assert not is_index_rebuilt_on_open()


def test_saved_index_from_another_history_is_ignored(tmp_path, data, model):
    for name in "ab":
        with Catalog.open(tmp_path / name, model) as catalog:
            catalog.upsert([name], data.features[:1])
    shutil.copy(tmp_path / "a" / "catalog.sqlite", tmp_path / "b")
    with Catalog.open(tmp_path / "b") as catalog:
        assert catalog.search(data.features[0])["hits"][0]["id"] == "a"


def test_compaction_reclaims_disk_space(local, data, tmp_path):
    def get_total_bytes():
        return sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())

    populate_catalog(local, data)
    local.compact()
    full_bytes = get_total_bytes()
    local.delete_items([f"bulk{i}" for i in range(36_000)])
    assert local.compact() == {"items": 4_000}
    assert get_total_bytes() < full_bytes / 4


def test_open_rejects_locked_directory_and_wrong_or_damaged_model(tmp_path, model, next_model):
    with Catalog.open(tmp_path / "catalog", model):
        with pytest.raises(Conflict, match="Another process"):
            Catalog.open(tmp_path / "catalog")
        assert "Another process" in run_cli("serve", tmp_path / "catalog", check=False).stderr
    with pytest.raises(ModelMismatch, match="belongs to model"):
        Catalog.open(tmp_path / "catalog", next_model)
    (tmp_path / "damaged.zb").write_bytes(model.to_bytes()[:-9])
    with pytest.raises(UnreadableFile):
        Catalog.open(tmp_path / "new", tmp_path / "damaged.zb")
    assert not (tmp_path / "new").exists()


def test_newer_catalog_format_is_rejected(tmp_path, model):
    Catalog.open(tmp_path, model).close()
    with closing(sqlite3.connect(tmp_path / "catalog.sqlite")) as connection, connection:
        connection.execute("UPDATE head SET format = format + 1")
    with pytest.raises(UnreadableFile, match="Upgrade zerobit"):
        Catalog.open(tmp_path)
