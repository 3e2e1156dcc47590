"""Class grids as reference data, resampled to the map by nearest neighbour."""

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Protocol

import numpy as np
from affine import Affine

from urbanchunks.engine.data import reduction
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MB, MemoryEstimate
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.grid import SNAP_TOLERANCE_CELLS, Grid, Window
from urbanchunks.gis.accuracy.label_burner import LabelBurner, WindowCodes
from urbanchunks.gis.accuracy.reference_data import (
    CodeLabelCounts,
    ContingencyTable,
    CoverageReferenceData,
)
from urbanchunks.gis.crs import format_datum_shift_warning, get_transformer, transform_bounds
from urbanchunks.notes import log_note

ClassWindowReader = Callable[[Window], np.ma.MaskedArray]

# Horizontally adjacent, so that a striped raster is not decoded again per chunk.
_CHUNKS_PER_JOB = 16
# Cells of the map and of the reference raster held in memory at once.
_MAX_STRIP_CELLS, _MAX_READ_CELLS = 1 << 19, 1 << 21
_MIN_STRIP_ROWS = 32
_CONTROL_POINT_SPACING_CELLS = 32  # reprojection is nearly linear over this distance
_TASK_BYTES = 72 * MB


class ClassRaster(Protocol):
    """A grid of class codes, which does no I/O until it is opened."""

    @property
    def transform(self) -> Affine:
        """The affine transform from (column, row) to CRS coordinates."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The row and column counts."""

    @property
    def crs(self) -> str | None:
        """The CRS, or None if unknown."""

    def open_reader(self) -> AbstractContextManager[ClassWindowReader]:
        """Yield a function that reads a window's codes, with nodata masked."""


type _Job = tuple[Window, list[ClassRaster]]  # whole chunks, and the tiles that meet them


@dataclass(frozen=True, kw_only=True)
class GridReferenceData(CoverageReferenceData):
    """Tiles of class codes. Where they overlap, the first tile with a class has priority."""

    tiles: list[ClassRaster]
    class_names: dict[int, str]
    max_class_count: int  # an upper bound, for the memory estimate
    decoder_bytes: int = 0
    has_same_legend: bool = False

    def estimate_memory(self) -> MemoryEstimate:
        """Return the memory that `cross_tabulate` takes."""
        return self._estimate_counting_memory(
            _TASK_BYTES + self.decoder_bytes, self.max_class_count
        )

    def get_class_name(self, code: int) -> str:
        """Return the class that a code stands for."""
        return self.class_names.get(code, str(code))

    def cross_tabulate(self, executor: Executor) -> ContingencyTable:
        """Count the cells that have both a label and a class."""
        return replace(super().cross_tabulate(executor), has_same_legend=self.has_same_legend)

    def count_samples(self, executor: Executor) -> CodeLabelCounts:
        """Count the cells by code and label."""
        labels, jobs = self.label_map.labels, self._list_jobs()
        count_job = partial(_count_window, jobs, labels, self.grid, self.k)
        return self._sum_job_counts(
            range(len(jobs)), count_job, _CHUNKS_PER_JOB * labels.chunk_bytes
        )

    def burn_labels(self, burner: LabelBurner, executor: Executor) -> None:
        """Pass the code of each cell that has one to `burner`."""
        jobs = self._list_jobs()
        reduction.reduce_chunks(
            "burn-labels",
            range(len(jobs)),
            partial(_burn_window, jobs, burner, self.grid),
            operator.add,
            chunk_bytes=_CHUNKS_PER_JOB * burner.target.chunk_bytes,
        )

    def _list_jobs(self) -> list[_Job]:
        tile_windows = [self._get_tile_window(tile) for tile in self.tiles]
        jobs = []
        for window in _iter_job_windows(self.label_map.labels):
            intersecting_tiles = [
                t
                for t, tile_window in zip(self.tiles, tile_windows, strict=True)
                if tile_window.intersect(window)
            ]
            jobs += [(window, intersecting_tiles)] if intersecting_tiles else []
        return jobs

    def _get_tile_window(self, tile: ClassRaster) -> Window:
        """Return the cells of the map that a tile may cover."""
        grid = self.grid
        (rows, columns) = tile.shape
        x, y = _apply_affine(tile.transform, np.array([0, columns] * 2), np.repeat([0, rows], 2))
        bounds = x.min(), y.min(), x.max(), y.max()
        if not (tile.crs and grid.crs and tile.crs != grid.crs):
            return grid.get_covering_window(bounds)
        cell_m = min(grid.cell_m)
        if shift := format_datum_shift_warning(
            grid.crs, tile.crs, grid.bounds, cell_m, self.location
        ):
            log_note(shift)
        # Transform the map's bounds, because a global raster has none in a projected CRS.
        west, south, east, north = transform_bounds(grid.bounds, grid.crs, tile.crs, "The map")
        low, high = np.maximum(bounds[:2], (west, south)), np.minimum(bounds[2:], (east, north))
        if (low >= high).any():
            return Window(0, 0, 0, 0)
        intersection = transform_bounds((*low, *high), tile.crs, grid.crs, self.location)
        return grid.get_covering_window(intersection).pad(1, 1)


