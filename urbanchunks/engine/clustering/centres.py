"""The parameters of K-Means and Fuzzy c-Means, which share one kernel."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from urbanchunks.engine.clustering.marginals import CentreMarginal
from urbanchunks.engine.clustering.metrics import ClusterMetrics, compute_cluster_metrics
from urbanchunks.engine.clustering.parameters import ModelParameters, read_json_array
from urbanchunks.engine.clustering.passes import compute_chunk_statistics, find_farthest_samples
from urbanchunks.engine.data.samples import Chunk, Samples
from urbanchunks.engine.kernels.assigner import CentreAssigner, ClusterStatistics, round_centres


@dataclass(frozen=True)
class CentreParameters(ModelParameters):
    """Centres, and a fuzziness. K-Means is Fuzzy c-Means in the limit m = 1."""

    m: float = 1.0
    scaled_shift: np.ndarray | None = None  # the shift that produced `centres`, in scaled units
    # (previous centres, tol). If set, a pass also computes the maximum membership change.
    membership_reference: tuple[np.ndarray, float] | None = None

    @property
    def is_fuzzy(self) -> bool:
        """Whether memberships are fractional (m > 1)."""
        return self.m > 1

    @property
    def fuzziness(self) -> float | None:
        """m, or None for K-Means."""
        return self.m if self.is_fuzzy else None

    @property
    def task_name(self) -> str:
        """The name of an iteration's tasks on the dashboard."""
        return "fcm-pass" if self.is_fuzzy else "kmeans-pass"

    def with_centres(self, centres: np.ndarray, scaled_shift: np.ndarray | None = None) -> Self:
        """Return the same method's parameters, with other centres."""
        return replace(self, centres=centres, scaled_shift=scaled_shift, membership_reference=None)

    def make_statistics_kernel(self, samples: Samples) -> Callable[[Chunk], ClusterStatistics]:
        """Return the kernel that sums each cluster's weight and offsets."""
        assigner = CentreAssigner(
            self.centres, samples.dtype, samples.scale, self.m, *self.membership_reference or ()
        )
        return partial(compute_chunk_statistics, assigner, "update")

    def update(self, statistics: ClusterStatistics, samples: Samples) -> Self:
        """Move each centre to the mean of its samples."""
        rounded = round_centres(self.centres, samples.dtype)
        weight_sums = statistics.weight_sums
        offsets = statistics.offset_sums
        if not weight_sums.all():
            weight_sums, offsets = self._relocate_empty_clusters(statistics, rounded, samples)
        shift = offsets / weight_sums[:, None]
        if samples.has_residual:
            shift[:, -1] = 0
        return self.with_centres(rounded + shift / samples.scale_factors, shift)

    def _relocate_empty_clusters(
        self, statistics: ClusterStatistics, working_centres: np.ndarray, samples: Samples
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return weight and offset sums that move each empty cluster to a distant sample."""
        weight_sums = statistics.weight_sums.copy()
        offsets = statistics.offset_sums.copy()
        empty_clusters = np.flatnonzero(weight_sums == 0)
        outliers = find_farthest_samples(
            samples, self.make_assigner(samples.dtype, samples.scale), len(empty_clusters)
        )
        for j, (_, donor, weight, values) in zip(empty_clusters, outliers, strict=False):
            weight_sums[j], offsets[j] = 1, (values - working_centres[j]) * samples.scale_factors
            if not self.is_fuzzy and weight_sums[donor] > weight:
                weight_sums[donor] -= weight
                offsets[donor] -= weight * (values - working_centres[donor]) * samples.scale_factors
        weight_sums[weight_sums == 0] = 1
        return weight_sums, offsets

    def make_assigner(self, dtype: np.dtype, scale: np.ndarray | None) -> CentreAssigner:
        """Return the kernel that labels samples."""
        return CentreAssigner(self.centres, dtype, scale, self.m)

    def make_marginal(self, factors: np.ndarray) -> CentreMarginal:
        """Return the model that labels rows with missing values."""
        return CentreMarginal(self.centres, factors, self.m)

    def compute_metrics(
        self, statistics: ClusterStatistics, dtype: np.dtype, factors: np.ndarray
    ) -> ClusterMetrics:
        """Return the clusters' statistics and indices."""
        return compute_cluster_metrics(
            round_centres(self.centres, dtype), statistics, factors, is_fuzzy=self.is_fuzzy
        )

    def reorder_clusters(self, order: np.ndarray) -> Self:
        """Return the centres in this order."""
        return self.with_centres(self.centres[order])

    def to_json(self) -> dict[str, Any]:
        """Return `m`, which is null for K-Means, and the centres."""
        return {"m": self.fuzziness, "centres": self.centres.tolist()}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        """Deserialise the output of `to_json`."""
        m = document["m"]
        if m is not None and not 1 < m <= sys.float_info.max:
            raise ValueError(f"'m' must be null, or a finite number > 1, got {m!r}")
        return cls(read_json_array(document, "centres", ndims=(2,)), m or 1.0)
