"""Raster ingestion: formats, nodata, units, CRSs and mosaics."""

import functools
import http.server
import io
import itertools
import re
import threading
import zipfile
from pathlib import Path

import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from factories import (
    NORTH,
    WEST,
    format_ascii_grid,
    ingest_dataset,
    make_heights,
    make_transform,
    write_empty_vrt,
    write_file,
    write_tif,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import urbanchunks
from urbanchunks import UserError

Z = make_heights()
CLEAN = format_ascii_grid(Z)
HEAD = CLEAN[: CLEAN.index("-9999\n") + 6]
BODY = CLEAN[CLEAN.index("-9999\n") + 6 :]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.upper(),
        "\ufeff" + CLEAN,
        CLEAN.replace(" ", "\t"),
        CLEAN.replace("cellsize 1", "cellsize 1.0").replace(".", ","),
        HEAD + BODY.replace(" ", "\n", 13),
        HEAD + BODY.replace("\n", " ").rstrip(),
        CLEAN + "\n \n\x1a",
    ],
)
def test_asc_reader_accepts_format_variants(text):
    store = ingest_dataset(write_file("a.asc", text))
    assert_array_equal(store.elevation, Z)
    assert store.rio.transform() == make_transform(north=NORTH + 12)
    assert "taken as metres" in store.notes


@pytest.mark.parametrize(
    "text", [CLEAN.replace("llcorner", "llcenter"), CLEAN.replace("cellsize 1", "dx 2\ndy 0.5")]
)
def test_asc_transform_matches_gdal(text):
    with rasterio.open(write_file("a.asc", text)) as gdal:
        assert ingest_dataset("a.asc").rio.transform() == gdal.transform


@pytest.mark.slow
def test_asc_integers_first_then_decimals_and_nan():
    values = np.full((700, 1500), 123.0, "f4")  # several blocks of text, and several chunks
    values[-1, -1] = 7.25
    values[3, 3] = np.nan
    values[600, 2] = -9999
    expected = np.where(values == -9999, np.nan, values)
    assert_array_equal(
        ingest_dataset(write_file("a.asc", format_ascii_grid(values))).elevation, expected
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace(f"{Z[4, 2]:g}", "12x"), "'12x'.* row 5, column 3"),
        (CLEAN.replace(f"{Z[4, 2]:g}", "1.2.3"), "row 5, column 3"),
        (CLEAN.rstrip().rpartition(" ")[0], "too few.* row 12, column 10"),
        (CLEAN + "5\n", "too many.* row 12"),
        (CLEAN.replace("cellsize 1\n", ""), "no cellsize"),
        (CLEAN.replace("nrows 12", "nrows 1000000").replace("ncols 10", "ncols 1000000"), "limit"),
        (CLEAN.replace("nrows 12", "nrows 100000").replace("ncols 10", "ncols 100000"), "too few"),
        ("", "no ncols"),
    ],
)
def test_asc_parse_error_names_file_and_position(text, message):
    with pytest.raises(UserError, match=rf"bad\.asc.*{message}"):
        ingest_dataset(write_file("bad.asc", text))
    assert [path.name for path in Path().iterdir()] == ["bad.asc"]


@pytest.mark.parametrize(
    ("mark", "tag"),
    [
        (-9999, None),
        (-3.4028235e38, -3.40282e38),
        (3.4e38, None),
        (-32767, None),
        (-999999, -9999),
        (-5, -5),
        (np.inf, None),
    ],
)
def test_ingest_masks_nodata_sentinels(mark, tag):
    store = ingest_dataset(write_tif("a.tif", np.where(Z > 35, np.float32(mark), Z), nodata=tag))
    assert_array_equal(store.elevation, np.where(Z > 35, np.nan, Z))


def test_gdal_reader_applies_mask_band():
    store = ingest_dataset(write_tif("a.tif", Z, mask=Z <= 35))
    assert_array_equal(store.elevation, np.where(Z > 35, np.nan, Z))


def test_ingest_rejects_untagged_zeros_without_nodata_option():
    voids = np.where(Z > 30, 0, Z)
    write_tif("a.tif", voids)
    with pytest.raises(UserError, match="nodata=0.*nodata='none'"):
        ingest_dataset("a.tif")
    assert_array_equal(ingest_dataset("a.tif", nodata="0").elevation, np.where(Z > 30, np.nan, Z))
    assert_array_equal(ingest_dataset("a.tif", nodata="none").elevation, voids)


def test_ingest_accepts_terrain_crossing_zero():
    polder = np.random.default_rng(0).normal(0, 0.3, (200, 200)).round(2).astype("f4")
    assert_array_equal(ingest_dataset(write_tif("a.tif", polder)).elevation, polder)


