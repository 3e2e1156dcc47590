"""The principal directions of wide samples, and how many are needed to represent k centres."""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from urbanchunks.engine.clustering.value_range import make_overflow_error
from urbanchunks.engine.clustering.weighted_sample import WeightedSample
from urbanchunks.engine.kernels import simd, sketch
from urbanchunks.engine.kernels.assigner import get_padded_width
from urbanchunks.engine.kernels.buffers import allocate_aligned_arrays
from urbanchunks.engine.kernels.narrow_rows import Rows, prepare_kernel_rows
from urbanchunks.engine.limits import get_pilot_row_count

# Randomised subspace iteration (Halko, Martinsson and Tropp), at about its usual settings.
_OVERSAMPLING = 8
_POWER_ITERATIONS = 3
# Units in the last place: a difference of squares under this has few significant digits.
_CANCELLATION_ULPS = 1000
# Kernels process whole vectors, so other counts would cost as much as the next of these.
COMPONENT_COUNTS = (16, 32, 64)
# The factor by which the first omitted variance must be below the reverse water-filling level. At
# 4, the centres' components outside the subspace account for about 0.1% of the objective, which one
# pass over the full rows recovers.
MIN_VARIANCE_MARGIN = 4
TRUNCATION_VARIANCE_MARGIN = 6


def subsample_to_pilot_size(sample: WeightedSample) -> WeightedSample:
    """Return a subsample with the row count of a pilot sample."""
    return sample.subsample(get_pilot_row_count(sample.values.shape[1], sample.values.dtype))


def centre_and_scale(sample: WeightedSample) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the centred and scaled rows, the normalised weights, and the mean."""
    weight_fractions = sample.weights / sample.weights.sum()
    rows = sample.values - sample.values[0]
    offset = np.einsum("i,if->f", weight_fractions, rows)
    rows -= offset
    rows *= sample.as_single_chunk.scale_factors.astype(rows.dtype)
    if sample.has_residual:  # it is already measured from the mean
        rows[:, -1] = sample.values[:, -1]
    return rows, weight_fractions, sample.values[0] + offset


def _divide_by_largest(rows: np.ndarray) -> float:
    """Divide `rows` in place by their largest magnitude, and return it."""
    unit = max(float(rows.max()), -float(rows.min()), 1e-30)
    rows /= unit
    return unit


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


def compute_randomised_pca(
    rows: np.ndarray,
    n_components: int,
    rng: np.random.Generator,
    excluded: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Approximate the top eigenvalues and eigenvectors (columns) of `rows.T @ rows`.

    The components of `rows` along the orthonormal rows of `excluded` are first removed, in place.
    """
    width = min(n_components + _OVERSAMPLING, rows.shape[1])
    basis = rng.standard_normal((rows.shape[1], width), dtype=rows.dtype)
    with _get_threadpool_controller().limit(
        limits=1, user_api="blas"
    ):  # identical results for any core count
        if excluded is not None:
            rows -= (rows @ excluded.T) @ excluded
        for _ in range(_POWER_ITERATIONS):
            basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
        projected = (rows @ basis).astype(float)
        values, vectors = np.linalg.eigh(projected.T @ projected)
        return values[::-1][:n_components], basis @ vectors[:, ::-1][:, :n_components]


