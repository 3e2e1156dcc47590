"""Grouping of cloud files into surveys, by their dates and by the overlap check.

The points of one survey are gridded together, as flight strips must be. Surveys are mosaicked.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage.grid import Window
from urbanchunks.gis.ingest.alignment import HeightOverlap, compute_height_shifts
from urbanchunks.gis.ingest.gridding import (
    BinnedCloudPart,
    PointGridder,
    enclose_cell_bounds,
    rasterise_minima,
)
from urbanchunks.gis.ingest.overlaps import TileOverlap, find_overlaps
from urbanchunks.gis.ingest.roles import get_product_key
from urbanchunks.gis.ingest.seams import check_height_seams
from urbanchunks.gis.ingest.survey_conflicts import check_survey_conflicts
from urbanchunks.gis.kernels.gridding import BLOCK_CELLS
from urbanchunks.gis.readers.points import PointCloud, SurveyDate
from urbanchunks.gis.readers.tile import Tile
from urbanchunks.notes import log_note

_MIN_OVERLAP_WIDTH_CELLS = 2.5  # abutting tiles share the cells on their edge
_BANDS = ("ground", "lowest", "highest")  # fields of a cell record
_MAX_FLIGHT_INTERVAL = timedelta(days=60)  # between consecutive flights of one survey


@dataclass(frozen=True)
class BinnedCloud:
    """One file and its binned parts, by part index."""

    cloud: PointCloud
    parts: dict[int, BinnedCloudPart]

    @cached_property
    def point_counts(self) -> Counter[str]:
        """The number of its points of each kind."""
        return sum((Counter(part.point_counts) for part in self.parts.values()), Counter[str]())


class CloudSurveys(NamedTuple):
    """The file indices of each survey, newest first, and the metres to add to files' heights."""

    file_indices: list[list[int]]
    shifts_m: dict[str, float]  # by file name


def group_surveys(
    files: Sequence[BinnedCloud],
    gridder: PointGridder,
    checks_overlaps: bool,
    stage_runner: StageRunner,
) -> CloudSurveys:
    """Group `files` by date if different dates overlap. Otherwise they are one survey."""
    indices = [index for index, file in enumerate(files) if file.point_counts["kept"]]
    tiles = {index: _build_file_tile(files[index], gridder) for index in indices}
    if checks_overlaps:
        check_height_seams(list(tiles.values()), "lowest", gridder.crs, stage_runner)
    if not find_overlaps(list(tiles.values()), gridder.crs, _MIN_OVERLAP_WIDTH_CELLS):
        return CloudSurveys([indices], {})
    jobs = [(files[index].cloud, tiles[index].survey_date) for index in indices]
    results = [SurveyDate(*r) for r in stage_runner.run_stage("read-dates", _read_date, jobs)]
    dates = dict(zip(indices, _merge_flight_dates(results), strict=True))
    indices.sort(key=lambda index: dates[index].date, reverse=True)
    ranked = [_DatedTile(tiles[i], *dates[i], files[i].point_counts) for i in indices]
    overlaps = find_overlaps([item.tile for item in ranked], gridder.crs, _MIN_OVERLAP_WIDTH_CELLS)
    superseding = [o for o in overlaps if len({ranked[n].date for n in o.tile_indices}) == 2]
    products = [item.date if superseding else get_product_key(item.tile) for item in ranked]
    comparable = _select_comparable(overlaps, ranked, products) if checks_overlaps else []
    shifts_m = compute_height_shifts(comparable, stage_runner, "-clouds")
    if checks_overlaps:
        unordered = [overlap for overlap in overlaps if _is_order_unknown(overlap, ranked)]
        check_survey_conflicts(unordered, ("lowest", "highest"), stage_runner)
    _log_overlaps(superseding or overlaps, ranked)
    groups = groupby(indices, lambda index: dates[index].date if superseding else "")
    return CloudSurveys(
        [list(group) for _, group in groups],
        {str(item.tile.file): shifts_m[products[rank]] for rank, item in enumerate(ranked)},
    )


class _DatedTile(NamedTuple):
    """One file's tile, survey date and point counts."""

    tile: Tile
    date: str
    date_source: str
    point_counts: Counter[str]

    @property
    def is_ground_only(self) -> bool:
        """Whether every point is classified as ground."""
        return self.point_counts["ground"] == self.point_counts["kept"]