def test_options_apply_to_the_dtm_too():
    write_tif("top.tif", Z * 1000, crs=None)
    write_tif("bare.tif", np.where(Z > 35, 0, 5000).astype("f4"), crs=None)
    store = ingest_dataset(
        "top.tif", "terrain", dtm="bare.tif", z_unit="mm", nodata=0, crs="EPSG:28992"
    )
    assert_allclose(store.ground, 5)
    assert store.rio.crs == "EPSG:28992"


def test_gdal_reader_applies_scale_and_offset():
    raw = np.rint((Z - 10) * 100).astype("i2")
    assert_allclose(
        ingest_dataset(write_tif("a.tif", raw, tags={"scales": [0.01], "offsets": [10]})).elevation,
        Z,
        1e-6,
    )


def test_ingest_requires_z_unit_for_millimetres():
    write_file("a.asc", format_ascii_grid(np.rint(Z * 1000)))
    with pytest.raises(UserError, match="`z_unit`"):
        ingest_dataset("a.asc")
    assert_allclose(ingest_dataset("a.asc", z_unit="mm").elevation, Z, 1e-6)


@pytest.mark.parametrize(
    ("name", "west", "south", "british"),
    [
        ("tq2885_DSM_2M", 528000, 185000, True),
        ("NT27se_1m", 325000, 670000, True),
        ("tq2885_DSM_2M", 529000, 185000, False),
    ],
)
def test_agency_names_give_the_crs_when_the_origin_agrees(name, west, south, british):
    store = ingest_dataset(write_file(f"{name}.asc", format_ascii_grid(Z, west, south)))
    assert (store.rio.crs == "EPSG:27700", "EPSG:27700" in store.notes) == (british, british)


def test_raster_reader_reads_crs_from_prj_sidecar():
    write_file("a.prj", pyproj.CRS("EPSG:28992").to_wkt("WKT1_ESRI"))
    assert (
        ingest_dataset(write_file("a.asc", format_ascii_grid(Z, 85000, 447000))).rio.crs
        == "EPSG:28992"
    )


def test_ingest_in_feet_matches_features_and_areas_in_metres(town):
    surface = town[0][:150, :150]
    foot = 1200 / 3937
    metric = ingest_dataset(write_tif("m.tif", surface), "terrain")
    feet = write_tif(
        "ft.tif",
        surface / foot,
        make_transform(300_000 / foot, 60_000 / foot, 1 / foot),
        "EPSG:2263",
    )
    store = ingest_dataset(feet, "terrain")
    assert_allclose(store.elevation, surface, 1e-6)
    assert np.nanmean(np.abs(store.features.values - metric.features.values)) < 1e-3
    areas = [cluster["area_m2"] for cluster in urbanchunks.cluster("out.zarr").clusters]
    assert sum(areas) == pytest.approx(np.isfinite(surface).sum())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:4326", make_transform(-0.14, 51.57, 2e-5)),
        ("EPSG:3857", make_transform(-15_000, 6_720_000, 3)),
        ("EPSG:27700", Affine(2, 0, WEST, 0, 2, NORTH)),
        ("EPSG:27700", make_transform(cell_m=2) @ Affine.rotation(30)),
    ],
)
def test_ingest_georeferences_nonstandard_grids(crs, transform):
    def plane(own, x, y):
        east, north = pyproj.Transformer.from_crs(own, "EPSG:27700", always_xy=True).transform(x, y)
        return 0.05 * east + 0.02 * north

    truth = plane(crs, *(transform @ np.meshgrid(np.arange(80) + 0.5, np.arange(60) + 0.5)))
    store = ingest_dataset(
        write_tif("a.tif", (truth - truth.min()).astype("f4") + 1, transform, crs)
    )
    expected = plane(store.rio.crs, *np.meshgrid(store.x, store.y)) - truth.min() + 1
    assert np.nanmedian(np.abs(store.elevation - expected)) < 0.002
    corners = [transform @ corner for corner in ((0, 0), (80, 0), (80, 60), (0, 60))]
    lonlat = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True).transform(
        *zip(*corners, strict=True)
    )
    area_m2 = abs(pyproj.Geod(ellps="WGS84").polygon_area_perimeter(*lonlat)[0])
    cell_m2 = abs(store.rio.transform().determinant)
    assert np.isfinite(store.elevation).sum() * cell_m2 == pytest.approx(area_m2, rel=0.02)


