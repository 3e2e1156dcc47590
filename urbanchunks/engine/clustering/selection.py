"""Choosing the number of clusters. docs/methods.md explains the rule."""

import re
from dataclasses import dataclass, replace

import numpy as np

from urbanchunks import defaults
from urbanchunks.engine.clustering.agglomeration import MergeLevel, iter_merge_levels
from urbanchunks.engine.clustering.incomplete.imputation import impute_hot_deck
from urbanchunks.engine.clustering.init.kmeans_plusplus import (
    kmeans_plusplus,
    select_seeds_with_swaps,
)
from urbanchunks.engine.clustering.init.local_search import optimise_centres
from urbanchunks.engine.clustering.sampler import Sampler
from urbanchunks.engine.clustering.separation import Separation, assess_separation
from urbanchunks.engine.clustering.weighted_sample import WeightedSample
from urbanchunks.engine.data.samples import Samples
from urbanchunks.engine.limits import MAX_CLUSTERS
from urbanchunks.errors import UserError

AUTO_K_CANDIDATES = tuple(range(2, 129))
_MAX_SMALL_K = 10  # the most clusters that are visually distinguishable on a map
# Merging starts from this many times the largest k, so that every group has a centre of its own.
_OVERCLUSTERING_FACTOR = 1.25
_MIN_INITIAL_CENTRES = 32
# Limits on the subsample: fewer rows if there are many features, but a minimum per centre.
_MAX_ROWS = 16384
_MAX_VALUES = 1 << 21
_MIN_ROWS_PER_CENTRE = 25
# At an elbow, a merge costs this many times as much as the one before. Noise reaches about 1.3.
_ELBOW_COST_RATIO = 1.5
_SHARP_ELBOW_COST_RATIO = 2.0
_NOISE_CLUSTER_SIZE = 8  # in clusters of this size, chance alone doubles a merge's cost
_MAX_ELBOWS = 6  # elbows examined, in descending order of cost ratio
_REFINEMENT_TOL = 1e-4
# A feature with at least `_MIN_QUANTISATION_STEPS` steps is a rounded measurement, not a category.
# Above `_MAX_DITHERED_FEATURES`, the levels of one feature cannot be mistaken for clusters.
_MIN_QUANTISATION_STEPS = 4
_MAX_DITHERED_FEATURES = 32


@dataclass(frozen=True)
class KSelection:
    """A number of clusters, and the evidence for it."""

    k: int
    is_well_separated: bool  # the clusters are separate groups
    scores: dict[int, float]  # the Calinski-Harabasz index of each k, on the sample
    note: str  # for the user


@dataclass(frozen=True)
class KRange:
    """The candidate numbers of clusters, in ascending order."""

    candidates: tuple[int, ...]

    @classmethod
    def parse(cls, k: object) -> KRange | None:
        """Return the range that `auto` or `LOW:HIGH` stands for, or None if `k` is not text."""
        if not isinstance(k, str):
            return None
        if k == "auto":
            return cls(AUTO_K_CANDIDATES)
        ends = re.fullmatch(r"\s*(\d{1,9})\s*:\s*(\d{1,9})\s*", k)
        if not (ends and 1 <= int(ends[1]) <= int(ends[2]) <= MAX_CLUSTERS):
            raise UserError(
                "The number of clusters must be a whole number, 'auto', or a range such as "
                f"'2:40' within 1:{MAX_CLUSTERS}, not {k!r}."
            )
        return cls(tuple(range(int(ends[1]), int(ends[2]) + 1)))

    @property
    def max_k(self) -> int:
        """The k to size the budget and the sampler for."""
        return self.candidates[-1]

    def select_k(self, sampler: Sampler) -> KSelection:
        """Select k on the coreset, so that the number of passes is independent of the range."""
        rng = np.random.default_rng([sampler.seed, 4])
        points, initial_centres = _initialise_agglomeration(sampler, self, rng)
        analysis = _ElbowAnalysis(points, initial_centres, self.candidates)
        if k := analysis.find_separated_k():
            return KSelection(
                k, True, analysis.scores, f"Chose k = {k}: there are {k} separate groups."
            )
        k = analysis.peak_score_k
        reason = "where the Calinski-Harabasz index peaks"
        if k is None:
            k = min(analysis.scores or self.candidates, key=lambda k: abs(k - defaults.K))
            reason = "a modest number"
        is_contiguous = len(self.candidates) == self.max_k - self.candidates[0] + 1 > 1
        tried = (
            f"from {self.candidates[0]} to {self.max_k}" if is_contiguous else "among those tried"
        )
        note = (
            f"There is no clear k {tried}: at none are the clusters separate groups. "
            f"Chose k = {k}, {reason}."
        )
        return KSelection(k, False, analysis.scores, note)


