"""Lookup of the cell indices and cell values at point coordinates."""

from collections.abc import Iterator

import numpy as np

from urbanchunks.engine.storage.chunked_array import ChunkedArray, ChunkIndex
from urbanchunks.engine.storage.grid import Grid

MAX_REMOTE_TASKS = 4  # concurrent cluster tasks, where large results return to the driver
# As in gridding: a point on an edge is in the cell east or south of it.
_EDGE_TOLERANCE_CELLS = 1e-6


def compute_cell_indices(grid: Grid, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's row and column, or -1 for both outside `grid`. Edges are inside."""
    row_position = (grid.north - y) / grid.cell_y + _EDGE_TOLERANCE_CELLS
    column_position = (x - grid.west) / grid.cell_x + _EDGE_TOLERANCE_CELLS
    inside = (row_position >= 0) & (row_position <= grid.rows + 2 * _EDGE_TOLERANCE_CELLS)
    inside &= (column_position >= 0) & (column_position <= grid.columns + 2 * _EDGE_TOLERANCE_CELLS)
    rows = np.where(inside, np.minimum(row_position, grid.rows - 1), -1).astype(np.intp)
    return rows, np.where(inside, np.minimum(column_position, grid.columns - 1), -1).astype(np.intp)


def compute_cell_centres(grid: Grid, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the (cell, 2) map coordinates of the cells' centres."""
    return np.column_stack(
        [grid.west + (columns + 0.5) * grid.cell_x, grid.north - (rows + 0.5) * grid.cell_y]
    )


def group_cells_by_chunk(
    array: ChunkedArray, rows: np.ndarray, columns: np.ndarray
) -> Iterator[tuple[ChunkIndex, np.ndarray, tuple[np.ndarray, np.ndarray]]]:
    """Yield each chunk's index, the indices of its cells, and their offsets within it."""
    height, width = array.chunks
    chunk_ids = np.where(rows < 0, -1, rows // height * array.chunk_counts[1] + columns // width)
    order = np.argsort(chunk_ids, kind="stable")
    for cell_indices in np.split(order, np.flatnonzero(np.diff(chunk_ids[order])) + 1):
        if len(cell_indices) and chunk_ids[cell_indices[0]] >= 0:
            i, j = index = array.get_chunk_index(chunk_ids[cell_indices[0]])
            yield (
                index,
                cell_indices,
                (rows[cell_indices] - i * height, columns[cell_indices] - j * width),
            )


def read_cell_values(array: ChunkedArray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the value of each cell, or the fill value where there is none."""
    values = np.full(len(rows), array.fill_value, array.dtype)
    for index, cell_indices, chunk_offsets in group_cells_by_chunk(array, rows, columns):
        if (chunk := array.read_chunk_if_present(index)) is not None:
            values[cell_indices] = chunk[chunk_offsets]
    return values
