"""Fits the preprocessing steps that depend on the columns' values."""

import logging
from dataclasses import replace

import numpy as np

from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.errors import UserError
from urbanchunks.io.feature_scaling import compute_layer_scale
from urbanchunks.io.nodata import is_nodata_code
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.tables import profiling
from urbanchunks.tables.outliers import find_outlier_columns
from urbanchunks.tables.preprocessing import mask_nodata_values, transform_values
from urbanchunks.tables.profiling import ColumnQuantiles, TableProfile


def fit_preprocessing(
    preprocessing: Preprocessing,
    profile: TableProfile,
    required_columns: set[str],
    *,
    is_robust: bool,
) -> tuple[Preprocessing, ColumnQuantiles]:
    """Return the completed steps and the features' quantiles. Modifies `profile` in place."""
    if not preprocessing.grouping:
        preprocessing = profiling.resolve_sentinel_values(profile, preprocessing)
    if preprocessing.missing_policy != "skip":
        preprocessing = profiling.drop_sparse_columns(profile, preprocessing, required_columns)
    quantiles = check_sentinel_values(preprocessing, profile, is_prediction=False)
    if preprocessing.changes_values:
        transform_values(preprocessing, profile.sample)
        quantiles = ColumnQuantiles(profile.sample)
    _check_no_empty_column(preprocessing, quantiles)
    if is_robust:
        lows, highs = (tuple(fence.tolist()) for fence in quantiles.compute_fences())
        preprocessing = replace(preprocessing, lower_bounds=lows, upper_bounds=highs)
        log_note(quantiles.format_clipping_note(preprocessing.columns))
    if preprocessing.missing_policy != "skip":
        preprocessing = replace(
            preprocessing,
            fill_values=tuple(quantiles.get_quantiles(0.5).tolist()),
            has_incomplete_rows=bool(profile.missing_counts.any()),
        )
    return preprocessing, quantiles


def bound_outliers(
    preprocessing: Preprocessing,
    profile: TableProfile,
    quantiles: ColumnQuantiles,
    scale_factors: list[float],
    excluded_indices: set[int],
) -> tuple[Preprocessing, list[float]]:
    """Return the steps with bounds for any outliers, and the standard scale within the bounds."""
    extremes = np.array([profile.minima, profile.maxima], float)
    transform_values(preprocessing, extremes)
    counts, factors = profile.row_count - profile.missing_counts, list(scale_factors)
    bounds = {}
    for j, column in find_outlier_columns(
        quantiles, extremes, counts, 1 / np.array(factors)
    ).items():
        if j not in excluded_indices:
            bounds[preprocessing.columns[j]] = column.low, column.high
            factors[j] = 1 / column.standard_deviation
    return replace(preprocessing, outlier_bounds=bounds), factors


def weigh_indicators(
    scale_factors: list[float], deviations: np.ndarray, indicator_indices: list[list[int]]
) -> list[float]:
    """Give the indicators of each category column one factor, for a total variance of 1."""
    factors = np.array(scale_factors)
    for indices in indicator_indices:
        # A constant feature has the placeholder deviation 1.
        actual = np.where(deviations[indices] != 1, deviations[indices], 0)
        factors[indices] = compute_layer_scale([1.0], actual.tolist(), is_categorical=True)
    return list(factors.tolist())


def check_sentinel_values(
    preprocessing: Preprocessing, profile: TableProfile, *, is_prediction: bool
) -> ColumnQuantiles:
    """Mask the sample's nodata values, report any undeclared one, and return its quantiles."""
    mask_nodata_values(preprocessing, profile.sample)
    _add_unsampled_codes(profile)
    quantiles = ColumnQuantiles(profile.sample)
    if preprocessing.uses_default_nodata and not preprocessing.grouping:
        is_error = preprocessing.nodata is None and not is_prediction
        if message := quantiles.describe_suspected_sentinel(
            preprocessing.columns, "nodata" if is_error else "gaps"
        ):
            if is_error:
                raise UserError(message)
            log_note(message, logging.WARNING)
    return quantiles


def _add_unsampled_codes(profile: TableProfile) -> None:
    """Put in the sample each minimum or maximum that may be a nodata code, however rare."""
    if len(profile.sample) >= profile.row_count:
        return
    for row_index, extremes in (0, profile.minima), (-1, profile.maxima):
        for j, value in enumerate(extremes):
            if is_nodata_code(value) and value not in profile.sample[:, j]:
                profile.sample[row_index, j] = value


def _check_no_empty_column(preprocessing: Preprocessing, quantiles: ColumnQuantiles) -> None:
    if not quantiles.valid_counts.all():
        name = preprocessing.columns[int(quantiles.valid_counts.argmin())]
        raise UserError(
            t"There are no valid samples, since the column {name!r} is empty, or nearly. "
            t"Leave it out with {Option('exclude')}."
        )
