"""LAS header parsing: point counts, CRS and units."""

import io
import struct

import laspy
import lazrs
import numpy as np
import pyproj
import pytest
from factories import NORTH, WEST, ingest_dataset, write_file, write_las
from laspy.vlrs.known import GeoDoubleParamsVlr, GeoKeyDirectoryVlr

from urbanchunks import UserError
from urbanchunks.gis.readers import las

COUNT = 3000
X, Y, Z = (np.random.default_rng(0).uniform(0, 30, (3, COUNT)) + [[WEST], [NORTH], [0]]).round(3)


def write_chunked_laz(name, sizes, point_format):
    """Write the points as a LAZ file whose chunks have these sizes, as COPC's do."""
    uncompressed = write_las(name, X, Y, Z, point_format=point_format)
    with laspy.open(uncompressed) as reader:
        old = reader.header.vlrs.get("LasZipVlr")[0].record_data
        head = uncompressed.read_bytes()[: reader.header.offset_to_point_data]
        records = reader.read().points.array
    laszip = lazrs.LazVlr.new_for_compression(point_format, 0, True)
    stream = io.BytesIO()
    stream.write(head.replace(old, laszip.record_data()))
    compressor = lazrs.LasZipCompressor(stream, laszip)
    compressor.compress_chunks([part.tobytes() for part in np.split(records, np.cumsum(sizes))])
    compressor.done()
    return write_file(name, stream.getvalue())


def set_header_point_count(path, count):
    data = bytearray(path.read_bytes())
    struct.pack_into(*(("<Q", data, 247) if data[25] == 4 else ("<I", data, 107)), count)
    return write_file(path, data)


@pytest.mark.slow
@pytest.mark.parametrize("point_format", [1, 6])
def test_las_reader_reads_all_points_of_variable_size_chunks(point_format, monkeypatch):
    monkeypatch.setattr(las, "_POINTS_PER_RANGE", 1000)
    monkeypatch.setattr(las, "POINTS_PER_BATCH", 400)
    clean = ingest_dataset(write_las("a.las", X, Y, Z), resolution=2)
    varied = write_chunked_laz("a.laz", [700, 13, 290, 900, 1, 350], point_format)
    assert ingest_dataset(varied, resolution=2).equals(clean)
    assert ingest_dataset(set_header_point_count(varied, 0), resolution=2).equals(clean)


@pytest.mark.parametrize(
    ("name", "point_format", "count"), [("a.las", 1, 0), ("a.las", 6, 60), ("a.laz", 6, 0)]
)
def test_las_reader_reads_points_beyond_header_count(name, point_format, count):
    store = ingest_dataset(
        set_header_point_count(write_las(name, X, Y, Z, point_format=point_format), count)
    )
    assert np.nansum(store.density) == COUNT
    assert f"counts {count} points, but holds 3,000" in store.notes


def test_las_reader_rejects_legacy_laz_with_wrong_point_count():
    with pytest.raises(UserError, match=r"a\.laz counts 0 points"):
        ingest_dataset(set_header_point_count(write_las("a.laz", X, Y, Z, point_format=1), 0))


def test_ingest_detects_points_dropped_by_reader(monkeypatch):
    monkeypatch.setattr(las, "_iter_record_batches", lambda reader, part: [reader.read_points(10)])
    with pytest.raises(UserError, match="10 points were read where it should have 3,000"):
        ingest_dataset(write_las("a.las", X, Y, Z))


def write_las_with_geokeys(keys, doubles=()):
    cloud = laspy.read(write_las("a.las", X, Y, Z, crs=None, point_format=1))
    rows = [(1, 1, 0, len(keys)), *keys]
    for kind, data in (
        (GeoKeyDirectoryVlr, np.uint16(rows)),
        (GeoDoubleParamsVlr, np.array(doubles)),
    ):
        record = kind()
        record.parse_record_data(data.tobytes())
        cloud.header.vlrs.append(record)
    cloud.write("a.las")
    return "a.las"


def test_las_reader_converts_feet_heights_in_metre_crs():
    store = ingest_dataset(
        write_las_with_geokeys([(1024, 0, 1, 1), (3072, 0, 1, 26910), (3076, 0, 1, 9002)]),
        resolution=1,
    )
    assert store.rio.crs.linear_units_factor[1] == 0.3048
    assert store.rio.resolution()[0] == pytest.approx(1 / 0.3048)
    assert np.nanmax(store.elevation) == pytest.approx(Z.max() * 0.3048)


def test_las_reader_parses_user_defined_projection():
    uncompressed = {1024: 1, 2048: 4269, 3072: 32767, 3074: 32767, 3075: 1, 3076: 9001}
    keys = [(key, 0, 1, value) for key, value in uncompressed.items()]
    keys += [(key, 34736, 1, offset) for offset, key in enumerate((3080, 3081, 3082, 3083, 3092))]
    store = ingest_dataset(write_las_with_geokeys(keys, [-100.5, 40.0, WEST, NORTH, 1.0]))
    move = pyproj.Transformer.from_crs(store.rio.crs, "EPSG:4269", always_xy=True)
    assert move.transform(WEST, NORTH) == pytest.approx((-100.5, 40))


def test_crs_option_overrides_wrong_geographic_crs():
    write_las("a.las", X, Y, Z, crs="EPSG:4269")
    with pytest.raises(UserError, match="in degrees.*crs"):
        ingest_dataset("a.las")
    assert ingest_dataset("a.las", crs="EPSG:27700").rio.crs == "EPSG:27700"


def test_las_reader_reads_crs_from_prj_sidecar():
    write_file("a.prj", pyproj.CRS("EPSG:27700").to_wkt("WKT1_ESRI"))
    assert ingest_dataset(write_las("a.laz", X, Y, Z, crs=None)).rio.crs == "EPSG:27700"


@pytest.mark.parametrize(("point_format", "ground"), [(1, 7), (6, 3)])
def test_las_reader_treats_class_8_as_ground_before_las_14(point_format, ground):
    position = np.full(3, WEST + 0.5), np.full(3, NORTH + 0.5)
    write_las("a.las", *position, [9, 7, 3], point_format=point_format, classification=[1, 8, 1])
    assert ingest_dataset("a.las", "terrain").ground.item() == ground
