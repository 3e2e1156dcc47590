"""Point binning. Cells hold only minima, maxima and integer sums, so point order has no effect."""

import math
from typing import Any

import numpy as np

from urbanchunks.engine.kernels.jit import borrow_arrays, inline, kernel
from urbanchunks.engine.kernels.signatures import Array1D, Array3D

BLOCK_BITS = 8
BLOCK_CELLS = 1 << BLOCK_BITS
CELL_DTYPE = np.dtype(
    [
        ("row", "<i8"),
        ("column", "<i8"),
        ("intensity", "<i8"),
        ("colour", "<i8"),  # of the highest point
        ("highest", "<f4"),
        ("lowest", "<f4"),
        # Needed to remove either extreme point: the next height, and the point's `_pack_pulse`.
        ("next_highest", "<f4"),
        ("next_lowest", "<f4"),
        ("highest_pulse", "<i4"),
        ("lowest_pulse", "<i4"),
        ("ground", "<f4"),
        ("points", "<i4"),
        ("counted", "<i4"),
        ("multiple", "<i4"),
    ]
)


def create_hash_table(record_count: int) -> np.ndarray:
    """Return an empty hash table with capacity for `record_count` records."""
    return np.full(2 << record_count.bit_length(), -1, np.int32)


@inline
def _pack_pulse(intensity: int, returns: int) -> int:
    """Pack a point's `intensity` and the flags `returns > 0` and `returns > 1` into an integer."""
    return int(intensity) * 4 + (returns > 0) * 2 + (returns > 1)


def remove_point(record: np.void, pulse: int) -> None:
    """Subtract a point from the sums in `record`. `pulse` is the point's `_pack_pulse` value."""
    record["points"] -= 1
    record["intensity"] -= pulse >> 2
    record["counted"] -= pulse >> 1 & 1
    record["multiple"] -= pulse & 1


def clear_return_counts(records: np.ndarray) -> None:
    """Mark the points of `records` as having no return count. None may have several returns."""
    records["counted"] = 0
    for name in ("highest_pulse", "lowest_pulse"):
        records[name] &= ~2


@inline
def _merge_extremes(old: Any, new: Any) -> None:
    """Merge two records' highest and lowest points. Ties go to the larger pulse and colour."""
    if new.highest >= old.highest:
        tied = new.highest == old.highest
        old.highest_pulse = max(new.highest_pulse, old.highest_pulse * tied)
        old.colour = max(new.colour, old.colour * tied)
    if new.lowest <= old.lowest:
        old.lowest_pulse = max(new.lowest_pulse, old.lowest_pulse * (new.lowest == old.lowest))
    old.next_highest = max(old.next_highest, new.next_highest, min(old.highest, new.highest))
    old.next_lowest = min(old.next_lowest, new.next_lowest, max(old.lowest, new.lowest))
    old.highest, old.lowest = max(old.highest, new.highest), min(old.lowest, new.lowest)


@inline
def _insert_or_merge_cell(cells: np.ndarray, cell_count: int, hash_table: np.ndarray) -> int:
    """Merge `cells[cell_count]` into an earlier record of that cell, or keep it.

    Returns the new number of records.
    """
    new = cells[cell_count]
    # Adjacent cells of a row hash to adjacent slots, which keeps a scan line in the cache.
    mixed = np.uint64(new.row * 0x1F123BB5 + (new.column >> 3)) * np.uint64(0x9E3779B97F4A7C15)
    slot = (np.int64(mixed >> np.uint64(36)) * 8 + (new.column & 7)) & (len(hash_table) - 1)
    while hash_table[slot] >= 0:
        old = cells[hash_table[slot]]
        if old.row == new.row and old.column == new.column:
            _merge_extremes(old, new)
            old.ground = min(old.ground, new.ground)
            old.intensity += new.intensity
            old.points += new.points
            old.counted += new.counted
            old.multiple += new.multiple
            return cell_count
        slot = (slot + 1) & (len(hash_table) - 1)
    hash_table[slot] = cell_count
    return cell_count + 1


