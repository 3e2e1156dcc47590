"""Base classes of the estimators: input validation, fitting and prediction."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from numbers import Integral
from operator import attrgetter
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import validate_data

from urbanchunks.engine.clustering.fit import FitSummary, fit_model
from urbanchunks.engine.clustering.iteration import FitResult
from urbanchunks.engine.clustering.methods.base import ClusteringMethod
from urbanchunks.engine.clustering.options import FitOptions
from urbanchunks.engine.clustering.parameters import ModelParameters
from urbanchunks.engine.clustering.passes import reduce_statistics
from urbanchunks.engine.clustering.sampler import Sampler
from urbanchunks.engine.clustering.selection import KRange
from urbanchunks.engine.clustering.sketch.bounds import BoundedLabeller
from urbanchunks.engine.data.adapters import EstimatorInput, adapt_input, cast_arrow_table_to_float
from urbanchunks.engine.data.array_types import (
    LAZY_TYPES,
    XARRAY_TYPES,
    OutputArray,
    get_array_type,
)
from urbanchunks.engine.data.samples import ReaderSamples, Samples
from urbanchunks.engine.estimators.option_names import format_for_estimator, translate_option_names
from urbanchunks.engine.estimators.outputs import (
    PerSampleOutput,
    compute_labels_and_objective,
    make_label_output,
)
from urbanchunks.engine.kernels.assigner import ClusterStatistics, StatisticsMode
from urbanchunks.engine.runtime.resources import Resources
from urbanchunks.engine.runtime.scheduling import get_active_client
from urbanchunks.engine.storage.chunk_cache import use_chunk_cache
from urbanchunks.errors import UserError
from urbanchunks.messages import Option
from urbanchunks.validation import validate_choice

# Not a union, which would import the optional array libraries.
type InputArray = Any  # numpy, a data frame, scipy sparse, dask, zarr, xarray or nested lists
type Init = Any  # a name in INIT_METHODS, an array-like of centres, or a callable
type RandomSeed = int | np.random.RandomState | None

DEFAULT_N_CLUSTERS = 8  # scikit-learn's default
INIT_METHODS = ("k-means++", "k-means||", "random")
_TASK_CHUNK_COPIES = 4  # downloaded, decompressed, widened, and the per-sample outputs
_WARNING_CATEGORIES = {"ambiguous_k": UserWarning, "collapsed": ConvergenceWarning}


class Clusterer(ClusterMixin, BaseEstimator, ABC):
    """A method with scikit-learn's interface. A sample with a NaN or an infinity is skipped.

    Fitted attributes are in the input's units. A scaled store is read unscaled, so parameters are
    rescaled on their way in and out.
    """

    n_clusters: int | str
    init: Init
    n_init: int | str
    max_iter: int
    tol: float | None
    random_state: RandomSeed
    algorithm: str
    feature_dim: Hashable
    cluster_centers_: np.ndarray

    @translate_option_names
    def fit(self, X: InputArray, y: object = None, sample_weight: InputArray = None) -> Self:
        """Fit the clusters, and label `X`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features), or an xarray grid or cube
            numpy, pandas, polars, pyarrow, scipy sparse, dask, zarr or xarray.
        y : ignored
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each sample.

        Returns
        -------
        self
        """
        method = self._build_method()
        options = self._build_fit_options()
        data = self._prepare_input(X, sample_weight, k=options.k)
        k_range = KRange.parse(self._get_k_and_init()[0])
        with _cache_stored_chunks(data.samples):
            summary = fit_model(
                method,
                data.samples,
                options,
                k_range=k_range,
                initialiser=self._get_initial_centres,
            )
            self._apply_fit_summary(summary, data)
        return self

    def _apply_fit_summary(self, summary: FitSummary, data: EstimatorInput) -> None:
        for diagnostic in summary.diagnostics:
            if category := _WARNING_CATEGORIES.get(diagnostic.kind):
                warnings.warn(format_for_estimator(diagnostic.message), category, stacklevel=4)
        if summary.k_scores is not None:
            self.k_scores_ = summary.k_scores
        fit_result = summary.fit_result
        self.n_clusters_ = fit_result.parameters.k
        self.n_iter_ = fit_result.iteration_count
        self.converged_ = fit_result.is_converged
        in_input_units = fit_result.parameters.rescale_features(data.samples.scale_factors)
        is_float32 = data.array.dtype.type is np.float32
        self._set_centres(in_input_units.centres, np.float32 if is_float32 else np.float64)
        self._set_fitted_attributes(replace(fit_result, parameters=in_input_units))
        self._set_labels(data, fit_result.labeller)

    def predict(self, X: InputArray) -> OutputArray:
        """Label each sample.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features), or an xarray grid or cube

        Returns
        -------
        int32 array of shape (n_samples,), or of the grid
            -1 for a skipped sample. Lazy input gives a lazy result.
        """
        data = self._prepare_input(X)
        return make_label_output(self._build_assigner(data)).evaluate(data)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    @abstractmethod
    def _build_method(self) -> ClusteringMethod:
        """Return the clustering method specified by this estimator's parameters."""

    @abstractmethod
    def _get_fitted_parameters(self) -> ModelParameters:
        """Return the fitted attributes, which users may have changed, as parameters."""

    def _set_fitted_attributes(self, fit_result: FitResult[Any]) -> None:
        """Set the fitted attributes that are specific to the method."""

    def _set_centres(self, centres: np.ndarray, dtype: DTypeLike) -> None:
        self._float64_centres = centres
        self.cluster_centers_ = centres.astype(dtype)

    def _get_centres(self) -> np.ndarray:
        """Return `cluster_centers_` as float64, without its rounding unless the user changed it."""
        centres = np.asarray(self.cluster_centers_)
        unrounded = getattr(self, "_float64_centres", centres)
        is_unchanged = np.array_equal(unrounded.astype(centres.dtype), centres)
        return np.asarray(unrounded if is_unchanged else centres, float)

    def _set_labels(self, data: EstimatorInput, labeller: BoundedLabeller | None) -> None:
        self.labels_, self.objective_ = compute_labels_and_objective(
            data, self._build_assigner(data), len(self.cluster_centers_), labeller
        )

    def _get_k_and_init(self) -> tuple[Any, Init]:
        """Return the unvalidated `n_clusters` and `init` parameters."""
        return self.n_clusters, self.init

    def _build_fit_options(self, **overrides: Any) -> FitOptions:
        """Return the validated options, with the largest k that may be chosen."""
        (k, init), seed = self._get_k_and_init(), self.random_state
        if isinstance(init, str):
            validate_choice("init", init, INIT_METHODS)
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        centres = None if isinstance(init, str) or callable(init) else np.array(init, float)
        if (k_range := KRange.parse(k)) and centres is not None:
            raise UserError(t"{Option('n_clusters', k)} cannot be used with initial centres.")
        default_options: dict[str, Any] = {
            "algorithm": self.algorithm,
            "n_init": None if self.n_init == "auto" else self.n_init,
        }
        return FitOptions(
            k=k_range.max_k if k_range else k,
            init=centres,
            max_iter=self.max_iter,
            tol=self.tol,
            seed=int(seed),
            **default_options | overrides,
        )

    def _get_initial_centres(self, sampler: Sampler, options: FitOptions) -> np.ndarray | None:
        """Return the user's initial centres, if any, in the units of the samples as read."""
        init = self._get_k_and_init()[1]
        factors = sampler.samples.scale_factors
        if callable(init):
            values = sampler.coreset.sample.values
            state = check_random_state(options.seed % 2**32)
            centres = init(values * factors.astype(values.dtype), options.k, state)
            options = replace(options, init=np.array(centres, float))
        # `fit` rejects a shape mismatch.
        if options.init is None or options.init.shape[1] != len(factors):
            return options.init
        return np.asarray(options.init / factors)

    def _prepare_input(
        self, X: InputArray, weights: InputArray = None, *, k: int | None = None
    ) -> EstimatorInput:
        """Validate and adapt `X`: for a new fit if `k` is given, else against the last fit."""
        reset = k is not None
        if not (reset or hasattr(self, "cluster_centers_")):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        if isinstance(X, str | os.PathLike):
            raise UserError(
                "Estimators take arrays. For a store, pass urbanchunks.open_store(path)."
            )
        k = k or len(self.cluster_centers_)
        array_type = get_array_type(X)
        if array_type in XARRAY_TYPES:
            from urbanchunks.engine.data.xarray_adapter import adapt_xarray

            data = adapt_xarray(X, weights, k, self.feature_dim)
        elif array_type in LAZY_TYPES:
            data = adapt_input(X, weights, k)
        else:
            return adapt_input(self._validate_array(X, reset), weights, k)
        if client := get_active_client():
            from urbanchunks.engine.runtime.cluster_validation import check_python_versions

            check_python_versions(client)
        # scikit-learn records and checks the features' names and number on an empty array.
        empty_input: InputArray = np.empty((0, data.samples.n_features))
        if data.feature_names:
            import pandas as pd

            empty_input = pd.DataFrame(empty_input, columns=data.feature_names)
        validate_data(self, empty_input, reset=reset, ensure_min_samples=0)
        return data

    def _validate_array(self, X: InputArray, reset: bool) -> InputArray:
        """Return lists, data frames, numpy or sparse input as an array or a CSR matrix."""
        # scikit-learn's checks take longer than a small job, and such an array would pass them.
        is_float_matrix = type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind == "f"
        if is_float_matrix and not hasattr(self, "feature_names_in_"):
            if reset:
                self.n_features_in_ = X.shape[1]
            if X.shape[1] == getattr(self, "n_features_in_", None):
                return X
        if np.ma.isMaskedArray(X):
            X = np.ma.filled(X.astype(np.result_type(X.dtype, np.float32)), np.nan)
        elif get_array_type(X) == "arrow":
            X = cast_arrow_table_to_float(X)
        return validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)

    def _build_assigner(self, data: EstimatorInput) -> Any:
        samples = data.samples
        parameters = self._get_fitted_parameters()
        if samples.scale is not None:
            parameters = parameters.rescale_features(1 / samples.scale)
        return parameters.make_assigner(samples.dtype, samples.scale)

    def _compute_statistics(
        self, X: InputArray, sample_weight: InputArray, accumulation: StatisticsMode = "none"
    ) -> ClusterStatistics:
        data = self._prepare_input(X, sample_weight)
        return reduce_statistics(data.samples, self._build_assigner(data), "score", accumulation)


