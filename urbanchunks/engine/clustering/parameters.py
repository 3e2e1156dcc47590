"""The interface of model parameters: compute statistics, update, and assign samples."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from urbanchunks.engine.clustering.marginals import Marginal
from urbanchunks.engine.clustering.metrics import ClusterMetrics
from urbanchunks.engine.data.samples import Chunk, Samples
from urbanchunks.engine.kernels.assigner import (
    Assignment,
    ClusterStatistics,
    MatrixKind,
    StatisticsMode,
)
from urbanchunks.engine.kernels.narrow_rows import Rows


class SufficientStatistics(Protocol):
    """Sufficient statistics of some samples. Those of two chunks merge with `+`."""

    @property
    def objective(self) -> float:
        """The value of the method's objective function on these samples."""

    def __add__(self, other: Self) -> Self: ...


class Assigner(Protocol):
    """An assignment kernel for chunks of one dtype. It is pickled and sent to workers."""

    def __call__(
        self,
        x: Rows,
        weights: np.ndarray | None = None,
        *,
        sums: StatisticsMode = "none",
        labels: bool = False,
        matrix: MatrixKind = "none",
    ) -> Assignment:
        """Return the objective on `x` (n, d), and the sums and per-sample outputs requested."""


@dataclass(frozen=True)
class ModelParameters(ABC):
    """The state of a fit, in the features' units. Every kind has a centre for each cluster."""

    centres: np.ndarray  # (k, d) float64

    @property
    def k(self) -> int:
        """The number of clusters."""
        return len(self.centres)

    @property
    def fuzziness(self) -> float | None:
        """FCM's m, or None for a method that has none."""
        return None

    def rescale_features(self, factors: np.ndarray) -> Self:
        """Return the parameters for features that are multiplied by `factors`."""
        return replace(self, centres=self.centres * factors)

    @property
    @abstractmethod
    def task_name(self) -> str:
        """The name of an iteration's tasks on the dashboard."""

    @abstractmethod
    def make_statistics_kernel(self, samples: Samples) -> Callable[[Chunk], SufficientStatistics]:
        """Return the kernel that computes one chunk's statistics for `update`."""

    @abstractmethod
    def update(self, statistics: Any, samples: Samples) -> Self:
        """Return the standard update, from the statistics of all samples."""

    @abstractmethod
    def make_assigner(self, dtype: np.dtype, scale: np.ndarray | None) -> Assigner:
        """Return the kernel that labels samples."""

    @abstractmethod
    def make_marginal(self, factors: np.ndarray) -> Marginal:
        """Return the model that labels rows with missing values."""

    @abstractmethod
    def compute_metrics(
        self, statistics: ClusterStatistics, dtype: np.dtype, factors: np.ndarray
    ) -> ClusterMetrics:
        """Return the clusters' statistics and indices, from the assigner's `describe` sums."""

    @abstractmethod
    def reorder_clusters(self, order: np.ndarray) -> Self:
        """Return the parameters with their clusters in this order."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Return the parameters as JSON fields for a model or a checkpoint."""

    @classmethod
    @abstractmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        """Deserialise the output of `to_json`.

        A malformed document raises `KeyError`, `TypeError` or `ValueError`.
        """


def read_json_array(
    document: Mapping[str, object], key: str, *, ndims: tuple[int, ...]
) -> np.ndarray:
    """Return `document[key]` as a non-empty, finite float64 array with one of `ndims` axes."""
    array = np.array(document[key])
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise ValueError(f"{key!r} contains values that are not finite numbers")
    if array.ndim not in ndims or not array.size:
        raise ValueError(f"{key!r} has the invalid shape {array.shape}")
    return array.astype(float)
