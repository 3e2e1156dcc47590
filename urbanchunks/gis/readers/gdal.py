"""The header of any raster that GDAL reads."""

import re
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace

import numpy as np
from affine import Affine
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader

from urbanchunks.engine.data.array_types import SpatialAxis, get_spatial_axis
from urbanchunks.errors import UserError
from urbanchunks.gis.crs import get_vertical_datum, normalise_declared_crs
from urbanchunks.gis.readers.cube_grid import apply_axis_units
from urbanchunks.gis.readers.cubes import BOUNDS_SUFFIXES, is_local_netcdf, open_cube
from urbanchunks.gis.readers.gdal_cells import GdalReader, get_block_layout, open_raster_dataset
from urbanchunks.gis.readers.nodata import BandEncoding
from urbanchunks.gis.readers.nodata_check import NodataCheck
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.gis.readers.sidecars import get_dataset_wkt, read_sidecars
from urbanchunks.gis.readers.tile import Tile, make_names_unique, merge_variable_tiles
from urbanchunks.io.hdf5 import Hdf5ImportError
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Message, Option, build_message

_SAMPLE_WINDOW_CELLS = 64  # the side of the nine windows in which a band is sampled
_MIN_OPAQUE_FRACTION = 0.75  # of cells that are clear or opaque; a feathered edge is neither


class _NetcdfAxesError(UserError):
    """A NetCDF file whose axes GDAL would misinterpret."""


def open_gdal(file: InputFile, read_options: SurfaceReadOptions) -> Tile:
    """Read a raster's header. `read_options.columns` picks among the variables of a file."""
    if file.compression_suffix and read_options.scratch_directory:  # GDAL needs random access
        copy = file.decompress_to(f"{read_options.scratch_directory}-decompressed")
        return replace(open_gdal(copy, read_options), file=file)
    file.check_gdal_sidecars()
    if is_local_netcdf(file):
        with suppress(UserError):  # GDAL also reads groups, CDF-5, and NetCDF-4 without h5py
            return open_cube(file, read_options)
    try:
        return _open_variables(file, read_options)
    except _NetcdfAxesError as axes_error:
        try:
            return open_cube(file, read_options)
        except Hdf5ImportError as import_error:
            raise UserError(f"{axes_error} As it is: {import_error}") from None


def _open_variables(file: InputFile, read_options: SurfaceReadOptions) -> Tile:
    with open_raster_dataset(file.gdal_path, file) as dataset:
        if dataset.count:
            return _open_variable(file, file.gdal_path, dataset, read_options)
        paths = dataset.subdatasets
    tiles: list[Tile] = []
    for path in [p for p in paths if p.rpartition(":")[2] in read_options.columns] or paths:
        if not path.endswith(BOUNDS_SUFFIXES):
            variable_options = replace(
                read_options, scratch_directory=f"{read_options.scratch_directory}/{len(tiles)}"
            )
            with open_raster_dataset(path, file) as dataset:
                tiles.append(_open_variable(file, path, dataset, variable_options))
    if not tiles:
        raise UserError(f"{file} holds no raster.")
    return merge_variable_tiles(tiles)


def _open_variable(
    file: InputFile, path: str, dataset: DatasetReader, read_options: SurfaceReadOptions
) -> Tile:
    if dataset.dtypes[0].startswith("complex"):
        raise UserError(f"{file} holds complex numbers, which cannot be clustered.")
    transform = _read_transform(dataset, file)
    blocks = get_block_layout(dataset, file)
    crs = get_dataset_wkt(dataset)
    if not normalise_declared_crs(crs):
        crs = read_sidecars(file, read_options).crs
    if dataset.driver == "netCDF":
        for axis in _find_netcdf_axes(dataset, "x")[:1]:
            transform, crs = apply_axis_units(transform, crs, *axis)
    names = _get_band_names(dataset)
    alpha, notes = _find_alpha_band(dataset, names, read_options)
    band_numbers = tuple(band_number for band_number in dataset.indexes if band_number != alpha)
    flags = dataset.mask_flag_enums[band_numbers[0] - 1]
    encodings = _read_band_encodings(dataset, band_numbers, read_options, crs)
    is_series = "NETCDF_DIM_EXTRA" in dataset.tags() and len(band_numbers) > 1
    is_image = len(band_numbers) > 1 and not is_series
    reader = GdalReader(
        file,
        path,
        band_numbers,
        encodings,
        NodataCheck(file, dataset.shape, encodings[0], read_options, is_image),
        alpha_band_index=alpha,
        has_mask_band=MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags,
        is_rgb_image=dataset.dtypes[0] == "uint8" and ColorInterp.red in dataset.colorinterp,
    )
    bands = make_names_unique([names[band_number - 1] for band_number in band_numbers])
    selected = [
        n for n, band in zip(band_numbers, bands, strict=True) if band in read_options.columns
    ]
    # Bands that do not form one surface are rejected later, with a specific error.
    elevation_index = (
        (selected or band_numbers)[0] - 1 if len(selected or band_numbers) == 1 else None
    )
    unit = (
        None
        if elevation_index is None
        else dataset.units[elevation_index] or dataset.tags(elevation_index + 1).get("units")
    )
    tile = Tile(
        file,
        transform,
        dataset.shape,
        crs,
        bands,
        reader,
        z_unit_m=read_options.resolve_z_unit_m(unit, crs, file),
        vertical_datum=get_vertical_datum(crs),
        notes=notes,
        is_series=is_series,
    )
    return blocks.add_block_cache(tile, reader, read_options.scratch_directory)


