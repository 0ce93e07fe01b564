"""The inputs of the training run that produced a model, which retraining needs to repeat that run."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

# The paths that `zerobit train` reads: DATA, --attributes and --labels.
FILE_ROLES = ("data", "attributes", "labels")


class FileRecord(NamedTuple):
    path: str
    digest: str  # SHA-256 of the content, in hex


@dataclass(frozen=True)
class Provenance:
    """Not part of the model's digest. Every field is empty in a model file that has no provenance."""

    dataset_digest: str = ""  # SHA-256 of the features and labels, in hex
    files: Mapping[str, FileRecord] = field(default_factory=dict)  # keyed by FILE_ROLES
    columns: Mapping[str, Any] = field(default_factory=dict)  # the column options that `files` were read with
    class_renames: Mapping[str, str] = field(default_factory=dict)  # a permutation, from the data's to the model's
    settings: Mapping[str, float] = field(default_factory=dict)  # only those that the user fixed
    device: str | None = None
    refit_item_count: int = 0  # the size at which a catalog that started empty replaces this model; 0 for never

    def to_json(self) -> dict[str, Any]:
        """The fields that are not empty."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Provenance:
        """Ignores unknown fields, which a later release may add. Raises TypeError or ValueError for invalid ones."""
        values = dict(values)
        files = {role: FileRecord(*map(str, record)) for role, record in dict(values.get("files", {})).items()}
        if files and not {"data"} <= files.keys() <= set(FILE_ROLES):
            raise ValueError(f"Expected files with the roles {FILE_ROLES}, got {tuple(files)}.")
        return cls(
            dataset_digest=str(values.get("dataset_digest", "")),
            files=files,
            columns=dict(values.get("columns", {})),
            class_renames={old: str(new) for old, new in dict(values.get("class_renames", {})).items()},
            settings=dict(values.get("settings", {})),
            device=str(values["device"]) if values.get("device") else None,
            refit_item_count=int(values.get("refit_item_count", 0)),
        )

    def make_paths_relative(self, directory: Path) -> Provenance:
        """Relative to `directory`, or to `~` where the relative path would contain the home directory's name."""
        directory, home = directory.resolve(), Path(os.path.expanduser("~")).resolve()  # noqa: PTH111

        def make_relative(path: Path) -> str:
            if path.is_relative_to(home) and not directory.is_relative_to(home):
                return Path("~", path.relative_to(home)).as_posix()
            if path.anchor != directory.anchor:  # already relative, or on another Windows drive
                return path.as_posix()
            return f"./{path.relative_to(directory, walk_up=True).as_posix()}"  # a file name may start with ~

        return self._map_paths(lambda path: make_relative(Path(path)))

    def make_paths_absolute(self, directory: Path) -> Provenance:
        """The inverse of `make_paths_relative`."""
        return self._map_paths(lambda path: os.path.normpath(directory.resolve() / os.path.expanduser(path)))  # noqa: PTH111

    def _map_paths(self, convert_path: Callable[[str], str]) -> Provenance:
        files = {role: record._replace(path=convert_path(record.path)) for role, record in self.files.items()}
        return replace(self, files=files)
