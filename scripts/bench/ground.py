"""Compares the estimated ground with PDAL's SMRF and cloth simulation, on producers' classes.

It needs URBANCHUNKS_REAL_DATA, and `pdal` on the path for the peers. Each filter gets the same
points with no classes: a cloud, or the cell centres of a DSM of its highest points.
"""

import json
import logging
import os
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import laspy
import numpy as np
import rasterio
from scipy import ndimage
from scipy.interpolate import LinearNDInterpolator

import urbanchunks
from bench.data import BenchmarkInputs
from bench.timing import print_table

Array = np.ndarray
# The sites that chose the filter's constants. The others guided only its rules for low noise.
TUNING_SITES = (
    *("alpine-village", "amsterdam", "breton-town", "cascades-slopes", "corsican-cliff"),
    *("delft", "forest", "maryland-forest", "river-bridge", "seville"),
)
_SITES_OF_SEPARATE_PLOTS = ("cascades-slopes", "maryland-forest", "sierra-slopes")
_NOISE_CLASSES, _GROUND_CLASS = (7, 12, 18, 65, 66), 2
_INPUT_CELLS_M = {"cloud": 1.0, "1 m DSM": 1.0, "2 m DSM": 2.0}
_MAX_ERROR_M = 1.0
_ALIGNMENT_M = 240  # a multiple of every cell size


def _get_peer_stages(cell_m: float) -> dict[str, dict[str, object]]:
    """Return PDAL's defaults, but for the cell size and a window as wide as a city block."""
    return {
        "SMRF": {"type": "filters.smrf", "cell": cell_m, "window": 33},
        "cloth": {"type": "filters.csf", "resolution": cell_m},
    }


def _iter_plots(directory: Path) -> Iterator[tuple[str, Array]]:
    """Yield each site's name and points, as (x, y, z, class), with x and y near 0."""
    for site in sorted(directory.iterdir()):
        clouds = [laspy.read(path) for path in sorted(site.glob("*.laz"))]
        parts = [np.column_stack([cloud.xyz, cloud.classification]) for cloud in clouds]
        for points in parts if site.name in _SITES_OF_SEPARATE_PLOTS else [np.concatenate(parts)]:
            points[:, :2] -= points[:, :2].min(axis=0) // _ALIGNMENT_M * _ALIGNMENT_M
            points = points.round(2)  # as in the files that the filters read
            yield site.name, points[~np.isin(points[:, 3], _NOISE_CLASSES)]


