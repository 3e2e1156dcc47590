"""The Python wrapper of the fused assignment kernel: argument layout and result types."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from urbanchunks.engine.allocation import allocate_uninitialised
from urbanchunks.engine.kernels import assignment, screening, simd
from urbanchunks.engine.kernels.assignment_layout import (
    DESCRIBE,
    MEMBERSHIPS,
    NO_SUMS,
    SQUARED_DISTANCES,
    SUM_BY_COLUMN,
    SUM_BY_ROW,
    AssignmentOutputs,
)
from urbanchunks.engine.kernels.buffers import get_contiguous_view
from urbanchunks.engine.kernels.narrow_rows import Rows, has_contiguous_rows, prepare_kernel_rows
from urbanchunks.engine.kernels.panels import STRIP_FEATURES
from urbanchunks.engine.kernels.widening import NO_CONVERSION

Array = np.ndarray
StatisticsMode = Literal["none", "update", "describe"]
MatrixKind = Literal["none", "squared", "memberships"]
# Summing by column costs about k * (features + 1); past these sizes, summing by row is faster.
_MAX_HARD_COLUMN_SUMS, _MAX_FUZZY_COLUMN_FEATURES = 160, 24
_MIN_OBSERVED_FRACTION = 1e-9  # a smaller one is rounding error
# Stacks are faster for these row sizes: five longer centres would not stay in the L1 cache.
_STACK_ROW_BYTES = range(1000, 5200)
# From these sizes, screening the centres by quantised distances is faster than computing them all.
_MIN_SCREENED_CENTRES, _MIN_SCREENED_FEATURES = 40, 48
LABEL_DTYPE = np.dtype(np.int32)


@dataclass(frozen=True)
class ClusterStatistics:
    """The weighted sums of an assignment pass, in float64 and scaled units. `+` merges two."""

    objective: float
    sample_count: int  # valid samples
    max_membership_change: float  # tracked only until it reaches `change_limit`
    weight_sums: Array  # (k,) each cluster's weight
    offset_sums: Array  # (k, d) sums of x - centre
    # The rest come from `describe`, and are by nearest centre even when m > 1.
    squared_offset_sums: Array  # (k, d) sums of (x - centre) ** 2
    distance_sums: Array  # (k,) sums of distances
    hard_objective: float
    silhouette_sum: float
    squared_membership_sum: float  # sum of u ** 2
    entropy_sum: float  # sum of -u ln u
    # (k, d) the part of each cluster's weight that the sums of each feature lack.
    missing_weight_sums: Array | float = 0.0

    @classmethod
    def from_update_sums(
        cls, objective: float, sample_count: int, weight_sums: Array, offset_sums: Array
    ) -> ClusterStatistics:
        """Return statistics in which the fields that only `describe` computes are zero or empty."""
        return cls(
            objective,
            sample_count,
            0,
            weight_sums,
            offset_sums,
            offset_sums[:0],
            weight_sums * 0,
            0,
            0,
            0,
            0,
        )

    def __add__(self, other: ClusterStatistics) -> ClusterStatistics:
        return ClusterStatistics(
            objective=self.objective + other.objective,
            sample_count=self.sample_count + other.sample_count,
            max_membership_change=max(self.max_membership_change, other.max_membership_change),
            weight_sums=self.weight_sums + other.weight_sums,
            offset_sums=self.offset_sums + other.offset_sums,
            squared_offset_sums=self.squared_offset_sums + other.squared_offset_sums,
            distance_sums=self.distance_sums + other.distance_sums,
            hard_objective=self.hard_objective + other.hard_objective,
            silhouette_sum=self.silhouette_sum + other.silhouette_sum,
            squared_membership_sum=self.squared_membership_sum + other.squared_membership_sum,
            entropy_sum=self.entropy_sum + other.entropy_sum,
            missing_weight_sums=self.missing_weight_sums + other.missing_weight_sums,
        )

    @property
    def observed_fractions(self) -> Array:
        """The fraction of each cluster's weight that has each feature, broadcastable to (k, d)."""
        weights = np.maximum(self.weight_sums[:, None], np.finfo(float).tiny)
        fractions = 1 - self.missing_weight_sums / weights
        return np.where(fractions > _MIN_OBSERVED_FRACTION, fractions, 0)

    def extrapolate_observed_sums(self) -> ClusterStatistics:
        """Return the sums as if missing values were distributed like their cluster's others."""
        if not np.any(self.missing_weight_sums):
            return self
        fractions = np.where(self.observed_fractions > 0, self.observed_fractions, np.inf)
        squares = self.squared_offset_sums
        return replace(
            self,
            offset_sums=self.offset_sums / fractions,
            squared_offset_sums=squares / fractions if squares.size else squares,
            missing_weight_sums=0.0,
        )


