"""The surface inputs as a whole: their CRS, their units and their grid."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from urbanchunks.engine.limits import MAX_CELLS
from urbanchunks.engine.storage.grid import SNAP_TOLERANCE_CELLS, Bounds, Grid
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.gis.crs import (
    format_crs_name,
    format_datum_shift_warning,
    get_horizontal_unit_m,
    is_in_geographic_range,
    is_local_crs,
    matches_british_grid_square,
    normalise_declared_crs,
    parse_crs,
    select_output_crs,
    to_horizontal_wkt,
    transform_bounds,
)
from urbanchunks.gis.ingest.mosaic import Mosaic, get_cell_size, get_footprints, sort_by_priority
from urbanchunks.gis.readers.points import PointCloud
from urbanchunks.gis.readers.tile import Tile
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

SurfaceSource = Tile | PointCloud
_MAX_LOGGED_FILES = 3  # files in a note
_MAX_SIDE_CELLS = 10**7  # since a store holds the coordinates of every row and column


def _get_bounds(source: SurfaceSource) -> Bounds:
    return source.get_bounds() if isinstance(source, Tile) else source.bounds


def get_source_footprints(source: SurfaceSource, crs: str | None) -> list[Bounds]:
    """Return boxes, in `crs`, that hold a source's data."""
    if isinstance(source, Tile):
        return get_footprints(source, crs)
    return [transform_bounds(source.bounds, source.crs, crs, source.file)]


def resolve_source_crs(source: SurfaceSource, requested_crs: str | None) -> str | None:
    """Return a source's horizontal CRS, or `requested_crs` if it has no georeferenced one."""
    declared_crs = normalise_declared_crs(source.crs)
    if declared_crs is None:
        return requested_crs
    if parse_crs(declared_crs).is_geographic and not is_in_geographic_range(_get_bounds(source)):
        if requested_crs is None or parse_crs(requested_crs).is_geographic:
            raise UserError(
                t"{source.file} is said to be in degrees, but lies at "
                t"{_get_bounds(source)[0]:.0f}, "
                t"{_get_bounds(source)[1]:.0f}. Name its real CRS with {Option('crs')}."
            )
    elif not (requested_crs and is_local_crs(declared_crs)) or declared_crs == requested_crs:
        return declared_crs
    log_note(
        f"Files said to be in {format_crs_name(declared_crs)} are taken to be in "
        f"{format_crs_name(requested_crs)}."
    )
    return requested_crs


def resolve_map_crs(
    sources: Sequence[SurfaceSource], requested_crs: str | None
) -> tuple[list[SurfaceSource], str | None]:
    """Assign a horizontal CRS to every source, if any has one. Also return the output CRS."""
    requested_crs = to_horizontal_wkt(requested_crs) if requested_crs else None
    georeferenced = [replace(s, crs=resolve_source_crs(s, requested_crs)) for s in sources]
    british = [
        s.crs is None and matches_british_grid_square(s.file.path.name, _get_bounds(s))
        for s in georeferenced
    ]
    if any(british):
        log_note(
            "No CRS in the files, but their names and origins fit the British grid: EPSG:27700."
        )
        grid = to_horizontal_wkt("EPSG:27700")
        georeferenced = [
            replace(s, crs=grid) if fits else s
            for s, fits in zip(georeferenced, british, strict=True)
        ]
    crs_counts = Counter(source.crs for source in georeferenced if source.crs)
    unknown = [source.file for source in georeferenced if source.crs is None]
    if not crs_counts:
        _check_not_geographic(georeferenced)
        log_note(
            t"The input has no CRS, so cells are taken as metres. To set one, use {Option('crs')}."
        )
        return georeferenced, None
    local = next((s for s in georeferenced if s.crs and is_local_crs(s.crs)), None)
    if local and len(crs_counts) > 1:
        raise UserError(
            t"{local.file} is in the local CRS {format_crs_name(local.crs)!r}, which nothing "
            t"relates to that of the other files. If it is really a known one, name it with "
            t"{Option('crs')}."
        )
    if unknown and len(crs_counts) > 1:
        raise UserError(
            t"{unknown[0]} has no CRS, and the other files have several. Use {Option('crs')}."
        )
    preferred_crs = requested_crs or min(
        crs_counts, key=lambda c: (parse_crs(c).is_geographic, -crs_counts[c], c)
    )
    if unknown:
        log_note(
            f"{len(unknown)} file(s) with no CRS are taken to be in "
            f"{format_crs_name(preferred_crs)}."
        )
        georeferenced = [
            replace(source, crs=source.crs or preferred_crs) for source in georeferenced
        ]
    first = min(
        georeferenced, key=lambda source: (source.crs != preferred_crs, _get_bounds(source))
    )
    bounds = transform_bounds(_get_bounds(first), first.crs, preferred_crs, first.file)
    crs = select_output_crs(preferred_crs, bounds, first.file)
    if others := sorted(
        {format_crs_name(source.crs) for source in georeferenced if source.crs != crs}
    ):
        reason = "" if crs == preferred_crs else ", so that lengths and areas are true"
        log_note(f"Reprojected from {', '.join(others)} to {format_crs_name(crs)}{reason}.")
    return georeferenced, crs


def _check_not_geographic(sources: Sequence[SurfaceSource]) -> None:
    """Reject sources without a CRS whose coordinates are plausible only as degrees."""
    for source in sources:
        west, south, east, north = _get_bounds(source)
        fine = isinstance(source, PointCloud) or abs(source.transform.a) < 0.005
        small = (
            0 < max(east - west, north - south) < (0.5 if isinstance(source, PointCloud) else 15)
        )
        if fine and small and max(-west, east) <= 360 and max(-south, north) <= 90:
            raise UserError(
                t"{source.file} has no CRS, and its coordinates look like degrees. "
                t"If they are, use {Option('crs', 'EPSG:4326')}."
            )


