"""Makes small inputs, and runs the product on them."""

from pathlib import Path

import laspy
import numpy as np
import pyarrow as pa
import pyproj
import pytest
import rasterio
import xarray
from affine import Affine

import urbanchunks
from urbanchunks.engine.storage.store import Store

WEST, NORTH = 500_000, 200_000


def make_transform(west=WEST, north=NORTH, cell_m=1.0):
    return Affine(cell_m, 0, west, 0, -cell_m, north)


def make_heights(rows=12, columns=10, seed=0):
    return np.random.default_rng(seed).uniform(10, 40, (rows, columns)).round(2).astype("f4")


def write_tif(path, values, transform=None, crs="EPSG:27700", mask=None, tags=None, **profile):
    bands = np.asarray(values).reshape(-1, *np.shape(values)[-2:])
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    shape = {"count": len(bands), "height": bands.shape[1], "width": bands.shape[2]}
    profile = {
        "driver": "GTiff",
        "dtype": bands.dtype,
        "transform": transform or make_transform(),
    } | profile
    with rasterio.open(path, "w", crs=crs, **shape, **profile) as tiff:
        tiff.write(bands)
        if mask is not None:
            tiff.write_mask(mask)
        for name, value in (tags or {}).items():
            setattr(tiff, name, value)
    return Path(path)


def format_ascii_grid(values, west=WEST, south=NORTH, cell=1):
    rows = "".join(" ".join(f"{value:g}" for value in row) + "\n" for row in values)
    return (
        f"ncols {values.shape[1]}\nnrows {values.shape[0]}\nxllcorner {west}\nyllcorner {south}\n"
        f"cellsize {cell}\nNODATA_value -9999\n{rows}"
    )


def write_file(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(path)


def write_las(path, x, y, z, crs="EPSG:27700", point_format=6, **fields):
    header = laspy.LasHeader(
        point_format=point_format, version="1.4" if point_format >= 6 else "1.2"
    )
    header.scales = [0.001] * 3
    header.offsets = [np.floor(np.min(x)), np.floor(np.min(y)), 0] if len(x) else [0] * 3
    if crs:
        header.add_crs(pyproj.CRS(crs))
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = (np.asarray(axis, float) for axis in (x, y, z))
    for name, values in fields.items():
        cloud[name] = values
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    cloud.write(path)
    return Path(path)


def write_polygons(path, shapes, names, crs):
    import pyogrio
    import shapely

    fields = [np.array(names, object)]
    pyogrio.raw.write(
        str(path), shapely.to_wkb(shapes), fields, ["name"], geometry_type="Polygon", crs=crs
    )
    return path


def ingest_dataset(inputs, features="elevation", **options):
    """Ingest, and read the store back through xarray alone. Its notes are in `attrs`."""
    import rioxarray  # noqa: F401

    store = urbanchunks.ingest(inputs, "out.zarr", features=features, force=True, **options)
    dataset = xarray.open_zarr(store.location, decode_coords="all").load()
    return dataset.assign_attrs(notes=" ".join(store.summary["notes"]))


def read_store_keys(location="out.zarr"):
    """Read a store's keys as a DataFrame."""
    return pa.concat_tables(Store.open(location).keys.iter_batches()).to_pandas()


def read_labels(result):
    """Read a result's labels through zarr alone, with -1 for missing."""
    import zarr

    array = zarr.open_array(f"{result}/result.zarr/labels", mode="r")
    return np.where(array[:] == array.fill_value, -1, array[:].astype(int))


def make_blobs(sizes, n_features, seed=0, spread=10.0, dtype="f8"):
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(len(sizes), n_features)) * spread
    groups = np.repeat(np.arange(len(sizes)), sizes)
    return (centres[groups] + rng.normal(size=(len(groups), n_features))).astype(dtype), groups


def compute_squared_distances(x, centres):
    return np.stack([((np.asarray(x, float) - centre) ** 2).sum(axis=1) for centre in centres], 1)


def compute_memberships(x, centres, m):
    inverse_distances = compute_squared_distances(x, centres) ** (-1 / (m - 1))
    return inverse_distances / inverse_distances.sum(axis=1, keepdims=True)


def write_empty_vrt(side):
    geotransform = f"<GeoTransform>0,1,0,{side},0,-1</GeoTransform>"
    band = '<VRTRasterBand dataType="Float32" band="1"/>'
    size = f'rasterXSize="{side}" rasterYSize="{side}"'
    return write_file("a.vrt", f"<VRTDataset {size}>{geotransform}{band}</VRTDataset>")


def require_h5py():
    return pytest.importorskip("h5py", reason="h5py is not installed: it has no Python 3.15 wheel")
