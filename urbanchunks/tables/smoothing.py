"""Blends each polygon's features with the mean of the polygons that touch it.

The blend is linear, so it commutes with the scale factors. Rows are processed as pairs of blocks
whose bounding boxes intersect, so memory does not depend on the row count.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import shapely
from scipy.sparse import csr_array

from urbanchunks.engine.limits import CHUNK_BYTES
from urbanchunks.engine.runtime.memory import MemoryEstimate
from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage.chunked_array import ChunkedArray, ChunkInfo
from urbanchunks.engine.storage.keys import KeyColumns
from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.engine.storage.row_reader import get_working_dtype
from urbanchunks.engine.storage.store import Store
from urbanchunks.errors import UserError
from urbanchunks.io.geometries import decode_polygons
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

# Two blocks of values and of polygons, the neighbours' sums and counts, and the output chunk.
SMOOTHING_MEMORY = MemoryEstimate(8 * CHUNK_BYTES)
# A gap under this fraction of a polygon's width, the square root of its area, is rounding error.
_GAP_TOLERANCE = 1e-4
_QUERY_ROWS = 1024  # limits the pairs in memory where many polygons overlap


@dataclass(frozen=True)
class _Block:
    """Consecutive rows that are within one part of the keys, and one chunk of the features."""

    rows: range
    part_index: int
    part_start: int  # the first row of the part
    bounding_box: shapely.Polygon | None  # of the part, or None if it has no polygon


def smooth_store(store: Store, weight: float, stage_runner: StageRunner) -> Store:
    """Return `store` with a `smoothed` array, in which the neighbours have the part `weight`."""
    features, keys = store.arrays["features"], store.keys
    blocks = _list_blocks(keys, features, stage_runner) if keys and keys.geometry else []
    if not (keys and any(block.bounding_box for block in blocks)):
        raise UserError(
            t"Features made with {Option('smooth', weight)} need each row's polygon, and "
            t"{store.sources[0]} has none. Give a layer of polygons, such as a GeoPackage."
        )
    output = replace(
        features,
        location=f"{store.location}/smoothed",
        dtype=get_working_dtype(np.dtype(features.dtype)).str,
    )
    smoother = _ChunkSmoother(features, output, keys, blocks, store.features.preprocessing, weight)
    results = stage_runner.run_stage("smooth-features", smoother, features.chunk_infos)
    if isolated_count := sum(count for _, count in results):
        log_note(
            t"{isolated_count:,} of the {features.shape[0]:,} rows touch no other polygon, so "
            t"{Option('smooth')} leaves them unchanged."
        )
    output = output.with_chunk_infos(ChunkInfo(*chunk_info) for chunk_info, _ in results)
    recipe = replace(store.features.recipe, smoothing_weight=weight)
    return replace(
        store,
        arrays=store.arrays | {"smoothed": output},
        features=replace(store.features, recipe=recipe),
    )


def _read_polygons(keys: KeyColumns, part_index: int) -> np.ndarray:
    assert keys.geometry
    return decode_polygons(keys.read_part(part_index)[keys.geometry.column])


def _get_gap_tolerances(polygons: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.sqrt(shapely.area(polygons)) * _GAP_TOLERANCE)


def _measure_part(keys: KeyColumns, part_index: int) -> tuple[int, list[float] | None]:
    """Return a part's row count, and its polygons' bounds with a margin for the gap tolerance."""
    polygons = _read_polygons(keys, part_index)
    if shapely.is_missing(polygons).all():
        return len(polygons), None
    margins = _get_gap_tolerances(polygons).max() * np.array([-1, -1, 1, 1])
    return len(polygons), (shapely.total_bounds(polygons) + margins).tolist()


def _list_blocks(
    keys: KeyColumns, features: ChunkedArray, stage_runner: StageRunner
) -> list[_Block]:
    parts = stage_runner.run_stage(
        "measure-polygons", partial(_measure_part, keys), range(len(keys.parts))
    )
    blocks, start, chunk_rows = list[_Block](), 0, features.chunks[0]
    for index, (row_count, bounds) in enumerate(parts):
        stop, box = start + row_count, shapely.box(*bounds) if bounds else None
        edges = sorted({start, *range(start + -start % chunk_rows, stop, chunk_rows), stop})
        blocks += (_Block(range(*pair), index, start, box) for pair in pairwise(edges))
        start = stop
    return blocks


@dataclass(frozen=True)
class _ChunkSmoother:
    """Writes one chunk of `output`, and counts its rows that have no neighbour."""

    features: ChunkedArray
    output: ChunkedArray
    keys: KeyColumns
    blocks: list[_Block]
    preprocessing: Preprocessing
    weight: float

    def __call__(self, chunk_info: ChunkInfo) -> tuple[ChunkInfo, int]:
        index = self.features.get_chunk_id(chunk_info.chunk_index)
        blocks = (b for b in self.blocks if b.rows.start // self.features.chunks[0] == index)
        parts, isolated_counts = zip(*map(self._smooth_block, blocks), strict=True)
        written = self.output.write_chunk((index, 0), np.concatenate(parts), chunk_info.valid_count)
        return written, sum(isolated_counts)

    def _smooth_block(self, block: _Block) -> tuple[np.ndarray, int]:
        """Return the blended rows, and the number that have no neighbour."""
        values = self._read_values(block)
        sums, counts = np.zeros_like(values), np.zeros_like(values)
        is_isolated = np.ones(len(values), bool)
        polygons = self._read_polygons(block)
        for other in self.blocks:
            if not shapely.intersects(block.bounding_box, other.bounding_box):
                continue
            other_polygons = polygons if other is block else self._read_polygons(other)
            other_values = self._read_values(other)
            is_observed = np.isfinite(other_values).astype(values.dtype)
            np.nan_to_num(other_values, copy=False, posinf=0, neginf=0)
            for rows, adjacency in _iter_adjacency_matrices(polygons, other_polygons):
                sums[rows] += adjacency @ other_values
                counts[rows] += adjacency @ is_observed
                is_isolated[rows] &= adjacency.sum(axis=1) == 0
        means = np.divide(sums, counts, out=values.copy(), where=counts > 0)
        return values + self.weight * (means - values), int(is_isolated.sum())

    def _read_polygons(self, block: _Block) -> np.ndarray:
        polygons = _read_polygons(self.keys, block.part_index)
        return polygons[block.rows.start - block.part_start :][: len(block.rows)]

    def _read_values(self, block: _Block) -> np.ndarray:
        """Return the rows as distances see them, so that an outlier does not spread."""
        values = self.features.read_rows(block.rows.start, block.rows.stop)
        return self.preprocessing.clip_outliers(values.astype(self.output.dtype, copy=False))


def _iter_adjacency_matrices(
    polygons: np.ndarray, others: np.ndarray
) -> Iterator[tuple[slice, csr_array]]:
    """Yield slices of `polygons`, each with its adjacency matrix to `others`."""
    tree, tolerances = shapely.STRtree(others), _get_gap_tolerances(polygons)
    for start in range(0, len(polygons), _QUERY_ROWS):
        rows = slice(start, start + _QUERY_ROWS)
        pairs = tree.query(polygons[rows], "dwithin", tolerances[rows])
        if others is polygons:
            pairs = pairs[:, pairs[0] + start != pairs[1]]
        ones = np.ones(pairs.shape[1], np.float32)
        yield rows, csr_array((ones, pairs), (len(polygons[rows]), len(others)))
