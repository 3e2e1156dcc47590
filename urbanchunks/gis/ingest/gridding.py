"""Gridding clouds: each part's points become cell records, and each block's records become layers.

Cell indices are relative to the CRS origin, so the result depends neither on header bounds nor on
how the points are split into files.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np
from affine import Affine

from urbanchunks.engine.storage import checksums, filesystem
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.grid import Window
from urbanchunks.errors import UserError
from urbanchunks.gis.crs import get_horizontal_unit_m, get_transformer
from urbanchunks.gis.ingest.cloud_attributes import CloudCorrection, count_points
from urbanchunks.gis.ingest.outliers import HeightOutlier, iter_outliers
from urbanchunks.gis.kernels.gridding import (
    BLOCK_BITS,
    BLOCK_CELLS,
    CELL_DTYPE,
    bin_points,
    create_hash_table,
    fill_isolated_missing_cells,
    merge_cells,
    remove_point,
)
from urbanchunks.gis.readers.nodata import check_elevation_range, is_elevation_out_of_range
from urbanchunks.gis.readers.points import PointBatch, PointCloud, PointRange
from urbanchunks.gis.readers.tile import Tile, TileReader

CLOUD_BANDS = ("elevation", "lowest", "known_ground", "multiple_returns", "intensity", "density")
COLOUR_BANDS = ("red", "green", "blue")
# Point density is measured over the occupied square plots of each of these sizes.
DENSITY_PLOT_SIDES_M = (6.0, 30.0, 180.0)
_MAX_OUT_OF_RANGE_POINTS = 100
_MIN_CANOPY_HEIGHT_M, _MAX_TREE_HEIGHT_M = 4.0, 60.0
_FILL_ITERATIONS = 2
_MAX_BUFFERED_RECORDS = 200_000  # held by a task before it writes them
_BLOCK_INDEX_OFFSET = 1 << 40  # added to block numbers, so that none is negative

CellBounds = list[int]  # the first row and column with points, then the last
RecordFile = tuple[int, int, str, CellBounds]  # block row, block column, file suffix and extent


class BinnedCloudPart(NamedTuple):
    """The point counts, height range and record files of one part of a cloud."""

    point_counts: dict[str, int]  # by the keys of `count_points`
    height_extrema: list[float]  # each batch's minimum and maximum height
    record_files: list[RecordFile]


class GriddedBlock(NamedTuple):
    """Summary statistics of one gridded block."""

    point_count: int
    outlier_count: int  # points that were dropped
    cell_bounds: CellBounds
    height_extrema: list[float]
    bands: list[str]  # those that have any value


@dataclass(frozen=True)
class PointGridder:
    """Bins points into cells of `cell_m` metres, with files in `scratch_directory`."""

    scratch_directory: str
    crs: str | None
    cell_m: float
    has_colours: bool
    drops_outliers: bool
    point_spacing_m: float = 0.0  # the cell size suited to the point density, once measured
    has_partial_return_counts: bool = False  # whether some files lack them
    survey_index: int = 0  # each survey has its own merged cells and layers

    @property
    def cell_size(self) -> float:
        """The cell size in the CRS's units."""
        return self.cell_m / get_horizontal_unit_m(self.crs)

    def bin_part(self, job: tuple[int, PointCloud, PointRange]) -> BinnedCloudPart:
        """Write one part's records, a file per block."""
        part_index, cloud, part = job
        buffered_records: list[np.ndarray] = []
        plots = [np.empty(0, np.int64)]
        record_files: list[RecordFile] = []
        extremes: list[float] = []
        point_counts: Counter[str] = Counter()
        for batch, points in enumerate(cloud.reader.read_points(part)):
            point_counts.update(count_points(points))
            cells, plot = self._bin_batch(cloud, points)
            if len(cells):
                extremes += [float(cells["lowest"].min()), float(cells["highest"].max())]
            buffered_records.append(cells)
            plots.append(plot)
            if sum(map(len, buffered_records)) > _MAX_BUFFERED_RECORDS:
                record_files += self._flush_records(buffered_records, f"{part_index}-{batch}")
                buffered_records = []
        record_files += self._flush_records(buffered_records, str(part_index))
        checksums.write_with_checksum(
            f"{self.scratch_directory}/plots/{part_index}", np.concatenate(plots).tobytes()
        )
        return BinnedCloudPart(dict(point_counts), extremes, record_files)

    def _bin_batch(self, cloud: PointCloud, points: PointBatch) -> tuple[np.ndarray, np.ndarray]:
        x, y = points.x, points.y
        if cloud.crs and self.crs and cloud.crs != self.crs:
            x, y = get_transformer(cloud.crs, self.crs).transform(x, y)
        if len(x) and not max(-x.min(), x.max(), -y.min(), y.max()) < 1e9:
            raise UserError(f"{cloud.file} has points far outside any map. Check its CRS.")
        z = (points.z * (cloud.z_unit_m or 1.0)).astype(np.float32)
        if np.count_nonzero(is_elevation_out_of_range(z)) > _MAX_OUT_OF_RANGE_POINTS + len(z) // 2:
            check_elevation_range(z, cloud.file)  # a few may be outliers, which are detected later
        cells, plots = np.empty(len(x), CELL_DTYPE), np.empty(len(x), np.int64)
        fields = (
            points.is_ground,
            points.return_counts.astype(np.uint8),
            points.intensity.astype(np.uint16),
        )
        colour = points.colour.astype(np.int64, copy=False)
        plot = DENSITY_PLOT_SIDES_M[0] / get_horizontal_unit_m(self.crs)
        n_cells, n_plots = bin_points(
            x,
            np.array(y),
            z,
            *fields,
            colour,
            self.cell_size,
            plot,
            create_hash_table(len(x)),
            cells,
            plots,
        )
        return cells[:n_cells].copy(), np.unique(plots[:n_plots])

    def _flush_records(
        self, buffered_records: list[np.ndarray], file_suffix: str
    ) -> list[RecordFile]:
        if not sum(map(len, buffered_records)):
            return []
        cells = _merge_records(buffered_records)
        keys = (cells["row"] >> BLOCK_BITS) * 2**32 + (cells["column"] >> BLOCK_BITS)
        order = np.argsort(keys, kind="stable")
        record_files = []
        for rows in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            block = cells.take(rows)
            i, j = int(block["row"][0]) >> BLOCK_BITS, int(block["column"][0]) >> BLOCK_BITS
            checksums.write_with_checksum(
                f"{self.scratch_directory}/records/{i}.{j}.{file_suffix}", block.tobytes()
            )
            record_files.append((i, j, file_suffix, _get_cell_bounds(block)))
        return record_files

    def read_plot_keys(self, part_indices: Sequence[int]) -> np.ndarray:
        """Return the sorted keys of the smallest plots that hold a point of these parts."""
        keys = np.empty(0, np.int64)
        for batch in batched(part_indices, 64, strict=False):
            file_contents = [
                filesystem.read_byte_array(f"{self.scratch_directory}/plots/{n}").view(np.int64)
                for n in batch
            ]
            keys = np.unique(np.concatenate([keys, *file_contents]))
        return keys

    def read_part_records(self, i: int, j: int, file_suffix: str) -> np.ndarray:
        """Return the records that one part wrote for the block in row `i` and column `j`."""
        location = f"{self.scratch_directory}/records/{i}.{j}.{file_suffix}"
        return filesystem.read_byte_array(location).view(CELL_DTYPE)

    @property
    def bands(self) -> tuple[str, ...]:
        """The names of the layers."""
        return CLOUD_BANDS + COLOUR_BANDS * self.has_colours

    @property
    def layer_array(self) -> ChunkedArray:
        """The array of gridded blocks, large enough to index any coordinate on Earth."""
        size, depth = 2 * _BLOCK_INDEX_OFFSET * BLOCK_CELLS, len(self.bands)
        return ChunkedArray(
            f"{self.scratch_directory}/layers/{self.survey_index}",
            (depth, size, size),
            (depth, BLOCK_CELLS, BLOCK_CELLS),
        )

    def merge_block(self, job: tuple[int, int, list[tuple[str, CloudCorrection]]]) -> None:
        """Merge the records that the parts wrote for one block."""
        i, j, record_files = job
        cells = np.empty(0, CELL_DTYPE)
        for name, correction in record_files:
            cells = _merge_records([cells, correction.apply(self.read_part_records(i, j, name))])
        checksums.write_with_checksum(self._get_cells_location(i, j), cells.tobytes())

    def _get_cells_location(self, i: int, j: int) -> str:
        return f"{self.scratch_directory}/cells/{self.survey_index}.{i}.{j}"

    def _read_records(self, i: int, j: int) -> np.ndarray:
        try:
            return filesystem.read_byte_array(self._get_cells_location(i, j)).view(CELL_DTYPE)
        except FileNotFoundError:
            return np.empty(0, CELL_DTYPE)

    def _read_heights(self, window: Window) -> np.ndarray:
        """Return the highest, lowest and next highest point of each cell of a window."""
        fields = ("highest", "lowest", "next_highest")
        blocks = window.iter_block_indices(BLOCK_CELLS, BLOCK_CELLS)
        return rasterise_minima((self._read_records(*block) for block in blocks), fields, window)

    def finalise_block(self, block_index: tuple[int, int]) -> GriddedBlock:
        """Drop one block's isolated points, and write its layers."""
        cells = self._read_records(*block_index)
        window = Window(
            block_index[0] * BLOCK_CELLS, block_index[1] * BLOCK_CELLS, BLOCK_CELLS, BLOCK_CELLS
        )
        initial_point_count = int(cells["points"].sum())
        if self.drops_outliers:
            outliers = iter_outliers(
                self._read_heights(window),
                window,
                self._read_heights,
                self.cell_m,
                self.point_spacing_m,
            )
            cells = _remove_outliers(cells, list(outliers), window)
        rows, columns, points = cells["row"], cells["column"], cells["points"]
        if not len(cells):
            return GriddedBlock(0, initial_point_count, [], [], [])
        is_uncounted = self.has_partial_return_counts & (cells["counted"] == 0)
        values = [
            cells["highest"],
            cells["lowest"],
            np.where(np.isinf(cells["ground"]), np.nan, cells["ground"]),
            np.where(is_uncounted, np.nan, cells["multiple"] / np.maximum(cells["counted"], 1)),
            cells["intensity"] / points,
            points / self.cell_m**2,
            *(cells["colour"] >> shift & 0xFFFF for shift in (32, 16, 0) * self.has_colours),
        ]
        layers = np.full(self.layer_array.chunks, np.nan, np.float32)
        layers[:, rows - window.row, columns - window.column] = values
        self.layer_array.write_chunk(
            (0, block_index[0] + _BLOCK_INDEX_OFFSET, block_index[1] + _BLOCK_INDEX_OFFSET), layers
        )
        has_band = {
            "known_ground": np.isfinite(cells["ground"]).any(),
            "multiple_returns": cells["multiple"].any(),
            **dict.fromkeys(COLOUR_BANDS, cells["colour"].any()),
        }
        return GriddedBlock(
            point_count=int(points.sum()),
            outlier_count=initial_point_count - int(points.sum()),
            cell_bounds=_get_cell_bounds(cells),
            height_extrema=[float(cells["lowest"].min()), float(cells["highest"].max())],
            bands=[band for band in self.bands if has_band.get(band, True)],
        )

    def build_tile(self, first_cloud: PointCloud, gridded_blocks: list[GriddedBlock]) -> Tile:
        """Return the finished blocks as one tile."""
        spans = [block.cell_bounds for block in gridded_blocks if block.cell_bounds]
        extent = enclose_cell_bounds(spans)
        filled_windows = [
            window.pad(_FILL_ITERATIONS, _FILL_ITERATIONS).intersect(extent) or window
            for window in (enclose_cell_bounds([span]) for span in spans)
        ]
        bands = tuple(
            band for band in self.bands if any(band in block.bands for block in gridded_blocks)
        )
        offset = _BLOCK_INDEX_OFFSET * BLOCK_CELLS
        band_indices = tuple(map(self.bands.index, bands))
        reader = GriddedCloudReader(
            self.layer_array, extent.row + offset, extent.column + offset, band_indices
        )
        return self.build_window_tile(first_cloud, extent, filled_windows, bands, reader)

    def build_window_tile(
        self,
        cloud: PointCloud,
        extent: Window,
        data_windows: list[Window],
        bands: tuple[str, ...],
        reader: TileReader,
    ) -> Tile:
        """Return a tile of the cells in `extent`. The windows are relative to the CRS origin."""
        size = self.cell_size
        return Tile(
            cloud.file,
            Affine(size, 0, extent.column * size, 0, -size, -extent.row * size),
            extent.shape,
            self.crs,
            bands,
            reader,
            data_windows=tuple(w.translate(-extent.row, -extent.column) for w in data_windows),
            vertical_datum=cloud.vertical_datum,
            is_preprocessed=True,
        )


