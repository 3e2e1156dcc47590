"""Subsampling of each chunk's cells or rows for the report."""

import numpy as np

from urbanchunks.engine.data.samples import Chunk
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.grid import Grid, Window
from urbanchunks.results.labelling_output import PreviewRows

_MAX_PREVIEW_SIDE = 900  # pixels in the uncertainty preview, for which cells are labelled again
_MAX_PREVIEW_ROWS = 2000  # more points would only overlap in the plot
_MAX_PREVIEW_VALUES = 1 << 21  # in those rows, which bounds their memory when they are wide


def get_preview_stride(grid: Grid) -> int:
    """Return the width of one pixel of the uncertainty preview, in cells."""
    return -(-max(grid.rows, grid.columns) // _MAX_PREVIEW_SIDE)


def select_preview_cells(grid: Grid, window: Window) -> tuple[int, int, tuple[slice, slice]]:
    """Return the preview row and column where `window` starts, and its sampled cells' slices."""
    step = get_preview_stride(grid)
    cells = (
        slice(-window.row % step, window.rows, step),
        slice(-window.column % step, window.columns, step),
    )
    return -(-window.row // step), -(-window.column // step), cells


def sample_preview_rows(
    chunk: Chunk, labels: np.ndarray, layout: ChunkedArray
) -> list[PreviewRows]:
    """Return the rows of `chunk` in a uniform sample. `labels` is -1 for a missing sample."""
    (total,), (step,) = layout.shape, layout.chunks
    count = min(total, _MAX_PREVIEW_ROWS, _MAX_PREVIEW_VALUES // chunk.rows.shape[1])
    sampled_indices = np.random.default_rng(0).choice(
        total, count, replace=False
    )  # the same in every task
    local_indices = np.sort(sampled_indices[sampled_indices // step == chunk.chunk_id] % step)
    local_indices = local_indices[labels[local_indices] >= 0]
    return (
        [PreviewRows(chunk.rows[local_indices], labels[local_indices])]
        if len(local_indices)
        else []
    )
