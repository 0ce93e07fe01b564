"""Loads a Dataset from a dataset file, a table, an xlsa17 directory or a directory of images, and saves one."""

from __future__ import annotations  # so that inspect.signature works without the TYPE_CHECKING imports

import dataclasses
import json
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from zerobit.common.names import convert_name_to_text, format_name_list, normalize_name
from zerobit.common.output_files import check_suffix, write_atomically
from zerobit.common.progress import StageProgressCallback
from zerobit.data.class_tables import XLSA_FEATURES_FILE_NAME, XLSA_SPLITS_FILE_NAME, ClassTable, read_class_table
from zerobit.data.dataset import UNLABELED, Dataset
from zerobit.data.dataset_builders import add_class_text_embeddings, build_dataset
from zerobit.data.feature_readers import ItemTable, get_expected_input
from zerobit.data.label_join import EMPTY_CLASS_TABLE, build_labeled_dataset, resolve_label_cells
from zerobit.encoders import create_encoder, describe_backbone
from zerobit.encoders.image.image_files import has_image_files
from zerobit.errors import InvalidInput
from zerobit.io.column_names import (
    CLASS_OPTION_NAMES,
    ITEM_OPTION_NAMES,
    ColumnOptions,
    reject_options,
    validate_column_options,
)
from zerobit.io.formats.array_files import PICKLED_ARRAY_MESSAGE, read_arrays
from zerobit.io.item_roles import ExpectedInput
from zerobit.io.label_cells import LabelCell
from zerobit.io.table import translate_read_errors

if TYPE_CHECKING:
    from zerobit.model import Model

log = logging.getLogger(__name__)

# The arrays of `att_splits.mat` that hold each split's 1-based row numbers.
_SPLITS_BY_XLSA_KEY = {"trainval_loc": "train", "test_seen_loc": "test_seen", "test_unseen_loc": "test_unseen"}


def load_dataset(
    path: str | Path,
    attributes: str | Path | None = None,
    backbone: str | None = None,
    progress: StageProgressCallback | None = None,
    *,
    labels: str | Path | None = None,
    model: Model | None = None,
    multi_label: bool | None = None,
    **columns: Unpack[ColumnOptions],
) -> Dataset:
    """Read a dataset from a file or directory, embedding its items if they are images or texts.

    Unusable images and texts are skipped, each with a warning on the `zerobit` logger. The role that was inferred
    for each column is logged at INFO.

    Args:
        path: A dataset file (`.npz`); a table of features, texts or embedded images, or a directory of its shards;
            a directory of images with one subdirectory per class; or an xlsa17 directory.
        attributes: The path of a class table with one row per class, or of a list of class names. It replaces the
            attributes of a dataset file.
        backbone: The Hugging Face id or the directory of the model that embeds the images or texts. For features,
            it is the model that produced them, and is used to embed the class names.
        progress: Called as `progress(stage, fraction)` while images or texts are embedded, with `fraction` from 0
            to 1.
        labels: The path of a list or table with each row's class. It overrides a table's label column, or the
            subdirectories of images.
        model: The model to be evaluated on the data. Its backbone embeds the items, its classes are the default
            for `attributes`, and data without a split becomes test data.
        multi_label: Whether a row may have several classes. By default, whether `model` is multi-label or a label
            cell lists several.
        **columns: Column names that override the inferred roles: `id_column`, `feature_columns`, `text_column`,
            `label_column` and `split_column` in `path`; `key_column` in `labels`; and `name_column`,
            `description_column` and `attribute_columns` in `attributes`. `label_numbers` ("position" or "name")
            selects how numeric labels refer to the classes of a published benchmark.

    Returns:
        A `Dataset` with `features` of shape `(rows, dims)`, `labels` of shape `(rows,)` and `attributes` of shape
        `(classes, attributes)`. If the backbone can embed text, it has `words` of shape `(classes, dims)`.

    Raises:
        InvalidInput: A file is missing or malformed, a column's role is ambiguous, or an option has no effect.
        MissingExtra: The file format or the backbone needs an optional dependency.
    """
    options = validate_column_options(columns)
    if multi_label is None and model and model.multi_label:
        multi_label = True
    dataset = load_training_data(Path(path), model, attributes, labels, progress, options, backbone, multi_label)
    if multi_label is False and dataset.multi_label:
        raise InvalidInput(f"{path} is a multi-label dataset, but the 'multi_label' option is off.")
    if multi_label:
        dataset = dataclasses.replace(dataset, multi_label=True)
    return _prepare_for_evaluation(dataset, model) if model else dataset


