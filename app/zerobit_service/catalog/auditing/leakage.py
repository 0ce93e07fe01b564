"""Finds the stored items that a model or a class was trained on. An audit must not score them."""

from collections.abc import Sequence

import numpy as np

from zerobit.model import Model
from zerobit.model.sketches import FeatureSketches, hash_texts
from zerobit_service.store.audit_tables import Leakage
from zerobit_service.store.reader import CatalogReader
from zerobit_service.store.rows import StoredClass
from zerobit_service.store.writer import CatalogWriter


def has_unrecorded_training_rows(model: Model) -> bool:
    """Return whether `model` was trained on labels, as an earlier release or a catalog did, and has no sketches."""
    has_labels = model.seen.any() or model.classifier is not None or model.class_example_counts is not None
    return bool(has_labels) and model.training_sketches is None


def find_training_rows(reader: CatalogReader, model: Model, keys: np.ndarray, is_labeled: np.ndarray) -> np.ndarray:
    """Return bool `(keys,)`. Where the features cannot be compared, an item in `is_labeled` is presumed to be one."""
    if model.training_sketches is None:
        return is_labeled & has_unrecorded_training_rows(model)
    features = reader.read_features(keys)
    is_match_by_key = dict(zip(features.keys, model.training_sketches.contains_rows(features.matrix), strict=True))
    if model.training_text_hashes is not None:
        texts = reader.read_texts(keys)
        is_match_by_key |= zip(texts, np.isin(hash_texts(texts.values()), model.training_text_hashes), strict=True)
    return np.array(list(map(is_match_by_key.get, keys.tolist(), is_labeled, strict=True)), bool)


def find_examples(reader: CatalogReader, classes: Sequence[StoredClass], keys: np.ndarray) -> np.ndarray:
    """Return bool `(keys,)`, true for the items whose features are among the examples of `classes`."""
    examples = [row.examples for row in classes if row.examples is not None]
    if not examples or not (features := reader.read_features(keys)).keys:
        return np.zeros(len(keys), bool)
    matrix = np.concatenate([features.matrix.ravel(), *examples]).reshape(-1, features.matrix.shape[1])
    sketches = FeatureSketches.from_reference(matrix, np.arange(len(matrix))).replace_rows(matrix[len(features.keys) :])
    return np.isin(keys, np.compress(sketches.contains_rows(features.matrix), features.keys))


def mark_audited_examples(writer: CatalogWriter, classes: Sequence[StoredClass]) -> None:
    """Record which audited items have become examples of `classes`."""
    if any(row.examples is not None for row in classes):
        keys = writer.audit.read_rows().keys
        writer.audit.raise_leakage(keys[find_examples(writer, classes, keys)], Leakage.PERMANENT)


def mark_audited_training_rows(writer: CatalogWriter, model: Model) -> None:
    """Record which audited items `model`, which is being swapped in, was trained on."""
    rows = writer.audit.read_rows()
    is_labeled = np.isin(rows.keys, list(writer.read_labels(rows.keys)))
    writer.audit.raise_leakage(rows.keys[find_training_rows(writer, model, rows.keys, is_labeled)], Leakage.PERMANENT)
