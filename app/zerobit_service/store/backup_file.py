"""Writes and verifies backups: SQLite files whose header holds an XXH3 checksum of the whole file."""

import errno
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import xxhash

from zerobit.errors import UnreadableFile

SQLITE_HEADER_BYTES = 100
# The header's user version and application id, which SQLite reserves for applications. Both are zero in a catalog.
CHECKSUM_HEADER_SLICES = slice(60, 64), slice(68, 72)
READ_CHUNK_BYTES = 1 << 20  # bounds memory


def _compute_checksums(path: Path) -> tuple[bytes, bytes]:
    """Return the checksum stored in the header, and that of the file's content with the checksum fields zeroed."""
    with path.open("rb") as file:
        header = bytearray(file.read(SQLITE_HEADER_BYTES))
        stored_checksum = b"".join(header[field] for field in CHECKSUM_HEADER_SLICES)
        for field in CHECKSUM_HEADER_SLICES:
            header[field] = bytes(4)
        hasher = xxhash.xxh3_64(header)
        while chunk := file.read(READ_CHUNK_BYTES):
            hasher.update(chunk)
    return stored_checksum, hasher.digest()


def _write_checksum_fields(path: Path, checksum: bytes) -> None:
    with path.open("r+b") as file:
        for field, field_bytes in zip(CHECKSUM_HEADER_SLICES, (checksum[:4], checksum[4:]), strict=True):
            file.seek(field.start)
            file.write(field_bytes)


def write_checksum(path: Path) -> None:
    _, checksum = _compute_checksums(path)
    _write_checksum_fields(path, checksum)


def copy_and_verify_backup(backup_path: Path, copy_path: Path) -> bool:
    """Copy a backup, or the database file of a catalog that may be in use, to `copy_path`.

    Returns True if a checksum verified the copy, and False if it has none and passed only SQLite's integrity check.
    """
    error_prefix = f"{backup_path} is damaged, or is not a file that `zerobit backup` wrote"
    if not backup_path.is_file():
        raise UnreadableFile(f"There is no backup file {backup_path}.")
    # A file without a journal is complete. Opening it as immutable also works on a read-only file system.
    has_journal = any(Path(f"{backup_path.resolve()}{suffix}").exists() for suffix in ("-wal", "-journal"))
    uri = f"{backup_path.resolve().as_uri()}?mode=ro&immutable={int(not has_journal)}"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as source:
            if source.execute("SELECT * FROM pragma_user_version, pragma_application_id").fetchone() != (0, 0):
                shutil.copyfile(backup_path, copy_path)
                stored_checksum, actual_checksum = _compute_checksums(copy_path)
                if stored_checksum != actual_checksum:
                    raise UnreadableFile(f"{error_prefix}: its content does not match its checksum.")
                _write_checksum_fields(copy_path, bytes(8))
                return True
            with closing(sqlite3.connect(copy_path)) as target:
                source.backup(target)
                integrity_report = target.execute("PRAGMA integrity_check(1)").fetchone()[0]
                if integrity_report != "ok":
                    raise UnreadableFile(f"{error_prefix}: {integrity_report}.")
            return False
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL:
            raise OSError(errno.ENOSPC, "There is not enough disk space to restore the backup") from error
        raise UnreadableFile(f"{error_prefix}: {error}.") from error
