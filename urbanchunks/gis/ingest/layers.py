"""From rasters, clouds and stores to layers with roles: the surface, its ground, and any others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from urbanchunks.engine.limits import MAX_FEATURES
from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.gis.cloud_layers import CLOUD_LAYERS
from urbanchunks.gis.crs import format_crs_name, get_horizontal_unit_m
from urbanchunks.gis.ingest import added_layers, survey
from urbanchunks.gis.ingest.band_files import group_tiles_by_band, is_quality_band
from urbanchunks.gis.ingest.class_detection import is_categorical_raster
from urbanchunks.gis.ingest.image_offsets import check_image_offsets
from urbanchunks.gis.ingest.mosaic import RasterLayer, get_cell_size, sort_by_priority
from urbanchunks.gis.ingest.options import SurfaceOptions
from urbanchunks.gis.ingest.outliers import RasterOutlierFilter
from urbanchunks.gis.ingest.pitted_tiles import drop_dense_pits
from urbanchunks.gis.ingest.roles import (
    assign_explicit_roles,
    get_product_key,
    infer_tile_roles,
    is_named_as_ground,
)
from urbanchunks.gis.ingest.sources import SpatialFilter, open_input_files
from urbanchunks.gis.ingest.survey import GridAlignment, SurfaceSource
from urbanchunks.gis.readers.points import PointCloud
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.gis.readers.tile import Tile
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

if TYPE_CHECKING:
    from shapely.geometry.base import BaseGeometry

_FALLBACK_CLOUD_CELL_M = 5.0  # sets an area's margin until a cloud's own cells are known


@dataclass(frozen=True)
class Surface:
    """The input layers grouped by role, and the grid that covers them."""

    grid: Grid
    main_layers: tuple[RasterLayer, ...]  # a surface or a band stack; these set the extent
    ground_layer: RasterLayer | None  # a DTM, whose one band is `elevation`
    added_layers: dict[str, RasterLayer]  # by the names that `--layer` gave
    area: BaseGeometry | None
    native_cell_m: float  # the cell size that most of the input supports, whatever the grid's is

    @property
    def bands(self) -> tuple[str, ...]:
        """The main layers' bands."""
        return tuple(band for layer in self.main_layers for band in layer.bands)

    @property
    def partial_bands(self) -> set[str]:
        """The bands that only a part of the surface has."""
        return {band for tile in self.main_layers[0].tiles for band in tile.partial_bands}

    def log_dropped_outliers(self) -> None:
        """Log the number of outlier cells dropped while the layers were read."""
        if self.main_layers[0].outlier_filter and (
            count := self.main_layers[0].outlier_filter.count_dropped_cells()
        ):
            log_note(
                t"Dropped {count:,} isolated cell(s), far below or above all around them. "
                t"To keep them, use {Option('outliers', 'keep')}."
            )


def read_surface(
    input_files: list[InputFile],
    dtm_files: list[InputFile],
    options: SurfaceOptions,
    stage_runner: StageRunner,
    layer_inputs: added_layers.LayerInputs,
) -> Surface:
    """Read the headers, select the inputs that `options.area` needs, and assign roles."""

    added_layers.check_layer_options(layer_inputs, options)
    colours = "rgb" in layer_inputs.values()
    input_sources, dtm_sources, crs = _read_headers(
        input_files, dtm_files, options, stage_runner, colours
    )
    rasters = [source for source in input_sources if isinstance(source, Tile)]
    area, spatial_filter = _read_area_of_interest(options, crs, rasters)
    tiles = spatial_filter.decode_tiles(rasters, stage_runner, "")
    cloud = None
    if clouds := spatial_filter.select_clouds(input_sources, stage_runner):
        from urbanchunks.gis.ingest.clouds import grid_clouds

        cloud = grid_clouds(clouds, crs, options, stage_runner, colours)
        tiles.append(
            cloud.select_bands({b: b for b in cloud.band_names if b not in CLOUD_LAYERS["rgb"]})
        )
    if not tiles:
        extent = ",".join(
            f"{edge:.0f}" for edge in survey.get_source_footprints(input_sources[0], crs)[0]
        )
        raise UserError(
            t"{Option('area')} lies outside the input. A box must be in the map's CRS "
            t"({format_crs_name(crs)}), in which {input_sources[0].file.path.name} spans {extent}."
        )
    main: Sequence[RasterLayer]
    if options.family.is_elevation_based:
        main, ground = _build_height_layers(
            tiles,
            spatial_filter.decode_tiles(dtm_sources, stage_runner, "-dtm"),
            spatial_filter,
            options,
            stage_runner,
        )
    else:
        main, ground = _build_band_layers(tiles, crs, options, stage_runner), None
    used = [tile for layer in main for tile in layer.tiles]
    # Excluded tiles also determine the grid, so a clipped run has the cells of a full run.
    ground_product_keys = {get_product_key(tile) for tile in tiles} - {
        get_product_key(tile) for tile in used
    }
    excluded_tiles = [tile for tile in rasters if not spatial_filter.intersects_source(tile)]
    extent_tiles = used + [
        tile
        for tile in excluded_tiles
        if not (is_named_as_ground(tile) or get_product_key(tile) in ground_product_keys)
    ]
    grid = GridAlignment.from_tiles(extent_tiles, crs, options.resolution).get_covering_grid(
        extent_tiles
    )
    extra_layers = {
        name: added_layers.build_cloud_layer(name, layer_input, cloud)
        if isinstance(layer_input, str)
        else added_layers.build_raster_layer(
            name, layer_input, grid, spatial_filter, options, stage_runner
        )
        for name, layer_input in layer_inputs.items()
    }
    others = [tile for layer in (ground, *extra_layers.values()) if layer for tile in layer.tiles]
    survey.log_resampled_tiles(used + others, grid)
    survey.log_datum_shifts([*input_sources, *dtm_sources], grid)
    return Surface(grid, tuple(main), ground, extra_layers, area, _get_native_cell_m(used, crs))


