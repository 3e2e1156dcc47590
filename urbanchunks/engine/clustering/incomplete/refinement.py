"""The last stage of a fit with missing values, which removes the effect of imputing them."""

from dataclasses import replace
from functools import partial

from urbanchunks.engine.clustering.incomplete.assigner import IncompleteRowAssigner
from urbanchunks.engine.clustering.iteration import FitResult
from urbanchunks.engine.clustering.methods.base import ClusteringMethod
from urbanchunks.engine.clustering.parameters import ModelParameters
from urbanchunks.engine.clustering.passes import reduce_statistics
from urbanchunks.engine.clustering.stages import FitContext
from urbanchunks.engine.data.samples import Samples
from urbanchunks.engine.kernels.assigner import ClusterStatistics


def refine_on_observed_values(
    method: ClusteringMethod,
    context: FitContext,
    samples: Samples,
    imputed_result: FitResult[ModelParameters],
) -> FitResult[ModelParameters]:
    """Iterate from `imputed_result` on `samples`, which have their missing values."""
    options = context.options
    is_sample_only = options.algorithm == "sample" and not context.sampler.coreset.is_full_data
    if is_sample_only or imputed_result.iteration_count >= options.max_iter:
        return imputed_result
    fit_result = context.run_iterations(
        imputed_result.parameters,
        method.make_criterion(context.refinement_tol, samples.n_features),
        statistics_function=partial(_compute_statistics, samples),
        completed_iterations=imputed_result.iteration_count,
    )
    return replace(fit_result, is_collapsed=imputed_result.is_collapsed)


def _compute_statistics(samples: Samples, parameters: ModelParameters) -> ClusterStatistics:
    assigner = IncompleteRowAssigner.from_parameters(
        parameters, samples.dtype, samples.scale_factors
    )
    statistics = reduce_statistics(samples, assigner, parameters.task_name, "update")
    return statistics.extrapolate_observed_sums()
