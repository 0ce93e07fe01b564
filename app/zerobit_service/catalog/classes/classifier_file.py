"""Converts a catalog's classes, as they are served, to a standalone model."""

from dataclasses import replace

import numpy as np

from zerobit.common.arrays import stack_optional_rows
from zerobit.model import Model
from zerobit.model.classes import PackedClasses
from zerobit.model.provenance import Provenance
from zerobit_service.catalog.classes.registry import ClassRegistry


def build_classifier_model(registry: ClassRegistry) -> Model:
    """Return a model whose `builtin_classes` are the registry's adapted classes. It records no training files."""
    model, classes = registry.model, registry.adapted_classes
    entries = [registry.entries[name] for name in classes.names]
    text_embeddings = stack_optional_rows([entry.text_embedding for entry in entries], model.dims)
    has_texts = not np.isnan(text_embeddings).all()
    return replace(
        model,
        class_names=classes.names,
        class_attributes=stack_optional_rows([entry.attributes for entry in entries], len(model.attribute_names)),
        seen=classes.seen,
        class_texts=tuple(entry.text or "" for entry in entries) if has_texts else (),
        class_text_embeddings=text_embeddings if has_texts else None,
        class_means=None,
        class_example_counts=None,
        classifier=PackedClasses.from_classes(classes),
        policy=registry.predictor.policy,
        training_sketches=None,  # they lack the catalog's labels, so an audit must not rely on them
        training_text_hashes=None,
        provenance=Provenance(),
    )
