"""Searches a table for rows that sum adjacent rows, or for a level of rows that sum the rest."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from urbanchunks.tables.inference.row_sketch import (
    CANDIDATE_COUNT,
    HEAD_ROW_COUNT,
    Runs,
    fill_missing,
)
from urbanchunks.tables.inference.totals import (
    MIN_TERM_COUNT,
    ColumnStatistics,
    compute_rounding_errors,
    compute_tolerances,
)

# The largest accepted probabilities of coincidence: for one row, and for all evidence together.
MAX_ROW_CHANCE, _MAX_TABLE_CHANCE = 1e-2, 1e-5
_MAX_GRAND_TOTAL_CHANCE = 1e-3  # since few tables have a row as large as all the others
_MAX_TRIAL_CHANCE = 0.1  # for a row to add to that evidence
_MIN_PAIR_CHANCE = 0.01  # so that three sums of two rows are needed: one may be a bundle of items
_SHORT_RUN_LENGTH = 128
_PROBE_ROW_COUNT = 256  # that show how columns are rounded, and whether they are proportional
_MAX_MULTIPLE_ERROR = 0.1
_MIN_DISTINCT_ANGLE = 0.03  # in radians, between columns that are not proportional
_MAX_LEVEL_COUNT = 4  # of totals, above the rows that they sum


def describe_sum(row_number: int, first_term: int, last_term: int) -> str:
    """Return the evidence that a row is a total, given the row numbers."""
    return f"data row {row_number} is the sum of rows {first_term} to {last_term}"


@np.errstate(all="ignore")
def find_subtotals(runs: Runs) -> str | None:
    """Return the evidence that some rows are sums of others, or None if there is too little."""
    search = _SubtotalSearch(runs)
    chances = dict(search.iter_adjacent_sums())
    if math.prod(chances.values()) < _MAX_TABLE_CHANCE:
        return next(iter(chances))
    return search.find_levels()


class _SubtotalSearch:
    def __init__(self, runs: Runs) -> None:
        self.runs = runs._replace(means=np.asfortranarray(runs.means, float))
        filled = fill_missing(self.runs.means)
        self.sums = filled * runs.row_counts[:, None]
        medians = np.median(np.abs(filled[:HEAD_ROW_COUNT]), axis=0)
        scaled = np.abs(filled) / np.where(medians > 0, medians, 1)
        order = np.argsort(-np.log1p(scaled).sum(axis=1))
        self.largest = order[runs.row_counts[order] == 1]
        # Terms that cancel often coincide, and a multiple of another column repeats its evidence.
        is_multiple = _find_multiples(scaled[:_PROBE_ROW_COUNT])
        self.is_informative = (filled.min(axis=0) >= 0) & ~is_multiple
        self.resolutions = _find_resolutions(self.runs.means[self.largest[:_PROBE_ROW_COUNT]])
        # Published statistics are often rounded to a multiple of 5.
        self.bases = np.where(self.resolutions % 5 == 0, self.resolutions, 0)

    def iter_adjacent_sums(self) -> Iterator[tuple[str, float]]:
        """Yield the evidence and the chance for each large row that sums a run beside it."""
        means, row_counts, row_numbers = self.runs
        head_candidates = self.largest[self.largest < HEAD_ROW_COUNT][:CANDIDATE_COUNT]
        candidates = np.union1d(self.largest[:CANDIDATE_COUNT], head_candidates)
        for index in candidates:
            # Sums often coincide if a column has a few recurring levels.
            is_evidence = ((means == means[index]).sum(axis=0) == 1) & self.is_informative
            row = np.where(is_evidence, means[index], np.nan)
            for neighbours in np.arange(index)[::-1], np.arange(index + 1, len(means)):
                if len(run := np.sort(neighbours[: self._propose_length(row, neighbours)])):
                    chance = self._estimate_chance(row, run, trial_count=2 * len(candidates))
                    terms = row_numbers[run[0]], row_numbers[run[-1]] + row_counts[run[-1]] - 1
                    if chance < _MAX_TRIAL_CHANCE:
                        yield describe_sum(row_numbers[index], *terms), chance

    def _estimate_chance(self, row: np.ndarray, run: np.ndarray, *, trial_count: int) -> float:
        """Return the probability that any of the trials finds a row so close to a run's sums."""
        means, row_counts = self.runs.means[run], self.runs.row_counts[run]
        terms = replace(
            ColumnStatistics.from_values(means),
            row_count=int(row_counts.sum()),
            value_counts=row_counts @ (means == means),
            sums=self.sums[run].sum(axis=0),
        )
        chance = terms.row_count * terms.estimate_sum_chance(row, self.resolutions, self.bases)
        return max(trial_count * chance, _MIN_PAIR_CHANCE * (terms.row_count < MIN_TERM_COUNT))

    def _propose_length(self, row: np.ndarray, neighbours: np.ndarray) -> int:
        """Return the count of leading `neighbours` whose sum is `row` in the most columns, or 0."""
        overshoots = self.sums[neighbours[:_SHORT_RUN_LENGTH]].sum(axis=0) > 2 * row
        if overshoots.sum() == np.isfinite(row).sum():  # as for most rows, so this saves time
            neighbours = neighbours[:_SHORT_RUN_LENGTH]
        errors = np.abs(self.sums[neighbours].cumsum(axis=0) - row)
        tolerances = np.fmax(compute_tolerances(row, MIN_TERM_COUNT), 2 * self.bases)
        matches = (errors <= tolerances) & (row != 0)
        votes = np.where(matches, 2 - errors / tolerances, 0).sum(axis=1)  # closer counts for more
        votes[self.runs.row_counts[neighbours].cumsum() < 2] = 0
        return int(votes.argmax()) + 1 if votes.any() else 0

    def find_levels(self) -> str | None:
        """Return the evidence that the largest, the first or the last rows are totals.

        Each level of totals has the same sum as the rows at the lowest level.
        """
        is_single = self.runs.row_counts == 1
        indices = np.arange(len(is_single))
        orders = {
            "largest": self.largest,
            "first": indices[np.logical_and.accumulate(is_single)],
            "last": indices[::-1][np.logical_and.accumulate(is_single[::-1])],
        }
        for name, order in orders.items():
            if count := self._count_level_totals(order):
                subject = f"its {count:,} {name} rows, such as " * (count > 1)
                return (
                    f"the other rows add up to {subject}data row {self.runs.row_numbers[order[0]]}"
                )
        return None

    def _count_level_totals(self, order: np.ndarray) -> int:
        """Return the number of leading runs in `order` that sum the other rows, or 0."""
        row_count = int(self.runs.row_counts.sum())
        candidates = order[: row_count // 3]  # a total has at least two terms
        upper_sums = np.asfortranarray(self.sums[candidates]).cumsum(axis=0)
        lower_sums = self.sums.sum(axis=0) - upper_sums
        level_counts = range(1, _MAX_LEVEL_COUNT + 1)
        # The first candidate may be a grand total. Or the candidates may be all of the totals.
        hypotheses = [np.abs(lower_sums[:1] - count * upper_sums[:1]) for count in level_counts]
        hypotheses += [np.abs(upper_sums - count * lower_sums) for count in level_counts]
        for errors in hypotheses if len(candidates) else ():
            for j in np.unique(errors.argmin(axis=0)):
                is_larger = upper_sums[j] / (j + 1) > 1.5 * lower_sums[j] / (row_count - j - 1)
                chance = self._estimate_level_chance(errors[j], self.sums[candidates[j]], is_larger)
                if chance < (_MAX_TABLE_CHANCE if j else _MAX_GRAND_TOTAL_CHANCE):
                    return int(j) + 1
        return 0

    def _estimate_level_chance(
        self, errors: np.ndarray, row: np.ndarray, is_evidence: np.ndarray
    ) -> float:
        """Return the probability of such small `errors` in sums that step by `row`, or 1."""
        term_count = self.runs.row_counts.sum()
        rounding_errors = compute_rounding_errors(row)
        chances = np.fmax(np.fmax(errors, rounding_errors), self.resolutions / 2) / row
        is_evidence = is_evidence & self.is_informative
        matches = (errors <= rounding_errors * np.sqrt(term_count)) & (chances < MAX_ROW_CHANCE)
        is_majority = 2 * (matches & is_evidence).sum() > is_evidence.sum()
        return float(chances[matches & is_evidence].prod()) if is_majority else 1.0


def _find_resolutions(values: np.ndarray) -> np.ndarray:
    """Return each column's smallest step if its values are about multiples of that, or else 0."""
    steps = np.diff(np.sort(values, axis=0), axis=0)
    min_steps = np.fmin.reduce(np.where(steps > 0, steps, np.nan), initial=np.nan)
    multiples = fill_missing(values / min_steps)
    is_regular = (np.abs(multiples - multiples.round()) < _MAX_MULTIPLE_ERROR).all(axis=0)
    return np.where(is_regular, fill_missing(min_steps), 0)


def _find_multiples(values: np.ndarray) -> np.ndarray:
    """Return which columns of non-negative `values` are almost proportional to an earlier one."""
    shares = fill_missing(values / values.sum(axis=1, keepdims=True))  # or totals would dominate
    directions = shares / np.linalg.norm(shares, axis=0)
    cosines = np.triu(np.einsum("ij,ik->jk", directions, directions), 1)
    return np.asarray((cosines > math.cos(_MIN_DISTINCT_ANGLE)).any(axis=0))