def _get_band_names(dataset: DatasetReader) -> list[str]:
    variable = dataset.tags(1).get("NETCDF_VARNAME")
    if variable and dataset.count == 1:
        return [variable]
    titles = enumerate(dataset.descriptions, 1)
    return [title or f"{variable or 'band'}_{band_number}" for band_number, title in titles]


def _read_band_encodings(
    dataset: DatasetReader,
    band_indices: tuple[int, ...],
    read_options: SurfaceReadOptions,
    crs: str | None,
) -> tuple[BandEncoding, ...]:
    tags = dataset.nodatavals
    scales = dataset.scales
    offsets = dataset.offsets
    dataset_tags = dataset.tags()  # where rioxarray puts a variable's attributes
    return tuple(
        BandEncoding.from_metadata(
            read_options,
            nodata_tag=tags[band_number - 1],
            attributes=dataset_tags | dataset.tags(band_number),
            scale_and_offset=(scales[band_number - 1], offsets[band_number - 1]),
            crs=crs,
            stored_dtype=np.dtype(dataset.dtypes[band_number - 1]),
        )
        for band_number in band_indices
    )


def _find_alpha_band(
    dataset: DatasetReader, band_names: list[str], read_options: SurfaceReadOptions
) -> tuple[int | None, tuple[Message, ...]]:
    """Return the band that masks the others, if any, and a note.

    GDAL tags the fourth of four byte bands as alpha by default, so the values are checked too.
    """
    interpretations = dataset.colorinterp
    if ColorInterp.alpha not in interpretations[1:]:
        return None, ()
    band_number = interpretations.index(ColorInterp.alpha, 1) + 1
    name = band_names[band_number - 1]
    if name in read_options.columns:
        return None, ()
    values = _sample_band(dataset, band_number)
    values = values[values > 0]
    if not values.size or np.mean(values == values.max()) >= _MIN_OPAQUE_FRACTION:
        note = t"{name} is an alpha band, so it only masks. To keep it, see {Option('columns')}."
        return band_number, (build_message(note),)
    note = (
        t"{name} is tagged as alpha, but its values vary like data, so it is read as a band. "
        t"To leave it out, see {Option('columns')}."
    )
    return None, (build_message(note),)


def _sample_band(dataset: DatasetReader, band_index: int) -> np.ndarray:
    """Return a band's raw values in nine small windows, spread over the raster."""

    def get_sample_ranges(size: int) -> set[tuple[int, int]]:
        starts = (max(0, size * sixth // 6 - _SAMPLE_WINDOW_CELLS // 2) for sixth in (1, 3, 5))
        return {(start, min(start + _SAMPLE_WINDOW_CELLS, size)) for start in starts}

    windows = [
        (a, b)
        for a in sorted(get_sample_ranges(dataset.height))
        for b in sorted(get_sample_ranges(dataset.width))
    ]
    return np.concatenate([dataset.read(band_index, window=window).ravel() for window in windows])


def _read_transform(dataset: DatasetReader, file: InputFile) -> Affine:
    """Return the geotransform, or raise `UserError` if GDAL would georeference it wrongly."""
    extra = re.findall(r"\w+", dataset.tags().get("NETCDF_DIM_EXTRA", ""))
    if dataset.driver == "netCDF" and any(map(get_spatial_axis, extra)):
        raise _NetcdfAxesError(
            f"{file} does not have y and x as its last dimensions. Transpose it."
        )
    if not dataset.transform.is_identity:
        if dataset.driver == "netCDF" and _has_swapped_axes(dataset, file):
            raise _NetcdfAxesError(
                f"{file} has its dimensions in the order (x, y), which GDAL reads as (y, x). "
                "In xarray, transpose it so that x comes last, and save it again."
            )
        return dataset.transform
    if dataset.gcps[0] or dataset.rpcs:
        raise UserError(f"{file} has control points, not a grid. Run gdalwarp on it first.")
    if dataset.driver == "netCDF":
        raise _NetcdfAxesError(
            f"GDAL finds no evenly spaced x and y axes in {file}. In xarray, call "
            ".rio.write_coordinate_system() on it, and save it again."
        )
    return Affine(1, 0, 0, 0, -1, dataset.height)  # not georeferenced: the first row is the top


def _find_netcdf_axes(
    dataset: DatasetReader, axis: SpatialAxis
) -> list[tuple[str, dict[Hashable, object]]]:
    """Return the name and attributes of each NetCDF variable that is a coordinate of `axis`."""
    variables: dict[str, dict[Hashable, object]] = defaultdict(dict)
    for tag, value in dataset.tags().items():
        name, _, key = tag.partition("#")
        variables[name][key] = value
    return [item for item in variables.items() if get_spatial_axis(*item) == axis]


def _has_swapped_axes(dataset: DatasetReader, file: InputFile) -> bool:
    """Return whether a NetCDF file's y coordinates correspond to GDAL's columns."""
    west, south, east, north = dataset.bounds
    for name, _ in _find_netcdf_axes(dataset, "y"):
        # GDAL opens an axis as a raster of one row, and fails on a single value.
        with (
            suppress(UserError),
            open_raster_dataset(f"netcdf:{file.gdal_path}:{name}", file) as axis,
        ):
            middle = axis.read(1).mean(dtype=float) if axis.height == 1 else np.nan
            x_distance = abs(middle - (west + east) / 2)
            y_distance = abs(middle - (south + north) / 2)
            if axis.width == dataset.width and x_distance < dataset.res[0] / 2 < y_distance:
                return True
    return False
