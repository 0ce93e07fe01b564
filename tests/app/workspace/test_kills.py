"""SIGKILL of a workspace's server while it creates, deletes and writes to several catalogs."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg

from tests.support.processes import ServerProcess, repeat_until_killed, wait_until
from tests.support.tracking_writer import TrackingWriter
from zerobit_service import Workspace
from zerobit_service.workspace.facade import get_manager

CRASH_ROUND_COUNT = int(os.environ.get("ZEROBIT_CRASH_ROUNDS", 1))
BACKUP_ITEM_COUNT = 600


class CatalogChurn:
    """Creates and deletes one catalog, and records whether it may exist. An unacknowledged request allows both."""

    def __init__(self, name, backup_path):
        self.name = name
        self.backup_path = backup_path
        self.possible_states = {False}
        self.acknowledged_count = 0

    def toggle_catalog(self, client):
        (exists,) = self.possible_states
        self.possible_states = {True, False}
        if exists:
            client.delete_catalog(self.name)
        else:
            client.create_catalog(self.name, file=self.backup_path)
        self.possible_states = {not exists}
        self.acknowledged_count += 1

    def verify_catalog(self, workspace):
        exists = self.name in [entry["name"] for entry in workspace.list_catalogs()["catalogs"]]
        assert exists in self.possible_states, "an acknowledged creation or deletion was lost"
        assert not exists or workspace.get_catalog(self.name)["item_count"] == BACKUP_ITEM_COUNT
        self.possible_states = {exists}


def count_stored_catalogs(directory, database_url):
    if database_url is None:
        return len(list(directory.rglob("catalog.sqlite")))
    with psycopg.connect(database_url) as connection:
        return connection.execute("SELECT count(*) FROM pg_namespace WHERE nspname LIKE 'zerobit%'").fetchone()[0]


def test_sigkill_loses_nothing_acknowledged_and_leaves_no_partial_catalog(tmp_path, database_url, local, model, data):
    directory = tmp_path / "workspace"
    local.upsert(range(BACKUP_ITEM_COUNT), data.features)
    local.backup(tmp_path / "items.backup")
    writers = [TrackingWriter(name, data) for name in "ab"]
    churns = [CatalogChurn(name, tmp_path / "items.backup") for name in "cde"]
    with Workspace.open(directory, database_url=database_url) as workspace:
        for writer in writers:
            workspace.create_catalog(writer.name, file=model)
    actions = [(writer.name, writer.write_batch) for writer in writers]
    actions += [(None, churn.toggle_catalog) for churn in churns]
    rng = random.Random(0)

    for round_number in range(1, CRASH_ROUND_COUNT + 1):
        with (
            ThreadPoolExecutor(len(actions)) as pool,
            ServerProcess(None, "--workspace", directory, env={"ZEROBIT_DATABASE_URL": database_url or ""}) as server,
        ):
            futures = [pool.submit(repeat_until_killed, server.url, action, name) for name, action in actions]
            trackers = [*writers, *churns]
            wait_until(lambda: all(tracker.acknowledged_count >= 2 * round_number for tracker in trackers))  # noqa: B023
            time.sleep(rng.uniform(0, 0.3))
            assert not any(future.done() for future in futures), server.log
            server.kill()
            for future in futures:
                future.result()
            assert '"level":"error"' not in server.log

        with Workspace.open(directory, database_url=database_url) as workspace:
            for writer in writers:
                catalog = workspace.open_catalog(writer.name)
                assert catalog.info()["items"] == writer.verify_writes(catalog)
            for churn in churns:
                churn.verify_catalog(workspace)
            get_manager(workspace).sweep_catalogs()
            assert count_stored_catalogs(directory, database_url) == len(workspace.list_catalogs()["catalogs"])
