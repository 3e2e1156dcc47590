"""Gaussian mixtures, fitted by expectation-maximisation (EM)."""

import math
from dataclasses import dataclass, replace

import numpy as np

from urbanchunks.engine.clustering.init.kmeans_plusplus import kmeans_plusplus
from urbanchunks.engine.clustering.init.local_search import optimise_centres
from urbanchunks.engine.clustering.init.search import QUICK_COST_RATIO
from urbanchunks.engine.clustering.iteration import (
    ConvergenceCriterion,
    FitResult,
    IterationStep,
    run_iterations,
)
from urbanchunks.engine.clustering.methods.base import ClusteringMethod
from urbanchunks.engine.clustering.methods.mixture import (
    RELATIVE_VARIANCE_JITTER,
    MixtureParameters,
)
from urbanchunks.engine.clustering.options import FitOptions
from urbanchunks.engine.clustering.stages import FitContext
from urbanchunks.engine.clustering.weighted_sample import WeightedSample
from urbanchunks.engine.data.samples import Chunk
from urbanchunks.errors import UserError

# With more features, a full covariance needs more samples than most clusters have.
MAX_FULL_COVARIANCE_FEATURES = 32
# Added to each variance, in scaled units: scikit-learn's amount, unless the feature's own variance
# is so small that this fraction of it is less.
_DEFAULT_REGULARISATION = 1e-6
_MAX_RELATIVE_REGULARISATION = 1e-4
# Each start runs to the coarse tolerance on a subsample, and the best continues to the fine one.
_DEFAULT_N_INIT = 6
_COARSE_TOL = 1e-3
_COARSE_ITERATIONS = 40
_FINE_TOL = 1e-4
_FINE_ITERATIONS = 100
_MIN_SEARCH_ROWS = 16384
_SEARCH_ROWS_PER_CLUSTER = 200
_MIN_SAMPLES_PER_DIMENSION = 2  # with fewer, a covariance is nearly singular by chance
_KMEANS_TOL = 1e-3  # for a start, which EM will move anyway


class LogLikelihoodCriterion(ConvergenceCriterion[MixtureParameters]):
    """scikit-learn's criterion: the mean log-likelihood changed by less than `tol`."""

    previous_objective = math.inf

    def advance(self, step: IterationStep[MixtureParameters]) -> tuple[MixtureParameters, bool]:
        """Return `step.updated`, and whether the mean objective changed by less than `tol`."""
        mean = step.statistics.objective / step.statistics.weight_sums.sum()
        change = abs(self.previous_objective - mean)
        self.previous_objective = mean
        return step.updated, bool(change < self.tol)


class KlDivergenceCriterion(ConvergenceCriterion[MixtureParameters]):
    """Stops when an update's guaranteed gain is below `tol`, without a confirming pass."""

    def advance(self, step: IterationStep[MixtureParameters]) -> tuple[MixtureParameters, bool]:
        """Return the standard update. It gains at least its KL divergence from the last mixture."""
        old = step.current
        new = step.updated
        precision_cholesky = old.compute_precision_cholesky()
        shift = new.centres - old.centres
        if old.has_full_covariance:
            ratios = precision_cholesky @ new.covariances @ precision_cholesky.transpose(0, 2, 1)
            spread = np.einsum("kff->k", ratios) - np.linalg.slogdet(ratios)[1]
            shift = np.einsum("kfg,kg->kf", precision_cholesky, shift)
        else:
            ratios = new.covariances / old.covariances
            spread = (ratios - np.log(ratios)).sum(axis=1)
            shift = shift * precision_cholesky
        divergences = (spread - shift.shape[1] + (shift**2).sum(axis=1)) / 2
        gain = (new.weights * (divergences + np.log(new.weights / old.weights))).sum()
        return new, bool(gain < self.tol)


