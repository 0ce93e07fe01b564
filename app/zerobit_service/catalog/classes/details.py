"""Formats classes for responses."""

from typing import Any

import numpy as np
import orjson

from zerobit_service.catalog.classes.registry import ClassRegistry
from zerobit_service.contract.classes import ClassDetails, ClassSummary
from zerobit_service.contract.values import to_json

NEAREST_CLASS_COUNT = 5  # the length of a response's `nearest` list
TRAINED_CLASS_NOTE = (
    "The model was trained on this class, so its predictions do not change. The registration is kept for explanations, "
    "like, exported datasets and later models."
)


def build_class_summary(registry: ClassRegistry, name: str) -> ClassSummary:
    entry = registry.entries[name]
    summary = ClassSummary(
        name=name,
        version=registry.get_version(name),
        seen=entry.seen,
        origin=entry.origin,
        examples=entry.example_count,
    )
    if entry.model_class_name and entry.model_class_name not in registry.entries:
        summary["renames"] = entry.model_class_name
    return summary


def build_class_details(registry: ClassRegistry, name: str) -> ClassDetails:
    model, classes = registry.model, registry.adapted_classes
    class_index = registry.get_class_index(name)
    entry = registry.entries[name]
    attributes = entry.attributes
    if attributes is None:
        attributes = np.full(len(model.attribute_names), np.nan, np.float32)
    similarities = model.similarity(classes.prototypes[class_index], classes)
    ranked_indices = np.argsort(-similarities, kind="stable")[: NEAREST_CLASS_COUNT + 1].tolist()
    nearest_indices = [index for index in ranked_indices if index != class_index][:NEAREST_CLASS_COUNT]
    details: ClassDetails = {
        **build_class_summary(registry, name),
        "predicted_from": _list_prototype_sources(registry, name),
        "text": entry.text,
        "attributes": _to_json_floats(attributes),
        "fractions": _to_json_floats(model.fractions(attributes)),
        "nearest": [
            {"class": classes.names[index], "similarity": round(float(similarities[index]), 4)}
            for index in nearest_indices
        ],
    }
    if entry.seen and entry.origin == "user":
        details["note"] = TRAINED_CLASS_NOTE
    return details


def _list_prototype_sources(registry: ClassRegistry, name: str) -> list[Any]:
    """List the inputs that determine the adapted prototype of the class `name`."""
    entry, class_index = registry.entries[name], registry.get_class_index(name)
    is_adapted = name in registry.fitted_names or not np.array_equal(
        registry.adapted_classes.prototypes[class_index], registry.base_classes.prototypes[class_index]
    )
    is_used_by_source = {
        "training": entry.seen,
        "attributes": not entry.seen and entry.attributes is not None,
        "text": not entry.seen and entry.text_embedding is not None,
        "examples": not entry.seen and entry.example_count > 0,
        "items": is_adapted,
    }
    return [source for source, is_used in is_used_by_source.items() if is_used]


def _to_json_floats(values: np.ndarray) -> list[float | None]:
    """Convert NaN to None, and each float32 to its shortest decimal representation."""
    return orjson.loads(to_json(values))
