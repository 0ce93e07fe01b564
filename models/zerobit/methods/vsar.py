"""Visual-Semantic Ambiguity Removal (Long, Guan and Shao).

Minimises Eq. 3, ‖X - V U1‖² + alpha ‖A - V U2‖² + lambda tr(Vᵀ L V), by alternating least squares. The latent
embeddings V reconstruct both the features X and the attributes A, and L is the Laplacian of their two neighbour graphs.
The paper's matrices are transposed here, so that a row is an item.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from zerobit.common.algebra import compute_eigenpairs, find_nearest_neighbors, solve_ridge
from zerobit.methods.base import FitContext, Hyperparameter, Method, MethodSettings
from zerobit.methods.training_set import TrainingSet
from zerobit.model.networks import L2Normalization, l2_normalize, make_affine, make_network
from zerobit.model.space import EmbeddingSpace

LaplacianOperator = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class VsarSolverConfig:
    """Numerical safeguards and stopping rules. These are heuristics; validation does not tune them."""

    ridge: float = 1e-4  # keeps Eqs. 4 to 6 solvable when K exceeds the data's rank
    tolerance: float = 3e-3  # the relative change in Eq. 3 at which a batch has converged
    max_cg_iterations: int = 200  # of conjugate gradients, for one Sylvester equation
    min_active_fraction: float = 0.7  # converged columns are dropped once fewer than this fraction are unconverged


VSAR_SOLVER = VsarSolverConfig()


@dataclass(frozen=True, eq=False)
class _NormalEquations:
    """Sums over all rows, which define the least-squares projections from X and from A onto V."""

    feature_gram: np.ndarray  # Xᵀ X
    feature_cross: np.ndarray  # Xᵀ V
    attribute_gram: np.ndarray  # Aᵀ A
    attribute_cross: np.ndarray  # Aᵀ V


def fit_vsar(training_set: TrainingSet, settings: MethodSettings, context: FitContext) -> EmbeddingSpace:
    # The two ridges affect only the final projections, so fits that differ in nothing else share one solution.
    solver_settings = (value for name, value in sorted(settings.items()) if not name.endswith("_ridge"))
    cache_key = ("vsar", context.seed, *solver_settings)
    if cache_key not in training_set.cache:
        training_set.cache[cache_key] = _fit_latent_space(training_set, settings, context)
    equations = training_set.cache[cache_key]
    feature_weights = solve_ridge(equations.feature_gram, equations.feature_cross, settings["feature_ridge"])
    feature_projection = make_network(
        L2Normalization(), make_affine(feature_weights, center=_compute_feature_mean(training_set))
    )
    attribute_weights = solve_ridge(equations.attribute_gram, equations.attribute_cross, settings["attribute_ridge"])
    attribute_projection = make_network(make_affine(attribute_weights, center=training_set.attributes.mean(axis=0)))
    seen_prototypes = attribute_projection(training_set.attributes)
    return EmbeddingSpace(feature_projection, attribute_projection, seen_prototypes, "euclidean")  # Eq. 7


def _compute_feature_mean(training_set: TrainingSet) -> np.ndarray:
    return training_set.class_counts @ training_set.class_means / len(training_set)


def _fit_latent_space(training_set: TrainingSet, settings: MethodSettings, context: FitContext) -> _NormalEquations:
    """Algorithm 1: on each batch in turn, alternate between solving for V and for the bases U."""
    rng = context.make_rng()
    dims = training_set.dims
    batch_count = math.ceil(len(training_set) / settings["batch_rows"])
    # Assigning each class's shuffled rows round-robin stratifies the batches by class.
    order = np.lexsort((training_set.sample_within_class_ranks(rng), training_set.labels))
    batches = [np.sort(order[index::batch_count]) for index in range(batch_count)]
    laplacians = [
        _build_laplacian(training_set, indices, settings) for indices in _iter_with_progress(batches, context, 0.0, 0.5)
    ]
    batches_with_laplacians = list(zip(batches, laplacians, strict=True))
    center = np.r_[_compute_feature_mean(training_set), training_set.attributes.mean(axis=0)].astype(np.float32)
    # Weighting the columns as [X, sqrt(alpha) A] and [U1, sqrt(alpha) U2] makes Eq. 1 a single least-squares term.
    attribute_weights = np.full(training_set.attributes.shape[1], settings["alpha"] ** 0.5)
    column_weights = np.r_[np.ones(dims), attribute_weights].astype(np.float32)

    def read_joint_rows(indices: np.ndarray) -> np.ndarray:
        return np.hstack([training_set.read_features(indices), training_set.read_row_attributes(indices)]) - center

    def normalize_bases(bases: np.ndarray) -> np.ndarray:
        unit_bases = np.hstack([l2_normalize(bases[:, :dims]), l2_normalize(bases[:, dims:])])
        return unit_bases.astype(np.float32) * column_weights

    bases = None
    for indices, laplacian in _iter_with_progress(batches_with_laplacians, context, 0.5, 0.9):
        rows = read_joint_rows(indices)
        weighted_rows = rows * column_weights
        if bases is None:  # initialised from a random V
            bases = normalize_bases(rng.standard_normal((settings["latent"], len(rows)), np.float32) @ rows)
        previous_objective = np.inf
        for _ in range(settings["iterations"]):
            latent, axes = solve_sylvester(weighted_rows, bases, laplacian)
            reconstruction_error = np.square(weighted_rows - latent @ (axes.T @ bases)).sum()
            objective = reconstruction_error + np.vdot(latent, laplacian(latent))  # Eq. 3
            # Eqs. 4 and 5
            bases = normalize_bases(axes @ solve_ridge(latent.T @ latent, latent.T @ rows, VSAR_SOLVER.ridge))
            if abs(previous_objective - objective) < VSAR_SOLVER.tolerance * objective:
                break
            previous_objective = objective
    assert bases is not None

    # V is solved again with the final bases, so that all batches share one latent space.
    gram = np.zeros((len(center), len(center)))
    cross = np.zeros((len(center), min(bases.shape)))
    for indices, laplacian in _iter_with_progress(batches_with_laplacians, context, 0.9, 1.0):
        rows = read_joint_rows(indices)
        latent, axes = solve_sylvester(rows * column_weights, bases, laplacian)
        gram += rows.T @ rows
        cross += rows.T @ latent
    cross = cross.astype(np.float32) @ axes.T
    return _NormalEquations(gram[:dims, :dims], cross[:dims], gram[dims:, dims:], cross[dims:])


def solve_sylvester(rows: np.ndarray, bases: np.ndarray, laplacian: LaplacianOperator) -> tuple[np.ndarray, np.ndarray]:
    """Solve Eq. 6, V (U Uᵀ + ridge I) + L V = X Uᵀ, for X = `rows`, `(n, columns)`, and U = `bases`, `(K, columns)`.

    Returns `latent`, `(n, rank)`, and `axes`, `(K, rank)`, with V = latent @ axes.T and rank = min(K, columns).

    In the eigenbasis of U Uᵀ the columns of V decouple into shifted sparse systems (s I + L) v = b, which conjugate
    gradients solve as one batch. V is zero outside the range of U, so a K above the rank of U adds no cost.
    """
    if len(bases) <= bases.shape[1]:
        eigenvalues, axes = compute_eigenpairs(bases @ bases.T)
    else:
        eigenvalues, right_vectors = compute_eigenpairs(bases.T @ bases)
        axes = l2_normalize((bases @ right_vectors.astype(bases.dtype)).T).T * (eigenvalues > 1e-6 * eigenvalues[0])
    axes = axes.astype(rows.dtype)
    shifts = (eigenvalues + VSAR_SOLVER.ridge).astype(rows.dtype)

    residual = rows @ (bases.T @ axes)
    latent = np.zeros_like(residual)
    direction = residual.copy()
    squared_norms = _compute_column_dots(residual, residual)
    # The relative tolerance depends on the dtype: about 1e-3 in float32.
    thresholds = np.maximum(squared_norms * 10 * np.finfo(rows.dtype).eps, 1e-25)
    active_columns = np.arange(len(shifts))
    for _ in range(VSAR_SOLVER.max_cg_iterations):
        product = laplacian(direction) + shifts[active_columns] * direction
        step_sizes = squared_norms / _compute_column_dots(direction, product)
        latent[:, active_columns] += step_sizes * direction
        residual -= step_sizes * product
        previous_squared_norms, squared_norms = squared_norms, _compute_column_dots(residual, residual)
        direction = residual + squared_norms / previous_squared_norms * direction
        is_unconverged = squared_norms > thresholds[active_columns]
        if not is_unconverged.any():
            break
        if is_unconverged.mean() < VSAR_SOLVER.min_active_fraction:
            active_columns, squared_norms, residual, direction = (
                array.compress(is_unconverged, axis=-1)
                for array in (active_columns, squared_norms, residual, direction)
            )
    return latent, axes


def _compute_column_dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", first, second) + 1e-30  # never zero, because it is used as a divisor


def _build_laplacian(training_set: TrainingSet, indices: np.ndarray, settings: MethodSettings) -> LaplacianOperator:
    """The operator that multiplies by lambda L, for the graph W = W_X + alpha W_A on the rows at `indices`."""
    graph_weight, alpha = settings["graph_weight"], settings["alpha"]
    neighbor_count = min(settings["neighbours"], len(indices) - 1)
    if not graph_weight or not neighbor_count:
        return np.zeros_like
    cache_key = ("graph", neighbor_count, indices.tobytes())
    if cache_key not in training_set.cache:
        feature_graph = _build_neighbor_graph(training_set.read_features(indices), neighbor_count)
        attribute_graph = None
        if training_set.instance_attributes is not None:
            attribute_graph = _build_neighbor_graph(training_set.read_row_attributes(indices), neighbor_count)
        training_set.cache[cache_key] = feature_graph, attribute_graph
    feature_graph, attribute_graph = training_set.cache[cache_key]
    adjacency = feature_graph if attribute_graph is None else feature_graph + alpha * attribute_graph
    matrix = (graph_weight * (sparse.diags_array(adjacency.sum(axis=1)) - adjacency)).astype(np.float32).tocsr()
    if attribute_graph is not None:
        return lambda values: matrix @ values

    # Without instance attributes, W_A joins all rows of a class with the weight p / n_c. Its Laplacian maps a row to
    # p times its residual from the class mean, so the dense blocks are never built.
    labels = training_set.labels[indices]
    class_weight = graph_weight * alpha * neighbor_count
    row_weights = (class_weight / np.bincount(labels)[labels]).astype(np.float32)
    class_averaging = sparse.csr_array((row_weights, (labels, np.arange(len(labels)))))
    matrix = (matrix + class_weight * sparse.eye_array(len(labels), dtype=np.float32)).tocsr()
    return lambda values: matrix @ values - (class_averaging @ values)[labels]


def _build_neighbor_graph(rows: np.ndarray, neighbor_count: int) -> sparse.csr_array:
    """The symmetric binary adjacency matrix that joins each row to its `neighbor_count` nearest neighbours."""
    neighbors = find_nearest_neighbors(rows, neighbor_count).astype(np.int32).ravel()
    row_starts = np.arange(0, len(neighbors) + 1, neighbor_count, dtype=np.int32)
    adjacency = sparse.csr_array((np.ones(len(neighbors), np.float32), neighbors, row_starts), shape=(len(rows),) * 2)
    return adjacency.maximum(adjacency.T)


def _iter_with_progress[T](items: list[T], context: FitContext, start: float, end: float) -> Iterator[T]:
    """Yield `items` while reporting progress from the fraction `start` to the fraction `end`."""
    for index, item in enumerate(items):
        context.report_progress(start + (end - start) * index / len(items))
        yield item


VSAR = Method(
    fit_vsar,
    {
        "latent": Hyperparameter(64, minimum=1),  # K
        "alpha": Hyperparameter(0.5, (0.1, 0.5, 0.9), minimum=1e-6),
        "graph_weight": Hyperparameter(0.03),  # lambda
        "neighbours": Hyperparameter(10, minimum=1),  # p
        "batch_rows": Hyperparameter(8192, minimum=2),
        "iterations": Hyperparameter(12, minimum=1),
        "feature_ridge": Hyperparameter(0.1, (0.001, 0.01, 0.1, 1.0, 3.0), minimum=1e-6),
        "attribute_ridge": Hyperparameter(0.3, (0.001, 0.01, 0.1, 0.3, 1.0, 3.0), minimum=1e-6),
    },
    fold_count=3,
)