@dataclass(frozen=True)
class PcaBasis:
    """Orthonormal directions through the samples' mean, in scaled units.

    A sample is represented by its coordinates and its residual, the norm of its component outside
    the subspace. These give exact distances to centres within the subspace.
    """

    mean: np.ndarray  # (features,), in their own units
    factors: np.ndarray  # (features,)
    components: np.ndarray  # (count, features)
    variances: np.ndarray  # (count + 1,): along each component, then along the first omitted one

    @classmethod
    def from_sample(
        cls, sample: WeightedSample, n_components: int, rng: np.random.Generator
    ) -> PcaBasis:
        """Return the top `n_components` principal directions of `sample`, including outliers."""
        subsample = subsample_to_pilot_size(sample)
        basis = cls._from_all_rows(subsample, n_components, rng)
        if subsample is sample:
            return basis
        residuals = basis.project_rows(sample.values, sample.values.dtype)[:, -1].astype(float)
        variances = residuals**2 * (sample.weights / sample.weights.sum())
        outliers = np.argsort(variances)[-n_components:]
        # Keep the outliers that each contribute more variance than the first omitted component.
        outliers = outliers[variances[outliers] > basis.variances[-1]]
        if not len(outliers):
            return basis
        values = np.concatenate([subsample.values, sample.values[outliers]])
        weights = np.concatenate([subsample.weights, sample.weights[outliers]])
        return cls._from_all_rows(WeightedSample(values, weights, sample.scale), n_components, rng)

    @classmethod
    def _from_all_rows(
        cls, sample: WeightedSample, n_components: int, rng: np.random.Generator
    ) -> PcaBasis:
        rows, weight_fractions, origin = centre_and_scale(sample)
        rows *= np.sqrt(weight_fractions)[:, None]
        unit = _divide_by_largest(rows)
        variances, vectors = compute_randomised_pca(rows, n_components + 1, rng)
        variances = np.maximum(variances, 0) * unit**2
        directions = np.ascontiguousarray(vectors.T[:n_components])
        return cls(
            origin.astype(float), sample.as_single_chunk.scale_factors, directions, variances
        )

    @property
    def n_components(self) -> int:
        """The number of directions."""
        return len(self.components)

    def can_represent_centres(self, k: int, margin: float = MIN_VARIANCE_MARGIN) -> bool:
        """Return whether k good centres would lie almost within the directions.

        By reverse water-filling, an ideal quantiser with rate log k uses only the directions
        whose variance is above some level.
        """
        logs = np.log(np.maximum(self.variances, 1e-300))
        level = ((np.cumsum(logs) - 2 * math.log(k)) / np.arange(1, len(logs) + 1)).max()
        return bool(logs[-1] + math.log(margin) <= level)

    def measure_omitted_variance(self, sample: WeightedSample) -> PcaBasis:
        """Return a copy whose first omitted variance is at least as large as that of `sample`."""
        sample, dtype = subsample_to_pilot_size(sample), sample.values.dtype
        rows = (sample.values - self.mean.astype(dtype)) * self.factors.astype(dtype)
        rows *= np.sqrt(sample.weights / sample.weights.sum())[:, None]
        unit = _divide_by_largest(rows)
        (variance,), _ = compute_randomised_pca(
            rows, 1, np.random.default_rng(0), excluded=self.components.astype(dtype)
        )
        omitted_variance = max(self.variances[-1], variance * unit**2)
        return replace(self, variances=np.append(self.variances[:-1], omitted_variance))

    def truncate_components(self, k: int) -> PcaBasis:
        """Return the smallest basis that represents `k` centres with a margin, or else `self`."""
        for count in COMPONENT_COUNTS:
            truncated = replace(
                self, components=self.components[:count], variances=self.variances[: count + 1]
            )
            if truncated.can_represent_centres(k, TRUNCATION_VARIANCE_MARGIN):
                return truncated
        return self

    def project_rows(self, values: Rows, dtype: np.dtype) -> np.ndarray:
        """Return (rows, count + 1): the coordinates, then the residual. NaN stays missing."""
        lanes = simd.VECTOR_BYTES // dtype.itemsize
        width, count = get_padded_width(len(self.mean), lanes), self.n_components
        origin_and_scale, directions, *scratch = allocate_aligned_arrays(
            dtype, (2, width), (count, width), (lanes, width), (count, lanes), (2, lanes)
        )
        origin_and_scale[:, : len(self.mean)] = self.mean, self.factors
        directions[:, : len(self.mean)] = self.components
        out = np.empty((count + 1, len(values) + lanes), dtype)
        sketch.project_samples(
            *prepare_kernel_rows(values, dtype),
            origin_and_scale,
            directions,
            _CANCELLATION_ULPS * float(np.finfo(dtype).eps),
            tuple(scratch),
            out,
        )
        projected = out[:, : len(values)].T
        if np.isinf(projected[:, -1]).any():
            raise make_overflow_error()
        return projected

    def project_centres(self, centres: np.ndarray) -> np.ndarray:
        """Return the centres' coordinates."""
        return np.asarray(
            np.einsum("kf,cf->kc", (centres - self.mean) * self.factors, self.components)
        )

    def reconstruct_centres(self, coordinates: np.ndarray) -> np.ndarray:
        """Return centres in the features' own units. A residual column is ignored."""
        scaled_centres = np.einsum(
            "kc,cf->kf", coordinates[:, : self.n_components], self.components
        )
        return np.asarray(self.mean + scaled_centres / self.factors)

    def to_matrix(self) -> np.ndarray:
        """Return the origin, the factors, the variances padded with zeros, and the directions."""
        variances = np.pad(self.variances, (0, len(self.mean) - len(self.variances)))
        return np.vstack([self.mean, self.factors, variances, self.components])

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> PcaBasis:
        """Deserialise the output of `to_matrix`."""
        directions = matrix[3:]
        return cls(matrix[0], matrix[1], directions, matrix[2, : len(directions) + 1])
