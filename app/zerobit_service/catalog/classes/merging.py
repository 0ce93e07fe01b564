"""Builds the registration of a class that another class is merged into."""

import numpy as np

from zerobit.model import Model
from zerobit.model.classes import Classes
from zerobit_service.catalog.classes.registration import check_example_count
from zerobit_service.catalog.classes.registry import ClassRegistry, compute_score_function
from zerobit_service.store.reader import CatalogReader
from zerobit_service.store.rows import ClassDescription, StoredClass


def build_merged_row(reader: CatalogReader, registry: ClassRegistry, source_name: str, target_name: str) -> StoredClass:
    """Return the row of `target_name` with the examples of `source_name`, whose prototype becomes a component."""
    model, entry = registry.model, registry.entries[target_name]
    source_row = reader.read_class(source_name)
    target_row = reader.read_class(target_name, ClassDescription(model_class_name=target_name))
    description, examples = target_row.description, target_row.examples
    assert description is not None
    if source_row.description and source_row.examples is not None:
        if target_row.is_rename_only:  # with examples, the row no longer inherits the model's description
            description = description._replace(
                base_attributes=None if entry.attributes is None else entry.attributes.tolist(),
                text=entry.text or (None if entry.text_embedding is None else target_name),
                text_embedding=None if entry.text_embedding is None else entry.text_embedding.tolist(),
            )
        description = description._replace(
            example_texts=[*(description.example_texts or ()), *(source_row.description.example_texts or ())] or None,
            example_items=[*(description.example_items or ()), *(source_row.description.example_items or ())] or None,
        )
        examples = source_row.examples if examples is None else np.r_[examples, source_row.examples]
        check_example_count(examples.size // model.dims)
    functions = _list_score_functions(model, registry.base_classes.select([registry.get_class_index(source_name)]))
    if source_row.examples is not None:  # the added examples move the target's own prototype
        functions += _list_score_functions(model, registry.base_classes.select([registry.get_class_index(target_name)]))
    else:
        functions += description.merged_functions or []
    generation = min(entry.generation, registry.entries[source_name].generation) or None
    return StoredClass(target_name, description._replace(merged_functions=functions, generation=generation), examples)


def _list_score_functions(model: Model, single_class: Classes) -> list[list[float]]:
    components = single_class.components[0]
    return (compute_score_function(model, single_class) + (0 if components is None else components)).tolist()
