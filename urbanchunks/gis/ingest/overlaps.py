"""Which tiles overlap, and samples of their values where they do."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from urbanchunks.engine.storage.grid import Bounds, Grid, Window
from urbanchunks.gis.crs import get_horizontal_unit_m
from urbanchunks.gis.ingest.mosaic import Mosaic, get_cell_size, get_footprints
from urbanchunks.gis.ingest.survey import GridAlignment
from urbanchunks.gis.readers.tile import Tile

_MAX_OVERLAPS_PER_TILE = 8  # of one tile, the widest overlaps first, so that the work is linear
_MAX_MARGIN_FRACTION = 0.1
SAME_EXTENT_FRACTION = 0.9  # of a tile's area
_SAMPLE_SIDE_CELLS = 128  # cells
_MAX_SAMPLE_WINDOWS = 1024  # of one overlap


@dataclass(frozen=True)
class TileOverlap:
    """Two tiles, their indices, and the bounding boxes in which both have data."""

    tile_indices: tuple[int, int]
    tiles: tuple[Tile, Tile]
    bounding_boxes: tuple[Bounds, ...]
    crs: str | None

    @classmethod
    def from_tile(cls, tile: Tile, crs: str | None) -> TileOverlap:
        """Return the overlap of `tile` with itself, whose samples cover all of it."""
        return cls((0, 0), (tile, tile), tuple(get_footprints(tile, crs)), crs)

    def prefer_band(self, band: str) -> TileOverlap:
        """Return the overlap with only `band` in each tile that has it."""
        first, second = (
            tile.select_bands({band: band}) if band in tile.band_names else tile
            for tile in self.tiles
        )
        return replace(self, tiles=(first, second))

    @property
    def conflicting_datums(self) -> list[str]:
        """The two vertical datums, if both are declared and they differ."""
        names = [tile.vertical_datum for tile in self.tiles if tile.vertical_datum]
        return names if len(set(names)) == 2 else []

    @property
    def has_same_extent(self) -> bool:
        """Whether the overlap covers both tiles."""
        return min(self.area_fractions) >= SAME_EXTENT_FRACTION

    @property
    def is_second_hidden(self) -> bool:
        """Whether the first tile's extent covers the second."""
        return self.area_fractions[1] >= SAME_EXTENT_FRACTION

    @property
    def area_fractions(self) -> list[float]:
        """The fraction of each tile's area that is in the overlap."""
        return [
            _sum_box_areas(self.bounding_boxes) / _sum_box_areas(get_footprints(tile, self.crs))
            for tile in self.tiles
        ]

    @property
    def is_margin(self) -> bool:
        """Whether the overlap covers only the edges of both tiles, as with buffered tiles."""
        return max(self.area_fractions) < _MAX_MARGIN_FRACTION

    @property
    def area_m2(self) -> float:
        """The area of the overlap."""
        return _sum_box_areas(self.bounding_boxes) * get_horizontal_unit_m(self.crs) ** 2

    @property
    def cell_sizes_m(self) -> list[float]:
        """Each tile's cell size."""
        return [
            max(get_cell_size(tile, self.crs)) * get_horizontal_unit_m(self.crs)
            for tile in self.tiles
        ]

    def iter_sample_windows(
        self, grid_tile_index: int, bands: tuple[str, ...] = ()
    ) -> Iterator[np.ndarray]:
        """Yield (tile and band, row, column) of `bands`, on the cells of tile 0 or 1.

        The default is each tile's first band. The windows come in a scattered order, and none is
        empty. A cell that either tile lacks is missing in both.
        """
        grid: Grid = GridAlignment.from_tiles(
            [self.tiles[grid_tile_index]], self.crs, None
        ).get_covering_grid([self.tiles[grid_tile_index]])
        tiles = self.tiles[:1] if self.tiles[0] is self.tiles[1] else self.tiles
        mosaics = [Mosaic(grid, (tile,), bands or tile.band_names[:1]) for tile in tiles]
        spans = [grid.get_covering_window(box) for box in self.bounding_boxes]
        counts = [
            grid.crop(span).coarsen(_SAMPLE_SIDE_CELLS, _SAMPLE_SIDE_CELLS).full_window
            for span in spans
        ]
        ends = np.cumsum([count.rows * count.columns for count in counts])
        window_ids = np.random.default_rng(0).choice(
            ends[-1], min(ends[-1], _MAX_SAMPLE_WINDOWS), False
        )
        for window_id in window_ids.tolist():
            span_index = int(np.searchsorted(ends, window_id, "right"))
            span = spans[span_index]
            (i, j) = divmod(int(ends[span_index]) - 1 - window_id, counts[span_index].columns)
            window = Window(span.row, span.column, _SAMPLE_SIDE_CELLS, _SAMPLE_SIDE_CELLS)
            window = (
                window.translate(i * _SAMPLE_SIDE_CELLS, j * _SAMPLE_SIDE_CELLS).intersect(span)
                or span
            )
            values = np.concatenate(
                [mosaic.read_window(window) for mosaic in mosaics] * (2 // len(tiles))
            )
            values[:, np.isnan(values).any(axis=0)] = np.nan
            if not np.isnan(values[0]).all():
                yield values

    def sample_common_cells(self, window_count: int, bands: tuple[str, ...] = ()) -> np.ndarray:
        """Return (tile, band, cell) from `window_count` sample windows of the coarser tile."""
        windows = self.iter_sample_windows(int(np.argmax(self.cell_sizes_m)), bands)
        cells = [values[:, np.isfinite(values[0])] for values in islice(windows, window_count)]
        band_count = len(bands) or 1
        return np.hstack([np.empty((2 * band_count, 0)), *cells]).reshape(2, band_count, -1)


def _sum_box_areas(boxes: Sequence[Bounds]) -> float:
    return sum((east - west) * (north - south) for west, south, east, north in boxes)


def find_overlaps(
    tiles: Sequence[Tile], crs: str | None, min_width_cells: float = 0.5
) -> list[TileOverlap]:
    """Return the pairs of tiles that share more than `min_width_cells` in each direction."""
    if len(tiles) < 2:
        return []
    import shapely

    parts = [get_footprints(tile, crs) for tile in tiles]
    edges = np.array([box for boxes in parts for box in boxes])
    owners = np.repeat(np.arange(len(tiles)), [len(boxes) for boxes in parts])
    cells = np.array([max(get_cell_size(tile, crs)) for tile in tiles])
    shapes = shapely.box(*edges.T)
    tree, starts = shapely.STRtree(shapes), np.searchsorted(owners, np.arange(len(tiles) + 1))
    boxes_by_pair: dict[tuple[int, int], list[Bounds]] = defaultdict(list)
    for tile_index in range(len(tiles)):
        tile_boxes, others = tree.query(shapes[starts[tile_index] : starts[tile_index + 1]])
        tile_boxes, partners = edges[tile_boxes + starts[tile_index]], owners[others]
        low = np.maximum(tile_boxes, edges[others])[:, :2]
        high = np.minimum(tile_boxes, edges[others])[:, 2:]
        is_overlap = (partners != tile_index) & (
            (high - low).min(1) > np.maximum(cells[tile_index], cells[partners]) * min_width_cells
        )
        common, partners = np.hstack([low, high])[is_overlap], partners[is_overlap]
        partner_indices, groups = np.unique(partners, return_inverse=True)
        areas = np.bincount(groups, (high - low)[is_overlap].prod(axis=1))
        for partner in partner_indices[np.lexsort((abs(partner_indices - tile_index), -areas))][
            :_MAX_OVERLAPS_PER_TILE
        ].tolist():
            pair = min(tile_index, partner), max(tile_index, partner)
            boxes_by_pair[pair] = boxes_by_pair[pair] or list(
                map(tuple, common[partners == partner].tolist())
            )
    return [
        TileOverlap((a, b), (tiles[a], tiles[b]), tuple(boxes), crs)
        for (a, b), boxes in sorted(boxes_by_pair.items())
    ]
