"""Checks the `if_version` of a write. The caller must hold the write transaction."""

from collections.abc import Iterable

from zerobit_service.catalog.classes.registry import ClassRegistry
from zerobit_service.errors import Conflict
from zerobit_service.store.reader import CatalogReader

ABSENT_VERSION = 0  # of an item or class that does not exist


def _check_version(subject: str, name: str, version: int, expected_version: int) -> None:
    if version != expected_version:
        state = "does not exist" if version == ABSENT_VERSION else f"has version {version}"
        raise Conflict(
            f"The {subject} {name!r:.100} {state}, but if_version is {expected_version}. "
            "Nothing was written. Read it again, and retry."
        )


def check_item_versions(reader: CatalogReader, expected_versions: Iterable[tuple[str, int | None]]) -> None:
    """`expected_versions` pairs ids with versions. None requires nothing."""
    if required := [(item_id, version) for item_id, version in expected_versions if version is not None]:
        versions = reader.read_versions_by_id([item_id for item_id, _ in required])
        for item_id, expected_version in required:
            _check_version("item", item_id, versions.get(item_id, ABSENT_VERSION), expected_version)


def check_class_version(registry: ClassRegistry, name: str, expected_version: int | None) -> None:
    if expected_version is not None:
        version = registry.get_version(name) if name in registry.entries else ABSENT_VERSION
        _check_version("class", name, version, expected_version)
