"""The stages that methods build their fits from: sample, search, iterate and refine."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np

from urbanchunks.engine.clustering.init.kmeans_plusplus import select_seeds_with_swaps
from urbanchunks.engine.clustering.init.search import (
    QUICK_COST_RATIO,
    UNLIMITED_COST_RATIO,
    CentreSearch,
)
from urbanchunks.engine.clustering.iteration import (
    ConvergenceCriterion,
    FitResult,
    IterationStep,
    run_iterations,
)
from urbanchunks.engine.clustering.options import FitOptions
from urbanchunks.engine.clustering.parameters import ModelParameters, SufficientStatistics
from urbanchunks.engine.clustering.sampler import Sampler
from urbanchunks.engine.data.samples import Samples
from urbanchunks.engine.storage import chunk_cache

# Tightens `tol` when the coreset is the full data. Otherwise sampling noise dominates.
_FULL_DATA_TOL_DIVISOR = 100


@dataclass(frozen=True)
class IterationRecord:
    """One iteration over all samples, or one round of mini-batches."""

    iteration: int
    objective: float
    parameters: ModelParameters | None = None  # the evaluated parameters, if resumable


@dataclass
class FitContext:
    """One fit in progress."""

    sampler: Sampler
    options: FitOptions
    tol: float
    callback: Callable[[IterationRecord], None]
    resume_record: IterationRecord | None = None  # the last record of an interrupted `exact` fit
    rng: np.random.Generator = field(init=False)

    def __post_init__(self) -> None:
        self.rng = np.random.default_rng([self.options.seed, 3])

    @property
    def samples(self) -> Samples:
        """All of the data."""
        return self.sampler.samples

    @property
    def refinement_tol(self) -> float:
        """The tolerance of the last iterations."""
        return self.tol / _FULL_DATA_TOL_DIVISOR if self.sampler.coreset.is_full_data else self.tol

    @cached_property
    def centre_search(self) -> CentreSearch:
        """The search for centres on the sample."""
        max_cost_ratio = (
            QUICK_COST_RATIO if self.options.algorithm == "sample" else UNLIMITED_COST_RATIO
        )
        return CentreSearch(
            self.sampler.coreset, self.options.k, self.rng, self.options.n_init, max_cost_ratio
        )

    def create_subcontext(
        self, samples: Samples, callback: Callable[[IterationRecord], None]
    ) -> FitContext:
        """Return a context for the same fit on `samples`, with `max_iter` reduced by one."""
        options = replace(self.options, max_iter=self.options.max_iter - 1)
        return FitContext(
            Sampler(samples, self.sampler.k, self.sampler.seed), options, self.tol, callback
        )

    def select_seeds(self) -> np.ndarray:
        """Return k distinct samples by k-means++."""
        return select_seeds_with_swaps(self.sampler.coreset.sample, self.options.k, self.rng)

    def get_user_centres(self) -> np.ndarray | None:
        """Return the user's own starting centres, if there are any."""
        k = self.options.k
        init = self.options.init
        if init is None:
            return None
        if len(np.unique(self.sampler.pilot.sample.values[: 4 * k], axis=0)) < k:
            self.select_seeds()  # raises `UserError` if too few samples are distinct
        return init.astype(float)

    def initialise_exact_fit(self, max_cost_ratio: float = UNLIMITED_COST_RATIO) -> np.ndarray:
        """Return the centres that `exact` starts from: the user's, or else seeds."""
        if (user_centres := self.get_user_centres()) is not None:
            return user_centres
        return (
            self.centre_search.find_kmeans_centres(max_cost_ratio)
            if self.options.n_init
            else self.select_seeds()
        )

    def refine_parameters[P: ModelParameters](
        self, initial_parameters: P, criterion_factory: Callable[[float], ConvergenceCriterion[P]]
    ) -> FitResult[P]:
        """Refine on all data, or on the coreset if `algorithm` is "sample"."""
        sample = self.sampler.coreset
        on_sample = sample.is_full_data or self.options.algorithm == "sample"
        on_sample |= self.samples.incomplete_samples is not None  # a later stage reads all rows
        return self.run_iterations(
            initial_parameters,
            criterion_factory(self.refinement_tol),
            sample.sample.as_parallel_chunks if on_sample else None,
        )

    def run_iterations[P: ModelParameters](
        self,
        initial_parameters: P,
        criterion: ConvergenceCriterion[P],
        subsample: Samples | None = None,
        *,
        statistics_function: Callable[[P], SufficientStatistics] | None = None,
        completed_iterations: int = 0,
    ) -> FitResult[P]:
        """Iterate on all data or `subsample`, counting from `completed_iterations`."""
        if self.resume_record and self.resume_record.parameters:
            initial_parameters = cast(P, self.resume_record.parameters)
            completed_iterations = self.resume_record.iteration - 1
            self.resume_record = None

        def report_step(step: IterationStep[P]) -> None:
            self.sampler.pass_count += subsample is None or self.sampler.coreset.is_full_data
            self.callback(
                IterationRecord(
                    completed_iterations + step.iteration, step.statistics.objective, step.current
                )
            )

        if subsample is None and self.options.algorithm == "exact":
            chunk_cache.expect_rereads()
        remaining_iterations = self.options.max_iter - completed_iterations
        fit_result = run_iterations(
            subsample or self.samples,
            initial_parameters,
            criterion,
            remaining_iterations,
            report_step,
            statistics_function,
        )
        return replace(
            fit_result, iteration_count=completed_iterations + fit_result.iteration_count
        )
