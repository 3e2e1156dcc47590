"""Stored arrays as lazy xarray datasets, whose chunks are memory-mapped and verified on read."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.chunked_array import ChunkedArray, ChunkIndex

if TYPE_CHECKING:
    import xarray


def open_dataset(location: str, arrays: Mapping[str, ChunkedArray]) -> xarray.Dataset:
    """Open the zarr group at `location` with its CRS. Missing values, even labels, become NaN."""
    import dask.array as da
    import rioxarray  # noqa: F401  (adds the .rio accessor)
    import xarray

    dataset = xarray.open_zarr(filesystem.to_zarr_store(location), decode_coords="all", chunks=None)
    for name, array in arrays.items():
        blocks = da.map_blocks(
            partial(_read_block, array),
            chunks=da.core.normalize_chunks(array.chunks, array.shape),
            meta=np.empty((0,) * len(array.shape), np.result_type(array.dtype, "f4")),
            name=f"read-{name}-{array.verification_id}",
        )
        dataset[name] = dataset[name].copy(deep=False, data=blocks)
        dataset[name].attrs.pop("_CRS", None)  # only for GDAL; NetCDF cannot store a mapping
        if array.packing:  # or saving the dataset would round and clip any derived values
            for key in ("scale_factor", "add_offset", "dtype", "_FillValue"):
                dataset[name].encoding.pop(key, None)
    return dataset


def _read_block(array: ChunkedArray, block_id: ChunkIndex) -> np.ndarray:
    ends = zip(block_id, array.chunks, array.shape, strict=True)
    shape = tuple(min(step, size - i * step) for i, step, size in ends)
    if (chunk := array.read_chunk_if_present(block_id)) is None:
        return np.full(shape, np.nan, np.result_type(array.dtype, "f4"))
    chunk = array.unpack(chunk[tuple(map(slice, shape))])
    if chunk.dtype.kind == "f":
        return np.asarray(chunk, np.result_type(chunk.dtype, "f4"))
    return np.where(chunk == array.fill_value, np.float32("nan"), chunk)
