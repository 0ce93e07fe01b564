"""The result of fitting a method: projections of features and of descriptions into one space, and its metric."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from zerobit.model.classes import Classes
from zerobit.model.networks import Affine, Network, l2_normalize


@dataclass(frozen=True, eq=False)
class EmbeddingSpace:
    feature_projection: Network  # features to embeddings
    attribute_projection: Network  # imputed unit-length attributes to prototypes
    seen_prototypes: np.ndarray  # (seen classes, width)
    metric: Literal["cosine", "euclidean", "dot"]  # with "cosine", embeddings have unit length
    text_projection: Network | None = None  # text embeddings, which share the features' space, to prototypes
    text_weight: float = 0.5  # the weight of the text in a prototype that also has attributes
    # Added to the last component of a prototype that has only attributes, and of one that has only text.
    single_modality_biases: tuple[float, float] = (0.0, 0.0)
    cluster_prototypes: np.ndarray | None = None  # (clusters, width), of the unlabelled training rows

    @cached_property
    def reference_prototypes(self) -> np.ndarray:
        """`(classes, width)` prototypes that represent the distribution of classes: the clusters', if there are any."""
        return self.seen_prototypes if self.cluster_prototypes is None else self.cluster_prototypes

    def combine_descriptions(
        self, attribute_prototypes: np.ndarray | None, text_embeddings: np.ndarray | None
    ) -> np.ndarray:
        """`(classes, width)` prototypes from projected attributes, `(classes, dims)` text embeddings, or both."""
        text_prototypes = None
        if text_embeddings is not None and self.text_projection is not None:
            text_prototypes = self.text_projection(text_embeddings)
        if attribute_prototypes is not None and text_prototypes is not None:
            return attribute_prototypes + self.text_weight * (text_prototypes - attribute_prototypes)
        is_text_only = attribute_prototypes is None
        prototypes = np.array(text_prototypes if is_text_only else attribute_prototypes)
        prototypes[:, -1] += self.single_modality_biases[is_text_only]
        return prototypes

    def compute_scores(self, embeddings: np.ndarray, classes: Classes) -> np.ndarray:
        """`(rows, classes)` inner products, or `-distance² / 2` under the Euclidean metric."""
        scores = embeddings @ classes.prototypes.T
        if self.metric == "euclidean":
            scores -= classes.squared_norms / 2
            scores -= np.einsum("ij,ij->i", embeddings, embeddings)[:, None] / 2
        return scores

    @cached_property
    def _attribute_stages(self) -> tuple[Network, Network]:
        """`attribute_projection` up to its last affine step, and the remaining steps, which set a prototype's norm."""
        steps = self.attribute_projection.steps
        split_index = 1 + max(index for index, step in enumerate(steps) if isinstance(step, Affine))
        return Network(steps[:split_index]), Network(steps[split_index:])

    def compute_mean_prototype(self, imputations: np.ndarray) -> np.ndarray:
        """The `(width,)` prototype of a class, averaged over `(samples, attributes)` imputations of its description."""
        regression, normalization = self._attribute_stages
        return normalization(regression(imputations).mean(axis=0, keepdims=True))[0]

    def normalize_embeddings(self, embeddings: np.ndarray) -> np.ndarray:
        """Project averaged or decoded `(rows, width)` embeddings back onto the unit sphere, if the metric is cosine."""
        return l2_normalize(embeddings) if self.metric == "cosine" else embeddings

    def refine_prototypes(
        self, priors: np.ndarray | None, prior_weight: float, example_means: np.ndarray, example_count: int
    ) -> np.ndarray:
        """`(classes, width)` prototypes from the means of `example_count` embeddings for each class.

        A prior prototype counts as `prior_weight` examples. `priors` and `example_means` are `(classes, width)`.
        """
        _, normalization = self._attribute_stages
        prior_fraction = prior_weight / (prior_weight + example_count)
        if priors is not None and self.text_projection is not None:
            # The prior is not normalised, because its norm and its bias component carry information.
            return prior_fraction * priors + (1 - prior_fraction) * normalization(example_means)
        if priors is not None:
            example_means = example_means + (self.normalize_embeddings(priors) - example_means) * prior_fraction
        if self.metric == "dot":
            # Embeddings and prototypes have unrelated norms, and the prototype with the largest norm would dominate.
            return l2_normalize(example_means) * np.linalg.norm(self.reference_prototypes, axis=1).mean()
        return normalization(example_means)
