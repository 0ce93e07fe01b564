"""Joins a dataset's classes to a model's by name, and builds prototypes for those that the model lacks."""

from dataclasses import replace
from itertools import compress

import numpy as np

from zerobit.common.names import format_name_list
from zerobit.data.dataset import Dataset
from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit.model.classes import Classes

SUPPORT_ROWS_PER_CLASS = 5  # the documented protocol for a class without a usable description is five-shot


def join_classes(
    model: Model, dataset: Dataset, max_training_examples: int = SUPPORT_ROWS_PER_CLASS
) -> tuple[Classes, np.ndarray]:
    """Return the classes in the dataset's order, and the indices of the rows that were used as examples.

    A class that is not in the model and has no description that the model can embed is built from its first
    `max_training_examples` training rows. Without training rows, it is built from its first few test rows.
    """
    text_embeddings = dataset.words if model.has_text_projection else None
    attributes = _align_attributes(model, dataset)
    if attributes is not None and model.has_text_embedding_attributes:
        text_embeddings = None  # as in training, the attributes replace any other text embeddings
    prototypes = np.zeros((len(dataset.class_names), model.width), np.float32)
    if attributes is not None or text_embeddings is not None:
        prototypes = model.embed_descriptions(attributes, text_embeddings)
    classes = Classes(
        dataset.class_names, prototypes, np.zeros(len(prototypes), bool), described=np.asarray(prototypes.any(axis=1))
    )

    builtin = model.builtin_classes()
    is_learned = builtin.has_components | (builtin.adapted_fraction > 0)
    builtin_indices = {name: index for index, name in enumerate(builtin.names)}
    training_rows = dataset.get_labeled_rows("train")
    support_rows = [np.empty(0, np.intp)]
    for label, name in enumerate(dataset.class_names):
        index = builtin_indices.get(name)
        if index is not None and (
            builtin.seen[index] or builtin.examples[index] or is_learned[index] or not classes.described[label]
        ):
            classes.overwrite([label], builtin.select([index]))
        elif not classes.described[label]:
            rows = training_rows[dataset.labels[training_rows] == label][:max_training_examples]
            if not len(rows):
                rows = np.flatnonzero(dataset.labels == label)
                rows = rows[: min(SUPPORT_ROWS_PER_CLASS, -(-len(rows) // 2))]
            if len(rows):
                prototypes[label] = model.prototype(None, dataset.features[rows])
                classes.examples[label] = len(rows)
                support_rows.append(rows)
    if missing_names := list(compress(dataset.class_names, ~prototypes.any(axis=1) & ~classes.seen)):
        raise InvalidInput(
            f"The model cannot build a prototype for {format_name_list(missing_names)}. "
            "Add labelled rows, or a description of a type that the model was trained with."
        )
    return replace(
        classes, no_class_components=builtin.no_class_components, logit_scale=builtin.logit_scale
    ), np.concatenate(support_rows)


def _align_attributes(model: Model, dataset: Dataset) -> np.ndarray | None:
    """Return the dataset's attributes in the model's column order. With no name in common, they match by index."""
    dataset_names, model_names = dataset.attribute_names, model.attribute_names
    if not dataset_names or not model_names:
        return None
    if set(dataset_names) == set(model_names):
        return dataset.attributes[:, [dataset_names.index(name) for name in model_names]]
    if set(dataset_names) & set(model_names):
        unmatched_names = sorted(set(dataset_names) ^ set(model_names))
        raise InvalidInput(
            f"The dataset and the model must have the same attributes; only one has {', '.join(unmatched_names[:5])}."
        )
    return dataset.attributes
