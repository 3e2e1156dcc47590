"""Adapters that convert numpy, sparse, dask and zarr input to `Samples`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np
from numpy.typing import ArrayLike

from urbanchunks.engine.data.array_types import get_array_type
from urbanchunks.engine.data.samples import Chunk, DaskSamples, ReaderSamples, Samples
from urbanchunks.engine.limits import get_max_chunk_rows
from urbanchunks.engine.storage.chunked_array import MemoryOrder, get_balanced_chunk_size
from urbanchunks.engine.storage.row_reader import (
    get_matrix_chunk_rows,
    get_working_dtype,
    validate_matrix,
)
from urbanchunks.engine.storage.zarr_matrix import ZarrMatrix
from urbanchunks.errors import UserError

if TYPE_CHECKING:
    import dask.array as da
    import pyarrow as pa

# A numpy, sparse, dask, zarr or xarray array, or a dask DataFrame. `get_array_type` tells them
# apart without importing their libraries, so a type checker cannot narrow a union of them.
type DuckArray = Any

# An in-memory chunk takes about a millisecond: scheduling overhead would dominate a smaller one.
# The cost of a sample is (n_features + _FIXED_KERNEL_COST) * (k + _FIXED_KERNEL_COST).
_TARGET_CHUNK_COST = 1 << 27
_FIXED_KERNEL_COST = 8
_MIN_CHUNK_ROWS = 1024
_MIN_CHUNK_ROWS_PER_CLUSTER = 8  # so that a chunk's sums cost little beside its rows
_MAX_MERGED_CHUNKS = 3  # up to this many chunks are faster as one, which needs no dask graph


@dataclass(frozen=True)
class EstimatorInput:
    """An estimator's input: its samples, and the layout of the per-sample outputs."""

    samples: Samples
    # The samples before `samples.scale`, features last. A dask array has one block per chunk.
    array: DuckArray
    order: MemoryOrder = "C"  # the order in which cells are flattened to rows
    rows_per_chunk: int | None = None  # the rows in a chunk, if `array` is in memory
    padded_chunk_shape: tuple[int, ...] | None = None  # set if edge chunks are padded
    template: DuckArray = None  # the source DataArray, without the feature dimension
    feature_names: list[str] | None = None  # None if the input does not name its features

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the labels."""
        return tuple(self.array.shape[:-1])


def adapt_input(x: DuckArray, weights: DuckArray, k: int) -> EstimatorInput:
    """Wrap `x` and its optional per-sample `weights` as samples, chunked for `k` clusters."""
    array_type = get_array_type(x)
    if array_type == "zarr":
        return _adapt_zarr_array(x, weights, k)
    if array_type == "dask_frame" and x.ndim == 2:
        return replace(
            adapt_input(_convert_dask_frame(x), weights, k), feature_names=list(x.columns)
        )
    if x.ndim < 2:
        raise UserError(f"Expected a 2D array of samples by features, but got shape {x.shape}.")
    validate_matrix("The input", (x.shape[0], x.shape[-1]), x.dtype)
    return (
        _adapt_dask_array(x, weights)
        if array_type == "dask_array"
        else _adapt_in_memory_array(x, weights, k)
    )


def get_memory_order(block: np.ndarray) -> MemoryOrder:
    """Return the memory order, "C" or "F", of the sample axes of `block`."""
    return "F" if block.strides[0] < block.strides[-2] else "C"


def reshape_to_rows(block: np.ndarray, order: MemoryOrder = "C") -> np.ndarray:
    """Reshape `block` from (..., features) to (rows, features), without a copy if possible."""
    return block.reshape(-1, block.shape[-1], order=order)


def _validate_weights(weights: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    weights = np.asarray(weights, float)
    if weights.ndim and weights.shape != shape:
        raise UserError(f"sample_weight.shape == {weights.shape}, expected {shape}.")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise UserError("sample_weight must be finite, with no negative weights.")
    return np.broadcast_to(weights, shape)


def _read_chunk(
    read_rows: Callable[[int, int], np.ndarray],
    row_count: int,
    rows_per_chunk: int,
    weights: np.ndarray | None,
    chunk_id: int,
) -> Chunk:
    start, stop = chunk_id * rows_per_chunk, min((chunk_id + 1) * rows_per_chunk, row_count)
    return Chunk(chunk_id, read_rows(start, stop), None if weights is None else weights[start:stop])


def _read_dense_rows(matrix: DuckArray, start: int, stop: int) -> np.ndarray:
    return matrix[start:stop] if isinstance(matrix, np.ndarray) else matrix[start:stop].toarray()


def _adapt_in_memory_array(x: DuckArray, weights: DuckArray, k: int) -> EstimatorInput:
    """Wrap a numpy array or a CSR matrix as samples. CSR is densified one chunk at a time."""
    order = get_memory_order(x) if isinstance(x, np.ndarray) else "C"
    rows = reshape_to_rows(x, order) if x.ndim > 2 else x
    row_count, n_features = rows.shape
    dtype = get_working_dtype(x.dtype)
    if weights is not None:
        weights = _validate_weights(weights, x.shape[:-1]).ravel(order)
    target_rows = max(
        _MIN_CHUNK_ROWS,
        _MIN_CHUNK_ROWS_PER_CLUSTER * k,
        _TARGET_CHUNK_COST // ((n_features + _FIXED_KERNEL_COST) * (k + _FIXED_KERNEL_COST)),
    )
    max_rows = min(target_rows, get_max_chunk_rows(n_features, dtype))
    rows_per_chunk = (
        row_count
        if row_count <= min(_MAX_MERGED_CHUNKS * target_rows, 2 * max_rows)
        else get_balanced_chunk_size(row_count, max_rows)
    )
    samples = ReaderSamples(
        n_features=n_features,
        dtype=dtype,
        chunk_ids=np.arange(math.ceil(row_count / rows_per_chunk)),
        read_chunk=partial(
            _read_chunk, partial(_read_dense_rows, rows), row_count, rows_per_chunk, weights
        ),
        chunk_bytes=rows_per_chunk * n_features * x.dtype.itemsize,
        is_in_memory=True,
    )
    return EstimatorInput(samples, x, order, rows_per_chunk)


def cast_arrow_table_to_float(data: DuckArray) -> pa.Table:
    """Return an Arrow or polars table with float columns. numpy would accept dates as numbers."""
    import pyarrow as pa

    table = pa.table(data)
    is_float32 = all(map(pa.types.is_float32, table.schema.types))
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        try:
            columns.append(column.cast(pa.float32() if is_float32 else pa.float64(), safe=False))
        except pa.ArrowException as error:
            raise UserError(f"The column {name!r} must be numeric, got {column.type}.") from error
    return pa.table(columns, table.column_names)


def _convert_dask_frame(frame: DuckArray) -> da.Array:
    """Return a dask DataFrame as an array, with NaN for its missing values."""
    import dask
    import dask.array as da

    dtype = np.dtype(
        "f4" if all(column_dtype == "float32" for column_dtype in frame.dtypes) else "f8"
    )
    # Optimising may merge partitions, so the lengths must come from the same ones as the values.
    partitions = [partition.to_numpy(dtype, na_value=np.nan) for partition in frame.to_delayed()]
    lengths = dask.compute(*map(dask.delayed(len), partitions))
    shapes = [(length, len(frame.columns)) for length in lengths]
    return da.concatenate(
        list(map(partial(da.from_delayed, dtype=dtype), partitions, shapes, strict=False))
    )


def _drop_empty_chunks(x: da.Array) -> da.Array:
    """Return `x` without the chunks that are known to be empty."""
    for axis, sizes in enumerate(x.chunks):
        if 0 in sizes:
            x = x.blocks[(slice(None),) * axis + (np.flatnonzero(sizes).tolist(),)]
    return x


def _adapt_dask_array(x: DuckArray, weights: DuckArray) -> EstimatorInput:
    import dask.array as da
    from dask.core import flatten
    from dask.highlevelgraph import HighLevelGraph

    def to_row_matrix(array: da.Array) -> da.Array:
        if array.ndim == 2:
            return array
        name = f"rows-{array.name}"
        keys = list(flatten(array.__dask_keys__()))
        tasks: dict[Any, object] = {
            (name, i, 0): (reshape_to_rows, key) for i, key in enumerate(keys)
        }
        graph = HighLevelGraph.from_collections(name, tasks, [array])
        return da.Array(graph, name, ((np.nan,) * len(keys), array.shape[-1:]), array.dtype)

    x = _drop_empty_chunks(x)
    if isinstance(meta := da.utils.meta_from_array(x), np.ma.MaskedArray):
        x = da.ma.filled(x.astype(get_working_dtype(x.dtype)), np.nan)
    elif get_array_type(meta) == "sparse":
        rows_per_chunk = get_max_chunk_rows(x.shape[1], get_working_dtype(x.dtype))
        x = x.map_blocks(methodcaller("tocsr"), meta=meta)
        x = x.rechunk({0: rows_per_chunk}) if max(x.chunks[0]) > rows_per_chunk else x
        x = x.map_blocks(methodcaller("toarray"), meta=np.empty((0, 0), x.dtype))
    if x.numblocks[-1] > 1:
        is_shape_known = not np.isnan(x.shape).any()
        x = x.rechunk(
            dict.fromkeys(range(x.ndim - 1), "auto" if is_shape_known else None) | {-1: -1}
        )
    arrays = [to_row_matrix(x)]
    if weights is not None:
        if np.isnan(x.shape).any():
            x = x.copy().compute_chunk_sizes()
        if not isinstance(weights, da.Array):
            weights = da.from_array(_validate_weights(weights, x.shape[:-1]), x.chunks[:-1])
        elif np.isnan(weights.shape).any():
            weights = weights.copy().compute_chunk_sizes()
        if weights.shape != x.shape[:-1]:
            raise UserError(f"sample_weight.shape == {weights.shape}, expected {x.shape[:-1]}.")
        weights = weights.rechunk(x.chunks[:-1])
        weights = weights.map_blocks(
            lambda block: _validate_weights(block, block.shape), dtype=float
        )
        arrays.append(to_row_matrix(weights[..., None]))
    chunk_ids = np.arange(arrays[0].numblocks[0])
    samples = DaskSamples(
        n_features=x.shape[-1],
        dtype=get_working_dtype(x.dtype),
        chunk_ids=chunk_ids,
        arrays=tuple(arrays),
    )
    return EstimatorInput(samples, x)


def _read_block(samples: ReaderSamples, block_id: tuple[int, ...]) -> np.ndarray:
    return samples.read_chunk(block_id[0]).values


def _adapt_zarr_array(array: DuckArray, weights: DuckArray, k: int) -> EstimatorInput:
    import dask.array as da

    if array.ndim != 2:  # a store's (feature, y, x)
        return adapt_input(da.moveaxis(da.from_zarr(array), 0, -1), weights, k)
    matrix = ZarrMatrix(array)
    rows_per_chunk = get_matrix_chunk_rows(matrix)
    weights = None if weights is None else _validate_weights(weights, matrix.shape[:1])
    row_count, n_features = matrix.shape
    samples = ReaderSamples(
        n_features=n_features,
        dtype=get_working_dtype(matrix.dtype),
        chunk_ids=np.arange(math.ceil(row_count / rows_per_chunk)),
        read_chunk=partial(_read_chunk, matrix.read, row_count, rows_per_chunk, weights),
        chunk_bytes=rows_per_chunk * n_features * matrix.dtype.itemsize,
    )
    blocks = da.map_blocks(
        partial(_read_block, samples),
        chunks=da.core.normalize_chunks((rows_per_chunk, -1), matrix.shape),
        meta=np.empty((0, 0), matrix.dtype),
        name=f"read-{uuid4().hex}",
    )
    return EstimatorInput(samples, blocks)
