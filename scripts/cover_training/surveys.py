"""Simulated surveys of a plot: its points are written as a cloud or a DSM, and ingested."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import laspy
import numpy as np
import rasterio
from rasterio.transform import from_origin
from scipy import ndimage

import urbanchunks
from cover_training.sites import LAS_FIELDS, UNKNOWN
from urbanchunks.engine.storage.grid import Grid, Window
from urbanchunks.engine.storage.source import open_source
from urbanchunks.gis.landcover.features import LAYERS_BY_SURVEY_TYPE
from urbanchunks.results.models.landcover import get_surface_arrays

# A DSM holds each cell's highest point, that surface smoothed, or one of the cell's last returns.
CLOUD, HIGHEST, SMOOTHED, LAST_RETURN = "cloud", "highest", "smoothed", "last return"
SMOOTHING_SIGMA_CELLS = 0.55


@dataclass(frozen=True)
class Survey:
    """The ingested layers of one input, and the reference class of each cell's highest point."""

    kind: str
    grid: Grid
    layers: dict[str, np.ndarray]
    reference: np.ndarray

    @property
    def survey_type(self) -> str:
        """The most informative survey type that the layers support."""
        return next(t for t, names in LAYERS_BY_SURVEY_TYPE.items() if {*names} == {*self.layers})

    def read_window(self, name: str, window: Window) -> np.ndarray:
        """Return the cells of a layer in `window`, with NaN outside the grid."""
        cells = np.full(window.shape, np.nan, np.float32)
        if inner := window.intersect(self.grid.full_window):
            cells[inner.to_slices(window)] = self.layers[name][
                inner.to_slices(self.grid.full_window)
            ]
        return cells


def _rasterise_last(points: np.ndarray, field: str, grid: Grid, fill_value: float) -> np.ndarray:
    """Return `field` of the last of `points` in each cell."""
    rows = ((grid.north - points["y"]) / grid.cell_y + 1e-6).astype(int)
    columns = ((points["x"] - grid.west) / grid.cell_x + 1e-6).astype(int)
    is_inside = (rows >= 0) & (rows < grid.rows) & (columns >= 0) & (columns < grid.columns)
    cells = np.full(grid.full_window.shape, fill_value, points.dtype[field])
    cells[rows[is_inside], columns[is_inside]] = points[field][is_inside]
    return cells


def rasterise_reference(points: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the reference class of each cell's highest point."""
    return _rasterise_last(points.take(np.argsort(points["z"])), "reference", grid, UNKNOWN)


def _write_cloud(points: np.ndarray, path: Path) -> None:
    header = laspy.LasHeader(point_format=6, version="1.4")
    header.offsets, header.scales = [points[axis].min() // 1 for axis in "xyz"], [0.001] * 3
    cloud = laspy.LasData(header)
    for name in LAS_FIELDS:
        setattr(cloud, name, np.ascontiguousarray(points[name]))
    cloud.write(path)


def _write_surface(points: np.ndarray, kind: str, cell_m: float, path: Path) -> None:
    west, north = points["x"].min() // cell_m * cell_m, -(-points["y"].max() // cell_m) * cell_m
    extents_m = north - points["y"].min(), points["x"].max() - west
    rows, columns = (math.floor(extent_m / cell_m) + 1 for extent_m in extents_m)
    grid = Grid(west, north, cell_m, cell_m, rows, columns)
    if kind == LAST_RETURN:
        last_returns = np.flatnonzero(points["return_number"] >= points["number_of_returns"])
        points = points.take(np.random.default_rng(0).permutation(last_returns))
    else:
        points = points.take(np.argsort(points["z"]))
    surface = _rasterise_last(points, "z", grid, np.nan)
    if kind in (SMOOTHED, LAST_RETURN):  # producers interpolate these
        distances, nearest = ndimage.distance_transform_edt(np.isnan(surface), return_indices=True)
        surface = surface[*nearest]
        if kind == SMOOTHED:
            surface = ndimage.gaussian_filter(surface, SMOOTHING_SIGMA_CELLS)
        surface[distances > 1] = np.nan
    profile = {"height": rows, "width": columns, "count": 1, "dtype": "float32", "nodata": np.nan}
    with rasterio.open(
        path, "w", transform=from_origin(west, north, cell_m, cell_m), **profile
    ) as raster:
        raster.write(surface, 1)


def write_input(points: np.ndarray, kind: str, cell_m: float, directory: Path) -> Path:
    """Write `points` without their classes as an input of this `kind`, and return its path."""
    if kind == CLOUD:
        _write_cloud(points, path := directory / "cloud.las")
    else:
        _write_surface(points, kind, cell_m, path := directory / "surface.tif")
    return path


def simulate_survey(points: np.ndarray, kind: str, cell_m: float) -> Survey:
    """Ingest `points` as an input of this `kind`."""
    with tempfile.TemporaryDirectory() as directory:
        path = write_input(points, kind, cell_m, Path(directory))
        store = urbanchunks.ingest(
            path, f"{directory}/store.zarr", resolution=cell_m, workers=1, dashboard="off"
        )
        grid, arrays = get_surface_arrays(open_source(store.location))
        layers = {name: array.read_window(grid.full_window) for name, array in arrays.items()}
    return Survey(kind, grid, layers, rasterise_reference(points, grid))
