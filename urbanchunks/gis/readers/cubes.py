"""Labelled arrays read with xarray: zarr and NetCDF.

Each step along the dimensions other than y and x, such as time, is a band.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from affine import Affine

from urbanchunks.engine.data.array_types import find_grid_dimensions, get_array_type
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.cf_decoding import CfDecoder
from urbanchunks.engine.storage.grid import Window
from urbanchunks.engine.storage.store import Store
from urbanchunks.engine.storage.zarr_inputs import AbsentChunkCheck, open_zarr_node
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.gis.crs import get_vertical_datum
from urbanchunks.gis.readers.block_cache import RasterBlockLayout
from urbanchunks.gis.readers.cube_grid import (
    attach_georeferencing,
    read_grid,
    read_stored_transform,
)
from urbanchunks.gis.readers.nodata import BandEncoding
from urbanchunks.gis.readers.nodata_check import NodataCheck
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.gis.readers.tile import Tile, merge_variable_tiles
from urbanchunks.io.formats import NETCDF_SUFFIXES
from urbanchunks.io.hdf5 import import_hdf5_module
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Message, Option, build_message

if TYPE_CHECKING:
    import xarray
    import zarr

BOUNDS_SUFFIXES = ("_bnds", "_bounds")  # of the variables that hold the edges of CF's cells
_DEFAULT_VARIABLE_NAME = "band"
_DECODED_COPY_COUNT = 3  # of a chunk: compressed, decompressed and the selection


@contextmanager
def _open_dataset(file: InputFile) -> Iterator[xarray.Dataset]:
    """Open `file` as a lazy dataset of raw, undecoded values."""
    import xarray

    open_options: dict[str, Any] = {
        "mask_and_scale": False,
        "decode_times": False,
        "decode_timedelta": False,
        "cache": False,
    }
    with ExitStack() as stack:
        if file.kind == "zarr":
            yield _open_zarr_dataset(file, open_options)
            return
        with file.open() as stream:
            is_classic = stream.read(3) == b"CDF"
        if not is_classic:
            import_hdf5_module("h5netcdf", file)
            open_options["phony_dims"] = "access"  # the default, which warns unless it is explicit
        # By path, scipy memory-maps a file, and h5py finds the sources of a virtual dataset.
        source = file.local_path or stack.enter_context(file.open())
        try:
            dataset = xarray.open_dataset(
                source, engine="scipy" if is_classic else "h5netcdf", **open_options
            )
        except (OSError, ValueError, TypeError, LookupError) as error:
            raise UserError(f"Cannot read {file} as NetCDF: {error}") from error
        yield stack.enter_context(dataset)


def _open_zarr_dataset(file: InputFile, options: Mapping[str, Any]) -> xarray.Dataset:
    import xarray
    import zarr

    node = open_zarr_node(file.location)
    if isinstance(node, zarr.Array):
        return _wrap_zarr_array(node)
    # xarray warns if it has to discover that the metadata is not consolidated.
    is_consolidated = node.metadata.consolidated_metadata is not None
    return xarray.open_dataset(
        node.store, group=node.path or None, engine="zarr", consolidated=is_consolidated, **options
    )


def _wrap_zarr_array(array: zarr.Array[Any]) -> xarray.Dataset:
    """Return a zarr array that is in no group as a dataset."""
    import dask.array
    import xarray

    names: Any = getattr(array.metadata, "dimension_names", None) or array.attrs.get(
        "_ARRAY_DIMENSIONS"
    )
    chunks = array.read_chunk_sizes
    lazy_array = dask.array.map_blocks(
        partial(_read_zarr_chunk, array),
        chunks=chunks,
        meta=np.empty((0,) * array.ndim, array.dtype),
        name="read-zarr",
    )
    values = xarray.DataArray(lazy_array, dims=names, attrs=dict(array.attrs))
    if array.fill_value and "_ARRAY_DIMENSIONS" in array.attrs:  # as xarray reads format 2
        values.attrs["_FillValue"] = array.fill_value
    values.encoding["chunks"] = chunks
    return values.to_dataset(name=_DEFAULT_VARIABLE_NAME)


def _read_zarr_chunk(array: zarr.Array[Any], block_info: Mapping[None, Any]) -> np.ndarray:
    """Read one chunk for `map_blocks`, since `from_zarr` rejects rectilinear chunks."""
    return np.asarray(array[tuple(slice(*span) for span in block_info[None]["array-location"])])


def _get_raster_variables(dataset: xarray.Dataset) -> dict[str, xarray.DataArray]:
    """Return the rasters, with y and x last. With no such names, the last two are taken."""
    rasters = {}
    for name, stored in dataset.data_vars.items():
        if (
            stored.dtype.kind in "biuf"
            and stored.ndim >= 2
            and not str(name).endswith(BOUNDS_SUFFIXES)
        ):
            variable = attach_georeferencing(dataset, name)
            grid = find_grid_dimensions(variable)
            variable = variable.transpose(..., *grid)
            has_coordinates = bool(grid) and all(axis in variable.coords for axis in grid)
            if variable.ndim > 2 or has_coordinates or read_stored_transform(variable):
                rasters[str(name)] = variable
    return rasters


def is_cube(file: InputFile) -> bool:
    """Return whether `file` is a zarr cube or georeferenced raster, other than a `Store`."""
    import zarr

    if Store.open_if_store(file.location):
        return False
    with suppress(KeyError, ValueError, OSError):
        node = open_zarr_node(file.location)
        if isinstance(node, zarr.Array):  # decided without xarray, which is slow to load
            return node.ndim > 2 or "spatial:transform" in node.attrs
        with _open_dataset(file) as dataset:
            return bool(_get_raster_variables(dataset))
    return False


def is_local_netcdf(file: InputFile) -> bool:
    """Return whether `file` is a NetCDF file that xarray could read in place."""
    return bool(file.local_path) and file.suffix in NETCDF_SUFFIXES


def estimate_cube_task_bytes(file: InputFile) -> int:
    """Return the memory that one task takes to read a cube."""
    with _open_dataset(file) as dataset:
        variables = _get_raster_variables(dataset).items()
        layouts = (_get_block_layout(dataset[name], variable.dims) for name, variable in variables)
        return max((layout.task_bytes for layout in layouts), default=0)


def _get_block_layout(
    variable: xarray.DataArray, dimensions: tuple[Hashable, ...]
) -> RasterBlockLayout:
    row = (*[1] * (variable.ndim - 1), variable.shape[-1])  # of a file that is not in chunks
    stored = variable.encoding.get("chunks") or variable.encoding.get("chunksizes") or row
    sides = {name: int(np.max(sizes)) for name, sizes in zip(variable.dims, stored, strict=True)}
    rows, columns = (min(sides[name], variable.sizes[name]) for name in dimensions[-2:])
    return RasterBlockLayout(
        (rows, columns), _DECODED_COPY_COUNT * math.prod(sides.values()) * variable.dtype.itemsize
    )


@dataclass(frozen=True)
class CubeReader:
    """Reads a range of steps along the first dimension of one variable."""

    file: InputFile
    variable_name: str
    dimensions: tuple[Hashable, ...]  # with y and x last
    is_south_up: bool  # if so, its rows are reversed, so that they need no resampling
    steps: range  # along its first dimension
    bands_per_step: int  # bands in each step
    encoding: BandEncoding
    nodata_check: NodataCheck
    absent_chunk_check: AbsentChunkCheck | None

    @property
    def band_count(self) -> int:
        """The number of bands."""
        return len(self.steps) * self.bands_per_step

    def open_dataset(self) -> AbstractContextManager[xarray.Dataset]:
        """Open the file."""
        return _open_dataset(self.file)

    def split_bands(self, bands_per_group: int) -> list[CubeReader]:
        """Return the bands in groups of about `bands_per_group`."""
        count = max(1, bands_per_group // self.bands_per_step)
        return [
            replace(self, steps=self.steps[start : start + count])
            for start in range(0, len(self.steps), count)
        ]

    def read_window(self, window: Window) -> np.ndarray:
        """Return (band, row, column), masked, with scale and offset applied."""
        with self.open_dataset() as dataset:
            return self.read_from_dataset(dataset, window)

    def read_from_dataset(self, dataset: xarray.Dataset, window: Window) -> np.ndarray:
        """Read `window` from the open `dataset`, as `read_window` does."""
        variable, stored_window = dataset[self.variable_name].variable, window
        if self.is_south_up:
            row_count = variable.sizes[self.dimensions[-2]]
            stored_window = window._replace(row=row_count - window.row - window.rows)
        slices = dict(
            zip(self.dimensions[-2:], stored_window.to_slices(Window(0, 0, 0, 0)), strict=True)
        )
        slices |= {
            name: slice(self.steps.start, self.steps.stop) for name in self.dimensions[:-2][:1]
        }
        part = variable.isel(slices).compute(scheduler="synchronous")
        if self.absent_chunk_check:
            origin = [slices[name].start if name in slices else 0 for name in part.dims]
            self.absent_chunk_check.check_values(part.values, origin)
        row_step = -1 if self.is_south_up else 1
        raw = np.array(part.transpose(*self.dimensions).values[..., ::row_step, :], order="C")
        values = self.encoding.mask_nodata(raw.reshape(-1, *window.shape))
        self.nodata_check.check_window(values, window, is_float=raw.dtype.kind == "f")
        return self.encoding.unpack(values)


def open_cube(file: InputFile, read_options: SurfaceReadOptions) -> Tile:
    """Read the header of a file's raster variables, or those in `read_options.columns`."""
    if file.kind == "zarr" and not is_cube(file):
        raise UserError(f"{file} is read as rows, and cannot share a store with rasters or clouds.")
    with _open_dataset(file) as dataset:
        if not (variables := _get_raster_variables(dataset)):
            raise UserError(f"{file} holds no raster with x and y axes.")
        names, notes = _select_variables(variables, read_options.columns)
        tile = merge_variable_tiles(
            [
                _open_variable(
                    file,
                    variables[name],
                    _get_block_layout(dataset[name], variables[name].dims),
                    replace(
                        read_options, scratch_directory=f"{read_options.scratch_directory}/{n}"
                    ),
                )
                for n, name in enumerate(names)
            ]
        )
    return replace(tile, notes=(*tile.notes, *notes))


