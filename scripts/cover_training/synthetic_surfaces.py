"""Synthetic surveys with what the sites lack: tower blocks, and canopies that no pulse enters."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from cover_training.sites import BUILDING, OPEN, TREE, Site
from cover_training.surveys import CLOUD, HIGHEST, SMOOTHING_SIGMA_CELLS, Survey
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.gis import synthetic_town

SYNTHETIC_SITE = Site("synthetic", "synthetic")  # never evaluated
_CELL_SIZES_M = (0.5, 1, 2, 2, 3, 5)
_LARGE_SIZE_CELLS, _MAX_SMOOTHED_CELL_M = 300, 1
_OPAQUE_CLOUD_COUNT, _CLOUD_SIDE_CELLS, _PARCEL_COUNT = 60, 80, 5
_FIRST_SEED = 100  # the examples and tests use lower ones


def generate_synthetic_surveys() -> Iterator[Survey]:
    """Yield towns and forests of several extents and cell sizes."""
    for seed, cell_m in enumerate(4 * _CELL_SIZES_M, _FIRST_SEED):
        for size_cells in (round(50 / cell_m), round(100 / cell_m), _LARGE_SIZE_CELLS):
            surface, ground, cover = synthetic_town.generate_town(size_cells, cell_m, seed)
            conditions = [cover == synthetic_town.BUILDING, cover == synthetic_town.TREE]
            reference = np.select(conditions, [BUILDING, TREE], OPEN)
            yield _build_survey(surface, ground, reference, cell_m)
            if size_cells == _LARGE_SIZE_CELLS and cell_m <= _MAX_SMOOTHED_CELL_M:
                smoothed = ndimage.gaussian_filter(surface, SMOOTHING_SIGMA_CELLS)
                yield _build_survey(smoothed, ground, reference, cell_m)
        yield _generate_forest(2 * cell_m, np.random.default_rng(seed))


def _generate_forest(cell_m: float, rng: np.random.Generator) -> Survey:
    texture = ndimage.gaussian_filter(rng.normal(size=(60, 60)), rng.uniform(0, 2) / cell_m)
    canopy = rng.uniform(12, 30) + rng.uniform(1, 3) * texture / texture.std()
    is_open = rng.random(canopy.shape) < rng.uniform(0, 0.08)
    reference = np.where(is_open, OPEN, TREE)
    return _build_survey(canopy * ~is_open, np.zeros_like(canopy), reference, cell_m)


def generate_opaque_clouds() -> Iterator[Survey]:
    """Yield clouds of roofs and plantations with only surface points, as from photogrammetry."""
    rng = np.random.default_rng(_FIRST_SEED)
    for _ in range(_OPAQUE_CLOUD_COUNT):
        cell_m, side_points = float(rng.choice((0.5, 1, 1, 2))), int(rng.integers(1, 4))
        heights, codes = _generate_parcels(
            _CLOUD_SIDE_CELLS * side_points, cell_m / side_points, rng
        )
        cells = heights.astype("f4").reshape(2 * (_CLOUD_SIDE_CELLS, side_points))
        layers = {"elevation": cells.max(axis=(1, 3)), "lowest": cells.min(axis=(1, 3))}
        layers["ground"] = np.zeros_like(layers["lowest"])
        grid = Grid(0, 0, cell_m, cell_m, _CLOUD_SIDE_CELLS, _CLOUD_SIDE_CELLS)
        yield Survey(CLOUD, grid, layers, codes[::side_points, ::side_points])


def _generate_parcels(
    side_points: int, spacing_m: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the heights and classes of a lattice of points, on rectangular roofs and woods."""
    y, x = np.indices((side_points, side_points)) * spacing_m
    rotation = np.exp(1j * rng.choice([0, rng.uniform(0, np.pi)]))
    heights, codes = np.zeros(x.shape), np.full(x.shape, OPEN)
    for code in rng.choice([BUILDING, TREE], _PARCEL_COUNT):
        offsets = (x + 1j * y - complex(*rng.uniform(0, x.max(), 2))) * rotation
        half_length_m, half_width_m = rng.uniform(4, 20, 2)
        is_inside = (abs(offsets.real) < half_length_m) & (abs(offsets.imag) < half_width_m)
        if code == TREE:
            sigma_points = max(rng.uniform(-0.5, 1), 0) / spacing_m
            texture = ndimage.gaussian_filter(rng.normal(size=x.shape), sigma_points)
            top = rng.uniform(7, 25) + rng.uniform(0.8, 2.5) * texture / texture.std()
        else:
            slope = max(rng.uniform(-0.6, 0.8), 0)
            top = rng.uniform(3, 20) + slope * (half_width_m - abs(offsets.imag))
        heights[is_inside], codes[is_inside] = top[is_inside], code
    return heights + rng.normal(0, rng.uniform(0, 0.1), x.shape), codes


def _build_survey(
    surface: np.ndarray, ground: np.ndarray, reference: np.ndarray, cell_m: float
) -> Survey:
    grid = Grid(0, 0, cell_m, cell_m, *surface.shape)
    return Survey(HIGHEST, grid, {"elevation": surface, "ground": ground}, reference)