def _get_native_cell_m(tiles: list[Tile], crs: str | None) -> float:
    alignment = GridAlignment.from_tiles(tiles, crs, None)
    native_tiles = [tile for tile in tiles if get_cell_size(tile, crs) == alignment.cell_size]
    return native_tiles[0].native_resolution_m or max(alignment.cell_size) * get_horizontal_unit_m(
        crs
    )


def _read_headers(
    input_files: list[InputFile],
    dtm_files: list[InputFile],
    options: SurfaceOptions,
    stage_runner: StageRunner,
    has_colours: bool,
) -> tuple[list[SurfaceSource], list[Tile], str | None]:
    """Return the inputs and the DTM with CRSs and units resolved, and the output CRS."""
    is_elevation = options.family.is_elevation_based
    read_options = SurfaceReadOptions(
        is_elevation=is_elevation,
        nodata=options.nodata,
        columns=options.columns,
        crs=options.crs,
        z_unit=options.z_unit,
        reads_colour=has_colours,
        requires_full_resolution=options.family.requires_ground,
    )
    input_sources = open_input_files(input_files, read_options, stage_runner, "")
    dtm_sources = open_input_files(
        dtm_files if options.family.requires_ground else [], read_options, stage_runner, "-dtm"
    )
    opened = (
        _select_elevation_bands(input_sources + dtm_sources, options)
        if is_elevation
        else input_sources
    )
    sources, crs = survey.resolve_map_crs(opened, options.crs)
    sources = [
        survey.resolve_height_unit(source)
        if is_elevation or isinstance(source, PointCloud)
        else replace(source, z_unit_m=None)
        for source in sources
    ]
    return (
        sources[: len(input_sources)],
        list(map(_select_ground_band, sources[len(input_sources) :])),
        crs,
    )


def _select_elevation_bands(
    sources: list[SurfaceSource], options: SurfaceOptions
) -> list[SurfaceSource]:
    """Give each raster one band, its elevation, which `--columns` picks where it has several."""
    bands = {name for source in sources if isinstance(source, Tile) for name in source.band_names}
    valid_names = bands.union(options.family.selectable_features)
    if unknown := [name for name in options.columns if name not in valid_names]:
        raise UserError(
            t"{Option('columns')} names {unknown[0]!r}, which is neither a terrain feature nor a "
            t"band of the input. To cluster a cloud's other layers, use "
            t"{Option('features', 'bands')}."
        )

    def select_elevation(tile: Tile) -> Tile:
        selected_bands = [
            band for band in tile.band_names if band in options.columns
        ] or tile.band_names
        if len(selected_bands) > 1:
            raise UserError(
                t"{tile.file} has {len(tile.band_names)} bands ({format_names(tile.band_names)}), "
                t"so it is not one surface. Use {Option('features', 'bands')}, pick one with "
                t"{Option('columns')}, or add it to a surface with {Option('layer')}."
            )
        return tile.select_bands({selected_bands[0]: "elevation"})

    return [
        select_elevation(s) if isinstance(s, Tile) and not s.is_preprocessed else s for s in sources
    ]


def _select_ground_band(source: SurfaceSource) -> Tile:
    """Reduce a DTM tile to its ground band. For a store, use its ground layer if present."""
    if isinstance(source, PointCloud):
        raise UserError(t"{Option('dtm')} needs rasters, but {source.file} is a point cloud.")
    return source.select_bands(
        {"known_ground" if "known_ground" in source.band_names else "elevation": "elevation"}
    )


