"""The class registry: the model's built-in classes, overlaid with registrations, deletions and feedback."""

import copy
import dataclasses
import itertools
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from zerobit.classifier.fitted import FittedClassifier
from zerobit.classifier.prototypes import get_update_size
from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit.model.acceptance import AcceptancePolicy
from zerobit.model.classes import Classes, make_component_column
from zerobit_service.contract.values import NO_CLASS_NAME, to_json
from zerobit_service.errors import NotFound
from zerobit_service.index.predictions.predictor import ClassPredictor
from zerobit_service.store.reader import CatalogReader
from zerobit_service.store.rows import (
    INITIAL_VERSION,
    ClassDescription,
    ClassFeedback,
    ClassFit,
    ReencodingSources,
    StoredClass,
)
from zerobit_service.store.samples import build_sample

_predictor_versions = itertools.count()


class ClassEntry(NamedTuple):
    """A class's side information and provenance. Its prototype is in the registry's `Classes`."""

    attributes: np.ndarray | None  # (attributes,), or None for a class without attributes
    seen: bool  # whether the model was trained on the class
    origin: Literal["model", "user"]
    example_count: int
    text: str | None
    text_embedding: np.ndarray | None
    registration_hash: int = 0  # equal for equal registrations; 0 for a built-in class without one
    model_class_name: str | None = None  # the built-in class whose trained prototype or examples this class inherits
    merged_functions: list[list[float]] | None = None  # see `ClassDescription`
    generation: int = 0  # see `LabelSet`


def _hash_registration(row: StoredClass) -> int:
    assert row.description is not None
    example_bytes = b"" if row.examples is None else row.examples.tobytes()
    return xxhash.xxh3_64_intdigest(to_json(tuple(row.description)) + example_bytes)


def _get_optional_row(matrix: np.ndarray | None, row_index: int) -> np.ndarray | None:
    """Return a row of `matrix`, or None if there is no matrix or the row is all NaN."""
    return None if matrix is None or np.isnan(matrix[row_index]).all() else matrix[row_index]


def compute_score_function(model: Model, single_class: Classes) -> np.ndarray:
    """Return the `(1, width + 1)` affine function that is a class's penalised score, without its components."""
    intercept = model.space.compute_scores(np.zeros((1, model.width)), single_class)[0]
    return np.c_[single_class.prototypes, intercept - model.calibration.compute_penalties(single_class)]


def _stack_classes(names: Sequence[str], entries: dict[str, ClassEntry], prototypes: dict[str, np.ndarray]) -> Classes:
    selected_entries = [entries[name] for name in names]
    has_prior = [
        entry.seen or entry.attributes is not None or entry.text_embedding is not None for entry in selected_entries
    ]
    return Classes(
        tuple(names),
        np.stack([prototypes[name] for name in names]),
        np.array([entry.seen for entry in selected_entries]),
        np.array([0 if entry.seen else entry.example_count for entry in selected_entries]),
        np.array(has_prior),
    )


