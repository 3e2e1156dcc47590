"""K-Means and Fuzzy c-Means as scikit-learn estimators, for data in memory or larger than it."""

from collections.abc import Hashable
from functools import partial

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from urbanchunks import defaults
from urbanchunks.engine.clustering.centres import CentreParameters
from urbanchunks.engine.clustering.iteration import FitResult
from urbanchunks.engine.clustering.methods import cosine, fcm, kmeans
from urbanchunks.engine.clustering.methods.base import ClusteringMethod
from urbanchunks.engine.clustering.options import FitOptions
from urbanchunks.engine.clustering.parameters import ModelParameters
from urbanchunks.engine.data.array_types import OutputArray
from urbanchunks.engine.estimators.base import (
    DEFAULT_N_CLUSTERS,
    INIT_METHODS,
    Clusterer,
    Init,
    InputArray,
    RandomSeed,
    SoftClusterer,
)
from urbanchunks.engine.estimators.outputs import PerSampleOutput, make_label_output
from urbanchunks.engine.kernels.assigner import Assignment
from urbanchunks.validation import validate_choice

_EXACT_ALGORITHM_ALIASES = ("lloyd", "elkan", "full")  # other libraries' names for `exact`
_METHODS_BY_METRIC = {"euclidean": kmeans.KMeansMethod(), "cosine": cosine.CosineKMeansMethod()}


def _extract_distances(assignment: Assignment) -> np.ndarray:
    return np.sqrt(assignment.matrix, out=assignment.matrix)


class CentreClusterer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Clusterer):
    """An estimator whose clusters are defined by their centres alone."""

    def transform(self, X: InputArray) -> OutputArray:
        """Return each sample's distance to every centre, with shape (n_samples, n_clusters)."""
        data = self._prepare_input(X)
        assign = partial(self._build_assigner(data), matrix="squared")
        trailing_shape = (self._n_features_out,)
        dtype = np.result_type(data.samples.dtype, np.asarray(self.cluster_centers_))
        output = PerSampleOutput("distances", assign, _extract_distances, dtype, trailing_shape)
        return output.evaluate(data)

    def fit_transform(
        self, X: InputArray, y: object = None, sample_weight: InputArray = None
    ) -> OutputArray:
        """Fit, then return `transform(X)`."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def score(self, X: InputArray, y: object = None, sample_weight: InputArray = None) -> float:
        """Return minus the objective on `X`."""
        return -self._compute_statistics(X, sample_weight).objective

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)


class KMeans(CentreClusterer):
    """K-Means, by Euclidean distance or by angle.

    Parameters
    ----------
    n_clusters : int, "auto" or "LOW:HIGH", default 8
        The number of clusters, or the range to choose it from ("auto" is 2 to 128).
    metric : {"euclidean", "cosine"}, default "euclidean"
        With "cosine", samples and centres have unit length, a squared distance is 2 (1 - cos), and
        a sample that is all zeros is skipped.
    init : str, array of shape (n_clusters, n_features) or callable, default "k-means++"
        Starting centres, or a function of (sample, n_clusters, random_state) that returns them.
        "k-means++", "k-means||" and "random" all select the built-in initialisation.
    n_init : int or "auto", default "auto"
        The number of searches on the fitting sample.
    max_iter : int, default 300
        The maximum number of iterations over all samples.
    tol : float, optional
        The relative decrease in the objective at which to stop or, for "exact", scikit-learn's
        tolerance. Both default to 1e-4.
    random_state : int, RandomState or None, default None
        The seed.
    algorithm : {"auto", "sample", "exact"}, default "auto"
        "auto" fits a sample and refines on all data; "sample" skips the refinement.
        "exact" (or "lloyd", "elkan", "full") is textbook Lloyd.
    feature_dim : str, optional
        The dimension of an xarray input that indexes the features. The others index the samples.
    verbose, copy_x, oversampling_factor, init_max_iter, precompute_distances, n_jobs
        Accepted for code written for scikit-learn or dask-ml, with no effect.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
    labels_ : int32 array of shape (n_samples,), or of the grid
        Each sample's cluster, or -1 if it has a missing value. Lazy if the input was.
    n_clusters_ : int
        The number of clusters. If it was chosen, `k_scores_` has the score of each k.
    n_iter_ : int
        The iterations in the last stage of the fit.
    converged_ : bool
        Whether the fit stopped before `max_iter`.
    inertia_ : float
        The weighted sum of squared distances to the nearest centre.

    Examples
    --------
    >>> import numpy as np
    >>> from urbanchunks import KMeans
    >>> X = np.array([[0, 0], [0, 1], [1, 0], [9, 9], [9, 8], [8, 9]])
    >>> KMeans(2, random_state=0).fit(X).labels_.tolist()
    [0, 0, 0, 1, 1, 1]
    """

    def __init__(
        self,
        n_clusters: int | str = DEFAULT_N_CLUSTERS,
        *,
        metric: str = "euclidean",
        init: Init = INIT_METHODS[0],
        n_init: int | str = "auto",
        max_iter: int = defaults.MAX_ITER,
        tol: float | None = None,
        random_state: RandomSeed = None,
        algorithm: str = "auto",
        feature_dim: Hashable = None,
        verbose: int = 0,
        copy_x: bool = True,
        oversampling_factor: float = 2,
        init_max_iter: int | None = None,
        precompute_distances: bool | str = "auto",
        n_jobs: int = 1,
    ) -> None:
        self.n_clusters = n_clusters
        self.metric = metric
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.algorithm = algorithm
        self.feature_dim = feature_dim
        self.verbose = verbose
        self.copy_x = copy_x
        self.oversampling_factor = oversampling_factor
        self.init_max_iter = init_max_iter
        self.precompute_distances = precompute_distances
        self.n_jobs = n_jobs

    @property
    def inertia_(self) -> float:
        """scikit-learn's name for the objective."""
        return self.objective_

    def _build_method(self) -> ClusteringMethod:
        validate_choice("metric", self.metric, tuple(_METHODS_BY_METRIC))
        return _METHODS_BY_METRIC[self.metric]

    def _get_fitted_parameters(self) -> ModelParameters:
        return self._build_method().parameters_class(self._get_centres())

    def _build_fit_options(self, **overrides: object) -> FitOptions:
        return super()._build_fit_options(
            algorithm="exact" if self.algorithm in _EXACT_ALGORITHM_ALIASES else self.algorithm
        )


