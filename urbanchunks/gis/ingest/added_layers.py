"""The layers that `--layer` adds: rasters on any grid, and a cloud's own intensity and colours."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.gis import crs
from urbanchunks.gis.cloud_layers import CLOUD_LAYERS
from urbanchunks.gis.ingest import survey
from urbanchunks.gis.ingest.band_files import group_tiles_by_band
from urbanchunks.gis.ingest.class_detection import (
    MAX_LAYER_CLASSES,
    is_categorical_raster,
    list_class_codes,
)
from urbanchunks.gis.ingest.image_offsets import check_image_offsets
from urbanchunks.gis.ingest.mosaic import RasterLayer, sort_by_priority
from urbanchunks.gis.ingest.options import SurfaceOptions
from urbanchunks.gis.ingest.sources import SpatialFilter, open_input_files
from urbanchunks.gis.readers.nodata import MAX_TYPICAL_CLASS_COUNT
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.gis.readers.tile import Tile
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.validation import validate_choice

LayerInputs = Mapping[str, list[InputFile] | str]  # files, or a key of `CLOUD_LAYERS`


def check_layer_options(layers: LayerInputs, options: SurfaceOptions) -> None:
    """Reject `layer_nodata` or `layer_type` for an unknown layer, and unknown types."""
    for option, settings in (
        (Option("layer_nodata"), options.layer_nodata),
        (Option("layer_type"), options.layer_type),
    ):
        if unknown := [name for name in settings if not isinstance(layers.get(name), list)]:
            raise UserError(
                t"{option} names {unknown[0]!r}, which is not a raster given with "
                t"{Option('layer')}."
            )
    for kind in options.layer_type.values():
        validate_choice(Option("layer_type"), kind, ("classes", "values"))


def build_cloud_layer(name: str, cloud_layer_name: str, cloud_tile: Tile | None) -> RasterLayer:
    """Return a layer of the gridded cloud."""
    bands = CLOUD_LAYERS[cloud_layer_name]
    if cloud_tile is None or not set(bands) <= set(cloud_tile.band_names):
        raise UserError(
            t"{Option('layer', cloud_layer_name)} needs a point cloud that has it. For a raster, "
            t"use {Option('layer', {name: 'FILE'})}."
        )
    tile = cloud_tile.select_bands(get_band_feature_names(name, bands))
    return RasterLayer((tile,), tile.band_names)


def build_raster_layer(
    name: str,
    input_files: list[InputFile],
    grid: Grid,
    spatial_filter: SpatialFilter,
    options: SurfaceOptions,
    stage_runner: StageRunner,
) -> RasterLayer:
    """Return the layer `name`, read from the `input_files` that intersect `grid`."""
    stage_suffix = f"-layer-{list(options.layer).index(name)}"
    read_options = SurfaceReadOptions(
        is_elevation=False, nodata=options.layer_nodata.get(name), crs=grid.crs, layer_name=name
    )
    tiles = []
    for source in open_input_files(input_files, read_options, stage_runner, stage_suffix):
        if not isinstance(source, Tile):
            raise UserError(
                t"{Option('layer', name)} needs rasters, but {source.file} is a point cloud."
            )
        tiles.append(replace(source, crs=_resolve_layer_crs(source, grid), z_unit_m=None))
    layer_tiles = SpatialFilter(spatial_filter.bounds or grid.bounds, grid.crs).decode_tiles(
        tiles, stage_runner, stage_suffix
    )
    if not layer_tiles:
        raise UserError(
            t"The layer {name} ({tiles[0].file}, CRS: {crs.format_crs_name(tiles[0].crs)}) lies "
            t"outside the map (CRS: {crs.format_crs_name(grid.crs)}). Check both CRSs, "
            t"and see {Option('crs')}."
        )
    has_different_bands = (
        options.checks_overlaps
        and len(group_tiles_by_band(layer_tiles, grid.crs, stage_runner, stage_suffix)) > 1
    )
    if has_different_bands or len({tile.band_names for tile in layer_tiles}) > 1:
        alternative = t", or mosaic them with {Option('overlaps', 'accept')}"
        raise UserError(
            t"The files of the layer {name}, such as {layer_tiles[0].file} and "
            t"{layer_tiles[-1].file}, hold different bands. Give each its own "
            t"{Option('layer')}{(alternative if has_different_bands else '')}."
        )
    layer_tiles = sort_by_priority(
        [tile.select_bands(get_band_feature_names(name, tile.band_names)) for tile in layer_tiles],
        grid.crs,
    )
    survey.log_datum_shifts(layer_tiles, grid)
    codes = _resolve_class_codes(name, layer_tiles, options, stage_runner, stage_suffix)
    if not codes:
        layer = RasterLayer(tuple(layer_tiles), layer_tiles[0].band_names)
        if options.checks_overlaps:
            check_image_offsets(layer, grid.crs, stage_runner, stage_suffix)
        return layer
    bands = tuple(f"{name}_{code:.9g}" for code in codes)
    return RasterLayer(tuple(layer_tiles), bands, is_categorical=True, class_codes=tuple(codes))


def _resolve_class_codes(
    name: str,
    tiles: list[Tile],
    options: SurfaceOptions,
    stage_runner: StageRunner,
    stage_suffix: str,
) -> list[float]:
    """Return the class codes that get an indicator feature, or [] for a continuous layer."""
    if options.model_features:
        return _get_model_class_codes(
            name,
            tiles,
            options.model_features.recipe.layers.get(name, []),
            stage_runner,
            stage_suffix,
        )
    requested_type = options.layer_type.get(name)
    if requested_type == "values" or not (requested_type or is_categorical_raster(tiles)):
        return []
    codes = list_class_codes(tiles, stage_runner, stage_suffix)
    if not requested_type and (
        len(codes) > MAX_TYPICAL_CLASS_COUNT or any(code % 1 for code in codes)
    ):
        return []  # the sampled windows had unrepresentatively few values
    if len(tiles[0].band_names) > 1 or len(codes) > MAX_LAYER_CLASSES:
        raise UserError(
            t"A layer of classes has one band and at most {MAX_LAYER_CLASSES} values, unlike "
            t"{name}. Use {Option('layer_type', {name: 'values'})}."
        )
    log_note(
        t"The layer {name} is read as {len(codes)} classes, with a feature for each. If its "
        t"numbers are amounts, use {Option('layer_type', {name: 'values'})}."
    )
    return codes


def _get_model_class_codes(
    name: str,
    tiles: list[Tile],
    feature_names: list[str],
    stage_runner: StageRunner,
    stage_suffix: str,
) -> list[float]:
    """Return the class codes parsed from a model's `feature_names`."""
    if list(tiles[0].band_names) == feature_names:
        return []
    suffixes = [feature.removeprefix(f"{name}_") for feature in feature_names]
    if len(tiles[0].band_names) > 1 or not all(
        re.fullmatch(r"-?\d[\d.e+-]*", end) for end in suffixes
    ):
        raise UserError(
            f"The model's layer {name} gives {format_names(feature_names)}, but "
            f"{tiles[0].file} gives "
            f"{format_names(tiles[0].band_names)}."
        )
    codes = np.array(suffixes, np.float32).tolist()
    present_codes = list_class_codes(tiles, stage_runner, stage_suffix)
    unseen_codes = [code for code in present_codes if code not in codes]
    if len(unseen_codes) > max(len(present_codes) / 2, 1):
        raise UserError(f"Most values of {tiles[0].file} are not classes of the model's {name}.")
    if unseen_codes:
        formatted_codes = format_names([f"{code:g}" for code in unseen_codes])
        log_note(f"The model has not seen these classes of {name}: {formatted_codes}.")
    return list(codes)


def _resolve_layer_crs(tile: Tile, grid: Grid) -> str | None:
    """Return a layer's CRS. If the layer or the map has none, assume that they share one."""
    if grid.crs and crs.normalise_declared_crs(tile.crs):
        return survey.resolve_source_crs(tile, grid.crs)
    if grid.crs or crs.normalise_declared_crs(tile.crs):
        log_note("Only one of the map and a layer has a CRS, so they are taken to share it.")
    return grid.crs


def get_band_feature_names(layer_name: str, bands: tuple[str, ...]) -> dict[str, str]:
    """Return the feature name of each of `bands`."""
    if len(bands) == 1:
        return {bands[0]: layer_name}
    return {band: f"{layer_name}_{band.removeprefix('band_')}" for band in bands}
