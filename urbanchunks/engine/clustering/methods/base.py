"""The interface of a clustering method."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from urbanchunks.engine.clustering.convergence import AndersonAcceleration
from urbanchunks.engine.clustering.iteration import ConvergenceCriterion, FitResult
from urbanchunks.engine.clustering.options import FitOptions
from urbanchunks.engine.clustering.parameters import ModelParameters
from urbanchunks.engine.clustering.stages import FitContext
from urbanchunks.engine.data.samples import Samples

# The kernels pad each centre by up to this many features.
_MAX_FEATURE_PADDING = 128


class ClusteringMethod(ABC):
    """A clustering method, which initialises and fits an instance of `parameters_class`."""

    name: ClassVar[str]  # as `--method` and `model.json` spell it
    title: ClassVar[str]
    parameters_class: ClassVar[type[ModelParameters]]
    has_memberships: ClassVar[bool] = False  # it gives soft assignments
    has_fuzziness: ClassVar[bool] = False
    chunk_copies: ClassVar[int] = 0  # copies of each chunk that the method's kernels allocate

    def transform_samples(self, samples: Samples) -> Samples:
        """Return the samples as the method compares them. Its `Sampler` must draw from these."""
        return samples

    @abstractmethod
    def fit(self, context: FitContext) -> FitResult[Any]:
        """Initialise the parameters and fit them with the stages of `context`."""

    def get_default_tol(self, algorithm: str) -> float:
        """Return the tolerance to use when none is given."""
        return 1e-4

    def make_criterion(self, tol: float, n_features: int) -> ConvergenceCriterion[Any]:
        """Return the criterion that refines parameters which are already near an optimum."""
        return AndersonAcceleration(tol)

    def estimate_parameter_bytes(self, k: int, n_features: int) -> int:
        """Return the size of one set of parameters, or of statistics."""
        return k * (n_features + _MAX_FEATURE_PADDING) * 8

    def list_notes(self, fit_result: FitResult[Any], options: FitOptions) -> list[str]:
        """Return notes for the user on the values that the fit selected automatically."""
        return []
