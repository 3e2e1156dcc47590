"""The estimators that learn from batches, and have `partial_fit`."""

from collections.abc import Hashable
from typing import Self

import numpy as np

from urbanchunks import defaults
from urbanchunks.engine.clustering.centres import CentreParameters
from urbanchunks.engine.clustering.methods import minibatch
from urbanchunks.engine.clustering.methods.base import ClusteringMethod
from urbanchunks.engine.clustering.options import FitOptions
from urbanchunks.engine.clustering.parameters import ModelParameters
from urbanchunks.engine.clustering.passes import reduce_statistics
from urbanchunks.engine.clustering.sketch.bounds import BoundedLabeller
from urbanchunks.engine.data.adapters import EstimatorInput
from urbanchunks.engine.estimators.base import (
    DEFAULT_N_CLUSTERS,
    INIT_METHODS,
    Init,
    InputArray,
    RandomSeed,
)
from urbanchunks.engine.estimators.clusterers import CentreClusterer, FuzzyCMeans
from urbanchunks.engine.estimators.outputs import make_label_output


class _MiniBatchClusterer(CentreClusterer):
    """An estimator whose centres are running means of the batches."""

    batch_size: int
    mass_: np.ndarray

    def partial_fit(
        self, X: InputArray, y: object = None, sample_weight: InputArray = None
    ) -> Self:
        """Update from one batch, and label it. The first is fitted, so must be representative."""
        if not hasattr(self, "cluster_centers_"):
            return self.fit(X, sample_weight=sample_weight)
        data = self._prepare_input(X, sample_weight)
        factors = data.samples.scale_factors
        parameters = self._get_fitted_parameters()
        state = minibatch.MiniBatchState(parameters.centres / factors, self.mass_)
        state = state.update_from_batch(data.samples, parameters.fuzziness or 1.0)
        self._set_centres(state.centres * factors, np.asarray(self.cluster_centers_).dtype)
        self.mass_ = state.weight_sums
        super()._set_labels(data, None)
        return self

    def _build_fit_options(self, **overrides: object) -> FitOptions:
        return super()._build_fit_options(batch_size=self.batch_size)

    def _set_labels(self, data: EstimatorInput, labeller: BoundedLabeller | None) -> None:
        assign = self._build_assigner(data)
        statistics = reduce_statistics(data.samples, assign, "objective", "update")
        self.labels_ = make_label_output(assign).evaluate(data)
        self.objective_ = statistics.objective
        self.mass_ = statistics.weight_sums


class MiniBatchKMeans(_MiniBatchClusterer):
    """K-Means that moves its centres after every batch.

    Parameters
    ----------
    n_clusters : int, "auto" or "LOW:HIGH", default 8
        The number of clusters, or the range to choose it from ("auto" is 2 to 128).
    init, n_init, random_state
        As for `KMeans`.
    max_iter : int, default 300
        The maximum number of rounds of batches.
    tol : float, optional
        The relative decrease in the objective over a round at which to stop (1e-3).
    batch_size : int, default 1024
        The samples in a batch. `fit` draws each batch from all of the data.
    feature_dim : str, optional
        The dimension of an xarray input that indexes the features. The others index the samples.
    verbose, compute_labels, max_no_improvement, init_size, reassignment_ratio
        Accepted for code written for scikit-learn, with no effect.

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, n_clusters_, n_iter_, converged_
        As for `KMeans`. After `partial_fit`, `labels_` and `inertia_` are those of its batch.
    mass_ : ndarray of shape (n_clusters,)
        The weight that each centre has accumulated, which damps its updates in `partial_fit`.

    Examples
    --------
    >>> from urbanchunks import MiniBatchKMeans
    >>> model = MiniBatchKMeans(2).partial_fit([[0, 0], [9, 9]]).partial_fit([[0, 2], [7, 9]])
    >>> model.cluster_centers_.tolist()
    [[0.0, 1.0], [8.0, 9.0]]
    """

    algorithm = "auto"

    def __init__(
        self,
        n_clusters: int | str = DEFAULT_N_CLUSTERS,
        *,
        init: Init = INIT_METHODS[0],
        n_init: int | str = "auto",
        max_iter: int = defaults.MAX_ITER,
        tol: float | None = None,
        random_state: RandomSeed = None,
        batch_size: int = defaults.BATCH_SIZE,
        feature_dim: Hashable = None,
        verbose: int = 0,
        compute_labels: bool = True,
        max_no_improvement: int | None = 10,
        init_size: int | None = None,
        reassignment_ratio: float = 0.01,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.batch_size = batch_size
        self.feature_dim = feature_dim
        self.verbose = verbose
        self.compute_labels = compute_labels
        self.max_no_improvement = max_no_improvement
        self.init_size = init_size
        self.reassignment_ratio = reassignment_ratio

    @property
    def inertia_(self) -> float:
        """scikit-learn's name for the objective."""
        return self.objective_

    def _build_method(self) -> ClusteringMethod:
        return minibatch.MiniBatchKMeansMethod()

    def _get_fitted_parameters(self) -> ModelParameters:
        return CentreParameters(self._get_centres())


class MiniBatchFuzzyCMeans(_MiniBatchClusterer, FuzzyCMeans):
    """Fuzzy c-Means that moves its centres after every batch.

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
        The maximum number of rounds of batches.
    tol : float, optional
        The relative decrease in the objective over a round at which to stop (1e-3).
    random_state : int, RandomState or None, default None
        The seed.
    algorithm : {"auto", "sample", "exact"}, default "auto"
        "sample" searches less for the start. The batches are the same for all three.
    batch_size : int, default 1024
        The samples in a batch. `fit` draws each batch from all of the data.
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
    mass_ : ndarray of shape (n_clusters,)
        The weight that each centre has accumulated, which damps its updates in `partial_fit`.

    Examples
    --------
    >>> import numpy as np
    >>> from urbanchunks import MiniBatchFuzzyCMeans
    >>> X = np.array([[0, 0], [0, 1], [1, 0], [9, 9], [9, 8], [8, 9]])
    >>> model = MiniBatchFuzzyCMeans(2, random_state=0).partial_fit(X).partial_fit(X + 0.1)
    >>> model.predict([[1, 1], [8, 8]]).tolist()
    [0, 1]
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
        batch_size: int = defaults.BATCH_SIZE,
        feature_dim: Hashable = None,
    ) -> None:
        super().__init__(
            n_clusters,
            m=m,
            init=init,
            n_init=n_init,
            max_iter=max_iter,
            tol=tol,
            random_state=random_state,
            algorithm=algorithm,
            feature_dim=feature_dim,
        )
        self.batch_size = batch_size

    def _build_method(self) -> ClusteringMethod:
        return minibatch.MiniBatchFcmMethod()
