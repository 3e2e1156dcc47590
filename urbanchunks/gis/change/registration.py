"""Estimation of the shift between two surveys, from a sample of their common chunks.

The horizontal shift is the peak of the cross-correlation of the surfaces' gradients. The vertical
shift is the median difference of their open ground. Real change adds noise to both, but no bias.
"""

import math
import operator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import fft, ndimage

from urbanchunks.engine.data import reduction
from urbanchunks.engine.limits import CHUNK_BYTES
from urbanchunks.engine.storage.grid import Window
from urbanchunks.gis.change.surveys import Shift, SurveyPair
from urbanchunks.gis.ingest.mosaic import Mosaic

MAX_SHIFT_M = 20.0
_SEARCH_RADIUS_CELLS_RANGE = (3, 256)
_MAX_SAMPLE_CHUNKS = 9
_MAX_ITERATIONS = 4  # each measures what the previous shift left
_MAX_GROUND_SAMPLES = 4096  # in each chunk
_MAX_OPEN_HEIGHT_M, _MIN_OPEN_SAMPLES = 0.5, 100
_MAX_STEP_M = 3.0  # larger steps are clipped, so that a few towers do not dominate
_MIN_CORRELATION = 0.3
# The shift is rounded to this, so that grids that are already aligned are not resampled.
_SHIFT_PRECISION_CELLS = 0.05


@dataclass(frozen=True)
class _MatchStatistics:
    """The mergeable statistics of some windows."""

    products: np.ndarray  # the gradients' cross-correlation, by row lag and column lag
    energies: np.ndarray  # (2,): the sum of each survey's squared gradients
    # (2, sample): the later survey's surface and ground, minus the earlier one's
    differences_m: np.ndarray
    is_open: np.ndarray  # (sample,): whether both surfaces are near the ground

    def __add__(self, other: _MatchStatistics) -> _MatchStatistics:
        return _MatchStatistics(
            self.products + other.products,
            self.energies + other.energies,
            np.hstack([self.differences_m, other.differences_m]),
            np.hstack([self.is_open, other.is_open]),
        )

    def compute_vertical_shift_m(self) -> float:
        """Return the shift of the open ground or, under a closed canopy, of the ground layer."""
        surface_m, ground_m = self.differences_m
        values_m = surface_m[self.is_open] if self.is_open.sum() >= _MIN_OPEN_SAMPLES else ground_m
        return float(np.median(values_m)) if len(values_m) else 0.0

    def find_peak_lag(self) -> np.ndarray | None:
        """Return the (row, column) lag of the best match in cells, or None if nothing matches."""
        inner = self.products[1:-1, 1:-1]
        row, column = np.add(np.unravel_index(inner.argmax(), inner.shape), 1)
        neighbourhood = self.products[row - 1 : row + 2, column - 1 : column + 2]
        peak = neighbourhood[1, 1]
        min_peak = _MIN_CORRELATION * math.sqrt(self.energies.prod())
        if peak <= min_peak or peak < neighbourhood.max():
            return None
        fractions = _find_vertex(*neighbourhood[:, 1]), _find_vertex(*neighbourhood[1])
        return np.asarray(np.add((row, column), fractions) - len(self.products) // 2)


def estimate_shift(pair: SurveyPair) -> tuple[Shift, bool]:
    """Return the shift, and whether the surfaces match. If not, it has no horizontal part."""
    step_m = np.multiply(pair.reference.grid.cell_m, _SHIFT_PRECISION_CELLS)
    east_m = north_m = 0.0
    for _ in range(_MAX_ITERATIONS):
        statistics = _measure_match(pair, Shift(east_m, north_m))
        lag = statistics.find_peak_lag()
        if lag is None or not (steps := np.rint(lag / _SHIFT_PRECISION_CELLS)).any():
            break
        north_m, east_m = (north_m - steps[0] * step_m[0]), (east_m + steps[1] * step_m[1])
    distances_m = east_m, north_m, statistics.compute_vertical_shift_m()
    is_matched = lag is not None or bool(east_m or north_m)
    return Shift(*(round(float(value), 3) for value in distances_m)), is_matched


def _measure_match(pair: SurveyPair, shift: Shift) -> _MatchStatistics:
    reference, chunk_indices = pair.reference, pair.list_common_chunks(shift)
    windows = list(map(reference.labels.get_chunk_window, chunk_indices))
    radius_cells = np.clip(MAX_SHIFT_M / min(reference.grid.cell_m), *_SEARCH_RADIUS_CELLS_RANGE)
    mosaics = pair.to_mosaics(shift, ("surface", "height"))
    count = min(len(windows), _MAX_SAMPLE_CHUNKS)
    return reduction.reduce_chunks(
        "match-surveys",
        [(2 * index + 1) * len(windows) // (2 * count) for index in range(count)],
        partial(_match_window, mosaics, windows, math.ceil(radius_cells) + 1),
        operator.add,
        chunk_bytes=CHUNK_BYTES,
    )


def _match_window(
    mosaics: tuple[Mosaic, Mosaic], windows: list[Window], radius_cells: int, window_index: int
) -> _MatchStatistics:
    before, after = (mosaic.read_window(windows[window_index]) for mosaic in mosaics)
    is_common = np.isfinite(before[0] + after[0])
    sample_indices = np.flatnonzero(is_common)[:: is_common.sum() // _MAX_GROUND_SAMPLES + 1]
    before_m, after_m = (values.reshape(2, -1)[:, sample_indices] for values in (before, after))
    surface_m, height_m = after_m - before_m
    gradients = [_compute_gradient(np.where(is_common, v[0], np.nan)) for v in (before, after)]
    shape = [fft.next_fast_len(size + radius_cells) for size in is_common.shape]
    before_spectrum, after_spectrum = (fft.fft2(gradient, shape) for gradient in gradients)
    products = fft.ifft2(before_spectrum.conj() * after_spectrum).real
    lags = np.arange(-radius_cells, radius_cells + 1)
    return _MatchStatistics(
        products.take(lags, 0, mode="wrap").take(lags, 1, mode="wrap").astype(float),
        np.array([np.sum(np.abs(gradient) ** 2, dtype=float) for gradient in gradients]),
        np.stack([surface_m, surface_m - height_m]),
        np.maximum(before_m[1], after_m[1]) <= _MAX_OPEN_HEIGHT_M,
    )


def _compute_gradient(surface_m: np.ndarray) -> np.ndarray:
    """Return the smoothed gradient less its mean, as complex numbers. It is 0 without data."""
    padded_m = np.pad(surface_m, (0, 1), constant_values=np.nan)
    steps_m = np.stack([padded_m[1:, :-1], padded_m[:-1, 1:]]) - surface_m
    steps_m = np.ma.masked_invalid(steps_m.clip(-_MAX_STEP_M, _MAX_STEP_M))
    centred_m = (steps_m - steps_m.mean(axis=(1, 2), keepdims=True)).filled(0).astype(np.float32)
    south, east = ndimage.gaussian_filter(centred_m, 1, axes=(1, 2))
    return np.asarray(south + 1j * east)


def _find_vertex(previous: float, peak: float, following: float) -> float:
    """Return the offset of the vertex of the parabola through three consecutive values."""
    curvature = 2 * peak - previous - following
    return (following - previous) / (2 * curvature) if curvature else 0.0