def _select_variables(
    variables: Mapping[str, xarray.DataArray], columns: Sequence[str]
) -> tuple[list[str], list[Message]]:
    """Return the names in `columns`, or else all but CF's bit flags, with a note about those."""
    if names := [name for name in variables if name in columns]:
        return names, []
    flags = [name for name, variable in variables.items() if "flag_masks" in variable.attrs]
    if len(flags) in (0, len(variables)):
        return list(variables), []
    note = t"Left out {format_names(flags)}, as they are bit flags. See {Option('columns')}."
    return [name for name in variables if name not in flags], [build_message(note)]


def _open_variable(
    file: InputFile,
    variable: xarray.DataArray,
    blocks: RasterBlockLayout,
    read_options: SurfaceReadOptions,
) -> Tile:
    *steps, rows, columns = variable.shape
    name, attributes = str(variable.name), variable.attrs
    transform, crs = read_grid(file, variable, read_options)
    if is_south_up := transform.e > 0:
        transform @= Affine(1, 0, 0, 0, -1, rows)
    packing = CfDecoder.from_attributes(
        {key: attributes.get(key) for key in ("scale_factor", "add_offset")}
    )
    encoding = BandEncoding.from_metadata(
        read_options,
        attributes=attributes,
        scale_and_offset=(packing.scale, packing.offset),
        crs=crs,
        stored_dtype=variable.dtype,
    )
    reader = CubeReader(
        file,
        name,
        variable.dims,
        is_south_up,
        range(steps[0] if steps else 1),
        math.prod(steps[1:]),
        encoding,
        NodataCheck(
            file,
            (rows, columns),
            encoding,
            read_options,
            "band" in variable.dims and math.prod(steps) > 1,
        ),
        _build_absent_chunk_check(file, name, encoding, read_options),
    )
    title = _DEFAULT_VARIABLE_NAME if name.startswith("__") else name
    tile = Tile(
        file,
        transform,
        (rows, columns),
        crs,
        tuple(f"{title}_{n + 1}" for n in range(reader.band_count))
        if reader.band_count > 1
        else (title,),
        reader,
        z_unit_m=read_options.resolve_z_unit_m(
            attributes.get("units") if reader.band_count == 1 else None, crs, file
        ),
        vertical_datum=get_vertical_datum(crs),
        is_series=reader.band_count > 1,
    )
    return blocks.add_block_cache(tile, reader, read_options.scratch_directory)


