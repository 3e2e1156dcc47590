"""The maps of another installed version of urbanchunks, for comparison."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import rasterio

from cover_training.surveys import rasterise_reference, write_input
from urbanchunks.engine.storage.grid import Grid

_PROGRAM = """
import sys, urbanchunks
for path, cell_m in zip(sys.argv[1::2], sys.argv[2::2]):
    store = urbanchunks.ingest(path, path + ".zarr", resolution=float(cell_m), dashboard="off")
    urbanchunks.cover(store, path + ".cover", dashboard="off")
"""


def run_baseline(
    python: str, inputs: list[tuple[np.ndarray, str, float]]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the labels and reference classes of each (points, kind, cell_m), from `python`."""
    with tempfile.TemporaryDirectory() as root:
        paths = [write_input(*arguments, Path(tempfile.mkdtemp(dir=root))) for arguments in inputs]
        words = [str(w) for path, i in zip(paths, inputs, strict=True) for w in (path, i[2])]
        subprocess.run([python, "-I", "-c", _PROGRAM, *words], check=True)
        return [_read_map(path, i[0]) for path, i in zip(paths, inputs, strict=True)]


def _read_map(input_path: Path, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    with rasterio.open(f"{input_path}.cover/labels.tif") as raster:
        grid = Grid(raster.bounds.left, raster.bounds.top, *raster.res, *raster.shape)
        return raster.read(1), rasterise_reference(points, grid)
