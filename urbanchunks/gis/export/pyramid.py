"""A sparse tile pyramid of an array. Only tiles that intersect a stored chunk exist."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from urbanchunks.engine.runtime.tasks import iter_prefetched
from urbanchunks.engine.storage.chunked_array import ChunkedArray, ChunkIndex
from urbanchunks.engine.storage.grid import Window

TileIndex = tuple[int, int]  # row and column, among the tiles of a level
TileEncoder = Callable[[np.ndarray], bytes | memoryview]

# Tiles are made in square blocks of up to this size. They straddle chunks, and a chunk costs as
# much to open as a tile of labels does to compress.
_MAX_BLOCK_BYTES = 4 << 20
_STRIP_BYTES = 256 << 10  # bands are interleaved in strips that stay in the processor's cache


class TilePart(NamedTuple):
    """The stored values that one chunk has in one tile."""

    window: Window  # in the level's pixels
    cells: np.ndarray


@dataclass(frozen=True)
class PyramidLevel:
    """Every `decimation`-th cell of a (y, x) or (band, y, x) array, in square tiles."""

    array: ChunkedArray
    tile_side: int
    decimation: int
    # The chunks under each tile, in row-major order of tiles.
    chunks_by_tile: dict[TileIndex, list[ChunkIndex]]

    @classmethod
    def from_array(cls, array: ChunkedArray, tile_side: int, decimation: int) -> PyramidLevel:
        """Return the level that has a tile wherever the array has a chunk."""
        tiles = defaultdict(list)
        for index in array.chunk_indices:
            for tile in array.get_chunk_window(index).iter_block_indices(
                tile_side * decimation, tile_side * decimation
            ):
                tiles[tile].append(index)
        return cls(array, tile_side, decimation, dict(sorted(tiles.items())))

    @property
    def shape(self) -> tuple[int, int]:
        """Its rows and columns of pixels."""
        rows, columns = self.array.shape[-2:]
        return -(-rows // self.decimation), -(-columns // self.decimation)

    @property
    def band_count(self) -> int:
        """The number of values in a pixel."""
        return self.array.shape[0] if len(self.array.shape) == 3 else 1

    @property
    def dtype(self) -> np.dtype:
        """The type of a pixel's values, after any unpacking."""
        return np.dtype(np.float32 if self.array.packing else self.array.dtype)

    @property
    def fill_value(self) -> float:
        """The value of a pixel with no data, after any unpacking."""
        return np.nan if self.array.packing else self.array.fill_value

    @property
    def tile_bytes(self) -> int:
        """The size of what `read_tile` returns."""
        return self.tile_side**2 * self.band_count * self.dtype.itemsize

    def get_tile_window(self, tile_index: TileIndex) -> Window:
        """Return the pixels of a tile."""
        return Window(
            tile_index[0] * self.tile_side,
            tile_index[1] * self.tile_side,
            self.tile_side,
            self.tile_side,
        )

    def read_tile(self, tile_index: TileIndex) -> np.ndarray:
        """Return a tile as (row, column, band), with the fill value where there is no chunk."""
        parts = (self.read_part(tile_index, index) for index in self.chunks_by_tile[tile_index])
        return self.assemble_tile(tile_index, filter(None, parts))

    def read_part(self, tile_index: TileIndex, chunk_index: ChunkIndex) -> TilePart | None:
        """Return the pixels that one chunk gives to a tile, as a view, if there are any."""
        step, chunk_window = self.decimation, self.array.get_chunk_window(chunk_index)
        pixels = _decimate_window(chunk_window, step)
        if not (window := pixels and pixels.intersect(self.get_tile_window(tile_index))):
            return None
        top, left = window.row * step - chunk_window.row, window.column * step - chunk_window.column
        cells = self.array.read_chunk(chunk_index)[..., top::step, left::step]
        return TilePart(window, cells[..., : window.rows, : window.columns])

    def assemble_tile(self, tile_index: TileIndex, parts: Iterable[TilePart]) -> np.ndarray:
        """Return the tile that has these `parts`, as `read_tile` does."""
        side, tile_window = self.tile_side, self.get_tile_window(tile_index)
        values = np.full((side, side, self.band_count), self.array.fill_value, self.array.dtype)
        for window, cells in parts:
            _interleave_bands(
                cells if cells.ndim == 3 else cells[None], values[window.to_slices(tile_window)]
            )
        return self.array.unpack(values)


