"""Added layers, files of bands, and cubes."""

import numpy as np
import pyproj
import pytest
import rioxarray  # noqa: F401
import xarray
import zarr
from factories import (
    NORTH,
    WEST,
    ingest_dataset,
    make_heights,
    make_transform,
    require_h5py,
    write_las,
    write_tif,
)
from numpy.testing import assert_allclose, assert_array_equal

import urbanchunks
from urbanchunks import UserError
from urbanchunks.gis.readers.cubes import save_cube

Z = make_heights(40, 40)
Y, X = np.mgrid[:40, :40]
RED, NIR = np.random.default_rng(0).integers(500, 3000, (2, 40, 40)).astype("u2")


def ingest_with_layer(layer, **options):
    return ingest_dataset(write_tif("dsm.tif", Z), layer={"more": layer}, **options)


def test_layer_in_other_crs_is_reprojected():
    move = pyproj.Transformer.from_crs(27700, 4326, always_xy=True)
    coordinates = make_transform(*move.transform(WEST - 30, NORTH + 30), 2e-5)
    east, _ = move.transform(
        *(coordinates @ np.meshgrid(*[np.arange(80) + 0.5] * 2)), direction="INVERSE"
    )
    store = ingest_with_layer(
        write_tif("a.tif", ((east - WEST) / 100).astype("f4"), coordinates, "EPSG:4326")
    )
    assert_allclose(store.features.sel(feature="more"), (X + 0.5) / 100, atol=2e-3)
    assert store.rio.transform() == make_transform()


def test_layer_in_input_directory_is_not_elevation_and_has_separate_nodata():
    values = (X / 40).astype("f4")
    write_tif("t/dsm.tif", Z)
    layer = {"more": write_tif("t/more.tif", values)}
    assert_array_equal(ingest_dataset("t", layer=layer, nodata=0).features, [Z, values])
    store = ingest_dataset("t", layer=layer, layer_nodata={"more": 0})
    assert_array_equal(store.features[1], np.where(X == 0, np.nan, values))


