"""Maps the class names of earlier training data to a catalog's current names.

A set of renames is a permutation of names, so it can be inverted and composed, and never merges two classes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from zerobit.data.dataset import UNLABELED, Dataset
from zerobit.model import Model
from zerobit_service.contract.classes import ClassSummary

ClassRenames = Mapping[str, str]


def get_catalog_renames(classes: Sequence[ClassSummary]) -> ClassRenames:
    """Map the model's class names to the catalog's.

    Each chain of renames is closed into a cycle: its last name maps to its first, which the chain has vacated.
    """
    renames = {summary["renames"]: summary["name"] for summary in classes if "renames" in summary}
    for first_name in renames.keys() - renames.values():
        last_name = first_name
        while last_name in renames:
            last_name = renames[last_name]
        renames[last_name] = first_name
    return renames


def apply_renames(names: Iterable[str], renames: ClassRenames) -> tuple[str, ...]:
    return tuple(renames.get(name, name) for name in names)


def invert_renames(renames: ClassRenames) -> ClassRenames:
    return {new_name: old_name for old_name, new_name in renames.items()}


def compose_renames(first: ClassRenames, second: ClassRenames) -> ClassRenames:
    """Return the permutation that applies `first` and then `second`, without its fixed points."""
    names = sorted({*first, *second})
    pairs = zip(names, apply_renames(apply_renames(names, first), second), strict=True)
    return {old_name: new_name for old_name, new_name in pairs if old_name != new_name}


def rename_dataset_classes(
    dataset: Dataset, model: Model, catalog_renames: ClassRenames
) -> tuple[Dataset, ClassRenames]:
    """Return `dataset` with the catalog's class names, and the renames that were applied.

    `dataset` may use the names of the original training data, of `model` or of the catalog. The first of these that
    maps the most labels to classes of `model` is assumed.
    """
    expected_names = set(apply_renames(model.class_names, catalog_renames))
    label_names = [dataset.class_names[label] for label in np.setdiff1d(dataset.labels, UNLABELED)]
    candidates: list[ClassRenames] = [
        compose_renames(model.provenance.class_renames, catalog_renames),
        catalog_renames,
        {},
    ]
    renames = max(
        candidates, key=lambda candidate: len(expected_names.intersection(apply_renames(label_names, candidate)))
    )
    class_names = apply_renames(dataset.class_names, renames)
    examples_only = apply_renames(dataset.examples_only, renames)
    return replace(dataset, class_names=class_names, examples_only=examples_only), renames
