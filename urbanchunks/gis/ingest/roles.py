"""Assignment of rasters to the surface or the ground, by values first and file names second."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.errors import UserError
from urbanchunks.gis.ingest.alignment import HeightOverlap, compute_height_shifts, shift_heights
from urbanchunks.gis.ingest.mosaic import sort_by_priority
from urbanchunks.gis.ingest.overlap_comparison import (
    OverlapComparison,
    compare_overlap,
    measure_roughness,
)
from urbanchunks.gis.ingest.overlaps import SAME_EXTENT_FRACTION, TileOverlap, find_overlaps
from urbanchunks.gis.ingest.seams import check_height_seams
from urbanchunks.gis.ingest.survey_conflicts import check_survey_conflicts
from urbanchunks.gis.readers.tile import Tile
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

# As the Environment Agency, AHN, USGS, IGN and the German states name them.
_GROUND_NAME_PATTERN = re.compile(r"(?<![a-z])(dtm|mnt|dgm)(?![a-z])", re.IGNORECASE)
_SURFACE_NAME_PATTERN = re.compile(r"(?<![a-z])(dsm|mns|dom)(?![a-z])", re.IGNORECASE)
_DEM_NAME_PATTERN = re.compile(r"(?<![a-z])dem(?![a-z])", re.IGNORECASE)  # the ground, beside a DSM
# Thresholds for a surface survey: its fraction of rough cells, and its roughness relative to the
# terrain under it.
_MIN_SURFACE_ROUGHNESS, _SURFACE_ROUGHNESS_FACTOR = 0.02, 3

ComparedOverlaps = list[tuple[TileOverlap, OverlapComparison]]


@dataclass(frozen=True)
class TileRoles:
    """The tiles of the surface and of the ground, each in descending priority."""

    surface_tiles: tuple[Tile, ...]
    ground_tiles: tuple[Tile, ...]


@dataclass(frozen=True)
class _SurfaceGroundPair:
    """An overlapping pair of a surface tile and a ground tile."""

    overlap: TileOverlap
    comparison: OverlapComparison
    lower_index: int  # 0 or 1

    @property
    def ground_tile_index(self) -> int:
        return self.overlap.tile_indices[self.lower_index]

    @property
    def surface_tile_index(self) -> int:
        return self.overlap.tile_indices[1 - self.lower_index]


def infer_tile_roles(
    tiles: Sequence[Tile], dtm_tiles: Sequence[Tile], crs: str | None, stage_runner: StageRunner
) -> TileRoles:
    """Infer tile roles from their overlaps, and align the heights of the tiles."""
    tiles = sort_by_priority(tiles, crs)
    overlaps = find_overlaps(tiles, crs)
    results = stage_runner.run_stage("compare-overlaps", compare_overlap, overlaps)
    compared = [
        (o, OverlapComparison(*result)) for o, result in zip(overlaps, results, strict=True)
    ]
    ground_indices = _find_ground_tile_indices(tiles, compared, crs, stage_runner)
    surface = [tile for index, tile in enumerate(tiles) if index not in ground_indices]
    ground = [
        *sort_by_priority(dtm_tiles, crs),
        *(tiles[index] for index in sorted(ground_indices)),
    ]
    roles = _align_tiles(surface, ground, compared, crs, stage_runner)
    check_height_seams(roles.surface_tiles, "elevation", crs, stage_runner)
    if ground_indices:
        log_note(
            t"Paired by their values: {len(ground_indices)} file(s), such as "
            t"{tiles[min(ground_indices)].file.relative_path}, give the ground under the surface. "
            t"To say which is the ground, use {Option('dtm')}, or {Option('overlaps', 'accept')} "
            t"if none is."
        )
    if not dtm_tiles and (
        dtm_named_tiles := [tile for tile in surface if is_named_as_ground(tile)]
    ):
        log_note(
            f"{len(dtm_named_tiles)} file(s) of the surface, such as "
            f"{dtm_named_tiles[0].file.relative_path}, are named as "
            "ground models (DTM), so they may show no buildings or trees."
        )
    surveys = [(o, c) for o, c in compared if len(ground_indices.intersection(o.tile_indices)) != 1]
    differing = [overlap for overlap, comparison in surveys if comparison.relation != "equal"]
    unordered = list(filter(_is_ranked_by_name, differing))
    check_survey_conflicts(unordered, ("elevation", "elevation"), stage_runner)
    _log_overlap_priority(differing)
    return roles


def _is_ranked_by_name(overlap: TileOverlap) -> bool:
    """Return whether only their names decide which tile wins a large part of the other."""
    (first, second), cell_sizes_m = overlap.tiles, overlap.cell_sizes_m
    is_tied = first.survey_date == second.survey_date and cell_sizes_m[0] == cell_sizes_m[1]
    return is_tied and not overlap.is_margin


def _align_tiles(
    surface: list[Tile],
    ground: list[Tile],
    compared_overlaps: ComparedOverlaps,
    crs: str | None,
    stage_runner: StageRunner,
) -> TileRoles:
    """Run the overlap check on all pairs of tiles, and return the corrected tiles."""
    tiles, surface_count = [*surface, *ground], len(surface)
    products = [f"{n < surface_count}:{get_product_key(tile)}" for n, tile in enumerate(tiles)]
    equal_pairs = {(*map(id, o.tiles),) for o, c in compared_overlaps if c.relation == "equal"}
    overlaps = []
    for overlap in find_overlaps(tiles, crs):
        first, second = overlap.tile_indices
        has_ground = first < surface_count <= second
        overlaps.append(
            HeightOverlap(
                overlap.prefer_band("lowest") if has_ground else overlap,
                (products[first], products[second]),
                has_ground,
                is_equal=(*map(id, overlap.tiles),) in equal_pairs,
            )
        )
    shifts_m = compute_height_shifts(overlaps, stage_runner)
    shifted = tuple(shift_heights(tile, shifts_m[products[n]]) for n, tile in enumerate(tiles))
    return TileRoles(shifted[:surface_count], shifted[surface_count:])


def assign_explicit_roles(
    tiles: Sequence[Tile], dtm_tiles: Sequence[Tile], crs: str | None
) -> TileRoles:
    """Assign `tiles` to the surface and `dtm_tiles` to the ground, without comparing values."""
    surface = sort_by_priority(tiles, crs)
    _log_overlap_priority(find_overlaps(surface, crs))
    return TileRoles(tuple(surface), tuple(sort_by_priority(dtm_tiles, crs)))


def is_named_as_ground(tile: Tile) -> bool | None:
    """Return True if the relative path names a DTM, False for a DSM, otherwise None."""
    for name in () if tile.is_preprocessed else reversed(tile.file.relative_path.parts):
        if _SURFACE_NAME_PATTERN.search(name):
            return False
        if _GROUND_NAME_PATTERN.search(name):
            return True
    return None


def _find_ground_index(overlap: TileOverlap, comparison: OverlapComparison) -> int | None:
    """Return the index of the ground tile in `overlap`, or None if neither is ground."""
    names = [is_named_as_ground(tile) for tile in overlap.tiles]
    if comparison.higher_index is None:
        is_decided_by_name = comparison.relation == "different" and names.count(True) == 1
        return names.index(True) if is_decided_by_name else None
    lower = 1 - comparison.higher_index
    if overlap.tiles[lower].is_preprocessed or names == [False, False]:
        return None
    dem = names[comparison.higher_index] is False and _DEM_NAME_PATTERN.search(
        str(overlap.tiles[lower].file.relative_path)
    )
    has_ground_name = dem or (names[lower] and not names[comparison.higher_index])
    if has_ground_name:
        return lower
    is_ground = comparison.relation == "over" and not _is_resurvey(overlap, comparison)
    return lower if is_ground else None


def _is_resurvey(overlap: TileOverlap, comparison: OverlapComparison) -> bool:
    """Return whether the lower tile shows the surface before construction or after demolition."""
    first, second = overlap.tiles
    if not (first.survey_date and second.survey_date) or first.survey_date == second.survey_date:
        return False
    if _remove_digits(first) == _remove_digits(second):
        return True
    is_rough = comparison.lower_roughness > _MIN_SURFACE_ROUGHNESS
    if is_rough and comparison.higher_index == 1:  # a newer DTM of rough terrain is possible too
        raise _make_role_error(overlap)
    return is_rough


def _find_ground_tile_indices(
    tiles: Sequence[Tile],
    compared_overlaps: ComparedOverlaps,
    crs: str | None,
    stage_runner: StageRunner,
) -> set[int]:
    """Return the indices of the ground tiles. Raise UserError for an unexplained overlap."""
    pairs = []
    for overlap, comparison in compared_overlaps:
        if (lower := _find_ground_index(overlap, comparison)) is not None:
            pairs.append(_SurfaceGroundPair(overlap, comparison, lower))
        elif comparison.relation == "index" and not overlap.is_margin:
            raise _make_role_error(overlap)
    ground_indices = {pair.ground_tile_index for pair in pairs}
    surface_indices = {pair.surface_tile_index for pair in pairs}
    for pair in pairs:
        if pair.ground_tile_index in surface_indices:
            raise _make_role_error(pair.overlap)
    # A ground model's other tiles lie under open fields, or under no surface at all.
    products = {get_product_key(tiles[n]) for n in ground_indices} - {
        get_product_key(tiles[n]) for n in surface_indices
    }
    for index, tile in enumerate(tiles):
        if (
            pairs
            and index not in surface_indices
            and (is_named_as_ground(tile) or get_product_key(tile) in products)
        ):
            ground_indices.add(index)
    surveys = _find_rough_products(tiles, ground_indices, pairs, crs, stage_runner)
    for pair in pairs:
        if (
            get_product_key(tiles[pair.ground_tile_index]) in surveys
            and pair.ground_tile_index < pair.surface_tile_index
        ):
            raise _make_role_error(pair.overlap)  # it would hide the other's buildings
    return {index for index in ground_indices if get_product_key(tiles[index]) not in surveys}


def _find_rough_products(
    tiles: Sequence[Tile],
    ground_indices: set[int],
    pairs: list[_SurfaceGroundPair],
    crs: str | None,
    stage_runner: StageRunner,
) -> set[str]:
    """Return the keys of supposed ground products that are too rough, as older surveys are."""
    covered: dict[int, float] = defaultdict(float)
    for pair in pairs:
        covered[pair.ground_tile_index] += pair.overlap.area_fractions[pair.lower_index]
    uncertain_indices = [
        n
        for n in sorted(ground_indices)
        if covered[n] < SAME_EXTENT_FRACTION and not is_named_as_ground(tiles[n])
    ]
    roughness_values = stage_runner.run_stage(
        "check-bare", partial(measure_roughness, crs=crs), [tiles[n] for n in uncertain_indices]
    )
    by_product = defaultdict(list)
    for index, roughness in zip(uncertain_indices, roughness_values, strict=True):
        by_product[get_product_key(tiles[index])].append(roughness)
    max_roughness = _MIN_SURFACE_ROUGHNESS + _SURFACE_ROUGHNESS_FACTOR * max(
        (pair.comparison.lower_roughness for pair in pairs), default=0
    )
    return {
        name for name, values in by_product.items() if sum(values) > max_roughness * len(values)
    }


def get_product_key(tile: Tile) -> str:
    """Return the date and the path without digits, which the tiles of one product share."""
    return tile.survey_date + _remove_digits(tile)


def _remove_digits(tile: Tile) -> str:
    return re.sub(r"\d+", "", str(tile.file.relative_path))


def _make_role_error(overlap: TileOverlap) -> UserError:
    return UserError(
        t"{overlap.tiles[0].file} and {overlap.tiles[1].file} overlap, but their values do not "
        t"show whether they are two surveys of one surface, or a surface and its ground. One may "
        t"not be heights at all. Ingest the surface alone, and give its "
        t"ground with {Option('dtm')} and any other raster with "
        t"{Option('layer', {'NAME': 'FILE'})}. For the bands of an image, use "
        t"{Option('features', 'bands')}. To mosaic them even so, use "
        t"{Option('overlaps', 'accept')}."
    )


def _log_overlap_priority(overlaps: list[TileOverlap]) -> None:
    """Log which survey has priority. The first tile of each overlap has the higher one."""
    if not overlaps:
        return
    widest = max(overlaps, key=lambda overlap: max(overlap.area_fractions))
    (winner, loser), cells_m = widest.tiles, widest.cell_sizes_m
    reason = "is finer" if cells_m[0] < cells_m[1] else "comes first by name"
    reason = "has the later date in its name" if winner.survey_date != loser.survey_date else reason
    more = f" {len(overlaps) - 1:,} more overlaps are settled alike." if overlaps[1:] else ""
    log_note(f"Where surveys overlap, {winner.file} wins over {loser.file}, as it {reason}.{more}")
