"""Gridding of point clouds into one tile: resolution selection and point count validation."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
from affine import Affine

from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.errors import UserError
from urbanchunks.gis.crs import get_horizontal_unit_m, transform_bounds
from urbanchunks.gis.ingest.cloud_attributes import (
    MIN_POINT_FRACTION,
    CloudCorrection,
    infer_corrections,
)
from urbanchunks.gis.ingest.cloud_surveys import BinnedCloud, CloudSurveys, group_surveys
from urbanchunks.gis.ingest.gridding import (
    DENSITY_PLOT_SIDES_M,
    BinnedCloudPart,
    GriddedBlock,
    PointGridder,
)
from urbanchunks.gis.ingest.mosaic import Mosaic, get_footprints
from urbanchunks.gis.ingest.options import SurfaceOptions
from urbanchunks.gis.ingest.survey import GridAlignment
from urbanchunks.gis.readers.nodata import check_elevation_range, is_elevation_out_of_range
from urbanchunks.gis.readers.points import PointCloud
from urbanchunks.gis.readers.tile import Tile
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

_RESOLUTIONS_M = (0.5, 1.0, 2.0, 3.0, 5.0, 10.0, 30.0, 90.0)
_MIN_POINTS_PER_CELL = 2.0  # leaves a seventh of the cells empty, which is few enough to fill
_MIN_ADDED_AREA_FRACTION = 0.1  # an older survey that adds less has no effect on the resolution


def grid_clouds(
    clouds: list[PointCloud],
    crs: str | None,
    options: SurfaceOptions,
    stage_runner: StageRunner,
    has_colours: bool,
) -> Tile:
    """Grid `clouds` as one tile, at `options.resolution` or one chosen from their density."""
    if not any(cloud.point_ranges for cloud in clouds):
        raise UserError(f"{clouds[0].file} has no points.")
    clouds = sorted(clouds, key=lambda cloud: str(cloud.file))

    def bin_points(cell_m: float) -> tuple[PointGridder, list[BinnedCloud]]:
        scratch = f"{stage_runner.scratch}/cloud-{cell_m}"
        gridder = PointGridder(scratch, crs, cell_m, has_colours, options.outliers == "drop")
        return gridder, _bin_clouds(clouds, gridder, stage_runner)

    gridder, files = bin_points(options.resolution or _estimate_cell_size_m(clouds, crs))
    if not any(file.point_counts["kept"] for file in files):
        raise UserError(f"{clouds[0].file} has no points but noise and withheld ones.")
    surveys = group_surveys(files, gridder, options.checks_overlaps, stage_runner)
    cell_m = _measure_surveys_cell_size_m(surveys, files, gridder)
    if not options.resolution:
        if not math.isclose(cell_m, gridder.cell_m):
            gridder, files = bin_points(cell_m)
        log_note(t"Chose {cell_m:g} m cells for the point density. See {Option('resolution')}.")
    gridder = replace(gridder, point_spacing_m=cell_m)
    tile = _grid_surveys(surveys, files, gridder, options.rgb_depth, stage_runner)
    return replace(tile, native_resolution_m=cell_m)


def _bin_clouds(
    clouds: list[PointCloud], gridder: PointGridder, stage_runner: StageRunner
) -> list[BinnedCloud]:
    """Bin every point range, and raise UserError if one has fewer points than it should."""
    files = [BinnedCloud(cloud, {}) for cloud in clouds]
    parts = [(file, point_range) for file in files for point_range in file.cloud.point_ranges]
    jobs = [(index, file.cloud, point_range) for index, (file, point_range) in enumerate(parts)]
    results = stage_runner.run_stage("grid-points", gridder.bin_part, jobs, f"-{gridder.cell_m}")
    for index, ((file, (start, stop)), result) in enumerate(zip(parts, results, strict=True)):
        part = file.parts[index] = BinnedCloudPart(*result)
        read_count = part.point_counts.get("kept", 0) + part.point_counts.get("dropped", 0)
        if file.cloud.has_exact_count and read_count != stop - start:
            raise UserError(
                f"{file.cloud.file} is damaged or cut short: {read_count:,} points were read where "
                f"it should have {stop - start:,}."
            )
    return files


def _grid_surveys(
    surveys: CloudSurveys,
    files: list[BinnedCloud],
    gridder: PointGridder,
    rgb_depth: str | None,
    stage_runner: StageRunner,
) -> Tile:
    """Grid each of `surveys`, and return their mosaic."""
    counts_by_file = {str(file.cloud.file): file.point_counts for file in files}
    corrections = infer_corrections(counts_by_file, surveys.shifts_m, rgb_depth)
    uncounted_count = sum(
        counts["kept"]
        for name, counts in counts_by_file.items()
        if corrections[name].lacks_return_counts
    )
    gridder = replace(gridder, has_partial_return_counts=bool(uncounted_count))
    tiles, all_blocks = [], []
    for index, file_indices in enumerate(surveys.file_indices):
        survey_gridder = replace(gridder, survey_index=index)
        survey_files = [files[file_index] for file_index in file_indices]
        blocks = _finalise_blocks(survey_gridder, survey_files, corrections, stage_runner)
        _check_height_range(survey_files, blocks)
        tiles.append(survey_gridder.build_tile(survey_files[0].cloud, blocks))
        all_blocks += blocks
    is_partial = uncounted_count >= MIN_POINT_FRACTION * _check_point_counts(files, all_blocks)
    mosaic = _mosaic_tiles(tiles, gridder.bands)
    return replace(mosaic, partial_bands=("multiple_returns",) * is_partial)


def _mosaic_tiles(tiles: list[Tile], band_order: tuple[str, ...]) -> Tile:
    """Return aligned `tiles` as one tile, in which each cell is from the first that has it."""
    first = tiles[0]
    if len(tiles) == 1:
        return first
    grid = GridAlignment.from_tiles([first], first.crs, None).get_covering_grid(tiles)
    bands = tuple(band for band in band_order if any(band in tile.band_names for tile in tiles))
    boxes = (box for tile in tiles for box in get_footprints(tile, first.crs))
    return replace(
        first,
        transform=Affine(*grid.affine),
        shape=grid.full_window.shape,
        band_names=bands,
        reader=Mosaic(grid, tuple(tiles), bands),
        data_windows=tuple(dict.fromkeys(map(grid.get_covering_window, boxes))),
    )


def _check_point_counts(files: list[BinnedCloud], blocks: list[GriddedBlock]) -> int:
    """Verify that `blocks` account for every point, log the drops, and return the count read."""
    retained_count = sum(file.point_counts["kept"] for file in files)
    gridded_count = sum(block.point_count for block in blocks)
    outlier_count = sum(block.outlier_count for block in blocks)
    if gridded_count + outlier_count != retained_count:
        raise UserError(
            f"{retained_count:,} points were read, but "
            f"{gridded_count + outlier_count:,} were gridded."
        )
    if dropped_count := sum(file.point_counts["dropped"] for file in files):
        log_note(
            f"Dropped {dropped_count:,} noise, withheld or heightless points, and kept "
            f"{gridded_count:,}."
        )
    if outlier_count:
        log_note(
            t"Dropped {outlier_count:,} isolated point(s), far below or above all around them. "
            t"To keep them, use {Option('outliers', 'keep')}."
        )
    return retained_count


def _finalise_blocks(
    gridder: PointGridder,
    files: list[BinnedCloud],
    corrections: dict[str, CloudCorrection],
    stage_runner: StageRunner,
) -> list[GriddedBlock]:
    names = defaultdict(list)
    for file in files:
        for i, j, name, _ in (entry for part in file.parts.values() for entry in part.record_files):
            names[i, j].append((name, corrections[str(file.cloud.file)]))
    blocks, suffix = sorted(names), f"-{gridder.survey_index}"
    jobs = [(*block, names[block]) for block in blocks]
    stage_runner.run_stage("merge-points", gridder.merge_block, jobs, suffix)
    results = stage_runner.run_stage("finish-cells", gridder.finalise_block, blocks, suffix)
    return [GriddedBlock(*result) for result in results]


def _check_height_range(files: list[BinnedCloud], gridded_blocks: list[GriddedBlock]) -> None:
    """Reject an out-of-range height after outlier removal, naming a file that spans it."""
    heights = np.array([height for block in gridded_blocks for height in block.height_extrema])
    for height in heights[is_elevation_out_of_range(heights)][:1]:
        for file in files:
            extrema = [value for part in file.parts.values() for value in part.height_extrema]
            if min(extrema) <= height <= max(extrema):
                check_elevation_range(np.array([height]), file.cloud.file)


def _select_cell_size_m(point_count: float, area_m2: float) -> float:
    """Return the finest standard resolution at which most cells contain a point."""
    needed_m2 = _MIN_POINTS_PER_CELL * area_m2 / point_count
    return next((cell for cell in _RESOLUTIONS_M if cell**2 >= needed_m2), _RESOLUTIONS_M[-1])


def _estimate_cell_size_m(clouds: list[PointCloud], crs: str | None) -> float:
    """Return an initial resolution from the headers, which the measured density corrects."""
    boxes = [transform_bounds(cloud.bounds, cloud.crs, crs, cloud.file) for cloud in clouds]
    area_m2 = sum((e - w) * (n - s) for w, s, e, n in boxes) * get_horizontal_unit_m(crs) ** 2
    # Underestimating the cell size costs little, because only occupied cells are stored.
    return min(_select_cell_size_m(sum(cloud.point_count for cloud in clouds), area_m2), 5.0)


def _measure_surveys_cell_size_m(
    surveys: CloudSurveys, files: list[BinnedCloud], gridder: PointGridder
) -> float:
    """Return the resolution for the sparsest of the `surveys` that newer ones do not hide."""
    cell_m, covered_keys = 0.0, np.empty(0, np.int64)
    for file_indices in surveys.file_indices:
        survey_files = [files[index] for index in file_indices]
        keys = gridder.read_plot_keys([index for file in survey_files for index in file.parts])
        added_keys = np.setdiff1d(keys, covered_keys, assume_unique=True)
        if len(added_keys) >= _MIN_ADDED_AREA_FRACTION * len(covered_keys):
            point_count = sum(file.point_counts["kept"] for file in survey_files)
            cell_m = max(cell_m, _measure_cell_size_m(point_count, keys))
        covered_keys = np.concatenate([covered_keys, added_keys])
    return cell_m


def _measure_cell_size_m(point_count: int, plot_keys: np.ndarray) -> float:
    """Return the resolution for the true density, from the smallest plots with several points."""
    rows, columns = plot_keys >> 32, (plot_keys & (2**32 - 1)) - 2**31
    for side_m in DENSITY_PLOT_SIDES_M:
        step = round(side_m / DENSITY_PLOT_SIDES_M[0])
        count = len(np.unique(rows // step * 2**32 + columns // step))
        if point_count >= 3 * count:
            return _select_cell_size_m(point_count, count * side_m**2)
    return _RESOLUTIONS_M[-1] if point_count > 100 else 1.0
