"""The parameters of a Gaussian mixture, with their E step and M step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from urbanchunks.engine.clustering import marginals
from urbanchunks.engine.clustering.metrics import ClusterMetrics, compute_cluster_metrics
from urbanchunks.engine.clustering.parameters import ModelParameters, read_json_array
from urbanchunks.engine.clustering.passes import compute_chunk_statistics
from urbanchunks.engine.data.samples import Chunk, Samples
from urbanchunks.engine.kernels.assigner import ClusterStatistics
from urbanchunks.engine.kernels.gaussian import GaussianAssigner, GaussianComponents

# This fraction of each variance is added to it, so that collinear features are not singular.
RELATIVE_VARIANCE_JITTER = 1e-12
_MIN_COMPONENT_WEIGHT = 1e-15  # of the total: a component that loses every sample stays where it is


@dataclass(frozen=True)
class MixtureParameters(ModelParameters):
    """Gaussians, whose means are the centres. The objective is minus the log-likelihood."""

    weights: np.ndarray  # (k,), adding up to 1
    covariances: np.ndarray  # (k, d, d), or (k, d) for diagonal ones
    regularisation: np.ndarray  # (d,), which each update adds to the variances

    @property
    def task_name(self) -> str:
        """The name of an iteration's tasks on the dashboard."""
        return "gmm-pass"

    @property
    def has_full_covariance(self) -> bool:
        """Whether features may be correlated within a component."""
        return self.covariances.ndim == 3

    @property
    def n_free_parameters(self) -> int:
        """The number of free parameters."""
        d = self.centres.shape[1]
        return self.k * (1 + d + (d * (d + 1) // 2 if self.has_full_covariance else d)) - 1

    def compute_precision_cholesky(self) -> np.ndarray:
        """Return the inverses of the covariances' Cholesky factors."""
        if not self.has_full_covariance:
            return 1 / np.sqrt(self.covariances)
        # As correlations, so that features of very different scales lose no precision.
        standard_deviations = np.sqrt(np.einsum("kff->kf", self.covariances))[:, None]
        correlations = (
            self.covariances / standard_deviations / standard_deviations.transpose(0, 2, 1)
        )
        return np.tril(np.linalg.inv(np.linalg.cholesky(correlations))) / standard_deviations

    def compute_information_criteria(
        self, log_likelihood: float, n_samples: float
    ) -> dict[str, float]:
        """Return the mean log-likelihood, BIC and AIC, from the total over n samples."""
        return {
            "log_likelihood": float(log_likelihood / n_samples),
            "bic": float(self.n_free_parameters * math.log(n_samples) - 2 * log_likelihood),
            "aic": float(2 * self.n_free_parameters - 2 * log_likelihood),
        }

    def make_statistics_kernel(self, samples: Samples) -> Callable[[Chunk], ClusterStatistics]:
        """Return the E step: each component's weight and moments about its mean."""
        return partial(
            compute_chunk_statistics, self.make_assigner(samples.dtype, samples.scale), "update"
        )

    def update(self, statistics: ClusterStatistics, samples: Samples) -> Self:
        """Return the M step."""
        weight_sums = np.maximum(
            statistics.weight_sums, _MIN_COMPONENT_WEIGHT * statistics.weight_sums.sum()
        )
        shift = statistics.offset_sums / weight_sums[:, None]
        if self.has_full_covariance:
            products = statistics.squared_offset_sums.reshape(self.covariances.shape)
            covariances = products / weight_sums[:, None, None] - shift[:, None] * shift[..., None]
            variances = np.einsum("kff->kf", covariances)  # a view
        else:
            covariances = variances = (
                statistics.squared_offset_sums / weight_sums[:, None] - shift**2
            )
        variances += self.regularisation + RELATIVE_VARIANCE_JITTER * (np.abs(variances) + shift**2)
        return replace(
            self,
            centres=self.centres + shift,
            weights=weight_sums / weight_sums.sum(),
            covariances=covariances,
        )

    def make_assigner(self, dtype: np.dtype, scale: np.ndarray | None) -> GaussianAssigner:
        """Return the kernel that gives each sample its likeliest component."""
        precision_cholesky = self.compute_precision_cholesky()
        d = self.centres.shape[1]
        factors = np.ones(d) if scale is None else scale
        diagonals = (
            np.einsum("kff->kf", precision_cholesky)
            if self.has_full_covariance
            else precision_cholesky
        )
        # Densities are per scaled unit, as every method's objective is.
        log_normalisers = np.log(diagonals / factors).sum(axis=1) - d / 2 * math.log(2 * math.pi)
        constants = np.log(self.weights) + log_normalisers
        return GaussianAssigner(
            GaussianComponents(
                self.centres, precision_cholesky.reshape(self.k, -1), constants, factors
            ),
            dtype,
        )

    def make_marginal(self, factors: np.ndarray) -> marginals.Marginal:
        """Return the model that labels rows with missing values."""
        arguments = self.centres, factors, self.weights, self.compute_precision_cholesky()
        if self.has_full_covariance:
            return marginals.FullMixtureMarginal(*arguments)
        return marginals.DiagonalMixtureMarginal(*arguments)

    def compute_metrics(
        self, statistics: ClusterStatistics, dtype: np.dtype, factors: np.ndarray
    ) -> ClusterMetrics:
        """Return the usual indices, and the likelihood and BIC in the features' own units."""
        metrics = compute_cluster_metrics(self.centres, statistics, factors, is_fuzzy=True)
        n = statistics.weight_sums.sum()
        indices = {
            name: value for name, value in metrics.validity_indices.items() if name != "xie_beni"
        }
        indices |= self.compute_information_criteria(
            n * np.log(factors).sum() - statistics.objective, n
        )
        return replace(metrics, validity_indices=indices)

    def reorder_clusters(self, order: np.ndarray) -> Self:
        """Return the components in this order."""
        return replace(
            self,
            centres=self.centres[order],
            weights=self.weights[order],
            covariances=self.covariances[order],
        )

    def rescale_features(self, factors: np.ndarray) -> Self:
        """Return the mixture for features that are multiplied by `factors`."""
        covariances = self.covariances * (
            np.outer(factors, factors) if self.has_full_covariance else factors**2
        )
        ridge = self.regularisation * factors**2
        return replace(
            self, centres=self.centres * factors, covariances=covariances, regularisation=ridge
        )

    def to_json(self) -> dict[str, Any]:
        """Return the centres, weights, covariances and ridge."""
        return {
            "m": None,
            "centres": self.centres.tolist(),
            "weights": self.weights.tolist(),
            "covariances": self.covariances.tolist(),
            "ridge": self.regularisation.tolist(),
        }

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        """Deserialise the output of `to_json`."""
        mixture = cls(
            centres=read_json_array(document, "centres", ndims=(2,)),
            weights=read_json_array(document, "weights", ndims=(1,)),
            covariances=read_json_array(document, "covariances", ndims=(2, 3)),
            regularisation=read_json_array(document, "ridge", ndims=(1,)),
        )
        if mixture.regularisation.shape != mixture.centres.shape[1:]:
            raise ValueError("'ridge' must have one value for each feature")
        mixture.validate()
        return mixture

    def validate(self) -> None:
        """Raise `ValueError` unless the parts agree in shape and make a distribution."""
        k, d = self.centres.shape
        if self.covariances.shape not in ((k, d), (k, d, d)) or self.weights.shape != (k,):
            raise ValueError("the weights or covariances do not fit the means")
        if not ((self.weights > 0).all() and math.isclose(self.weights.sum(), 1, rel_tol=1e-6)):
            raise ValueError("the weights must be above 0, and add up to 1")
        with np.errstate(invalid="ignore", divide="ignore"):
            if not np.isfinite(self.compute_precision_cholesky()).all():
                raise ValueError("the covariances are not positive definite")
