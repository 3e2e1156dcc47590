"""The PCA projection of a wide sample, on which the search for centres is cheaper."""

from dataclasses import dataclass

import numpy as np

from urbanchunks.engine.clustering.sketch.basis import PcaBasis
from urbanchunks.engine.clustering.weighted_sample import WeightedSample

_MIN_COMPONENTS, _EXTRA_COMPONENTS = 32, 7  # k centres span k - 1 dimensions; PCA is approximate
_MIN_ROWS_PER_COMPONENT = 8  # with fewer, finding the directions costs more than they save
# If the projected squared norms occupy too few quantisation levels, distinct points may coincide
# after projection.
_NORM_QUANTISATION_LEVELS = 1e4
_MIN_LEVELS_PER_COMPONENT = 4


@dataclass(frozen=True)
class SampleProjection:
    """The sketch of a sample in memory, on which searching is cheap."""

    basis: PcaBasis
    projected_sample: WeightedSample
    source_has_residual: (
        bool  # the sample already had a residual, so its centres have a zero column too
    )

    @classmethod
    def from_sample(
        cls, sample: WeightedSample, k: int, rng: np.random.Generator
    ) -> SampleProjection | None:
        """Project onto enough directions for k centres, unless that would save little."""
        without_residual = sample.without_residual
        n_components = max(_MIN_COMPONENTS, k + _EXTRA_COMPONENTS)
        rows, n_features = without_residual.values.shape
        if n_features < 2 * n_components or rows < _MIN_ROWS_PER_COMPONENT * n_components:
            return None
        basis = PcaBasis.from_sample(without_residual, n_components, rng).truncate_components(k)
        values = basis.project_rows(without_residual.values, without_residual.values.dtype)
        squared_norms = np.einsum("if,if->i", values[:, :-1], values[:, :-1])
        levels = np.unique(
            np.rint(squared_norms / (squared_norms.mean() or 1) * _NORM_QUANTISATION_LEVELS)
        )
        if len(levels) < _MIN_LEVELS_PER_COMPONENT * n_components:
            return None
        if sample.has_residual:
            values[:, -1] = np.hypot(values[:, -1], sample.values[:, -1])
        return cls(
            basis, WeightedSample(values, sample.weights, has_residual=True), sample.has_residual
        )

    def project_centres(self, centres: np.ndarray) -> np.ndarray:
        """Project `centres` from the original space into the space of `projected_sample`."""
        return pad_residual_column(
            self.basis.project_centres(centres[:, : len(self.basis.mean)]), True
        )

    def reconstruct_centres(self, centres: np.ndarray) -> np.ndarray:
        """Map `centres` from the space of `projected_sample` back to the original space."""
        return pad_residual_column(
            self.basis.reconstruct_centres(centres), self.source_has_residual
        )


def pad_residual_column(centres: np.ndarray, has_residual: bool) -> np.ndarray:
    """Return `centres`, with a residual column of zeros appended if `has_residual`."""
    return np.pad(centres, ((0, 0), (0, 1))) if has_residual else centres
