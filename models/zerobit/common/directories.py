"""Directory locks, directory fsync, and temporary directories that are reclaimed after their process is killed."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

# Marks a temporary directory whose creator acquired its lock. If that lock is free, the directory is orphaned.
OWNER_MARKER_FILE_NAME = "owned"


def lock_directory(directory: Path) -> AbstractContextManager[Any]:
    """An exclusive lock, released on exit or when the process ends. Entering raises TimeoutError if it is held."""
    from filelock import FileLock

    return FileLock(directory / "zerobit.lock", blocking=False, thread_local=False)


@contextmanager
def create_temporary_directory(parent: str | Path | None, prefix: str = "zerobit-private-") -> Iterator[Path]:
    """Yield a locked temporary directory in `parent`, after removing orphaned ones with the same `prefix`."""
    parent = Path(parent or tempfile.gettempdir())
    parent.mkdir(parents=True, exist_ok=True)
    for marker_path in parent.glob(f"{prefix}*/{OWNER_MARKER_FILE_NAME}"):
        with suppress(OSError), lock_directory(marker_path.parent):
            shutil.rmtree(marker_path.parent)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as directory_name:
        directory = Path(directory_name)
        with lock_directory(directory):
            # Created after locking; otherwise another process could remove the directory as an orphan.
            (directory / OWNER_MARKER_FILE_NAME).touch()
            yield directory


def sync_directory(directory: Path) -> None:
    """Call fsync on `directory`, which makes a new or renamed entry durable."""
    with suppress(PermissionError):  # Windows cannot open a directory, and journals its entries
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