class FuzzyCMeans(CentreClusterer, SoftClusterer):
    """Bezdek's Fuzzy c-Means.

    Parameters
    ----------
    n_clusters : int, "auto" or "LOW:HIGH", default 8
        The number of clusters, or the range to choose it from ("auto" is 2 to 128).
    m : float or "auto", default "auto"
        The fuzziness, above 1. "auto" is 2, or lower where the centres would collapse.
    init : str, array of shape (n_clusters, n_features) or callable, default "k-means++"
        Starting centres, or a function of (sample, n_clusters, random_state) that returns them.
        "k-means++", "k-means||" and "random" all select the built-in initialisation.
    n_init : int or "auto", default "auto"
        The number of searches on the fitting sample.
    max_iter : int, default 300
        The maximum number of iterations over all samples.
    tol : float, optional
        The relative decrease in the objective at which to stop (1e-4) or, for "exact", the largest
        change in any membership (1e-3).
    random_state : int, RandomState or None, default None
        The seed.
    algorithm : {"auto", "sample", "exact"}, default "auto"
        "auto" fits a sample and refines on all data; "sample" skips the refinement.
        "exact" is textbook iterations.
    feature_dim : str, optional
        The dimension of an xarray input that indexes the features. The others index the samples.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
    labels_ : int32 array of shape (n_samples,), or of the grid
        Each sample's cluster, or -1 if it has a missing value. Lazy if the input was.
    n_clusters_ : int
        The number of clusters. If it was chosen, `k_scores_` has the score of each k.
    n_iter_ : int
        The iterations in the last stage of the fit.
    converged_ : bool
        Whether the fit stopped before `max_iter`.
    objective_ : float
        Bezdek's J_m.
    m_ : float
        The m that was used.
    collapsed_ : bool
        Whether centres coincide, which also gives a warning.

    Examples
    --------
    >>> import numpy as np
    >>> from urbanchunks import FuzzyCMeans
    >>> X = np.array([[0, 0], [0, 1], [1, 0], [9, 9], [9, 8], [8, 9]])
    >>> model = FuzzyCMeans(2, random_state=0).fit(X)
    >>> model.predict_proba([[1, 1], [4.5, 4.5]]).round(1).tolist()
    [[1.0, 0.0], [0.5, 0.5]]
    """

    def __init__(
        self,
        n_clusters: int | str = DEFAULT_N_CLUSTERS,
        *,
        m: float | str = "auto",
        init: Init = INIT_METHODS[0],
        n_init: int | str = "auto",
        max_iter: int = defaults.MAX_ITER,
        tol: float | None = None,
        random_state: RandomSeed = None,
        algorithm: str = "auto",
        feature_dim: Hashable = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.m = m
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.algorithm = algorithm
        self.feature_dim = feature_dim

    def predict(self, X: InputArray) -> OutputArray:
        """Return each sample's nearest centre, or -1. Lazy input gives a lazy result."""
        data = self._prepare_input(X)
        samples = data.samples  # skip the memberships, which cost more than the labels
        nearest = CentreParameters(self._get_centres() / samples.scale_factors)
        return make_label_output(nearest.make_assigner(samples.dtype, samples.scale)).evaluate(data)

    def _build_method(self) -> ClusteringMethod:
        return fcm.FcmMethod()

    def _get_fitted_parameters(self) -> ModelParameters:
        return CentreParameters(self._get_centres(), self.m_)

    def _build_fit_options(self, **overrides: object) -> FitOptions:
        return super()._build_fit_options(m=self.m, **overrides)

    def _set_fitted_attributes(self, fit_result: FitResult[CentreParameters]) -> None:
        self.m_ = fit_result.parameters.m
        self.collapsed_ = fit_result.is_collapsed
