"""Finds the few extreme values that would take over a column's standard deviation."""

import math
from typing import NamedTuple

import numpy as np

from urbanchunks.tables.profiling import ColumnQuantiles

# A column has at most one outlier in this many rows, and this many in all. More are a group.
_ROWS_PER_OUTLIER, _MAX_OUTLIER_COUNT = 100, 10
_MIN_ROW_COUNT = 10  # fewer values do not show what is ordinary
_MIN_Z_SCORE = 10  # of an outlier, relative to the other values


class ClippedColumn(NamedTuple):
    """The range of a column without its outliers, and its standard deviation once clipped."""

    low: float | None  # None if there is no outlier on this side
    high: float | None
    standard_deviation: float


def find_outlier_columns(
    quantiles: ColumnQuantiles, extremes: np.ndarray, counts: np.ndarray, deviations: np.ndarray
) -> dict[int, ClippedColumn]:
    """Return the columns that have outliers, by index.

    An outlier has a larger squared deviation than all the ordinary values of its column together.
    `quantiles` may be those of a sample. The (2, columns) `extremes`, the `counts` of values and
    the standard `deviations` are those of all rows.
    """
    z_scores = np.abs(extremes - quantiles.get_quantiles(0.5)).max(axis=0) / deviations
    # The farthest of n outliers has about 1 / n of the column's variance, or more.
    is_candidate = z_scores**2 * 2 * _MAX_OUTLIER_COUNT > counts
    columns = {}
    for j in np.flatnonzero(is_candidate & (quantiles.valid_counts >= _MIN_ROW_COUNT)).tolist():
        values = quantiles.sorted_values[j, : quantiles.valid_counts[j]].astype(float)
        values[[0, -1]] = extremes[:, j]
        if column := _clip_column(values, int(counts[j])):
            columns[j] = column
    return columns


def _clip_column(values: np.ndarray, row_count: int) -> ClippedColumn | None:
    """Return the bounds that exclude the most outliers from sorted `values`, if it has any."""
    start, stop, median = 0, len(values), values[len(values) // 2]
    ordinary = values
    for _ in range(min(math.ceil(len(values) / _ROWS_PER_OUTLIER), _MAX_OUTLIER_COUNT)):
        is_lowest = median - values[start] > values[stop - 1] - median
        farthest = values[start if is_lowest else stop - 1]
        start, stop = start + is_lowest, stop - (not is_lowest)
        rest = values[start:stop]
        threshold = max(row_count, _MIN_Z_SCORE**2) * rest.var()
        # If the rest are constant, the rare values carry all the information.
        if rest[0] < rest[-1] and (farthest - rest.mean()) ** 2 > threshold:
            ordinary = rest
    low, high = ordinary[[0, -1]].tolist()
    if (low, high) == (values[0], values[-1]):
        return None
    return ClippedColumn(
        low if low > values[0] else None,
        high if high < values[-1] else None,
        float(values.clip(low, high).std()),
    )
