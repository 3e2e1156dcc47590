"""Sorts the packed heights around cells.

Each vector holds the same neighbour of `LANES` adjacent cells, so it is one contiguous load, and a
bitonic sorting network sorts all of those cells at once. The network is applied to eight vectors at
a time, which stay in registers for three of its stages.

Nearby columns of cells have most of their neighbours in common. Those are sorted once, and then
merged with the few others of each column.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from urbanchunks.engine.kernels.jit import inline, kernel, subroutine
from urbanchunks.engine.kernels.signatures import Array1D, Array2D, Array3D

LANES = 16
_NODATA = 65535  # sorts last
_GROUP_SIZE = 8
_VECTOR = ir.VectorType(ir.IntType(16), LANES)
_VECTOR_BYTES = 2 * LANES
# The comparators of Batcher's network for eight inputs, and of the last three stages of a merge.
_SORT_NETWORK = "01 23 45 67 02 13 46 57 12 56 04 15 26 37 24 35 12 34 56"
_MERGE_NETWORK = "04 15 26 37 02 13 46 57 01 23 45 67"

type _Emitter = Callable[..., None]


@cache
def build_schedule(count: int, *, is_merge_only: bool = False) -> np.ndarray:
    """Return the byte offsets of the vectors in each group that the network processes, in order.

    The first `size // 8` groups are sorted, and the rest are merged. `size` is the power of two
    that holds `count`. Listing a group in reverse order reverses its comparators.
    With `is_merge_only`, all are merged, which sorts a sequence that ascends and then descends.
    """
    size = _get_padded_size(count)
    groups, block_ends = [], []
    for level in range(size.bit_length() - 1 if is_merge_only else 3, size.bit_length()):
        # Repeating a stage changes nothing, so the last three may overlap earlier ones.
        for low_bit in (*range(level - 3, 0, -3), 0):
            blocks = np.arange(size).reshape(-1, _GROUP_SIZE, 1 << low_bit)
            indices = blocks.transpose(0, 2, 1).reshape(-1, _GROUP_SIZE)
            is_descending = indices[:, :1] >> level & 1
            groups.append(np.where(is_descending, indices[:, ::-1], indices))
            block_ends.append((indices[:, 0] | (1 << level) - 1) * (level > 3))
    # Finish each block before starting the next, while it is in the first-level cache.
    order = np.argsort(np.concatenate(block_ends), kind="stable")
    return _get_byte_offset(np.concatenate(groups)[order]).astype(np.int32)


@inline
def _get_byte_offset(index: int) -> int:
    """Return the position of a vector. Padding keeps a group's vectors in different cache sets."""
    return (index + 2 * (index >> 7)) * _VECTOR_BYTES


@inline
def _get_padded_size(count: int) -> int:
    size = _GROUP_SIZE
    while size < count:
        size *= 2
    return size


def _create_intrinsic(emit: _Emitter) -> Callable[..., None]:
    """Return a device function of three integers, such as addresses, whose body `emit` builds."""

    def codegen(
        _: BaseContext, builder: ir.IRBuilder, __: Signature, arguments: Sequence[ir.Value]
    ) -> None:
        emit(builder, *arguments)

    signature = types.void(types.intp, types.intp, types.intp)
    return intrinsic(lambda _, a, b, c: (signature, codegen))


def _emit_pointer(
    builder: ir.IRBuilder, address: ir.Value, offset: ir.Value | int, item: ir.Type = _VECTOR
) -> ir.Value:
    offset = address.type(offset) if isinstance(offset, int) else offset
    return builder.inttoptr(builder.add(address, offset), item.as_pointer())


def _emit_copy(builder: ir.IRBuilder, source: ir.Value, target: ir.Value, _: ir.Value) -> None:
    vector = builder.load(_emit_pointer(builder, source, 0), align=1)
    builder.store(vector, _emit_pointer(builder, target, 0), align=1)


def _create_network(comparators: str) -> Callable[..., None]:
    def emit(
        builder: ir.IRBuilder, vectors_address: ir.Value, offsets_address: ir.Value, _: ir.Value
    ) -> None:
        offsets = (
            builder.load(_emit_pointer(builder, offsets_address, 4 * i, ir.IntType(32)))
            for i in range(_GROUP_SIZE)
        )
        pointers = [
            _emit_pointer(builder, vectors_address, builder.zext(offset, vectors_address.type))
            for offset in offsets
        ]
        vectors = [builder.load(pointer, align=1) for pointer in pointers]
        for i, j in (map(int, pair) for pair in comparators.split()):
            a, b = vectors[i], vectors[j]
            is_ordered = builder.icmp_unsigned("<", a, b)
            vectors[i], vectors[j] = (
                builder.select(is_ordered, a, b),
                builder.select(is_ordered, b, a),
            )
        for vector, pointer in zip(vectors, pointers, strict=True):
            builder.store(vector, pointer, align=1)

    return _create_intrinsic(emit)


def _emit_transpose(
    builder: ir.IRBuilder, source: ir.Value, target: ir.Value, row_bytes: ir.Value
) -> None:
    """Write each lane of eight consecutive vectors to its own row, with 128-bit shuffles."""
    side, half = _GROUP_SIZE, _GROUP_SIZE // 2

    def shuffle(a: ir.Value, b: ir.Value, lanes: Sequence[int]) -> ir.Value:
        return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))

    interleavings = [
        [
            block + first + i + operand
            for block in (0, side)
            for i in range(half)
            for operand in (0, LANES)
        ]
        for first in (0, half)
    ]
    vectors = [
        builder.load(_emit_pointer(builder, source, i * _VECTOR_BYTES), align=1)
        for i in range(side)
    ]
    for _ in range(3):
        vectors = [
            shuffle(vectors[i], vectors[i + half], lanes)
            for i in range(half)
            for lanes in interleavings
        ]
    for lane in range(LANES):
        vector, start = vectors[lane % side], lane // side * side
        row = shuffle(vector, vector, range(start, start + side))
        offset = builder.mul(row_bytes, row_bytes.type(lane))
        builder.store(row, _emit_pointer(builder, target, offset, row.type), align=1)


