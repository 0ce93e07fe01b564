"""Backup, restore and migration with damaged files, open catalogs and killed processes."""

import errno
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from tests.support.paths import CATALOG_FIXTURES
from tests.support.processes import run_cli
from zerobit import UnreadableFile
from zerobit.common import directories
from zerobit_service import Catalog
from zerobit_service.errors import StorageFull
from zerobit_service.store import copying, migrations, storage
from zerobit_service.store.postgres import PostgresDatabase
from zerobit_service.store.sqlite import SQLiteDatabase

FORMAT_1_CATALOG = CATALOG_FIXTURES / "catalog-1.sqlite"


def run_until_killed(patch, call):
    """Run the code `patch` and `call` in a subprocess, and assert that it reaches `kill_self`, which sends SIGKILL."""
    prelude = "import os\nfrom zerobit_service import Catalog\nkill_self = lambda *_: os.kill(os.getpid(), 9)"
    script = f"{prelude}\n{patch}\n{call}"
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9


def test_backup_with_flipped_bit_is_rejected(local, data, tmp_path):
    local.upsert(list(map(str, range(100))), data.features[:100], metadata=[{"price": 1234}] * 100)
    local.backup(tmp_path / "backup")
    content = (tmp_path / "backup").read_bytes()
    for offset in (content.index(b"1234"), 60, 71, *random.Random(0).sample(range(len(content)), 20)):
        (tmp_path / "changed").write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        with pytest.raises(UnreadableFile, match="damaged"):
            Catalog.restore(tmp_path / "changed", tmp_path / "copy")
    assert not list((tmp_path / "copy").rglob("*.sqlite*"))


@pytest.mark.parametrize(
    "damage_sql",
    [
        "UPDATE features SET content = zeroblob(length(content))",
        "UPDATE features SET content = substr(content, 5) WHERE key = 1",
        "UPDATE items SET metadata = replace(metadata, '{', 'z')",
        "UPDATE items SET metadata = CAST(x'7b22ff223a317d' AS TEXT)",
        "UPDATE items SET slot_0 = NULL, slot_1 = NULL WHERE key = 1",
        "UPDATE items SET key = key + 1000 WHERE key = 1",
        "UPDATE classes SET description = replace(description, 'attribute0', 'attribute9')",
        "UPDATE head SET digest = 'a' || digest",
        "DROP TABLE thumbnails",
    ],
)
def test_backup_without_checksum_is_validated_by_content(damage_sql, tmp_path):
    with closing(sqlite3.connect(shutil.copy(FORMAT_1_CATALOG, tmp_path / "old"))) as connection, connection:
        connection.execute(damage_sql)
    with pytest.raises(UnreadableFile, match="damaged"):
        Catalog.restore(tmp_path / "old", tmp_path / "copy")


def test_open_catalog_file_restores_with_its_wal(local, data, tmp_path):
    local.upsert(list(map(str, range(50))), data.features[:50])
    local.compact()
    local.upsert(list(map(str, range(50, 150))), data.features[50:150])
    run_cli("restore", tmp_path / "catalog" / "catalog.sqlite", tmp_path / "copy")
    with Catalog.open(tmp_path / "copy") as copy:
        assert copy.list_items(200) == local.list_items(200)


def test_backup_that_was_opened_as_catalog_restores(local, data, tmp_path):
    (tmp_path / "used").mkdir()
    local.backup(tmp_path / "used" / "catalog.sqlite")
    with Catalog.open(tmp_path / "used") as catalog:
        catalog.upsert(["a"], data.features[:1])
    Catalog.restore(tmp_path / "used" / "catalog.sqlite", tmp_path / "copy")
    with Catalog.open(tmp_path / "copy") as copy:
        assert copy.info()["items"] == 1


def test_leftovers_of_killed_restore_or_backup_are_removed(tmp_path):
    catalog_directory = str(tmp_path / "copy")
    output_directory = tmp_path / "out"
    run_until_killed(
        "from zerobit_service.transfer import backup\nbackup.sync_file = kill_self",
        f"Catalog.restore({str(FORMAT_1_CATALOG)!r}, {catalog_directory!r})",
    )
    Catalog.restore(FORMAT_1_CATALOG, catalog_directory)
    assert [path.name for path in Path(catalog_directory).rglob("*") if path.is_file() and path.stat().st_size] == [
        "catalog.sqlite"
    ]
    output_directory.mkdir()
    patch = "from zerobit_service.store import backup_file\nbackup_file.write_checksum = kill_self"
    run_until_killed(patch, f"Catalog.open({catalog_directory!r}).backup({str(output_directory / 'backup')!r})")
    assert len(list(output_directory.iterdir())) == 1
    with Catalog.open(catalog_directory) as catalog:
        catalog.backup(output_directory / "backup")
    assert [path.name for path in output_directory.iterdir()] == ["backup"]


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_killed_migration_is_rolled_back(backend, tmp_path, request):
    url = request.getfixturevalue("postgres").create_database() if backend == "postgres" else None
    with closing(sqlite3.connect(shutil.copy(FORMAT_1_CATALOG, tmp_path / "catalog.sqlite"))) as sqlite_connection:
        if url:
            with psycopg.connect(url) as connection:
                for statement in migrations.MIGRATIONS[1]:
                    connection.execute(statement.format(key="BIGINT", bytes="BYTEA"))
                    table = statement.split()[2]
                    for row in sqlite_connection.execute(f"SELECT * FROM {table}"):
                        connection.execute(f"INSERT INTO {table} VALUES ({', '.join(['%s'] * len(row))})", row)
    patch = (
        "from zerobit_service.store.migrations import MIGRATIONS\n"
        "class KillingStatement: format = lambda *_, **__: kill_self()\n"
        "MIGRATIONS[len(MIGRATIONS) + 1] = 'DELETE FROM items', KillingStatement()"
    )
    run_until_killed(patch, f"Catalog.open({str(tmp_path)!r}, database_url={url!r})")
    with closing(psycopg.connect(url) if url else sqlite3.connect(tmp_path / "catalog.sqlite")) as connection:
        assert connection.execute("SELECT format FROM head").fetchone() == (1,)
    with Catalog.open(tmp_path, database_url=url) as catalog:
        assert catalog.search(item="a")["hits"][0]["id"] == "a"
        assert catalog.compact()["items"] > 1