class SoftClusterer(Clusterer):
    """An estimator that gives each sample a membership in every cluster."""

    @property
    def classes_(self) -> np.ndarray:
        """The cluster index of each `predict_proba` column, required by dask-ml's wrappers."""
        return np.arange(len(self.cluster_centers_))

    def predict_proba(self, X: InputArray) -> OutputArray:
        """Return each sample's memberships.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features), or an xarray grid or cube

        Returns
        -------
        array of shape (n_samples, n_clusters), or (n_clusters, y, x)
            They add up to 1 for each sample, and are NaN for one that is skipped.
        """
        data = self._prepare_input(X)
        assign = partial(self._build_assigner(data), matrix="memberships")
        trailing_shape = (len(self.cluster_centers_),)
        return PerSampleOutput(
            "memberships", assign, attrgetter("matrix"), data.samples.dtype, trailing_shape
        ).evaluate(data)


def _cache_stored_chunks(samples: Samples) -> AbstractContextManager[None]:
    """Return a context in which a store's decoded chunks are cached where they are read.

    They may take a worker's spare memory, or half of this process's default budget.
    """
    if not (isinstance(samples, ReaderSamples) and samples.fast_path):
        return nullcontext()
    if client := get_active_client():
        from urbanchunks.engine.runtime.worker_sessions import WorkerSessions

        return WorkerSessions(client, _TASK_CHUNK_COPIES * samples.chunk_bytes, []).keep_open()
    return use_chunk_cache(Resources().compute_budget_bytes() // 2)
