"""Distances and sums over the values that rows have. NaN marks a missing value."""

import math

import numpy as np

from urbanchunks.engine.kernels.jit import kernel
from urbanchunks.engine.kernels.signatures import Array2D, Array3D

_PANEL_ROWS = 128  # transposed at a time, so that each vector lane holds one row


@kernel
def _add_partial_distances(
    rows: Array2D[np.float64],
    terms: Array3D[np.float64],
    panel: Array2D[np.float64],
    out: Array2D[np.float64],
) -> None:
    for start in range(0, len(rows), _PANEL_ROWS):
        count = min(_PANEL_ROWS, len(rows) - start)
        for f in range(rows.shape[1]):
            for i in range(count):
                panel[f, i] = rows[np.uintp(start + i), f]
        for j in range(len(out)):
            for f in range(rows.shape[1]):
                point, factor, constant = terms[0, j, f], terms[1, j, f], terms[2, j, f]
                for i in range(count):
                    difference = (panel[f, i] - point) * factor
                    term = difference * difference + constant
                    out[j, np.uintp(start + i)] += 0.0 if math.isnan(term) else term


def compute_partial_distances(
    rows: np.ndarray, points: np.ndarray, factors: np.ndarray, constants: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return (rows, points) sums of ((row - point) * factor)² + constant, over observed values.

    `factors` and `constants` are broadcast to the shape of `points`.
    """
    terms = np.empty((3, *points.shape))
    terms[0], terms[1], terms[2] = points, factors, constants
    panel, out = np.empty((points.shape[1], _PANEL_ROWS)), np.zeros((len(points), len(rows)))
    _add_partial_distances(np.asarray(rows, float), terms, panel, out)
    return out.T


@kernel
def _add_offsets(
    rows: Array2D[np.float64],
    centres: Array2D[np.float64],
    clusters: Array2D[np.int64],
    weights: Array2D[np.float64],
    out: Array3D[np.float64],
) -> None:
    for i in range(len(rows)):
        for c in range(clusters.shape[1]):
            j, weight = np.uintp(clusters[i, c]), weights[i, c]
            for f in range(rows.shape[1] if weight > 0 else 0):
                offset = rows[i, f] - centres[j, f]
                is_missing = math.isnan(offset)
                offset = 0.0 if is_missing else offset
                out[0, j, f] += 0.0 if is_missing else weight
                out[1, j, f] += weight * offset
                out[2, j, f] += weight * offset * offset


def sum_offsets(
    rows: np.ndarray, centres: np.ndarray, clusters: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return (3, k, d) weighted sums of 1, x - centre and its square, over observed values.

    Row i counts for `weights[i, c]` in the cluster `clusters[i, c]`. The two are broadcast.
    """
    clusters, weights = np.broadcast_arrays(clusters, weights)
    out = np.zeros((3, *centres.shape))
    _add_offsets(
        np.asarray(rows, float),
        np.array(centres, float, order="C"),
        np.array(clusters, np.int64, order="C"),
        np.array(weights, float, order="C"),
        out,
    )
    return out
