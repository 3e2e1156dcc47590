"""Data that is already in Python: DataFrames, Arrow tables, and dense, sparse or dask arrays."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from uuid import uuid4

import numpy as np

from urbanchunks.engine.data.array_types import find_feature_dimension, get_array_type
from urbanchunks.errors import UserError
from urbanchunks.io.input_file import InputFile
from urbanchunks.tables.readers.matrix import build_matrix_table, iter_dense_blocks
from urbanchunks.tables.table import Table, TableReadOptions


@dataclass(frozen=True)
class InMemoryInput(InputFile):
    """An in-memory input. Its fingerprint is unique, so its ingest is never resumed."""

    data: Any = field(default=None, repr=False, compare=False)

    @classmethod
    def from_data(cls, data: Any) -> InMemoryInput:
        """Wrap anything that `is_data`."""
        return cls(f"the {type(data).__name__}", "memory", 0, uuid4().hex, data=data)


def open_in_memory_table(file: InputFile, read_options: TableReadOptions) -> Table:
    """Describe a DataFrame or a matrix."""
    assert isinstance(file, InMemoryInput)
    data, file = file.data, replace(file, data=None)  # so that a task is sent only its partition
    if get_array_type(data) == "data_array" and data.ndim == 2:
        data = data.transpose(..., find_feature_dimension(data))
        data = data.data if data.chunks else data
    match get_array_type(data):
        case "pandas" | "dask_frame":
            from urbanchunks.tables.readers.dataframe import open_dataframe

            return open_dataframe(file, data.to_frame() if data.ndim == 1 else data, read_options)
        case "dask_array":
            return _open_dask_array(file, data)
        case "arrow":
            from urbanchunks.tables.readers.arrow_table import open_arrow_table

            return open_arrow_table(file, data, read_options)
        case None if hasattr(data, "columns"):
            raise UserError(f"Cannot read {file}. Convert it to a pandas DataFrame.")
    return build_matrix_table(
        file, data.shape, np.dtype(data.dtype), partial(iter_dense_blocks, data)
    )


def describe_columns(names: list[str] | None, column_count: int) -> Table:
    """Return a table of numeric columns, for matching against a model's columns."""
    values = np.zeros((1, column_count))
    file = InMemoryInput("the xarray", "memory", 0, uuid4().hex, data=values)
    table = open_in_memory_table(file, TableReadOptions())
    if names is None:
        return table
    pairs = zip(table.columns, names, strict=True)
    columns = tuple(replace(column, name=name) for column, name in pairs)
    return replace(table, columns=columns, has_header=True, is_matrix=False)


def _open_dask_array(file: InputFile, array: Any) -> Table:
    from dask.array.utils import meta_from_array

    array = array.rechunk({1: -1}) if array.ndim == 2 else array
    shape, block_shape = (  # the row counts may be unknown, which dask gives as NaN
        tuple(1 if math.isnan(size) else size for size in sizes)
        for sizes in (array.shape, array.chunksize)
    )
    is_dense = get_array_type(meta_from_array(array)) != "sparse"
    table = build_matrix_table(
        file,
        shape,
        array.dtype,
        partial(_iter_dask_rows, array),
        resident_bytes=math.prod(block_shape) * array.dtype.itemsize * is_dense,
    )
    return replace(table, dask_partitions=array.to_delayed().ravel().tolist())


def _iter_dask_rows(array: Any, rows_per_block: int) -> Iterator[np.ndarray]:
    for block_index in range(array.numblocks[0]):
        yield from iter_dense_blocks(array.blocks[block_index].compute(), rows_per_block)
