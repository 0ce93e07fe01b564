"""Builds a Dataset by reading or embedding items: from a list of texts, a table, or a directory of images."""

from __future__ import annotations  # so that inspect.signature works without the TYPE_CHECKING imports

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from zerobit.common.arrays import as_list
from zerobit.common.names import convert_name_to_text, format_name_list, normalize_name
from zerobit.common.progress import StageProgressCallback
from zerobit.common.sources import TUNED_KEY
from zerobit.data.class_tables import XLSA_FEATURES_FILE_NAME, ClassTable
from zerobit.data.dataset import Dataset, convert_label_cell
from zerobit.data.feature_readers import (
    FeatureReader,
    ItemTable,
    open_image_column,
    open_image_files,
    open_texts,
    open_vectors,
    require_image_encoder,
)
from zerobit.data.label_join import build_labeled_dataset, resolve_label_cells
from zerobit.encoders import Encoder, EncoderInput, create_encoder, describe_backbone
from zerobit.encoders.image.encoder import DEFAULT_IMAGE_BACKBONE, DEFAULT_IMAGE_TEXT_BACKBONE
from zerobit.encoders.image.image_files import find_image_files
from zerobit.encoders.text.encoder import DEFAULT_TEXT_BACKBONE, TextEncoder
from zerobit.errors import InvalidInput
from zerobit.io.column_names import SPLITS_BY_ALIAS, ColumnOptions
from zerobit.io.column_values import read_text_column
from zerobit.io.side_tables import read_labels

if TYPE_CHECKING:
    from zerobit.model import Model

log = logging.getLogger(__name__)


def dataset_of_texts(
    texts: Sequence[str],
    labels: Sequence[str | Sequence[str] | None] | None = None,
    classes: Sequence[str] | Mapping[str, str] = (),
    backbone: str = DEFAULT_TEXT_BACKBONE,
) -> Dataset:
    """Embed texts and their classes, and return a dataset to train on.

    Args:
        texts: `(rows,)` strings, one for each item.
        labels: `(rows,)` class names, with None for an unlabelled text. By default no text is labelled. Lists of
            names make the dataset multi-label.
        classes: Class names in addition to those in `labels`, or a mapping from class names to descriptions. A class
            is embedded from its description or, without one, from its name. A class with no labelled text is unseen.
        backbone: The Hugging Face id or the directory of a sentence-transformers model.

    Returns:
        A `Dataset` with `features` of shape `(rows, dims)` and `words` of shape `(classes, dims)`, where `dims` is
        the backbone's embedding size. A model trained on it takes texts as items.

    Raises:
        InvalidInput: `texts` is empty or holds a non-string, `labels` has a different length, or `backbone` is not
            a text model.
    """
    source = describe_backbone(backbone, "text")
    if isinstance(classes, str) or (labels is not None and len(labels) != len(texts)):
        raise InvalidInput(f"Expected a label for each of the {len(texts)} texts, and classes as a list of names.")
    descriptions = list(classes.values()) if isinstance(classes, Mapping) else []
    class_table = ClassTable.from_names("classes", list(classes), descriptions)
    label_names = None if labels is None else list(map(convert_label_cell, as_list(labels)))
    features = _embed_strings(_require_text_encoder(source), "text", texts)
    dataset = build_labeled_dataset(features, label_names, class_table, None, source)
    return add_class_text_embeddings(
        replace(dataset, texts=(texts,) if isinstance(texts, str) else tuple(as_list(texts)))
    )


def match_tuned_backbone(dataset: Dataset, source: Mapping[str, Any]) -> Dataset:
    """Embed the dataset's texts again if `source` is its backbone with other tuned weights, or else return it."""
    if dataset.source.get(TUNED_KEY) == source.get(TUNED_KEY) or dataset.source.get("weights") != source.get("weights"):
        return dataset
    if not dataset.texts:
        raise InvalidInput(
            "The data has features from the model's backbone with other fine-tuning, and no texts. Give the texts."
        )
    encoder, words = _require_text_encoder(source), dataset.words
    if words is not None and (has_text := np.array(list(map(bool, dataset.class_texts)), bool)).any():
        words = np.full_like(words, np.nan)
        words[has_text] = _embed_strings(encoder, "words", list(filter(None, dataset.class_texts)))
    features = _embed_strings(encoder, "text", dataset.texts)
    return replace(dataset, features=features, words=words, source=source, backbone_weights=None)


