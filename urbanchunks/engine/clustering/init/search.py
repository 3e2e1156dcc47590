"""The search for centres on a sample: multiple starts, then swaps, each run to convergence."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from urbanchunks.engine.clustering.centres import CentreParameters
from urbanchunks.engine.clustering.convergence import AndersonAcceleration
from urbanchunks.engine.clustering.fuzziness import has_collapsed_centres
from urbanchunks.engine.clustering.init import large_k, small_data
from urbanchunks.engine.clustering.init.centre_tree import CentreTree, Group
from urbanchunks.engine.clustering.init.kmeans_plusplus import (
    propose_fcm_swap,
    propose_kmeans_swap,
    select_distinct_seeds,
    select_seeds_with_swaps,
)
from urbanchunks.engine.clustering.init.local_search import (
    optimise_centres,
    optimise_centres_in_parallel,
    run_hartigan,
)
from urbanchunks.engine.clustering.init.sample_projection import (
    SampleProjection,
    pad_residual_column,
)
from urbanchunks.engine.clustering.iteration import FitResult, run_iterations
from urbanchunks.engine.clustering.weighted_sample import Coreset, WeightedSample
from urbanchunks.engine.runtime.tasks import run_local_tasks

_SEARCH_TOL = 3e-5  # a relative decrease at which minima can be ranked
_MAX_HARTIGAN_FEATURES = 128  # with more, moving one point at a time costs more than it saves
_SMALL_SAMPLE_ROWS = 2000  # up to this size, fixed overhead dominates an iteration
_MIN_SEARCH_ROWS, _SEARCH_ROWS_PER_CLUSTER = 16384, 700  # enough to rank minima roughly
# The number of starts, by how many times cheaper an iteration is on the sample than on the data.
_START_COUNTS_BY_COST_RATIO = ((50, 4), (7, 2), (0, 1))
# If the first starts agree within this relative tolerance, the others are skipped.
_INITIAL_START_COUNT = 2
_AGREEMENT_TOL = 2.5e-3
_SWAP_BUDGET_PASSES = 6  # failed swaps may cost as much as this many passes over the data
# Iterations for failed swaps: at least a few convergences, and at most about one for each centre.
_MIN_ITERATION_BUDGET = 60
_MIN_BUDGET_PER_CLUSTER = 6
_MAX_BUDGET_BASE = 40
_MAX_BUDGET_PER_CLUSTER = 12
_SWAP_COST_ITERATIONS = 3  # the cost of selecting a swap, in iterations
_MIN_SWAP_GAIN = 0.05  # of an average cluster's objective: a swap that gains less counts as failed
_MAX_RESULTS_PER_START = 8  # kept as candidates for the final comparison
# Divided by sqrt(row count), this approximates the relative sampling error between two minima.
_SAMPLING_ERROR_FACTOR = 0.7
# Two minima are distinct if a centre's squared shift exceeds this fraction of the squared spacing.
_DISTINCT_MINIMUM_THRESHOLD = 0.1
_DISTINCTNESS_ROWS_PER_CLUSTER = 4  # enough to find k distinct rows, unless most rows repeat
_MAX_SPLIT_GAIN = 5e-3  # relative: above it, a quick start has missed a distinct cluster
# A search's effort grows with how many times cheaper the sample is than the data, up to a cap.
QUICK_COST_RATIO = 20.0
UNLIMITED_COST_RATIO = math.inf


def _find_local_minimum(
    sample: WeightedSample, centres: np.ndarray, m: float, tol: float
) -> FitResult[CentreParameters]:
    if m == 1 and sample.values.shape[1] <= _MAX_HARTIGAN_FEATURES:
        return run_hartigan(sample, centres, tol)
    return optimise_centres(sample, centres, m, tol)


class CentreSearch:
    """Searches one sample for k centres.

    The search budget grows with the cost of a full pass, so that small jobs stay fast.
    """

    def __init__(
        self,
        coreset: Coreset,
        k: int,
        rng: np.random.Generator,
        n_init: int | None = None,
        max_cost_ratio: float = UNLIMITED_COST_RATIO,
    ) -> None:
        self.coreset = coreset
        self.sample = coreset.sample
        self.k = k
        self.rng = rng
        self.n_init = n_init
        self.max_cost_ratio = max_cost_ratio

    @property
    def is_large_k(self) -> bool:
        """Whether restarts and swaps would cost too much, and `n_init` does not request them."""
        return (self.n_init or 1) == 1 and large_k.is_applicable(
            self.k, self.sample.values.shape[1]
        )

    @property
    def is_small_data(self) -> bool:
        """Whether the coreset is the full data, and too small to benefit from restarts."""
        is_single_start = (self.n_init or 1) == 1
        return (
            is_single_start
            and self.coreset.is_full_data
            and small_data.is_applicable(self.sample, self.k)
        )

    @cached_property
    def projection(self) -> SampleProjection | None:
        """The sample along its principal directions, if it is wide."""
        return SampleProjection.from_sample(self.sample, self.k, self.rng)

    @cached_property
    def centre_tree(self) -> CentreTree | None:
        """The start of the large-k search, unless fewer than k rows may be distinct."""
        sample = self.sample.without_residual
        stride = math.ceil(len(sample.values) / (_DISTINCTNESS_ROWS_PER_CLUSTER * self.k))
        if len(np.unique(sample.values[::stride].sum(axis=1))) < self.k:
            return None
        return CentreTree.from_sample(sample, self.k, self.rng)

    def find_diffuse_centres(self) -> np.ndarray | None:
        """Return one quick start on diffuse data, if merges and splits barely improve it."""
        if not self.coreset.is_diffuse or self.sample.values.shape[1] <= _MAX_HARTIGAN_FEATURES:
            return None
        group = Group.from_sample(self.sample, self.k, self.rng)
        return group.centres if group.split_gain < _MAX_SPLIT_GAIN * group.objective else None

    def find_kmeans_centres(self, max_cost_ratio: float = UNLIMITED_COST_RATIO) -> np.ndarray:
        """Return the best K-Means centres found."""
        sample = self.sample.without_residual
        if self.is_large_k:
            tree = self.centre_tree
            seeds = tree.centres if tree else select_distinct_seeds(sample, self.k, self.rng)
            centres = large_k.improve_centres(sample, seeds, self.rng)
        elif self.is_small_data:
            centres = small_data.search_centres(sample, self.k, self.rng)
        elif (projection := self.projection) is None:
            centres = self._run_multistart(sample, None, 1.0, max_cost_ratio)
        else:
            projected_centres = self._run_multistart(
                projection.projected_sample.without_residual, None, 1.0, max_cost_ratio
            )
            # A cluster outside the projected subspace is only detectable in the full space.
            reconstructed = projection.basis.reconstruct_centres(projected_centres)
            if sample.values.shape[1] <= _MAX_HARTIGAN_FEATURES:
                unprojected = run_hartigan(sample, reconstructed, _SEARCH_TOL)
            else:
                unprojected = optimise_centres_in_parallel(sample, reconstructed, _SEARCH_TOL)
            centres = _improve_by_swaps(sample, unprojected, 1.0, 0, self.rng)[0].centres
        return pad_residual_column(centres, self.sample.has_residual)

    def find_local_fcm_minimum(self, initial_centres: np.ndarray, m: float) -> FuzzyMinimum:
        """Return the minimum of FCM's objective that `initial_centres` leads to."""
        subsample_minimum = self._fit_fcm_on_subsample(initial_centres, m)
        if subsample_minimum.is_collapsed_on_subsample:
            return subsample_minimum
        return replace(
            subsample_minimum,
            search_centres=optimise_centres(
                subsample_minimum.search_sample, subsample_minimum.search_centres, m
            ).centres,
        )

    def find_best_fcm_minimum(self, initial_centres: np.ndarray, m: float) -> FuzzyMinimum:
        """Return the best minimum of FCM's objective that swaps lead to from `initial_centres`."""
        subsample_minimum = self._fit_fcm_on_subsample(initial_centres, m)
        if subsample_minimum.is_collapsed_on_subsample:
            return subsample_minimum
        best = self._run_multistart(
            subsample_minimum.search_sample, subsample_minimum.search_centres, m
        )
        return (
            subsample_minimum
            if has_collapsed_centres(subsample_minimum.search_sample, best)
            else replace(subsample_minimum, search_centres=best)
        )

    def _fit_fcm_on_subsample(self, initial_centres: np.ndarray, m: float) -> FuzzyMinimum:
        """Converge on a subsample, which is enough to detect collapsed centres."""
        projection = self.projection
        sample = projection.projected_sample if projection else self.sample
        subsample = self._subsample_for_search(sample)
        centres = optimise_centres(
            subsample,
            projection.project_centres(initial_centres) if projection else initial_centres,
            m,
        ).centres
        return FuzzyMinimum(
            self, initial_centres, m, sample, centres, has_collapsed_centres(subsample, centres)
        )

    def _subsample_for_search(self, sample: WeightedSample) -> WeightedSample:
        return sample.subsample(max(_MIN_SEARCH_ROWS, _SEARCH_ROWS_PER_CLUSTER * self.k))

    def _run_multistart(
        self,
        sample: WeightedSample,
        initial_centres: np.ndarray | None,
        m: float,
        max_cost_ratio: float = UNLIMITED_COST_RATIO,
    ) -> np.ndarray:
        """Search a subsample from several starts, then compare the best results on `sample`."""
        subsample = self._subsample_for_search(sample)
        start_count, iteration_budget = self._plan_search_budget(subsample, max_cost_ratio)
        tasks = [
            partial(_run_single_start, subsample, self.k, initial_centres, m, iteration_budget, rng)
            for rng in self.rng.spawn(start_count)
        ]
        start_results = run_local_tasks(tasks[: self.n_init or _INITIAL_START_COUNT])
        best_objectives = [lane[0].objective for lane in start_results]
        if max(best_objectives) > min(best_objectives) * (1 + _AGREEMENT_TOL):
            start_results += run_local_tasks(tasks[len(start_results) :])
        results = [result for lane in start_results for result in lane]
        if self.coreset.is_full_data and subsample is sample:
            return min(results, key=_get_objective).centres
        candidates = _select_distinct_minima(subsample, results, 2 * len(start_results))
        results = run_local_tasks(
            [partial(_find_local_minimum, sample, c, m, _SEARCH_TOL) for c in candidates]
        )
        best_result = min(results, key=_get_objective)
        return (
            best_result
            if subsample is sample
            else _improve_by_swaps(sample, best_result, m, 0, self.rng)[0]
        ).centres

    def _plan_search_budget(
        self, subsample: WeightedSample, max_cost_ratio: float
    ) -> tuple[int, int]:
        """Return the number of starts, and the iterations that each may spend on failed swaps."""
        gain = self.coreset.population_size * self.sample.values.shape[1] / subsample.values.size
        gain = min(gain, max_cost_ratio, self.max_cost_ratio)
        start_count = self.n_init or next(
            count for lower_bound, count in _START_COUNTS_BY_COST_RATIO if gain >= lower_bound
        )
        lower_bound = _MIN_ITERATION_BUDGET
        upper_bound = _MAX_BUDGET_BASE + _MAX_BUDGET_PER_CLUSTER * self.k
        if len(subsample.values) > _SMALL_SAMPLE_ROWS:
            lower_bound = min(lower_bound, _MIN_BUDGET_PER_CLUSTER * self.k)
        return start_count, int(
            np.clip(_SWAP_BUDGET_PASSES * gain / start_count, lower_bound, upper_bound)
        )


