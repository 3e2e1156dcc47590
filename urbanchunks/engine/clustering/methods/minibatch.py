"""Mini-batch Fuzzy c-Means and K-Means: centres are running means that move after every batch."""

import math
from dataclasses import dataclass

import numpy as np

from urbanchunks.engine.clustering.centres import CentreParameters
from urbanchunks.engine.clustering.coreset import draw_uniform_sample
from urbanchunks.engine.clustering.iteration import FitResult
from urbanchunks.engine.clustering.methods.fcm import FcmMethod
from urbanchunks.engine.clustering.options import FitOptions
from urbanchunks.engine.clustering.passes import reduce_statistics
from urbanchunks.engine.clustering.stages import FitContext, IterationRecord
from urbanchunks.engine.clustering.weighted_sample import WeightedSample
from urbanchunks.engine.data.samples import Samples
from urbanchunks.engine.kernels.assigner import CentreAssigner, ClusterStatistics, round_centres
from urbanchunks.engine.limits import get_max_sample_rows

# Earlier batches used less accurate centres, so their weight decays to about e^-3 over each round.
_DECAY_PER_ROUND = 3.0
_MIN_DECAY_FACTOR = 0.95  # per batch; otherwise only the last batch of a short round would count


@dataclass(frozen=True)
class MiniBatchState:
    """Centres, and the accumulated sample weight of each."""

    centres: np.ndarray
    weight_sums: np.ndarray

    def update_from_batch(
        self, batch: Samples, m: float, decay_factor: float = 1.0
    ) -> MiniBatchState:
        """Return the state after one batch, with earlier weights multiplied by `decay_factor`."""
        assigner = CentreAssigner(self.centres, batch.dtype, batch.scale, m)
        statistics = reduce_statistics(batch, assigner, "mini-batch", "update")
        weight_sums = self.weight_sums * decay_factor + statistics.weight_sums
        shift = statistics.offset_sums / np.where(weight_sums > 0, weight_sums, 1)[:, None]
        if batch.has_residual:
            shift[:, -1] = 0
        return MiniBatchState(
            round_centres(self.centres, batch.dtype) + shift / batch.scale_factors, weight_sums
        )


class MiniBatchFcmMethod(FcmMethod):
    """Starts as Fuzzy c-Means does, and finishes with batches in place of passes."""

    name = "minibatch-fcm"
    title = "Mini-batch Fuzzy c-Means"

    def get_default_tol(self, algorithm: str) -> float:
        """Return a tolerance above the noise of a round."""
        return 1e-3

    def is_exact(self, context: FitContext) -> bool:
        """Return False: mini-batch FCM has no exact algorithm."""
        return False

    def should_skip_search(self, context: FitContext) -> bool:
        """Return whether `init` is given, in which case the batches start from it."""
        return context.options.init is not None

    def refine_parameters(
        self, context: FitContext, initial_parameters: CentreParameters
    ) -> FitResult[CentreParameters]:
        """Run rounds until the relative decrease of the coreset objective is at most `tol`."""
        validation_sample = context.sampler.coreset.sample

        def evaluate_centres(centres: np.ndarray) -> ClusterStatistics:
            return validation_sample.make_assigner(centres, initial_parameters.m)(
                validation_sample.values, validation_sample.weights, sums="update"
            ).statistics

        centres = initial_parameters.centres
        statistics = evaluate_centres(initial_parameters.centres)
        for round_index in range(1, context.options.max_iter + 1):
            previous_objective = statistics.objective
            updated_centres = _run_minibatch_round(
                context, initial_parameters.with_centres(centres), statistics.weight_sums
            )
            statistics = evaluate_centres(updated_centres)
            context.callback(IterationRecord(round_index, statistics.objective))
            # A round that does clearly worse has only added noise, as on heavy tails.
            centres = (
                updated_centres
                if statistics.objective <= previous_objective * (1 + context.tol)
                else centres
            )
            if previous_objective - statistics.objective <= context.tol * previous_objective:
                return FitResult(
                    initial_parameters.with_centres(centres),
                    previous_objective,
                    round_index,
                    is_converged=True,
                )
        return FitResult(
            initial_parameters.with_centres(centres),
            statistics.objective,
            context.options.max_iter,
            is_converged=False,
        )


class MiniBatchKMeansMethod(MiniBatchFcmMethod):
    """The same start and batches at m = 1. Only the estimator uses it."""

    name = "minibatch-kmeans"
    title = "Mini-batch K-Means"
    has_memberships = has_fuzziness = False

    def fit(self, context: FitContext) -> FitResult[CentreParameters]:
        """Fit the centres."""
        return self.refine_parameters(context, CentreParameters(self.initialise_centres(context)))

    def list_notes(self, fit_result: FitResult[CentreParameters], options: FitOptions) -> list[str]:
        """Return no notes, since there is no m to select."""
        return []


def _run_minibatch_round(
    context: FitContext, initial_parameters: CentreParameters, weight_sums: np.ndarray
) -> np.ndarray:
    """Update from rows of every chunk, shuffled so that each batch is representative."""
    samples = context.samples
    pool_rows = get_max_sample_rows(samples.n_features, samples.dtype, initial_parameters.k) // 4
    pool = draw_uniform_sample(samples, pool_rows, context.rng).sample
    order = context.rng.permutation(len(pool.values))
    batches = np.array_split(order, math.ceil(len(order) / context.options.batch_size))
    # The starting weight stabilises a rare cluster in batches that contain none of its samples.
    state = MiniBatchState(
        initial_parameters.centres, weight_sums / len(batches) * (len(batches) > 1)
    )
    decay_factor = max(_MIN_DECAY_FACTOR, 1 - _DECAY_PER_ROUND / len(batches))
    for rows in batches:
        batch = WeightedSample(pool.values[rows], pool.weights[rows], pool.scale, pool.has_residual)
        state = state.update_from_batch(batch.as_single_chunk, initial_parameters.m, decay_factor)
    return state.centres
