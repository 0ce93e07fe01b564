"""The data of a fit to labels, and the conversions between a `LinearHead` and the classes' components."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from zerobit.classifier.sample import Sample
from zerobit.classifier.softmax_regression import LinearHead
from zerobit.model import Model
from zerobit.model.classes import Classes, make_component_column


@dataclass(frozen=True, eq=False)
class HeadProblem:
    model: Model
    classes: Classes  # the prior
    labeled: Sample
    collection: Sample  # a uniform sample of the items, whose labels are not used

    @cached_property
    def _feature_scale(self) -> float:
        quantized, is_code_only = self.labeled[:2]
        scales = self.model.scorer.compute_scales(quantized, is_code_only)
        return max(float(np.mean(scales * np.linalg.norm(quantized.astype(np.float32), axis=1))), 1e-12)

    def compute_features(self, sample: Sample) -> np.ndarray:
        """Return float32 `(rows, compact_size + 1)`: the quantized embeddings at about unit length, and then 1."""
        scales = self.model.scorer.compute_scales(sample.quantized, sample.is_code_only) / self._feature_scale
        return np.c_[sample.quantized * scales[:, None], np.ones(len(scales), np.float32)]

    @cached_property
    def _labeled_features(self) -> np.ndarray:
        return self.compute_features(self.labeled)

    @cached_property
    def _collection_features(self) -> np.ndarray:
        return self.compute_features(self.collection)

    def _convert_to_head(self, *class_sets: Classes) -> LinearHead:
        heads = []
        for weights, gains, biases, offsets in map(self.model.scorer.compute_class_weights, class_sets):
            heads += np.split(np.c_[weights * (gains[:, None] * self._feature_scale), biases[:, 0]], offsets[1:-1])
        return LinearHead(np.concatenate(heads), np.cumsum([0, *map(len, heads)]))

    def convert_to_components(self, head: LinearHead, classes: Classes) -> list[np.ndarray]:
        """Return the components with which `classes` have the logits of `head`. A further class has no prototype."""
        scorer, logit_scale = self.model.scorer, classes.logit_scale
        bare_classes = replace(classes, components=make_component_column([]))
        zero_class = Classes.from_prototypes(np.zeros((1, self.model.width), np.float32))
        zero_class = replace(zero_class, logit_scale=logit_scale)
        differences = head.weights - self._convert_to_head(bare_classes, zero_class).weights[head.component_classes]
        differences /= logit_scale
        slopes = differences[:, :-1] / self._feature_scale @ np.linalg.pinv(scorer.inverse_projection, 1e-6).T
        intercepts = differences[:, -1] / self.model.calibration.inverse_temperature - slopes @ scorer.center
        return np.split(np.c_[slopes, intercepts].astype(np.float32), head.offsets[1:-1])