def _read_date(job: tuple[PointCloud, str]) -> SurveyDate:
    cloud, path_date = job
    return SurveyDate(path_date, "name") if path_date else cloud.reader.read_survey_date()


def _merge_flight_dates(dates: list[SurveyDate]) -> list[SurveyDate]:
    """Replace each GPS date with the first of its series of flights."""
    flights = sorted({item for item in dates if item.source == "gps_time"})
    first_flights = {flight: flight for flight in flights}
    for earlier, later in pairwise(flights):
        interval = date.fromisoformat(later.date) - date.fromisoformat(earlier.date)
        if interval <= _MAX_FLIGHT_INTERVAL:
            first_flights[later] = first_flights[earlier]
    return [first_flights.get(item, item) for item in dates]


def _is_order_unknown(overlap: TileOverlap, tiles: list[_DatedTile]) -> bool:
    """Return whether the first tile of `overlap`, which has priority, may not be the newer."""
    first, second = (tiles[index] for index in overlap.tile_indices)
    if first.is_ground_only or second.is_ground_only:
        return False  # it lacks every building, whatever its date
    return first.date == second.date or first.date_source == "header" != second.date_source


def _select_comparable(
    overlaps: list[TileOverlap], tiles: list[_DatedTile], products: list[str]
) -> list[HeightOverlap]:
    """Compare ground points where both files have them, and otherwise the lowest points."""
    # Beside a file of ground points alone, the others may hold only vegetation or buildings.
    split_dates = {t.date for t in tiles if t.is_ground_only}
    comparable = []
    for overlap in overlaps:
        first, second = overlap.tile_indices
        dates = {tiles[first].date, tiles[second].date}
        has_ground = tiles[first].point_counts["ground"] and tiles[second].point_counts["ground"]
        if has_ground or not dates & split_dates:
            compared = overlap.prefer_band("ground" if has_ground else "lowest")
            pair = products[first], products[second]
            comparable.append(HeightOverlap(compared, pair, is_complementary=len(dates) == 1))
    return comparable


def _log_overlaps(overlaps: list[TileOverlap], tiles: list[_DatedTile]) -> None:
    widest = max(overlaps, key=lambda overlap: overlap.area_m2)
    first, second = widest.tiles
    first_date, second_date = (tiles[index].date for index in widest.tile_indices)
    if first_date == second_date:
        log_note(
            f"Overlapping clouds of one date, such as {first.file} and {second.file}, are merged "
            "as one survey. If they are not, put each survey's date in its file names."
        )
    else:
        log_note(
            f"Where surveys overlap, {first.file} ({first_date}) wins over {second.file} "
            f"({second_date or 'undated'}), as it is newer. A date in a file's name overrides the "
            "one in the file."
        )


def _build_file_tile(file: BinnedCloud, gridder: PointGridder) -> Tile:
    """Return `_BANDS` of each cell of one file, as a tile."""
    suffixes, bounds = defaultdict(list), defaultdict(list)
    for i, j, suffix, cell_bounds in (e for part in file.parts.values() for e in part.record_files):
        suffixes[i, j].append(suffix)
        bounds[i, j].append(cell_bounds)
    windows = [enclose_cell_bounds(block_bounds) for block_bounds in bounds.values()]
    extent = enclose_cell_bounds([box for block_bounds in bounds.values() for box in block_bounds])
    reader = _FileRecordReader(gridder, dict(suffixes), extent)
    return gridder.build_window_tile(file.cloud, extent, windows, _BANDS, reader)


@dataclass(frozen=True)
class _FileRecordReader:
    """Reads `_BANDS` from the record files of one cloud."""

    gridder: PointGridder
    suffixes_by_block: dict[tuple[int, int], list[str]]
    extent: Window

    def read_window(self, window: Window) -> np.ndarray:
        """Return (band, row, column)."""
        window = window.translate(self.extent.row, self.extent.column)
        record_batches = (
            self.gridder.read_part_records(*block, suffix)
            for block in window.iter_block_indices(BLOCK_CELLS, BLOCK_CELLS)
            for suffix in self.suffixes_by_block.get(block, ())
        )
        minima = rasterise_minima(record_batches, _BANDS, window)
        return np.where(np.isinf(minima), np.nan, minima)
