"""A zero-shot classifier and a class-wise cross-validator for scikit-learn. Needs the `sklearn` extra."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from zerobit.common.arrays import as_array, as_list
from zerobit.data.dataset import Dataset
from zerobit.errors import InvalidInput, import_extra
from zerobit.training import train

import_extra("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin  # noqa: E402
from sklearn.model_selection import BaseCrossValidator  # noqa: E402
from sklearn.utils import check_random_state  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402


class ZeroShotClassifier(ClassifierMixin, TransformerMixin, BaseEstimator):
    """A classifier that also predicts classes with no training rows, from their attributes.

    It is also a transformer from features to binary codes.

    Args:
        attributes: A description of every class in `y`, and of the unseen classes. One of: a mapping from each class
            to its `(attributes,)` values; a `(classes, attributes)` data frame indexed by class; or an array of that
            shape, whose row indices are the classes. With None, only the classes in `y` are predicted.
        among: The classes to predict: `"all"`, `"seen"` (those in `y`) or `"unseen"` (those only in `attributes`).
        method: The training method, as for `zerobit.train`.
        bits: The code length, a multiple of 8 from 16 to 512.
        hash: `"learned"`, `"itq"`, `"lsh"` or `"sign"`, as for `zerobit.train`.
        random_state: An integer seed, a `numpy.random.RandomState`, or None for numpy's global generator.

    Attributes:
        classes_: The `(classes,)` sorted labels that can be predicted. They may include labels that are not in `y`.
        model_: The trained `zerobit.Model`.
    """

    def __init__(
        self,
        attributes: Any = None,
        *,
        among: str = "all",
        method: str = "auto",
        bits: int = 64,
        hash: str = "learned",
        random_state: Any = 0,
    ) -> None:
        self.attributes = attributes
        self.among = among
        self.method = method
        self.bits = bits
        self.hash = hash
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Train on `(rows, dims)` features `X` and `(rows,)` class labels `y`, and return the estimator."""
        features, y = validate_data(self, _convert_tensor(X), y, ensure_min_samples=2)
        check_classification_targets(y)
        if self.among not in ("all", "seen", "unseen"):
            raise InvalidInput(f"Expected among to be 'all', 'seen' or 'unseen', got {self.among!r}.")
        classes, attributes, attribute_names = self._build_class_table(np.unique(y))
        seed = self.random_state
        if not isinstance(seed, int):
            seed = check_random_state(seed).randint(2**31)
        dataset = Dataset(features, np.searchsorted(classes, y), tuple(map(str, classes)), attributes, attribute_names)
        self.model_ = train(dataset, self.method, self.bits, seed, hash=self.hash)
        is_candidate = np.ones(len(classes), bool)
        if self.among != "all":
            is_candidate = np.isin(classes, y) == (self.among == "seen")
        if not is_candidate.any():
            raise InvalidInput("There is no unseen class. Add a class to `attributes` that is not in `y`.")
        self.classes_ = classes[is_candidate]
        self._candidates = self.model_.builtin_classes().select(is_candidate)
        return self

    def _build_class_table(self, seen_classes: np.ndarray) -> tuple[np.ndarray, Any, tuple[str, ...]]:
        """Return all classes, sorted; their `(classes, attributes)` values or None; and the attribute names."""
        attributes = self.attributes
        if attributes is None:
            return seen_classes, None, ()
        if isinstance(attributes, Mapping):
            classes = list(attributes)
            values = as_array(list(attributes.values()))
        else:
            classes = as_list(attributes.index) if hasattr(attributes, "iloc") else list(range(len(attributes)))
            values = as_array(attributes)
        if missing_classes := [label for label in seen_classes.tolist() if label not in classes]:
            raise InvalidInput(f"`attributes` does not describe the class {missing_classes[0]!r}.")
        order = np.argsort(np.array(classes))
        return np.array(classes)[order], values[order], tuple(map(str, getattr(attributes, "columns", ())))

    def _validate_features(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, _convert_tensor(X), reset=False, dtype=np.float64)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return float64 `(rows, classes)` probabilities for `(rows, dims)` features, in the order of `classes_`."""
        # In float32, rounding would make a row's probabilities depend on the batch that it is in.
        features = self._validate_features(X)
        return self.model_.compute_probabilities(self.model_.space.feature_projection(features), self._candidates)[1]

    def predict(self, X: Any) -> np.ndarray:
        """Return the `(rows,)` most probable labels from `classes_` for `(rows, dims)` features."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def transform(self, X: Any) -> np.ndarray:
        """Return uint8 `(rows, bits / 8)` codes for `(rows, dims)` features, as Faiss's binary indexes take them."""
        features = self._validate_features(X)
        return self.model_.encode(features)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the `(bits / 8,)` column names of `transform`: `byte0`, `byte1`, ... `input_features` is ignored."""
        check_is_fitted(self)
        return np.array([f"byte{index}" for index in range(self.model_.bits // 8)], object)


def _convert_tensor(features: Any) -> Any:
    """Convert a torch tensor to a numpy array. Return any other value unchanged."""
    return as_array(features) if hasattr(features, "detach") else features


class ClassKFold(BaseCrossValidator):
    """A cross-validator whose folds hold out whole classes. Every class is held out exactly once.

    `split(X, y)` needs the `(rows,)` class labels `y`, and yields each fold's training and test row indices.

    Args:
        n_splits: The number of folds, from 2 to the number of classes.
        seen_fraction: The fraction of each training class's rows that is tested too, for generalised zero-shot
            accuracy. At least 0 and less than 1.
        random_state: An integer seed, a `numpy.random.RandomState`, or None for numpy's global generator.
    """

    def __init__(self, n_splits: int = 5, *, seen_fraction: float = 0.0, random_state: Any = 0) -> None:
        self.n_splits = n_splits
        self.seen_fraction = seen_fraction
        self.random_state = random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds. The arguments are ignored."""
        return self.n_splits

    def _iter_test_masks(self, X: Any = None, y: Any = None, groups: Any = None) -> Iterator[np.ndarray]:
        if y is None:
            raise InvalidInput("ClassKFold needs the class labels `y` to hold out classes.")
        classes, labels = np.unique(as_array(y), return_inverse=True)
        if not 2 <= self.n_splits <= len(classes) or not 0 <= self.seen_fraction < 1:
            raise InvalidInput(
                f"Expected n_splits from 2 to the {len(classes)} classes and seen_fraction in [0, 1), "
                f"got {self.n_splits} and {self.seen_fraction}."
            )
        rng = check_random_state(self.random_state)
        class_folds = rng.permutation(len(classes)) % self.n_splits
        for fold_index in range(self.n_splits):
            test_mask = class_folds[labels] == fold_index
            if self.seen_fraction:
                for label in np.flatnonzero(class_folds != fold_index):
                    rows = rng.permutation(np.flatnonzero(labels == label))
                    test_mask[rows[: int(self.seen_fraction * len(rows))]] = True
            yield test_mask
