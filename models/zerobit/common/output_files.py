"""Validates output paths, and writes output files atomically."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zerobit.common.directories import create_temporary_directory, sync_directory
from zerobit.errors import InvalidInput

# Suffixes from which other programs infer a file's format. Any other suffix is allowed for every output.
_FORMAT_SUFFIXES = {
    *(".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".feather", ".xlsx", ".xls", ".sql"),
    *(".npy", ".npz", ".mat", ".h5", ".hdf5", ".pkl", ".pt", ".pth", ".onnx", ".faiss", ".html", ".htm", ".pdf"),
    *(".md", ".png", ".xml", ".yaml", ".gz", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst"),
}


def check_suffix(path: str | Path, *allowed_suffixes: str) -> None:
    """Reject a `path` whose suffix is that of a known format and is not in `allowed_suffixes`."""
    suffix = Path(path).suffix.lower()
    if suffix in _FORMAT_SUFFIXES and suffix not in allowed_suffixes:
        raise InvalidInput(f"{path} would not be a {suffix} file. End its name in {' or '.join(allowed_suffixes)}.")


def check_output_path(path: Path, *input_paths: Path | None) -> None:
    """Reject a `path` that is a directory, has no parent directory, or is an input. Call this before slow work."""
    if path.is_dir():
        raise InvalidInput(f"{path} is a directory. Give the name of the file to write.")
    if not path.parent.is_dir():
        raise InvalidInput(f"Cannot write {path}: the directory {path.parent} does not exist.")
    if path.exists() and any(
        input_path and input_path.exists() and path.samefile(input_path) for input_path in input_paths
    ):
        raise InvalidInput(f"{path} is also an input and would be overwritten. Choose another name.")


def sync_file(path: Path) -> None:
    """Call fsync on `path`, which makes its content durable."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path to write to. If the block succeeds, that file is synced and renamed to `path`."""
    path = Path(path)
    check_output_path(path)
    with create_temporary_directory(path.parent, ".zerobit-writing-") as directory:
        temporary_path = directory / "output"
        yield temporary_path
        sync_file(temporary_path)
        temporary_path.replace(path)
    sync_directory(path.parent)


def escape_spreadsheet_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula (CSV injection)."""
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text


def unescape_spreadsheet_formula(text: str) -> str:
    """The inverse of `escape_spreadsheet_formula`."""
    return text[1:] if text and escape_spreadsheet_formula(text[1:]) == text else text
