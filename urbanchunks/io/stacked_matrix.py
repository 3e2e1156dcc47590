"""A matrix composed of parts that are concatenated by rows and by columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from urbanchunks.engine.limits import choose_memory_order
from urbanchunks.engine.storage.row_reader import RowReader

ColumnIndexer = slice | np.ndarray
# Each job returns per-column statistics, so the job count is limited to bound their total size.
_MAX_RETURNED_COLUMNS, _MIN_JOB_COUNT = 250_000, 8
_TRIAL_VALUES = 1 << 20


class MatrixPart(NamedTuple):
    """Selected columns of a reader, and their position in a `StackedMatrix`."""

    row_offset: int
    reader: RowReader
    source_columns: ColumnIndexer = slice(None)  # in `reader`
    target_columns: ColumnIndexer = slice(None)  # in the stacked matrix


def make_column_indexer(column_indices: Sequence[int]) -> ColumnIndexer:
    """Return a slice, which avoids a copy, for consecutive `column_indices`, or else an array."""
    first, count = column_indices[0], len(column_indices)
    in_order = list(column_indices) == list(range(first, first + count))
    return slice(first, first + count) if in_order else np.array(column_indices)


@dataclass(frozen=True)
class StackedMatrix:
    """A matrix view of `parts`. Cells outside every part are NaN."""

    parts: tuple[MatrixPart, ...]
    shape: tuple[int, int]
    dtype: np.dtype
    is_fully_covered: bool = True  # whether `parts` cover every cell
    narrow_dtype: np.dtype | None = None  # of the input, if it is narrower than `dtype`

    def iter_batches(self, chunk_rows: int) -> Iterator[tuple[StackedMatrix, range]]:
        """Yield, for each batch of chunks, the intersecting parts and the chunks' start rows."""
        starts = range(0, self.shape[0], chunk_rows)
        length = -(-len(starts) // max(_MIN_JOB_COUNT, _MAX_RETURNED_COLUMNS // self.shape[1]))
        for batch in (starts[offset : offset + length] for offset in range(0, len(starts), length)):
            yield self._select_parts(batch[0], batch[-1] + chunk_rows), batch

    def select_middle_rows(self) -> tuple[StackedMatrix, range]:
        """Return the parts and the range of about `_TRIAL_VALUES` values in the middle."""
        start = self.shape[0] // 2
        rows = range(start, start + _TRIAL_VALUES // self.shape[1] + 1)
        return self._select_parts(rows.start, rows.stop), rows

    @cached_property
    def _part_bounds(self) -> np.ndarray:
        bounds = [(part.row_offset, part.row_offset + part.reader.shape[0]) for part in self.parts]
        return np.reshape(bounds, (-1, 2)).T

    def _select_parts(self, start: int, stop: int) -> StackedMatrix:
        part_starts, part_stops = self._part_bounds
        intersecting = np.flatnonzero((part_starts < stop) & (part_stops > start))
        return replace(self, parts=tuple(self.parts[i] for i in intersecting))

    def read_rows(self, start: int, stop: int, *, copy: bool = True) -> np.ndarray:
        """Return rows `start` up to `stop`. Without `copy`, they may be a read-only view."""
        stop, width = min(stop, self.shape[0]), self.shape[1]
        values = np.empty((stop - start, width), self.dtype, choose_memory_order(width))
        if not self.is_fully_covered:
            values[:] = np.nan
        for first, reader, source_columns, target_columns in self.parts:
            low, high = max(start, first), min(stop, first + reader.shape[0])
            # Limit each read of a wider reader to the size of the returned array.
            step = max(1, (high - low) * width // reader.shape[1])
            for offset in range(low, high, step):
                rows = reader.read(offset - first, min(offset + step, high) - first)[
                    :, source_columns
                ]
                if not copy and rows.shape == values.shape and isinstance(target_columns, slice):
                    return np.asarray(rows, self.dtype)
                values[offset - start : offset - start + len(rows), target_columns] = rows
        return values
