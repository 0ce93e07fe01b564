"""Converts a fitted classifier to the per-class fits that a catalog stores."""

from collections.abc import Sequence

import numpy as np

from zerobit.classifier.fitted import FittedClassifier
from zerobit_service.catalog.classes.registry import ClassRegistry
from zerobit_service.contract.values import NO_CLASS_NAME
from zerobit_service.store.rows import ClassFit


def split_classifier(classifier: FittedClassifier, names: Sequence[str], label_order: int) -> dict[str, ClassFit]:
    """Return the fit of each class that has learnt anything. `label_order` is that of the latest label in the fit."""
    fits = {
        name: ClassFit(update, None)
        if components is None
        else ClassFit(update, components.ravel(), float(novelty_bias), None, label_order)
        for name, update, components, novelty_bias in zip(names, *classifier[:3], strict=True)
        if update.any() or components is not None
    }
    if classifier.logit_scale:
        fits[NO_CLASS_NAME] = ClassFit(
            np.empty(0), classifier.no_class_components, 0.0, classifier.logit_scale, label_order
        )
    return fits


def select_valid_fits(fits: dict[str, ClassFit], fitted: ClassRegistry, current: ClassRegistry) -> dict[str, ClassFit]:
    """Return the fits of the classes whose description is the same in `current` as in `fitted`."""
    return {
        name: fit for name, fit in fits.items() if name == NO_CLASS_NAME or current.has_same_description(fitted, name)
    }