def _get_cell_bounds(records: np.ndarray) -> CellBounds:
    return [int(f(records[axis])) for f in (np.min, np.max) for axis in ("row", "column")]


def enclose_cell_bounds(bounds: list[CellBounds]) -> Window:
    """Return the smallest window that contains all of `bounds`."""
    rows, columns, last_rows, last_columns = zip(*bounds, strict=True)
    row, column = min(rows), min(columns)
    return Window(row, column, max(last_rows) - row + 1, max(last_columns) - column + 1)


def rasterise_minima(
    record_batches: Iterable[np.ndarray], fields: tuple[str, ...], window: Window
) -> np.ndarray:
    """Return (field, row, column) minima in `window`. A batch has one record per cell at most."""
    minima = np.full((len(fields), *window.shape), np.nan, np.float32)
    for records in record_batches:
        rows, columns = records["row"] - window.row, records["column"] - window.column
        inside = (rows >= 0) & (rows < window.rows) & (columns >= 0) & (columns < window.columns)
        cells = rows[inside] * window.columns + columns[inside]
        for layer, name in zip(minima.reshape(len(fields), -1), fields, strict=True):
            layer[cells] = np.fmin(layer[cells], records[name][inside])
    return minima


def _is_lowest_point_ground(record: np.void, lower_limit_m: float) -> bool:
    """Return whether the lowest point is classified as ground or is under a canopy."""
    is_under_canopy = (
        record["lowest_pulse"] & 1 and record["highest"] - lower_limit_m > _MIN_CANOPY_HEIGHT_M
    )
    plausible = lower_limit_m - record["lowest"] < _MAX_TREE_HEIGHT_M
    return bool(plausible and (is_under_canopy or record["ground"] == record["lowest"]))


