"""The sieve: small connected regions of a label map are merged into adjacent large ones."""

import numpy as np

from urbanchunks.engine.kernels.jit import inline, kernel
from urbanchunks.engine.kernels.signatures import Array2D
from urbanchunks.gis.kernels.regions import find_region_roots

NO_LABEL, UNKNOWN = -1, -2  # an UNKNOWN label depends on cells outside the window
_HOLE, _QUEUED = -3, -4


@inline
def _find_majority_label(flat: np.ndarray, cell: int, width: int) -> int:
    """Return the most frequent label of the four neighbours, or `UNKNOWN` if any is unknown.

    Ties go to the lowest label.
    """
    neighbours = (flat[cell - width], flat[cell - 1], flat[cell + 1], flat[cell + width])
    best, max_count = NO_LABEL, 0
    for label in neighbours:
        if label == UNKNOWN:
            return UNKNOWN
        count = 0
        for other in neighbours:
            count += other == label
        if label >= 0 and (count > max_count or (count == max_count and label < best)):
            best, max_count = label, count
    return best


@inline
def _fill_holes(flat: np.ndarray, width: int, holes: np.ndarray) -> None:
    """Fill `holes` inward from their edges, one ring at a time, so cell order has no effect."""
    queue, labels, end = np.empty_like(holes), np.empty(len(holes), flat.dtype), 0
    for cell in holes:
        if _find_majority_label(flat, cell, width) != NO_LABEL:
            flat[cell], queue[end], end = _QUEUED, cell, end + 1
    start = 0
    while start < end:
        ring, start = range(start, end), end
        for ring_cell in ring:
            labels[ring_cell] = _find_majority_label(flat, queue[ring_cell], width)
        for ring_cell in ring:
            cell = queue[ring_cell]
            flat[cell] = labels[ring_cell]
            for other in (cell - width, cell - 1, cell + 1, cell + width):
                if flat[other] == _HOLE:
                    flat[other], queue[end], end = _QUEUED, other, end + 1


@kernel
def sieve_regions[T: np.generic](labels: Array2D[T], min_cells: int) -> np.ndarray:
    """Give each cell of a region under `min_cells` the label of the nearest larger region.

    `labels` is an int16 window of a map. A cell that no larger region reaches keeps its label, and
    one whose label depends on cells outside the window becomes `UNKNOWN`.
    """
    height, width = labels.shape
    flat = labels.copy().ravel()
    regions = find_region_roots(flat, width)
    sizes, cut = np.zeros(len(flat), np.int32), np.zeros(len(flat), np.bool_)
    for region in regions:
        sizes[region] += 1
    for row in range(height):
        for column in range(0, width, 1 if row in (0, height - 1) else max(width - 1, 1)):
            cut[regions[row * width + column]] = True
    holes, count = np.empty(len(flat), np.int32), 0
    for cell in range(len(flat)):
        if sizes[regions[cell]] < min_cells and flat[cell] != NO_LABEL:
            if cut[regions[cell]]:
                flat[cell] = UNKNOWN
            else:
                flat[cell], holes[count], count = _HOLE, cell, count + 1
    _fill_holes(flat, width, holes[:count])
    for cell in holes[:count]:
        if flat[cell] == _HOLE:
            flat[cell] = labels[cell // width, cell % width]
    return flat.reshape(height, width)