@dataclass(frozen=True)
class FuzzyMinimum:
    """A local minimum of FCM's objective on `search_sample`, which may be a projection."""

    search: CentreSearch
    initial_centres: np.ndarray
    m: float
    search_sample: WeightedSample
    search_centres: np.ndarray
    is_collapsed_on_subsample: bool

    @cached_property
    def centres(self) -> np.ndarray:
        """The centres in the features' own units, converged on the sample."""
        projection = self.search.projection
        unprojected = self.search.sample
        m = self.m
        if projection is None:
            return self.search_centres
        results = [
            optimise_centres(
                unprojected, projection.reconstruct_centres(self.search_centres), m, _SEARCH_TOL
            )
        ]
        # `initial_centres` may include a cluster that the projection omits.
        probe = run_iterations(
            unprojected.as_single_chunk,
            CentreParameters(self.initial_centres, m),
            AndersonAcceleration(0),
            2,
        )
        if probe.objective < results[0].objective:
            results.append(optimise_centres(unprojected, self.initial_centres, m, _SEARCH_TOL))
        return min(results, key=_get_objective).centres

    @property
    def is_collapsed(self) -> bool:
        """Whether some centres coincide."""
        return self.is_collapsed_on_subsample or has_collapsed_centres(
            self.search.sample, self.centres
        )