def _build_height_layers(
    tiles: list[Tile],
    dtm_tiles: list[Tile],
    spatial_filter: SpatialFilter,
    options: SurfaceOptions,
    stage_runner: StageRunner,
) -> tuple[list[RasterLayer], RasterLayer | None]:
    """Return the surface, with the bands that every tile has, and any ground."""
    # Pits lower the estimated ground. Features that need no ground keep the raw values.
    if drop := options.outliers == "drop" and options.family.requires_ground:
        tiles = drop_dense_pits(tiles, spatial_filter, stage_runner)
    if options.checks_overlaps:
        roles = infer_tile_roles(tiles, dtm_tiles, spatial_filter.crs, stage_runner)
    else:
        roles = assign_explicit_roles(tiles, dtm_tiles, spatial_filter.crs)
    first = roles.surface_tiles[0]
    shared = [
        band
        for band in first.band_names
        if all(band in tile.band_names for tile in roles.surface_tiles)
    ]
    has_known_ground = any("known_ground" in tile.band_names for tile in roles.surface_tiles)
    outlier_filter = RasterOutlierFilter(f"{stage_runner.scratch}/pits") if drop else None
    bands = tuple(dict.fromkeys(shared + ["known_ground"] * has_known_ground))
    surface = RasterLayer(
        roles.surface_tiles, bands, is_elevation=True, outlier_filter=outlier_filter
    )
    ground = replace(surface, tiles=roles.ground_tiles, bands=("elevation",))
    return [surface], ground if roles.ground_tiles and options.family.requires_ground else None


def _build_band_layers(
    tiles: list[Tile], crs: str | None, options: SurfaceOptions, stage_runner: StageRunner
) -> list[RasterLayer]:
    """Return one layer per file of a band stack, or a single layer for an image's tiles."""
    groups = (
        group_tiles_by_band(tiles, crs, stage_runner, "")
        if options.checks_overlaps
        else {"": tiles}
    )
    layers, quality_bands = [], list[str]()
    for name, group in groups.items():
        expected_bands = group[0].band_names
        for tile in group:
            if tile.band_names != expected_bands and not set(options.columns) & set(
                tile.band_names
            ):
                raise UserError(
                    f"{tile.file} has the bands {format_names(tile.band_names)}, not "
                    f"{format_names(expected_bands)}."
                )
        if name:
            group = [
                tile.select_bands(added_layers.get_band_feature_names(name, tile.band_names))
                for tile in group
            ]
        common_bands = [
            b for b in group[0].band_names if all(b in tile.band_names for tile in group)
        ]
        bands = tuple(
            b for b in options.columns or common_bands if b in common_bands and b != "known_ground"
        )
        if not options.columns and (len(groups) > 1 or len(bands) > 1):
            quality_bands += filter(is_quality_band, bands)
            bands = tuple(band for band in bands if band not in quality_bands)
        if bands:
            layers.append(
                RasterLayer(
                    tuple(sort_by_priority(group, crs)),
                    bands,
                    is_categorical=is_categorical_raster(group),
                )
            )
    for index, layer in enumerate(layers if options.checks_overlaps else ()):
        check_image_offsets(layer, crs, stage_runner, f"-bands-{index}")
    selected_bands = [band for layer in layers for band in layer.bands]
    if quality_bands:
        message = (
            t"Left out {format_names(quality_bands)}, since quality flags are not measurements. "
            t"To select bands by name, use {Option('columns')}."
        )
        if not layers:
            raise UserError(message)
        log_note(message)
    if missing_bands := [name for name in options.columns if name not in selected_bands]:
        names = list(groups if len(groups) > 1 else tiles[0].band_names)
        reason = (
            "which the model was fitted on"
            if options.model_features
            else t"which {Option('columns')} names"
        )
        raise UserError(
            t"{tiles[0].file} has the bands {format_names(names)}, not "
            t"{missing_bands[0]}, {reason}."
        )
    if len(selected_bands) > MAX_FEATURES:
        raise UserError(
            f"{tiles[0].file} has {len(selected_bands):,} bands, and the limit is {MAX_FEATURES:,}."
        )
    if len(groups) > 1:
        log_note(
            t"Files of one place are stacked as the bands {format_names(selected_bands)}. To "
            t"mosaic them, use {Option('overlaps', 'accept')}."
        )
    return (
        sorted(layers, key=lambda layer: options.columns.index(layer.bands[0]))
        if options.columns
        else layers
    )


def _read_area_of_interest(
    options: SurfaceOptions, crs: str | None, raster_tiles: list[Tile]
) -> tuple[BaseGeometry | None, SpatialFilter]:
    """Return the geometry of `options.area`, and a filter for its bounds plus the halo."""
    if options.area is None:
        return None, SpatialFilter(None, crs)
    from urbanchunks.gis.readers.polygons import read_area

    cell_m = (options.resolution or _FALLBACK_CLOUD_CELL_M,) * 2
    if raster_tiles:
        cell_m = (
            GridAlignment.from_tiles(raster_tiles, crs, options.resolution)
            .get_covering_grid(raster_tiles)
            .cell_m
        )
    area = read_area(options.area, crs, cell_m=min(cell_m))
    margin = options.compute_halo_m(cell_m) / get_horizontal_unit_m(crs)
    west, south, east, north = area.bounds
    return area, SpatialFilter((west - margin, south - margin, east + margin, north + margin), crs)