def resolve_height_unit(source: SurfaceSource) -> SurfaceSource:
    """Set a source's height unit: its declared unit, or else its horizontal unit."""
    if isinstance(source, Tile) and source.is_preprocessed:
        return source
    unit_m = source.z_unit_m
    if unit_m is None and get_horizontal_unit_m(source.crs) != 1:
        log_note(
            t"No height unit is given, so heights are taken in feet, like x and y. See "
            t"{Option('z_unit')}."
        )
    return replace(source, z_unit_m=unit_m or get_horizontal_unit_m(source.crs))


def log_resampled_tiles(tiles: Sequence[Tile], grid: Grid) -> None:
    """Log the `tiles` that are not aligned with `grid`."""
    resampled_tiles = [tile for tile in tiles if not Mosaic(grid, (), ()).is_aligned(tile)]
    if names := list(dict.fromkeys(tile.file.path.name for tile in resampled_tiles)):
        log_note(
            f"Resampled onto the map's {grid.cell_m[1]:g} m cells: "
            f"{format_names(names, _MAX_LOGGED_FILES)}."
        )


def log_datum_shifts(sources: Sequence[SurfaceSource], grid: Grid) -> None:
    """Log each CRS transformation whose error exceeds the cell size of `grid`."""
    for crs, source in {source.crs: source for source in sources}.items():
        if crs and grid.crs and crs != grid.crs:
            name, cell_m = source.file.path.name, min(grid.cell_m)
            if message := format_datum_shift_warning(
                crs, grid.crs, _get_bounds(source), cell_m, name
            ):
                log_note(message)


@dataclass(frozen=True)
class GridAlignment:
    """A cell size and the point that cell edges pass through."""

    crs: str | None
    cell_size: tuple[float, float]
    origin: tuple[float, float] = (0.0, 0.0)

    @classmethod
    def from_tiles(
        cls, tiles: Sequence[Tile], crs: str | None, resolution_m: float | None
    ) -> GridAlignment:
        """Return the finest alignment covering half of the area, or else the most common.

        With a resolution, only tiles of that cell size count.
        """
        requested_size = (resolution_m / get_horizontal_unit_m(crs),) * 2 if resolution_m else None
        groups: dict[GridAlignment, list[Tile]] = {}
        firsts: dict[object, GridAlignment] = {}
        for tile in sort_by_priority(tiles, crs):
            alignment = cls._from_tile(tile, crs)
            if requested_size is None or np.allclose(
                alignment.cell_size, requested_size, rtol=1e-9, atol=0
            ):
                groups.setdefault(
                    firsts.setdefault((alignment.cell_size, alignment._subcell_offset), alignment),
                    [],
                ).append(tile)
        if len(groups) < 2:
            return next(iter(groups), None) or cls(crs, requested_size or (1.0, 1.0))
        areas = {candidate: _compute_union_area(group, crs) for candidate, group in groups.items()}
        half = _compute_union_area([tile for group in groups.values() for tile in group], crs) / 2
        wide = [
            candidate
            for candidate in groups
            if areas[candidate] >= half * (1 - SNAP_TOLERANCE_CELLS)
        ]
        if wide:
            return min(
                wide, key=lambda candidate: (math.prod(candidate.cell_size), -areas[candidate])
            )
        return max(groups, key=areas.__getitem__)

    @classmethod
    def _from_tile(cls, tile: Tile, crs: str | None) -> GridAlignment:
        """Return a tile's alignment. A rotated or reprojected tile has only a cell size."""
        if tile.crs != crs or tile.transform.b or tile.transform.d:
            return cls(crs, get_cell_size(tile, crs))
        west, _, _, north = tile.get_bounds()
        return cls(crs, get_cell_size(tile, crs), (west, north))

    @property
    def _subcell_offset(self) -> tuple[int, ...]:
        """The offset of `origin` modulo the cell size, in units of `SNAP_TOLERANCE_CELLS`."""
        steps = round(1 / SNAP_TOLERANCE_CELLS)
        axes = zip(self.origin, self.cell_size, strict=True)
        return tuple(round(edge / cell * steps) % steps for edge, cell in axes)

    def get_covering_grid(self, tiles: Sequence[Tile]) -> Grid:
        """Return the smallest grid that holds the tiles."""
        edges = np.array([box for tile in tiles for box in get_footprints(tile, self.crs)])
        (west, south), (east, north) = edges[:, :2].min(0).tolist(), edges[:, 2:].max(0).tolist()
        origin = Grid(
            *self.origin, *self.cell_size, 1, 1, self.crs, get_horizontal_unit_m(self.crs)
        )
        return origin.crop(origin.get_covering_window((west, south, east, north)))


def _compute_union_area(tiles: Sequence[Tile], crs: str | None) -> float:
    import shapely

    edges = np.array([box for tile in tiles for box in get_footprints(tile, crs)])
    return float(shapely.union_all(shapely.box(*edges.T)).area)


def check_grid_size(grid: Grid) -> None:
    """Raise UserError if `grid` exceeds `MAX_CELLS` or `_MAX_SIDE_CELLS`."""
    if grid.rows * grid.columns > MAX_CELLS or max(grid.rows, grid.columns) > _MAX_SIDE_CELLS:
        raise UserError(
            t"The inputs span {grid.rows:,} x {grid.columns:,} cells, past the limit of "
            t"{MAX_CELLS:,}. Check that they are of one place, or use {Option('area')} or "
            t"{Option('resolution')}."
        )