def load_training_data(
    path: Path,
    model: Model | None,
    class_table_path: str | Path | None,
    labels_path: str | Path | None,
    progress: StageProgressCallback | None,
    options: ColumnOptions,
    backbone: str | None = None,
    multi_label: bool | None = None,
) -> Dataset:
    """Read data as `load_dataset` does, but without making it test data for `model`."""
    if not path.exists():
        raise InvalidInput(f"{path} does not exist.")
    explicit_table = read_class_table(class_table_path, **options) if class_table_path else None
    class_table = explicit_table or _build_model_class_table(model)
    model_encoder = create_encoder(model.source) if model else None

    labels_path = Path(labels_path) if labels_path else None
    xlsa_directory = path.parent if path.name in (XLSA_FEATURES_FILE_NAME, XLSA_SPLITS_FILE_NAME) else path
    is_xlsa = (xlsa_directory / XLSA_SPLITS_FILE_NAME).exists()
    saved_dataset = None if labels_path else read_dataset_file(path, explicit_table)
    is_image_directory = not is_xlsa and has_image_files(path)
    if not explicit_table:
        reject_options(options, CLASS_OPTION_NAMES, "without a class table")
    if not class_table.is_numbered:
        reject_options(options, ["label_numbers"], "without the class table of xlsa17, AwA or CUB")
    if not labels_path:
        reject_options(options, ["key_column"], "without the 'labels' option")
    if is_xlsa or saved_dataset or is_image_directory:
        option_names = [*ITEM_OPTION_NAMES, "split_column", *([] if labels_path else ["label_column"])]
        reject_options(options, option_names, f"on {path}, which is not a table")

    has_precomputed_features = not is_image_directory
    if is_xlsa:
        if labels_path:
            raise InvalidInput(f"The 'labels' option has no effect on {path}, which has its own labels. Omit it.")
        dataset = _replace_class_table(_read_xlsa_dataset(xlsa_directory), explicit_table)
    elif saved_dataset:
        dataset = saved_dataset
        sizes = (f"{size:,}" for size in (*dataset.features.shape, *dataset.attributes.shape))
        log.info("Read %s: %s rows of %s features, and %s classes with %s attributes.", path, *sizes)
    elif is_image_directory:
        dataset = build_dataset(path, labels_path, class_table, backbone, progress, model, options, multi_label)
    else:
        item_table = ItemTable.open(path, options, _infer_expected_input(model, backbone, class_table))
        dataset = build_dataset(item_table, labels_path, class_table, backbone, progress, model, options, multi_label)
        has_precomputed_features = bool(item_table.roles.feature_columns)

    # Precomputed features get class text embeddings only if `backbone`, `model` or their own source has an encoder.
    if has_precomputed_features:
        if backbone:
            dataset = dataclasses.replace(dataset, source=_describe_text_backbone(backbone, path), words=None)
        elif model and model.has_text_projection and model_encoder and dataset.features.shape[1] == model.dims:
            source = dataset.source if create_encoder(dataset.source) else model.source
            dataset = dataclasses.replace(dataset, source=source)
        elif not explicit_table or explicit_table.attribute_names:
            return dataset
    if dataset.words is not None or (model and not model.has_text_projection):
        return dataset
    return add_class_text_embeddings(dataset)


def _infer_expected_input(model: Model | None, backbone: str | None, class_table: ClassTable) -> ExpectedInput:
    """For a table that has both texts and features: a backbone selects the texts, and attributes the features."""
    if model:
        return get_expected_input(model)
    if backbone:
        return ExpectedInput(takes_texts=True)
    return ExpectedInput(takes_texts=False if class_table.attribute_names else None)


def _describe_text_backbone(backbone: str, path: Path) -> dict[str, Any]:
    """The `source` record of `backbone`, which must be able to embed class names for the features at `path`."""
    source = describe_backbone(backbone, "text")
    encoder = create_encoder(source)
    if not (encoder and encoder.can_embed_text()):
        raise InvalidInput(f"{path} already holds features, and the backbone {backbone} cannot embed class names.")
    return source