class Plot:
    """Points on a grid of `cell_m`, whose rows run from south to north."""

    def __init__(self, points: Array, cell_m: float) -> None:
        self.points, self.cell_m = points, cell_m
        self.origin = points[:, :2].min(axis=0) // cell_m * cell_m
        self.top = np.full([axis.max() + 1 for axis in self._locate(points)], np.nan)
        np.fmax.at(self.top, self._locate(points), points[:, 2])

    def _locate(self, points: Array) -> tuple[Array, ...]:
        return tuple(((points[:, :2].round(2) - self.origin) // self.cell_m).astype(int).T[::-1])

    def get_centres(self) -> Array:
        """Return the centre and the top of each cell that has a point."""
        cells = np.argwhere(np.isfinite(self.top))
        return np.c_[self.origin + (cells[:, ::-1] + 0.5) * self.cell_m, self.top[*cells.T]]

    def interpolate(self, points: Array) -> Array:
        """Return each cell's mean height of `points`, triangulated across the other cells."""
        sums, counts = np.zeros((2, *self.top.shape))
        np.add.at(sums, self._locate(points), points[:, 2])
        np.add.at(counts, self._locate(points), 1)
        heights, is_empty = sums / np.where(counts, counts, np.nan), counts == 0
        rim = np.argwhere(ndimage.binary_dilation(is_empty, np.ones((3, 3))) & ~is_empty)
        if np.linalg.matrix_rank(rim - rim[:1]) == 2:
            heights[is_empty] = LinearNDInterpolator(rim, heights[*rim.T])(np.argwhere(is_empty))
        return heights

    def write_dsm(self, path: Path) -> None:
        """Write the tops as a GeoTIFF."""
        west, north = self.origin + np.array([0, len(self.top) * self.cell_m])
        profile = {"dtype": "float32", "nodata": np.nan, "crs": "EPSG:32631"}
        transform = rasterio.Affine(self.cell_m, 0, west, 0, -self.cell_m, north)
        with rasterio.open(
            path, "w", "GTiff", *self.top.shape[::-1], 1, transform=transform, **profile
        ) as tiff:
            tiff.write(self.top[::-1], 1)


def _write_cloud(path: Path, points: Array) -> None:
    cloud = laspy.create(point_format=1)
    cloud.xyz = points[:, :3]
    cloud.return_number[:] = cloud.number_of_returns[:] = 1
    cloud.write(path)


def _run_urbanchunks(plot: Plot, path: Path) -> Array:
    options = {"resolution": plot.cell_m, "crs": "EPSG:32631", "force": True}
    store = urbanchunks.ingest(path, path.with_suffix(".zarr"), **options)
    x, y = (
        start + (np.arange(size) + 0.5) * plot.cell_m
        for start, size in zip(plot.origin, plot.top.shape[::-1], strict=True)
    )
    return urbanchunks.open_store(store.location).ground.sel(x=x, y=y, method="nearest").values


def _run_pdal(plot: Plot, path: Path, stage: dict[str, object]) -> Array:
    """Return the triangulated ground points, extended outwards from the nearest cell."""
    output = path.with_name("classified.las")
    pipeline = json.dumps([str(path), stage, str(output)])
    subprocess.run(
        ["pdal", "pipeline", "--stdin"], input=pipeline, text=True, check=True, capture_output=True
    )
    cloud = laspy.read(output)
    ground = plot.interpolate(cloud.xyz[cloud.classification == _GROUND_CLASS])
    return ground[*ndimage.distance_transform_edt(np.isnan(ground), None, False, True)]


def _measure_plot(points: Array, input_name: str, directory: Path) -> dict[str, float] | None:
    """Return each filter's percentage of wrong cells, or None if a DSM would be mostly empty."""
    density = len(points) / np.prod(np.ptp(points[:, :2], axis=0))
    cell_m = max(_INPUT_CELLS_M[input_name], float(np.ceil(1.1 / np.sqrt(density))))
    if input_name == "1 m DSM" and cell_m > 1:
        return None
    plot, path = Plot(points, cell_m), directory / "input.las"
    _write_cloud(path, points if input_name == "cloud" else plot.get_centres())
    plot.write_dsm(dsm_path := directory / "input.tif")
    grounds = {"urbanchunks": _run_urbanchunks(plot, path if input_name == "cloud" else dsm_path)}
    for name, stage in _get_peer_stages(cell_m).items() if shutil.which("pdal") else ():
        grounds[name] = _run_pdal(plot, path, stage)
    reference = plot.interpolate(points[points[:, 3] == _GROUND_CLASS])
    is_scored = np.isfinite(reference + plot.top)
    return {
        name: 100 * np.mean(~(abs(ground - reference)[is_scored] <= _MAX_ERROR_M))
        for name, ground in grounds.items()
    }


def _format_means(rows: list[list[float]]) -> str | None:
    return ", ".join(f"{value:.1f}" for value in np.mean(rows, axis=0)) if rows else None


def run_benchmarks(inputs: BenchmarkInputs) -> None:
    """Print the errors on each site, and their means over the tuning and held-out sites."""
    if not inputs.is_real_data:
        print("\nThe ground is NOT MEASURED, as URBANCHUNKS_REAL_DATA is not set.")
        return
    logging.getLogger("urbanchunks").setLevel(logging.ERROR)
    errors: dict[str, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for site, points in _iter_plots(Path(os.environ["URBANCHUNKS_REAL_DATA"], "clouds")):
        for input_name in _INPUT_CELLS_M:
            if result := _measure_plot(points, input_name, inputs.directory):
                errors[site][input_name].append(list(result.values()))
    filters = "urbanchunks, SMRF, cloth" if shutil.which("pdal") else "PDAL is NOT INSTALLED"
    for group, is_tuning in (("tuning", True), ("held-out", False)):
        sites = {site: rows for site, rows in errors.items() if (site in TUNING_SITES) == is_tuning}
        sites["mean"] = {
            name: [np.mean(rows[name], axis=0) for rows in sites.values() if rows[name]]
            for name in _INPUT_CELLS_M
        }
        print_table(
            f"Percentage of cells over {_MAX_ERROR_M:g} m wrong on the {group} sites ({filters})",
            " | ".join(["site", *_INPUT_CELLS_M]),
            (
                [site, *(_format_means(rows[n]) for n in _INPUT_CELLS_M)]
                for site, rows in sites.items()
            ),
        )
