"""The GeoTIFFs of a result, read back with GDAL and with libtiff."""

import shutil
import struct
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import rasterio
from factories import NORTH, WEST, make_heights, make_transform, read_labels, write_tif
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

import urbanchunks
from urbanchunks.engine.storage.chunked_array import ChunkedArray, get_fill_value
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.engine.storage.label_map import LabelMap, LegendEntry
from urbanchunks.gis.export import cog, pyramid
from urbanchunks.gis.export.pyramid import PyramidLevel
from urbanchunks.results import map_files
from urbanchunks.results.legend import ClusterSummary


def write_chunked_array(name, values, chunks, order, kept):
    """Write the chunks that `kept` picks, and return the array with what it should read as."""
    dtype = values.dtype.str
    lead = values.shape[:-2]
    array = ChunkedArray(
        str(Path(name).resolve()), values.shape, lead + chunks, dtype, order, get_fill_value(dtype)
    )
    chunk_infos = []
    expected = np.full_like(values, array.fill_value)
    for position, index in enumerate(np.ndindex(array.chunk_counts)):
        if not position or kept >> position % 16 & 1:
            cells = (
                ...,
                *array.get_chunk_window(index).to_slices(
                    array.get_chunk_window(index)._replace(row=0, column=0)
                ),
            )
            expected[cells] = values[cells]
            chunk_infos.append(array.write_chunk(index, values[cells]))
    return array.with_chunk_infos(chunk_infos), expected.reshape(-1, *values.shape[-2:])


def read_tile_offsets(tiff):
    names = (f"BLOCK_OFFSET_{j}_{i}" for (i, j), _ in tiff.block_windows(1))
    return [int(offset) for name in names if (offset := tiff.get_tag_item(name, "TIFF", 1))]


@pytest.mark.slow
@given(
    shape=st.tuples(st.integers(1, 90), st.integers(1, 90)),
    chunks=st.tuples(st.integers(15, 50), st.integers(15, 50)),
    order=st.sampled_from("CF"),
    dtype=st.sampled_from(["u1", "<u2"]),
    k=st.integers(1, 4),
    kept=st.integers(0, 2**16 - 1),
    big=st.booleans(),
    block_bytes=st.sampled_from([0, 4 * 16**2, 10**6]),
)
def test_cog_levels_have_expected_cells_and_tile_order(
    shape, chunks, order, dtype, k, kept, big, block_bytes
):
    rng, legend = np.random.default_rng(0), (LegendEntry("any", "#102030"),) * k
    labels, expected_labels = write_chunked_array(
        "l", rng.integers(k, size=shape).astype(dtype), chunks, order, kept
    )
    memberships, expected_memberships = write_chunked_array(
        "m", rng.random((k, *shape), "f4"), chunks, order, kept
    )
    grid = Grid(WEST, NORTH, 2, 2, *shape)
    clusters = [ClusterSummary(j, legend[j], 1, 1, 1, np.empty(0), np.empty(0)) for j in range(k)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(map_files, "_TILE_SIDE", 16)
        patch.setattr(pyramid, "_MAX_BLOCK_BYTES", block_bytes)
        patch.setattr(cog, "_BIGTIFF_THRESHOLD_BYTES", 0 if big else 10**9)
        map_files.write_maps(
            Path(), grid, LabelMap(labels, grid, legend, memberships), clusters, threads=2
        )
    for name, expected, first_step in (
        ("labels.tif", expected_labels, 2),
        ("memberships.tif", expected_memberships, 4),
    ):
        with rasterio.open(name) as tiff:
            assert tiff.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
            assert tiff.transform == make_transform(cell_m=2)
            assert_array_equal(tiff.read(), expected)
            depth = len(tiff.overviews(1))
            offsets = read_tile_offsets(tiff)
            step = 1
        for level in range(depth):
            step = first_step << level
            with rasterio.open(name, overview_level=level) as overview:
                assert_array_equal(overview.read(), expected[:, ::step, ::step])
                offsets = read_tile_offsets(overview) + offsets
        assert max(shape) <= 16 * step
        data = Path(name).read_bytes()
        for start, following in zip(offsets, [*offsets[1:], len(data) + 4], strict=True):
            end = start + struct.unpack_from("<I", data, start - 4)[0]
            assert (following, data[end - 4 : end]) == (end + 8, data[end : end + 4])


def test_cog_labels_and_palette_are_readable_by_libtiff(town_store):
    result = urbanchunks.cluster(town_store)
    with Image.open("clusters/labels.tif") as image:
        assert_array_equal(image, read_labels("clusters") % 256)
        assert f"#{bytes(image.getpalette()[:3]).hex()}" == result.clusters[0]["colour"]


def test_cog_preserves_crs_unsupported_by_geotiff_keys():
    crs = rasterio.CRS.from_string("+proj=eqearth +lon_0=20")
    store = urbanchunks.ingest(write_tif("a.tif", make_heights(), crs=crs), features="elevation")
    urbanchunks.cluster(store, k=2, method="fcm", memberships=True)
    for name in ("labels.tif", "memberships.tif"):
        for path in (f"clusters/{name}", shutil.copy(f"clusters/{name}", "alone.tif")):
            with rasterio.open(path) as tiff:
                assert (tiff.crs, tiff.transform) == (crs, make_transform())
    assert len(ElementTree.parse("clusters/labels.tif.aux.xml").findall(".//Category")) == 2


def test_cog_skips_empty_tiles(monkeypatch):
    write_tif("far/a.tif", make_heights())
    write_tif("far/b.tif", make_heights(seed=1), make_transform(WEST + 300_000, NORTH - 300_000))
    store = urbanchunks.ingest("far", features="elevation")
    read = PyramidLevel.read_tile
    tiles = []
    monkeypatch.setattr(
        PyramidLevel, "read_tile", lambda *given: tiles.append(given[1]) or read(*given)
    )
    result = urbanchunks.cluster(store, k=2, method="fcm", memberships=True)
    assert len(tiles) < 100  # of 900,000
    assert Path("clusters/report.html").stat().st_size < 500_000
    window = ((300_000, 300_012), (300_000, 300_010))
    with rasterio.open("clusters/labels.tif") as tiff:
        assert_array_equal(
            tiff.read(1, window=window), make_heights(seed=1) > result.model.centres.mean()
        )
        assert tiff.read(1, out_shape=(1000, 1000), masked=True).count() <= 8
        assert tiff.read(1, window=((9000, 9010), (9000, 9010)), masked=True).mask.all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["what?", "now!", "a}b", "{a}!b?c=1#d;e [1]%20"])
def test_output_name_accepts_special_characters(name):
    store = urbanchunks.ingest(write_tif("a.tif", make_heights()), features="elevation")
    result = urbanchunks.cluster(store, f"{name}/{name}", k=2, method="fcm", memberships=True)
    urbanchunks.info(result, verify=True)
    with rasterio.open(shutil.copy(Path(name, name, "labels.tif"), "copy.tif")) as tiff:
        assert_array_equal(tiff.read(1), result.labels)
