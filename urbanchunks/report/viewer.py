"""Data for the report's map. Labels are `labels.tif` tiles, decompressed by the browser."""

import base64
import io
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from isal import isal_zlib

from urbanchunks.engine.data import reduction
from urbanchunks.engine.runtime.tasks import run_local_tasks
from urbanchunks.engine.storage.chunk_order import order_chunk_ids
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.grid import Grid, Window
from urbanchunks.engine.storage.label_map import LabelMap
from urbanchunks.gis.export.cog import CogLevel, compress_deflate
from urbanchunks.gis.export.pyramid import PyramidLevel, TileIndex, TilePart
from urbanchunks.results import preview
from urbanchunks.results.labelling_output import LabellingOutput

# These limits keep the page small enough to email or embed in a notebook.
_MAX_FULL_MAP_BYTES = 12 << 20
_MAX_OVERVIEW_BYTES = 4 << 20  # used when the full map is too large and crops are shown instead
_MAX_BOOKMARKS = 8
_SPARSE_FRACTION = 0.01  # of the bounding box: a map with less data looks blank when zoomed out
# About a large screen's pixel count. It compresses poorly, and slows every command.
_MAX_HILLSHADE_TILES = 9
_SHADE_COUNT = 16  # visually sufficient, and compresses twice as well as 256 shades
_NODATA_SHADE = 255
_SHADOW_RGB, _LIGHT_RGB = (30, 30, 30), (255, 255, 255)
_CERTAIN_RGB, _UNCERTAIN_RGB = (250, 248, 240), (84, 20, 110)


@dataclass(frozen=True)
class EncodedTiles:
    """Deflated square tiles in base 64, by `row,column`. A pixel is `step` cells wide."""

    step: int
    tile_size: int
    tiles: dict[str, str]

    def to_json(self) -> dict[str, object]:
        """Return the keys that `map.js` reads."""
        return {"step": self.step, "side": self.tile_size, "tiles": self.tiles}


@dataclass(frozen=True)
class ViewerLayer:
    """A paletted image. Pixel values outside `palette` are transparent."""

    palette: list[tuple[int, ...]]
    levels: list[EncodedTiles]  # of the whole map, the finest first
    crops: EncodedTiles | None = None  # at full resolution, where the finest level is not

    def to_json(self) -> dict[str, object]:
        """Return the keys that `map.js` reads."""
        return {
            "palette": self.palette,
            "levels": [level.to_json() for level in self.levels],
            "crops": self.crops and self.crops.to_json(),
        }


@dataclass(frozen=True)
class MapViewer:
    """The data that `map.js` draws."""

    grid: Grid
    labels: ViewerLayer
    hillshade: ViewerLayer | None
    uncertainty: ViewerLayer | None
    bookmarks: list[Window]  # navigation targets: the crops, or the patches of a sparse map
    is_sparse: bool  # if True, the viewer opens at the first bookmark
    preview_png: (
        str  # a small PNG in base 64, shown until the tiles are drawn, or if scripts are off
    )

    def to_json(self) -> dict[str, object]:
        """Return the keys that `map.js` reads."""
        return {
            "grid": {
                "west": self.grid.west,
                "north": self.grid.north,
                "cell_x": self.grid.cell_x,
                "cell_y": self.grid.cell_y,
                "rows": self.grid.rows,
                "columns": self.grid.columns,
                "unit_m": self.grid.unit_m,
            },
            "labels": self.labels.to_json(),
            "hillshade": self.hillshade and self.hillshade.to_json(),
            "uncertainty": self.uncertainty and self.uncertainty.to_json(),
            "places": self.bookmarks,
            "sparse": self.is_sparse,
        }


