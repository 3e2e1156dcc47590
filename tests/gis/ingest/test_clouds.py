"""Point clouds as users bring them."""

import struct

import laspy
import numpy as np
import pytest
from factories import NORTH, WEST, ingest_dataset, make_transform, write_file, write_las, write_tif
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pyproj import CRS

from urbanchunks import UserError

FOOT = 1200 / 3937


def generate_points(count=4000, side=30, seed=0):
    x, y = np.random.default_rng(seed).uniform(0.01, side - 0.01, (2, count)).round(3)
    return x + WEST, NORTH - y, np.full(count, 10.0)


@pytest.mark.parametrize(("name", "point_format"), [("a.las", 1), ("a.laz", 3), ("a.laz", 6)])
def test_gridding_drops_and_counts_noise_and_withheld_points(name, point_format):
    x, y, z = generate_points()
    classes, withheld = np.full(len(x), 2), np.zeros(len(x), bool)
    z[:3], classes[:2], withheld[2] = (-50, 900, 500), (7, 18), True
    write_las(name, x, y, z, point_format=point_format, classification=classes, withheld=withheld)
    store = ingest_dataset(name, "terrain")
    assert np.nanmin(store.lowest) == np.nanmax(store.elevation) == np.nanmax(store.ground) == 10
    assert "Dropped 3 " in store.notes
    assert store.rio.crs == "EPSG:27700"


def test_gridding_computes_layers_of_one_cell():
    x, y = np.full(4, WEST + 0.5), np.full(4, NORTH - 0.5)
    fields = {
        "number_of_returns": [1, 2, 2, 2],
        "intensity": [10, 20, 30, 40],
        "classification": [1, 1, 2, 1],
    }
    store = ingest_dataset(
        write_las("a.las", x, y, [9, 7, 3, 2], **fields), "terrain", resolution=2
    )
    expected = {
        "elevation": 9,
        "lowest": 2,
        "ground": 3,
        "multiple_returns": 0.75,
        "intensity": 25,
        "density": 1,
    }
    assert {name: store[name].item() for name in expected} == expected


@pytest.mark.parametrize("crs", ["EPSG:2263", "EPSG:2263+6360", "EPSG:32618+6360"])
def test_gridding_converts_heights_in_feet(crs):
    x, y, z = generate_points()
    assert_allclose(
        np.nanmax(ingest_dataset(write_las("a.las", x, y, z / FOOT, crs)).elevation), 10, 1e-4
    )


def test_gridding_negates_depths():
    cloud = write_las("a.las", *generate_points(), "EPSG:32631+5715")
    assert np.nanmax(ingest_dataset(cloud).elevation) == -10


@pytest.mark.parametrize(("wkt_bit", "epsg_code"), [(False, 32631), (True, 32632)])
def test_wkt_bit_selects_crs_record(wkt_bit, epsg_code):
    cloud = laspy.read(write_las("a.las", *generate_points(), "EPSG:32631", point_format=1))
    cloud.header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(CRS(32632).to_wkt()))
    cloud.header.global_encoding.wkt = wkt_bit
    cloud.write("b.las")
    assert ingest_dataset("b.las").rio.crs.to_epsg() == epsg_code


def test_projection_within_one_datum_has_no_datum_note():
    heights = np.full((9, 9), 10, "f4")
    store = ingest_dataset(write_tif("a.tif", heights, make_transform(3, 51, 1e-4), "EPSG:4326"))
    assert "Reprojected" in store.notes
    assert "datum" not in store.notes


@pytest.mark.parametrize(("west_minimum", "expected"), [(200, 200), (20_000, 200 * 256)])
def test_colour_depth_is_inferred_from_all_files(west_minimum, expected):
    x, y, z = generate_points()
    west_red = np.where(x < WEST + 20, 30_000, west_minimum)
    write_las("t/west.las", x, y, z, point_format=7, red=west_red)
    write_las("t/east.las", x + 30, y, z, point_format=7, red=np.full(len(x), 200))
    red = ingest_dataset("t", layer="rgb").features.sel(feature="rgb_red")
    assert_array_equal(red[:, 31:], expected)


def test_gridding_reads_vertical_unit_from_geotiff_keys():
    x, y, z = generate_points()
    cloud = laspy.read(write_las("a.las", x, y, z / 0.3048, "EPSG:32618", point_format=1))
    directory = cloud.header.vlrs.get("GeoKeyDirectoryVlr")[0]
    directory.geo_keys.append(laspy.vlrs.known.GeoKeyEntryStruct(4099, 0, 1, 9002))
    directory.geo_keys_header.number_of_keys += 1
    cloud.write("b.las")
    assert_allclose(np.nanmax(ingest_dataset("b.las").elevation), 10, 1e-4)


@pytest.mark.parametrize(
    "bounds", [(WEST + 6, WEST + 5, NORTH - 5, NORTH - 6), (9e6, -9e6, 9e6, -9e6)]
)
def test_gridding_ignores_incorrect_header_bounds(bounds):
    x, y, z = generate_points()
    x[0], y[0], z[0] = WEST, NORTH, 25  # on the top edge
    clean = ingest_dataset(write_las("a.las", x, y, z))
    data = bytearray(write_las("b.las", x, y, z).read_bytes())
    struct.pack_into("<4d", data, 179, *bounds)
    assert ingest_dataset(write_file("b.las", data)).equals(clean)
    assert clean.rio.transform() == make_transform()
    assert (clean.elevation[0, 0], np.nansum(clean.density)) == (25, len(x))


