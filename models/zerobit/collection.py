"""Adapts classes to a collection of unlabelled feature vectors, without a catalog."""

from collections.abc import Iterable

import numpy as np

from zerobit.classifier.fitting import learn_classes
from zerobit.classifier.sample import Sample, get_sample_size
from zerobit.common.batching import map_rows
from zerobit.common.progress import StageProgressCallback
from zerobit.model import Model
from zerobit.model.classes import Classes

__all__ = ["adapt"]


def adapt(
    model: Model,
    classes: Classes,
    features: np.ndarray | Iterable[np.ndarray],
    progress: StageProgressCallback | None = None,
) -> Classes:
    """Return `classes` with their prototypes moved toward the clusters in unlabelled `features`.

    `features` is `(rows, dims)`, or an iterable of such chunks, of which only a uniform sample is kept in memory.
    """
    rng, sample_size = np.random.default_rng(0), get_sample_size(len(classes))

    def quantize_chunk(chunk: np.ndarray) -> np.ndarray:
        return model.compact(model.embed(chunk))

    if isinstance(features, np.ndarray):
        features = np.atleast_2d(features)
        rows = np.sort(rng.choice(len(features), min(sample_size, len(features)), replace=False))
        quantized = map_rows(features, rows, quantize_chunk)
    else:  # reservoir sampling
        quantized, sort_keys = np.empty((0, model.compact_size), np.int8), np.empty(0)
        for chunk in features:
            quantized = np.r_[quantized, quantize_chunk(chunk)]
            sort_keys = np.r_[sort_keys, rng.random(len(quantized) - len(sort_keys))]
            if len(sort_keys) > sample_size:
                kept_rows = np.sort(np.argpartition(sort_keys, sample_size)[:sample_size])
                quantized, sort_keys = quantized[kept_rows], sort_keys[kept_rows]
    return learn_classes(model, classes, Sample.from_quantized(quantized), progress)
