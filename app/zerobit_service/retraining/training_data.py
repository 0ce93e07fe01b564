"""Records a model's training files in its provenance, and reads them again for retraining."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

from zerobit.common.progress import StageProgressCallback
from zerobit.data.dataset import Dataset
from zerobit.data.digests import compute_dataset_digest, compute_path_digest
from zerobit.data.readers import load_training_data
from zerobit.errors import InvalidInput
from zerobit.io.column_names import ColumnOptions
from zerobit.model import Model
from zerobit.model.provenance import FileRecord, Provenance
from zerobit_service.retraining.class_renames import apply_renames, invert_renames
from zerobit_service.retraining.training_files import TrainingFiles


class PreviousTrainingData(NamedTuple):
    dataset: Dataset | None
    provenance: Provenance  # for the next model
    note: str | None = None  # why `dataset` is None, or that it is not the model's training data
    path: Path | None = None  # where `dataset` was read from


def compute_file_records(files: TrainingFiles) -> dict[str, FileRecord]:
    """Return each file's absolute path and digest by role, or nothing if one cannot be read twice, such as a pipe."""
    records = {}
    for role, path in files.get_paths().items():
        if (digest := compute_path_digest(path)) is None:
            return {}
        # The file name is not resolved, because a symbolic link's suffix determines the format.
        records[role] = FileRecord(str(path.parent.resolve() / path.name), digest)
    return records


def read_training_files(files: TrainingFiles, model: Model, progress: StageProgressCallback | None) -> Dataset:
    """Load `files` as a dataset.

    Without a class table, that of `model` is used: with its original class names, or else with its current ones.
    """

    def read_dataset(template_model: Model) -> Dataset:
        assert files.data
        return load_training_data(files.data, template_model, files.attributes, files.labels, progress, files.columns)

    if renames := model.provenance.class_renames:
        with suppress(InvalidInput):
            return read_dataset(replace(model, class_names=apply_renames(model.class_names, invert_renames(renames))))
    return read_dataset(model)


def load_previous_training_data(
    model: Model, data: Dataset | TrainingFiles, progress: StageProgressCallback | None
) -> PreviousTrainingData:
    """Load `data` if the caller supplied any, or else the files in the provenance of `model` if their digests match."""
    provenance = model.provenance
    if isinstance(data, Dataset):
        if (digest := compute_dataset_digest(data)) == provenance.dataset_digest:
            return PreviousTrainingData(data, provenance)
        next_provenance = replace(provenance, dataset_digest=digest, files={}, columns={})
        return PreviousTrainingData(data, next_provenance, _describe_difference("The given dataset", provenance))
    if data.data:
        return _load_supplied_files(model, data, progress)
    if provenance.files:
        return _load_recorded_files(model, data, progress)
    if data != TrainingFiles():
        raise InvalidInput("The model records no training files for these options to apply to. Give the 'data' option.")
    note = "The model records no training files. To use them, run `zerobit retrain` with the 'data' option."
    return PreviousTrainingData(None, provenance, note)


def _load_supplied_files(
    model: Model, files: TrainingFiles, progress: StageProgressCallback | None
) -> PreviousTrainingData:
    provenance = model.provenance
    records = compute_file_records(files)
    is_same_content = bool(records) and _get_digests(records).items() <= _get_digests(provenance.files).items()
    if is_same_content:
        files = files._replace(columns=cast("ColumnOptions", {**provenance.columns, **files.columns}))
    dataset = read_training_files(files, model, progress)
    digest = compute_dataset_digest(dataset)
    is_same_data = is_same_content or digest == provenance.dataset_digest
    note = None if is_same_data else _describe_difference(str(files.data), provenance)
    next_provenance = replace(provenance, dataset_digest=digest, files=records, columns=files.columns)
    return PreviousTrainingData(dataset, next_provenance, note, files.data)


def _load_recorded_files(
    model: Model, overrides: TrainingFiles, progress: StageProgressCallback | None
) -> PreviousTrainingData:
    """Load the files in the provenance of `model`, with `overrides` applied.

    An uploaded model can name any path, so no message reveals whether a file exists or what it contains.
    """
    provenance = model.provenance
    override_paths = overrides.get_paths()
    records = {role: record for role, record in provenance.files.items() if role not in override_paths}
    paths = {role: Path(record.path) for role, record in records.items()} | override_paths
    columns = cast("ColumnOptions", {**provenance.columns, **overrides.columns})
    files = TrainingFiles(**paths, columns=columns)

    def find_mismatched_path() -> str | None:
        return next((path for path, digest in records.values() if compute_path_digest(Path(path)) != digest), None)

    dataset = None
    mismatched_path = find_mismatched_path()
    if not mismatched_path:
        try:
            dataset = read_training_files(files, model, progress)
        except InvalidInput, TypeError:  # an unknown column option raises TypeError
            if overrides != TrainingFiles():
                raise
        mismatched_path = find_mismatched_path()  # a file may have changed while it was read
    if mismatched_path or dataset is None:
        cause = "is missing or has changed since training" if mismatched_path else "cannot be read"
        options = " and ".join(f"the {role!r} option" for role in files.get_paths())
        note = f"{mismatched_path or files.data} {cause}, so the earlier training data was not used. "
        return PreviousTrainingData(None, provenance, f"{note}Restore it, or run `zerobit retrain` with {options}.")
    records |= compute_file_records(overrides)
    next_provenance = replace(
        provenance, dataset_digest=compute_dataset_digest(dataset), files=records, columns=columns
    )
    return PreviousTrainingData(dataset, next_provenance, None, files.data)


def _get_digests(records: Mapping[str, FileRecord]) -> dict[str, str]:
    return {role: record.digest for role, record in records.items()}


def _describe_difference(subject: str, provenance: Provenance) -> str | None:
    if not provenance.dataset_digest:
        return None
    recorded_path = f" ({provenance.files['data'].path})" if provenance.files else ""
    return f"{subject} differs from the data that the model was trained on{recorded_path}, and was used instead."