@pytest.mark.slow
@pytest.mark.parametrize("cell", [0.25, 4])
def test_categorical_layer_uses_indicators_without_averaging(cell):
    side = int(40 / cell)
    codes = np.where(np.arange(side) < side // 2, 10, 30)[None].repeat(side, 0).astype("u1")
    if cell < 1:
        codes[::4, ::4] = 50  # a minority of every cell
    store = ingest_with_layer(write_tif("a.tif", codes, make_transform(cell_m=cell)))
    assert_array_equal(store.features.sel(feature=["more_10", "more_30"]), [X < 20, X >= 20])
    as_band = ingest_dataset("a.tif", "bands", resolution=1)
    assert_array_equal(as_band.features[0], np.where(X < 20, 10, 30))


def test_integer_layer_is_continuous_unless_layer_type_overrides():
    write_tif("a.tif", X.astype("u1"))
    assert_array_equal(ingest_with_layer("a.tif").features[1], X)
    assert len(ingest_with_layer("a.tif", layer_type={"more": "classes"}).feature) == 41
    write_tif("b.tif", (X // 10).astype("u1"))
    assert_array_equal(
        ingest_with_layer("b.tif", layer_type={"more": "values"}).features[1], X // 10
    )


def test_model_class_codes_apply_to_other_input():
    ingest_with_layer(write_tif("a.tif", (X // 10).astype("u1")))
    urbanchunks.cluster("out.zarr", "fitted", k=2)
    layer = {"more": write_tif("b.tif", np.where(X < 10, 0, 3).astype("u1"))}
    assert urbanchunks.predict("fitted", "dsm.tif", "other", layer=layer).n_samples == Z.size


def test_layer_outside_map_is_rejected():
    with pytest.raises(UserError, match="outside the map"):
        ingest_with_layer(write_tif("a.tif", Z, make_transform(WEST + 5000)))


def test_colour_layers_of_8_and_16_bits_have_same_scale():
    for name, west, factor in (("t/a.las", WEST, 1), ("t/b.las", WEST + 40, 256)):
        coordinates = west + X.ravel() + 0.5, NORTH - Y.ravel() - 0.5, np.full(X.size, 10)
        write_las(name, *coordinates, point_format=7, red=(X + Y).ravel() * factor)
    assert_array_equal(
        ingest_dataset("t", layer=["rgb"], resolution=1).features[1], np.tile(256 * (X + Y), 2)
    )


@pytest.mark.parametrize(("depth", "factor"), [(None, 256), ("8-bit", 256), ("16-bit", 1)])
def test_rgb_depth_overrides_inferred_depth(depth, factor):
    coordinates = WEST + X.ravel() + 0.5, NORTH - Y.ravel() - 0.5, np.full(X.size, 10)
    path = write_las("a.las", *coordinates, point_format=7, red=(X + Y).ravel())
    store = ingest_dataset(path, layer=["rgb"], resolution=1, rgb_depth=depth)
    assert_array_equal(store.features[1], factor * (X + Y))


def test_variable_on_smaller_grid_is_reported():
    coordinates = {"y": NORTH - Y[:, 0], "x": WEST + X[0], "north": NORTH - Y[:9, 0]}
    both = xarray.Dataset({"top": (("y", "x"), Z), "strip": (("north", "x"), Z[:9])}, coordinates)
    assert "Left out strip, on a smaller grid" in ingest_dataset(both).notes
    assert_array_equal(ingest_dataset(both, columns="strip").elevation, Z[:9])


def test_cloud_provides_intensity_and_rgb_layers():
    coordinates = WEST + X.ravel() + 0.5, NORTH - Y.ravel() - 0.5, np.full(X.size, 10)
    fields = {"intensity": RED, "red": NIR, "green": X, "blue": 65535 - Y}
    write_las("a.laz", *coordinates, point_format=7, **{k: v.ravel() for k, v in fields.items()})
    store = ingest_dataset("a.laz", layer=["intensity", "rgb"], resolution=1)
    assert store.feature.values[1:].tolist() == ["intensity", "rgb_red", "rgb_green", "rgb_blue"]
    assert_array_equal(store.features[1:], list(fields.values()))
    with pytest.raises(UserError, match="needs a point cloud that has it"):
        ingest_dataset(write_las("b.las", *coordinates), layer=["rgb"])


@pytest.mark.slow
def test_band_files_stack_by_name_across_tiles_and_resolutions():
    coarse = np.full((20, 20), 777, "u2")
    for index, tile in enumerate(("T31A", "T31B")):
        write_tif(f"t/{tile}_red.tif", RED, make_transform(WEST + 40 * index))
        write_tif(f"t/{tile}_nir.tif", NIR, make_transform(WEST + 40 * index))
        write_tif(f"t/{tile}_swir.tif", coarse, make_transform(WEST + 40 * index, cell_m=2))
    store = ingest_dataset("t", "bands")
    assert store.feature.values.tolist() == ["nir", "red", "swir"]
    assert_array_equal(store.features, np.tile([NIR, RED, np.full_like(RED, 777)], 2))
    assert_array_equal(
        ingest_dataset("t", "bands", columns="red,nir").features, np.tile([RED, NIR], 2)
    )


def test_overlapping_tiles_of_one_band_are_mosaicked():
    write_tif("t/a.tif", RED[:, :32])
    write_tif("t/b.tif", RED[:, 8:], make_transform(WEST + 8))
    assert_array_equal(ingest_dataset("t", "bands").features, [RED])


@pytest.mark.parametrize(
    ("names", "west_columns"), [(("a", "b"), 32), (("tile_2", "tile_1"), 40)], ids=str
)
def test_widely_overlapping_tiles_are_not_stacked_as_bands(names, west_columns):
    write_tif(f"t/{names[0]}.tif", RED[:, :west_columns])
    east = np.where(Y < 20, NIR, RED)[:, 12:]
    write_tif(f"t/{names[1]}.tif", east, make_transform(WEST + 12))
    assert ingest_dataset("t", "bands").features.shape == (1, *RED.shape)
    write_tif(f"t/{names[1]}.tif", RED[:, 12:] + 1000, make_transform(WEST + 12))
    with pytest.raises(UserError, match="about 1000 (above|below)"):
        ingest_dataset("t", "bands")


@pytest.mark.parametrize("bands", [[RED], [RED, NIR]])
def test_untagged_black_border_requires_nodata(bands):
    image = np.where(X + Y < 20, 0, bands).astype("u2")
    with pytest.raises(UserError, match="nodata=0.*nodata='none'"):
        ingest_dataset(write_tif("a.tif", image), "bands")
    assert_array_equal(
        ingest_dataset("a.tif", "bands", nodata=0).features, np.where(image, image, np.nan)
    )
    with pytest.raises(UserError, match="layer_nodata={'more': 0}"):
        ingest_with_layer("a.tif")


def test_image_cell_is_missing_only_if_all_bands_are():
    image = np.stack([X, Y, X + Y]).astype("u1")
    expected = np.where(X + Y == 0, np.nan, image)
    assert_array_equal(
        ingest_dataset(write_tif("a.tif", image, nodata=0), "bands").features, expected
    )


SERIES = np.random.default_rng(0).normal(size=(5, 12, 10)).astype("f4")
AXES = {
    "time": np.arange("2020-01", "2020-06", dtype="M8[M]").astype("M8[ns]"),
    "y": NORTH - 0.5 - np.arange(12),
    "x": WEST + 0.5 + np.arange(10),
}


@pytest.mark.slow
@pytest.mark.parametrize("order", [("time", "y", "x"), ("x", "y", "time"), ("time", "x", "y")])
@pytest.mark.parametrize("form", ["classic", "marked", "hdf5", "zarr", "object"])
def test_cube_series_become_cell_features(form, order):
    if form == "hdf5":
        require_h5py()
    cube = xarray.DataArray(SERIES, AXES, name="ndvi").rio.write_crs(27700)
    cube = (cube.rio.write_coordinate_system() if form == "marked" else cube).transpose(*order)
    name = "a.zarr" if form in ("zarr", "object") else "a.nc"
    if form == "object":
        save_cube(cube.chunk(time=(2, 3)), name)
    elif form == "zarr":
        cube.to_zarr(name, consolidated=False)
    else:
        cube.to_netcdf(name, engine="h5netcdf" if form == "hdf5" else "scipy")
    store = ingest_dataset(name, None)
    assert_array_equal(store.features, SERIES)
    assert (store.rio.crs, store.rio.transform()) == ("EPSG:27700", make_transform())
    assert store.feature.values[-1] == "ndvi_5"


@pytest.mark.slow
def test_cube_supports_packed_south_up_wide_chunks():
    values = np.random.default_rng(0).integers(0, 99, (3, 20, 1100)) / 2
    values[1, 2, 3] = np.nan
    axes = {"y": NORTH + 0.5 + np.arange(20), "x": WEST + 0.5 + np.arange(1100)}
    packing = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1, "chunks": (1, 20, 1100)}
    cube = xarray.Dataset({"a": (("time", "y", "x"), values)}, axes)
    cube.to_zarr("a.zarr", encoding={"a": packing}, zarr_format=2)
    assert_array_equal(ingest_dataset("a.zarr", None).features, values[:, ::-1])


def test_cube_is_read_from_minimal_zarr():
    zarr.save_array("a.zarr", SERIES)
    assert_array_equal(ingest_dataset("a.zarr", None).features, SERIES)


def test_netcdf_surface_supports_either_axis_order():
    surface = xarray.DataArray(Z[:12, :10], {axis: AXES[axis] for axis in "yx"}, name="h")
    for order in ("yx", "xy"):
        surface.transpose(*order).to_netcdf(f"{order}.nc", engine="scipy")
        assert_array_equal(ingest_dataset(f"{order}.nc").elevation, Z[:12, :10])