@dataclass(frozen=True)
class GmmMethod(ClusteringMethod):
    """EM from K-Means: several starts on a sample, and then refinement."""

    name = "gmm"
    title = "Gaussian mixture"
    parameters_class = MixtureParameters
    has_memberships = True

    has_full_covariance: bool | None = None  # default: up to MAX_FULL_COVARIANCE_FEATURES
    regularisation: float | None = None  # in scaled units
    # Initial values, in scaled units, that override those estimated from the samples.
    initial_weights: np.ndarray | None = None
    initial_covariances: np.ndarray | None = None

    def get_default_tol(self, algorithm: str) -> float:
        """Return scikit-learn's tolerance."""
        return 1e-3

    def make_criterion(self, tol: float, n_features: int) -> KlDivergenceCriterion:
        """Return the criterion that needs no confirming pass."""
        return KlDivergenceCriterion(_scale_tol_by_feature_count(tol, n_features))

    def estimate_parameter_bytes(self, k: int, n_features: int) -> int:
        """Return the size of the means and covariances."""
        return super().estimate_parameter_bytes(k, n_features) + 8 * k * n_features * (
            n_features if self._uses_full_covariance(n_features) else 1
        )

    def list_notes(
        self, fit_result: FitResult[MixtureParameters], options: FitOptions
    ) -> list[str]:
        """Return a note if the covariances are diagonal."""
        message = (
            "The covariances are diagonal, since there are over "
            f"{MAX_FULL_COVARIANCE_FEATURES} features."
        )
        return [] if fit_result.parameters.has_full_covariance else [message]

    def fit(self, context: FitContext) -> FitResult[MixtureParameters]:
        """Fit the mixture."""
        user_centres = context.get_user_centres()
        sample = context.sampler.coreset.sample
        if context.options.algorithm == "exact":
            centres = (
                context.centre_search.find_kmeans_centres(QUICK_COST_RATIO)
                if user_centres is None
                else user_centres
            )
            return context.run_iterations(
                self._initialise_mixture(sample, centres), LogLikelihoodCriterion(context.tol)
            )
        initial_parameters = (
            self._run_multistart(context)
            if user_centres is None
            else self._initialise_mixture(sample, user_centres)
        )
        if not context.sampler.coreset.is_full_data:
            initial_parameters = _run_em(
                sample, initial_parameters, _FINE_TOL, _FINE_ITERATIONS
            ).parameters
        return context.refine_parameters(
            initial_parameters,
            lambda tol: self.make_criterion(tol, context.samples.n_features),
        )

    def _uses_full_covariance(self, n_features: int) -> bool:
        return (
            n_features <= MAX_FULL_COVARIANCE_FEATURES
            if self.has_full_covariance is None
            else self.has_full_covariance
        )

    def _run_multistart(self, context: FitContext) -> MixtureParameters:
        """Return the highest-likelihood result of several starts, stopping when two agree."""
        k = context.options.k
        sample = context.sampler.coreset.sample
        results = list[FitResult[MixtureParameters]]()
        subsample = sample.subsample(max(_MIN_SEARCH_ROWS, _SEARCH_ROWS_PER_CLUSTER * k))
        agreement_tol = _COARSE_TOL / 10 * subsample.weights.sum()
        for start_index in range(context.options.n_init or _DEFAULT_N_INIT):
            centres = (
                kmeans_plusplus(subsample, k, context.rng)
                if start_index
                else context.centre_search.find_kmeans_centres(QUICK_COST_RATIO)
            )
            if len(centres) < k:
                break
            # The best K-Means is not always the best start, so other starts are less converged.
            centres = (
                optimise_centres(subsample, centres, 1, _KMEANS_TOL).centres
                if start_index % 2
                else centres
            )
            end = _run_em(
                subsample,
                self._initialise_mixture(subsample, centres),
                _COARSE_TOL,
                _COARSE_ITERATIONS,
            )
            if results and _count_degenerate_components(
                subsample, end.parameters
            ) > _count_degenerate_components(subsample, results[0].parameters):
                continue
            results = sorted([*results, end], key=lambda end: end.objective)
            if (
                not context.options.n_init
                and start_index
                and results[1].objective - results[0].objective < agreement_tol
            ):
                break
        return _run_em(subsample, results[0].parameters, _FINE_TOL, _FINE_ITERATIONS).parameters

    def _initialise_mixture(self, sample: WeightedSample, centres: np.ndarray) -> MixtureParameters:
        """Return Gaussians at `centres`, each with the weight and spread of its nearest points."""
        (k, d), samples = centres.shape, sample.as_single_chunk
        factors = samples.scale_factors
        weights = sample.weights.astype(float)
        statistics = sample.make_assigner(centres)(
            sample.values, weights, sums="describe"
        ).statistics
        means = (centres - centres[0]) * factors
        mean = (statistics.weight_sums @ means + statistics.offset_sums.sum(axis=0)) / weights.sum()
        deviations = means - mean
        variances = (
            statistics.squared_offset_sums
            + deviations
            * (2 * statistics.offset_sums + statistics.weight_sums[:, None] * deviations)
        ).sum(0)
        variances = np.where(np.ptp(sample.values, axis=0) > 0, variances / weights.sum(), np.inf)
        ridge = (
            np.minimum(_DEFAULT_REGULARISATION, _MAX_RELATIVE_REGULARISATION * variances)
            if self.regularisation is None
            else self.regularisation
        )
        # An E step with vanishing variances assigns each point entirely to its nearest centre.
        min_covariances = np.tile(
            RELATIVE_VARIANCE_JITTER * (statistics.objective / weights.sum() or 1) / factors**2,
            (k, 1),
        )
        min_covariances = (
            min_covariances[..., None] * np.eye(d)
            if self._uses_full_covariance(d)
            else min_covariances
        )
        hard_mixture = MixtureParameters(
            centres, np.full(k, 1 / k), min_covariances, ridge / factors**2
        )
        estimated = hard_mixture.update(
            hard_mixture.make_statistics_kernel(samples)(Chunk(0, sample.values, weights)), samples
        )
        return self._apply_initial_overrides(replace(estimated, centres=centres), factors)

    def _apply_initial_overrides(
        self, mixture: MixtureParameters, factors: np.ndarray
    ) -> MixtureParameters:
        scaled = mixture.rescale_features(factors)
        scaled = replace(
            scaled,
            weights=_override_initial("weights", scaled.weights, self.initial_weights),
            covariances=_override_initial(
                "precisions", scaled.covariances, self.initial_covariances
            ),
        )
        try:
            scaled.validate()
        except ValueError as error:
            raise UserError(f"Cannot start the mixture: {error}.") from None
        return replace(scaled.rescale_features(1 / factors), centres=mixture.centres)


