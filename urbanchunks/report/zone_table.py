"""The report's zone table: class fractions and simplified outlines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from urbanchunks.engine.storage.grid import Grid
from urbanchunks.formatting import format_percent, select_area_format
from urbanchunks.gis.export.zonal_statistics import ZoneSummary
from urbanchunks.results.legend import ClusterSummary

_MAX_LABEL_COLUMNS = 12
_MIN_MAPPED_FRACTION = 0.9  # the unmapped part then moves a share by at most 10 points
_MAX_OUTLINE_POINTS = 100_000  # in all outlines: 1.5 MB
# Simplification tolerance, while the outlines are within `_MAX_OUTLINE_POINTS`.
_TOLERANCE_CELLS = 0.1
# Each pass quadruples the tolerance. Many small rings may never meet the point limit.
_MAX_SIMPLIFY_PASSES = 8
_CIRCLE_TOLERANCE = 0.005  # of the perimeter


@dataclass(frozen=True)
class ZoneColumn:
    """One statistic of every zone."""

    heading: str
    values: np.ndarray  # (zone,), by which the column sorts. NaN is missing.
    format_value: Callable[[float], str]
    details: Sequence[str] = ()  # for each zone, smaller text after its value
    colour: str | None = None  # of a swatch in the heading
    is_of_whole_zone: bool = False  # if False, it describes only the mapped part


@dataclass(frozen=True)
class ZoneRow:
    """One zone."""

    name: str
    is_partial: bool  # too little is mapped for its statistics to describe it
    rings: list[list[list[float]]]  # of points as [column, row], in cells
    # The largest circle in its part of the map, as [column, row, radius], where its name is drawn.
    name_circle: list[float] | None


@dataclass(frozen=True)
class ZoneTable:
    """The zones that are shown."""

    rows: list[ZoneRow]
    columns: list[ZoneColumn]
    total_zone_count: int  # of all zones
    omitted_label_count: int
    min_mapped_fraction: float = _MIN_MAPPED_FRACTION

    @property
    def rows_in_display_order(self) -> list[tuple[int, ZoneRow]]:
        """Each row's index and the row, with the partly mapped zones last."""
        return sorted(enumerate(self.rows), key=lambda entry: entry[1].is_partial)


def build_zone_table(zones: ZoneSummary, clusters: list[ClusterSummary], grid: Grid) -> ZoneTable:
    """Return the zone table and outlines, with the labels that cover the largest area."""
    labels = np.argsort(-zones.class_area_m2.sum(axis=0), kind="stable")[:_MAX_LABEL_COLUMNS]
    format_area = select_area_format(zones.area_m2)
    columns = [
        ZoneColumn("Area", zones.area_m2, format_area, is_of_whole_zone=True),
        ZoneColumn("Mapped", zones.mapped_fraction, format_percent, is_of_whole_zone=True),
        *(_build_fraction_column(zones, clusters[label], format_area) for label in sorted(labels)),
        *(
            _build_height_column(clusters[label], zones.heights_m[:, index])
            for index, label in enumerate(zones.height_labels)
        ),
    ]
    is_partial = (zones.mapped_fraction < _MIN_MAPPED_FRACTION).tolist()
    outlines = _build_outlines(zones.geometries, grid)
    circles = [_find_name_circle(outline, grid) for outline in outlines]
    rows = map(ZoneRow, zones.names, is_partial, map(_list_rings, outlines), circles, strict=True)
    return ZoneTable(list(rows), columns, zones.zone_count, len(clusters) - len(labels))


def _build_fraction_column(
    zones: ZoneSummary, cluster: ClusterSummary, format_area: Callable[[float], str]
) -> ZoneColumn:
    areas_m2 = zones.class_area_m2[:, cluster.number]
    with np.errstate(invalid="ignore"):
        fractions = areas_m2 / zones.class_area_m2.sum(axis=1)
    details = [
        "" if np.isnan(fraction) else format_area(area_m2)
        for fraction, area_m2 in zip(fractions, areas_m2, strict=True)
    ]
    return ZoneColumn(cluster.label, fractions, format_percent, details, cluster.entry.colour)


def _build_height_column(cluster: ClusterSummary, heights_m: np.ndarray) -> ZoneColumn:
    means_m, maxima_m = heights_m.T
    details = ["" if np.isnan(max_m) else f"max {max_m:.1f}" for max_m in maxima_m]
    return ZoneColumn(f"{cluster.label}: mean height", means_m, _format_height, details)


def _format_height(height_m: float) -> str:
    return "-" if np.isnan(height_m) else f"{height_m:.1f} m"


def _build_outlines(shapes: np.ndarray, grid: Grid) -> np.ndarray:
    """Return each shape simplified and in cells, or None if it is off the map."""
    intersecting = shapes.copy()
    intersecting[~shapely.intersects(shapes, shapely.box(*grid.bounds))] = None
    corner, cell = (grid.west, grid.north), (grid.cell_x, -grid.cell_y)
    simplified = shapely.transform(intersecting, lambda points: (points - corner) / cell)
    for attempt in range(_MAX_SIMPLIFY_PASSES):
        simplified = shapely.simplify(simplified, _TOLERANCE_CELLS * 4**attempt)
        if shapely.get_num_coordinates(simplified).sum() <= _MAX_OUTLINE_POINTS:
            break
    return np.asarray(simplified)


def _list_rings(outline: shapely.Geometry | None) -> list[list[list[float]]]:
    rings = shapely.get_rings(shapely.get_parts(outline))
    return [shapely.get_coordinates(ring).round(1).tolist() for ring in rings]


def _find_name_circle(outline: shapely.Geometry | None, grid: Grid) -> list[float] | None:
    """Return the largest circle in the outline's part of the map, or None if it has none."""
    part = shapely.clip_by_rect(outline, 0, 0, grid.columns, grid.rows)
    if not (part and part.area):
        return None
    radius = shapely.maximum_inscribed_circle(part, part.length * _CIRCLE_TOLERANCE)
    return [round(value, 1) for value in (*radius.coords[0], radius.length)]