def _build_absent_chunk_check(
    file: InputFile, name: str, encoding: BandEncoding, read_options: SurfaceReadOptions
) -> AbsentChunkCheck | None:
    """Return the check for a zarr variable whose absent chunks would read as valid values."""
    if file.kind != "zarr" or read_options.nodata == "none":
        return None
    import zarr

    node = open_zarr_node(file.location)
    array: Any = node if isinstance(node, zarr.Array) else node[name]
    fill_values = encoding.mask_nodata(np.full(1, array.fill_value or 0, array.dtype))
    if np.isnan(fill_values[0]):
        return None
    return AbsentChunkCheck(array, str(file), read_options.layer_name)


def save_cube(data: Any, location: str) -> None:
    """Write an xarray object to `location` as zarr for `open_cube`, chunk by chunk."""
    dataset = (
        data
        if get_array_type(data) == "dataset"
        else data.to_dataset(name=str(data.name or _DEFAULT_VARIABLE_NAME))
    )
    output = dataset.drop_encoding()
    rasters = _get_raster_variables(dataset)
    for name, variable in dataset.data_vars.items():
        if mapping := variable.encoding.get("grid_mapping"):
            output[name].attrs = output[name].attrs | {"grid_mapping": mapping}
        if find_grid_dimensions(variable) and str(name) not in rasters:
            # In a file, a 2-D variable without coordinates would be read as a matrix of samples.
            output[name] = output[name].expand_dims("_band")
    if output.chunks:  # zarr needs chunks of one size
        output = output.chunk(
            {name: max(sizes) for name, sizes in output.unify_chunks().chunks.items()}
        )
    output.to_zarr(
        filesystem.to_zarr_store(location), mode="w", zarr_format=2, write_empty_chunks=True
    )
