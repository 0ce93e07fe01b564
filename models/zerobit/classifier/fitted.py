"""The result of a fit, and its application to classes. Unlike fitting, it needs only numpy."""

from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import xxhash

from zerobit.classifier.prototypes import apply_updates
from zerobit.classifier.sample import POSITIVE, Sample
from zerobit.model import Model
from zerobit.model.classes import Classes


class FittedClassifier(NamedTuple):
    """What `fit_classifier` learns. It remains valid after a refit of the hash."""

    updates: np.ndarray  # float32 (classes, update size); see `prototypes`
    components: np.ndarray  # as in `Classes`; None for a class whose labels were not fitted
    novelty_biases: np.ndarray  # float32 (classes,), for the classes that have `components`
    # None keeps the value in the classes that were passed.
    no_class_components: np.ndarray | None = None
    logit_scale: float | None = None

    @property
    def is_fitted(self) -> np.ndarray:
        """bool `(classes,)`, true for the classes whose labels were fitted."""
        return np.array([components is not None for components in self.components], bool)

    def apply_to_classes(self, model: Model, classes: Classes, labeled: Sample | None = None) -> Classes:
        """Return `classes` after learning. `labeled` has labels that were not fitted, which correct their classes."""
        is_fitted = self.is_fitted
        labeled = labeled and labeled.select_rows(~find_training_rows(model, classes, labeled))
        return replace(
            apply_updates(model, classes, self.updates, labeled),
            novelty_bias=np.where(is_fitted, self.novelty_biases, classes.novelty_bias),
            components=np.where(is_fitted, self.components, classes.components),
            logit_scale=self.logit_scale or classes.logit_scale,
            no_class_components=classes.no_class_components
            if self.no_class_components is None
            else self.no_class_components,
        )


def hash_labeled_rows(classes: Classes, labeled: Sample) -> np.ndarray:
    """Return a uint32 `(rows,)` hash of each row's quantized embedding and class names."""
    names = [name.encode(errors="surrogatepass") for name in classes.names]
    if labeled.label_matrix is None:
        suffixes = [names[label] if label >= 0 else b"" for label in labeled.labels.tolist()]
    else:
        suffixes = [b"\0".join(sorted(compress(names, row))) for row in labeled.label_matrix == POSITIVE]
    rows = zip(labeled.quantized, suffixes, strict=True)
    return np.array([xxhash.xxh32_intdigest(row.tobytes() + suffix) for row, suffix in rows], np.uint32)


def find_training_rows(model: Model, classes: Classes, labeled: Sample) -> np.ndarray:
    """Return bool `(rows,)`, true for a label that the model was fitted to, which must not count twice."""
    if model.training_row_hashes is None:
        return np.zeros(len(labeled.labels), bool)
    hashes, known_hashes = hash_labeled_rows(classes, labeled), model.training_row_hashes
    return known_hashes.take(np.searchsorted(known_hashes, hashes), mode="clip") == hashes
