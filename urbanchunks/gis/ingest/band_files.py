"""Non-elevation rasters: an image's tiles are mosaicked, and band files are stacked."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.errors import UserError
from urbanchunks.gis.ingest.overlaps import TileOverlap, find_overlaps
from urbanchunks.gis.ingest.roles import get_product_key
from urbanchunks.gis.readers.tile import Tile
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

_MIN_OVERLAP_FRACTION = 0.5  # of the smaller file; a narrower overlap needs no note
_COVERED_FRACTION = 0.8  # of a file, if another covers it
# Two files are of one band if they differ by less than this many standard deviations. Bands of
# one scene can be very alike, whereas a scene and a part of another were taken at different times.
_DUPLICATE_TOLERANCE_STD, _SCENE_TOLERANCE_STD = 0.01, 0.3
_SAMPLE_WINDOW_COUNT = 2
# The words for flags and masks in Landsat, Sentinel-2, HLS, MODIS and Planet products.
_QUALITY_WORD_PATTERN = re.compile(
    r"b?qa\d*|qc|scl|udm\d?|msk|(f|cloud|data)?mask|flags?|reliability", re.IGNORECASE
)


def is_quality_band(band_name: str) -> bool:
    """Return whether a whole word of `band_name` identifies quality flags, as in QA_PIXEL."""
    return any(map(_QUALITY_WORD_PATTERN.fullmatch, re.split(r"[\W_]+", band_name)))


def group_tiles_by_band(
    tiles: Sequence[Tile], crs: str | None, stage_runner: StageRunner, stage_suffix: str
) -> dict[str, list[Tile]]:
    """Group tiles by the name of the band that they hold. One image's tiles have no name."""
    large_overlaps = [
        o for o in find_overlaps(tiles, crs) if max(o.area_fractions) >= _MIN_OVERLAP_FRACTION
    ]
    is_different = stage_runner.run_stage(
        "compare-overlaps", _has_different_bands, large_overlaps, stage_suffix
    )
    if not all(is_different):
        log_note(
            "Where images of the same bands overlap, the newest wins, then the finest, then the "
            "first by name."
        )
    pairs = [
        overlap.tile_indices
        for overlap, differs in zip(large_overlaps, is_different, strict=True)
        if differs
    ]
    if not pairs:
        return {"": list(tiles)}
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(len(pairs)), np.transpose(pairs)), shape=(len(tiles),) * 2)
    stacks = defaultdict(list)
    for tile, stack in zip(tiles, csgraph.connected_components(links)[1], strict=True):
        stacks[stack].append(tile)
    groups: dict[str, list[Tile]] = defaultdict(list)
    for stack in sorted(stacks.values(), key=len, reverse=True):
        for tile, name in zip(stack, _infer_band_names(stack, list(groups)), strict=True):
            groups[name].append(tile)
    return dict(groups)


def _has_different_bands(overlap: TileOverlap) -> bool:
    first, second = overlap.tiles
    if (
        len(first.band_names) > 1
        and first.band_names == second.band_names
        and (first.survey_date != second.survey_date or not overlap.has_same_extent)
    ):
        return False
    covered_count = sum(fraction >= _COVERED_FRACTION for fraction in overlap.area_fractions)
    # A band covers the others. Tiles of one product may cover each other at its edge.
    if covered_count <= (get_product_key(first) == get_product_key(second)):
        return False
    values = overlap.sample_common_cells(_SAMPLE_WINDOW_COUNT)[:, 0]
    if not values.size:
        return False
    tolerance_std = _DUPLICATE_TOLERANCE_STD if covered_count == 2 else _SCENE_TOLERANCE_STD
    return bool(np.abs(values[0] - values[1]).mean() > tolerance_std * values.std(axis=1).max())


def _tokenise_path(tile: Tile) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^\W_]+", str(tile.file.path.with_suffix("")))))


def _infer_band_names(tiles: list[Tile], known_names: list[str]) -> list[str]:
    """Name co-located `tiles` by a match in `known_names`, or by their unique path tokens."""
    path_tokens = [_tokenise_path(tile) for tile in tiles]
    if known_names:
        candidates = [
            [name for name in known_names if set(name.split("_")) <= set(tokens)]
            for tokens in path_tokens
        ]
        names = [max(fit, key=len, default="") for fit in candidates]
    else:
        shared = set(path_tokens[0]).intersection(*path_tokens)
        names = [
            "_".join(token for token in tokens if token not in shared) for tokens in path_tokens
        ]
        names = names if all(names) else [tile.file.path.stem for tile in tiles]
    if all(names) and len(set(names)) == len(names):
        return names
    raise UserError(
        t"Cannot tell from its name which band {tiles[-1].file} holds. Give the files of each band "
        t"a word of their own, as in red_1.tif and nir_1.tif, or add each band with "
        t"{Option('layer')}. If they are tiles of one band, use {Option('overlaps', 'accept')}."
    )
