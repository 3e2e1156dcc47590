"""Mosaicking of tiles onto one grid: overlap priority and resampling."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import compress, groupby

import numpy as np
from affine import Affine

from urbanchunks.engine.storage.grid import SNAP_TOLERANCE_CELLS, Bounds, Grid, Window
from urbanchunks.gis.crs import get_transformer, parse_crs, transform_bounds
from urbanchunks.gis.ingest.outliers import RasterOutlierFilter, get_outlier_radius_cells
from urbanchunks.gis.readers.nodata import check_elevation_range, is_elevation_out_of_range
from urbanchunks.gis.readers.tile import Tile
from urbanchunks.io.rasterio_warnings import ignore_geotransform_warning

# A warp reads at most this many source values at once.
_MAX_WARP_VALUES = 4 << 20

ignore_geotransform_warning()


def get_cell_size(tile: Tile, crs: str | None) -> tuple[float, float]:
    """Return a tile's cell width and height in the units of `crs`, free of rounding noise."""
    a, b, _, d, e, _ = tile.transform[:6]
    if tile.crs == crs or tile.crs is None or crs is None:
        return float(f"{math.hypot(a, d):.11g}"), float(f"{math.hypot(b, e):.11g}")
    centre = tile.get_bounds(Window(tile.shape[0] // 2, tile.shape[1] // 2, 1, 1))
    x, y = get_transformer(tile.crs, crs).transform(
        [centre[0], centre[0] + a, centre[0] + b], [centre[1], centre[1] + d, centre[1] + e]
    )
    area = abs((x[1] - x[0]) * (y[2] - y[0]) - (x[2] - x[0]) * (y[1] - y[0]))
    side = float(f"{math.sqrt(area):.2g}")
    return side, side


def sort_by_priority(tiles: Iterable[Tile], crs: str | None) -> list[Tile]:
    """Return `tiles` in descending priority: newest, then finest, then by name."""
    by_cell = sorted(
        tiles,
        key=lambda tile: (
            math.prod(get_cell_size(tile, crs)),
            tile.crs != crs,
            tile.crs or "",
            str(tile.file),
        ),
    )
    return sorted(by_cell, key=lambda tile: tile.survey_date, reverse=True)


def get_footprints(tile: Tile, crs: str | None) -> list[Bounds]:
    """Return boxes, in `crs`, that hold all of a tile's data."""
    parts = tile.data_windows or (tile.full_window,)
    return [transform_bounds(tile.get_bounds(part), tile.crs, crs, tile.file) for part in parts]


def _get_aligned_offset(tile: Tile, transform: Affine, crs: str | None) -> tuple[int, int] | None:
    """Return the tile's (row, column) offset, if its cells are aligned with `transform`."""
    if tile.crs != crs:
        return None
    a, b, column, d, e, row = (~transform @ tile.transform)[:6]
    drift = max(abs(a - 1), abs(b), abs(d), abs(e - 1)) * max(tile.shape)
    if max(drift, abs(row - round(row)), abs(column - round(column))) > SNAP_TOLERANCE_CELLS:
        return None
    return round(row), round(column)


@dataclass(frozen=True)
class RasterLayer:
    """The tiles of one layer in descending priority, and the bands to read from them."""

    tiles: tuple[Tile, ...]
    bands: tuple[str, ...]
    is_elevation: bool = False  # whether the first band is checked as heights
    outlier_filter: RasterOutlierFilter | None = None  # drops isolated heights
    is_categorical: bool = False  # whether the values are class codes, which are never averaged
    class_codes: tuple[float, ...] = ()  # if given, each band is the indicator of one of these

    def to_mosaic(self, grid: Grid) -> Mosaic:
        """Return the tiles as one mosaic on `grid`."""
        return Mosaic(grid, self.tiles, self.bands, replace(self, tiles=()))


@dataclass(frozen=True)
class Mosaic:
    """Prioritised `tiles` on `grid`. A band that a tile lacks is read as NaN."""

    grid: Grid
    tiles: tuple[Tile, ...]
    bands: tuple[str, ...]
    layer: RasterLayer = RasterLayer((), ())  # how values are checked and resampled

    def estimate_max_block_count(self, block_rows: int, block_columns: int) -> int:
        """Return an upper bound on the number of blocks from `split_into_blocks`."""
        boxes = (box for tile in self.tiles for box in get_footprints(tile, self.grid.crs))
        windows = filter(
            None,
            (self.grid.get_covering_window(box).intersect(self.grid.full_window) for box in boxes),
        )
        count = sum((w.rows // block_rows + 2) * (w.columns // block_columns + 2) for w in windows)
        return min(count, math.prod(self.grid.coarsen(block_rows, block_columns).full_window.shape))

    def split_into_blocks(
        self, block_rows: int, block_columns: int, halo_cells: int = 0
    ) -> dict[tuple[int, int], Mosaic]:
        """Return, for each block with data, a mosaic of the tiles within `halo_cells`."""
        tiles_by_block: dict[tuple[int, int], dict[int, Tile]] = defaultdict(dict)
        touched: set[tuple[int, int]] = set()
        for rank, tile in enumerate(self.tiles):
            # Resampling reads a little past the edge of what it writes.
            cell = max(get_cell_size(tile, self.grid.crs)) / min(self.grid.cell_x, self.grid.cell_y)
            margin = halo_cells + (0 if self.is_aligned(tile) else math.ceil(2 * cell) + 1)
            if self.layer.outlier_filter:
                margin += math.ceil(cell * get_outlier_radius_cells(self._get_cell_size_m(tile)))
            for bounds in get_footprints(tile, self.grid.crs):
                window = self.grid.get_covering_window(bounds)
                if inside := window.intersect(self.grid.full_window):
                    touched.update(inside.iter_block_indices(block_rows, block_columns))
                if padded_window := window.pad(margin, margin).intersect(self.grid.full_window):
                    for block in padded_window.iter_block_indices(block_rows, block_columns):
                        tiles_by_block[block][rank] = tile
        return {b: replace(self, tiles=tuple(tiles_by_block[b].values())) for b in sorted(touched)}

    def read_window(self, window: Window) -> np.ndarray:
        """Return (band, row, column). Each cell comes from the top-priority tile with data."""
        values = None
        for aligned_tiles in self._iter_aligned_groups():
            if self.is_aligned(aligned_tiles[0]):
                group_values = self._read_filtered(aligned_tiles, Affine(*self.grid.affine), window)
            else:
                group_values = self._resample_tiles(aligned_tiles, window)
            if values is None:
                values = group_values
            else:
                _fill_missing(values, group_values)
        values = self._allocate_missing(window) if values is None else values
        if self.layer.class_codes:
            indicators = values == np.array(self.layer.class_codes, np.float32)[:, None, None]
            return np.where(np.isnan(values), np.float32(np.nan), indicators)
        return values

    def is_aligned(self, tile: Tile) -> bool:
        """Return whether `tile` is aligned with the grid, and so needs no resampling."""
        return _get_aligned_offset(tile, Affine(*self.grid.affine), self.grid.crs) is not None

    def _iter_aligned_groups(self) -> Iterator[list[Tile]]:
        """Yield runs of mutually aligned tiles, which are joined first to avoid seams."""
        for _, group in groupby(
            self.tiles, lambda tile: (tile.survey_date, get_cell_size(tile, tile.crs))
        ):
            remaining_tiles = list(group)
            while remaining_tiles:
                shared = [
                    _get_aligned_offset(t, remaining_tiles[0].transform, remaining_tiles[0].crs)
                    is not None
                    for t in remaining_tiles
                ]
                yield list(compress(remaining_tiles, shared))
                remaining_tiles = [
                    tile
                    for tile, is_grouped in zip(remaining_tiles, shared, strict=True)
                    if not is_grouped
                ]

    def _get_cell_size_m(self, tile: Tile) -> float:
        return max(get_cell_size(tile, self.grid.crs)) * self.grid.unit_m

    def _allocate_missing(self, window: Window) -> np.ndarray:
        depth = 1 if self.layer.class_codes else len(self.bands)
        return np.full((depth, *window.shape), np.nan, np.float32)

    def _read_filtered(self, tiles: list[Tile], transform: Affine, window: Window) -> np.ndarray:
        """Return a window of tiles that are all on `transform`, with any heights checked."""
        values = self._merge_tiles(tiles, transform, window)
        if self.layer.outlier_filter and not all(tile.is_preprocessed for tile in tiles):
            self.layer.outlier_filter.drop_outliers(
                values[:1],
                window,
                lambda wider: self._merge_tiles(tiles, transform, wider)[:1],
                self._get_cell_size_m(tiles[0]),
                transform,
            )
        if (
            self.layer.is_elevation
            and (is_out_of_range := is_elevation_out_of_range(values[0])).any()
        ):
            for tile in tiles:
                check_elevation_range(
                    self._merge_tiles([tile], transform, window)[0, is_out_of_range], tile.file
                )
        return values

    def _merge_tiles(self, tiles: list[Tile], transform: Affine, window: Window) -> np.ndarray:
        out = None
        for tile in tiles:
            _, _, column, _, _, row = (round(v) for v in (~transform @ tile.transform)[:6])
            if part := tile.full_window.translate(row, column).intersect(window):
                values = tile.read_window(part.translate(-row, -column))
                if tile.band_names != self.bands and not self.layer.class_codes:
                    values_by_band = dict(zip(tile.band_names, values, strict=True))
                    values = self._allocate_missing(part)
                    for band, name in zip(values, self.bands, strict=True):
                        band[:] = values_by_band.get(name, np.nan)
                if out is None and part == window:
                    out = values
                else:
                    out = self._allocate_missing(window) if out is None else out
                    _fill_missing(out[:, *part.to_slices(window)], values)
        return self._allocate_missing(window) if out is None else out

    def _resample_tiles(self, tiles: list[Tile], window: Window) -> np.ndarray:
        from rasterio.warp import Resampling, reproject

        first, target, out = tiles[0], self.grid.crop(window), self._allocate_missing(window)
        west, south, east, north = transform_bounds(
            target.bounds, target.crs, first.crs, first.file
        )
        if first.crs and parse_crs(first.crs).is_geographic:
            # Transformed longitudes are within 180 degrees of 0, but the tile's may exceed that
            # range.
            centre = (first.get_bounds()[0] + first.get_bounds()[2]) / 2
            west, east = (edge + 360 * round((centre - edge) / 360) for edge in (west, east))
        corners = [~first.transform @ (x, y) for x in (west, east) for y in (south, north)]
        low, high = np.floor(np.min(corners, axis=0)), np.ceil(np.max(corners, axis=0))
        source = Window(int(low[1]), int(low[0]), *(high - low).astype(int)[::-1].tolist()).pad(
            3, 3
        )
        if math.prod(source.shape) * len(out) > _MAX_WARP_VALUES and max(window.shape) > 1:
            for part in window.iter_subwindows(-(-window.rows // 2), -(-window.columns // 2)):
                out[:, *part.to_slices(window)] = self._resample_tiles(tiles, part)
            return out
        values = self._read_filtered(tiles, first.transform, source)
        finer = max(get_cell_size(first, target.crs)) < 0.75 * min(target.cell_x, target.cell_y)
        if self.layer.is_categorical:
            resampling = Resampling.mode if finer else Resampling.nearest
        else:
            resampling = Resampling.average if finer else Resampling.bilinear
        plane = 'LOCAL_CS["plane",UNIT["metre",1]]'  # GDAL warps only between CRSs
        source_crs, target_crs = (
            (plane, plane) if first.crs == target.crs else (first.crs, target.crs)
        )
        for band, destination in zip(values, out, strict=True):
            reproject(
                band,
                destination,
                src_nodata=np.nan,
                dst_nodata=np.nan,
                src_transform=first.transform @ Affine.translation(source.column, source.row),
                dst_transform=Affine(*target.affine),
                src_crs=source_crs,
                dst_crs=target_crs,
                resampling=resampling,
                XSCALE=1,
                YSCALE=1,  # or GDAL would size its kernel by each window's shape
            )
        return out


def _fill_missing(values: np.ndarray, fallback_values: np.ndarray) -> None:
    np.copyto(values, fallback_values, where=np.isnan(values[0]))