@inline
def _floor_with_tolerance(cells: float) -> int:
    """Round down, with a tolerance for edge points that the file's offset has perturbed."""
    return math.floor(cells + 1e-6)


@kernel
def bin_points(
    x: Array1D[np.float64],
    y: Array1D[np.float64],
    z: Array1D[np.float32],
    is_ground: Array1D[np.bool_],
    returns: Array1D[np.uint8],
    intensity: Array1D[np.uint16],
    colour: Array1D[np.int64],
    cell_size: float,
    coarse_cell_size: float,
    hash_table: Array1D[np.int32],
    cells: np.ndarray,
    coarse_cell_keys: Array1D[np.int64],
) -> tuple[int, int]:
    """Fill `cells` with a record per occupied cell, and `coarse_cell_keys` with coarse keys.

    Returns the count of each; keys may repeat. With no ground point, a cell's ground is infinite.
    """
    hash_table, cells, per_cell, per_plot = (
        borrow_arrays(hash_table),
        borrow_arrays(cells),
        1 / cell_size,
        1 / coarse_cell_size,
    )
    count, n_plots, recent = 0, 0, np.zeros(1024, np.int64)
    for i in range(len(x)):
        new = cells[count]
        new.row, new.column = (
            _floor_with_tolerance(-y[i] * per_cell),
            _floor_with_tolerance(x[i] * per_cell),
        )
        new.highest = new.lowest = z[i]
        new.next_highest, new.next_lowest, new.colour = -np.inf, np.inf, colour[i]
        new.highest_pulse = new.lowest_pulse = _pack_pulse(intensity[i], returns[i])
        new.ground = z[i] if is_ground[i] else np.inf
        new.intensity, new.points = intensity[i], 1
        new.counted, new.multiple = returns[i] > 0, returns[i] > 1
        count = _insert_or_merge_cell(cells, count, hash_table)
        row_offset, column_offset = (
            _floor_with_tolerance(-y[i] * per_plot),
            _floor_with_tolerance(x[i] * per_plot),
        )
        coarse_cell_keys[n_plots], seen = (
            row_offset * 2**32 + column_offset + 2**31,
            (row_offset & 31) * 32 + (column_offset & 31),
        )
        if recent[seen] != coarse_cell_keys[n_plots]:
            recent[seen] = coarse_cell_keys[n_plots]
            n_plots += 1
    return count, n_plots


@kernel
def merge_cells(rows: Array1D[np.int64], hash_table: Array1D[np.int32], cells: np.ndarray) -> int:
    """Merge records of the same cell into the front of `cells`, and return their count.

    `rows` is the row field of `cells`.
    """
    hash_table, cells, count = borrow_arrays(hash_table), borrow_arrays(cells), 0
    for i in range(len(rows)):
        cells[count] = cells[i]
        count = _insert_or_merge_cell(cells, count, hash_table)
    return count


@kernel
def fill_isolated_missing_cells(layers: Array3D[np.float32]) -> np.ndarray:
    """Fill each missing cell that has at least four valid neighbours from its median neighbour.

    `layers` is (layer, row, column), and neighbours are ranked by the first layer. The result
    excludes the one-cell border.
    """
    closed = layers[:, 1:-1, 1:-1].copy()
    heights, positions = np.empty(8, np.float32), np.empty(8, np.int64)
    for i in range(closed.shape[1]):
        for j in range(closed.shape[2]):
            if not np.isnan(closed[0, i, j]):
                continue
            count = 0
            for position in range(9):
                height = layers[0, i + position // 3, j + position % 3]
                if not np.isnan(height):
                    insert_index = count
                    while insert_index and heights[insert_index - 1] > height:
                        heights[insert_index], positions[insert_index] = (
                            heights[insert_index - 1],
                            positions[insert_index - 1],
                        )
                        insert_index -= 1
                    heights[insert_index], positions[insert_index] = height, position
                    count += 1
            if count >= 4:
                median = positions[count // 2]
                for layer in range(len(layers)):
                    closed[layer, i, j] = layers[layer, i + median // 3, j + median % 3]
    return closed