def _iter_job_windows(labels: ChunkedArray) -> Iterator[Window]:
    for _, run in groupby(
        labels.chunk_indices, lambda index: (index[0], index[1] // _CHUNKS_PER_JOB)
    ):
        windows = list(map(labels.get_chunk_window, run))
        first = windows[0]
        last = windows[-1]
        column_count = last.column + last.columns - first.column
        yield Window(first.row, first.column, first.rows, column_count)


def _count_window(
    jobs: list[_Job], labels: ChunkedArray, grid: Grid, k: int, job_index: int
) -> CodeLabelCounts:
    counts = (
        CodeLabelCounts.from_pairs(labels.read_window(part)[has_code], codes, k)
        for part, has_code, codes in _iter_window_codes(*jobs[job_index], grid)
    )
    return sum(counts, CodeLabelCounts())


def _burn_window(jobs: list[_Job], burner: LabelBurner, grid: Grid, job_index: int) -> int:
    window, tiles = jobs[job_index]
    return burner.burn_codes(window, _iter_window_codes(window, tiles, grid))


def _iter_window_codes(
    window: Window, tiles: list[ClassRaster], grid: Grid
) -> Iterator[WindowCodes]:
    """Yield the code of each cell of `window` once, from the first tile that has one."""
    strips = list(
        window.iter_subwindows(
            max(_MIN_STRIP_ROWS, _MAX_STRIP_CELLS // window.columns), window.columns
        )
    )
    is_covered = np.zeros(window.shape, bool)
    for tile in tiles:
        with tile.open_reader() as read:
            for strip in strips:
                for part, codes in _iter_resampled_codes(tile, read, grid, strip):
                    is_new = ~(np.ma.getmaskarray(codes) | is_covered[part.to_slices(window)])
                    is_covered[part.to_slices(window)] |= is_new
                    yield part, is_new, codes.data[is_new]


def _iter_resampled_codes(
    tile: ClassRaster, read_window: ClassWindowReader, grid: Grid, window: Window
) -> Iterator[tuple[Window, np.ma.MaskedArray]]:
    """Yield parts of a window of the map, and the tile's codes under their cells' centres."""
    rows, columns = _compute_source_indices(tile, grid.crop(window))
    top, left = int(rows.min()), int(columns.min())
    span = Window(top, left, int(rows.max()) - top + 1, int(columns.max()) - left + 1)
    if not (source_window := span.intersect(Window(0, 0, *tile.shape))):
        return
    if (
        source_window.rows * source_window.columns > _MAX_READ_CELLS
    ):  # the tile is finer than the map, or rotated
        tall = window.rows > _MIN_STRIP_ROWS or window.rows > window.columns
        halves = -(-window.rows // (1 + tall)), -(-window.columns // (2 - tall))
        for half in window.iter_subwindows(*halves):
            yield from _iter_resampled_codes(tile, read_window, grid, half)
        return
    codes = read_window(source_window)
    rows = rows - source_window.row
    columns = columns - source_window.column
    outside = (
        (rows < 0)
        | (rows >= source_window.rows)
        | (columns < 0)
        | (columns >= source_window.columns)
    )
    if rows.size < outside.size:  # each axis on its own, which is several times as fast
        codes = codes.take(rows.ravel(), 0, mode="clip").take(columns.ravel(), 1, mode="clip")
    else:
        codes = codes.ravel().take(rows * source_window.columns + columns, mode="clip")
    yield window, np.ma.masked_where(outside, codes, copy=False)


def _compute_source_indices(tile: ClassRaster, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return the tile's row and column under each cell's centre, as arrays that broadcast."""
    row_centres = np.arange(grid.rows) + 0.5
    column_centres = np.arange(grid.columns) + 0.5
    needs_reprojection = tile.crs and grid.crs and tile.crs != grid.crs
    if not needs_reprojection and tile.transform.b == tile.transform.d == 0:
        a, _, c, _, e, f = (~tile.transform @ Affine(*grid.affine))[:6]
        rows, columns = (e * row_centres + f)[:, None], (a * column_centres + c)[None]
    else:
        control_points = (
            np.arange(0, size + _CONTROL_POINT_SPACING_CELLS, _CONTROL_POINT_SPACING_CELLS)
            for size in grid.full_window.shape[::-1]
        )
        x, y = _apply_affine(Affine(*grid.affine), *np.meshgrid(*control_points))
        if needs_reprojection:
            x, y = get_transformer(grid.crs, tile.crs).transform(x, y)
        columns, rows = (
            _interpolate_linear(_interpolate_linear(positions.T, column_centres).T, row_centres)
            for positions in _apply_affine(~tile.transform, x, y)
        )
    # A centre on the edge between two of the tile's cells must not depend on rounding errors.
    limit = max(tile.shape)
    epsilon = SNAP_TOLERANCE_CELLS**2
    rows, columns = (
        np.floor(np.fmin(np.fmax(positions + epsilon, -1), limit)) for positions in (rows, columns)
    )
    return rows.astype(np.intp), columns.astype(np.intp)


def _apply_affine(transform: Affine, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (
        transform.a * x + transform.b * y + transform.c,
        transform.d * x + transform.e * y + transform.f,
    )


def _interpolate_linear(control_values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Interpolate `control_values` along axis 0 at `positions`, which are in cells."""
    lower_indices, fraction = np.divmod(positions / _CONTROL_POINT_SPACING_CELLS, 1)
    lower_indices = lower_indices.astype(np.intp)
    return np.asarray(
        control_values[lower_indices]
        + np.diff(control_values, axis=0)[lower_indices] * fraction[:, None]
    )