def _get_objective(fit_result: FitResult[CentreParameters]) -> float:
    return fit_result.objective


def _select_distinct_minima(
    sample: WeightedSample, fit_results: list[FitResult[CentreParameters]], max_count: int
) -> list[np.ndarray]:
    """Return the best few different minima, of those within the sample's noise of the best."""
    first, *rest = sorted(fit_results, key=_get_objective)
    selected = [first.centres]
    spacing = np.median(
        sample.make_assigner(first.centres)(first.centres, nearest=True).second_squared_distances
    )
    max_objective = first.objective * (1 + _SAMPLING_ERROR_FACTOR / len(sample.values) ** 0.5)
    for result in rest:
        if len(selected) == max_count or result.objective > max_objective:
            break
        moves = (
            sample.make_assigner(other)(
                result.centres, nearest=True
            ).nearest_squared_distances.max()
            for other in selected
        )
        if min(moves) > _DISTINCT_MINIMUM_THRESHOLD * spacing:
            selected.append(result.centres)
    return selected


def _run_single_start(
    sample: WeightedSample,
    k: int,
    initial_centres: np.ndarray | None,
    m: float,
    iteration_budget: int,
    rng: np.random.Generator,
) -> list[FitResult[CentreParameters]]:
    first = _find_local_minimum(
        sample,
        select_seeds_with_swaps(sample, k, rng) if initial_centres is None else initial_centres,
        m,
        _SEARCH_TOL,
    )
    return _improve_by_swaps(sample, first, m, iteration_budget - first.iteration_count, rng)


def _improve_by_swaps(
    sample: WeightedSample,
    best_result: FitResult[CentreParameters],
    m: float,
    iteration_budget: int,
    rng: np.random.Generator,
) -> list[FitResult[CentreParameters]]:
    """Swap until `iteration_budget` is spent and a swap fails. Return the best results."""
    k = len(best_result.centres)
    results = [best_result]
    for _ in range(k + max(iteration_budget, 0) if k > 1 and best_result.objective else 0):
        best_result = results[0]
        swapped, gain = (
            propose_kmeans_swap(sample, best_result.centres, rng)
            if m == 1
            else propose_fcm_swap(sample, best_result.centres, m, rng)
        )
        if iteration_budget <= 0 and gain <= 0:
            break
        trial = _find_local_minimum(sample, swapped, m, _SEARCH_TOL)
        results = sorted([*results, trial], key=_get_objective)[:_MAX_RESULTS_PER_START]
        if trial.objective > best_result.objective * (1 - _MIN_SWAP_GAIN / k):
            if (
                iteration_budget <= 0
            ):  # a fuzzy swap's gain is estimated on few rows, and may be noise
                break
            iteration_budget -= trial.iteration_count + _SWAP_COST_ITERATIONS
    return results
