"""Local optimisation of centres on an in-memory sample."""

import numpy as np

from urbanchunks.engine.clustering.centres import CentreParameters
from urbanchunks.engine.clustering.convergence import AndersonAcceleration
from urbanchunks.engine.clustering.iteration import FitResult, run_iterations
from urbanchunks.engine.clustering.passes import check_finite_objective
from urbanchunks.engine.clustering.weighted_sample import WeightedSample
from urbanchunks.engine.kernels import hartigan
from urbanchunks.engine.kernels.buffers import allocate_aligned_arrays, get_contiguous_view
from urbanchunks.engine.kernels.panels import STRIP_FEATURES

DEFAULT_TOL = 1e-6  # a relative decrease comparable to float32 rounding error
_MAX_ITER = 200  # beyond this, the objective is nearly flat
_CANCELLATION_THRESHOLD = 0.05  # of the first objective: a lower result is recomputed


def optimise_centres(
    sample: WeightedSample, centres: np.ndarray, m: float, tol: float = DEFAULT_TOL
) -> FitResult[CentreParameters]:
    """Converge with Anderson acceleration, which supports any `m` and initial `centres`."""
    return run_iterations(
        sample.as_single_chunk, CentreParameters(centres, m), AndersonAcceleration(tol), _MAX_ITER
    )


def optimise_centres_in_parallel(
    sample: WeightedSample, centres: np.ndarray, tol: float
) -> FitResult[CentreParameters]:
    """Converge K-Means on a wide `sample`, with each pass split across threads."""
    return run_iterations(
        sample.as_parallel_chunks, CentreParameters(centres), AndersonAcceleration(tol), _MAX_ITER
    )


def run_hartigan(
    sample: WeightedSample, centres: np.ndarray, tol: float = DEFAULT_TOL
) -> FitResult[CentreParameters]:
    """Converge K-Means by Hartigan's method. `centres` must lie within the data.

    Centres are updated after each move, so this takes a third of the time of accelerated
    iterations.
    """
    assigner = sample.make_assigner(centres)
    dtype = sample.values.dtype
    n_features = centres.shape[1]
    assignment = assigner(sample.values, sample.weights, sums="update", labels=True)
    statistics = check_finite_objective(assignment.statistics)
    shift = (
        statistics.offset_sums
        / np.where(statistics.weight_sums > 0, statistics.weight_sums, 1)[:, None]
    )
    means = assigner.centres[:, :n_features] + shift
    objective = statistics.objective - (shift * statistics.offset_sums).sum()
    shapes = (
        assigner.centres.shape,
        (STRIP_FEATURES, assigner.lane_count),
        (assigner.k, assigner.lane_count),
        (1, assigner.lane_count),
    )
    gain, pass_count = hartigan.run_hartigan(
        *get_contiguous_view(sample.values),
        sample.weights.astype(float),
        assignment.labels.astype(dtype)[None],
        assigner.origin_and_scale,
        means,
        statistics.weight_sums.copy(),
        objective,
        tol,
        _MAX_ITER,
        allocate_aligned_arrays(dtype, *shapes),
    )
    origin, factors = assigner.origin_and_scale[:, :n_features]
    parameters = CentreParameters(origin + means / factors)
    final_objective = objective - gain
    if final_objective < _CANCELLATION_THRESHOLD * statistics.objective:
        final_objective = sample.make_assigner(parameters.centres)(
            sample.values, sample.weights
        ).statistics.objective
    return FitResult(parameters, final_objective, pass_count + 1, pass_count < _MAX_ITER)
