"""Fits that do most of their work on a sketch, and rarely read the full rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from urbanchunks.engine.clustering.centres import CentreParameters
from urbanchunks.engine.clustering.convergence import AndersonAcceleration
from urbanchunks.engine.clustering.iteration import FitResult, compute_statistics
from urbanchunks.engine.clustering.sketch.bounds import (
    MAX_BOUNDED_CLUSTERS,
    BoundedAssigner,
    BoundedLabeller,
)
from urbanchunks.engine.clustering.sketch.projection import Sketch
from urbanchunks.engine.clustering.sketch.row_sample import correct_centres
from urbanchunks.engine.clustering.stages import FitContext, IterationRecord
from urbanchunks.engine.data.samples import ReaderSamples
from urbanchunks.engine.kernels.assigner import ClusterStatistics

_EXPECTED_PASSES_SAVED = 4  # approximate passes that a sketch saves in a default fit
# The first pass over full rows moves the centres out of the PCA subspace. Later passes gain much
# less, so the fit stops after it unless its relative gain exceeds this multiple of `tol`.
_FIRST_PASS_TOL_FACTOR = 30
# There is no such pass if the sketch's row sample predicts a gain below this multiple of `tol`.
_NO_PASS_TOL_FACTOR = 10


def fit_on_sketch(
    context: FitContext,
    fit_function: Callable[[FitContext], FitResult[CentreParameters]],
    *,
    is_fuzzy: bool,
) -> FitResult[CentreParameters] | None:
    """Run `fit_function` on a sketch, then move its centres toward the means of the full rows.

    Returns None if no sketch is available, or it has fewer than k distinct samples.
    """
    options = context.options
    passes_saved = _EXPECTED_PASSES_SAVED if options.algorithm == "auto" else 0
    sketch = context.sampler.get_sketch(options.k, passes_saved) if options.max_iter > 1 else None
    if sketch is None:
        return None
    residual_objective = 0.0 if is_fuzzy else sketch.sum_squared_residuals()

    def report_iteration(record: IterationRecord) -> None:
        context.callback(IterationRecord(record.iteration, record.objective + residual_objective))

    subcontext = context.create_subcontext(
        sketch.to_samples(with_residual=is_fuzzy), report_iteration
    )
    if len(np.unique(subcontext.sampler.coreset.sample.values[:, 0])) < options.k:
        return None
    sketch_result = fit_function(subcontext)
    initial_parameters = sketch_result.parameters.with_centres(
        sketch.basis.reconstruct_centres(sketch_result.centres)
    )
    objective = sketch_result.objective + residual_objective
    remaining_decrease = np.inf
    if sketch.row_sample:
        initial_parameters, remaining_decrease = correct_centres(
            initial_parameters, sketch.basis, sketch.row_sample
        )
    pass_runner = KMeansPassRunner(
        context, None if is_fuzzy else _make_bounded_assigner(context, sketch)
    )
    if remaining_decrease < _NO_PASS_TOL_FACTOR * context.tol * objective:
        fit_result = FitResult(initial_parameters, objective, sketch_result.iteration_count, True)
    else:
        fit_result = context.run_iterations(
            initial_parameters,
            AndersonAcceleration(context.tol, _FIRST_PASS_TOL_FACTOR * context.tol),
            statistics_function=None if is_fuzzy else pass_runner.compute_statistics,
            completed_iterations=sketch_result.iteration_count,
        )
    return replace(
        pass_runner.attach_labeller(fit_result),
        is_converged=sketch_result.is_converged and fit_result.is_converged,
        is_collapsed=sketch_result.is_collapsed,
    )


def _make_bounded_assigner(context: FitContext, sketch: Sketch | None) -> BoundedAssigner | None:
    """Return a `BoundedAssigner` if tasks can read the sketch wherever they read the samples."""
    samples = context.samples
    if (
        sketch is None
        or not isinstance(samples, ReaderSamples)
        or context.options.k > MAX_BOUNDED_CLUSTERS
    ):
        return None
    return BoundedAssigner(samples, sketch) if samples.is_in_memory == sketch.is_in_memory else None


@dataclass
class KMeansPassRunner:
    """Runs K-Means passes, and switches to a `BoundedAssigner` once a sketch is available."""

    context: FitContext
    bounded_assigner: BoundedAssigner | None = None
    full_pass_count: int = 0

    def compute_statistics(self, parameters: CentreParameters) -> ClusterStatistics:
        """Return the cluster statistics for `parameters`, using sketch bounds if available."""
        context = self.context
        samples = self.context.samples
        if not self.bounded_assigner and isinstance(samples, ReaderSamples):
            readable = (
                samples.is_in_memory or samples.stored_sketch or context.sampler.scratch_location
            )
            # A fit that has taken so many passes is likely to take as many again.
            expected_passes = min(
                self.full_pass_count, context.options.max_iter - self.full_pass_count
            )
            if readable and context.options.k <= MAX_BOUNDED_CLUSTERS:
                self.bounded_assigner = _make_bounded_assigner(
                    context, context.sampler.get_sketch(context.options.k, expected_passes)
                )
        if self.bounded_assigner:
            return self.bounded_assigner.compute_statistics(parameters.centres)
        self.full_pass_count += 1
        statistics: ClusterStatistics = compute_statistics(samples, parameters)
        return statistics

    def attach_labeller(
        self, fit_result: FitResult[CentreParameters]
    ) -> FitResult[CentreParameters]:
        """Return `fit_result` with its labeller, if the passes were bounded."""
        if not self.bounded_assigner:
            return fit_result
        label_mapping = np.arange(len(fit_result.centres))
        return replace(
            fit_result,
            labeller=BoundedLabeller(self.bounded_assigner, fit_result.centres, label_mapping),
        )
