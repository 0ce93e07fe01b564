"""Turns a model that was fitted to unlabelled rows into a multi-label one, and fits its classes to label sets."""

from dataclasses import replace
from itertools import compress

import numpy as np

from zerobit.classifier.fitted import hash_labeled_rows
from zerobit.classifier.multi_label import MultiLabelProblem
from zerobit.classifier.sample import POSITIVE, SAMPLING, UNLABELED, Sample, get_sample_size
from zerobit.common.arrays import stack_optional_rows
from zerobit.common.batching import map_rows
from zerobit.common.progress import ProgressCallback
from zerobit.data.dataset import Dataset
from zerobit.model import Model
from zerobit.model.classes import Classes, PackedClasses
from zerobit.model.networks import L2Normalization, make_affine, make_network
from zerobit.training.builtin_classes import MAX_EXAMPLES_PER_CLASS

# The embedding is fitted to clusters, whose differences are not those of overlapping classes. So it is whitened little,
# as for texts without labels, and keeps all dimensions up to a bound on storage.
MULTI_LABEL_SETTINGS = {"shrinkage": 6.0, "width": 1_024}


def set_label_threshold(model: Model) -> Model:
    """Return `model` as a multi-label one, in which a class applies if it outscores the background of other classes."""
    threshold = model.scorer.background_logit / model.calibration.inverse_temperature
    return replace(
        model,
        calibration=replace(model.calibration, label_threshold=threshold),
        code_calibration=replace(model.code_calibration, label_threshold=threshold),
    )


def attach_multi_label_classes(model: Model, dataset: Dataset, seed: int, report_progress: ProgressCallback) -> Model:
    """Add the classes of `dataset` that have training rows to `model`, whose classes are the described ones.

    Its quantized embeddings become the whole centred embeddings, for the reason given at `MULTI_LABEL_SETTINGS`.
    """
    center, _ = model.codec.compute_inverse_projection()
    projection = make_network(make_affine(np.eye(model.width), center=center), L2Normalization())
    model = replace(set_label_threshold(model), codec=replace(model.codec, rerank_projection=projection))
    rng = np.random.default_rng(seed)
    if not dataset.seen.any():
        return model
    assert dataset.label_matrix is not None
    is_kept = dataset.seen | np.isin(dataset.class_names, model.class_names)
    # A class that no training row has stays zero-shot, because it may be newer than the labels.
    label_matrix = np.where(dataset.seen, dataset.label_matrix, UNLABELED)[:, is_kept]
    labeled_rows = dataset.get_labeled_rows("train")
    model, prior = _extend_classes(model, tuple(compress(dataset.class_names, is_kept)))

    # A class without a description gets its rows' mean. The prior omits it, because it depends on held-out labels.
    prototypes = prior.prototypes.copy()
    for index in np.flatnonzero(~prior.described):
        rows = labeled_rows[label_matrix[labeled_rows, index] == POSITIVE][:MAX_EXAMPLES_PER_CLASS]
        prototypes[index] = model.prototype(None, dataset.features[rows])

    def quantize_rows(rows: np.ndarray, max_count: int) -> Sample:
        rows = np.sort(rng.permutation(rows)[:max_count])
        quantized = map_rows(dataset.features, rows, lambda features: model.compact(model.embed(features)))
        return Sample.from_label_matrix(quantized, label_matrix[rows])

    labeled = quantize_rows(labeled_rows, SAMPLING.max_labeled_rows)
    collection = quantize_rows(np.r_[labeled_rows, dataset.unlabeled_rows], get_sample_size(len(prior)))
    problem = MultiLabelProblem(model, prior, labeled, collection)
    validation = problem.cross_validate(seed, report_progress)
    classes = replace(prior, prototypes=prototypes, seen=dataset.seen[is_kept])
    classes = replace(classes, components=problem.fit_components(validation, classes))
    if not classes.seen.all():
        classes = _limit_unseen_frequency(model, classes, labeled)
    expected = {}
    if validation.micro_f1 is not None:
        expected = {"micro_f1": round(100 * validation.micro_f1, 1), "micro_f1_rows": validation.held_out_count}
    return replace(
        model,
        seen=classes.seen,
        expected=expected,
        classifier=PackedClasses.from_classes(classes),
        training_row_hashes=np.unique(hash_labeled_rows(classes, labeled)),
    )


def _limit_unseen_frequency(model: Model, classes: Classes, labeled: Sample) -> Classes:
    """Lower each unseen class until it applies to no more labelled rows than the median seen class has."""
    frequencies = np.mean(labeled.get_label_matrix(len(classes)) == POSITIVE, axis=0)
    logits = model.scorer.compute_logits(labeled.quantized, classes.select(~classes.seen))
    excess_logits = np.quantile(logits, 1 - np.median(frequencies[classes.seen]), axis=0).clip(min=0)
    bias = classes.bias.copy()
    bias[~classes.seen] -= excess_logits / model.calibration.inverse_temperature
    return replace(classes, bias=bias)


def _extend_classes(model: Model, class_names: tuple[str, ...]) -> tuple[Model, Classes]:
    """Return `model` with `class_names`, which include its own, and their prototypes. A new one's is zero."""
    indices = [model.class_names.index(name) if name in model.class_names else None for name in class_names]

    def extend_rows(matrix: np.ndarray) -> np.ndarray:
        return stack_optional_rows([None if index is None else matrix[index] for index in indices], matrix.shape[1])

    texts, text_embeddings = model.class_texts, model.class_text_embeddings
    model = replace(
        model,
        class_names=class_names,
        class_attributes=extend_rows(model.class_attributes),
        seen=np.zeros(len(class_names), bool),
        class_texts=tuple("" if index is None else texts[index] for index in indices) if texts else (),
        class_text_embeddings=None if text_embeddings is None else extend_rows(text_embeddings),
    )
    return model, replace(model.builtin_classes(), described=np.array([index is not None for index in indices]))