@pytest.mark.parametrize("name", ["cut.las", "cut.laz"])
def test_truncated_file_is_reported(name):
    data = write_las(name, *generate_points(100)).read_bytes()
    write_file(name, data[: -40 * 30 if name.endswith("las") else -200])
    with pytest.raises(UserError, match=rf"{name}.*cut short"):
        ingest_dataset(name)


@pytest.mark.slow
def test_minimal_clouds_ingest_or_report_cause():
    store = ingest_dataset(write_las("a.las", *generate_points(), crs=None), "terrain")
    assert store.feature.values.tolist() == ["capped_height", "roughness", "spikiness"]
    assert "taken as metres" in store.notes
    assert ingest_dataset(write_las("one.las", [5.5], [5.5], [3]), "terrain").elevation.item() == 3
    with pytest.raises(UserError, match="no points"):
        ingest_dataset(write_las("none.las", [], [], []))
    for record in ("", "not a CRS"):
        cloud = laspy.read("a.las")
        cloud.header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(record))
        cloud.write("odd.las")
        assert "no CRS" in ingest_dataset("odd.las").notes


@pytest.mark.slow
@pytest.mark.parametrize(("density", "cell"), [(0.3, 3), (1, 2), (4, 1), (25, 0.5)])
def test_resolution_follows_density_and_missing_cells_are_filled(density, cell):
    store = ingest_dataset(write_las("a.laz", *generate_points(int(density * 120**2), 120)))
    assert store.rio.resolution() == (cell, -cell)
    assert np.isfinite(store.elevation[1:-1, 1:-1]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "style"),
    [
        ("", "{} {} {}\n"),
        ("\ufeffX,Y,Z\r\n", "{},{},{}\r\n"),
        ("A title\n\nx;y;z;i\n", "{};{};{};7\n\n"),
        ("z\tx\ty\n", "{2}\t{0}\t{1}\n"),
    ],
)
def test_text_points_are_ingested(header, style):
    x, y, _ = generate_points(500, 10)
    z = (x % 7).round(3)
    body = "".join(style.format(*point) for point in zip(x, y, z, strict=True))
    text = header + (body.replace(".", ",") if ";" in style else body)
    assert_array_equal(
        ingest_dataset(write_file("a.xyz", text)).elevation,
        ingest_dataset(write_las("a.las", x, y, z)).elevation,
    )


@pytest.mark.parametrize("text", ["1 2 3\n1 oops 3\n", "x,y,z\noops,2,3\n1,2,3\n"])
def test_invalid_text_point_is_rejected(text):
    with pytest.raises(UserError, match=r"a\.xyz.*oops"):
        ingest_dataset(write_file("a.xyz", text))


def test_ingest_combines_rasters_and_clouds():
    write_las("t/a.las", *generate_points(), number_of_returns=np.full(4000, 2))
    write_tif("t/b.tif", np.full((30, 30), 11, "f4"), make_transform(WEST + 30))
    store = ingest_dataset("t", "terrain")
    assert store.feature.values.tolist() == ["capped_height", "roughness", "spikiness"]
    assert_array_equal(store.elevation[15, [15, 45]], [10, 11])


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(0, 999), st.integers(2, 4), st.booleans())
def test_gridding_is_independent_of_file_split(seed, count, by_place):
    rng = np.random.default_rng(seed)
    x, y, _ = generate_points(3000, 40, seed)
    x += 200  # across a block's edge
    fields = {
        "z": rng.uniform(0, 20, len(x)).round(3),
        "number_of_returns": rng.integers(1, 4, len(x)),
        "intensity": rng.integers(0, 65535, len(x)),
        "classification": rng.integers(1, 3, len(x)),
    }
    expected = ingest_dataset(write_las("whole.las", x, y, **fields), "terrain")
    parts = np.array_split(np.argsort(x) if by_place else rng.permutation(len(x)), count)
    files = [
        write_las(f"{index}.las", x[rows], y[rows], **{name: v[rows] for name, v in fields.items()})
        for index, rows in enumerate(parts)
    ]
    assert ingest_dataset(files[::-1], "terrain").equals(expected)


@pytest.mark.parametrize(
    "text",
    [
        "X (m),Y (m),Z (m),R,G,B\n5,6,7,1,2,3\n",
        "Point ID,X,Y,Z,I\n1,5,6,7,99\n",
        '"",x,y,z\n"1",5,6,7\n',
        "z,x,y\nm,m,m\n7,5,6\n",
        "id easting northing height\n1 5 6 7\n",
        "5 6 7\n5 6 -9999\n5 6 nan\n5 6 88\n",
    ],
)
def test_text_points_support_columns_and_missing_values(text):
    store = ingest_dataset(write_file("a.xyz", text), resolution=1, nodata=88)
    assert (store.x.item(), store.y.item(), store.elevation.item()) == (5.5, 5.5, 7)


def test_ambiguous_text_columns_are_rejected():
    with pytest.raises(UserError, match="Name them x, y and z"):
        ingest_dataset(write_file("a.xyz", "a,b,c,d\n1,5,6,7\n"))
