"""One cell of the accuracy benchmark: a variant of a method, trained on one split of one dataset, and measured."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import zerobit
from zerobit import Classes, Dataset, Model
from zerobit.common.algebra import solve_ridge
from zerobit.common.metrics import compute_harmonic_mean, compute_mean_class_accuracy
from zerobit.hashing.trainer import HashTrainer
from zerobit.methods import METHOD_CANDIDATES, METHOD_REGISTRY
from zerobit.methods.base import FitContext, Hyperparameter, Method, MethodSettings
from zerobit.methods.training_set import TrainingSet
from zerobit.model.bits import compute_hamming_distances
from zerobit.model.networks import L2Normalization, make_affine, make_network
from zerobit.model.space import EmbeddingSpace
from zerobit.training import refit_hash
from zerobit.training.hash_validation import PROJECTION_SEARCH_SPACE
from zerobit.training.inputs import prepare_training_inputs

BITS = (16, 32, 64, 128)
EXAMPLE_COUNTS = (1, 3, 5, 20)
Figures = dict[str, float]


def fit_features_to_attributes(data: TrainingSet, settings: MethodSettings, context: FitContext) -> EmbeddingSpace:
    """The VSAR paper's baseline V = A: features are regressed onto attributes."""
    features, attributes = data.read_features(), data.attributes[data.labels]
    center = features.mean(axis=0)
    features -= center
    weights = solve_ridge(features.T @ features, features.T @ attributes, settings["ridge"])
    feature_projection = make_network(L2Normalization(), make_affine(weights, attributes.mean(axis=0), center=center))
    return EmbeddingSpace(
        feature_projection, make_network(make_affine(np.ones(attributes.shape[1]))), data.attributes, "euclidean"
    )


def fit_attributes_to_features(data: TrainingSet, settings: MethodSettings, context: FitContext) -> EmbeddingSpace:
    """The VSAR paper's baseline V = X: attributes are regressed onto features."""
    center = data.attributes.mean(axis=0)
    table = data.attributes - center
    weights = solve_ridge(table.T @ table, table.T @ data.class_means, settings["ridge"])
    attribute_projection = make_network(make_affine(weights, data.class_means.mean(axis=0), center=center))
    return EmbeddingSpace(
        make_network(L2Normalization()), attribute_projection, attribute_projection(data.attributes), "euclidean"
    )


def register_baselines() -> None:
    for name, fit in (("x-to-a", fit_features_to_attributes), ("a-to-x", fit_attributes_to_features)):
        METHOD_REGISTRY[name] = Method(fit, {"ridge": Hyperparameter(0.3, (0.003, 0.03, 0.3, 1.0, 3.0))})
        METHOD_CANDIDATES[name] = (name,)


@dataclass(frozen=True)
class Variant:
    method: str
    settings: MethodSettings = field(default_factory=dict)
    hash: str = "learned"
    every_length: bool = False  # measured at all of BITS on the given split, not only at 64
    redrawn: bool = True  # measured on re-drawn splits too


VARIANTS = {
    "auto": Variant("auto", every_length=True),
    "gaussian": Variant("gaussian", every_length=True),
    "eszsl": Variant("eszsl", every_length=True),
    "vsar": Variant("vsar", every_length=True),
    "vpb": Variant("vpb", every_length=True),
    "vcb": Variant("vcb", every_length=True),
    "srs": Variant("srs", every_length=True),
    "brs": Variant("brs", every_length=True),
    # A-to-X embeds features as they are, so under these hashes it is plain LSH and ITQ.
    "LSH": Variant("a-to-x", hash="lsh", every_length=True),
    "ITQ": Variant("a-to-x", hash="itq", every_length=True),
    "vsar, sign hash": Variant("vsar", hash="sign", redrawn=False),
    "vsar, no graph": Variant("vsar", {"graph_weight": 0}),
    "SR": Variant("srs", {"structure": 0}),
    "BR": Variant("brs", {"structure": 0}),
    "X-to-A": Variant("x-to-a", redrawn=False),
    "A-to-X": Variant("a-to-x", redrawn=False),
} | {
    f"vsar, K = {latent}": Variant("vsar", {"latent": latent, "alpha": 0.5}, redrawn=False)
    for latent in (16, 64, 256, 4000)
}


def redraw_split(dataset: Dataset, seed: int) -> Dataset:
    """As many unseen classes, chosen at random, and a random fifth of the other rows as `test_seen`."""
    rng = np.random.default_rng(seed)
    unseen = ~rng.permutation(dataset.seen)[dataset.labels]
    split = np.where(rng.random(len(unseen)) < 0.2, "test_seen", "train")
    return replace(dataset, split=np.where(unseen, "test_unseen", split))


def measure_variant(
    variant: Variant, dataset: Dataset, seed: int, every_length: bool, includes_usage: bool
) -> dict[str, Any]:
    model = zerobit.train(dataset, variant.method, seed=seed, hash=variant.hash, settings=variant.settings)
    figures = zerobit.evaluate(model, dataset).figures | measure_encoding_times(model, dataset)
    if every_length:
        rng = np.random.default_rng(seed)
        trainer = HashTrainer(model.space, prepare_training_inputs(dataset).training_set, rng)
        for bits in BITS:
            figures_at_length = figures
            if bits != model.bits:
                codec = trainer.fit_codec(
                    variant.hash, bits, {name: model.settings[name] for name in PROJECTION_SEARCH_SPACE}, lambda _: None
                )
                figures_at_length = zerobit.evaluate(replace(model, bits=bits, codec=codec), dataset).figures
            figures |= {f"{name}_{bits}": figures_at_length[name] for name in ("map", "zsl_from_code")}
    if variant.hash == "sign":
        figures["zsl_by_hamming"] = compute_zsl_by_hamming(model, dataset)
    if includes_usage:
        figures |= compute_usage_figures(model, dataset, seed)
    return {"figures": figures, "settings": dict(model.settings), "expected": dict(model.expected)}


