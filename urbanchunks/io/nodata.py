"""Detection of nodata values that a file does not declare, in columns and rasters alike."""

import re
from collections.abc import Iterator

import numpy as np

# These are missing unless the user says otherwise: those of rasters, and of the US census.
RASTER_NODATA_VALUES = (-9999.0, -32767.0, -32768.0, -99999.0, -999999.0, -9999999.0)
COMMON_NODATA_VALUES = (
    *RASTER_NODATA_VALUES,
    *(-111111111.0 * digit for digit in (2, 3, 5, 6, 8, 9)),
)
NODATA_MAGNITUDE_THRESHOLD = 1e30  # values of larger magnitude are also nodata
MIN_DISTINCT_COUNT = 5  # fewer distinct values are categories, whose spread means nothing

# A run of nines, the limit of an integer type, perhaps scaled, or a huge power of ten.
_CODE_PATTERN = re.compile(
    r"-?(9{2,}(\.9+)?|255|65535?(\.5)?|655\.35|3276\.?[78]|327\.6[78]|1e\+\d\d"
    r"|214748364[78]|429496729[56])"
)
_MIN_REPEAT_COUNT = 3
_MIN_UNUSUAL_CODE = 999  # 99 and 255 are often real
_MAX_SCREENING_COUNT = 4096  # of values, to avoid sorting all of those that have no gap
_CERTAIN_GAP_RATIO = 10  # of the gap to the range of the other values


def to_shortest_number(value: np.floating) -> float:
    """Return the number with the fewest digits that identifies `value`: an int if possible."""
    return int(value) if abs(value) < 1e10 and value.is_integer() else float(str(value))


def is_nodata_code(value: np.floating) -> bool:
    """Return whether `value` is a conventional code for missing data, such as -999 or 65535."""
    return bool(_CODE_PATTERN.fullmatch(str(to_shortest_number(value))))


def iter_isolated_codes(
    variables: np.ndarray, min_count: int = 1
) -> Iterator[tuple[int, np.floating]]:
    """Yield (index, value) for each variable whose minimum or maximum is probably nodata.

    Such a value is a conventional code or a negative integer, and a gap separates it from the other
    values. Real zeros, top-coded values and saturated pixels have no such gap.

    `variables` is (variable, sample), with NaN for missing values. Except for a negative code, a
    value that occurs fewer than `min_count` times is ignored.
    """
    if not variables.size:
        return
    extremes = zip(np.fmin.reduce(variables, 1), np.fmax.reduce(variables, 1), strict=True)
    for index, (minimum, maximum) in enumerate(extremes):
        for value in (minimum, maximum) if minimum < maximum else ():
            is_negative_integer = value == minimum < 0 and value.is_integer()
            if (is_negative_integer or is_nodata_code(value)) and _is_isolated(
                value, variables[index], min_count
            ):
                yield index, value


def _is_isolated(extreme: np.floating, values: np.ndarray, min_count: int) -> bool:
    count, is_code = int(np.count_nonzero(values == extreme)), is_nodata_code(extreme)
    if is_code and extreme < 0:
        count = max(count, min_count, _MIN_REPEAT_COUNT)  # a single -999 is suspect
    if count < max(min_count, 1 if is_code else _MIN_REPEAT_COUNT):
        return False
    others = values[np.abs(values - extreme) > 0]
    for sample in (others[:: 1 + len(others) // _MAX_SCREENING_COUNT], others):
        distances = np.unique(np.abs(sample.astype(float) - float(extreme)))
        gap, spread = distances[0], distances[-1] - distances[0]
        if is_code and gap > _CERTAIN_GAP_RATIO * spread > 0:
            continue
        # For a value that is implausible as data, a gap as wide as half of the others suffices.
        if extreme >= _MIN_UNUSUAL_CODE or extreme < 0 <= sample.min():
            spread = np.median(distances) - gap
        if count < _MIN_REPEAT_COUNT or len(distances) < MIN_DISTINCT_COUNT or gap <= spread:
            return False
    return True
