"""The networks that convert an embedding to its stored forms: the binary code and the quantised embedding."""

from dataclasses import dataclass

import numpy as np

from zerobit.model.networks import Affine, Network


@dataclass(frozen=True)
class HashCodec:
    encoder: Network  # embeddings to the values whose signs are the code
    decoder: Network  # a code's signs to an estimate of the embedding
    rerank_projection: Network  # embeddings to the unit vectors that reranking compares

    def compute_inverse_projection(self) -> tuple[np.ndarray, np.ndarray]:
        """Invert the affine step of `rerank_projection`.

        Returns the `(width,)` embedding that it maps to zero, and its `(compact_size, width)` pseudoinverse.
        """
        projection, decoder_layer = self.rerank_projection.steps[0], self.decoder.steps[0]
        assert isinstance(projection, Affine)
        assert isinstance(decoder_layer, Affine)
        pseudoinverse = np.linalg.pinv(projection.weight.astype(np.float64), 1e-3)
        return decoder_layer.bias - projection(decoder_layer.bias) @ pseudoinverse, pseudoinverse
