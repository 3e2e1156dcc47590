"""Column statistics for preprocessing: missing values, sentinels, medians and outliers."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from urbanchunks.engine.limits import get_max_chunk_rows
from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.io.nodata import COMMON_NODATA_VALUES, iter_isolated_codes, to_shortest_number
from urbanchunks.io.stacked_matrix import StackedMatrix
from urbanchunks.messages import MessageLike, Option
from urbanchunks.notes import log_note
from urbanchunks.tables.preprocessing import mask_nodata_values

# Medians and quantiles come from at most this many cells and rows, spread evenly over the table.
MAX_SAMPLE_CELLS, MAX_SAMPLE_ROWS = 4_000_000, 500_000
_MIN_SENTINEL_FRACTION = 1e-3  # of rows; a rarer -9999 with other values below it is valid data
_TAIL_FRACTION = 0.025  # a larger fraction of rows in one tail is a separate group, not outliers
# Total variance over variance within the fences: outliers then contribute a fifth of the total.
_OUTLIER_VARIANCE_RATIO = 1.25
_VARIANCE_NOISE = 8  # times 1 / sqrt(rows): over five standard errors of a normal's variance
_MIN_ROWS_PER_OUTLIER = 20  # so that in a short table, no value is an outlier
_MAX_LISTED_COLUMNS = 5


@dataclass
class TableProfile:
    """Counts over all rows, and a sample of the rows as they were read."""

    row_count: int  # rows with at least one value
    missing_counts: np.ndarray  # in each column, including sentinels
    minima: np.ndarray  # in each column, excluding sentinels
    maxima: np.ndarray
    # How often each column has each of the common sentinels.
    sentinel_counts: Counter[tuple[int, float]]
    sample: np.ndarray


def profile_columns(
    matrix: StackedMatrix, preprocessing: Preprocessing, stage_runner: StageRunner
) -> TableProfile:
    """Compute the column counts and a row sample in one pass."""
    rows, width = matrix.shape
    count = min(rows, MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS // width)
    edges = np.arange(count + 1) * rows // count
    drawn = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    step = max(1, get_max_chunk_rows(width, matrix.dtype) // 4)
    stage_runner.executor.start_stage("Profile columns")
    tasks = [
        partial(
            _profile_row_range,
            near,
            run,
            preprocessing,
            drawn[slice(*np.searchsorted(drawn, (run[0], run[-1] + step)))],
        )
        for near, run in matrix.iter_batches(step)
    ]
    return merge_profiles(stage_runner.executor.run_tasks("profile-columns", tasks))


def _profile_row_range(
    matrix: StackedMatrix,
    row_starts: range,
    preprocessing: Preprocessing,
    sample_indices: np.ndarray,
) -> TableProfile:
    windows = (matrix.read_rows(start, start + row_starts.step) for start in row_starts)
    picks = np.split(
        sample_indices % row_starts.step, np.searchsorted(sample_indices, row_starts[1:])
    )
    return merge_profiles(map(partial(profile_window, preprocessing), windows, picks, strict=False))


def profile_window(
    preprocessing: Preprocessing, values: np.ndarray, sample_indices: np.ndarray
) -> TableProfile:
    """Return the profile of `values`, and mask their nodata values in place."""
    sample, nodata_counts = values[sample_indices], Counter[tuple[int, float]]()
    low = np.flatnonzero(np.fmin.reduce(values) <= max(COMMON_NODATA_VALUES))
    for j in low.tolist() if preprocessing.uses_default_nodata else ():
        column = values[values[:, j] <= max(COMMON_NODATA_VALUES), j]
        nodata_counts += {
            (j, nodata_value): int(np.count_nonzero(column == nodata_value))
            for nodata_value in COMMON_NODATA_VALUES
        }
    mask_nodata_values(preprocessing, values)
    counts, blank = np.zeros(values.shape[1], int), 0
    if (missing_mask := np.isnan(values)).any():
        blank = int(np.count_nonzero(missing_mask.all(axis=1)))
        counts = missing_mask.sum(axis=0) - blank
    extremes = np.fmin.reduce(values), np.fmax.reduce(values)
    return TableProfile(len(values) - blank, counts, *extremes, nodata_counts, sample)


def merge_profiles(profiles: Iterable[TableProfile]) -> TableProfile:
    """Return the profile of all rows. Modifies the first of `profiles`."""
    profiles = iter(profiles)
    total = next(profiles)
    samples = [total.sample]
    for part in profiles:
        total.row_count += part.row_count
        total.missing_counts += part.missing_counts
        total.minima = np.fmin(total.minima, part.minima)
        total.maxima = np.fmax(total.maxima, part.maxima)
        total.sentinel_counts += part.sentinel_counts
        samples.append(part.sample)
    return replace(total, sample=np.concatenate(samples))


def resolve_sentinel_values(profile: TableProfile, preprocessing: Preprocessing) -> Preprocessing:
    """Distinguish common nodata sentinels from valid equal values, and report those found."""
    real: dict[str, list[float]] = {}
    missing = []
    for (j, nodata_value), count in sorted(profile.sentinel_counts.items()):
        name = preprocessing.columns[j]
        if profile.minima[j] < nodata_value and count <= _MIN_SENTINEL_FRACTION * profile.row_count:
            real.setdefault(name, []).append(nodata_value)
            profile.missing_counts[j] -= count
        else:
            missing.append(f"{nodata_value:.0f} in {name!r} ({count:,} times)")
    if missing:
        log_note(
            t"Took as missing: {format_names(missing)}. With {Option('nodata', 'none')}, they are "
            t"values.",
            logging.INFO,
        )
    return replace(preprocessing, nodata_exceptions=real)


def drop_sparse_columns(
    profile: TableProfile, preprocessing: Preprocessing, required_columns: set[str]
) -> Preprocessing:
    """Drop the columns that are over half empty, except those in `required_columns`."""
    names = preprocessing.columns
    stays = (2 * profile.missing_counts <= profile.row_count) | [
        name in required_columns for name in names
    ]
    sparse = format_names(
        [_format_missing_fraction(profile, names, j) for j in np.flatnonzero(~stays).tolist()], 40
    )
    if not stays.any():
        raise UserError(
            t"There are no valid samples, since each column is over half empty: {sparse}. To use "
            t"some of them even so, name them with {Option('columns')}."
        )
    if stays.all():
        return preprocessing
    log_note(
        t"Left out the columns {sparse}, which are over half empty, or have text below empty "
        t"rows. See {Option('columns')}.",
        logging.WARNING,
    )
    profile.missing_counts, profile.sample = profile.missing_counts[stays], profile.sample[:, stays]
    profile.minima, profile.maxima = profile.minima[stays], profile.maxima[stays]
    return replace(preprocessing, columns=tuple(n for n, s in zip(names, stays, strict=True) if s))


def format_sparsest_columns(profile: TableProfile, names: tuple[str, ...]) -> str:
    """Name the columns with the most missing values."""
    order = np.argsort(-profile.missing_counts, kind="stable")[
        : min(_MAX_LISTED_COLUMNS, np.count_nonzero(profile.missing_counts))
    ]
    return ", ".join(_format_missing_fraction(profile, names, j) for j in order)


def _format_missing_fraction(profile: TableProfile, names: tuple[str, ...], j: int) -> str:
    return (
        f"{names[j]!r} ({100 * profile.missing_counts[j] / max(profile.row_count, 1):.3g}% empty)"
    )


class ColumnQuantiles:
    """The sorted columns of a sample, with NaN last."""

    def __init__(self, sample: np.ndarray) -> None:
        self.sorted_values = np.array(sample.T, order="C")
        self.sorted_values.sort(axis=1)
        self.valid_counts = np.count_nonzero(~np.isnan(self.sorted_values), axis=1)

    def get_order_statistics(self, ranks: np.ndarray) -> np.ndarray:
        """Return each column's value at its own rank."""
        ranks = np.clip(ranks, 0, np.maximum(self.valid_counts - 1, 0)).astype(int)
        return self.sorted_values[np.arange(len(ranks)), ranks].astype(float)

    def get_quantiles(self, fraction: float) -> np.ndarray:
        """Return each column's quantile, interpolated as numpy does."""
        rank = fraction * (self.valid_counts - 1)
        below, above = (
            self.get_order_statistics(np.floor(rank)),
            self.get_order_statistics(np.ceil(rank)),
        )
        return below * (1 - rank % 1) + above * (rank % 1)

    def compute_fences(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the bounds for outliers: the central 95% interval, widened by its own width."""
        inward = np.minimum(
            np.ceil(_TAIL_FRACTION * (self.valid_counts - 1)),
            self.valid_counts // _MIN_ROWS_PER_OUTLIER,
        )
        low, high = (
            self.get_order_statistics(inward),
            self.get_order_statistics(self.valid_counts - 1 - inward),
        )
        unbounded = float(np.finfo(self.sorted_values.dtype).max)
        # In a nearly constant column, the rare values carry all the information.
        spread = high > low
        lows = np.where(spread, 2 * low - high, -unbounded)
        return lows, np.where(spread, 2 * high - low, unbounded)

    def format_clipping_note(self, names: tuple[str, ...]) -> MessageLike:
        """Return a note on the effect of clipping to the fences, and the columns affected."""
        low, high = self.compute_fences()
        beyond = np.flatnonzero((self.get_quantiles(0) < low) | (self.get_quantiles(1) > high))
        bounds = [f"{names[j]!r} to between {low[j]:.4g} and {high[j]:.4g}" for j in beyond]
        such = f", such as {format_names(bounds, _MAX_LISTED_COLUMNS)}" if bounds else ""
        return (
            t"{Option('scale', 'robust')} also clips values far beyond their column's central "
            t"95%{such}. The clusters' means are of the clipped values. No other {Option('scale')} "
            t"clips."
        )

    def find_heavy_tailed_columns(self, deviations: np.ndarray) -> np.ndarray:
        """Return the columns whose standard deviation over all rows is dominated by outliers."""
        low, high = self.compute_fences()
        fenced = np.nanvar(np.clip(self.sorted_values, low[:, None], high[:, None]), axis=1)
        # A variance estimated from few rows is noisy, so the threshold is higher.
        margin = _OUTLIER_VARIANCE_RATIO + _VARIANCE_NOISE / np.sqrt(self.valid_counts)
        return np.flatnonzero((fenced > 0) & (deviations**2 > margin * fenced))

    def pool_scale_factors(self, factors: list[float], vectors: list[list[int]]) -> list[float]:
        """Give each vector's columns one standardising factor, for a mean variance of 1."""
        shared = np.array(factors)
        constant = (shared == 1) & (self.get_quantiles(0) == self.get_quantiles(1))
        variances = np.where(constant, 0, shared**-2)
        for vector in vectors:
            shared[vector] = (variances[vector].mean() or 1) ** -0.5
        return list(shared.tolist())

    def describe_suspected_sentinel(
        self, names: tuple[str, ...], option_name: Literal["nodata", "gaps"]
    ) -> MessageLike | None:
        """Describe the first column whose lowest or highest value looks like a nodata sentinel."""
        for j, extreme in iter_isolated_codes(self.sorted_values):
            column, value = self.sorted_values[j], to_shortest_number(extreme)
            others = column[np.abs(column - extreme) > 0]
            option = Option(option_name, value if option_name == "nodata" else str(value))
            return (
                t"The column {names[j]!r} has {value}, far from its other values, which run from "
                t"{others[0]:.6g} to {others[-1]:.6g}. Use {option} if it means missing, or "
                t"{Option('nodata', 'none')} if it is real."
            )
        return None
