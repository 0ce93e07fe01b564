"""Kernel ridge regression from the seen classes' descriptions to their means."""

from dataclasses import dataclass

import numpy as np

from zerobit.model.networks import Exponential, NetworkStep, make_affine

# A constant added to the kernel. It is large so that the regression has an almost unpenalised intercept.
KERNEL_INTERCEPT = 100.0


@dataclass(frozen=True, eq=False)
class KernelRidgeRegression:
    """With the RBF kernel `exp(gamma * (cosine - 1)) / locality + intercept` on unit vectors."""

    anchors: np.ndarray  # unit-length (classes, inputs): the training inputs
    gamma: float
    locality: float  # `gamma` times the anchors' mean cosine distance
    intercept: float
    inverse_kernel: np.ndarray  # (classes, classes): the inverse of the kernel matrix plus the ridge

    @classmethod
    def from_anchors(
        cls, anchors: np.ndarray, locality: float, ridge: float, intercept: float = KERNEL_INTERCEPT
    ) -> KernelRidgeRegression:
        anchors = anchors.astype(np.float64)
        cosines = anchors @ anchors.T
        gamma = locality / max(1 - cosines.mean(), 1e-3)
        # Dividing by `locality` makes the kernel's slope, and so the effect of `ridge`, independent of `locality`.
        kernel = np.exp(gamma * (cosines - 1)) / locality + intercept
        return cls(anchors, gamma, locality, intercept, np.linalg.inv(kernel + ridge * np.eye(len(kernel))))

    def compute_leave_one_out_residuals(self, targets: np.ndarray) -> np.ndarray:
        """`(classes, outputs)`: each row of `targets` minus its prediction from the other rows, in closed form."""
        return self.inverse_kernel @ targets / np.diag(self.inverse_kernel)[:, None]

    def build_network_steps(self, targets: np.ndarray) -> tuple[NetworkStep, ...]:
        """Fit `(classes, outputs)` targets, and return the steps that predict them from unit-length inputs."""
        dual_coefficients = self.inverse_kernel @ targets
        output_layer = make_affine(dual_coefficients / self.locality, self.intercept * dual_coefficients.sum(axis=0))
        return make_affine(self.gamma * self.anchors.T, -self.gamma), Exponential(), output_layer