def embed_texts(model: Model, texts: Sequence[str], *, as_words: bool = False) -> np.ndarray:
    """Embed texts with the backbone that a model was trained with.

    Args:
        model: A model that was trained on texts. With `as_words`, any model whose backbone embeds class names.
        texts: `(rows,)` strings. A single string is one row.
        as_words: If false, the texts are items, and the result is features for the model's methods. If true, they
            are class names or descriptions, and each row of the result is a class's `words`.

    Returns:
        A float32 array of shape `(rows, model.dims)`.

    Raises:
        InvalidInput: `texts` is empty or holds a non-string, or the model's backbone cannot embed this input.
    """
    encoder = create_encoder(model.source)
    if encoder is None or not (model.has_text_projection if as_words else encoder.item_type == "text"):
        raise InvalidInput(f"This model's backbone does not read {'words' if as_words else 'texts as items'}.")
    return _embed_strings(encoder, "words" if as_words else "text", texts)


def _embed_strings(encoder: Encoder, input_kind: str, texts: Sequence[str]) -> np.ndarray:
    """`(texts, dims)` embeddings. `input_kind` is "text" for items, or "words" for class names and descriptions."""
    text_list = [texts] if isinstance(texts, str) else as_list(texts)
    if not text_list or not all(isinstance(text, str) for text in text_list):
        raise InvalidInput("Expected a list of one or more texts, all of them strings.")
    outputs = encoder.embed([EncoderInput(input_kind, text) for text in text_list])
    return np.array([output.features for output in outputs])


def add_class_text_embeddings(dataset: Dataset) -> Dataset:
    """A copy with `words` embedded from each class's description or name, if the dataset's backbone can embed text."""
    encoder = create_encoder(dataset.source)
    if encoder is None or not encoder.can_embed_text():
        return dataset
    descriptions = dataset.class_texts or [""] * len(dataset.class_names)
    class_texts = tuple(
        description or convert_name_to_text(name)
        for description, name in zip(descriptions, dataset.class_names, strict=True)
    )
    # With no classes, a placeholder is embedded so that the backbone's width is still checked.
    embeddings = _embed_strings(encoder, "words", class_texts or ["placeholder"])
    dims = dataset.features.shape[1]
    if embeddings.shape[1] != dims:
        raise InvalidInput(
            f"The features have {dims} values a row, but those of {dataset.source['backbone']} have "
            f"{embeddings.shape[1]}. Name the backbone that produced them."
        )
    return replace(dataset, words=embeddings[: len(class_texts)], class_texts=class_texts)


def build_dataset(
    items: ItemTable | Path,
    labels_path: Path | None,
    class_table: ClassTable,
    backbone: str | None,
    progress: StageProgressCallback | None,
    model: Model | None,
    options: ColumnOptions,
    multi_label: bool | None = None,
) -> Dataset:
    """A Dataset from a table or a directory of images. `labels_path` overrides the labels that those have."""
    reader, source = _open_items(items, class_table, backbone, model)
    labels = read_labels(labels_path, options, reader.read_identifiers()) if labels_path else None
    if isinstance(items, Path):
        path, stage, feature_names = items, "Reading images", []
        labels, split = _read_directory_labels(items, reader.read_identifiers().ids or (), labels, class_table)
    else:
        table, roles = items
        path, stage = table.path, "Reading texts" if roles.text_columns else "Reading images"
        feature_names = [] if roles.has_vector_cells else [table.column_names[index] for index in roles.feature_columns]
        split = None if roles.split_column is None else read_text_column(table, roles.split_column)
        if labels is None and roles.label_column is not None:
            labels = read_text_column(table, roles.label_column)
        elif labels is None and len(table.label_columns) > 1 and not options.get("label_column"):
            names = format_name_list(table.label_columns)
            raise InvalidInput(f"{path} has labels in {names}. Choose with the 'label_column' option.")
    label_cells = None if labels is None else resolve_label_cells(labels, class_table, multi_label)
    item_indices, features, texts = _read_all_features(reader, stage, progress if source else None)
    if labels is None and class_table.attribute_names and len(class_table.attribute_names) != features.shape[1]:
        raise InvalidInput(
            f"{path} has no 'class' or 'label' column. Name it in the 'label_column' option, "
            "or give each row's class in the 'labels' option."
        )
    label_cells = label_cells and [label_cells[index] for index in item_indices]
    split = split and [split[index] for index in item_indices]
    has_xlsa_labels = XLSA_FEATURES_FILE_NAME in (path.name, labels_path and labels_path.name)
    label_numbers = options.get("label_numbers") or ("position" if has_xlsa_labels else None)
    dataset = build_labeled_dataset(features, label_cells, class_table, split, source, label_numbers)
    return replace(dataset, feature_names=tuple(feature_names) if all(feature_names) else (), texts=tuple(texts))