def test_every_table_is_copied_or_declared_transient(local, tmp_path):
    with closing(sqlite3.connect(tmp_path / "catalog" / "catalog.sqlite")) as connection:
        names = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    names = {name for name in names if not name.startswith("item_words")}  # triggers fill the text index
    assert names == {*copying.LARGE_COLUMNS_BY_TABLE, *copying.TRANSIENT_TABLES, "jobs"}


def dump_database(path):
    """Return the schema's table names, and the rows of each table that a backup copies."""
    with closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as connection:
        names = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        query = "SELECT * FROM {} ORDER BY 1"
        return names, {
            name: connection.execute(query.format(name)).fetchall()
            for name in names & {*copying.LARGE_COLUMNS_BY_TABLE}
        }


@pytest.fixture(params=["sqlite", "postgres"])
def make_old_catalog(request, tmp_path):
    """Returns a function that copies a fixture, unmigrated, to a new catalog, and returns its database URL or None."""

    def copy_fixture(fixture):
        (tmp_path / "old").mkdir()
        if request.param == "sqlite":
            shutil.copy(fixture, tmp_path / "old" / "catalog.sqlite")
            return None
        url = request.getfixturevalue("postgres").create_database()
        with (
            closing(SQLiteDatabase(Path(shutil.copy(fixture, tmp_path)), "existing")) as source,
            closing(PostgresDatabase(url)) as target,
        ):
            copying.copy_catalog(source, target, False, lambda fraction: None)
        return url

    return copy_fixture


@pytest.mark.parametrize("version", range(1, migrations.get_latest_format()))
def test_backup_and_migration_keep_a_copy_in_the_earlier_format(version, make_old_catalog, tmp_path):
    fixture = CATALOG_FIXTURES / f"catalog-{version}.sqlite"
    directory = tmp_path / "old"
    url = make_old_catalog(fixture)
    run_cli("backup", *(["--database-url", url] if url else [directory]), tmp_path / "manual.backup")
    assert dump_database(tmp_path / "manual.backup") == dump_database(fixture)
    assert url or (directory / "catalog.sqlite").read_bytes() == fixture.read_bytes()

    for _ in range(2):
        Catalog.open(directory, database_url=url).close()
    (migration_backup,) = directory.glob("*.backup")
    assert migration_backup.name.startswith(f"catalog-format-{version}-")
    assert migration_backup.stat().st_mode & 0o777 == 0o600
    assert dump_database(migration_backup) == dump_database(fixture)
    Catalog.restore(migration_backup, tmp_path / "restored")


def test_failed_migration_backup_leaves_catalog_unmigrated(tmp_path, monkeypatch):
    def raise_disk_full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    shutil.copy(FORMAT_1_CATALOG, tmp_path / "catalog.sqlite")
    monkeypatch.setattr(storage, "write_backup", raise_disk_full)
    with pytest.raises(StorageFull, match="was not migrated"):
        Catalog.open(tmp_path)
    assert dump_database(tmp_path / "catalog.sqlite") == dump_database(FORMAT_1_CATALOG)
    Catalog.open(tmp_path, migration_backup=False).close()
    assert not list(tmp_path.glob("*.backup"))


def test_commits_and_renames_are_synced(tmp_path, model, monkeypatch):
    synced_paths = []
    fsync = directories.os.fsync
    monkeypatch.setattr(
        directories.os, "fsync", lambda fd: synced_paths.append(Path(f"/proc/self/fd/{fd}").resolve()) or fsync(fd)
    )
    model.save(tmp_path / "model.zb")
    assert synced_paths[-1] == tmp_path
    with closing(SQLiteDatabase(tmp_path / "catalog.sqlite", "exclusive")) as database:
        assert database.execute_standalone("PRAGMA synchronous") == [(3,)]  # EXTRA


def test_backup_contains_no_deleted_data(local, data, tmp_path):
    local.upsert(list(map(str, range(300))), data.features[:300], metadata=[{"note": "private " * 50}] * 300)
    local.upsert(["kept"], data.features[:1], metadata=[{"note": "public"}])
    local.delete_items(list(map(str, range(300))))
    local.backup(tmp_path / "backup")
    content = (tmp_path / "backup").read_bytes()
    assert b"public" in content
    assert b"private" not in content