class ClassRegistry:
    """An immutable set of classes, sorted by name so that all replicas and restarts give the same results.

    `base_classes` has the prototypes that the model and the registrations define. `adapted_classes` has them after
    their fits and labels are applied; predictions use these. `fitted_names` names the classes that have a fit.
    `model_registry` is the registry of the built-in classes alone.
    """

    def __init__(
        self,
        model: Model,
        entries: dict[str, ClassEntry],
        base_classes: Classes,
        adapted_classes: Classes,
        fitted_names: frozenset[str],
        model_registry: ClassRegistry | None,
        versions: dict[str, int],
    ) -> None:
        self.model = model
        self.entries = entries
        self.base_classes = base_classes
        self.adapted_classes = adapted_classes
        self.fitted_names = fitted_names
        self.model_registry = model_registry or self
        self._versions = versions
        generations = None
        if model.multi_label:
            generations = np.array([entries[name].generation for name in adapted_classes.names], np.int64)
        self.predictor: ClassPredictor = ClassPredictor(
            model.scorer, adapted_classes, next(_predictor_versions), generations=generations
        )

    @classmethod
    def from_model(cls, model: Model) -> ClassRegistry:
        """Build the registry of the model's built-in classes."""
        classes = model.builtin_classes()
        entries = {}
        for class_index, name in enumerate(model.class_names):
            text_embedding = _get_optional_row(model.class_text_embeddings, class_index)
            entries[name] = ClassEntry(
                attributes=_get_optional_row(model.class_attributes, class_index),
                seen=bool(model.seen[class_index]),
                origin="model",
                example_count=int(classes.examples[class_index]),
                text=model.class_texts[class_index] if model.class_texts and text_embedding is not None else None,
                text_embedding=text_embedding,
            )
        return cls(model, entries, classes, classes, frozenset(), None, {})

    def reload_classes(
        self, reader: CatalogReader, names: list[str] | None = None, swap_sources: ReencodingSources | None = None
    ) -> ClassRegistry:
        """Return a registry in which the classes `names`, or all if it is None, are read again from the database.

        During a model swap, pass `swap_sources` to read the labelled items' embeddings from their spare slots.
        """
        registry = self.model_registry if names is None else self
        class_rows = reader.read_classes(names)
        feedback = self._read_feedback(reader, reader.read_class_fits(names), names, swap_sources)
        registry = registry.apply_stored_classes(
            class_rows, feedback, [*registry.entries, NO_CLASS_NAME] if names is None else names
        )
        registry._versions = registry._versions | reader.read_class_versions(names)
        return registry

    def _read_feedback(
        self,
        reader: CatalogReader,
        fits: dict[str, ClassFit],
        names: list[str] | None = None,
        swap_sources: ReencodingSources | None = None,
    ) -> ClassFeedback:
        """Label sets change the classes only through a fit."""
        if self.model.multi_label:
            return ClassFeedback(fits, [])
        return reader.read_class_feedback(self.model.bits, fits, names, swap_sources)

    def replace_policy(self, policy: AcceptancePolicy | None) -> ClassRegistry:
        """Return a registry whose predictor has `policy`. A registry with other classes starts without one."""
        if policy == self.predictor.policy:
            return self
        registry = copy.copy(self)
        registry.predictor = self.predictor.replace_policy(policy)
        return registry

    def replace_fits(self, reader: CatalogReader, fits: dict[str, ClassFit]) -> ClassRegistry:
        """Return a registry that uses `fits` instead of the stored ones."""
        feedback = self._read_feedback(reader, fits)
        return self.apply_stored_classes(reader.read_classes(), feedback, [*self.entries, NO_CLASS_NAME])

    def apply_stored_classes(
        self, class_rows: Iterable[StoredClass], feedback: ClassFeedback, names: Iterable[str]
    ) -> ClassRegistry:
        """Return a registry in which the classes of `class_rows` and `names` are rebuilt with `feedback`.

        A name without a row reverts to the built-in class, or is removed if the model has none.
        """
        rows_by_name = {row.name: row for row in class_rows}
        affected_names = {*names, *rows_by_name}
        entries = dict(self.entries)
        rebuilt_prototypes: dict[str, np.ndarray] = {}
        for name in affected_names:
            entries.pop(name, None)
            if entry_and_prototype := self.build_entry(name, rows_by_name.get(name)):
                entries[name], rebuilt_prototypes[name] = entry_and_prototype
        sorted_names = sorted(entries)
        base_classes, adapted_classes = self._copy_classes(sorted_names)
        if rebuilt_names := sorted(rebuilt_prototypes):
            rebuilt_classes = self._build_base_classes(rebuilt_names, entries, rebuilt_prototypes)
            class_indices = [bisect_left(sorted_names, name) for name in rebuilt_names]
            base_classes.overwrite(class_indices, rebuilt_classes)
            adapted_classes.overwrite(class_indices, self._apply_feedback(rebuilt_classes, feedback))
        if NO_CLASS_NAME in affected_names:
            adapted_classes = self._apply_no_class_fit(adapted_classes, feedback.fits.get(NO_CLASS_NAME))
        fitted_names = (self.fitted_names - affected_names) | (feedback.fits.keys() & entries.keys())
        return ClassRegistry(
            self.model,
            entries,
            base_classes,
            adapted_classes,
            frozenset(fitted_names),
            self.model_registry,
            self._versions,
        )

    def _copy_classes(self, names: list[str]) -> tuple[Classes, Classes]:
        """Copy the base and adapted classes in the order of `names`. A new name gets class 0 as a placeholder."""
        source_indices = np.fromiter(
            map(self.predictor.class_indices.get, names, itertools.repeat(0)), np.intp, len(names)
        )
        base_classes, adapted_classes = self.base_classes, self.adapted_classes
        if not len(adapted_classes):
            placeholder = self.model.space.reference_prototypes[:1]
            base_classes, adapted_classes = (
                dataclasses.replace(classes, names=("",), prototypes=placeholder, seen=np.zeros(1, bool))
                for classes in (base_classes, adapted_classes)
            )
        return (
            dataclasses.replace(base_classes.select(source_indices), names=tuple(names)),
            dataclasses.replace(adapted_classes.select(source_indices), names=tuple(names)),
        )

    def build_entry(self, name: str, row: StoredClass | None) -> tuple[ClassEntry, np.ndarray] | None:
        """Return the entry and `(width,)` base prototype of a class, or None if it is deleted or does not exist."""
        model, model_registry = self.model, self.model_registry
        if row is None:
            if name not in model_registry.entries:
                return None
            return model_registry.entries[name], model_registry.get_prototype(name)
        description = row.description
        if description is None or row.is_deleted:
            return None
        examples = np.empty((0, model.dims)) if row.examples is None else row.examples.reshape(-1, model.dims)
        registration_hash = _hash_registration(row)
        if name in self.entries and self.entries[name].registration_hash == registration_hash:
            return self.entries[name], self.base_classes.prototypes[self.get_class_index(name)]

        source_name = name if self.is_trained(name) else (description.model_class_name or name)
        has_source = bool(description.model_class_name) or self.is_trained(name)
        source_entry = model_registry.entries[source_name] if has_source else None
        if source_entry and row.is_rename_only:
            entry = source_entry._replace(
                registration_hash=registration_hash,
                model_class_name=source_name,
                merged_functions=description.merged_functions,
            )
            return entry, model_registry.get_prototype(source_name)

        entry = ClassEntry(
            attributes=description.resolve_attributes(model),
            seen=has_source and self.is_trained(source_name),
            origin="user",
            example_count=len(examples) + (source_entry.example_count if source_entry else 0),
            text=description.text,
            text_embedding=None if description.text is None else np.array(description.text_embedding, np.float32),
            registration_hash=registration_hash,
            model_class_name=source_name if has_source else None,
            merged_functions=description.merged_functions,
            generation=description.generation or 0,
        )
        if entry.seen:  # a trained prototype takes precedence over any description
            return entry, model_registry.get_prototype(source_name)
        prototype = model.prototype(
            entry.attributes, examples, words=entry.text_embedding, examples_from_class=entry.model_class_name
        )
        return entry, prototype

    def _build_base_classes(
        self, names: list[str], entries: dict[str, ClassEntry], prototypes: dict[str, np.ndarray]
    ) -> Classes:
        """Stack the classes `names`. One that is still a built-in class keeps all that the model learnt about it."""
        classes, model_registry = _stack_classes(names, entries, prototypes), self.model_registry
        source_indices = {
            index: model_registry.get_class_index(entries[name].model_class_name or name)
            for index, name in enumerate(names)
            if entries[name].seen or entries[name].origin == "model"
        }
        classes.overwrite(list(source_indices), model_registry.base_classes.select(list(source_indices.values())))
        for index, name in enumerate(names):
            if functions := entries[name].merged_functions:
                merged = np.array(functions) - compute_score_function(self.model, classes.select([index]))
                own = np.zeros_like(merged[:1]) if classes.components[index] is None else classes.components[index]
                classes.components[index] = np.r_[own, merged].astype(np.float32)
        return classes

    def _reshape_components(self, fit: ClassFit | None) -> np.ndarray | None:
        return None if fit is None or fit.components is None else fit.components.reshape(-1, self.model.width + 1)

    def _apply_feedback(self, classes: Classes, feedback: ClassFeedback) -> Classes:
        """Return `classes` after their fits, and corrected for their labels that are more recent."""
        if not any(feedback):
            return classes
        empty_fit = ClassFit(np.zeros(get_update_size(self.model), np.float32), None)
        fits = [feedback.fits.get(name, empty_fit) for name in classes.names]
        classifier = FittedClassifier(
            np.stack([fit.update for fit in fits]),
            make_component_column(map(self._reshape_components, fits)),
            np.array([fit.novelty_bias for fit in fits], np.float32),
        )
        return classifier.apply_to_classes(self.model, classes, build_sample(self.model, classes, feedback.items))

    def _apply_no_class_fit(self, classes: Classes, fit: ClassFit | None) -> Classes:
        """Set the fields that all classes share from `fit`, or else from the model."""
        components, defaults = self._reshape_components(fit), self.model_registry.base_classes
        return dataclasses.replace(
            classes,
            no_class_components=defaults.no_class_components if components is None else components,
            logit_scale=(fit and fit.logit_scale) or defaults.logit_scale,
        )

    def build_draft(self, reader: CatalogReader, row: StoredClass) -> Classes | None:
        """Return the class that registering `row` would produce, or None if its predictions would not change."""
        if row.name in self.entries and self.can_keep_fit(row):
            return None
        # Registering the name of a deleted class discards that class's labels.
        is_deleted = row.name not in self.entries and bool(reader.read_classes([row.name]))
        feedback = self._read_feedback(reader, {}, [] if is_deleted else [row.name])
        registry = self.apply_stored_classes([row], feedback, [row.name])
        return registry.adapted_classes.select([registry.get_class_index(row.name)])

    def can_keep_fit(self, row: StoredClass) -> bool:
        """Return whether registering `row` keeps the base prototype, for which alone a fit is valid."""
        entry = self.entries.get(row.name)
        if entry and entry.merged_functions:
            return False
        return self.is_trained(row.name) or (
            entry is not None and (entry.seen or entry.registration_hash == _hash_registration(row))
        )

    def has_same_description(self, other: ClassRegistry, name: str) -> bool:
        """Return whether a fit of the class `name` of `other` is valid in this registry."""
        return (
            name in self.entries
            and self.entries[name].merged_functions == other.entries[name].merged_functions
            and (
                self.entries[name].seen or self.entries[name].registration_hash == other.entries[name].registration_hash
            )
        )

    @cached_property
    def _classes_by_subset(self) -> dict[str, Classes]:
        return {
            "seen": self.adapted_classes.select(self.adapted_classes.seen),
            "unseen": self.adapted_classes.select(~self.adapted_classes.seen),
        }

    @cached_property
    def generation(self) -> int:
        """The `LabelSet.generation` that decides all current classes."""
        return max((entry.generation for entry in self.entries.values()), default=0)

    def get_version(self, name: str) -> int:
        return self._versions.get(name, INITIAL_VERSION)

    def is_trained(self, name: str) -> bool:
        return name in self.model_registry.entries and self.model_registry.entries[name].seen

    def check_class_exists(self, name: str) -> None:
        if name not in self.entries:
            raise NotFound(f"There is no class named {name!r:.100}. Register it first; names are case-sensitive.")

    def get_class_index(self, name: str) -> int:
        self.check_class_exists(name)
        return self.predictor.class_indices[name]

    def get_prototype(self, name: str) -> np.ndarray:
        """Return the `(width,)` adapted prototype of a class."""
        return self.adapted_classes.prototypes[self.get_class_index(name)]

    def select_classes(self, subset: str, names: Sequence[str] | None) -> Classes:
        """Return the adapted classes that are in `subset` ("all", "seen" or "unseen") and, if given, in `names`."""
        if names is None:
            classes = self.adapted_classes if subset == "all" else self._classes_by_subset[subset]
        else:
            classes = self.adapted_classes.select(sorted({self.get_class_index(name) for name in names}))
            if subset != "all":
                classes = classes.select(classes.seen == (subset == "seen"))
        if not len(classes):
            raise InvalidInput(
                f"No class is left to choose from with among = {subset!r}. "
                "Register one, or change the 'among' or 'classes' option."
            )
        return classes

    def build_description(self, attributes: Any, like: str | None, base: Any = None) -> ClassDescription:
        """Validate a request's `attributes`, `like` and `base` options, and return the description to store.

        The attributes of the class `like` are copied now, so later changes to that class do not affect the result.
        """
        attributes = None if attributes is None else self.model.check_attributes(attributes)
        if like is None and base is None:
            return ClassDescription(attributes)
        if like is None and isinstance(base, list):
            base_attributes = self.model.attribute_schema.to_matrix(np.array(base, float))[0]
        elif like is None or base is not None:
            raise InvalidInput("'base' must be a list of attribute values, and cannot be combined with 'like'.")
        else:
            self.check_class_exists(like)
            base_attributes = self.entries[like].attributes
            if base_attributes is None:
                raise InvalidInput(f"The class {like!r} has no attributes for 'like' to copy.")
        if isinstance(attributes, list):
            raise InvalidInput("With 'like' or 'base', give the changed attributes by name, as in {\"stripes\": true}.")
        return ClassDescription(attributes, like, base_attributes.tolist())
