"""Gaussian mixtures as a scikit-learn estimator, for data in memory or larger than it."""

from collections.abc import Hashable
from functools import partial

import numpy as np

from urbanchunks import defaults
from urbanchunks.engine.clustering.iteration import FitResult
from urbanchunks.engine.clustering.methods import gmm
from urbanchunks.engine.clustering.methods.mixture import MixtureParameters
from urbanchunks.engine.data.array_types import OutputArray
from urbanchunks.engine.estimators.base import (
    DEFAULT_N_CLUSTERS,
    INIT_METHODS,
    Init,
    InputArray,
    RandomSeed,
    SoftClusterer,
)
from urbanchunks.engine.estimators.outputs import PerSampleOutput
from urbanchunks.engine.kernels.assigner import Assignment
from urbanchunks.errors import UserError
from urbanchunks.validation import validate_choice, validate_positive

_IS_FULL_BY_COVARIANCE_TYPE = {"auto": None, "full": True, "diag": False}


def _extract_log_likelihoods(assignment: Assignment) -> np.ndarray:
    return -assignment.nearest_squared_distances


class GaussianMixture(SoftClusterer):
    """A Gaussian mixture, fitted by expectation-maximisation (EM).

    Parameters
    ----------
    n_clusters : int, "auto" or "LOW:HIGH", default 8
        The number of clusters, or the range to choose it from ("auto" is 2 to 128).
    n_components : int or str, optional
        scikit-learn's name for `n_clusters`, which it overrides.
    covariance_type : {"auto", "full", "diag"}, default "auto"
        "auto" is full for up to 32 features, and diagonal for more.
    reg_covar : float, optional
        Added to every variance. By default 1e-6, or 1e-4 of the feature's variance if that is less.
    init : str, array of shape (n_clusters, n_features) or callable, default "k-means++"
        Starting centres, or a function of (sample, n_clusters, random_state) that returns them.
        "k-means++", "k-means||" and "random" all select the built-in initialisation.
    n_init : int or "auto", default "auto"
        The number of searches on the fitting sample.
    max_iter : int, default 300
        The maximum number of iterations over all samples.
    tol : float, optional
        The gain in the mean log-likelihood at which to stop (1e-3). Among over 32 features it is
        for each 32 of them, except with "exact".
    random_state : int, RandomState or None, default None
        The seed.
    algorithm : {"auto", "sample", "exact"}, default "auto"
        "auto" fits a sample and refines on all data; "sample" skips the refinement.
        "exact" is textbook EM, with scikit-learn's stopping criterion.
    feature_dim : str, optional
        The dimension of an xarray input that indexes the features. The others index the samples.
    means_init : array of shape (n_clusters, n_features), optional
        scikit-learn's name for centres in `init`, which it overrides.
    weights_init : array of shape (n_clusters,), optional
    precisions_init : array with the shape of `covariances_`, optional
        Initial values. By default, they are estimated from each centre's nearest samples.

    Attributes
    ----------
    cluster_centers_, means_ : ndarray of shape (n_clusters, n_features)
    labels_ : int32 array of shape (n_samples,), or of the grid
        Each sample's cluster, or -1 if it has a missing value. Lazy if the input was.
    n_clusters_ : int
        The number of clusters. If it was chosen, `k_scores_` has the score of each k.
    n_iter_ : int
        The iterations in the last stage of the fit.
    converged_ : bool
        Whether the fit stopped before `max_iter`.
    weights_ : ndarray of shape (n_clusters,)
    covariances_, precisions_ : ndarray of shape (n_clusters, n_features, n_features)
        Or (n_clusters, n_features), if they are diagonal.
    objective_ : float
        Minus the total log-likelihood.

    Examples
    --------
    >>> import numpy as np
    >>> from urbanchunks import GaussianMixture
    >>> X = np.array([[0, 0], [0, 1], [1, 0], [9, 9], [9, 8], [8, 9]])
    >>> model = GaussianMixture(2, random_state=0).fit(X)
    >>> model.labels_.tolist(), model.weights_.round(2).tolist()
    ([0, 0, 0, 1, 1, 1], [0.5, 0.5])
    """

    def __init__(
        self,
        n_clusters: int | str = DEFAULT_N_CLUSTERS,
        *,
        n_components: int | str | None = None,
        covariance_type: str = "auto",
        reg_covar: float | None = None,
        init: Init = INIT_METHODS[0],
        n_init: int | str = "auto",
        max_iter: int = defaults.MAX_ITER,
        tol: float | None = None,
        random_state: RandomSeed = None,
        algorithm: str = "auto",
        feature_dim: Hashable = None,
        means_init: InputArray = None,
        weights_init: InputArray = None,
        precisions_init: InputArray = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.reg_covar = reg_covar
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.algorithm = algorithm
        self.feature_dim = feature_dim
        self.means_init = means_init
        self.weights_init = weights_init
        self.precisions_init = precisions_init

    @property
    def means_(self) -> np.ndarray:
        """scikit-learn's name for the centres."""
        return self.cluster_centers_

    @property
    def precisions_(self) -> np.ndarray:
        """The inverses of the covariances."""
        return _invert_matrices(self.covariances_)

    def score_samples(self, X: InputArray) -> OutputArray:
        """Return each sample's log-likelihood, with shape (n_samples,), or NaN if it is skipped."""
        data = self._prepare_input(X)
        assign = partial(self._build_assigner(data), nearest=True)
        return PerSampleOutput(
            "log_likelihood", assign, _extract_log_likelihoods, np.dtype(float)
        ).evaluate(data)

    def score(self, X: InputArray, y: object = None, sample_weight: InputArray = None) -> float:
        """Return the mean log-likelihood of `X`."""
        return self._compute_criterion("log_likelihood", X, sample_weight)

    def bic(self, X: InputArray) -> float:
        """Return the Bayesian information criterion on `X`. Lower is better."""
        return self._compute_criterion("bic", X)

    def aic(self, X: InputArray) -> float:
        """Return Akaike's information criterion on `X`. Lower is better."""
        return self._compute_criterion("aic", X)

    def _compute_criterion(
        self, name: str, X: InputArray, sample_weight: InputArray = None
    ) -> float:
        statistics = self._compute_statistics(
            X, sample_weight, "none" if sample_weight is None else "update"
        )
        n = statistics.sample_count if sample_weight is None else statistics.weight_sums.sum()
        if not n:
            raise UserError("There are no valid samples to score.")
        return self._get_fitted_parameters().compute_information_criteria(-statistics.objective, n)[
            name
        ]

    def _get_k_and_init(self) -> tuple[int | str, Init]:
        k = self.n_clusters if self.n_components is None else self.n_components
        return k, self.init if self.means_init is None else self.means_init

    def _build_method(self) -> gmm.GmmMethod:
        validate_choice("covariance_type", self.covariance_type, tuple(_IS_FULL_BY_COVARIANCE_TYPE))
        if self.reg_covar is not None and self.reg_covar != 0:
            validate_positive("reg_covar", self.reg_covar)
        is_full = _IS_FULL_BY_COVARIANCE_TYPE[self.covariance_type]
        weights = self.weights_init
        covariances = None
        if self.precisions_init is not None:
            try:
                covariances = _invert_matrices(np.array(self.precisions_init, float))
            except np.linalg.LinAlgError:
                raise UserError("precisions_init must hold positive definite matrices.") from None
            is_full = covariances.ndim == 3 if is_full is None else is_full
        weights = None if weights is None else np.array(weights, float)
        return gmm.GmmMethod(is_full, self.reg_covar, weights, covariances)

    def _get_fitted_parameters(self) -> MixtureParameters:
        ridge = np.zeros(self.means_.shape[1])  # used only in parameter updates
        return MixtureParameters(self._get_centres(), self.weights_, self.covariances_, ridge)

    def _set_fitted_attributes(self, fit_result: FitResult[MixtureParameters]) -> None:
        self.weights_ = fit_result.parameters.weights
        self.covariances_ = fit_result.parameters.covariances


def _invert_matrices(matrices: np.ndarray) -> np.ndarray:
    return np.linalg.inv(matrices) if matrices.ndim == 3 else 1 / matrices
