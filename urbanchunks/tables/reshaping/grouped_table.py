"""The second stage of grouping: merges the partial aggregates into one row for each group."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from urbanchunks.engine.storage.keys import KeyColumns
from urbanchunks.engine.storage.schemas import Grouping
from urbanchunks.tables.reshaping.database import open_database
from urbanchunks.tables.table import ReadRequest, Table, TableBlock, get_block_row_count

_AGGREGATE_EXPRESSIONS = {
    "mean": "sum(sum_{j}) / sum(count_{j})::DOUBLE",
    "sum": "sum(sum_{j})",
    "count": "sum(row_count)::DOUBLE",
}


@dataclass(frozen=True, kw_only=True)
class GroupedTable(Table):
    """The groups, sorted by their keys.

    A key column's `index` is its position in `grouping.keys`. A numeric column's `index` is that of
    its value column, and its `list_index` is that of its pivot value.
    """

    grouping: Grouping
    partial_aggregates: KeyColumns

    @property
    def _key_names(self) -> list[str]:
        return [f"key_{i}" for i in range(len(self.grouping.keys))]

    @property
    def _shape(self) -> tuple[int, int]:
        """The numbers of value columns and of pivot values."""
        return max(len(self.grouping.values), 1), max(len(self.grouping.pivot_values), 1)

    def iter_blocks(self, request: ReadRequest) -> Iterator[TableBlock]:
        """Yield the rows."""
        value_count, pivot_count = self._shape
        indices = [c.index * pivot_count + c.list_index for c in request.numeric_columns]
        batches = self._iter_partial_aggregates()
        first_batch = next(batches)
        with open_database() as database:
            database.register_stream("partials", first_batch.schema, chain([first_batch], batches))
            cells = database.iter_batches(self._build_query(), get_block_row_count(value_count))
            for block in self._iter_groups(cells):
                keys = tuple(block.keys[column.index] for column in request.key_columns)
                yield TableBlock(block.values[:, indices], keys)

    def _iter_partial_aggregates(self) -> Iterator[pa.RecordBatch]:
        """Yield the files' rows with `pivot_index`, which is -1 for a value not in the model."""
        for part in self.partial_aggregates.iter_batches():
            indices = pa.repeat(pa.scalar(0, pa.int32()), len(part))
            if self.grouping.pivot:
                values = part[f"key_{len(self.grouping.keys)}"].cast(pa.string())
                indices = pc.index_in(values, pa.array(self.grouping.pivot_values)).fill_null(-1)
            yield from part.append_column("pivot_index", indices).to_batches()

    def _build_query(self) -> str:
        expression = _AGGREGATE_EXPRESSIONS[self.grouping.aggregate]
        values = [f"{expression.format(j=j)} AS value_{j}" for j in range(self._shape[0])]
        order = [
            name if key.part else f"TRY_CAST({name} AS DOUBLE), {name}"
            for name, key in zip(self._key_names, self.grouping.keys, strict=True)
        ]
        keys = ", ".join([*self._key_names, "pivot_index"])
        return (
            f"SELECT {keys}, {', '.join(values)} FROM partials "
            f"GROUP BY {keys} ORDER BY {', '.join(order)}"
        )

    def _iter_groups(self, batches: Iterable[pa.RecordBatch]) -> Iterator[TableBlock]:
        """Yield blocks of whole groups. The last group of a batch may continue in the next."""
        step, pending = get_block_row_count(int(np.prod(self._shape))), list[pa.RecordBatch]()
        for batch in batches:
            cells = pa.concat_batches([*pending, batch])
            starts = self._find_group_starts(cells)
            for index in range(0, len(starts) - 1, step):
                yield self._build_block(cells, starts[index : index + step + 1])
            pending = [cells[starts[-1] :]]
        for cells in pending:
            yield self._build_block(cells, np.array([0, len(cells)]))

    def _find_group_starts(self, cells: pa.RecordBatch) -> np.ndarray:
        differences = [pc.not_equal(cells[name][1:], cells[name][:-1]) for name in self._key_names]
        return np.flatnonzero(np.append(True, np.any(list(map(np.asarray, differences)), axis=0)))

    def _build_block(self, cells: pa.RecordBatch, offsets: np.ndarray) -> TableBlock:
        """Return a row for the cells between each pair of consecutive `offsets`."""
        keys = tuple(cells[name].take(offsets[:-1]) for name in self._key_names)
        cells, row_count = cells[offsets[0] : offsets[-1]], len(offsets) - 1
        rows = np.repeat(np.arange(row_count), np.diff(offsets))
        value_count, pivot_count = self._shape
        fill_value = np.nan if self.grouping.aggregate == "mean" else 0.0
        # The extra position receives the cells whose `pivot_index` is -1.
        values = np.full((row_count, value_count, pivot_count + 1), fill_value)
        for j in range(value_count):
            values[rows, j, np.asarray(cells["pivot_index"])] = np.asarray(cells[f"value_{j}"])
        return TableBlock(values[..., :-1].reshape(row_count, -1), keys)
