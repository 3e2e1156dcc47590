"""Cosine (spherical) K-Means: samples and centres are compared by direction alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from urbanchunks.engine.clustering.centres import CentreParameters
from urbanchunks.engine.clustering.convergence import AndersonAcceleration, CentreShiftCriterion
from urbanchunks.engine.clustering.iteration import FitResult, run_iterations
from urbanchunks.engine.clustering.marginals import CosineMarginal
from urbanchunks.engine.clustering.methods.base import ClusteringMethod
from urbanchunks.engine.clustering.options import FitOptions
from urbanchunks.engine.clustering.stages import FitContext
from urbanchunks.engine.data.samples import Chunk, Samples
from urbanchunks.engine.kernels.assigner import Assignment, CentreAssigner, ClusterStatistics
from urbanchunks.engine.kernels.narrow_rows import Rows
from urbanchunks.errors import UserError

# For the fit on the sample, which starts from a nearby Euclidean minimum.
_SAMPLE_TOL, _SAMPLE_ITERATIONS = 1e-5, 100


def normalise_rows(values: np.ndarray, factors: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Normalise each row to unit length in scaled units. An all-zero row becomes NaN."""
    values = np.asarray(values, dtype)
    limits = np.finfo(dtype)
    with np.errstate(all="ignore"):
        if (factors == 1).all():
            squared = np.einsum("if,if->i", values, values)
        else:
            squared = np.einsum("if,if,f->i", values, values, (factors**2).astype(dtype))
        unit = values / np.sqrt(squared)[:, None]
        # Where the squares overflow or underflow, the length is found without squaring.
        if len(
            extreme_rows := np.flatnonzero((squared < limits.tiny / limits.eps) | np.isinf(squared))
        ):
            unit[extreme_rows] = (
                values[extreme_rows]
                / np.hypot.reduce(values[extreme_rows] * factors, 1, initial=0)[:, None]
            )
    return unit


@dataclass(frozen=True, kw_only=True)
class NormalisedSamples(Samples):
    """A wrapper around `original` that normalises each row to unit length as it is read."""

    original: Samples

    def select_chunks(self, indices: np.ndarray) -> Self:
        """Return the chunks at `indices`."""
        original = self.original.select_chunks(indices)
        return replace(self, chunk_ids=original.chunk_ids, original=original)

    def reduce[T](self, name: str, kernel: Callable[[Chunk], T], merge: Callable[[T, T], T]) -> T:
        """Run `kernel` on every chunk's unit rows."""
        return self.original.reduce(
            name, partial(_apply_to_normalised_chunk, kernel, self.scale_factors, self.dtype), merge
        )


def _apply_to_normalised_chunk[T](
    kernel: Callable[[Chunk], T], factors: np.ndarray, dtype: np.dtype, chunk: Chunk
) -> T:
    return kernel(chunk._replace(rows=normalise_rows(chunk.values, factors, dtype)))


class _CosineAssigner(CentreAssigner):
    """A `CentreAssigner` that normalises each row first."""

    def __call__(self, x: Rows, weights: np.ndarray | None = None, **options: Any) -> Assignment:
        factors = self.origin_and_scale[1, : self.n_features]
        return super().__call__(
            normalise_rows(np.asarray(x), factors, self.dtype), weights, **options
        )


@dataclass(frozen=True)
class CosineParameters(CentreParameters):
    """Centres of unit length. The objective, a sum of squared chords, is twice that of 1 - cos."""

    @property
    def task_name(self) -> str:
        """The name of an iteration's tasks on the dashboard."""
        return "cosine-pass"

    def make_statistics_kernel(self, samples: Samples) -> Callable[[Chunk], ClusterStatistics]:
        """Return the kernel that sums each cluster's unit rows."""
        return CentreParameters(
            self._normalise_centres(samples.scale_factors)
        ).make_statistics_kernel(samples)

    def update(self, statistics: ClusterStatistics, samples: Samples) -> Self:
        """Set each centre to the normalised mean of its samples."""
        previous = self._normalise_centres(samples.scale_factors)
        factors = samples.scale_factors
        means = CentreParameters(previous).update(statistics, samples).centres
        lengths = np.linalg.norm(means * factors, axis=1, keepdims=True)
        updated = np.divide(means, lengths, out=previous.copy(), where=lengths > 0)
        # The objective falls by weight * length * chord^2, which criteria read from the shift.
        return self.with_centres(updated, (updated - previous) * factors * np.sqrt(lengths))

    def make_assigner(self, dtype: np.dtype, scale: np.ndarray | None) -> CentreAssigner:
        """Return the kernel that gives each sample the centre at the least angle."""
        factors = np.ones(self.centres.shape[1]) if scale is None else scale
        return _CosineAssigner(self._normalise_centres(factors), dtype, scale)

    def make_marginal(self, factors: np.ndarray) -> CosineMarginal:
        """Return the model that labels rows with missing values."""
        return CosineMarginal(self._normalise_centres(factors), factors)

    def _normalise_centres(self, factors: np.ndarray) -> np.ndarray:
        """Return the centres at unit length, which an accelerated step does not preserve."""
        return np.nan_to_num(normalise_rows(self.centres, factors, np.dtype(float)))


class CosineKMeansMethod(ClusteringMethod):
    """K-Means of unit rows, with the centres kept on the sphere."""

    name = "cosine"
    title = "Cosine K-Means"
    parameters_class = CosineParameters
    chunk_copies = 1

    def transform_samples(self, samples: Samples) -> Samples:
        """Return the samples at unit length."""
        return NormalisedSamples(
            original=samples,
            n_features=samples.n_features,
            dtype=samples.dtype,
            chunk_ids=samples.chunk_ids,
            scale=samples.scale,
            incomplete_samples=samples.incomplete_samples,
        )

    def fit(self, context: FitContext) -> FitResult[CentreParameters]:
        """Fit the directions."""
        assert isinstance(context.samples, NormalisedSamples), (
            "the sampler must draw from transform_samples()"
        )
        user_centres = context.get_user_centres()
        if user_centres is not None and not user_centres.any(axis=1).all():
            raise UserError("An initial centre is all zeros, so it has no direction.")
        if context.options.algorithm == "exact":
            seeds = normalise_rows(
                context.initialise_exact_fit(), context.samples.scale_factors, np.dtype(float)
            )
            return context.run_iterations(
                CosineParameters(np.nan_to_num(seeds)),
                CentreShiftCriterion(context.tol, context.samples),
            )
        initial_parameters: CentreParameters = CosineParameters(
            context.centre_search.find_kmeans_centres() if user_centres is None else user_centres
        )
        if not (sample := context.sampler.coreset).is_full_data:
            criterion = AndersonAcceleration(_SAMPLE_TOL)
            initial_parameters = run_iterations(
                sample.sample.as_single_chunk, initial_parameters, criterion, _SAMPLE_ITERATIONS
            ).parameters
        return context.refine_parameters(initial_parameters, AndersonAcceleration)

    def list_notes(self, fit_result: FitResult[CentreParameters], options: FitOptions) -> list[str]:
        """Return a note that metrics refer to unit rows, and that zero rows have no label."""
        return [
            "Samples are compared by direction, so the centres and metrics are of unit-length "
            "rows. A sample that is all zeros has no direction, and gets no label."
        ]