@dataclass(frozen=True)
class Assignment:
    """The statistics of an assignment pass, and the requested per-sample outputs."""

    statistics: ClusterStatistics
    labels: Array  # (n,) int32, -1 where missing
    nearest_squared_distances: Array  # (n,) to the nearest centre, NaN where missing
    second_squared_distances: Array  # (n,) the same for the second-nearest centre
    matrix: Array  # (n, k), NaN where missing


class Neighbours(NamedTuple):
    """The outputs of the screening kernel, and the weights that it applied."""

    labels: Array  # (n, neighbours), nearest first, -1 where missing
    squared_distances: Array  # (n, neighbours)
    weights: Array  # (n,)
    offset_sums: Array  # (k, d), or no rows
    squared_offset_sums: Array  # (k, d), or no rows

    def to_assignment(self, k: int) -> Assignment:
        """Return the result of a K-Means pass. With squared sums, it needs two neighbours."""
        is_valid = self.labels[:, 0] >= 0
        labels, weights = self.labels[is_valid, 0], self.weights[is_valid]
        squared = np.where(is_valid, self.squared_distances.T, np.nan).copy("C")
        nearest, second = squared[0, is_valid], squared[-1, is_valid]
        statistics = ClusterStatistics.from_update_sums(
            float((weights * nearest).sum()),
            len(labels),
            np.bincount(labels, weights, k).astype(float),
            self.offset_sums,
        )
        if len(self.squared_offset_sums):
            ratios = np.divide(nearest, second, out=np.ones_like(nearest), where=nearest < second)
            statistics = replace(
                statistics,
                squared_offset_sums=self.squared_offset_sums,
                distance_sums=np.bincount(labels, weights * np.sqrt(nearest), k).astype(float),
                hard_objective=statistics.objective,
                silhouette_sum=float((weights * (1 - np.sqrt(ratios))).sum()),
            )
        return Assignment(
            statistics, self.labels[:, 0].copy(), squared[0], squared[-1], np.empty((0, k))
        )


def _compute_origin(centres: Array, dtype: np.dtype) -> Array:
    """Return the point nearest 0 in the centres' bounding box. Subtracting it limits rounding."""
    return np.minimum(np.maximum(0, centres.min(axis=0)), centres.max(axis=0)).astype(dtype)


def round_centres(centres: Array, dtype: np.dtype) -> Array:
    """Return `centres` as an assignment pass in `dtype` rounds them. Offsets refer to these."""
    origin = _compute_origin(centres, dtype)
    with np.errstate(over="ignore"):
        return origin + (centres - origin).astype(dtype).astype(float)


def get_padded_width(n_features: int, lane_count: int) -> int:
    """Return a width of an odd number of vectors, so that rows do not share cache sets."""
    return (math.ceil(n_features / lane_count) | 1) * lane_count


