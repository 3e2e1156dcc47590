"""The geometry of north-up grids and their windows. This module performs no I/O."""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

from msgspec import structs

from urbanchunks.engine.storage.documents import JsonObject, encode_document
from urbanchunks.engine.storage.schemas import GridSchema

Bounds = tuple[float, float, float, float]  # west, south, east, north

# Edges closer than this fraction of a cell are treated as coincident.
SNAP_TOLERANCE_CELLS = 1e-3


class Window(NamedTuple):
    """A rectangle of cells: its top-left index and its size. It may extend beyond its grid."""

    row: int
    column: int
    rows: int
    columns: int

    @property
    def shape(self) -> tuple[int, int]:
        """(rows, columns)."""
        return self.rows, self.columns

    def pad(self, rows: int, columns: int) -> Window:
        """Return the window extended by `rows` above and below, and by `columns` on each side."""
        return Window(
            self.row - rows, self.column - columns, self.rows + 2 * rows, self.columns + 2 * columns
        )

    def translate(self, rows: int, columns: int) -> Window:
        """Return the window shifted south by `rows` and east by `columns`."""
        return Window(self.row + rows, self.column + columns, self.rows, self.columns)

    def intersect(self, other: Window) -> Window | None:
        """Return the intersection with `other`, or None if it is empty."""
        row, column = max(self.row, other.row), max(self.column, other.column)
        rows = min(self.row + self.rows, other.row + other.rows) - row
        columns = min(self.column + self.columns, other.column + other.columns) - column
        return Window(row, column, rows, columns) if rows > 0 and columns > 0 else None

    def to_slices(self, outer: Window) -> tuple[slice, slice]:
        """Return the slices that select this window from an array that covers `outer`."""
        row, column = self.row - outer.row, self.column - outer.column
        return slice(row, row + self.rows), slice(column, column + self.columns)

    def iter_block_indices(self, block_rows: int, block_columns: int) -> Iterator[tuple[int, int]]:
        """Yield the index of each block that intersects the window. Blocks start at cell (0, 0)."""
        across = range(
            self.column // block_columns, (self.column + self.columns - 1) // block_columns + 1
        )
        for i in range(self.row // block_rows, (self.row + self.rows - 1) // block_rows + 1):
            for j in across:
                yield i, j

    def iter_subwindows(self, max_rows: int, max_columns: int) -> Iterator[Window]:
        """Partition the window into subwindows of at most `max_rows` by `max_columns` cells."""
        for i in range(0, self.rows, max_rows):
            for j in range(0, self.columns, max_columns):
                size = min(max_rows, self.rows - i), min(max_columns, self.columns - j)
                yield Window(self.row + i, self.column + j, *size)


@dataclass(frozen=True)
class Grid:
    """A north-up grid. Lengths are in the units of its CRS, which are `unit_m` metres each."""

    west: float
    north: float
    cell_x: float
    cell_y: float
    rows: int
    columns: int
    crs: str | None = None  # WKT
    unit_m: float = 1.0

    @property
    def full_window(self) -> Window:
        """The window of all cells."""
        return Window(0, 0, self.rows, self.columns)

    @property
    def affine(self) -> tuple[float, float, float, float, float, float]:
        """The affine transform's coefficients, in rasterio's order."""
        return self.cell_x, 0.0, self.west, 0.0, -self.cell_y, self.north

    @property
    def bounds(self) -> Bounds:
        """West, south, east and north."""
        south, east = self.north - self.rows * self.cell_y, self.west + self.columns * self.cell_x
        return self.west, south, east, self.north

    @property
    def cell_m(self) -> tuple[float, float]:
        """A cell's height and width in metres."""
        return self.cell_y * self.unit_m, self.cell_x * self.unit_m

    @property
    def cell_m2(self) -> float:
        """A cell's area in square metres."""
        return math.prod(self.cell_m)

    def crop(self, window: Window) -> Grid:
        """Return the subgrid that `window` covers."""
        west, north = self.west + window.column * self.cell_x, self.north - window.row * self.cell_y
        return replace(self, west=west, north=north, rows=window.rows, columns=window.columns)

    def get_covering_window(self, bounds: Bounds) -> Window:
        """Return the smallest window that covers `bounds`."""
        west, south, east, north = bounds
        row = math.floor((self.north - north) / self.cell_y + SNAP_TOLERANCE_CELLS)
        column = math.floor((west - self.west) / self.cell_x + SNAP_TOLERANCE_CELLS)
        end_row = math.ceil((self.north - south) / self.cell_y - SNAP_TOLERANCE_CELLS)
        end_column = math.ceil((east - self.west) / self.cell_x - SNAP_TOLERANCE_CELLS)
        return Window(row, column, max(end_row - row, 1), max(end_column - column, 1))

    def align_window(self, window: Window, block_rows: int, block_columns: int) -> Window:
        """Expand `window` to whole blocks of `block_rows` by `block_columns` cells.

        Blocks are aligned to the CRS origin, so clipping or adding a tile does not move them.
        """
        above = (
            math.floor(-self.north / self.cell_y + SNAP_TOLERANCE_CELLS) + window.row
        ) % block_rows
        left = (
            math.floor(self.west / self.cell_x + SNAP_TOLERANCE_CELLS) + window.column
        ) % block_columns
        height = -(-(window.rows + above) // block_rows) * block_rows
        width = -(-(window.columns + left) // block_columns) * block_columns
        return Window(window.row - above, window.column - left, height, width)

    def coarsen(self, row_factor: int, column_factor: int) -> Grid:
        """Return a grid in which each cell covers `row_factor` by `column_factor` cells."""
        return replace(
            self,
            cell_x=self.cell_x * column_factor,
            cell_y=self.cell_y * row_factor,
            rows=-(-self.rows // row_factor),
            columns=-(-self.columns // column_factor),
        )

    def to_schema(self) -> GridSchema:
        """Return the stored form."""
        return GridSchema(*astuple(self))

    @classmethod
    def from_schema(cls, schema: GridSchema) -> Grid:
        """Convert from the stored form."""
        return cls(*structs.astuple(schema))

    def to_json(self) -> JsonObject:
        """Return the value of `grid` in `manifest.json` and `run.json`."""
        return encode_document(self.to_schema())
