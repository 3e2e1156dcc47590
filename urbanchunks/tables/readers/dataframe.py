"""pandas and dask DataFrames."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
import pyarrow as pa
from dask.delayed import delayed

from urbanchunks.io.input_file import InputFile
from urbanchunks.tables.inference.column_types import MAX_HEAD_ROWS
from urbanchunks.tables.readers.arrow import PREVIEW_ROW_COUNT, TypedTable, infer_columns
from urbanchunks.tables.table import TableReadOptions, deduplicate_names

_BLOCKS_PER_BATCH = 8  # pandas has a high fixed cost per column


@dataclass(frozen=True, kw_only=True)
class DataFrameTable(TypedTable):
    """A pandas DataFrame, or the partitions of a dask one."""

    frame: Any
    has_key_index: bool  # whether the index is more than a row number
    schema: pa.Schema

    def replace_data(self, data: object) -> DataFrameTable:
        """Return this table with the rows of the DataFrame `data`."""
        return replace(self, frame=data, dask_partitions=())

    def iter_batches(self, fields: list[str], batch_row_count: int) -> Iterator[pa.RecordBatch]:
        """Yield these fields."""
        batch_row_count *= _BLOCKS_PER_BATCH
        types = [self.schema.field(field).type for field in fields]
        for partition in _iter_partitions(self.frame):
            columns = _get_columns(partition, self.has_key_index)
            for start in range(0, len(partition), batch_row_count):
                parts = (columns[field].iloc[start : start + batch_row_count] for field in fields)
                yield pa.record_batch(
                    list(map(_convert_to_arrow, parts, types, strict=False)), fields
                )


def open_dataframe(file: InputFile, frame: Any, read_options: TableReadOptions) -> DataFrameTable:
    """Describe a DataFrame. Its index is a key, unless it only numbers the rows."""
    if isinstance(frame, pd.DataFrame):
        return replace(_describe_frame(file, read_options, frame), frame=frame)
    describe = delayed(partial(_describe_partition, file, read_options))
    for index in range(frame.npartitions):
        (partition,) = frame.partitions[index].to_delayed()
        if table := describe(partition, index == frame.npartitions - 1).compute():
            break
    return replace(table, frame=frame, dask_partitions=frame.to_delayed())


def _describe_partition(
    file: InputFile, read_options: TableReadOptions, partition: pd.DataFrame, is_last: bool
) -> DataFrameTable | None:
    """Describe `partition` where it is computed. Return None if it is empty, unless `is_last`."""
    if not (len(partition) or is_last):
        return None
    table = _describe_frame(file, read_options, partition)
    return replace(table, resident_bytes=int(partition.memory_usage(deep=True).sum()))


def _describe_frame(
    file: InputFile, read_options: TableReadOptions, frame: pd.DataFrame
) -> DataFrameTable:
    """Return a table with the columns of `frame`, and without its rows."""
    indexed = any(frame.index.names) or not frame.index.equals(pd.RangeIndex(len(frame)))
    columns = _get_columns(frame, indexed)
    typical = {name: _convert_to_arrow(_get_head_values(cells)) for name, cells in columns.items()}
    schema = pa.schema({name: cells.type for name, cells in typical.items()})
    described, lengths = infer_columns(
        file, schema, lambda field: iter([typical[field]]), read_options
    )
    index = list(columns)[len(frame.columns) :]
    return DataFrameTable(
        file=file,
        columns=tuple(
            replace(c, kind="id", is_index=True) if c.name in index else c for c in described
        ),
        read_options=read_options,
        has_header=not frame.columns.equals(pd.RangeIndex(len(frame.columns))),
        preserves_types=True,
        list_lengths=lengths,
        frame=None,
        has_key_index=indexed,
        schema=schema,
    )


def _get_head_values(cells: pd.Series) -> pd.Series:
    """Return enough leading values of a column to infer its kind."""
    cells = cells.dropna() if cells.dtype == object else cells
    is_text = len(cells) and pd.api.types.is_scalar(cells.iloc[0]) and cells.dtype.kind == "O"
    return cells.iloc[: MAX_HEAD_ROWS if is_text else PREVIEW_ROW_COUNT]


def _iter_partitions(frame: Any) -> Iterator[pd.DataFrame]:
    if isinstance(frame, pd.DataFrame):
        return iter([frame])
    return (partition.compute() for partition in frame.partitions)


def _get_columns(frame: pd.DataFrame, include_index: bool) -> dict[str, pd.Series]:
    levels = range(frame.index.nlevels if include_index else 0)
    index = [frame.index.get_level_values(level).to_series() for level in levels]
    names = [*map(str, frame.columns), *(str(level.name or "index") for level in index)]
    return dict(
        zip(deduplicate_names(names), [*(cells for _, cells in frame.items()), *index], strict=True)
    )


def _convert_to_arrow(cells: pd.Series, arrow_type: pa.DataType | None = None) -> pa.Array:
    """Convert a column. One of mixed or unknown objects becomes text."""
    if isinstance(cells.dtype, pd.SparseDtype):
        cells = cells.sparse.to_dense()
    try:
        array = pa.array(cells, from_pandas=True)
    except pa.ArrowException, TypeError:
        array = pa.array(cells.astype(object).map(str, na_action="ignore"), from_pandas=True)
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    return array.cast(arrow_type) if arrow_type == pa.string() else array