_copy_vector = _create_intrinsic(_emit_copy)
_sort_group = _create_network(_SORT_NETWORK)
_merge_group = _create_network(_MERGE_NETWORK)
_transpose_group = _create_intrinsic(_emit_transpose)


@inline
def _resample_quantiles(row: np.ndarray) -> None:
    """Replace a sorted row that ends in missing values by as many quantiles of its valid ones."""
    width = count = len(row)
    while row[count - 1] == _NODATA:
        count -= 1
    for j in range(width - 1, 0, -1):  # each reads only at or below its own index
        position = j * (count - 1) / (width - 1)
        low = int(position)
        lower, upper = np.float64(row[low]), np.float64(row[min(low + 1, count - 1)])
        row[j] = lower + (position - low) * (upper - lower) + 0.5


@inline
def _fill_missing(address: int, start: int, stop: int, missing: np.ndarray) -> None:
    for j in range(start, stop):
        _copy_vector(np.intp(missing.ctypes.data), address + _get_byte_offset(j), 0)


@inline
def _merge_groups(address: int, schedule: np.ndarray, first_group: int) -> None:
    for group in range(first_group, len(schedule)):
        _merge_group(address, np.intp(schedule.ctypes.data) + group * schedule.strides[0], 0)


@subroutine
def _sort_vectors(
    source: int, offsets: np.ndarray, schedule: np.ndarray, missing: np.ndarray, address: int
) -> None:
    """Load the vectors at `offsets` from the address `source`, and sort them at `address`."""
    size = _get_padded_size(len(offsets))
    for j, offset in enumerate(offsets):
        _copy_vector(source + 2 * offset, address + _get_byte_offset(j), 0)
    _fill_missing(address, len(offsets), size, missing)
    for group in range(size // _GROUP_SIZE):
        _sort_group(address, np.intp(schedule.ctypes.data) + group * schedule.strides[0], 0)
    _merge_groups(address, schedule, size // _GROUP_SIZE)


@inline
def _write_rows(address: int, centres: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Write each lane of the sorted vectors at `address` to its row of `out`, through `rows`."""
    count = out.shape[1]
    for j in range(0, count, _GROUP_SIZE):
        target = np.intp(rows.ctypes.data) + 2 * j
        _transpose_group(address + _get_byte_offset(j), target, rows.strides[0])
    for lane in range(len(out)):
        ranked, sorted_row = out[lane], rows[lane]
        if centres[lane] == _NODATA:
            ranked[:] = _NODATA
            continue
        for j in range(count):
            ranked[j] = sorted_row[j]
        if ranked[count - 1] == _NODATA:
            _resample_quantiles(ranked)


@kernel
def rank_neighbours(
    heights: Array1D[np.uint16],
    column_starts: Array1D[np.int64],
    centre_offset: int,
    shared_offsets: Array1D[np.int64],
    own_offsets: Array2D[np.int64],
    schedules: tuple[Array2D[np.int32], Array2D[np.int32], Array2D[np.int32]],
    out: Array3D[np.uint16],
) -> None:
    """Set `out[i, j]` to the sorted heights of the neighbours of `column_starts[i] + j`.

    Columns are in bands of `len(own_offsets)`. The neighbours are at `shared_offsets` and the
    column's `own_offsets`, both from its band's first column. `schedules` sort each of those, and
    merge them. A cell is missing if its own height, at `centre_offset`, is. `heights` must be
    contiguous, and extend `LANES` values past the last that is needed.
    """
    (band_width, own_count), shared_count = own_offsets.shape, len(shared_offsets)
    row_count, size = out.shape[1], _get_padded_size(out.shape[2])
    area_bytes = _get_byte_offset(size + 1)
    pool = np.empty(3 * area_bytes, np.uint8)
    # The row length is not a power of two, for the same reason as in `_get_byte_offset`.
    rows = np.empty((LANES, size + 2 * LANES), np.uint16)
    missing = np.full(LANES, _NODATA, np.uint16)
    for first_column in range(0, len(column_starts), band_width):
        for row in range(0, row_count, LANES):
            # Using `pool` within the loop keeps it allocated.
            shared = np.intp(pool.ctypes.data) + -np.intp(pool.ctypes.data) % _VECTOR_BYTES
            own, merged = shared + area_bytes, shared + 2 * area_bytes
            source = np.intp(heights.ctypes.data) + 2 * (column_starts[first_column] + row)
            _sort_vectors(source, shared_offsets, schedules[0], missing, shared)
            for column in range(first_column, min(first_column + band_width, len(column_starts))):
                if own_count:
                    _sort_vectors(
                        source, own_offsets[column - first_column], schedules[1], missing, own
                    )
                    for j in range(shared_count):
                        _copy_vector(shared + _get_byte_offset(j), merged + _get_byte_offset(j), 0)
                    _fill_missing(merged, shared_count, size - own_count, missing)
                    for j in range(own_count):
                        target = merged + _get_byte_offset(size - 1 - j)
                        _copy_vector(own + _get_byte_offset(j), target, 0)
                    _merge_groups(merged, schedules[2], 0)
                centres = heights[column_starts[column] + row + centre_offset :]
                _write_rows(
                    merged if own_count else shared, centres, rows, out[column, row : row + LANES]
                )
