"""Summarises a stream of rows in bounded memory: those that may be totals, and sums of the rest."""

import math
from typing import NamedTuple

import numpy as np

HEAD_ROW_COUNT = 4096
CANDIDATE_COUNT = 8  # the largest rows, whose neighbours are kept too
_LARGEST_ROW_COUNT = 4096
_MAX_COLUMN_COUNT = 24
_NEIGHBOUR_COUNT = 256  # on each side


class Runs(NamedTuple):
    """Runs of consecutive rows, which cover a table in order."""

    means: np.ndarray  # (runs, columns), with NaN for a missing value in a run of one row
    row_counts: np.ndarray
    row_numbers: np.ndarray  # of each run's first row


class _KeptRows(NamedTuple):
    indices: np.ndarray  # in the stream
    row_numbers: np.ndarray
    magnitudes: np.ndarray
    values: np.ndarray
    prefix_sums: np.ndarray  # of all earlier rows in the stream


class RowSketch:
    """Keeps the first rows, the largest rows and their neighbours. A total exceeds its terms."""

    def __init__(self) -> None:
        self.row_count = 0
        self._parts: list[_KeptRows] = []
        self._min_magnitude = -np.inf  # below which a row is not among the largest
        self._sums = self._weights = np.zeros(1)

    @np.errstate(all="ignore")
    def add_rows(self, values: np.ndarray, row_numbers: np.ndarray) -> None:
        """Add a (rows, columns) array that has at least one row."""
        # An odd stride includes both kinds of column, where counts and percentages alternate.
        filled = values = values[:, :: math.ceil(values.shape[1] / _MAX_COLUMN_COUNT) | 1]
        if not self._parts:
            head = fill_missing(values[:HEAD_ROW_COUNT])
            self._weights = fill_missing(1 / np.abs(head).mean(axis=0))
        if not np.isfinite(magnitudes := np.einsum("ij,j->i", values, self._weights)).all():
            filled = fill_missing(values)
            magnitudes = np.einsum("ij,j->i", filled, self._weights)
        if not self._parts and len(values) > _LARGEST_ROW_COUNT:
            self._min_magnitude = np.partition(magnitudes, -_LARGEST_ROW_COUNT)[-_LARGEST_ROW_COUNT]
        is_kept = magnitudes > self._min_magnitude
        peak = int(magnitudes.argmax())
        is_kept[max(peak - _NEIGHBOUR_COUNT, 0) : peak + _NEIGHBOUR_COUNT + 1] = True
        is_kept[: max(HEAD_ROW_COUNT - self.row_count, 1)] = True
        indices = np.flatnonzero(is_kept)
        run_sums = np.add.reduceat(filled, indices, dtype=float)
        prefix_sums = self._sums + run_sums.cumsum(axis=0) - run_sums
        kept = row_numbers[indices], magnitudes[indices], values[indices], prefix_sums
        self._parts.append(_KeptRows(self.row_count + indices, *kept))
        self.row_count, self._sums = self.row_count + len(values), self._sums + run_sums.sum(axis=0)
        if sum(len(part.indices) for part in self._parts[1:]) > 2 * _LARGEST_ROW_COUNT:
            self._parts = [self._merge_parts()]

    def _merge_parts(self) -> _KeptRows:
        rows = _KeptRows(*map(np.concatenate, zip(*self._parts, strict=True)))
        largest = np.argsort(-rows.magnitudes)[:_LARGEST_ROW_COUNT]
        if len(largest) == _LARGEST_ROW_COUNT:
            self._min_magnitude = rows.magnitudes[largest[-1]]
        is_kept = rows.indices < HEAD_ROW_COUNT
        is_kept[largest] = True
        for index in rows.indices[largest[:CANDIDATE_COUNT]]:
            is_kept |= np.abs(rows.indices - index) <= _NEIGHBOUR_COUNT
        return _KeptRows(*(array[is_kept] for array in rows))

    @np.errstate(all="ignore")
    def build_runs(self) -> Runs:
        """Return a run for each kept row, and one for each gap between them."""
        rows = self._merge_parts()
        gap_counts = np.diff(rows.indices, append=self.row_count) - 1
        gap_sums = np.diff(rows.prefix_sums, axis=0, append=[self._sums]) - fill_missing(
            rows.values
        )
        runs = Runs(
            np.stack([rows.values, gap_sums / gap_counts[:, None]], axis=1),
            np.stack([np.ones_like(gap_counts), gap_counts], axis=1),
            np.stack([rows.row_numbers, rows.row_numbers + 1], axis=1),
        )
        return Runs(*(array[runs.row_counts > 0] for array in runs))


def fill_missing(values: np.ndarray) -> np.ndarray:
    """Return `values` with 0 for NaN and infinities."""
    return np.where(np.isfinite(values), values, 0)
