"""The values of a raster that GDAL reads."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
import rasterio
import rasterio.cache
from rasterio.enums import Interleaving
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader
from rasterio.session import DummySession

from urbanchunks.engine.limits import MAX_BLOCK_BYTES
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.grid import Window
from urbanchunks.errors import UserError
from urbanchunks.gis.readers.block_cache import RasterBlockLayout
from urbanchunks.gis.readers.nodata import BandEncoding
from urbanchunks.gis.readers.nodata_check import NodataCheck
from urbanchunks.io.input_file import InputFile
from urbanchunks.io.rasterio_warnings import ignore_geotransform_warning

_CACHE_BYTES = 32 << 20
_MAX_VRT_SOURCE_COLUMNS = 8  # across a VRT

ignore_geotransform_warning()


@contextmanager
def open_raster_dataset(path: str, file: InputFile, **open_options: str) -> Iterator[DatasetReader]:
    """Open a raster with rasterio."""
    # Listing a directory of 10,000 tiles on each open would take longer than reading them.
    options = {
        "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",
        "GDAL_CACHEMAX": _CACHE_BYTES,
        "GDAL_NETCDF_CENTERLONG_180": "NO",  # or it would subtract 360 from x in kilometres too
        "GTIFF_REPORT_COMPD_CS": "YES",
    }
    # With AWS keys in the environment, rasterio would take 10 ms to start boto3 for a local file.
    session = None if filesystem.is_url(file.location) else DummySession()
    try:
        with (
            rasterio.Env(session, **options, **file.gdal_options),
            rasterio.open(path, **open_options) as dataset,
        ):
            yield dataset
    except RasterioError as error:
        rasterio.cache.invalidate_all()  # or GDAL would repeat a failed request's result
        message = f"Cannot read {file} as a raster: {error.__cause__ or error}"
        raise file.build_read_error(message) from error


def _to_rasterio_window(window: Window) -> tuple[tuple[int, int], tuple[int, int]]:
    row, column, rows, columns = window
    return (row, row + rows), (column, column + columns)


@dataclass(frozen=True)
class GdalReader:
    """Reads selected bands of a raster through GDAL."""

    file: InputFile
    path: str
    band_indices: tuple[int, ...]
    encodings: tuple[BandEncoding, ...]
    nodata_check: NodataCheck
    # the number of a band that is 0 where the others are missing
    alpha_band_index: int | None = None
    has_mask_band: bool = False  # whether it has a mask band
    is_rgb_image: bool = False  # whether a nodata value counts only where every band has it

    def read_window(self, window: Window) -> np.ndarray:
        """Return (band, row, column), masked, with scale and offset applied."""
        with self.open_dataset() as dataset:
            return self.read_from_dataset(dataset, window)

    def open_dataset(self) -> AbstractContextManager[DatasetReader]:
        """Open the raster without its CRS, whose parsing would be most of the cost."""
        # With @, drivers that lack the option ignore it.
        return open_raster_dataset(self.path, self.file, **{"@GEOREF_SOURCES": "NONE"})

    def split_bands(self, bands_per_group: int) -> list[GdalReader]:
        """Return the bands in groups of `bands_per_group`. RGB bands are masked together."""
        groups = (
            slice(first, first + bands_per_group)
            for first in range(0, len(self.band_indices), bands_per_group)
        )
        parts = (
            replace(self, band_indices=self.band_indices[g], encodings=self.encodings[g])
            for g in groups
        )
        return [self] if self.is_rgb_image else list(parts)

    @property
    def band_count(self) -> int:
        """The number of bands."""
        return len(self.band_indices)

    def read_from_dataset(self, dataset: DatasetReader, window: Window) -> np.ndarray:
        """Read `window` from the open `dataset`, as `read_window` does."""
        if len(set(dataset.dtypes)) == 1:
            raw = dataset.read(self.band_indices, window=_to_rasterio_window(window))
        else:
            raw = np.stack(
                [
                    dataset.read(band_number, window=_to_rasterio_window(window))
                    for band_number in self.band_indices
                ]
            )
        values = raw if raw.dtype == np.float32 else np.empty(raw.shape, np.float32)
        for band, encoding in enumerate(self.encodings):
            values[band] = encoding.mask_nodata(raw[band])
        if self.is_rgb_image:  # a bright roof can reach 255, or a shadow 0, in one colour
            np.copyto(values, raw, where=~np.isnan(values).all(axis=0))
        if self.alpha_band_index:
            values[
                :, dataset.read(self.alpha_band_index, window=_to_rasterio_window(window)) == 0
            ] = np.nan
        if self.has_mask_band:
            values[
                :, dataset.read_masks(self.band_indices[0], window=_to_rasterio_window(window)) == 0
            ] = np.nan
        self.nodata_check.check_window(values, window, is_float=raw.dtype.kind == "f")
        for band, encoding in enumerate(self.encodings):
            values[band] = encoding.unpack(values[band])
        return values


def get_block_layout(dataset: DatasetReader, file: InputFile) -> RasterBlockLayout:
    """Return a raster's block layout. A VRT uses its first source's, if that is wide enough."""
    if dataset.driver == "VRT" and dataset.files[1:]:
        with suppress(RasterioError), rasterio.open(dataset.files[1]) as source:
            # A mosaic of many small files may be mostly gaps, which are free unless decoded.
            if source.count and _MAX_VRT_SOURCE_COLUMNS * source.width > dataset.width:
                return get_block_layout(source, replace(file, size_bytes=MAX_BLOCK_BYTES))
    rows, columns = dataset.block_shapes[0]
    band_bytes = rows * columns * np.dtype(dataset.dtypes[0]).itemsize
    if band_bytes > MAX_BLOCK_BYTES:
        raise UserError(
            f"{file} is stored in blocks of {rows:,} x {columns:,} cells, too large to read "
            "in parts. Tile it first: gdal_translate -co TILED=YES."
        )
    bands_per_block = dataset.count if dataset.interleaving == Interleaving.pixel else 1
    # The compressed block, its bands decoded, and the cache with its copy of one band.
    decoder_bytes = (
        min(file.size_bytes, bands_per_block * band_bytes) + (bands_per_block + 1) * band_bytes
    )
    return RasterBlockLayout(
        (rows, columns), decoder_bytes + _CACHE_BYTES, is_sequential=file.is_packed
    )