def test_ingest_discovers_each_tile_once():
    def tile(number):
        return format_ascii_grid(Z + number, WEST + 10 * number)

    write_file("my tiles/é/deep/A.ASC", tile(0))
    write_file("my tiles/é/deep/A.ASC.aux.xml", "<PAMDataset/>")
    write_file("my tiles/b[1].asc", tile(1))
    write_file("my tiles/._b.asc", "junk")
    write_file("my tiles/index.csv", "a,b\n1,2\n")
    write_file("my tiles/survey.e57", "junk")
    inner = io.BytesIO()
    with zipfile.ZipFile(inner, "w") as archive:
        archive.write(write_tif("d.tif", Z + 3, make_transform(WEST + 30, NORTH + 12)), "x/d.tif")
    with zipfile.ZipFile("my tiles/more.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("in side/c.asc", tile(2))
        archive.writestr("__MACOSX/c.asc", "junk")
        archive.writestr("inner.zip", inner.getvalue())
    store = ingest_dataset(["my tiles", "my tiles/**/*.ASC", "my tiles/b[1].asc"])
    assert_allclose(store.elevation, np.hstack([Z + number for number in range(4)]), 1e-6)
    assert len(urbanchunks.info("out.zarr")["sources"]) == 4
    assert re.search("Skipped.*survey.e57.*index.csv", store.notes)


@pytest.mark.slow
def test_ingest_rejects_zip_bomb():
    with (
        zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("a.asc", "w") as member,
    ):
        for _ in range(300):
            member.write(b"0 " * 2**19)
    with pytest.raises(UserError, match="would expand"):
        ingest_dataset("a.zip")


def test_ingest_rejects_header_above_cell_limit():
    write_empty_vrt(1_000_000)
    with pytest.raises(UserError, match="limit"):
        ingest_dataset("a.vrt")


@pytest.mark.parametrize(("cell", "other"), [(0.25, 0.25), (1.0, 1.0000000000000047), (0.1, 0.1)])
def test_mosaic_of_adjacent_tiles_has_no_seam(cell, other):
    write_tif("t/a.tif", Z, make_transform(cell_m=other))
    write_tif("t/b.tif", Z + 1, make_transform(WEST + 10 * cell, cell_m=cell))
    assert_array_equal(ingest_dataset("t").elevation, np.hstack([Z, Z + 1]))
    assert urbanchunks.info("out.zarr")["cell_m"] == [cell, cell]


@pytest.mark.slow
def test_mosaic_does_not_store_empty_chunks():
    write_tif("t/a.tif", np.full_like(Z, -9999), make_transform(WEST - 3000, cell_m=2))
    write_tif("t/b.tif", Z, make_transform(cell_m=2))
    write_tif("t/c.tif", Z, make_transform(WEST + 100_000, NORTH - 2000, 2))
    store = urbanchunks.ingest("t").summary
    assert (store["n_samples"], store["shape"]) == (240, [1012, 51510])
    assert store["size_bytes"] < 12e6
    urbanchunks.cluster()
    with rasterio.open("clusters/labels.tif") as labels:
        assert labels.read(1, masked=True).count() == 240


@pytest.mark.slow
def test_mosaic_prefers_newest_then_finest_tile_in_any_order():
    newest = np.full((4, 4), 30, "f4")
    newest[0, 0] = np.nan
    files = [
        write_tif("2022/a.tif", newest, make_transform(cell_m=2)),
        write_tif("b_2018.tif", np.full((12, 12), 20, "f4")),
        write_tif("a_2018.tif", np.full((8, 8), 10, "f4"), make_transform(cell_m=2)),
    ]
    expected = np.full((16, 16), 10.0)
    expected[:12, :12] = 20
    expected[:8, :8] = 30
    expected[:2, :2] = 20
    for order in itertools.permutations(files):
        assert_allclose(ingest_dataset(order).elevation, expected, 1e-6)


@pytest.mark.slow
def test_mosaic_merges_tiles_with_different_crs():
    x, y = pyproj.Transformer.from_crs(27700, 32630, always_xy=True).transform(WEST + 30, NORTH)
    a = write_tif("a.tif", np.full((40, 40), 10, "f4"))
    b = write_tif("b.tif", np.full((40, 40), 20, "f4"), make_transform(x, y), "EPSG:32630")
    store = ingest_dataset([a, b])
    assert_array_equal(ingest_dataset([b, a]).elevation, store.elevation)
    assert np.isfinite(store.elevation).sum() == pytest.approx(70 * 40, rel=0.03)


def test_coarser_resolution_averages_across_tile_edges():
    z = make_heights(30, 30)
    write_tif("t/a.tif", z[:, :14], make_transform(WEST + 1, NORTH + 1))
    write_tif("t/b.tif", z[:, 14:], make_transform(WEST + 15, NORTH + 1))
    assert_allclose(
        ingest_dataset("t", resolution=3).elevation, z.reshape(10, 3, 10, 3).mean((1, 3)), 1e-6
    )


def test_ingest_separates_dsm_and_dtm_in_one_directory():
    write_tif("named/x_DSM_1M.tif", Z)
    write_tif("named/x_DTM_1M.tif", np.full_like(Z, 3))
    store = ingest_dataset("named", "terrain")
    assert_array_equal(store.elevation, Z)
    assert_array_equal(store.ground, 3)
    assert "Paired" in store.notes
    write_tif("plain/top.tif", Z)
    write_tif("plain/bare.tif", np.full_like(Z, 3))
    with pytest.raises(UserError, match="`dtm`"):
        ingest_dataset("plain", "terrain")
    assert_array_equal(ingest_dataset("plain", "terrain", dtm="plain/bare.tif").elevation, Z)


def test_bands_are_kept_named_and_standardised():
    stack = np.stack([Z, Z * 100, np.ones_like(Z)])
    write_tif("a.tif", stack, tags={"descriptions": ["red", "nir", "flat"]})
    with pytest.raises(UserError, match="3 bands.*features"):
        ingest_dataset("a.tif", None)
    store = ingest_dataset("a.tif", "bands")
    assert_array_equal(store.features, stack)
    assert store.feature.values.tolist() == ["red", "nir", "flat"]
    assert_allclose(
        urbanchunks.open_store("out.zarr").scale, [1 / Z.std(), 0.01 / Z.std(), 1], 1e-5
    )
    assert_array_equal(ingest_dataset("a.tif", "bands", columns="nir").features, stack[1:2])
    assert_array_equal(ingest_dataset("a.tif", columns="red").elevation, Z)


def test_ingest_reads_raster_as_rows():
    assert_array_equal(ingest_dataset(write_tif("a.tif", Z), "rows").features, Z)
    assert urbanchunks.cluster("out.zarr", k=2).n_samples == len(Z)


@pytest.mark.parametrize(
    ("driver", "name"), [("VRT", "a.vrt"), ("netCDF", "a.nc"), ("HFA", "a.img")]
)
def test_gdal_reader_reads_other_formats(driver, name):
    rasterio.shutil.copy(write_tif("source/a.tif", Z).resolve(), name, driver=driver)
    store = ingest_dataset(name)
    assert_array_equal(store.elevation, Z)
    assert (store.rio.crs, store.rio.transform()) == ("EPSG:27700", make_transform())


class Ranges(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        path = Path(self.translate_path(self.path))
        expected = self.headers.get("Range")
        if not (expected and path.is_file()):
            return super().do_GET()
        data = path.read_bytes()
        start, end = map(int, re.findall(r"\d+", expected))
        part = data[start : end + 1]
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{start + len(part) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(part)))
        self.end_headers()
        return self.wfile.write(part)


@pytest.mark.slow
def test_gdal_reader_reads_cog_from_url(town, tmp_path):
    from processes import run_command

    write_tif("www/a.tif", town[0], driver="COG")
    handler = functools.partial(Ranges, directory=tmp_path / "www")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        run_command("ingest", f"{url}/a.tif", "--features", "elevation", "--dashboard", "off")
        assert (
            "Cannot find"
            in run_command("ingest", f"{url}/b.tif", "-o", "b.zarr", exit_code=2).stderr
        )
        server.shutdown()
    assert_array_equal(urbanchunks.open_store().elevation, town[0])


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.sets(st.integers(1, 89), max_size=3), st.sets(st.integers(1, 69), max_size=3), st.randoms()
)
def test_mosaic_is_independent_of_tiling(town, rows, columns, random):
    surface = town[0][420:510, 200:270]
    full = ingest_dataset(write_tif("whole.tif", surface), "terrain")
    tiles = [
        write_tif(
            f"{random.randrange(9)}-{top}-{left}.tif",
            surface[top:bottom, left:right],
            make_transform(WEST + left, NORTH - top),
        )
        for top, bottom in itertools.pairwise([0, *sorted(rows), 90])
        for left, right in itertools.pairwise([0, *sorted(columns), 70])
    ]
    random.shuffle(tiles)
    assert ingest_dataset(tiles, "terrain").equals(full)


def test_ingest_rejects_degrees_without_crs():
    with pytest.raises(UserError, match="EPSG:4326"):
        ingest_dataset(write_tif("a.tif", Z, make_transform(-0.1, 51.5, 1e-4), None))


@pytest.mark.parametrize("west", [179.98, 286])
def test_ingest_handles_longitudes_above_180(west):
    store = ingest_dataset(
        write_tif("a.tif", make_heights(50, 50), make_transform(west, 10, 0.001), "EPSG:4326")
    )
    assert np.isfinite(store.elevation).sum() == pytest.approx(2500, rel=0.05)


def test_ingest_distinguishes_same_file_name_in_two_directories():
    write_tif("t/top/a.tif", Z)
    write_tif("t/bare/a.tif", Z - 5)
    with pytest.raises(UserError, match="`dtm`"):
        ingest_dataset("t")
