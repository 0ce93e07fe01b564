"""The trained model: embedding, hashing, class prototypes and classification, with numpy alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike

from zerobit.common.arrays import as_array, as_features
from zerobit.common.output_files import write_atomically
from zerobit.common.sources import is_same_source, register_tuned_weights
from zerobit.errors import InvalidInput, UnreadableFile
from zerobit.model import calibration_defaults
from zerobit.model.acceptance import AcceptancePolicy, predict_accepted_classes
from zerobit.model.artifact import ModelArtifact, pack_artifact, unpack_artifact
from zerobit.model.attribute_schema import AttributeSchema, AttributeValues
from zerobit.model.bits import pack_bits, unpack_signs
from zerobit.model.calibration import Calibration, sigmoid, softmax, sum_component_logits
from zerobit.model.classes import Classes, PackedClasses, TopKPredictions, make_component_column
from zerobit.model.fingerprint import is_similar_fingerprint
from zerobit.model.hash_codec import HashCodec
from zerobit.model.networks import Network, NetworkStep, l2_normalize
from zerobit.model.provenance import Provenance
from zerobit.model.quantized_scorer import QuantizedScorer
from zerobit.model.sketches import FeatureSketches
from zerobit.model.space import EmbeddingSpace

# The supervision that training had besides the features. All but "collection" include labels.
SupervisionKind = Literal["attributes", "attributes and words", "words", "labels", "collection"]

SCORE_BATCH_SIZE = 1 << 22  # rows times classes that `classify` scores at a time; bounds memory

# All new catalogs of one backbone have the same model, so a process keeps one copy, by digest and provenance.
_initial_models = WeakValueDictionary[tuple[str, str], "Model"]()


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained model, which embeds, hashes and classifies feature vectors. It is immutable and thread-safe.

    Get one from `zerobit.train` or `Model.load`. A method that takes `(rows, dims)` features also accepts one
    `(dims,)` vector, as one row. Invalid arguments raise `InvalidInput`.

    - `method`, `settings`: the training method and its hyperparameters.
    - `bits`: the length of a code.
    - `dims`: the length of a feature vector.
    - `source`: identifies the extractor of the training features. It is empty if that is unknown.
    - `expected`: metrics on held-out classes and rows, in percent, with their intervals and class counts.
    - `class_names`: the classes of the training data.
    - `class_attributes`: `(classes, attributes)` in the training data's units, NaN where unknown.
    - `seen`: bool `(classes,)`, true for the classes that the model was trained on.
    - `description_weight`: the number of examples that a description counts as in `prototype`.
    - `trust`: from 0 to 1, how far unlabelled items may move a class's prototype.
    - `start`: the supervision that training had: `"attributes"`, `"attributes and words"`, `"words"`, `"labels"`,
      or `"collection"` for none.
    - `feature_names`: the names of the feature columns, if the training data had any.
    - `policy`: the required `precision` and certified `threshold` of a classifier that was exported from a catalog
      with a policy, or None. See `predict_accepted`.
    """

    method: str
    settings: Mapping[str, Any]
    bits: int
    dims: int
    source: Mapping[str, Any]
    fingerprint: np.ndarray  # (dims, axes): the principal axes of the training features
    expected: Mapping[str, float]
    class_names: tuple[str, ...]
    class_attributes: np.ndarray
    seen: np.ndarray
    attribute_schema: AttributeSchema
    space: EmbeddingSpace
    codec: HashCodec
    calibration: Calibration
    code_calibration: Calibration  # for embeddings decoded from codes
    description_weight: float
    trust: float = 0.0
    start: SupervisionKind = "attributes"
    has_text_embedding_attributes: bool = False  # the attributes are vectors in the features' space
    class_texts: tuple[str, ...] = ()  # the texts of `class_text_embeddings`
    class_text_embeddings: np.ndarray | None = None  # (classes, dims); NaN for a class without an informative text
    # For the classes that had labelled rows, but too few to train on.
    class_means: np.ndarray | None = None  # (classes, width)
    class_example_counts: np.ndarray | None = None  # (classes,)
    feature_names: tuple[str, ...] = ()
    classifier: PackedClasses | None = None  # the classes after fitting to labels, or those of an exported catalog
    training_row_hashes: np.ndarray | None = None  # sorted uint32, of the labelled rows that `classifier` was fitted to
    training_sketches: FeatureSketches | None = None  # of all labelled training rows, which an audit must not score
    training_text_hashes: np.ndarray | None = None  # the `hash_texts` of those rows, if they were texts
    policy: AcceptancePolicy | None = None
    backbone_weights: np.ndarray | None = None  # a uint8 safetensors file, if the backbone in `source` was fine-tuned
    provenance: Provenance = field(default_factory=Provenance)  # outside the digest

    def __post_init__(self) -> None:
        object.__setattr__(self, "backbone_weights", register_tuned_weights(self.source, self.backbone_weights))

    def __repr__(self) -> str:
        return f"<Model {self.method}, {self.dims} dims to {self.bits} bits, {self.digest[:12]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_model, (self.to_bytes(),)

    @classmethod
    def load(cls, path: str | Path) -> Model:
        """Read the model file at `path` and verify its digest. No code from the file is executed.

        Raises `UnreadableFile` if the file is missing or damaged, or has a newer format than this release reads.
        """
        try:
            content = Path(path).read_bytes()
        except OSError as error:
            raise UnreadableFile(f"Cannot read the model {path}: {error.strerror}.") from error
        model = cls.from_bytes(content, name=str(path))
        return model.replace_provenance(model.provenance.make_paths_absolute(Path(path).resolve().parent))

    @classmethod
    def from_bytes(cls, content: bytes, name: str = "The model") -> Model:
        """Like `load`, for the `content` of a model file. `name` identifies it in error messages."""
        allowed_types = (
            Model,
            AttributeSchema,
            EmbeddingSpace,
            HashCodec,
            Calibration,
            PackedClasses,
            FeatureSketches,
            AcceptancePolicy,
            Network,
            *get_args(NetworkStep),
        )
        model, artifact, provenance = unpack_artifact(bytes(content), allowed_types, name)
        if artifact.version == 1:
            calibration, code_calibration = calibration_defaults.upgrade_v1_calibrations(
                model.calibration, model.code_calibration, model.space, model.description_weight, model.expected
            )
            model = replace(
                model,
                calibration=calibration,
                code_calibration=code_calibration,
                trust=calibration_defaults.estimate_adaptation_rate(model.expected),
            )
        vars(model)["_artifact"] = artifact
        model = model.replace_provenance(provenance)
        return _initial_models.setdefault((model.digest, repr(provenance)), model) if model.is_initial else model

    def replace_provenance(self, provenance: Provenance) -> Model:
        """Return a copy with another `provenance`, the record of the training inputs. The digest is unchanged."""
        model = replace(self, provenance=provenance)
        vars(model)["_artifact"] = self._artifact
        return model

    def save(self, path: str | Path) -> None:
        """Write the model to `path` atomically.

        The paths in `provenance` are written relative to the file, and `load` makes them absolute again.
        """
        with write_atomically(path) as temporary_path:
            provenance = self.provenance.make_paths_relative(Path(path).resolve().parent)
            temporary_path.write_bytes(self._artifact.to_bytes(provenance))

    def to_bytes(self) -> bytes:
        """Return the content of a model file, for `from_bytes`. The paths in `provenance` are written unchanged."""
        return self._artifact.to_bytes(self.provenance)

    @cached_property
    def _artifact(self) -> ModelArtifact:
        """A loaded model keeps its file's artifact, so that fields added later cannot change its bytes or digest."""
        return pack_artifact(self)

    @property
    def digest(self) -> str:
        """The SHA-256 of the weights and settings, in hex. Codes are comparable only if their models' digests match."""
        return self._artifact.digest

    @property
    def is_initial(self) -> bool:
        """Whether the model was fitted to no data, as one from `create_initial_model` is."""
        return not self.fingerprint.size

    @property
    def multi_label(self) -> bool:
        """Whether an item may have any number of classes, each with an independent probability."""
        return self.calibration.label_threshold is not None

    @property
    def attribute_names(self) -> tuple[str, ...]:
        """The attribute names, in the order of a description. Empty if the model was trained without attributes."""
        return self.attribute_schema.names

    @property
    def has_named_attributes(self) -> bool:
        """Whether the model has interpretable attributes. The components of a text embedding are not interpretable."""
        return self.attribute_schema.has_custom_names or (
            bool(self.attribute_names) and not self.has_text_embedding_attributes
        )

    @property
    def has_text_projection(self) -> bool:
        """Whether a class can be described by `words`: a vector in the features' space, such as its embedded name."""
        return self.space.text_projection is not None

    @property
    def width(self) -> int:
        """The length of an embedding, and of a prototype."""
        return self.space.seen_prototypes.shape[1]

    @cached_property
    def compact_size(self) -> int:
        """The length, in bytes, of the quantised embedding that `compact` returns for each row."""
        return self.rerank_query(self.space.reference_prototypes[:1]).shape[1]

    @cached_property
    def scorer(self) -> QuantizedScorer:
        """Computes class logits from the quantised embeddings that `compact` returns."""
        return QuantizedScorer.from_model(self)

    def get_summary(self) -> dict[str, Any]:
        """Return the model's digest, sizes, settings and expected metrics as a JSON-serialisable dictionary."""
        return {
            "digest": self.digest,
            "method": self.method,
            "start": self.start,
            "multi_label": self.multi_label,
            "bits": self.bits,
            "dims": self.dims,
            "width": self.width,
            "compact_size": self.compact_size,
            "seen_classes": int(self.seen.sum()),
            "unseen_classes": int((~self.seen).sum()),
            "source": dict(self.source),
            "settings": dict(self.settings),
            "expected": dict(self.expected),
            "named_attributes": self.has_named_attributes,
            "attribute_names": list(self.attribute_names),
        }

    def shares_features_with(self, other: Model) -> bool:
        """Return whether this model and `other` were trained on features from the same extractor.

        It compares `source` if both models have one, and otherwise the principal axes of their training features.
        """
        if self.dims != other.dims:
            return False
        if self.source and other.source:
            return is_same_source(self.source, other.source)
        return is_similar_fingerprint(self.fingerprint, other.fingerprint)

    def embed(self, features: ArrayLike) -> np.ndarray:
        """Project `features`, `(rows, dims)` and finite, to float32 `(rows, width)` embeddings.

        A text that the backbone cannot read has zero features, and gets a zero embedding, which belongs to no class.
        """
        features = as_features(features, self.dims)
        embeddings = self.space.feature_projection(features)
        return _keep_zero_rows(features, embeddings) if self.source.get("items") == "text" else embeddings

    def embed_attributes(self, attributes: ArrayLike) -> np.ndarray:
        """Project `attributes` to float32 `(classes, width)` prototypes.

        `attributes` is `(classes, attributes)` in the training data's units, NaN where unknown.
        """
        prototypes = self._project_attributes(self.attribute_schema.to_matrix(attributes))
        return self.space.combine_descriptions(prototypes, None)

    def _project_attributes(self, descriptions: np.ndarray) -> np.ndarray:
        """The prototype of a partial description is the mean over several imputations."""
        schema = self.attribute_schema
        is_partial = np.isnan(descriptions).any(axis=1)
        if self.has_text_embedding_attributes or not is_partial.any():
            return self._description_projection(schema.impute_attributes(descriptions))
        prototypes = np.empty((len(descriptions), self.width), np.float32)
        prototypes[~is_partial] = self.space.attribute_projection(schema.impute_attributes(descriptions[~is_partial]))
        for row in np.flatnonzero(is_partial):
            prototypes[row] = self.space.compute_mean_prototype(schema.sample_imputations(descriptions[row]))
        return prototypes

    @property
    def _description_projection(self) -> Network:
        if self.has_text_embedding_attributes and self.space.text_projection:
            return self.space.text_projection
        return self.space.attribute_projection

    def embed_descriptions(self, attributes: ArrayLike | None, words: ArrayLike | None) -> np.ndarray:
        """Build float32 `(classes, width)` prototypes from attributes, text embeddings or both.

        - `attributes`: `(classes, attributes)` as for `embed_attributes`, or None.
        - `words`: `(classes, dims)` text embeddings, or None. They need `has_text_projection`.

        A row that is all NaN is treated as missing. A class with both rows missing gets a zero prototype.
        """
        if words is not None and not self.has_text_projection:
            raise InvalidInput("This model cannot take a class as words. Train with a backbone that embeds text.")
        class_count = len(np.atleast_2d(as_array(words if attributes is None else attributes)))
        no_columns = np.empty((class_count, 0))
        descriptions = no_columns if attributes is None else self.attribute_schema.to_matrix(attributes)
        text_embeddings = no_columns if words is None else np.atleast_2d(as_array(words).astype(np.float32))
        has_attributes = np.asarray(~np.isnan(descriptions).all(axis=1))
        has_text = np.asarray(~np.isnan(text_embeddings).all(axis=1))
        prototypes = np.zeros((class_count, self.width), np.float32)
        for mask in filter(np.any, (has_attributes & has_text, has_attributes & ~has_text, ~has_attributes & has_text)):
            prototypes[mask] = self.space.combine_descriptions(
                self._project_attributes(descriptions[mask]) if has_attributes[mask].any() else None,
                as_features(text_embeddings[mask], self.dims, name="words") if has_text[mask].any() else None,
            )
        return prototypes

    def encode(self, features: ArrayLike) -> np.ndarray:
        """Hash `features`, `(rows, dims)`, to uint8 `(rows, bits / 8)` codes. Equal to `codes(embed(features))`."""
        return self.codes(self.embed(features))

    def codes(self, embeddings: np.ndarray) -> np.ndarray:
        """Hash `embeddings`, `(rows, width)`, to uint8 `(rows, bits / 8)` codes.

        Bit 0 is the lowest bit of the first byte, as in Faiss.
        """
        return pack_bits(self.codec.encoder(embeddings))

    def from_codes(self, codes: np.ndarray) -> np.ndarray:
        """Decode `codes`, uint8 `(rows, bits / 8)`, to float32 `(rows, width)` estimates of their embeddings.

        Classify the result with `from_codes=True`.
        """
        codes = np.atleast_2d(codes)
        if codes.dtype != np.uint8 or codes.shape[1:] != (self.bits // 8,):
            raise InvalidInput(f"Expected codes as rows of {self.bits // 8} uint8, got {codes.dtype} {codes.shape}.")
        return self.space.normalize_embeddings(self.codec.decoder(unpack_signs(codes)))

    def rerank_query(self, embeddings: np.ndarray) -> np.ndarray:
        """Project `embeddings`, `(rows, width)`, to unit-length `(rows, compact_size)` queries for reranking.

        An item whose `compact` row is `stored` scores `dot(query, stored) / norm(stored)`.
        """
        return self.codec.rerank_projection(embeddings)

    def compact(self, embeddings: np.ndarray) -> np.ndarray:
        """Quantise `embeddings`, `(rows, width)`, to the int8 `(rows, compact_size)` vectors stored for reranking."""
        projected = _keep_zero_rows(embeddings, self.rerank_query(embeddings))
        peaks = np.maximum(np.abs(projected).max(axis=1, keepdims=True), 1e-30)
        return np.rint(projected * (127 / peaks)).astype(np.int8)

    def describe(self, attributes: AttributeValues, base: np.ndarray | None = None) -> np.ndarray:
        """Parse `attributes` into a description: float32 `(attributes,)` in the training data's units, NaN if unknown.

        - `attributes` as a list has one value, or None, for each of `attribute_names`. Its scale does not matter,
          unless it has so few known values that `check_attributes` rejects it.
        - `attributes` as a mapping has names as keys. A value is a boolean, or a fraction of the attribute's range in
          training.
        - `base`: an `(attributes,)` description that supplies the values that a mapping omits. Without it they are
          unknown.
        """
        return self.attribute_schema.parse_description(attributes, base)

    def check_attributes(self, attributes: AttributeValues) -> list[float | None] | dict[str, bool | float | None]:
        """Validate `attributes` for `describe`, and return them as a list or dictionary to store.

        It rejects a list with too few known values to infer their scale. `describe` accepts such a list, in the
        training data's units, because existing catalogs contain them.
        """
        return self.attribute_schema.check_attributes(attributes)

    def fractions(self, described: np.ndarray) -> np.ndarray:
        """Convert `described`, an `(attributes,)` description, to fractions of each attribute's range in training.

        The result is float32 `(attributes,)` from 0 to 1, NaN where unknown: the inverse of `describe` for a mapping.
        """
        return self.attribute_schema.to_fractions(described)

    def prototype(
        self,
        described: np.ndarray | None,
        examples: ArrayLike | None = None,
        words: ArrayLike | None = None,
        examples_from_class: str | None = None,
    ) -> np.ndarray:
        """Build the `(width,)` prototype of one class from at least one of these:

        - `described`: an `(attributes,)` description from `describe`, or None.
        - `examples`: `(rows, dims)` features of the class's items.
        - `words`: a `(dims,)` text embedding. It needs `has_text_projection`.
        - `examples_from_class`: one of `class_names`. If that class had labelled rows, but too few to train on, they
          are added to the examples.

        The examples are averaged with the description, which counts as `description_weight` of them.
        """
        priors = None
        if words is not None:
            priors = self.embed_descriptions(described, words)
        elif described is not None:
            priors = self.embed_attributes(described)
        embeddings = np.empty((0, self.width), np.float32)
        if examples is not None and as_array(examples).size:
            embeddings = self.space.feature_projection(as_features(examples, self.dims, name="examples"))
        if examples_from_class is not None and self.class_means is not None and self.class_example_counts is not None:
            class_index = self.class_names.index(examples_from_class)
            embeddings = np.r_[embeddings, self.class_means[[class_index] * self.class_example_counts[class_index]]]
        if not len(embeddings):
            if priors is None:
                raise InvalidInput("A class needs attributes, words or examples.")
            return priors[0]
        example_means = embeddings.mean(axis=0, keepdims=True)
        return self.space.refine_prototypes(priors, self.description_weight, example_means, len(embeddings))[0]

    def builtin_classes(self) -> Classes:
        """Return the classes of the training data, seen and unseen, in the order of `class_names`."""
        if self.classifier:
            return self.classifier.to_classes(self.class_names, self.seen)
        prototypes = self.embed_descriptions(self.class_attributes, self.class_text_embeddings)
        is_described = prototypes.any(axis=1) | self.seen
        prototypes[self.seen] = self.space.seen_prototypes
        if self.class_means is None or self.class_example_counts is None:
            return Classes(self.class_names, prototypes, self.seen)
        for index in np.flatnonzero(self.class_example_counts):
            priors = prototypes[[index]] if is_described[index] else None
            prototypes[index] = self.space.refine_prototypes(
                priors, self.description_weight, self.class_means[[index]], int(self.class_example_counts[index])
            )
        return Classes(self.class_names, prototypes, self.seen, self.class_example_counts, is_described)

    def add_class(
        self,
        classes: Classes,
        name: str,
        described: np.ndarray | None = None,
        examples: ArrayLike | None = None,
        words: ArrayLike | None = None,
    ) -> Classes:
        """Return a copy of `classes` with the unseen class `name` appended, and any earlier class of that name removed.

        The class is built as in `prototype`, from at least one of `described`, `(attributes,)`; `examples`,
        `(rows, dims)`; and `words`, `(dims,)`.
        """
        prototype = self.prototype(described, examples, words=words)
        example_count = 0 if examples is None else as_array(examples).size // self.dims
        others = classes.select([index for index, class_name in enumerate(classes.names) if class_name != name])
        return Classes(
            names=(*others.names, name),
            prototypes=np.vstack([others.prototypes, prototype]),
            seen=np.append(others.seen, False),
            examples=np.append(others.examples, example_count),
            described=np.append(others.described, described is not None or words is not None),
            adapted_fraction=np.append(others.adapted_fraction, 0),
            bias=np.append(others.bias, 0),
            novelty_bias=np.append(others.novelty_bias, 0),
            components=make_component_column([*others.components, None]),
            no_class_components=others.no_class_components,
            logit_scale=others.logit_scale,
        )

    def compute_scores(self, embeddings: np.ndarray, classes: Classes, *, from_codes: bool = False) -> np.ndarray:
        """Return the uncalibrated `(rows, classes)` scores of `(rows, width)` embeddings. See `classify`."""
        scores = self.space.compute_scores(embeddings, classes)
        if classes.stacked_components:
            components, offsets = classes.stacked_components
            scale = (
                classes.logit_scale * (self.code_calibration if from_codes else self.calibration).inverse_temperature
            )
            logits = scale * (embeddings @ components[:, :-1].T + components[:, -1])
            scores += sum_component_logits(logits, offsets) / scale
        return scores

    def compute_probabilities(
        self, embeddings: np.ndarray, classes: Classes, *, from_codes: bool = False
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `(rows, classes)` logits, `(rows, classes)` probabilities and `(rows,)` novelty. See `classify`."""
        calibration = self.code_calibration if from_codes else self.calibration
        logits = calibration.compute_logits(self.compute_scores(embeddings, classes, from_codes=from_codes), classes)
        if self.multi_label:
            if from_codes:
                raise InvalidInput("A multi-label model cannot classify a binary code alone. Give the features.")
            logits[~embeddings.any(axis=1)] = -np.inf  # see `embed`
            probabilities = sigmoid(logits)
            return logits, probabilities, 1 - probabilities.max(axis=1, initial=0)
        probabilities = softmax(logits)
        top_indices = logits.argmax(axis=1)
        top_logits, top_probabilities = (
            values[np.arange(len(logits)), top_indices] for values in (logits, probabilities)
        )
        novelty = calibration.compute_novelty(top_logits, top_probabilities, top_indices, classes)
        no_class_probabilities = (~embeddings.any(axis=1)).astype(np.float32)  # see `embed`
        if classes.no_class:
            no_class_scores = self.compute_scores(embeddings, classes.no_class, from_codes=from_codes)[:, 0]
            no_class_logits = classes.logit_scale * calibration.inverse_temperature * no_class_scores
            no_class_probabilities = np.maximum(
                no_class_probabilities, sigmoid(no_class_logits - top_logits + np.log(top_probabilities))
            )
        elif not no_class_probabilities.any():
            return logits, probabilities, novelty
        probabilities *= 1 - no_class_probabilities[:, None]
        return logits, probabilities, np.maximum(novelty, no_class_probabilities)

    def classify(
        self, embeddings: np.ndarray, classes: Classes, k: int = 5, *, from_codes: bool = False
    ) -> TopKPredictions:
        """Predict the most probable classes of each row.

        - `embeddings`: `(rows, width)`, from `embed` or `from_codes`.
        - `classes`: the candidates. A row's probabilities sum to 1 over all of them, less the probability that it
          belongs to no class if they were fitted to such items. If the model is `multi_label`, they are independent.
        - `k`: the number of classes to return for each row. It is reduced to `len(classes)` if that is smaller.
        - `from_codes`: true for embeddings that were decoded from codes, which have their own calibration.

        The result has `indices` into `classes` and their `probabilities`, both `(rows, k)` and most probable first,
        and `(rows,)` `novelty` scores from 0 to 1.
        """
        if not len(classes) or k < 1:
            raise InvalidInput(f"Expected at least one class to choose from, got {len(classes)} with k = {k}.")
        row_count = len(embeddings)
        k = min(k, len(classes))
        predictions = TopKPredictions(
            np.empty((row_count, k), np.intp), np.empty((row_count, k), np.float32), np.empty(row_count, np.float32)
        )
        batch_size = max(1, SCORE_BATCH_SIZE // len(classes))
        for start in range(0, row_count, batch_size):
            batch = slice(start, start + batch_size)
            logits, probabilities, novelty = self.compute_probabilities(
                embeddings[batch], classes, from_codes=from_codes
            )
            top_indices = _find_top_k(logits, k)
            predictions.indices[batch] = top_indices
            predictions.probabilities[batch] = probabilities[np.arange(len(top_indices))[:, None], top_indices]
            predictions.novelty[batch] = novelty
        return predictions

    def predict_labels(self, embeddings: np.ndarray, classes: Classes) -> list[list[str]]:
        """Return the names of the `classes` that apply to each row of `embeddings`, the most probable first.

        A class applies if its probability is above 0.5. The model must be `multi_label`.
        """
        if not self.multi_label:
            raise InvalidInput("The model predicts one class for each item. Use `classify`, or train with label lists.")
        batch_size = max(1, SCORE_BATCH_SIZE // max(len(classes), 1))
        batches = (embeddings[start : start + batch_size] for start in range(0, len(embeddings), batch_size))
        return [
            names for batch in batches for names in classes.list_labels(self.compute_probabilities(batch, classes)[0])
        ]

    def predict_accepted(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the class that `policy` accepts for each row of `embeddings`, `(rows, width)` from `embed`.

        The result is `(rows,)` indices into `class_names`, with -1 where the model abstains. The policy was certified
        for `builtin_classes`, so there is no choice of classes.
        """
        if self.policy is None:
            raise InvalidInput("The model has no policy. Set one in a catalog, and export its classifier.")
        return predict_accepted_classes(self, self.builtin_classes(), self.policy, self.compact(embeddings))

    def explain(
        self, embedding: np.ndarray, winner: np.ndarray | None, runner_up: np.ndarray | None, top: int | None = 5
    ) -> list[tuple[str, float]]:
        """Return the attributes that most favour one class over another for an item, as `(name, log-odds)` pairs.

        - `embedding`: the item's `(width,)` embedding.
        - `winner`, `runner_up`: the two classes' `(attributes,)` descriptions.
        - `top`: the maximum number of pairs, or None for all that favour `winner`. The largest comes first.

        An attribute's log-odds is half of the drop in `winner`'s logit margin when the two classes swap their values
        of it. The list is empty if a description is None, or if `has_named_attributes` is false.
        """
        if winner is None or runner_up is None or not self.has_named_attributes:
            return []
        pair = self.attribute_schema.impute_attributes(np.stack([winner, runner_up]))
        differing_columns = np.flatnonzero((pair[0] != pair[1]) & ~(np.isnan(winner) & np.isnan(runner_up)))
        # (2, variants, attributes): variant i swaps `differing_columns[i]`, and the last one swaps nothing.
        variants = np.repeat(pair[:, None], len(differing_columns) + 1, axis=1)
        variants[:, np.arange(len(differing_columns)), differing_columns] = pair[::-1, differing_columns]
        prototypes = self._description_projection(l2_normalize(variants.reshape(-1, pair.shape[1])))
        scores = self.space.compute_scores(embedding.reshape(1, -1), Classes.from_prototypes(prototypes)).reshape(2, -1)
        margins = scores[0] - scores[1]
        contributions = self.calibration.inverse_temperature * (margins[-1] - margins[:-1]) / 2
        return [
            (self.attribute_names[differing_columns[index]], float(contributions[index]))
            for index in np.argsort(-contributions)[:top]
            if contributions[index] > 0
        ]

    def similarity(self, prototype: np.ndarray, classes: Classes) -> np.ndarray:
        """Return the `(classes,)` cosines between `prototype`, `(width,)`, and the prototypes of `classes`.

        Both are centred on the mean of the training classes. Near 1, two classes are indistinguishable.
        """
        center = self.space.reference_prototypes.mean(axis=0)
        direction = l2_normalize(prototype - center)
        # Expanding the products avoids a centred copy of thousands of prototypes at each class registration.
        direction_dots, center_dots = (classes.prototypes @ np.stack([direction, center], axis=1)).T
        squared_norms = np.maximum(classes.squared_norms - 2 * center_dots + center @ center, 1e-30)
        return np.clip((direction_dots - center @ direction) / np.sqrt(squared_norms), -1, 1)


def _unpickle_model(content: bytes) -> Model:
    """Ray's cloudpickle would serialise a classmethod by value, with the globals that it uses."""
    return Model.from_bytes(content)


def _keep_zero_rows(inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """Set each row of `outputs` to zero, in place, if that row of `inputs` is zero."""
    outputs[~inputs.any(axis=1)] = 0
    return outputs


def _find_top_k(logits: np.ndarray, k: int) -> np.ndarray:
    """`(rows, k)` column indices of the largest logits, in descending order."""
    if k == 1:
        return logits.argmax(axis=1)[:, None]
    if logits.size <= 256:  # one full sort is faster than the several calls below
        return (-logits).argsort(axis=1, kind="stable")[:, :k]
    rows = np.arange(len(logits))[:, None]
    top_indices = np.sort(np.argpartition(-logits, k - 1, axis=1)[:, :k], axis=1)
    return top_indices[rows, np.argsort(-logits[rows, top_indices], axis=1, kind="stable")]
