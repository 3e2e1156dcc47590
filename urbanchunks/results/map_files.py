"""Cloud-optimised GeoTIFFs of labels, heights and memberships, with legends for QGIS and GDAL."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

import numpy as np
import rasterio
from affine import Affine

from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.engine.storage.label_map import LabelMap
from urbanchunks.gis.export.cog import CogLevel, write_cog
from urbanchunks.gis.export.heights import get_height_layer
from urbanchunks.gis.export.pyramid import PyramidLevel, build_pyramid
from urbanchunks.io.rasterio_warnings import ignore_geotransform_warning
from urbanchunks.results.legend import ClusterSummary

_TILE_SIDE = 512  # of a tile, as in GDAL's own COGs
_MIN_TILE_SIDE = 16  # the minimum that TIFF allows
_MAX_TILE_BYTES = 8 << 20  # a tile holds every band, and a reader holds whole tiles
# An overview at half size would be a fifth of a very large file.
_MEMBERSHIPS_FIRST_OVERVIEW_FACTOR = 4
_MIN_TILES_PER_SIDE = 8  # or the padding of uncompressed tiles would be much of a small file


@dataclass(frozen=True)
class _BandLayout:
    """The bands of a GeoTIFF."""

    descriptions: Sequence[str]
    categories: Sequence[ClusterSummary] = ()  # what the values of a single band stand for
    unit: str = ""
    compression: str = "deflate"


def write_maps(
    directory: Path,
    grid: Grid,
    label_map: LabelMap,
    clusters: list[ClusterSummary],
    *,
    threads: int,
) -> list[CogLevel]:
    """Write `labels.tif` with its legends, and any other layer. Return the labels' tiles."""
    _write_qgis_style(directory / "labels.qml", clusters)
    if memberships := label_map.memberships:
        levels = build_pyramid(
            memberships,
            _choose_membership_tile_side(memberships),
            first_decimation=_MEMBERSHIPS_FIRST_OVERVIEW_FACTOR,
        )
        # Memberships would shrink by only a fifth, and take three times as long.
        bands = _BandLayout([cluster.label for cluster in clusters], compression="none")
        _write_geotiff(directory / "memberships.tif", grid, levels, bands, threads=threads)
    if height := get_height_layer(label_map):
        levels = build_pyramid(height, _TILE_SIDE, first_decimation=2)
        bands = _BandLayout(["height above ground"], unit="m")
        _write_geotiff(directory / "height.tif", grid, levels, bands, threads=threads)
    levels = build_pyramid(label_map.labels, _TILE_SIDE, first_decimation=2)
    bands = _BandLayout(["cluster"], categories=clusters)
    return _write_geotiff(directory / "labels.tif", grid, levels, bands, threads=threads)


def _choose_membership_tile_side(array: ChunkedArray) -> int:
    side, pixel_bytes = _TILE_SIDE, array.shape[0] * np.dtype(array.dtype).itemsize
    while side > _MIN_TILE_SIDE and (
        side**2 * pixel_bytes > _MAX_TILE_BYTES or side * _MIN_TILES_PER_SIDE > max(array.shape[1:])
    ):
        side //= 2
    return side


def _write_geotiff(
    path: Path,
    grid: Grid,
    levels: list[PyramidLevel],
    bands: _BandLayout,
    *,
    threads: int,
) -> list[CogLevel]:
    """Write a GeoTIFF, with an `.aux.xml` sidecar for metadata that TIFF cannot store."""
    sidecar = Element("PAMDataset")
    template, has_crs = _build_tiff_template(grid, levels[0], bands, geokey_flavour="STANDARD")
    if not has_crs:
        # ESRI WKT can represent most other CRSs, in case the map is copied without its sidecar.
        template, _ = _build_tiff_template(grid, levels[0], bands, geokey_flavour="ESRI_PE")
        SubElement(sidecar, "SRS").text = grid.crs
    stored_levels = write_cog(path, template, levels, threads)
    if bands.categories:
        names = SubElement(SubElement(sidecar, "PAMRasterBand", band="1"), "CategoryNames")
        for cluster in bands.categories:
            SubElement(names, "Category").text = cluster.label
    if len(sidecar):
        ElementTree(sidecar).write(f"{path}.aux.xml", encoding="utf-8")
    return stored_levels


def _build_tiff_template(
    grid: Grid, level: PyramidLevel, bands: _BandLayout, *, geokey_flavour: str
) -> tuple[bytes, bool]:
    """Return a one-pixel GeoTIFF with the map's tags, and whether its GeoKeys encode the CRS."""
    ignore_geotransform_warning()
    with rasterio.Env(GDAL_PAM_ENABLED=False), rasterio.MemoryFile() as memory:
        with memory.open(
            driver="GTiff",
            width=1,
            height=1,
            count=level.band_count,
            dtype=level.dtype.name,
            nodata=level.fill_value,
            crs=grid.crs,
            transform=Affine(*grid.affine),
            geotiff_keys_flavor=geokey_flavour,
            tiled=True,
            blockxsize=level.tile_side,
            blockysize=level.tile_side,
            interleave="pixel",
            compress=bands.compression,
            endianness="little",
            bigtiff="no",
            sparse_ok=True,
        ) as tiff:
            if bands.categories:
                tiff.write_colormap(1, {c.number: (*c.entry.rgb, 255) for c in bands.categories})
            tiff.descriptions = bands.descriptions
            tiff.units = [bands.unit] * level.band_count
        with memory.open() as tiff:
            has_crs = not grid.crs or tiff.crs == rasterio.CRS.from_wkt(grid.crs)
        return bytes(memory.getbuffer()), has_crs


def _write_qgis_style(path: Path, clusters: list[ClusterSummary]) -> None:
    root = Element("qgis", version="3.28", styleCategories="Symbology")
    renderer = SubElement(
        SubElement(root, "pipe"), "rasterrenderer", type="paletted", band="1", opacity="1"
    )
    palette = SubElement(renderer, "colorPalette")
    for c in clusters:
        SubElement(
            palette,
            "paletteEntry",
            value=str(c.number),
            color=c.entry.colour,
            label=c.label,
            alpha="255",
        )
    ElementTree(root).write(path, encoding="utf-8")