class _ElbowAnalysis:
    """The score of each k in a range, and the separation at its sharpest elbows."""

    def __init__(
        self, sample: WeightedSample, initial_centres: np.ndarray, k_candidates: tuple[int, ...]
    ) -> None:
        inertias: dict[int, float] = {}
        self.merge_cost_ratios: dict[int, float] = {}
        elbows: list[MergeLevel] = []
        requested = set(k_candidates)
        previous_cost = np.inf
        for level in iter_merge_levels(sample, initial_centres):
            k = len(level.centres)
            inertias[k] = level.inertia
            # A few distinct samples fit exactly, and that is the sharpest elbow of all.
            is_exact = (
                k == len(initial_centres) <= _MAX_SMALL_K
                and level.inertia <= 1e-9 * level.merge_cost
            )
            noise_factor = 1 + _NOISE_CLUSTER_SIZE * k / len(sample.values)
            self.merge_cost_ratios[k] = (
                np.inf if is_exact else level.merge_cost / max(previous_cost * noise_factor, 1e-300)
            )
            if k in requested and k > 1 and self.merge_cost_ratios[k] >= _ELBOW_COST_RATIO:
                elbows = sorted(
                    [*elbows, level], key=lambda e: -self.merge_cost_ratios[len(e.centres)]
                )
                del elbows[_MAX_ELBOWS:]
            previous_cost = level.merge_cost
        ends = {
            len(e.centres): optimise_centres(sample, e.centres, 1, _REFINEMENT_TOL) for e in elbows
        }
        inertias |= {k: end.objective for k, end in ends.items()}
        self.separations = {k: assess_separation(sample, end.centres) for k, end in ends.items()}
        n = len(sample.values)
        total = inertias[1]
        self.scores = {
            k: (total - inertias[k]) / (k - 1) * (n - k) / max(inertias[k], 1e-12 * total)
            for k in k_candidates
            if k > 1 and k in inertias
        }

    @property
    def peak_score_k(self) -> int | None:
        """The best-scoring k, if it is small or a sharp elbow and is not the largest candidate."""
        best = max(self.scores, key=self.scores.__getitem__, default=None)
        if best is None or best == max(self.scores):
            return None
        return (
            best
            if best <= _MAX_SMALL_K or self.merge_cost_ratios[best] >= _SHARP_ELBOW_COST_RATIO
            else None
        )

    def find_separated_k(self) -> int | None:
        """Return the number of separate groups, if there are any."""
        separated = {k: grade for k, grade in self.separations.items() if grade != Separation.NONE}
        # Unions of groups also score well, so exclude any k below the largest fully separated k.
        fully_separated = [k for k, grade in separated.items() if grade == Separation.COMPLETE]
        # If no k is fully separated, a sharp peak indicates finer groups that overlap.
        sharp_peak_k = (
            self.peak_score_k
            if self.peak_score_k
            and self.merge_cost_ratios[self.peak_score_k] >= _SHARP_ELBOW_COST_RATIO
            else 0
        )
        min_k = max(fully_separated, default=sharp_peak_k)
        return max((k for k in separated if k >= min_k), key=self.scores.__getitem__, default=None)


def _initialise_agglomeration(
    sampler: Sampler, k_range: KRange, rng: np.random.Generator
) -> tuple[WeightedSample, np.ndarray]:
    """Return the sample to agglomerate, and more initial centres than its largest feasible k."""
    sample = sampler.coreset.sample
    count = max(int(_OVERCLUSTERING_FACTOR * k_range.max_k) + 1, _MIN_INITIAL_CENTRES)
    rows = min(_MAX_ROWS, _MAX_VALUES // sample.values.shape[1])
    points = sample.subsample(max(rows, _MIN_ROWS_PER_CENTRE * count))
    points = _dither_quantised_features(_replace_median_fills(points, sampler.samples), rng)
    count = min(count, max(len(points.values) // 3, k_range.candidates[0] + 1))
    centres = np.unique(kmeans_plusplus(points, count, rng), axis=0)
    if len(centres) < k_range.candidates[0]:
        # Raises `UserError` if too few samples are distinct.
        return sample, select_seeds_with_swaps(sample, k_range.candidates[0], rng)
    return points, centres


def _replace_median_fills(sample: WeightedSample, samples: Samples) -> WeightedSample:
    """Impute again the values that a format 2 store filled, which would form false groups."""
    if not samples.imputed_values:
        return sample
    medians = np.full(samples.n_features, np.nan, samples.dtype)
    medians[list(samples.imputed_values)] = list(samples.imputed_values.values())
    is_filled = sample.values == medians
    is_filled &= ~is_filled.all(axis=1, keepdims=True)
    values = np.where(is_filled, np.nan, sample.values)
    return replace(sample, values=impute_hot_deck(values, medians, samples.scale_factors))


def _dither_quantised_features(sample: WeightedSample, rng: np.random.Generator) -> WeightedSample:
    """Add uniform noise to quantised features, so that their levels do not form clusters."""
    if sample.values.shape[1] > _MAX_DITHERED_FEATURES:
        return sample
    values = sample.values.copy(order="K")
    # With a single feature, a few distinct values count as clusters.
    min_step_count = _MIN_QUANTISATION_STEPS if values.shape[1] > 1 else _MAX_SMALL_K
    for column in values.T:
        if len(steps := np.diff(np.unique(column))) >= min_step_count:
            column += steps.min() * rng.uniform(-0.5, 0.5, len(column))
    return replace(sample, values=values)
