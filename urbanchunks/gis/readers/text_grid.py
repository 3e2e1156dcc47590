"""Text points on a regular grid, read as the cell centres of a raster."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from affine import Affine

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.grid import Window
from urbanchunks.gis.readers.nodata import BandEncoding
from urbanchunks.gis.readers.nodata_check import NodataCheck
from urbanchunks.gis.readers.points import PointCloud
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.gis.readers.tile import ChunkedTileReader, Tile
from urbanchunks.io.input_file import InputFile

_TOLERANCE_CELLS = 0.1  # for coordinates that were rounded to be written
# A fraction of the first points' bounding box; an irregular cloud fills almost none of its grid.
_MIN_OCCUPIED_FRACTION = 0.2
_MIN_POINT_COUNT = 9
_CHUNK_SIDE_CELLS = 256  # of the chunks, which are rewritten as lines of the file reach them
_INDEX_OFFSET = _CHUNK_SIDE_CELLS << 22  # added to rows and columns, so that none is negative


def _estimate_spacing(coordinates: np.ndarray) -> float | None:
    """Return the spacing of coordinates, if they have one."""
    distinct = np.unique(coordinates)
    if len(distinct) < 2:
        return None
    differences = np.diff(distinct)
    step = (distinct[-1] - distinct[0]) / np.round(
        differences / np.median(differences[differences < 1.5 * differences.min()])
    ).sum()
    return float(f"{step:.9g}")


@dataclass(frozen=True)
class TextGrid:
    """A regular grid aligned with a file's first point."""

    origin_x: float
    origin_y: float
    step_x: float
    step_y: float
    read_options: SurfaceReadOptions

    @classmethod
    def from_points(
        cls, x: np.ndarray, y: np.ndarray, read_options: SurfaceReadOptions
    ) -> TextGrid | None:
        """Return the grid of a file's first points, if they fill enough of it."""
        if (
            len(x) < _MIN_POINT_COUNT
            or not (step_x := _estimate_spacing(x))
            or not (step_y := _estimate_spacing(y))
        ):
            return None
        if len(x) < _MIN_OCCUPIED_FRACTION * (np.ptp(x) / step_x + 1) * (np.ptp(y) / step_y + 1):
            return None
        if (
            abs(step_x / step_y - 1) < _TOLERANCE_CELLS / 10
        ):  # the longer run gives the finer measure
            step_x = step_y = step_x if np.ptp(x) >= np.ptp(y) else step_y
        grid = cls(float(x[0]), float(y[0]), step_x, step_y, read_options)
        return grid if grid._get_cell_indices(x, y) else None

    @property
    def _scratch_array(self) -> ChunkedArray:
        return ChunkedArray(
            self.read_options.scratch_directory,
            (2 * _INDEX_OFFSET, 2 * _INDEX_OFFSET),
            (_CHUNK_SIDE_CELLS, _CHUNK_SIDE_CELLS),
        )

    def _get_cell_indices(
        self, x: np.ndarray, y: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the points' rows and columns, unless one is off the lattice."""
        positions = np.stack([(self.origin_y - y) / self.step_y, (x - self.origin_x) / self.step_x])
        cells = np.round(positions)
        if (
            np.abs(positions - cells).max() > _TOLERANCE_CELLS
            or np.abs(cells).max() >= _INDEX_OFFSET
        ):
            return None
        rows, columns = cells.astype(np.int64) + _INDEX_OFFSET
        return rows, columns

    def decode(self, cloud: PointCloud) -> list[Window] | None:
        """Write the heights to chunks and return their windows, or None if not a grid."""
        filesystem.remove(self.read_options.scratch_directory)
        spans: dict[tuple[int, int], Window] = {}
        for points in cloud.reader.read_points(cloud.point_ranges[0]):
            if not len(points.x):
                continue
            if (cells := self._get_cell_indices(points.x, points.y)) is None:
                return None
            keys = cells[0] // _CHUNK_SIDE_CELLS * _INDEX_OFFSET + cells[1] // _CHUNK_SIDE_CELLS
            order = np.argsort(keys, kind="stable")
            for run in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
                block = divmod(int(keys[run[0]]), _INDEX_OFFSET)
                span = self._write_points(block, cells[0][run], cells[1][run], points.z[run])
                if span is None:
                    return None
                spans[block] = span
        self._check_nodata(cloud.file, spans.values())
        return list(spans.values())

    def _check_nodata(self, file: InputFile, windows: Iterable[Window]) -> None:
        encoding = BandEncoding.from_metadata(self.read_options)
        check = NodataCheck(file, (2 * _INDEX_OFFSET,) * 2, encoding, self.read_options)
        for window in windows:
            values = self._scratch_array.read_window(window)[None]
            check.check_window(values, window, is_float=bool((values % 1 > 0).any()))

    def _write_points(
        self, chunk_index: tuple[int, int], rows: np.ndarray, columns: np.ndarray, z: np.ndarray
    ) -> Window | None:
        """Write `z` to a chunk and return its used window, or None if a cell has two points."""
        window = self._scratch_array.get_chunk_window(chunk_index)
        chunk = self._scratch_array.read_window(window)
        cell_indices = (rows - window.row, columns - window.column)
        previous = chunk[cell_indices]
        chunk[cell_indices] = z
        z = z.astype(np.float32)
        if (chunk[cell_indices] != z).any() or (np.isfinite(previous) & (previous != z)).any():
            return None
        self._scratch_array.write_chunk(chunk_index, chunk)
        used_rows, used_columns = (
            np.flatnonzero(np.isfinite(chunk).any(axis)).tolist() for axis in (1, 0)
        )
        used = Window(
            used_rows[0],
            used_columns[0],
            used_rows[-1] - used_rows[0] + 1,
            used_columns[-1] - used_columns[0] + 1,
        )
        return used.translate(window.row, window.column)

    def build_tile(self, cloud: PointCloud, windows: list[Window]) -> Tile:
        """Return the raster that `decode` wrote."""
        row, column = min(span.row for span in windows), min(span.column for span in windows)
        filled = tuple(span.translate(-row, -column) for span in windows)
        shape = max(s.row + s.rows for s in filled), max(s.column + s.columns for s in filled)
        west = self.origin_x + (column - _INDEX_OFFSET - 0.5) * self.step_x
        north = self.origin_y - (row - _INDEX_OFFSET - 0.5) * self.step_y
        sparse = (
            sum(s.rows * s.columns for s in filled) < _MIN_OCCUPIED_FRACTION * shape[0] * shape[1]
        )
        return Tile(
            cloud.file,
            Affine(self.step_x, 0, west, 0, -self.step_y, north),
            shape,
            cloud.crs,
            ("band_1",),
            ChunkedTileReader((self._scratch_array,), (row, column)),
            z_unit_m=cloud.z_unit_m,
            data_windows=filled if sparse else (),
            vertical_datum=cloud.vertical_datum,
            notes=("Text points on a regular grid are read as the cells of a raster.",),
        )
