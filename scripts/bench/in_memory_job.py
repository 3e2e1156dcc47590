"""The peer of the whole job: a short script that keeps the neighbourhood matrix in RAM.

Usage: `python in_memory_job.py faiss|intelex|sklearn K OUTPUT.tif TILE...`. It estimates the ground
by one opening, and writes only a label raster.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import rasterio
import rasterio.merge
from scipy import ndimage

NEIGHBOUR_COUNT, RADIUS_CELLS, OPENING_CELLS = 1000, 18, 41


def build_matrix(surface: np.ndarray) -> np.ndarray:
    """Return each cell's sorted neighbouring heights above the ground, on all cores."""
    surface = np.where(np.isnan(surface), np.nanmedian(surface), surface)
    height = np.pad(surface - ndimage.grey_opening(surface, OPENING_CELLS), RADIUS_CELLS, "reflect")
    y, x = np.indices((2 * RADIUS_CELLS + 1,) * 2).reshape(2, -1)
    nearest = np.sort(np.argsort(np.hypot(y - RADIUS_CELLS, x - RADIUS_CELLS))[:NEIGHBOUR_COUNT])
    indices = np.arange(surface.shape[1])[:, None] + (y * height.shape[1] + x)[nearest]
    matrix = np.empty((*surface.shape, NEIGHBOUR_COUNT), np.float32)

    def fill_row(row: int) -> None:
        height[row:].take(indices, out=matrix[row], mode="clip")
        matrix[row].sort()

    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        list(pool.map(fill_row, range(len(surface))))
    return matrix.reshape(-1, NEIGHBOUR_COUNT)


def label_rows(library: str, matrix: np.ndarray, k: int) -> np.ndarray:
    """Return the labels of the library's default K-Means."""
    if library == "faiss":
        import faiss

        model = faiss.Kmeans(NEIGHBOUR_COUNT, k)
        model.train(matrix)
        return model.assign(matrix)[1]
    if library == "intelex":
        from sklearnex.cluster import KMeans
    else:
        from sklearn.cluster import KMeans
    return KMeans(k, random_state=0, copy_x=False).fit(matrix).labels_


def run_job(library: str, k: str, output: str, *tiles: str) -> None:
    """Read `tiles`, and write their labels to `output`."""
    (surface,), transform = rasterio.merge.merge(tiles, nodata=np.nan, dtype="float32")
    labels = label_rows(library, build_matrix(surface), int(k)).reshape(surface.shape)
    layout = {"transform": transform, "dtype": "uint8", "compress": "deflate"}
    with rasterio.open(output, "w", "GTiff", *surface.shape[::-1], 1, **layout) as tiff:
        tiff.write(labels.astype("uint8"), 1)


if __name__ == "__main__":
    run_job(*sys.argv[1:])