def build_map_viewer(
    grid: Grid,
    labelling_output: LabellingOutput,
    stored_levels: list[CogLevel],
    elevation: ChunkedArray | None,
) -> MapViewer:
    """Return the map of a result whose `labels.tif` has the levels `stored_levels`."""
    displayed_levels, full = _select_levels(stored_levels), stored_levels[0]
    side, is_cropped = full.level.tile_side, displayed_levels[0] is not full
    is_sparse = len(full.byte_ranges) * side**2 < _SPARSE_FRACTION * grid.rows * grid.columns
    bookmark_tiles = _select_dispersed_tiles(full) if is_cropped or is_sparse else []
    crops = bookmark_tiles if is_cropped else []
    labels = ViewerLayer(
        [entry.rgb for entry in labelling_output.label_map.legend],
        [_copy_tiles(level, level.byte_ranges) for level in displayed_levels],
        _copy_tiles(full, crops) if crops else None,
    )
    return MapViewer(
        grid,
        labels,
        _build_hillshade_layer(grid, elevation, stored_levels, crops) if elevation else None,
        _build_uncertainty_layer(grid, labelling_output),
        [Window(row * side, column * side, side, side) for row, column in bookmark_tiles],
        is_sparse,
        _encode_preview_png(stored_levels[-1], labelling_output.label_map),
    )


def _select_levels(stored_levels: list[CogLevel]) -> list[CogLevel]:
    totals = np.cumsum([level.size_bytes for level in reversed(stored_levels)])
    if totals[-1] <= _MAX_FULL_MAP_BYTES:
        return stored_levels
    return stored_levels[-max(1, int((totals <= _MAX_OVERVIEW_BYTES).sum())) :]


def _select_dispersed_tiles(stored_level: CogLevel) -> list[TileIndex]:
    """Select tiles by farthest-point sampling, weighted by compressed size."""
    tiles = np.array(list(stored_level.byte_ranges))
    tile_bytes = np.array([size for _, size in stored_level.byte_ranges.values()], float)
    selected = [int(tile_bytes.argmax())]
    distances = np.full(len(tiles), np.inf)
    while len(selected) < _MAX_BOOKMARKS:
        distances = np.minimum(distances, np.abs(tiles - tiles[selected[-1]]).max(axis=1) - 1)
        if distances.max() <= 0:  # every other tile touches a chosen one
            break
        selected.append(int((distances * tile_bytes).argmax()))
    return sorted((row, column) for row, column in tiles[selected].tolist())


def _encode_tiles(
    step: int, tile_size: int, compressed_tiles: Iterable[tuple[TileIndex, bytes]]
) -> EncodedTiles:
    texts = {
        f"{row},{column}": base64.b64encode(data).decode()
        for (row, column), data in compressed_tiles
    }
    return EncodedTiles(step, tile_size, texts)


def _copy_tiles(stored_level: CogLevel, tiles: Iterable[TileIndex]) -> EncodedTiles:
    return _encode_tiles(
        stored_level.level.decimation,
        stored_level.level.tile_side,
        ((t, stored_level.read_tile(t)) for t in tiles),
    )


def _build_hillshade_layer(
    grid: Grid, elevation: ChunkedArray, stored_levels: list[CogLevel], crops: list[TileIndex]
) -> ViewerLayer:
    label_level = next(
        stored.level for stored in stored_levels if len(stored.byte_ranges) <= _MAX_HILLSHADE_TILES
    )
    overview = PyramidLevel.from_array(elevation, label_level.tile_side, label_level.decimation)
    full = PyramidLevel.from_array(elevation, label_level.tile_side, 1) if crops else overview
    crops = [tile for tile in crops if tile in full.chunks_by_tile]
    return ViewerLayer(
        _build_colour_ramp(_SHADOW_RGB, _LIGHT_RGB),
        [_compute_hillshade_tiles(grid, overview, list(overview.chunks_by_tile))],
        _compute_hillshade_tiles(grid, full, crops) if crops else None,
    )