def _remove_outliers(
    records: np.ndarray, outliers: list[HeightOutlier], window: Window
) -> np.ndarray:
    """Return a block's records without their isolated points. A cell with several is emptied."""
    if not outliers:
        return records
    records, record_indices = records.copy(), np.empty(window.shape, np.int32)
    record_indices[records["row"] - window.row, records["column"] - window.column] = np.arange(
        len(records)
    )
    for row, column, lower_limit_m, upper_limit_m in outliers:
        record = records[record_indices[row, column]]
        is_ground = _is_lowest_point_ground(record, lower_limit_m)
        for end, limit, side in (
            ("lowest", np.nan if is_ground else lower_limit_m, -1),
            ("highest", upper_limit_m, 1),
        ):
            if np.isnan(limit) or not record["points"]:
                continue
            if record["ground"] == record[end]:
                record["ground"] = np.inf
            record[end] = record[f"next_{end}"]
            remove_point(record, record[f"{end}_pulse"])
            if (record[end] - limit) * side > 0:
                record["points"] = 0
    return records[records["points"] > 0]


@dataclass(frozen=True)
class GriddedCloudReader:
    """Reads selected bands of a gridded cloud, and fills isolated missing cells."""

    layer_array: ChunkedArray
    row_offset: int
    column_offset: int
    band_indices: tuple[int, ...]  # into the first axis of `layer_array`

    def read_window(self, window: Window) -> np.ndarray:
        """Return (band, row, column)."""
        iteration_count = _FILL_ITERATIONS
        measured = self.layer_array.read_window(
            window.translate(self.row_offset, self.column_offset).pad(
                iteration_count, iteration_count
            )
        )
        filled = measured
        for _ in range(iteration_count):
            filled = fill_isolated_missing_cells(filled)
        empty = np.isnan(
            measured[0, iteration_count:-iteration_count, iteration_count:-iteration_count]
        ) & np.isfinite(filled[0])
        filled[CLOUD_BANDS.index("density")][empty] = 0
        return filled[list(self.band_indices)]


def _merge_records(record_batches: list[np.ndarray]) -> np.ndarray:
    cells = record_batches[0] if len(record_batches) == 1 else np.concatenate(record_batches)
    return cells[: merge_cells(cells["row"], create_hash_table(len(cells)), cells)].copy()
