"""Polygon edges in grid coordinates, as arrays that are cheap to send to chunk tasks."""

from dataclasses import dataclass

import numpy as np
import shapely

from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.grid import Grid, Window
from urbanchunks.gis.kernels import scanlines

_MAX_SCANLINE_CELLS = 10**7  # per outline; above this, the area approximates the cell count


@dataclass(frozen=True)
class PolygonEdges:
    """Polygons in grid coordinates. A cell belongs to each polygon that contains its centre."""

    edges: np.ndarray  # (edge, 4)
    edge_ranges: np.ndarray  # (polygon, 2): its first edge, and the one after its last
    bounding_boxes: np.ndarray  # (polygon, 4): top, left, bottom and right
    polygons_by_chunk: dict[int, np.ndarray]  # the polygons whose boxes meet each chunk, in order

    @classmethod
    def from_geometries(
        cls, geometries: np.ndarray, grid: Grid, labels: ChunkedArray
    ) -> PolygonEdges:
        """Convert valid polygons to grid coordinates, and index them by chunk of `labels`."""
        parts, part_polygon_indices = shapely.get_parts(geometries, return_index=True)
        rings, ring_part_indices = shapely.get_rings(
            shapely.orient_polygons(parts), return_index=True
        )
        points, ring = shapely.get_coordinates(rings, return_index=True)
        points = (points - (grid.west, grid.north)) / (grid.cell_x, -grid.cell_y)
        edge_starts = np.flatnonzero(ring[1:] == ring[:-1])
        polygon = part_polygon_indices[ring_part_indices[ring[edge_starts]]]
        starts = np.searchsorted(polygon, np.arange(len(geometries) + 1))
        edges = np.hstack([points[edge_starts], points[edge_starts + 1]])
        low = np.floor(np.minimum.reduceat(edges[:, 1::-1], starts[:-1]))
        high = np.ceil(np.maximum.reduceat(edges[:, 1::-1], starts[:-1]))
        boxes = np.hstack([low, high]).clip(-1, max(labels.shape) + 1).astype(np.int64)
        return cls(
            edges,
            np.column_stack([starts[:-1], starts[1:]]),
            boxes,
            _group_boxes_by_chunk(boxes, labels),
        )

    def measure_labels(
        self, labels: ChunkedArray, heights: ChunkedArray | None, chunk_id: int, k: int
    ) -> np.ndarray:
        """Return (polygon, k, 4) for the polygons that intersect chunk `chunk_id`.

        The statistics are the cell count, and the count, sum and maximum of `heights`.
        """
        window = labels.get_chunk_window(labels.get_chunk_index(chunk_id))
        polygon_indices = self.polygons_by_chunk[chunk_id]
        statistics = np.zeros((len(polygon_indices), k, 4))
        scanlines.measure_labels(
            labels.read_window(window),
            heights.read_window(window) if heights else np.full(window.shape, np.nan, np.float32),
            *self._get_scanline_arguments(window, polygon_indices),
            statistics,
        )
        return statistics

    def rasterise_chunk(
        self, values: np.ndarray, window: Window, chunk_id: int
    ) -> tuple[np.ndarray, int]:
        """Rasterise `values` over one chunk, and return the raster and the conflicting cell count.

        A cell takes the value of the last polygon that contains it, or -1 if none does.
        """
        polygon_indices = self.polygons_by_chunk[chunk_id]
        raster = np.full(window.shape, -1, np.int32)
        return raster, scanlines.rasterise_polygons(
            values[polygon_indices], *self._get_scanline_arguments(window, polygon_indices), raster
        )

    def count_cells(self) -> np.ndarray:
        """Return the number of cells in each polygon, including cells outside the grid."""
        x0, y0, x1, y1 = self.edges.T
        counts = np.abs(np.add.reduceat((x0 + x1) * (y1 - y0) / 2, self.edge_ranges[:, 0]))
        is_short = np.add.reduceat(np.abs(y1 - y0), self.edge_ranges[:, 0]) < _MAX_SCANLINE_CELLS
        exact = np.empty(np.count_nonzero(is_short))
        scanlines.count_cells(self.edges, self.edge_ranges[is_short], exact)
        counts[is_short] = exact
        return np.asarray(counts)

    def _get_scanline_arguments(
        self, window: Window, polygon_indices: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        boxes = np.empty((len(polygon_indices), 6), np.int64)
        boxes[:, :4] = self.bounding_boxes[polygon_indices] - np.tile(window[:2], 2)
        boxes[:, 4:] = window[:2]
        return (
            np.require(self.edges, requirements=["C", "W"]),
            self.edge_ranges[polygon_indices],
            boxes,
        )


def _group_boxes_by_chunk(
    bounding_boxes: np.ndarray, labels: ChunkedArray
) -> dict[int, np.ndarray]:
    """Return the indices of the boxes that intersect each chunk, by chunk id."""
    indices = labels.chunk_indices
    row, column, rows, columns = np.reshape(
        [labels.get_chunk_window(i) for i in indices], (-1, 4)
    ).T
    chunks = shapely.box(row + 0.5, column + 0.5, row + rows - 0.5, column + columns - 0.5)
    chunk, box = shapely.STRtree(shapely.box(*bounding_boxes.T)).query(chunks)
    chunk_positions, starts = np.unique(chunk, return_index=True)
    return {
        labels.get_chunk_id(indices[position]): np.sort(box_indices)
        for position, box_indices in zip(chunk_positions, np.split(box, starts)[1:], strict=True)
    }
