"""Squared distances between two small sets of points, such as centres, in float64.

The fused kernel could compute them, but a float64 variant of it takes ten times as long to compile.
"""

import math

import numpy as np

from urbanchunks.engine.kernels import panels, simd
from urbanchunks.engine.kernels.jit import borrow_arrays, kernel
from urbanchunks.engine.kernels.signatures import Array2D, Array3D

_LANES = simd.VECTOR_BYTES // 8


@kernel
def add_squared_distances(
    points: Array2D[np.float64], other_panels: Array3D[np.float64], out: Array2D[np.float64]
) -> None:
    """Add to `out[i, j]` the squared distance from point i to sample j of `other_panels`."""
    points, other_panels, out = borrow_arrays((points, other_panels, out))
    for index in range(len(other_panels)):
        panel = other_panels[index]
        panels.add_squared_differences(points, 0, panel, 0, len(panel), out, index * _LANES, 0, 0)


def compute_squared_distances(points: np.ndarray, other_points: np.ndarray) -> np.ndarray:
    """Return the squared distances, with a row for each of `points`."""
    other_count, n_features = other_points.shape
    padded = np.zeros((math.ceil(other_count / _LANES) * _LANES, n_features))
    padded[:other_count] = other_points
    other_panels = padded.reshape(-1, _LANES, n_features).transpose(0, 2, 1).copy()
    out = np.zeros((len(points), len(padded)))
    add_squared_distances(np.asarray(points, np.float64), other_panels, out)
    return out[:, :other_count]
