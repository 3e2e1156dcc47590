"""The entry point of every fit: sample, select k, run the method and order its clusters."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from urbanchunks.engine.clustering.diagnostics import Diagnostic, diagnose_fit, diagnose_k_selection
from urbanchunks.engine.clustering.incomplete.refinement import refine_on_observed_values
from urbanchunks.engine.clustering.iteration import FitResult
from urbanchunks.engine.clustering.methods.base import ClusteringMethod
from urbanchunks.engine.clustering.options import FitOptions
from urbanchunks.engine.clustering.parameters import ModelParameters
from urbanchunks.engine.clustering.sampler import Sampler
from urbanchunks.engine.clustering.selection import KRange
from urbanchunks.engine.clustering.stages import FitContext, IterationRecord
from urbanchunks.engine.clustering.value_range import check_value_range
from urbanchunks.engine.data.samples import Samples
from urbanchunks.errors import UserError

type Initialiser = Callable[[Sampler, FitOptions], np.ndarray | None]


@dataclass(frozen=True)
class FitSummary:
    """The result of `fit_model`."""

    fit_result: FitResult[ModelParameters]
    k_scores: dict[int, float] | None  # the Calinski-Harabasz index by k, if k was selected
    pass_count: int  # over all samples, including those that sampling made
    diagnostics: tuple[Diagnostic, ...]


def fit_model(
    method: ClusteringMethod,
    samples: Samples,
    options: FitOptions,
    *,
    k_range: KRange | None = None,
    initialiser: Initialiser | None = None,
    scratch_location: str | None = None,
    callback: Callable[[IterationRecord], None] = lambda _: None,
    resume_record: IterationRecord | None = None,
) -> FitSummary:
    """Fit `method` to `samples`.

    Parameters
    ----------
    k_range : KRange, optional
        The values to select k from. `options.k` must be the largest of them.
    initialiser : callable, optional
        Called once k is selected. Its (k, n_features) result replaces `options.init`.
    scratch_location : str, optional
        A directory that workers can read, for a sketch of wide samples.
    callback : callable, optional
        Receives the record of each iteration.
    resume_record : IterationRecord, optional
        The last record of an interrupted `exact` fit.
    """
    sampler = Sampler(method.transform_samples(samples), options.k, options.seed, scratch_location)
    k_scores = None
    diagnostics = []
    if k_range:
        selection = k_range.select_k(sampler)
        options = replace(options, k=selection.k)
        k_scores = selection.scores
        diagnostics.append(diagnose_k_selection(selection))
    if initialiser:
        options = replace(options, init=initialiser(sampler, options))
    fit_result = fit_with_sampler(
        method, sampler, options, callback=callback, resume_record=resume_record
    )
    diagnostics.extend(diagnose_fit(method, options, fit_result))
    return FitSummary(fit_result, k_scores, sampler.pass_count, tuple(diagnostics))


def fit_with_sampler(
    method: ClusteringMethod,
    sampler: Sampler,
    options: FitOptions,
    *,
    callback: Callable[[IterationRecord], None] = lambda _: None,
    resume_record: IterationRecord | None = None,
) -> FitResult[ModelParameters]:
    """Fit the sampler's data. `resume_record` is the last record of an interrupted `exact` fit."""
    samples = sampler.samples
    if options.init is not None and options.init.shape[1] != samples.n_features:
        raise UserError(
            f"The initial centres have {options.init.shape[1]} features, "
            f"but the samples have {samples.n_features}."
        )
    tol = method.get_default_tol(options.algorithm) if options.tol is None else options.tol
    context = FitContext(sampler, options, tol, callback, resume_record)
    fit_result = method.fit(context)
    if incomplete_samples := samples.incomplete_samples:
        fit_result = refine_on_observed_values(method, context, incomplete_samples, fit_result)
    check_value_range(fit_result.centres, samples.scale_factors, samples.dtype)
    if options.init is not None:
        return fit_result
    scaled = fit_result.centres * samples.scale_factors
    order = np.lexsort([*scaled.T[::-1], scaled.mean(axis=1)])
    labeller = fit_result.labeller and fit_result.labeller.reorder_clusters(order)
    return replace(
        fit_result, parameters=fit_result.parameters.reorder_clusters(order), labeller=labeller
    )
