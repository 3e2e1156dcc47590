"""A tile: one georeferenced block of cells, whatever file it comes from."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from affine import Affine

from urbanchunks.engine.limits import MAX_CELLS
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.grid import Bounds, Window
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Message, Option, build_message

_DATE_PATTERN = re.compile(
    r"(?<![a-z0-9])(199\d|20[0-4]\d)(?:-?([01]\d)-?([0-3]\d))?(?![a-z0-9])", re.I
)

# A pair such as 2015_2045 is a tile number, because no range of years ends that late.
_TILE_INDEX_PATTERN = re.compile(r"(?<!\d)\d{4}[-_](?!19|20[0-3]|[01])\d{4}(?!\d)")


class TileReader(Protocol):
    """Reads a tile's values lazily, with no I/O on construction."""

    def read_window(self, window: Window) -> np.ndarray:
        """Return float32 (band, row, column) for a window inside the tile. NaN is missing."""


class DecodeJob(NamedTuple):
    """A job that copies part of a file with no cheap random access into scratch chunks."""

    window: Window
    run: Callable[[], None]


@dataclass(frozen=True)
class Tile:
    """The georeferencing of a tile, and the reader of its values."""

    file: InputFile
    transform: Affine
    shape: tuple[int, int]
    crs: str | None
    band_names: tuple[str, ...]
    reader: TileReader
    z_unit_m: float | None = None  # None where unknown, or where the values are not heights
    data_windows: tuple[Window, ...] = ()  # the parts with data, where much of the tile has none
    decode_jobs: tuple[DecodeJob, ...] = ()  # to run before their windows are read
    vertical_datum: str | None = None
    notes: tuple[str | Message, ...] = ()  # assumptions made when opening the file
    # Whether urbanchunks produced the heights, so they are in metres and have no outliers.
    is_preprocessed: bool = False
    # the cell size that its source supports, if not its own
    native_resolution_m: float | None = None
    is_series: bool = False  # whether its bands are the steps of a third axis, such as time
    partial_bands: tuple[str, ...] = ()  # the bands that some of its cells with data lack

    def __post_init__(self) -> None:
        rows, columns = self.shape
        if rows * columns > MAX_CELLS:
            raise UserError(
                f"{self.file} claims {rows:,} x {columns:,} cells, past the limit of {MAX_CELLS:,}."
            )
        if not (np.isfinite(self.transform[:6]).all() and self.transform.determinant):
            raise UserError(f"{self.file} has no usable cell size or origin.")

    @property
    def full_window(self) -> Window:
        """The window of all cells."""
        return Window(0, 0, *self.shape)

    @cached_property
    def survey_date(self) -> str:
        """The date in the file's name or its two nearest parent directories; "" if unknown."""
        for name in self.file.path.parts[:-4:-1]:
            if dates := _DATE_PATTERN.findall(_TILE_INDEX_PATTERN.sub("", name)):
                return "".join(max(dates))
        return ""

    def get_bounds(self, window: Window | None = None) -> Bounds:
        """Return the bounding box of `window`, or of the whole tile."""
        row, column, rows, columns = window or self.full_window
        a, b, c, d, e, f = self.transform[:6]
        corners = [(i, j) for i in (row, row + rows) for j in (column, column + columns)]
        xs, ys = [a * j + b * i + c for i, j in corners], [d * j + e * i + f for i, j in corners]
        return min(xs), min(ys), max(xs), max(ys)

    def read_window(self, window: Window) -> np.ndarray:
        """Return (band, row, column), with heights in metres."""
        values = self.reader.read_window(window)
        if self.z_unit_m not in (None, 1):
            values = (values * np.float64(self.z_unit_m)).astype(np.float32)
        return values

    def select_bands(self, new_names: Mapping[str, str]) -> Tile:
        """Return the tile with only the bands in `new_names`, a map of old to new names."""
        band_indices = tuple(map(self.band_names.index, new_names))
        is_identity = band_indices == tuple(range(len(self.band_names)))
        reader = self.reader if is_identity else BandSubsetReader(self.reader, band_indices)
        return replace(self, band_names=tuple(new_names.values()), reader=reader)


@dataclass(frozen=True)
class BandSubsetReader:
    """Reads the bands at `band_indices` from another reader."""

    reader: TileReader
    band_indices: tuple[int, ...]

    def read_window(self, window: Window) -> np.ndarray:
        """Return (band, row, column)."""
        return self.reader.read_window(window)[list(self.band_indices)]


@dataclass(frozen=True)
class ChunkedTileReader:
    """Reads a tile from chunked arrays, each with one or more bands."""

    arrays: tuple[ChunkedArray, ...]
    origin: tuple[int, int] = (0, 0)  # the row and column of the tile's first cell in them

    def read_window(self, window: Window) -> np.ndarray:
        """Return (band, row, column)."""
        window = window.translate(*self.origin)
        parts = [array.read_window(window).reshape(-1, *window.shape) for array in self.arrays]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


@dataclass(frozen=True)
class BandStackReader:
    """Concatenates the bands of several readers of the same shape."""

    readers: tuple[TileReader, ...]

    def read_window(self, window: Window) -> np.ndarray:
        """Return (band, row, column)."""
        return np.concatenate([part.read_window(window) for part in self.readers])


def merge_variable_tiles(variables: list[Tile]) -> Tile:
    """Return the largest variables of one file as one tile."""
    first = max(variables, key=lambda tile: tile.shape[0] * tile.shape[1])
    tiles = [tile for tile in variables if tile.shape == first.shape]
    notes = [note for tile in tiles for note in tile.notes]
    if smaller := [
        band for tile in variables if tile.shape != first.shape for band in tile.band_names
    ]:
        notes.append(
            build_message(
                t"Left out {format_names(smaller)}, on a smaller grid. See {Option('columns')}."
            )
        )
    return replace(
        first,
        notes=tuple(notes),
        band_names=make_names_unique([band for tile in tiles for band in tile.band_names]),
        reader=BandStackReader(tuple(tile.reader for tile in tiles)),
        decode_jobs=tuple(job for tile in tiles for job in tile.decode_jobs),
        is_series=any(tile.is_series for tile in tiles),
    )


def make_names_unique(names: list[str]) -> tuple[str, ...]:
    """Return bands' names, numbered if any two are the same."""
    if len(set(names)) == len(names):
        return tuple(names)
    return tuple(f"{name}_{band_number}" for band_number, name in enumerate(names, 1))
