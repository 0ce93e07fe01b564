"""Linear algebra shared by the training code: eigendecomposition, PCA, ridge regression and nearest neighbours."""

import numpy as np

DISTANCE_BATCH_SIZE = 512  # rows of a pairwise distance matrix that are computed at a time; bounds memory
SUBSPACE_ITERATION_COUNT = 3  # a heuristic; not tuned


def compute_eigenpairs(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The float64 eigenvalues `(dims,)` and eigenvectors `(dims, dims)` of a symmetric positive semidefinite matrix.

    The eigenvalues are in descending order and clipped at 0. The eigenvectors are columns, each with its
    largest-magnitude component positive, which makes the signs deterministic.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(covariance.astype(np.float64))
    eigenvectors *= np.sign(eigenvectors[np.abs(eigenvectors).argmax(axis=0), np.arange(len(eigenvalues))])
    return np.maximum(eigenvalues[::-1], 0), np.ascontiguousarray(eigenvectors[:, ::-1])


def compute_principal_subspace(matrix: np.ndarray, component_count: int) -> np.ndarray:
    """An orthonormal basis `(dims, component_count)` near the leading right singular vectors of `matrix`.

    `matrix` is `(rows, dims)` and is not centred here. Uses subspace iteration on `matrix.T @ matrix`, from a
    random basis with a fixed seed.
    """
    basis = np.random.default_rng(0).standard_normal((matrix.shape[1], component_count), np.float32)
    for _ in range(SUBSPACE_ITERATION_COUNT):
        basis = np.linalg.qr(matrix.T @ (matrix @ basis))[0]
    return basis


def solve_ridge(gram: np.ndarray, cross_product: np.ndarray, relative_penalty: float) -> np.ndarray:
    """The weights W `(dims, outputs)` that minimise `||X W - Y||^2 + penalty * ||W||^2`.

    `gram` is `X.T @ X` `(dims, dims)`, and `cross_product` is `X.T @ Y` `(dims, outputs)`. The penalty is
    `relative_penalty` times the mean eigenvalue of `gram`. The inverse is rounded to float32.
    """
    regularized_gram = gram + (relative_penalty * gram.diagonal().mean() + 1e-20) * np.eye(len(gram))
    return np.linalg.inv(regularized_gram).astype(np.float32) @ cross_product


def find_nearest_neighbors(points: np.ndarray, neighbor_count: int) -> np.ndarray:
    """The indices `(rows, neighbor_count)` of each point's Euclidean nearest neighbours, unordered and without itself.

    `points` is `(rows, dims)`. The search is exhaustive.
    """
    half_squared_norms = np.einsum("ij,ij->i", points, points) / 2
    neighbors = np.empty((len(points), neighbor_count), np.intp)
    for start in range(0, len(points), DISTANCE_BATCH_SIZE):
        batch = slice(start, start + DISTANCE_BATCH_SIZE)
        # ||y||^2 / 2 - x.y ranks the points y as ||x - y|| does.
        distances = half_squared_norms - points[batch] @ points.T
        np.fill_diagonal(distances[:, start:], np.inf)
        neighbors[batch] = np.argpartition(distances, neighbor_count - 1, axis=1)[:, :neighbor_count]
    return neighbors
