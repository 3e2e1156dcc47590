"""The order in which a pass visits the chunks of a map.

A worker gets consecutive chunks, and also reads their neighbours for a halo. A compact block of
chunks has far fewer neighbours than a strip of rows.
"""

from collections.abc import Iterable

import numpy as np

from urbanchunks.engine.storage.chunked_array import ChunkedArray, ChunkIndex

_BISECTION_DEPTH = 10  # 1024 blocks, which is more than a cluster has workers


def order_chunk_ids(array: ChunkedArray, chunk_indices: Iterable[ChunkIndex]) -> list[int]:
    """Return the IDs of `chunk_indices`, ordered by recursive bisection of the longer axis."""
    indices = np.array(list(chunk_indices), int).reshape(-1, len(array.shape))
    ordered = _bisect(indices, _BISECTION_DEPTH)
    return [array.get_chunk_id(tuple(index)) for index in ordered.tolist()]


def _bisect(indices: np.ndarray, depth: int) -> np.ndarray:
    if len(indices) <= 1:
        return indices
    longer_axis = np.ptp(indices, axis=0).argmax()
    ordered = indices[np.lexsort((*indices.T, indices[:, longer_axis]))]
    if not depth:
        return ordered
    halves = np.split(ordered, [len(ordered) // 2])
    return np.concatenate([_bisect(half, depth - 1) for half in halves])
