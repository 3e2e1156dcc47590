"""K-Means."""

import numpy as np

from urbanchunks.engine.clustering.centres import CentreParameters
from urbanchunks.engine.clustering.convergence import AndersonAcceleration, CentreShiftCriterion
from urbanchunks.engine.clustering.init import optimal_1d
from urbanchunks.engine.clustering.init.local_search import optimise_centres
from urbanchunks.engine.clustering.iteration import FitResult
from urbanchunks.engine.clustering.methods import sketch_fit
from urbanchunks.engine.clustering.methods.base import ClusteringMethod
from urbanchunks.engine.clustering.stages import FitContext, IterationRecord

# The large-k search reaches a lower objective than Lloyd's algorithm, and each pass is expensive,
# so refinement multiplies `tol` by these factors.
_FULL_DATA_TOL_FACTOR = 20
_CORESET_TOL_FACTOR = 8
# Above this relative gain, the data has distinct clusters that a two-level fit has cut or missed.
_MAX_FLAT_GAIN = 0.04


class KMeansMethod(ClusteringMethod):
    """Lloyd's algorithm, or a search on the coreset followed by refinement."""

    name = "kmeans"
    title = "K-Means"
    parameters_class = CentreParameters

    def fit(self, context: FitContext) -> FitResult[CentreParameters]:
        """Fit the centres."""
        if context.options.algorithm == "exact":
            initial_centres = context.initialise_exact_fit()
            pass_runner = sketch_fit.KMeansPassRunner(context)
            criterion = CentreShiftCriterion(context.tol, context.samples)
            return pass_runner.attach_labeller(
                context.run_iterations(
                    CentreParameters(initial_centres),
                    criterion,
                    statistics_function=pass_runner.compute_statistics,
                )
            )
        user_centres = context.get_user_centres()
        if user_centres is None:
            if fit_result := (
                self._fit_optimal_1d(context)
                or sketch_fit.fit_on_sketch(context, self.fit, is_fuzzy=False)
                or self._fit_single_start(context)
            ):
                return fit_result
            initial_centres = context.centre_search.find_kmeans_centres()
            if context.centre_search.is_large_k:
                tol = context.tol * (
                    _FULL_DATA_TOL_FACTOR
                    if context.sampler.coreset.is_full_data
                    else _CORESET_TOL_FACTOR
                )
                return context.refine_parameters(
                    CentreParameters(initial_centres), lambda _: AndersonAcceleration(tol)
                )
        else:
            sample = context.sampler.coreset
            initial_centres = (
                user_centres
                if sample.is_full_data
                else optimise_centres(sample.sample, user_centres, 1).centres
            )
        return context.refine_parameters(CentreParameters(initial_centres), AndersonAcceleration)

    def _fit_single_start(self, context: FitContext) -> FitResult[CentreParameters] | None:
        """Return the first centres that "sample" finds, if a longer search would gain little."""
        options, search = context.options, context.centre_search
        if options.algorithm != "sample" or options.tol is not None or (options.n_init or 1) > 1:
            return None
        if not search.is_large_k:
            centres = search.find_diffuse_centres()
            return (
                None if centres is None else FitResult(CentreParameters(centres), np.nan, 1, True)
            )
        tree = search.centre_tree
        if not tree or tree.estimate_flat_gain(search.sample) > _MAX_FLAT_GAIN:
            return None
        # The sample has few rows for each cluster, so the means are taken over all rows.
        statistics = tree.compute_statistics(context.samples)
        context.sampler.pass_count += 1
        context.callback(IterationRecord(1, statistics.objective))
        parameters = CentreParameters(tree.centres).update(statistics, context.samples)
        return FitResult(parameters, statistics.objective, 1, is_converged=True)

    def _fit_optimal_1d(self, context: FitContext) -> FitResult[CentreParameters] | None:
        """Return the optimal centres of a single feature, where its histogram gives them."""
        if context.samples.n_features > 1:
            return None
        centres = optimal_1d.find_optimal_centres(*context.sampler.histogram, context.options.k)
        return (
            None
            if centres is None
            else FitResult(CentreParameters(centres), np.nan, 1, is_converged=True)
        )
