"""Attaches the training data's classes to a fitted model, and makes training independent of their order."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from zerobit.data.dataset import UNLABELED, Dataset
from zerobit.model import Model
from zerobit.model.classes import PackedClasses
from zerobit.training.inputs import TrainingInputs

MAX_EXAMPLES_PER_CLASS = 1_000  # rows embedded for the mean of a few-shot class; bounds time, and is not tuned

_DATASET_CLASS_FIELDS = "class_names", "attributes", "words", "class_texts"
_MODEL_CLASS_FIELDS = (
    "class_names",
    "class_attributes",
    "seen",
    "class_texts",
    "class_text_embeddings",
    "class_means",
    "class_example_counts",
)


def _reorder_fields(instance: Dataset | Model, order: np.ndarray, field_names: Sequence[str]) -> dict[str, Any]:
    """Return the per-class tuples and arrays in `field_names`, indexed by `order`. None and empty ones are omitted."""
    reordered = {}
    for name in field_names:
        values = getattr(instance, name)
        if values is not None and len(values):
            reordered[name] = tuple(values[index] for index in order) if isinstance(values, tuple) else values[order]
    return reordered


def sort_classes_by_name(dataset: Dataset) -> Dataset:
    """Sort the classes of a dataset that was read from a class table, because random draws depend on class indices."""
    order = np.argsort(np.array(dataset.class_names, str))
    if not dataset.from_table or (np.diff(order) > 0).all():
        return dataset
    labels = np.append(order.argsort(), UNLABELED)[dataset.labels]
    return replace(dataset, labels=labels, **_reorder_fields(dataset, order, _DATASET_CLASS_FIELDS))


def reorder_classes(model: Model, class_names: Sequence[str]) -> Model:
    """Return `model` with its classes in the order of `class_names`. Names that it lacks are ignored."""
    index_by_name = {name: index for index, name in enumerate(model.class_names)}
    order = np.array([index_by_name[name] for name in class_names if name in index_by_name], np.intp)
    seen_order = (np.cumsum(model.seen) - 1)[order[model.seen[order]]]
    space = replace(model.space, seen_prototypes=model.space.seen_prototypes[seen_order])
    schema = model.attribute_schema
    if len(seen_order):
        schema = replace(schema, seen_attributes=schema.seen_attributes[seen_order])
    classifier = model.classifier and PackedClasses.from_classes(model.builtin_classes().select(order))
    return replace(
        model,
        space=space,
        attribute_schema=schema,
        classifier=classifier,
        **_reorder_fields(model, order, _MODEL_CLASS_FIELDS),
    )


def attach_builtin_classes(model: Model, dataset: Dataset, inputs: TrainingInputs, training_rows: np.ndarray) -> Model:
    """Add the classes that `model` has a prototype for: from training, a usable description or `training_rows`."""
    space = model.space
    supervision = inputs.supervision
    text_embeddings = None if inputs.has_text_embedding_attributes else dataset.words
    if inputs.training_set.text_stats and space.text_projection is None:
        # The method supports one type of description, and received it as attributes.
        if inputs.training_set.attributes.shape[1]:
            supervision = "attributes"
            text_embeddings = None
        else:
            space = replace(space, text_projection=space.attribute_projection)
    if text_embeddings is not None and not inputs.has_informative_text:
        # The seen classes' names are opaque identifiers, such as A17.
        text_embeddings = np.where(dataset.seen[:, None], np.float32(np.nan), text_embeddings)

    attributes = dataset.attributes[:, : len(inputs.attribute_schema.names)]
    is_seen = dataset.seen & (supervision != "collection")
    is_few_shot = dataset.seen & ~is_seen
    is_kept = dataset.seen | ~np.isnan(attributes).all(axis=1)
    if text_embeddings is not None:
        is_kept |= ~np.isnan(text_embeddings).all(axis=1)
    model = replace(
        model,
        space=space,
        start=supervision,
        has_text_embedding_attributes=inputs.has_text_embedding_attributes,
        class_names=tuple(compress(dataset.class_names, is_kept)),
        class_attributes=attributes[is_kept],
        seen=is_seen[is_kept],
        class_texts=() if text_embeddings is None else tuple(compress(dataset.class_texts, is_kept)),
        class_text_embeddings=None if text_embeddings is None else text_embeddings[is_kept],
    )
    if not is_few_shot.any():
        return model
    class_means = np.zeros((len(is_kept), model.width), np.float32)
    for label in np.flatnonzero(is_few_shot):
        rows = training_rows[dataset.labels[training_rows] == label]
        stride = -(-len(rows) // MAX_EXAMPLES_PER_CLASS)
        class_means[label] = model.embed(dataset.features[rows[::stride]]).mean(axis=0)
    row_counts = np.bincount(dataset.labels[training_rows], minlength=len(is_kept))
    example_counts = np.minimum(row_counts, MAX_EXAMPLES_PER_CLASS)
    return replace(model, class_means=class_means[is_kept], class_example_counts=example_counts[is_kept])
