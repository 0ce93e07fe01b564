"""Exports a catalog's confirmed items and registered examples as a training dataset."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from zerobit.common.arrays import stack_optional_rows
from zerobit.common.names import format_name_list
from zerobit.data.dataset import UNLABELED, Dataset
from zerobit.data.readers import save_dataset
from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit_service.contract.label_sets import LabelSet, list_confirmed_names
from zerobit_service.contract.values import NO_CLASS_NAME
from zerobit_service.runtime.jobs import report_progress
from zerobit_service.store.reader import READ_BATCH_SIZE, CatalogReader
from zerobit_service.store.samples import build_label_matrix

MAX_UNLABELED_ROWS = 16_000  # documented; training also uses at most this many rows of a collection


class ClassSideInformation(NamedTuple):
    """The description of one class. A class that has only examples has none of these."""

    attributes: np.ndarray | None  # (attributes,)
    text: str | None
    text_embedding: np.ndarray | None  # (dims,)
    generation: int  # see `LabelSet`


def write_dataset(reader: CatalogReader, model: Model, classes: Mapping[str, ClassSideInformation], path: Path) -> None:
    """Write the dataset for the catalog's current `classes` to `path`, with notes for `read_dataset_notes`."""
    class_by_key = reader.read_confirmed_classes()
    audited_count = sum(class_by_key.pop(key, None) is not None for key in reader.audit.read_rows().keys.tolist())
    matrices, label_names, notes = _read_labeled_rows(reader, model, classes, class_by_key)
    if audited_count:
        notes.append(f"Left out the labels of {audited_count} audited items, which measure the accuracy.")
    if not label_names:
        raise InvalidInput(
            "No item has both stored features and a confirmed class, outside the audit. Confirm some first."
        )
    names_with_rows = {name for value in set(label_names) for name in list_confirmed_names(value)}
    descriptions = {
        name: description
        for name, description in sorted(classes.items())
        if name in names_with_rows or any(field is not None for field in description[:3])
    }
    names_without_attributes = tuple(
        name for name, description in descriptions.items() if description.attributes is None and model.attribute_names
    )
    if names_without_attributes:
        notes.append(
            "These classes have only examples or a text, so their attributes are unknown: "
            f"{format_name_list(names_without_attributes)}."
        )
    if model.start != "attributes":  # the other types of model also train on unlabelled rows
        matrices.append(reader.read_features(sample_unlabeled_keys(reader)).matrix.reshape(-1, model.dims))
        label_names += [None] * len(matrices[-1])
    labels = label_matrix = None
    if model.multi_label:
        generations = np.array([description.generation for description in descriptions.values()])
        label_matrix = build_label_matrix(label_names, tuple(descriptions), generations)
    else:
        index_by_name = {None: UNLABELED} | {name: index for index, name in enumerate(descriptions)}
        labels = np.array([index_by_name[name] for name in label_names])
    texts = tuple(description.text or "" for description in descriptions.values())
    has_text_embeddings = model.has_text_projection and (not model.has_text_embedding_attributes or any(texts))
    text_embeddings = [description.text_embedding for description in descriptions.values()]
    dataset = Dataset(
        np.concatenate(matrices),
        cast("np.ndarray", labels),
        tuple(descriptions),
        stack_optional_rows(
            [description.attributes for description in descriptions.values()], len(model.attribute_names)
        ),
        model.attribute_names,
        source=model.source,
        examples_only=names_without_attributes,
        feature_names=model.feature_names,
        words=stack_optional_rows(text_embeddings, model.dims) if has_text_embeddings else None,
        class_texts=texts if has_text_embeddings else (),
        label_matrix=label_matrix,
    )
    save_dataset(dataset, path, notes=json.dumps(notes))


def sample_unlabeled_keys(reader: CatalogReader) -> np.ndarray:
    """Return an even sample of the keys, without those of the confirmed items outside the audit."""
    key_count = reader.catalog_version.next_key
    keys = np.arange(0, key_count, 1 + key_count // MAX_UNLABELED_ROWS)
    confirmed_keys = [key for key, (annotation, _) in reader.read_labels(keys).items() if annotation.confirmed]
    return np.setdiff1d(keys, np.setdiff1d(confirmed_keys, reader.audit.read_rows().keys))


def _read_labeled_rows(
    reader: CatalogReader, model: Model, classes: Mapping[str, ClassSideInformation], class_by_key: dict[int, str]
) -> tuple[list[np.ndarray], list[str | None], list[str]]:
    """Read the confirmed items and the examples.

    Returns their float32 `(rows, dims)` matrices, the confirmation of each row, and notes on the omitted items.
    """
    matrices = []
    label_names: list[str | None] = []
    keys = [key for key, name in class_by_key.items() if name in classes or model.multi_label]
    for start in range(0, len(keys), READ_BATCH_SIZE):
        report_progress("Exporting", start / len(keys))
        features = reader.read_features(keys[start : start + READ_BATCH_SIZE])
        matrices.append(features.matrix.reshape(-1, model.dims))
        label_names += map(class_by_key.__getitem__, features.keys)
    notes = []
    if len(label_names) < len(keys):
        notes.append(f"Left out {len(keys) - len(label_names)} confirmed items that have no stored features.")
    deleted_class_counts = Counter(
        name for name in class_by_key.values() if name not in classes and not model.multi_label
    )
    if no_class_count := deleted_class_counts.pop(NO_CLASS_NAME, 0):
        notes.append(f"Left out {no_class_count} items confirmed as of no class.")
    if deleted_class_counts:
        notes.append(
            f"Left out {deleted_class_counts.total()} items confirmed as classes that are deleted: "
            f"{format_name_list(deleted_class_counts)}."
        )
    for stored_class in reader.read_classes():
        if stored_class.examples is not None and not stored_class.is_deleted:
            matrices.append(stored_class.examples.reshape(-1, model.dims))
            # An example of a multi-label class decides no other class.
            label = LabelSet((stored_class.name,), -1).serialize() if model.multi_label else stored_class.name
            label_names += [label] * len(matrices[-1])
    return matrices, label_names, notes


def read_dataset_notes(path: Path) -> list[str]:
    """Return the messages for the user that `write_dataset` stored, such as which items it omitted."""
    with np.load(path) as archive:
        return json.loads(str(archive["notes"])) if "notes" in archive else []