def _override_initial(
    description: str, default: np.ndarray, override: np.ndarray | None
) -> np.ndarray:
    """Return `override`, which must have the shape of `default`, or `default` if it is None."""
    if override is None:
        return default
    if override.shape != default.shape:
        raise UserError(
            f"The initial {description} must have shape {default.shape}, got {override.shape}."
        )
    return override


def _count_degenerate_components(sample: WeightedSample, mixture: MixtureParameters) -> int:
    """Count the components with too few points for a covariance, whose likelihood is spurious."""
    assign = mixture.make_assigner(sample.values.dtype, sample.scale)
    sizes = np.bincount(assign(sample.values, labels=True).labels, minlength=mixture.k)
    dimension_count = 1 + (sample.values.shape[1] if mixture.has_full_covariance else 1)
    return int(np.count_nonzero(sizes < _MIN_SAMPLES_PER_DIMENSION * dimension_count))


def _scale_tol_by_feature_count(tol: float, n_features: int) -> float:
    """Scale `tol` up for many features, since the log-likelihood is a sum over features."""
    return tol * max(1.0, n_features / MAX_FULL_COVARIANCE_FEATURES)


def _run_em(
    sample: WeightedSample, initial_parameters: MixtureParameters, tol: float, max_iter: int
) -> FitResult[MixtureParameters]:
    return run_iterations(
        sample.as_single_chunk,
        initial_parameters,
        LogLikelihoodCriterion(_scale_tol_by_feature_count(tol, sample.values.shape[1])),
        max_iter,
    )