def _interleave_bands(bands: np.ndarray, pixels: np.ndarray) -> None:
    if bands.strides[0] == bands.itemsize:
        pixels[:] = bands.transpose(1, 2, 0)
        return
    rows = max(1, _STRIP_BYTES // pixels[0].nbytes)
    for top in range(0, len(pixels), rows):
        strip = pixels[top : top + rows]
        for index, band in enumerate(bands):
            strip[..., index] = band[top : top + rows]


def _decimate_window(window: Window, decimation: int) -> Window | None:
    """Return the pixels of `window` at `decimation`, or None if there are none."""
    row, column = -(-window.row // decimation), -(-window.column // decimation)
    rows = -(-(window.row + window.rows) // decimation) - row
    columns = -(-(window.column + window.columns) // decimation) - column
    return Window(row, column, rows, columns) if rows and columns else None


def build_pyramid(
    array: ChunkedArray, tile_side: int, *, first_decimation: int
) -> list[PyramidLevel]:
    """Return the levels of `array`, from full resolution to the first that fits in one tile."""
    levels = [PyramidLevel.from_array(array, tile_side, 1)]
    while max(levels[-1].shape) > tile_side:
        levels.append(
            PyramidLevel.from_array(
                array, tile_side, max(first_decimation, 2 * levels[-1].decimation)
            )
        )
    return levels


class EncodedTile(NamedTuple):
    """One tile, ready for a file."""

    decimation: int
    tile_index: TileIndex
    data: bytes | memoryview


def iter_encoded_tiles(
    levels: list[PyramidLevel], encode: TileEncoder, thread_count: int
) -> Iterator[EncodedTile]:
    """Yield every tile of a pyramid, in one pass over its array and in unspecified order."""
    base_level = levels[0]
    block_side_tiles = max(
        candidate.decimation
        for candidate in levels
        if candidate is base_level
        or candidate.decimation**2 * candidate.tile_bytes <= _MAX_BLOCK_BYTES
    )
    blocks = PyramidLevel.from_array(base_level.array, base_level.tile_side * block_side_tiles, 1)
    fine = [level for level in levels if level.decimation <= block_side_tiles]
    coarse = [_OverviewAssembler(level, encode) for level in levels[len(fine) :]]
    # In Z order a coarse tile's blocks are consecutive, so each level has one incomplete tile at a
    # time.
    depth = (levels[-1].decimation // block_side_tiles).bit_length()
    order = sorted(
        blocks.chunks_by_tile, key=lambda t: [(t[0] >> n, t[1] >> n) for n in range(depth)][::-1]
    )
    for block, values, tiles in iter_prefetched(
        partial(_encode_block, blocks, fine, encode), order, thread_count
    ):
        yield from tiles
        for assembler in coarse:
            yield from assembler.add_block(block, values)
    for assembler in coarse:
        yield from assembler.flush_tile()


def _encode_block(
    block_level: PyramidLevel,
    levels: list[PyramidLevel],
    encode: TileEncoder,
    block_index: TileIndex,
) -> tuple[Window, np.ndarray, list[EncodedTile]]:
    """Return a block's window, its values and its encoded tiles at each of `levels`."""
    block = block_level.get_tile_window(block_index)
    values = block_level.read_tile(block_index)
    tiles = []
    for level in levels:
        pixels = Window(*(extent // level.decimation for extent in block))
        for tile in filter(
            level.chunks_by_tile.__contains__,
            pixels.iter_block_indices(level.tile_side, level.tile_side),
        ):
            part = values[:: level.decimation, :: level.decimation][
                level.get_tile_window(tile).to_slices(pixels)
            ]
            tiles.append(EncodedTile(level.decimation, tile, encode(part)))
    return block, values, tiles


class _OverviewAssembler:
    """Assembles the tiles of an overview level in which a tile spans several blocks."""

    def __init__(self, level: PyramidLevel, encode: TileEncoder) -> None:
        self.level = level
        self.encode = encode
        self.pending_tiles: dict[TileIndex, np.ndarray] = {}

    def add_block(self, block_window: Window, values: np.ndarray) -> Iterator[EncodedTile]:
        level = self.level
        step = self.level.decimation
        (tile,) = block_window.iter_block_indices(level.tile_side * step, level.tile_side * step)
        if tile not in self.pending_tiles:
            yield from self.flush_tile()
            shape = level.tile_side, level.tile_side, level.band_count
            self.pending_tiles[tile] = np.full(shape, level.fill_value, level.dtype)
        if pixels := _decimate_window(block_window, step):
            self.pending_tiles[tile][pixels.to_slices(level.get_tile_window(tile))] = values[
                ::step, ::step
            ]

    def flush_tile(self) -> Iterator[EncodedTile]:
        if self.pending_tiles:
            tile, values = self.pending_tiles.popitem()
            yield EncodedTile(self.level.decimation, tile, self.encode(values))
