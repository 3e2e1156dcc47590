"""Tests whether a row summarises other rows, by arithmetic.

A total exceeds each of its terms, whereas the rates and medians beside it lie among theirs. So a
row is a total if it equals the sum in most of the columns where it exceeds every term.
"""

import re
from dataclasses import dataclass

import numpy as np

from urbanchunks.io.nodata import COMMON_NODATA_VALUES

MAX_COLUMN_COUNT = 64  # the other columns add no evidence
_HEAD_ROW_COUNT = 4096  # the rows that give the medians
MIN_TERM_COUNT = 3
_RELATIVE_TOLERANCE = 1e-3
_MAX_DECIMAL_PLACES = 6
# A published total includes its suppressed cells, each of up to this multiple of the median.
_MAX_SUPPRESSED_RATIO = 3
# A label only proposes a statistic, which the row's values must confirm.
_LABEL_PATTERN = re.compile(
    r"(?i)((?P<sum>(\w+ ){0,2}(total[est]?|totaal|(ins)?gesamt\w*)( \w+){0,2}|sum(me)?|合[計计])"
    r"|(?P<mean>(\w+ ){0,2}(average|mean|mittelwert|durchschnitt|moyenne|promedio)( \w+){0,2})"
    r"|(?P<median>median)|(?P<minimum>min(imum)?)|(?P<maximum>max(imum)?)"
    r"|(?P<deviation>sd|std|st(d|andard)?\.? ?dev(iation|\.)?)):?"
)


def parse_summary_label(label: str) -> str | None:
    """Return the statistic that a row's label names, if any.

    >>> tuple(map(parse_summary_label, ["Grand total", "London average", "Soho"]))
    ('sum', 'mean', None)
    """
    match = _LABEL_PATTERN.fullmatch(label.strip())
    return next(name for name, text in match.groupdict().items() if text) if match else None


@dataclass(frozen=True)
class ColumnStatistics:
    """The statistics of each column over some rows, excluding missing values."""

    row_count: int
    value_counts: np.ndarray
    sums: np.ndarray
    minima: np.ndarray
    maxima: np.ndarray
    head: np.ndarray  # the first rows

    @classmethod
    @np.errstate(all="ignore")
    def from_values(cls, values: np.ndarray) -> ColumnStatistics:
        """Compute the statistics of a (rows, columns) array."""
        sums, value_counts = values.sum(axis=0), np.full(values.shape[1], len(values))
        if np.isnan(sums).any():
            sums, value_counts = np.nansum(values, axis=0), (values == values).sum(axis=0)
        minima, maxima = (extreme.reduce(values, initial=np.nan) for extreme in (np.fmin, np.fmax))
        return cls(len(values), value_counts, sums, minima, maxima, values[:_HEAD_ROW_COUNT])

    @np.errstate(all="ignore")
    def __add__(self, other: ColumnStatistics) -> ColumnStatistics:
        new_rows = other.head[: _HEAD_ROW_COUNT - len(self.head)]
        return ColumnStatistics(
            self.row_count + other.row_count,
            self.value_counts + other.value_counts,
            self.sums + other.sums,
            np.fmin(self.minima, other.minima),
            np.fmax(self.maxima, other.maxima),
            np.vstack([self.head, new_rows]) if len(new_rows) else self.head,
        )

    @np.errstate(all="ignore")
    def matches_statistic(self, row: np.ndarray, statistic: str) -> bool:
        """Return whether `row` has the `statistic` that its label names."""
        if statistic == "sum" and self._match_sums(row, allows_suppression=True).any():
            return True
        expected = {
            "median": self._compute_medians(),
            "deviation": np.ma.masked_invalid(self.head).std(axis=0, ddof=1).filled(np.nan),
            "minimum": self.minima,
            "maximum": self.maxima,
        }.get(statistic, self.sums / self.value_counts)  # a total of rates is their mean
        matches = np.abs(row - expected) <= compute_tolerances(row, 1)
        return bool(2 * matches.sum() > np.isfinite(row).sum())

    @np.errstate(all="ignore")
    def estimate_sum_chance(
        self, row: np.ndarray, resolutions: np.ndarray | float = 0, bases: np.ndarray | float = 0
    ) -> float:
        """Return the probability that `row` is so close to the sums by chance, or 1 if it is not.

        No agreement counts as closer than the rounding of `row`, or than half of `resolutions`.
        Each value may have been rounded to a multiple of its column's base.
        """
        matches = self._match_sums(row, bases)
        is_majority = 2 * matches.sum() > self._find_exceeded_columns(row).sum()
        if not is_majority:
            return 1.0
        min_errors = np.fmax(compute_rounding_errors(row), resolutions / 2)
        return float(
            (np.maximum(np.abs(row - self.sums), min_errors) / np.abs(row))[matches].prod()
        )

    @np.errstate(all="ignore")
    def matches_suppressed_sums(self, row: np.ndarray) -> bool:
        """Return whether missing cells explain every difference between `row` and the sums."""
        is_exceeded = self._find_exceeded_columns(row)
        counts = self.value_counts[is_exceeded]
        if len(counts) < 2 or not 2 * MIN_TERM_COUNT < counts.min() < self.row_count:
            return False
        return bool(self._match_sums(row, allows_suppression=True)[is_exceeded].all())

    def _find_exceeded_columns(self, row: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(row) > np.maximum(self.maxima, -self.minima))

    def _match_sums(
        self, row: np.ndarray, bases: np.ndarray | float = 0, *, allows_suppression: bool = False
    ) -> np.ndarray:
        tolerances = np.fmax(
            compute_tolerances(row, self.value_counts), bases / 2 * np.sqrt(self.value_counts)
        )
        upper_bounds = self.sums + tolerances
        if allows_suppression and (missing_counts := self.row_count - self.value_counts).any():
            medians = np.fmax(self._compute_medians(), 0)
            upper_bounds += _MAX_SUPPRESSED_RATIO * missing_counts * medians
        matches = (self.sums - tolerances <= row) & (row <= upper_bounds)
        return np.asarray(matches & self._find_exceeded_columns(row))

    def _compute_medians(self) -> np.ndarray:
        return np.asarray(np.ma.median(np.ma.masked_invalid(self.head), axis=0).filled(np.nan))


def compute_rounding_errors(row: np.ndarray) -> np.ndarray:
    """Return half a unit in the last decimal place of each value."""
    places = sum(row.round(count) != row for count in range(_MAX_DECIMAL_PLACES))
    return np.asarray(0.5 * 0.1**places)


def compute_tolerances(row: np.ndarray, term_counts: np.ndarray | int) -> np.ndarray:
    rounding_errors = compute_rounding_errors(row) * np.sqrt(term_counts)
    return np.asarray(np.maximum(_RELATIVE_TOLERANCE * np.abs(row), rounding_errors))


def mask_nodata(values: np.ndarray, nodata: float | str | None) -> np.ndarray:
    """Return the columns of `values` that count as evidence, with NaN for nodata values."""
    values = values[:, :MAX_COLUMN_COUNT]
    if np.fmin.reduce(values, None, initial=0) <= max(COMMON_NODATA_VALUES):
        values = np.where(np.isin(values, COMMON_NODATA_VALUES), np.nan, values)
    return np.where(values == nodata, np.nan, values) if isinstance(nodata, float) else values