def _open_items(
    items: ItemTable | Path, class_table: ClassTable, backbone: str | None, model: Model | None
) -> tuple[FeatureReader, dict[str, Any]]:
    """A reader of `items`, and the `source` of its encoder, which is empty for features."""
    if isinstance(items, Path) or items.roles.image_column is not None:
        # Classes without attributes need a backbone that can embed their names.
        default_backbone = DEFAULT_IMAGE_BACKBONE if class_table.attribute_names else DEFAULT_IMAGE_TEXT_BACKBONE
        source = dict(model.source) if model else describe_backbone(backbone or default_backbone)
        if isinstance(items, Path):
            return open_image_files(items, find_image_files(items), require_image_encoder(source, items)), source
        return open_image_column(items, require_image_encoder(source, items.table.path)), source
    if items.roles.text_columns:
        source = dict(model.source) if model else describe_backbone(backbone or DEFAULT_TEXT_BACKBONE, "text")
        return open_texts(items, _require_text_encoder(source)), source
    return open_vectors(items, model.dims if model else None), {}


def _read_directory_labels(
    directory: Path, ids: Sequence[str], labels: list[str] | None, class_table: ClassTable
) -> tuple[list[str], list[str] | None]:
    """The label and the split of each image, whose id is `[split/]class/...`. `labels` overrides the classes."""
    path_parts = [item_id.split("/") for item_id in ids]
    has_splits = _has_split_directories(directory, path_parts, class_table)
    if labels is None:
        subdirectories = [parts[has_splits:-1] for parts in path_parts]
        labels = [names[0] if names else "" for names in subdirectories]
        has_inner_classes = len({names[1] for names in subdirectories if len(names) > 1}) > 1
        if has_inner_classes and len({*labels} - {""}) == 1 and (name := max(labels)) not in class_table.names:
            raise InvalidInput(
                f"All images would have the class {name!r}. For its subdirectories, give {directory / name}."
            )
    if class_table.attribute_names and not all(labels):
        names = format_name_list((item_id for item_id, label in zip(ids, labels, strict=True) if not label), 3)
        raise InvalidInput(f"Expected one subdirectory per class in {directory}, but {names} is in none.")
    return labels, [parts[0] for parts in path_parts] if has_splits else None


def _has_split_directories(directory: Path, path_parts: list[list[str]], class_table: ClassTable) -> bool:
    """Whether the first component of every relative image path is a split, such as `train` or `test`.

    Raises InvalidInput if `train` has subdirectories but some of its siblings are not splits, unless a top-level
    directory is a class of `class_table`.
    """
    non_split_names = sorted({parts[0] for parts in path_parts if normalize_name(parts[0]) not in SPLITS_BY_ALIAS})
    if not non_split_names:
        return True
    has_train_classes = any(normalize_name(parts[0]) == "train" and len(parts) > 2 for parts in path_parts)
    top_level_directories = {parts[0] for parts in path_parts if len(parts) > 1}
    if has_train_classes and top_level_directories.isdisjoint(class_table.names):
        raise InvalidInput(
            f"{directory} has a train directory, so it should hold only splits, such as val or test; "
            f"got {format_name_list(non_split_names)}."
        )
    return False


def _require_text_encoder(source: Mapping[str, Any]) -> TextEncoder:
    encoder = create_encoder(source)
    if not isinstance(encoder, TextEncoder):
        raise InvalidInput(
            f"Texts as items need a sentence-transformers backbone, such as {DEFAULT_TEXT_BACKBONE}, "
            f"got {source.get('backbone', 'a model that was trained on plain features')}."
        )
    return encoder


def _read_all_features(
    reader: FeatureReader, stage: str, progress: StageProgressCallback | None
) -> tuple[list[int], np.ndarray, list[str]]:
    """The indices of the usable items, their float32 `(items, dims)` features and any texts. Logs each skipped item."""
    item_indices: list[int] = []
    texts: list[str] = []
    feature_chunks = []
    for chunk in reader:
        item_indices += chunk.item_indices
        texts += chunk.texts or ()
        feature_chunks.append(chunk.features)
        if progress:
            progress(stage, (len(item_indices) + len(reader.skip_messages)) / (reader.row_count or 1))
    for message in reader.skip_messages:
        log.warning("Skipped %s", message)
    reader.log_summary(len(item_indices), "labels")
    return item_indices, np.concatenate(feature_chunks), texts
