"""Applies the preprocessing steps that turn a table's numbers into features."""

import numpy as np

from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.io.nodata import COMMON_NODATA_VALUES, NODATA_MAGNITUDE_THRESHOLD


def apply_preprocessing(preprocessing: Preprocessing, values: np.ndarray) -> np.ndarray:
    """Turn (rows, columns) floats into features, in place. A missing value becomes NaN."""
    mask_nodata_values(preprocessing, values)
    transform_values(preprocessing, values)
    if preprocessing.lower_bounds:
        np.clip(values, preprocessing.lower_bounds, preprocessing.upper_bounds, out=values)
    if preprocessing.missing_policy == "fill" and (missing_mask := np.isnan(values)).any():
        missing_mask &= (2 * missing_mask.sum(axis=1) <= len(preprocessing.columns))[:, None]
        np.copyto(values, np.array(preprocessing.fill_values, values.dtype), where=missing_mask)
    return values


@np.errstate(over="ignore")
def mask_nodata_values(preprocessing: Preprocessing, values: np.ndarray) -> None:
    """Replace nodata values and infinities in `values` with NaN, in place."""
    if preprocessing.grouping:  # an aggregate that equals a nodata value is valid
        return
    for nodata_value in preprocessing.nodata_values:
        is_nodata = values == nodata_value
        if indicators := preprocessing.indicator_names:
            is_nodata &= [name not in indicators for name in preprocessing.columns]
        values[is_nodata] = np.nan
    if preprocessing.is_identity or not len(values):
        return
    limit = (
        NODATA_MAGNITUDE_THRESHOLD
        if preprocessing.uses_default_nodata
        else np.finfo(values.dtype).max
    )
    lowest, highest = np.fmin.reduce(values), np.fmax.reduce(values)
    for j in np.flatnonzero((lowest < -limit) | (highest > limit)):
        values[np.abs(values[:, j]) > limit, j] = np.nan
    for j in (
        np.flatnonzero(lowest <= max(COMMON_NODATA_VALUES))
        if preprocessing.uses_default_nodata
        else ()
    ):
        nodata_values = set(COMMON_NODATA_VALUES).difference(
            preprocessing.nodata_exceptions.get(preprocessing.columns[j], ())
        )
        values[np.isin(values[:, j], np.array(list(nodata_values), values.dtype)), j] = np.nan


def transform_values(preprocessing: Preprocessing, values: np.ndarray) -> None:
    """Take logarithms, and then divide each row by its norm."""
    logs = set(preprocessing.log_columns)
    for j in (j for j, name in enumerate(preprocessing.columns) if name in logs):
        values[:, j] = np.copysign(np.log1p(np.abs(values[:, j])), values[:, j])
    if preprocessing.normalise:
        present = ~np.isnan(values)
        terms = (
            np.square(values, dtype=float)
            if preprocessing.normalise == "length"
            else np.abs(values)
        )
        mean = terms.sum(axis=1, where=present) / np.maximum(present.sum(axis=1), 1)
        size = (
            np.sqrt(mean * len(preprocessing.columns))
            if preprocessing.normalise == "length"
            else mean
        )
        values /= np.where(size > 0, size, 1)[:, None]
