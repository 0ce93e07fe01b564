"""The paths and column options of training data. Clients import this module, so it imports no file reader."""

from pathlib import Path
from typing import NamedTuple

from zerobit.io.column_names import ColumnOptions
from zerobit.model.provenance import FILE_ROLES


class TrainingFiles(NamedTuple):
    """The inputs of `load_dataset`. Without `data`, the other fields override those in a model's provenance."""

    data: Path | None = None
    attributes: Path | None = None
    labels: Path | None = None
    columns: ColumnOptions = ColumnOptions()

    def get_paths(self) -> dict[str, Path]:
        """Return the paths that are set, by field name."""
        return {role: path for role in FILE_ROLES if (path := getattr(self, role))}