def _build_model_class_table(model: Model | None) -> ClassTable:
    """The model's classes. Attributes that are text embeddings are omitted if its backbone can recompute them."""
    if model is None:
        return EMPTY_CLASS_TABLE
    origin = "The model's class table"
    if not model.attribute_names or (model.has_text_embedding_attributes and create_encoder(model.source)):
        return ClassTable.from_names(origin, model.class_names, model.class_texts)
    is_described = ~np.isnan(model.class_attributes).all(axis=1)
    return ClassTable(
        origin,
        tuple(compress(model.class_names, is_described)),
        model.class_attributes[is_described],
        model.attribute_names,
        descriptions=tuple(compress(model.class_texts, is_described)),
    )


def _prepare_for_evaluation(dataset: Dataset, model: Model) -> Dataset:
    """A copy with the model's spelling of the class names and, if `dataset` has no split, only test rows."""
    class_names = _match_model_class_names(dataset.class_names, model)
    if dataset.attribute_names == model.attribute_names != ():
        _check_renamed_classes(class_names, dataset.attributes, model)
    split = dataset.split
    if split is None:
        seen_classes = np.flatnonzero(np.isin(class_names, list(compress(model.class_names, model.seen))))
        split = np.where(np.isin(dataset.labels, seen_classes), "test_seen", "test_unseen")
        if (split == "test_seen").any() or (dataset.multi_label and len(seen_classes)):
            log.warning("The data has no split, so every row is tested. Any training rows in it inflate the metrics.")
    return dataclasses.replace(dataset, class_names=class_names, split=split)


def _match_model_class_names(class_names: tuple[str, ...], model: Model) -> tuple[str, ...]:
    """Replace each name that matches one of the model's one-to-one after normalisation.

    A second pass also ignores a numeric prefix and camel case, so that "01.ant" matches "ant".
    """
    for make_key in (normalize_name, lambda name: normalize_name(convert_name_to_text(name))):
        unmatched_model_names = [name for name in model.class_names if name not in class_names]
        unmatched_data_names = [name for name in class_names if name not in model.class_names]
        key_counts = Counter(map(make_key, unmatched_model_names + unmatched_data_names))
        model_names_by_key = {make_key(name): name for name in unmatched_model_names if key_counts[make_key(name)] == 2}
        class_names = tuple(
            name if name in model.class_names else model_names_by_key.get(make_key(name), name) for name in class_names
        )
    return class_names


def _check_renamed_classes(class_names: tuple[str, ...], attributes: np.ndarray, model: Model) -> None:
    """Reject a class that is new to `model` but has the attributes of a seen class that `class_names` lacks."""
    seen_classes = zip(compress(model.class_names, model.seen), model.class_attributes[model.seen], strict=True)
    absent_names_by_attributes = {row.tobytes(): name for name, row in seen_classes if name not in class_names}
    for name, row in zip(class_names, attributes, strict=True):
        if name not in model.class_names and (model_name := absent_names_by_attributes.get(row.tobytes())):
            raise InvalidInput(
                f"{name!r} is described exactly as the trained class {model_name!r}, which the data lacks. "
                f"It would be scored as unseen. Rename it to {model_name!r}."
            )


def save_dataset(dataset: Dataset, path: str | Path, *, notes: str | None = None) -> None:
    """Write a dataset file: an `.npz` archive that `load_dataset` reads without pickle.

    The file is written atomically, and replaces any file at `path`.

    Args:
        dataset: The dataset. Each field that is set becomes an array of the same name and shape, such as `features`
            `(rows, dims)`, `labels` `(rows,)` and `attributes` `(classes, attributes)`. `source` becomes JSON text.
        path: The file to write, in a directory that exists. Its name should end in `.npz`; no suffix is added.
        notes: Free text to store under the key `notes`. `load_dataset` ignores it.

    Raises:
        InvalidInput: `path` is a directory, is in a directory that does not exist, or has another format's suffix.
    """
    check_suffix(path, ".npz")
    values = {"notes": notes} | {field.name: getattr(dataset, field.name) for field in dataclasses.fields(dataset)}
    values["source"] = json.dumps(dict(dataset.source)) if dataset.source else None
    for field_name in ("examples_only", "class_texts", "feature_names", "from_table", "multi_label"):
        values[field_name] = getattr(dataset, field_name) or None
    del values["texts"]
    values["class_names"] = np.array(dataset.class_names, str)
    if not dataset.attribute_names:
        values |= {"attributes": None, "attribute_names": None}
    arrays: dict[str, Any] = {key: value for key, value in values.items() if value is not None}
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)


@contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    """Add `path` to the start of the message of an InvalidInput."""
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from error


def read_dataset_file(path: Path, class_table: ClassTable | None = None) -> Dataset | None:
    """Read a dataset file, or return None for another file. `class_table` replaces its classes if it is given."""
    if path.suffix.lower() != ".npz":
        return None
    with translate_read_errors(path, "a NumPy archive"), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        if "class_names" not in archive and "attributes" not in archive:
            return None
        if missing_keys := [key for key in ("features", "class_names") if key not in archive]:
            raise InvalidInput(
                f"{path} lacks {format_name_list(missing_keys)}. It has {format_name_list(archive.files, 10)}."
            )
        values: dict[str, Any] = {}
        for key in {field.name for field in dataclasses.fields(Dataset)} & set(archive.files) - {"texts"}:
            try:
                values[key] = archive[key]
            except ValueError as error:
                raise InvalidInput(f"{path}: the array {key!r} {PICKLED_ARRAY_MESSAGE}.") from error
        values["source"] = json.loads(str(values.get("source", "{}")))
    with _prefix_errors(path):
        for key in {"class_names", "attribute_names", "split"} & set(values):
            values[key] = np.ravel(np.char.decode(values[key]) if values[key].dtype.kind == "S" else values[key])
        if class_table:
            for key in ("attributes", "attribute_names", "instance_attributes", "words"):
                values.pop(key, None)
        dataset = Dataset(**values)
    return _replace_class_table(dataset, class_table)


def _replace_class_table(dataset: Dataset, class_table: ClassTable | None) -> Dataset:
    """The rows of `dataset`, joined by class name to `class_table` if it is given."""
    if class_table is None:
        return dataset
    labels: list[LabelCell] = ["" if label == UNLABELED else dataset.class_names[label] for label in dataset.labels]
    if (matrix := dataset.label_matrix) is not None:
        if ((matrix == UNLABELED).any(axis=1) & (matrix != UNLABELED).any(axis=1)).any():
            raise InvalidInput("The classes of a dataset with partly labelled rows cannot be replaced. Omit the table.")
        labels = ["" if UNLABELED in row else list(compress(dataset.class_names, row)) for row in matrix]
    labels = resolve_label_cells(labels, class_table, dataset.multi_label)
    return build_labeled_dataset(dataset.features, labels, class_table, dataset.split, dataset.source)


def _read_xlsa_dataset(directory: Path) -> Dataset:
    """Read xlsa17's two MATLAB files. Rows that are in none of the three splits are dropped."""
    features_path = directory / XLSA_FEATURES_FILE_NAME
    splits_path = directory / XLSA_SPLITS_FILE_NAME
    if not features_path.exists():
        raise InvalidInput(f"{directory} has att_splits.mat but not res101.mat, which holds the features.")
    class_table = read_class_table(splits_path)
    item_table = ItemTable.open(features_path, {}, ExpectedInput(takes_texts=False))
    dataset = build_dataset(item_table, None, class_table, backbone=None, progress=None, model=None, options={})
    arrays = read_arrays(splits_path)
    split = np.full(len(dataset.labels), "", dtype="U11")
    for key, split_name in _SPLITS_BY_XLSA_KEY.items():
        with translate_read_errors(splits_path, "xlsa17's splits"):
            rows = arrays[key][:].ravel().astype(np.int64) - 1
        if ((rows < 0) | (rows >= len(split))).any():
            raise InvalidInput(f"{key} in {splits_path} has an index outside the {len(split)} images of res101.mat.")
        if (split[rows] != "").any():
            raise InvalidInput(f"{key} in {splits_path} overlaps another split.")
        split[rows] = split_name
    has_split = split != ""
    log.info("Left out %d rows of %s that are in no split.", (~has_split).sum(), features_path)
    selection = slice(None) if has_split.all() else has_split  # a slice does not copy the features
    with _prefix_errors(directory):
        return dataclasses.replace(
            dataset, features=dataset.features[selection], labels=dataset.labels[selection], split=split[selection]
        )
