"""Partitions spooled polygons on disk, into windows of the map whose polygons fit in memory."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import shapely

from urbanchunks.engine.data import reduction
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.grid import Grid, Window
from urbanchunks.gis.accuracy.label_burner import LabelBurner, WindowCodes
from urbanchunks.gis.export.polygon_edges import PolygonEdges
from urbanchunks.gis.readers.feature_batches import (
    FeatureSpool,
    decode_geometries,
    encode_geometries,
)

_MIN_WINDOW_SIDE = 32  # splitting cannot separate polygons that overlap
_BOX_COLUMNS = ("left", "bottom", "right", "top")


def build_feature_table(geometries: np.ndarray, value_indices: np.ndarray, grid: Grid) -> pa.Table:
    """Return a table to spool, with each geometry's bounds in cells from the first cell centre."""
    corner, cell = (grid.west, grid.north) * 2, (grid.cell_x, -grid.cell_y) * 2
    boxes = (shapely.bounds(geometries) - corner) / cell - 0.5
    columns = dict(zip(_BOX_COLUMNS, np.ascontiguousarray(boxes.T), strict=True))
    return pa.table(columns | {"value_index": value_indices, "wkb": encode_geometries(geometries)})


@dataclass(frozen=True)
class WindowPolygons:
    """The polygons that may cover one window of the map, indexed by the chunks of `cells`."""

    edges: PolygonEdges
    codes: np.ndarray
    cells: ChunkedArray
    window: Window

    @property
    def chunk_ids(self) -> list[int]:
        """The chunks in `window` that the polygons may cover."""
        return [i for i in self.edges.polygons_by_chunk if self._clip_chunk(i)]

    def rasterise_chunk(self, chunk_id: int) -> tuple[WindowCodes, int]:
        """Return the codes of a chunk's part of `window`, and its conflicting cell count."""
        part = self._clip_chunk(chunk_id)
        assert part
        raster, conflict_count = self.edges.rasterise_chunk(self.codes, part, chunk_id)
        has_code = raster >= 0
        return (part, has_code, raster[has_code]), conflict_count

    def burn_labels(self, burner: LabelBurner) -> None:
        """Write the polygons' codes with `burner`, whose target is chunked like `cells`."""
        if chunk_ids := self.chunk_ids:
            reduction.reduce_chunks(
                "burn-labels",
                chunk_ids,
                partial(self._burn_chunk, burner),
                operator.add,
                chunk_bytes=4 * burner.target.chunk_bytes,
            )

    def _burn_chunk(self, burner: LabelBurner, chunk_id: int) -> int:
        window_codes, _ = self.rasterise_chunk(chunk_id)
        return burner.burn_codes(self._get_chunk_window(chunk_id), [window_codes])

    def _get_chunk_window(self, chunk_id: int) -> Window:
        return self.cells.get_chunk_window(self.cells.get_chunk_index(chunk_id))

    def _clip_chunk(self, chunk_id: int) -> Window | None:
        return self._get_chunk_window(chunk_id).intersect(self.window)


def iter_window_polygons(
    features: FeatureSpool, class_codes: np.ndarray, grid: Grid, cells: ChunkedArray, max_bytes: int
) -> Iterator[WindowPolygons]:
    """Yield the polygons of disjoint windows. `class_codes` has each `value_index`'s code."""
    for window, table in _iter_window_features(features, grid.full_window, max_bytes):
        geometries = decode_geometries(table)
        codes = class_codes[table["value_index"].to_numpy()]
        # Smaller polygons take priority regardless of file order, such as a roof in a park.
        order = np.lexsort([codes, -shapely.area(geometries)])
        edges = PolygonEdges.from_geometries(geometries[order], grid, cells)
        yield WindowPolygons(edges, codes[order], cells, window)


def _iter_window_features(
    features: FeatureSpool, window: Window, max_bytes: int
) -> Iterator[tuple[Window, pa.Table]]:
    """Yield disjoint parts of `window`, with the features that may cover their cell centres."""
    if features.total_bytes <= max_bytes or max(window.shape) <= _MIN_WINDOW_SIDE:
        if tables := list(features.iter_batches(max_bytes)):
            yield window, pa.concat_tables(tables)
        return
    quadrants = window.iter_subwindows(-(-window.rows // 2), -(-window.columns // 2))
    spools = {quadrant: FeatureSpool() for quadrant in quadrants}
    for table in features.iter_batches(max_bytes):
        for quadrant, spool in spools.items():
            spool.append_table(table.filter(_has_cell_centre(table, quadrant)))
    for quadrant in list(spools):
        yield from _iter_window_features(spools.pop(quadrant), quadrant, max_bytes)


def _has_cell_centre(table: pa.Table, window: Window) -> np.ndarray:
    """Return whether each feature's bounds contain the centre of a cell in `window`."""
    left, bottom, right, top = (table[name].to_numpy() for name in _BOX_COLUMNS)
    row, column, rows, columns = window
    has_row = np.ceil(np.maximum(top, row)) <= np.minimum(bottom, row + rows - 1)
    has_column = np.ceil(np.maximum(left, column)) <= np.minimum(right, column + columns - 1)
    return np.asarray(has_row & has_column)
