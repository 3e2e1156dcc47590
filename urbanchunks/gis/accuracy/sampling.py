"""A random sample of a map's cells, stratified by label."""

from functools import partial

import numpy as np

from urbanchunks.engine.data import reduction
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.errors import UserError
from urbanchunks.messages import Option

_MIN_STRATUM_POINTS = 2  # for a variance
_CANDIDATE = np.dtype([("label", "i4"), ("key", "f8"), ("row", "i8"), ("column", "i8")])


def allocate_points(point_count: int, cell_counts: np.ndarray) -> np.ndarray:
    """Return each label's point count: half of the points by area, and half equally.

    >>> allocate_points(100, np.array([9000, 0, 1000])).tolist()
    [70, 0, 30]
    """
    minimum, cell_count = 2 * _MIN_STRATUM_POINTS * np.count_nonzero(cell_counts), cell_counts.sum()
    if not min(minimum, cell_count) <= point_count <= cell_count:
        raise UserError(
            t"{Option('n')} must be from {min(minimum, cell_count):,} to {cell_count:,} for a map "
            t"with {np.count_nonzero(cell_counts):,} classes and {cell_count:,} cells, "
            t"not {point_count:,}."
        )
    weights = cell_counts / cell_count + 1 / np.count_nonzero(cell_counts)
    allocation = np.zeros_like(cell_counts)
    while remaining_count := point_count - allocation.sum():  # a stratum may run out of cells
        cumulative = np.cumsum(weights * (allocation < cell_counts))
        added = np.diff(np.rint(remaining_count * cumulative / cumulative[-1]), prepend=0)
        allocation = np.minimum(allocation + added.astype(int), cell_counts)
    return allocation


def draw_cells(
    labels: ChunkedArray, cell_counts: np.ndarray, allocation: np.ndarray, seed: int
) -> np.ndarray:
    """Return `allocation` cells of each label in random order, as records of label, row, column.

    Each cell gets a random key, and the smallest keys of each label are selected.
    """
    # Tasks return only the keys below a threshold, which too few meet with probability under 1e-12.
    thresholds = (allocation + 8 * np.sqrt(allocation) + 30) / np.maximum(cell_counts, 1)
    candidates = reduction.reduce_chunks(
        "draw-sample",
        [labels.get_chunk_id(index) for index in labels.chunk_indices],
        partial(_draw_candidates, labels, np.append(thresholds, 0), seed),
        np.append,
        chunk_bytes=labels.chunk_bytes,
    )
    candidates = candidates[np.lexsort([candidates["key"], candidates["label"]])]
    ranks = np.arange(len(candidates)) - np.searchsorted(candidates["label"], candidates["label"])
    return np.random.default_rng(seed).permutation(
        candidates[ranks < allocation[candidates["label"]]]
    )


def _draw_candidates(
    labels: ChunkedArray, thresholds: np.ndarray, seed: int, chunk_id: int
) -> np.ndarray:
    window = labels.get_chunk_window(labels.get_chunk_index(chunk_id))
    values = labels.read_window(window)
    keys = np.random.default_rng([seed, 1, chunk_id]).random(window.shape)
    rows, columns = cells = np.nonzero(keys < thresholds.take(values, mode="clip"))
    candidates = np.empty(len(rows), _CANDIDATE)
    candidates["label"], candidates["key"] = values[cells], keys[cells]
    candidates["row"], candidates["column"] = rows + window.row, columns + window.column
    return candidates
