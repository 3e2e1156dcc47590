"""The stated limits, and the sizes that both the algorithms and the memory plan depend on."""

import math
from typing import Literal

import numpy as np

MAX_CLUSTERS = 4096
MAX_M = 10.0  # beyond it, u ** m can vanish in float32
MAX_FEATURES = 50_000
MAX_CATEGORIES = 1000  # in one column of a table
MAX_CELLS = 2 * 10**11  # in one raster, and in a mosaic's bounding box
MAX_BLOCK_BYTES = 128 << 20  # in one of a raster's own blocks, which GDAL decodes whole
MAX_ZIP_RATIO = 200  # of unpacked to packed size, once past MAX_ZIP_FREE_BYTES
MAX_ZIP_DEPTH = 2
MAX_ZIP_FREE_BYTES = 256 << 20

CHUNK_BYTES = 32 << 20
CHUNK_SIDE = 512  # of a grid's chunks; a matrix's hold up to twice as many samples
SAMPLE_BYTES = 128 << 20
SAMPLE_ROWS = 1 << 19
SKETCH_FEATURES = 128  # with fewer, a pass over whole rows is cheap enough
SKETCH_CHUNK_BYTES = 8 << 20  # it combines several source chunks, to amortise per-task overhead
ROWS_PER_CLUSTER = 100  # in a sample: a mean of so many adds 1% to its cluster's objective
_MIN_ROWS_PER_CLUSTER = 4  # however wide they are, or seeding would have no choice
_MAX_PILOT_ROWS = 4096  # enough for rough centres, and for the top few principal directions
TYPICAL_CORE_COUNT = 8  # of an ordinary PC
INDEX_BYTES_PER_FEATURE = 48  # in the spatial index that GDAL builds in memory for a GeoPackage


def choose_memory_order(n_features: int) -> Literal["C", "F"]:
    """Return the order that sweeps fastest: by feature if there are few, else by sample."""
    return "F" if n_features <= 32 else "C"


def get_max_sample_rows(n_features: int, dtype: np.dtype, k: int) -> int:
    """Return the most rows that the fitting sample may hold."""
    target_rows = max(SAMPLE_ROWS, ROWS_PER_CLUSTER * k)
    bytes_per_feature = SAMPLE_BYTES // n_features
    return max(min(target_rows, bytes_per_feature // dtype.itemsize), _MIN_ROWS_PER_CLUSTER * k)


def get_pilot_row_count(n_features: int, dtype: np.dtype) -> int:
    """Return the row count of the pilot sample, which is in memory with the fitting sample."""
    return min(_MAX_PILOT_ROWS, SAMPLE_BYTES // 4 // (n_features * dtype.itemsize))


def get_max_chunk_rows(n_features: int, dtype: np.dtype, total_rows: int = 2**62) -> int:
    """Return the maximum rows per chunk, reduced for a small `total_rows` to occupy 8 cores."""
    # A chunk of narrow values is widened to half the usual size, which the allocator can recycle.
    full_chunk_rows = CHUNK_BYTES // (n_features * (dtype.itemsize if dtype.itemsize > 2 else 8))
    return max(
        1,
        min(
            2 * CHUNK_SIDE**2,
            full_chunk_rows,
            max(full_chunk_rows // TYPICAL_CORE_COUNT, math.ceil(total_rows / TYPICAL_CORE_COUNT)),
        ),
    )