def _compute_hillshade_tiles(
    grid: Grid, level: PyramidLevel, tiles: list[TileIndex]
) -> EncodedTiles:
    # Each worker reads the chunks that it has cached, and only their decimated cells travel.
    chunk_indices = {index for tile in tiles for index in level.chunks_by_tile[tile]}
    parts = reduction.reduce_chunks(
        "read-elevations",
        order_chunk_ids(level.array, chunk_indices),
        partial(_read_tile_parts, level, tiles),
        operator.add,
        chunk_bytes=level.array.chunk_bytes,
    )
    pixel_m = grid.coarsen(level.decimation, level.decimation).cell_m
    compressed = run_local_tasks(
        [partial(_compute_hillshade_tile, level, tile, parts, pixel_m) for tile in tiles]
    )
    return _encode_tiles(level.decimation, level.tile_side, zip(tiles, compressed, strict=True))


def _read_tile_parts(
    level: PyramidLevel, tiles: list[TileIndex], chunk_id: int
) -> list[tuple[TileIndex, TilePart]]:
    index = level.array.get_chunk_index(chunk_id)
    return [
        (tile, TilePart(part.window, part.cells.copy()))
        for tile in tiles
        if (part := level.read_part(tile, index))
    ]


def _compute_hillshade_tile(
    level: PyramidLevel,
    tile_index: TileIndex,
    parts: list[tuple[TileIndex, TilePart]],
    pixel_m: tuple[float, float],
) -> bytes:
    """Compute one tile's hillshade, lit from the north-west at an altitude of 45 degrees."""
    own_parts = (part for tile, part in parts if tile == tile_index)
    heights = level.assemble_tile(tile_index, own_parts)[..., 0]
    south, east = (np.where(np.isnan(slope), 0, slope) for slope in np.gradient(heights, *pixel_m))
    light = (math.sqrt(0.5) + (east + south) / 2) / np.sqrt(1 + east**2 + south**2)
    light[np.isnan(heights)] = np.nan
    return _quantise_and_compress(light)


def _build_uncertainty_layer(grid: Grid, labelling_output: LabellingOutput) -> ViewerLayer | None:
    k, step = len(labelling_output.label_map.legend), preview.get_preview_stride(grid)
    if not labelling_output.max_memberships or k == 1:
        return None
    side = max(grid.coarsen(step, step).full_window.shape)
    max_memberships = np.full((side, side), np.nan, np.float32)
    for index, part in labelling_output.max_memberships.items():
        row, column, _ = preview.select_preview_cells(
            grid, labelling_output.label_map.labels.get_chunk_window(index)
        )
        max_memberships[row : row + part.shape[0], column : column + part.shape[1]] = part
    compressed = _quantise_and_compress((1 - max_memberships) / (1 - 1 / k))
    return ViewerLayer(
        _build_colour_ramp(_CERTAIN_RGB, _UNCERTAIN_RGB),
        [_encode_tiles(step, side, [((0, 0), compressed)])],
    )


def _quantise_and_compress(values: np.ndarray) -> bytes:
    """Return values from 0 to 1, or NaN, as a deflated tile."""
    shades = np.where(
        np.isnan(values), _NODATA_SHADE, np.clip(values, 0, 1) * (_SHADE_COUNT - 1) + 0.5
    )
    return compress_deflate(shades.astype(np.uint8))


def _build_colour_ramp(low: tuple[int, ...], high: tuple[int, ...]) -> list[tuple[int, ...]]:
    return list(map(tuple, np.linspace(low, high, _SHADE_COUNT).astype(int).tolist()))


def _encode_preview_png(coarsest_level: CogLevel, label_map: LabelMap) -> str:
    from PIL import Image

    level, (rows, columns) = coarsest_level.level, coarsest_level.level.shape
    if not coarsest_level.byte_ranges:
        return ""
    labels = np.frombuffer(
        isal_zlib.decompress(coarsest_level.read_tile((0, 0))), label_map.labels.dtype
    )
    colours = np.array([*(entry.rgb for entry in label_map.legend), _LIGHT_RGB], np.uint8)
    pixels = colours.take(labels.reshape(level.tile_side, -1)[:rows, :columns], axis=0, mode="clip")
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()
