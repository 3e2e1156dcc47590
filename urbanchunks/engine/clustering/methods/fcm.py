"""Bezdek's Fuzzy c-Means."""

from dataclasses import replace

import numpy as np

from urbanchunks.engine.clustering import fuzziness
from urbanchunks.engine.clustering.centres import CentreParameters
from urbanchunks.engine.clustering.convergence import (
    AndersonAcceleration,
    MembershipChangeCriterion,
)
from urbanchunks.engine.clustering.init.local_search import optimise_centres
from urbanchunks.engine.clustering.init.search import QUICK_COST_RATIO
from urbanchunks.engine.clustering.iteration import FitResult
from urbanchunks.engine.clustering.methods import sketch_fit
from urbanchunks.engine.clustering.methods.base import ClusteringMethod
from urbanchunks.engine.clustering.options import FitOptions
from urbanchunks.engine.clustering.stages import FitContext


class FcmMethod(ClusteringMethod):
    """Fits at the highest m, among those allowed, that keeps the centres apart."""

    name = "fcm"
    title = "Fuzzy c-Means"
    parameters_class = CentreParameters
    has_memberships = has_fuzziness = True

    def get_default_tol(self, algorithm: str) -> float:
        """Return the paper's membership tolerance for "exact", otherwise the base default."""
        return 1e-3 if algorithm == "exact" else super().get_default_tol(algorithm)

    def fit(self, context: FitContext) -> FitResult[CentreParameters]:
        """Try each m in turn, from the highest."""
        if self.can_use_sketch(context) and (
            sketch_result := sketch_fit.fit_on_sketch(context, self.fit, is_fuzzy=True)
        ):
            return sketch_result
        initial_centres = self.initialise_centres(context)
        m_candidates = self._list_m_candidates(context)
        # An exact fit with an explicit m needs only the pilot sample, to detect collapse.
        uses_pilot = self.is_exact(context) and context.options.m != "auto"
        validation_sample = (
            context.sampler.pilot if uses_pilot else context.sampler.coreset
        ).sample
        for m in m_candidates:
            centres = self._initialise_for_m(
                context, initial_centres, m, is_last_candidate=m == m_candidates[-1]
            )
            if centres is None:
                continue
            fit_result = self.refine_parameters(context, CentreParameters(centres, m))
            if not fuzziness.has_collapsed_centres(validation_sample, fit_result.centres):
                return fit_result
        return replace(fit_result, is_collapsed=True)

    def is_exact(self, context: FitContext) -> bool:
        """Return whether the fit is Bezdek's plain iterations."""
        return context.options.algorithm == "exact"

    def can_use_sketch(self, context: FitContext) -> bool:
        """Return whether a sketch may replace the samples until the last pass."""
        return not self.is_exact(context) and context.options.init is None

    def should_skip_search(self, context: FitContext) -> bool:
        """Return whether refinement starts from the initial centres, with no coreset search."""
        return self.is_exact(context)

    def initialise_centres(self, context: FitContext) -> np.ndarray:
        """Return the centres that every m starts from. An approximate K-Means is sufficient."""
        if self.is_exact(context):
            return context.initialise_exact_fit(QUICK_COST_RATIO)
        user_centres = context.get_user_centres()
        if user_centres is None:
            return context.centre_search.find_kmeans_centres(QUICK_COST_RATIO)
        # Far from the data, fuzzy centres would all move to its mean, and stay together.
        sample = context.sampler.coreset.sample
        all_used = sample.make_assigner(user_centres)(
            sample.values, sums="update"
        ).statistics.weight_sums.all()
        return user_centres if all_used else optimise_centres(sample, user_centres, 1).centres

    def refine_parameters(
        self, context: FitContext, initial_parameters: CentreParameters
    ) -> FitResult[CentreParameters]:
        """Iterate from `initial_parameters` with the criterion of the selected algorithm."""
        if self.is_exact(context):
            return context.run_iterations(
                initial_parameters, MembershipChangeCriterion(context.tol)
            )
        return context.refine_parameters(initial_parameters, AndersonAcceleration)

    def list_notes(self, fit_result: FitResult[CentreParameters], options: FitOptions) -> list[str]:
        """Return a note if m="auto" selected less than the default."""
        m = fit_result.parameters.m
        if options.m != "auto" or m == fuzziness.DEFAULT_M or fit_result.is_collapsed:
            return []
        return [
            f"Chose m = {m:.4g}, since the centres would collapse at m = {fuzziness.DEFAULT_M:g}."
        ]

    def _list_m_candidates(self, context: FitContext) -> list[float]:
        if context.options.m != "auto":
            return [float(context.options.m)]
        m_candidates = fuzziness.list_m_candidates(context.sampler.coreset.sample, context.rng)
        resumed = context.resume_record and context.resume_record.parameters
        return [
            m for m in m_candidates if not isinstance(resumed, CentreParameters) or m <= resumed.m
        ]

    def _initialise_for_m(
        self, context: FitContext, initial_centres: np.ndarray, m: float, *, is_last_candidate: bool
    ) -> np.ndarray | None:
        """Return the initial centres for `m`, or None if they collapse and a lower m remains."""
        if self.should_skip_search(context):
            will_collapse = (
                not is_last_candidate
                and context.centre_search.find_local_fcm_minimum(initial_centres, m).is_collapsed
            )
            return None if will_collapse else initial_centres
        find_minimum = (
            context.centre_search.find_best_fcm_minimum
            if context.options.init is None
            else context.centre_search.find_local_fcm_minimum
        )
        minimum = find_minimum(initial_centres, m)
        return None if not is_last_candidate and minimum.is_collapsed else minimum.centres
