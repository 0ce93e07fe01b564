"""Computes the next model of a catalog that started empty, with its classifier. It runs in a worker process."""

from typing import NamedTuple

import numpy as np

from zerobit.classifier.fitted import FittedClassifier
from zerobit.classifier.sample import Sample
from zerobit.model import Model
from zerobit.model.classes import Classes
from zerobit_service.catalog.classes.registry import ClassRegistry, compute_score_function
from zerobit_service.runtime.worker import send_progress
from zerobit_service.store.rows import ClassFeedback, StoredClass

MergedFunctions = dict[str, list[list[float]]]  # `ClassDescription.merged_functions` by class name


class RefitInputs(NamedTuple):
    """A catalog's content at one version. Class indices are those of `served_classes`."""

    model: Model
    class_rows: list[StoredClass]
    served_classes: Classes
    features: np.ndarray  # (rows, dims)
    sample: Sample  # of the same rows, without the labels of audited items
    audit_labels: np.ndarray  # (rows,): an audited item's class index, or else UNLABELED


class RefitCandidate(NamedTuple):
    model: Model
    classifier: FittedClassifier | None  # None if only the hash has changed, so that the stored fits stay valid
    merged_functions: MergedFunctions


def fit_candidate(inputs: RefitInputs) -> RefitCandidate:
    """Fit the embedding and the hash, or only the hash if held-out labels favour the current embedding."""
    from zerobit.classifier.fitting import fit_classifier
    from zerobit.training import refitting

    old_model, class_rows, _, features, sample, audit_labels = inputs
    old_registry = _build_registry(old_model, class_rows)
    embeddings = [entry.text_embedding for _, entry in sorted(old_registry.entries.items()) if entry.text is not None]
    model = refitting.fit_collection_model(
        old_model, features, np.array(embeddings, np.float32).reshape(-1, old_model.dims), send_progress
    )
    merged_functions = _convert_merged_functions(inputs, old_registry, model)
    classes = _build_registry(model, replace_merged_functions(class_rows, merged_functions)).base_classes
    send_progress("Comparing the models", 0)
    old = old_model, old_registry.base_classes
    if refitting.is_less_accurate((model, classes), old, features, sample, audit_labels):
        return RefitCandidate(refitting.refit_codes(old_model, features), None, {})
    sample = sample._replace(quantized=model.compact(model.embed(features)))
    return RefitCandidate(model, fit_classifier(model, classes, sample, progress=send_progress), merged_functions)


def replace_merged_functions(class_rows: list[StoredClass], functions_by_name: MergedFunctions) -> list[StoredClass]:
    return [
        row._replace(description=row.description._replace(merged_functions=functions_by_name.get(row.name)))
        if row.description
        else row
        for row in class_rows
    ]


def _build_registry(model: Model, class_rows: list[StoredClass]) -> ClassRegistry:
    return ClassRegistry.from_model(model).apply_stored_classes(class_rows, ClassFeedback({}, []), ())


def _convert_merged_functions(inputs: RefitInputs, old_registry: ClassRegistry, new_model: Model) -> MergedFunctions:
    """Rebuild each class that was merged into another from the sampled items that it is predicted for, as examples."""
    old_model, served_classes, features = inputs.model, inputs.served_classes, inputs.features
    functions_by_name: MergedFunctions = {}
    for class_index, name in enumerate(served_classes.names):
        if not (merged_functions := old_registry.entries[name].merged_functions):
            continue
        embeddings = old_model.embed(features)
        is_predicted = old_model.classify(embeddings, served_classes, k=1).indices[:, 0] == class_index
        own_function = compute_score_function(old_model, old_registry.base_classes.select([class_index]))
        functions = np.r_[merged_functions, own_function]
        winners = (embeddings @ functions[:, :-1].T + functions[:, -1]).argmax(axis=1)
        for index in np.unique(winners[is_predicted & (winners < len(merged_functions))]):
            examples = features[is_predicted & (winners == index)]
            single_class = new_model.add_class(new_model.builtin_classes(), name, examples=examples)
            functions_by_name.setdefault(name, []).extend(compute_score_function(new_model, single_class).tolist())
    return functions_by_name
