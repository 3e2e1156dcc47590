"""Finds the totals in a stream of rows."""

from typing import Literal, NamedTuple

import numpy as np

from urbanchunks.errors import UserError
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Option
from urbanchunks.tables.inference.row_sketch import RowSketch
from urbanchunks.tables.inference.subtotals import MAX_ROW_CHANCE, describe_sum, find_subtotals
from urbanchunks.tables.inference.totals import (
    MAX_COLUMN_COUNT,
    MIN_TERM_COUNT,
    ColumnStatistics,
    mask_nodata,
)


class TotalRow(NamedTuple):
    """A first or last row that is the sum of all others."""

    position: Literal["first", "last"]
    row_number: int
    evidence: str


class SubtotalDetector:
    """Finds totals at any position. Rows without any value are ignored."""

    def __init__(self, nodata: float | str | None) -> None:
        self.nodata, self.sketch = nodata, RowSketch()

    def add_rows(self, values: np.ndarray, row_numbers: np.ndarray) -> None:
        """Add a (rows, columns) array."""
        values = mask_nodata(values, self.nodata)
        if np.isnan(values[:, 0]).any() and not (has_value := (values == values).any(axis=1)).all():
            values, row_numbers = values[has_value], row_numbers[has_value]
        if len(values):
            self._add_valid_rows(values, row_numbers)

    def _add_valid_rows(self, values: np.ndarray, row_numbers: np.ndarray) -> None:
        self.sketch.add_rows(values, row_numbers)

    def check_no_subtotals(self, file: InputFile) -> None:
        """Raise `UserError` if some of the rows of `file` are sums of others."""
        has_rows = self.sketch.row_count > MIN_TERM_COUNT
        if has_rows and (evidence := find_subtotals(self.sketch.build_runs())):
            raise UserError(
                t"{file} has subtotals: {evidence}. Select the rows of one level with "
                t"{Option('where')}, or keep the totals as samples with {Option('footer', 0)}."
            )


class TotalRowDetector(SubtotalDetector):
    """Also tests the first and the last row, where a report's total needs less evidence."""

    def __init__(self, column_count: int, nodata: float | str | None) -> None:
        super().__init__(nodata)
        self.first_row = self.last_row = np.empty((0, min(column_count, MAX_COLUMN_COUNT)))
        self.inner_statistics = ColumnStatistics.from_values(self.first_row)  # of the other rows
        self.first_row_numbers: list[int] = []  # of two rows
        self.last_row_numbers: list[int] = []

    def _add_valid_rows(self, values: np.ndarray, row_numbers: np.ndarray) -> None:
        super()._add_valid_rows(values, row_numbers)
        self.first_row_numbers = [*self.first_row_numbers, *row_numbers[:2].tolist()][:2]
        self.last_row_numbers = [*self.last_row_numbers, *row_numbers[-2:].tolist()][-2:]
        if not len(self.first_row):
            self.first_row, values = values[:1].copy(), values[1:]
        if len(values):
            for rows in self.last_row, values[:-1]:
                self.inner_statistics += ColumnStatistics.from_values(rows)
            self.last_row = values[-1:].copy()

    def find_totals(self) -> list[TotalRow]:
        """Return the first and the last row, if they sum all others."""
        if self.sketch.row_count <= MIN_TERM_COUNT:
            return []
        (first, second), (penultimate, last) = self.first_row_numbers, self.last_row_numbers
        candidates = (
            TotalRow("first", first, describe_sum(first, second, last)),
            TotalRow("last", last, describe_sum(last, first, penultimate)),
        )
        rows = self.first_row, self.last_row
        totals = []
        for total, (row,), opposite_row in zip(candidates, rows, rows[::-1], strict=True):
            terms = self.inner_statistics + ColumnStatistics.from_values(opposite_row)
            if terms.estimate_sum_chance(row) < MAX_ROW_CHANCE or terms.matches_suppressed_sums(
                row
            ):
                totals.append(total)
        return totals