class CentreAssigner:
    """Centres laid out for the assignment kernel. Callable on many chunks, from any thread.

    `m` is 1 for K-Means. With `previous_centres`, an FCM assignment pass also measures the largest
    membership change, and stops measuring once it reaches `change_limit`.
    """

    def __init__(
        self,
        centres: Array,
        dtype: np.dtype,
        scale: Array | None = None,
        m: float = 1.0,
        previous_centres: Array | None = None,
        change_limit: float = 0.0,
    ) -> None:
        self.k, self.n_features = centres.shape
        self.dtype, self.m, self.change_limit = np.dtype(dtype), float(m), float(change_limit)
        self.lane_count = simd.VECTOR_BYTES // self.dtype.itemsize
        all_centres = (
            centres if previous_centres is None else np.concatenate([centres, previous_centres])
        )
        origin = _compute_origin(centres, self.dtype)
        padded_width = get_padded_width(self.n_features, self.lane_count)
        self.origin_and_scale = np.zeros((2, padded_width), self.dtype)
        self.origin_and_scale[0, : self.n_features] = origin
        self.origin_and_scale[1, : self.n_features] = 1 if scale is None else scale
        self.centres = np.zeros((len(all_centres), padded_width), self.dtype)
        with np.errstate(over="ignore"):
            shifted = (all_centres - origin).astype(self.dtype)
        self.centres[:, : self.n_features] = shifted * self.origin_and_scale[1, : self.n_features]
        self._fits_stack = self.n_features * self.dtype.itemsize in _STACK_ROW_BYTES

    def __call__(
        self,
        x: Rows,
        weights: Array | None = None,
        *,
        sums: StatisticsMode = "none",
        labels: bool = False,
        nearest: bool = False,
        matrix: MatrixKind = "none",
    ) -> Assignment:
        """Run an assignment pass over `x` (n, d), in C or Fortran order.

        `sums` selects the statistics. `labels`, `nearest` and `matrix` select per-sample outputs.
        """
        neighbour_count = 2 if nearest or sums == "describe" else 1
        if matrix == "none" and (
            neighbours := self.screen_centres(x, neighbour_count, weights, sums)
        ):
            return neighbours.to_assignment(self.k)
        if self._fits_stack and has_contiguous_rows(x):
            (data, conversion), is_transposed = prepare_kernel_rows(x, self.dtype), False
        else:
            data, is_transposed = get_contiguous_view(np.asarray(x, self.dtype))
            conversion = NO_CONVERSION
        sum_mode = self._select_sum_mode(sums)
        padded_length = len(x) + self.lane_count  # the kernel stores full vectors
        outputs = assignment.assign_samples(
            data,
            conversion,
            is_transposed,
            np.array(() if weights is None else weights, self.dtype, ndmin=2),
            self.origin_and_scale,
            self.centres,
            self.k,
            self.m if self.m > 1 else None,
            self.lane_count if self._fits_stack and not is_transposed else None,
            self.change_limit,
            sum_mode,
            SQUARED_DISTANCES if matrix == "squared" else MEMBERSHIPS,
            allocate_uninitialised((len(x) * labels,), LABEL_DTYPE),
            allocate_uninitialised((2, padded_length * nearest), self.dtype),
            allocate_uninitialised((self.k, padded_length * (matrix != "none")), self.dtype),
        )
        unpadded = slice(len(x))
        nearest_distances, second_distances, sample_matrix = (
            outputs.nearest_squared_distances[0, unpadded],
            outputs.nearest_squared_distances[1, unpadded],
            outputs.matrix[:, unpadded].T,
        )
        return Assignment(
            self._build_statistics(outputs, sum_mode),
            outputs.labels,
            nearest_distances,
            second_distances,
            sample_matrix,
        )

    def screen_centres(
        self,
        x: Rows,
        neighbour_count: int,
        weights: Array | None = None,
        sums: StatisticsMode = "none",
    ) -> Neighbours | None:
        """Return each row's nearest centres, or None if computing every distance is faster."""
        if not has_contiguous_rows(x) or not (quantised := self._quantised_centres):
            return None
        neighbours = Neighbours(
            np.full((len(x), neighbour_count), -1, LABEL_DTYPE),
            np.full((len(x), neighbour_count), np.inf, self.dtype),
            np.ones(len(x)) if weights is None else np.array(weights, float),
            np.zeros((self.k * (sums != "none"), self.n_features)),
            np.zeros((self.k * (sums == "describe"), self.n_features)),
        )
        is_complete = screening.find_nearest_centres(
            *prepare_kernel_rows(x, self.dtype),
            self.origin_and_scale,
            self.centres,
            *quantised,
            *neighbours,
        )
        return neighbours if is_complete else None

    @cached_property
    def _quantised_centres(self) -> screening.QuantisedCentres | None:
        is_applicable = (
            self.m == 1
            and self.dtype == np.float32
            and self.k >= _MIN_SCREENED_CENTRES
            and self.n_features >= _MIN_SCREENED_FEATURES
        )
        if not is_applicable:
            return None
        return screening.QuantisedCentres.from_centres(self.centres, self.n_features)

    def _build_statistics(self, out: AssignmentOutputs, sum_mode: int) -> ClusterStatistics:
        d, offsets = self.n_features, out.sums
        weight_sums = offsets[:, d] if sum_mode == SUM_BY_COLUMN else out.cluster_totals[0]
        if (
            sum_mode == SUM_BY_ROW and self.m > 1 and self.k > 1
        ):  # the kernel summed x, not x - centre
            offsets = offsets - weight_sums[:, None] * self.centres[: self.k]
        objective, count, change, *quality = out.totals.tolist()
        return ClusterStatistics(
            objective,
            int(count),
            change,
            weight_sums,
            offsets[:, :d],
            out.squared_sums[:, :d],
            out.cluster_totals[1],
            *quality,
        )

    def _select_sum_mode(self, sums: StatisticsMode) -> int:
        if sums != "update":
            return DESCRIBE if sums == "describe" else NO_SUMS
        if self.m > 1:
            is_narrow = self.n_features <= _MAX_FUZZY_COLUMN_FEATURES
        else:
            is_narrow = (
                self.n_features <= STRIP_FEATURES
                and self.k * (self.n_features + 1) <= _MAX_HARD_COLUMN_SUMS
            )
        return SUM_BY_COLUMN if is_narrow else SUM_BY_ROW