def measure_encoding_times(model: Model, dataset: Dataset) -> Figures:
    """Microseconds of this thread's CPU time per item: the best of five rounds."""
    rows = dataset.features[:256].astype(np.float32)

    def time_per_item(batches: list[np.ndarray]) -> float:
        start = time.thread_time()
        for batch in batches:
            model.encode(batch)
        return 1e6 * (time.thread_time() - start) / len(rows)

    return {
        "encode_single": min(time_per_item(list(rows)) for _ in range(5)),
        "encode_batch": min(time_per_item([rows]) for _ in range(5)),
    }


def _select_unseen(dataset: Dataset) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The features of the `test_unseen` rows, their labels among those classes, and those classes' attributes."""
    rows = dataset.get_labeled_rows("test_unseen")
    classes, labels = np.unique(dataset.labels[rows], return_inverse=True)
    return dataset.features[rows], labels, dataset.attributes[classes]


def compute_zsl_by_hamming(model: Model, dataset: Dataset) -> float:
    features, labels, attributes = _select_unseen(dataset)
    distances = compute_hamming_distances(model.encode(features), model.codes(model.embed_attributes(attributes)))
    return 100 * compute_mean_class_accuracy(labels, distances.argmin(axis=1))


def compute_adapted_map(model: Model, dataset: Dataset, seed: int) -> float:
    """The hash sees the features, never the labels, of every test row that is not a query."""
    queries = dataset.get_labeled_rows("test_unseen")[::3]
    collection = np.setdiff1d(_list_test_rows(dataset), queries)
    return zerobit.evaluate(refit_hash(model, dataset.features[collection], seed), dataset).figures["map"]


def compute_registration_figures(model: Model, dataset: Dataset, seed: int) -> Figures:
    """ZSL when the unseen classes are registered in other ways than by a complete description."""
    features, labels, attributes = _select_unseen(dataset)
    embeddings, rng = model.embed(features), np.random.default_rng(seed)
    examples = np.array([rng.choice(np.flatnonzero(labels == label)) for label in range(len(attributes))])
    test_rows = np.setdiff1d(np.arange(len(labels)), examples)

    def compute_zsl(prototypes: list[np.ndarray]) -> float:
        predicted = model.classify(embeddings[test_rows], Classes.from_prototypes(np.stack(prototypes)), k=1).indices[
            :, 0
        ]
        return 100 * compute_mean_class_accuracy(labels[test_rows], predicted)

    figures = {
        "zsl_one_example": compute_zsl([model.prototype(None, features[row]) for row in examples]),
        "zsl_attributes_and_example": compute_zsl(
            list(map(model.prototype, attributes, features[examples], strict=True))
        ),
    }
    if attributes.shape[1] != model.dims:  # nobody names ten values of an embedded description
        table = model.attribute_schema.seen_attributes
        distinctive = np.argsort(-(attributes - table.mean(axis=0)) / (table.std(axis=0) + 1e-9), axis=1)[:, :10]
        named = [{model.attribute_names[column]: True for column in columns} for columns in distinctive]
        figures["zsl_ten_attributes"] = compute_zsl(
            [model.prototype(model.describe(description)) for description in named]
        )
    return figures


def _list_test_rows(dataset: Dataset) -> np.ndarray:
    return np.union1d(dataset.get_labeled_rows("test_seen"), dataset.get_labeled_rows("test_unseen"))


def compute_harmonic_from_examples(model: Model, dataset: Dataset, example_count: int) -> float:
    """H when each unseen class is made of its first rows alone, which are left out of the test."""
    classes, rows = model.builtin_classes(), _list_test_rows(dataset)
    for label in np.unique(dataset.labels[dataset.get_labeled_rows("test_unseen")]):
        examples = np.flatnonzero(dataset.labels == label)[:example_count]
        classes = model.add_class(classes, dataset.class_names[label], examples=dataset.features[examples])
        rows = np.setdiff1d(rows, examples)
    best = model.classify(model.embed(dataset.features[rows]), classes, k=1).indices[:, 0]
    predicted, labels = np.array(list(map(dataset.class_names.index, classes.names)))[best], dataset.labels[rows]
    seen = dataset.seen[labels]
    return 100 * float(
        compute_harmonic_mean(*(compute_mean_class_accuracy(labels[mask], predicted[mask]) for mask in (seen, ~seen)))
    )


def compute_novelty_figures(model: Model, dataset: Dataset) -> Figures:
    """The shares of unseen rows with a novelty above 0.5: if correctly classified, and if none is registered."""
    rows, classes = dataset.get_labeled_rows("test_unseen"), model.builtin_classes()
    embeddings = model.embed(dataset.features[rows])
    known, novel = (
        model.classify(embeddings, candidates, k=1) for candidates in (classes, classes.select(classes.seen))
    )
    return {
        "flagged_right": 100 * float(np.mean(known.novelty[known.indices[:, 0] == dataset.labels[rows]] > 0.5)),
        "flagged_unregistered": 100 * float(np.mean(novel.novelty > 0.5)),
    }


def compute_usage_figures(model: Model, dataset: Dataset, seed: int) -> Figures:
    """What is measured of the default beyond `evaluate`."""
    return {
        "map_adapted": compute_adapted_map(model, dataset, seed),
        **compute_registration_figures(model, dataset, seed),
        **{
            f"harmonic_{example_count}_examples": compute_harmonic_from_examples(model, dataset, example_count)
            for example_count in EXAMPLE_COUNTS
        },
        **compute_novelty_figures(model, dataset),
    }
