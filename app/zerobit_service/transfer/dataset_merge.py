"""Merges a catalog's dataset export with earlier training data, and removes the rows that occur in both."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from scipy.spatial import KDTree

from zerobit.common.names import match_spellings
from zerobit.common.sources import is_same_source
from zerobit.data.dataset import UNLABELED, Dataset
from zerobit.encoders import create_encoder
from zerobit.encoders.precision import ROUNDING_TOLERANCE
from zerobit.errors import InvalidInput
from zerobit.model.networks import l2_normalize


@dataclass(frozen=True)
class DuplicateRowConfig:
    """The search for duplicate feature vectors. `tolerance` follows from rounding; the rest are untuned heuristics."""

    tolerance: float = 4e-3  # as a fraction of the rows' spread; above the rounding error of float16
    min_spread: float = 1e-4  # keeps the radius positive when all rows are equal
    spread_sample_size: int = 4_096  # rows of each matrix from which the spread is estimated
    projection_dims: int = 12  # few enough for a k-d tree to be efficient
    batch_size: int = 4_096  # rows per query; bounds memory


DUPLICATE_ROWS = DuplicateRowConfig()


def merge_datasets(base: Dataset | None, exported: Dataset, test_mask: np.ndarray | None = None) -> tuple[Dataset, int]:
    """Append `exported` to `base`. Its class descriptions and labelled rows take precedence over those of `base`.

    `test_mask` is bool `(rows of exported,)`, and marks the rows for the test split. Returns the merged dataset, and
    the number of labelled rows of `base` that were dropped as duplicates.
    """
    is_test = np.zeros(len(exported.labels), bool) if test_mask is None else test_mask
    features, labels = exported.features, exported.labels
    merged = exported
    duplicate_count = 0
    if base is not None:
        _check_compatibility(base, exported)
        merged, base_class_indices = _merge_classes(base, exported)
        is_labeled = labels != UNLABELED
        base_mask = ~compute_duplicate_mask(base.features, features[is_labeled], exported)
        duplicate_count = int((~base_mask & (base.labels != UNLABELED)).sum())
        export_mask = is_labeled.copy()
        export_mask[~is_labeled] = ~compute_duplicate_mask(features[~is_labeled], base.features, exported)
        features = np.concatenate([base.features[base_mask], features[export_mask]])
        # UNLABELED is -1, so it indexes the appended entry.
        base_labels = np.append(base_class_indices, UNLABELED)[base.labels[base_mask]]
        labels = np.r_[base_labels, labels[export_mask]]
        is_base_test = np.zeros(base_mask.sum(), bool) if base.split is None else base.split[base_mask] != "train"
        is_test = np.r_[is_base_test, is_test[export_mask]]
    is_seen = np.isin(labels, labels[~is_test])
    split = np.where(is_test, np.where(is_seen, "test_seen", "test_unseen"), "train")
    source = exported.source or (base.source if base else {})
    return replace(merged, features=features, labels=labels, split=split, source=source), duplicate_count


def _check_compatibility(base: Dataset, exported: Dataset) -> None:
    if base.multi_label or exported.multi_label:
        raise InvalidInput("A multi-label dataset cannot be joined with another. Import its rows into the catalog.")
    if base.features.shape[1] != exported.features.shape[1] or (
        exported.attribute_names and base.attribute_names and set(base.attribute_names) != set(exported.attribute_names)
    ):
        raise InvalidInput("The dataset to join must have the model's feature length and attribute columns.")
    if exported.source and base.source and not is_same_source(exported.source, base.source):
        raise InvalidInput(
            f"The dataset has features from {dict(base.source)}, and the catalog from {dict(exported.source)}."
        )


def _merge_classes(base: Dataset, exported: Dataset) -> tuple[Dataset, np.ndarray]:
    """Add the classes and descriptions that only `base` has to `exported`.

    Also returns the index in the result of each class of `base`.
    """
    base_names = match_spellings(base.class_names, exported.class_names)
    class_names = list(dict.fromkeys([*exported.class_names, *base_names]))
    base_class_indices = np.array([class_names.index(name) for name in base_names], int)
    export_class_indices = np.arange(len(exported.class_names))
    attribute_names = exported.attribute_names or base.attribute_names

    def merge_matrices(export_matrix: np.ndarray | None, base_matrix: np.ndarray | None, width: int) -> np.ndarray:
        """Return float32 `(classes, width)`. A row of `export_matrix` takes precedence unless it is all NaN."""
        merged = np.full((len(class_names), width), np.nan, np.float32)
        for class_indices, matrix in ((base_class_indices, base_matrix), (export_class_indices, export_matrix)):
            if matrix is not None and matrix.size:
                has_values = np.asarray(~np.isnan(matrix).all(axis=1))
                merged[class_indices[has_values]] = matrix[has_values]
        return merged

    base_column_order = [base.attribute_names.index(name) for name in attribute_names if base.attribute_names]
    attributes = merge_matrices(exported.attributes, base.attributes[:, base_column_order], len(attribute_names))
    text_embeddings = None
    if exported.words is not None or base.words is not None:
        text_embeddings = merge_matrices(exported.words, base.words, exported.features.shape[1])
    texts = dict(zip(base_names, base.class_texts, strict=False))
    texts |= {name: text for name, text in zip(exported.class_names, exported.class_texts, strict=False) if text}
    dataset = replace(
        exported,
        class_names=tuple(class_names),
        attributes=attributes,
        attribute_names=attribute_names,
        examples_only=tuple(compress(class_names, np.isnan(attributes).all(axis=1))) if attribute_names else (),
        words=text_embeddings,
        class_texts=tuple(texts.get(name, "") for name in class_names if texts),
    )
    return dataset, base_class_indices


def compute_duplicate_mask(rows: np.ndarray, reference_rows: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Return bool `(len(rows),)`: whether each L2-normalized row equals one of `reference_rows` up to rounding.

    Both matrices have `dims` columns. A k-d tree over a random orthonormal projection finds each row's nearest
    reference row, and the distance in all dimensions confirms it. The feature source of `dataset` sets the tolerance:
    a torch backbone may have computed in bfloat16.
    """
    if not len(rows) or not len(reference_rows):
        return np.zeros(len(rows), bool)
    references = l2_normalize(np.asarray(reference_rows, np.float32))
    # Raw measurements are nearly parallel, so the radius is relative to the rows' mean distance from their centroid.
    sample_size = DUPLICATE_ROWS.spread_sample_size
    sample = np.r_[references[:sample_size], l2_normalize(np.asarray(rows[:sample_size], np.float32))]
    spread = float(np.linalg.norm(sample - sample.mean(axis=0), axis=1).mean())
    encoder = create_encoder(dataset.source)
    tolerance = ROUNDING_TOLERANCE if encoder and encoder.is_pretrained else DUPLICATE_ROWS.tolerance
    radius = tolerance * max(spread, DUPLICATE_ROWS.min_spread)
    projection_shape = references.shape[1], DUPLICATE_ROWS.projection_dims
    projection = np.linalg.qr(np.random.default_rng(0).standard_normal(projection_shape, np.float32))[0]
    tree = KDTree(references @ projection)
    batch_masks = []
    for start in range(0, len(rows), DUPLICATE_ROWS.batch_size):
        batch = l2_normalize(np.asarray(rows[start : start + DUPLICATE_ROWS.batch_size], np.float32))
        _, nearest_indices = tree.query(batch @ projection, distance_upper_bound=radius)
        nearest_indices = np.minimum(nearest_indices, len(references) - 1)  # a miss has the index len(references)
        batch_masks.append(np.linalg.norm(batch - references[nearest_indices], axis=1) < radius)
    return np.concatenate(batch_masks)
