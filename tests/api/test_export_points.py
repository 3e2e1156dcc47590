"""`export --points`."""

from pathlib import Path

import laspy
import numpy as np
import pytest
from factories import NORTH, WEST, read_labels, write_las
from in_process import run_cli, run_cli_json
from result_factories import (
    COVER_CLASSES,
    compute_cell_centres,
    make_label_patches,
    write_labels_as_result,
)

import urbanchunks

LABELS = make_label_patches()
TOPS_M = np.array([0, 1.5, 9, 14, np.nan])[LABELS]


def assert_attributes_preserved(source, copy):
    assert copy.header.version == source.header.version
    assert copy.header.parse_crs() == source.header.parse_crs()
    for name in source.points.array.dtype.names:
        assert copy.points.array[name].tobytes() == source.points.array[name].tobytes()


def write_layered_cloud(path, part=slice(None), las_class=9, **options):
    """Write points at each cell's top, at 1.2 m and on the ground, and return their true labels."""
    x, y, top, cell_labels = (
        a[:, part][LABELS[:, part] >= 0]
        for a in (*compute_cell_centres(LABELS.shape), TOPS_M, LABELS)
    )
    z = 50 + np.r_[top, np.minimum(top, 1.2), 0 * top]
    options |= {"intensity": np.arange(len(z)), "classification": np.full(len(z), las_class)}
    write_las(path, np.tile(x, 3), np.tile(y, 3), z, **options)
    return np.r_[cell_labels, np.where(cell_labels == 3, 1, cell_labels), 0 * cell_labels]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("points") / "result")
    return write_labels_as_result(LABELS, path=path, heights_m=np.nan_to_num(TOPS_M))


def test_export_points_classifies_by_point_height(result):
    expected = write_layered_cloud("a.laz")
    summary = run_cli_json("export", result, "--points", "a.laz", "-o", "b.las")
    assert_attributes_preserved(laspy.read("a.laz"), laspy.read("b.las"))
    assert laspy.read("b.las").cluster.tolist() == expected.tolist()
    assert summary["classes"] == dict(
        zip(COVER_CLASSES, np.bincount(expected).tolist(), strict=True)
    )
    assert "is replaced" in run_cli("export", result, "--points", "b.las", "-o", "c.laz").stderr
    assert_attributes_preserved(laspy.read("b.las"), laspy.read("c.laz"))


@pytest.mark.parametrize("point_format", [1, 6])
def test_export_points_writes_classes_and_crs_of_raw_cloud(result, point_format):
    labels = write_layered_cloud("a.las", las_class=1, crs=None, point_format=point_format)
    if point_format == 1:
        data = bytearray(Path("a.las").read_bytes())
        data[25] = 0  # the minor version
        Path("a.las").write_bytes(data)
    urbanchunks.export(result, "b.laz", points="a.las")
    copy = laspy.read("b.laz")
    assert np.array(copy.classification).tolist() == np.take([2, 3, 6, 5], labels).tolist()
    assert copy.header.parse_crs().to_epsg() == 27700
    assert copy.header.global_encoding.wkt == (point_format == 6)
    (descriptor,) = copy.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs
    assert (descriptor.min, descriptor.max, descriptor.no_data) == (None, None, 255)


def test_assess_ignores_points_with_overlap_flag(result):
    x, y = (np.tile(axis[LABELS == 0], 2) for axis in compute_cell_centres(LABELS.shape))
    is_flagged = np.arange(len(x)) < len(x) // 2
    write_las("a.las", x, y, 50 + is_flagged, classification=2 + 4 * is_flagged, overlap=is_flagged)
    assert run_cli_json("assess", result, "--truth", "a.las")["accuracy"] == 1


@pytest.mark.slow
def test_export_points_merges_clouds_only_losslessly(result):
    expected = [write_layered_cloud(f"in/{j}.laz", slice(j, j + 25)) for j in (0, 25)]
    urbanchunks.export(result, "both.laz", points="in")
    both = laspy.read("both.laz")
    parts = [laspy.read(f"in/{j}.laz") for j in (0, 25)]
    assert both.cluster.tolist() == np.concatenate(expected).tolist()
    assert both.xyz == pytest.approx(np.vstack([part.xyz for part in parts]), abs=1e-8)
    count = len(write_layered_cloud("in/old.las", point_format=3))
    old = laspy.read("in/old.las")
    old.add_extra_dim(laspy.ExtraBytesParams("echo", "i2", scales=[0.5], offsets=[0], no_data=[-1]))
    old.change_scaling(scales=[0.01] * 3)
    for name, value in ("red", 9), ("scan_angle_rank", -12), ("echo", 1.5), ("classification", 5):
        old[name] = np.full(count, value)
    old.write("in/old.las")
    urbanchunks.export(result, "mixed.laz", points="in")
    mixed = laspy.read("mixed.laz")
    extra_bytes = mixed.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs
    last = mixed.points[-1:]
    assert [last[name][0] for name in ("red", "scan_angle", "echo", "classification")] == [
        9,
        -2000,
        1.5,
        5,
    ]
    assert mixed.point_format.id == 7
    assert [entry.no_data for entry in extra_bytes] == [-1, 255]
    assert mixed.xyz[-count:] == pytest.approx(old.xyz, abs=1e-8)
    write_layered_cloud("elsewhere.laz", crs="EPSG:32630")
    arguments = "export", result, "--points", "in", "elsewhere.laz", "-o", "c.laz"
    assert "Name a directory" in run_cli(*arguments, exit_code=2).stderr
    urbanchunks.export(result, "out", points="in")
    for path in Path("in").iterdir():
        assert_attributes_preserved(laspy.read(path), laspy.read(f"out/{path.name}"))
    for output in ("in", "in/old.las"):
        arguments = "export", result, "--points", "in", "-o", output, "--force"
        assert "is an input" in run_cli(*arguments, exit_code=2).stderr


@pytest.mark.slow
def test_export_points_labels_sloping_ground_under_unnamed_clusters(town):
    height, rows, columns = (
        (town[0] - town[1])[:120, :120].ravel(),
        *np.indices((120, 120)).reshape(2, -1),
    )
    x = np.tile(WEST + columns + 0.5, 2)
    y = np.tile(NORTH - rows - 0.5, 2)
    ground = 0.2 * columns
    codes = np.repeat([1, 2], len(rows))
    codes[0] = 7
    write_las("a.laz", x, y, np.r_[ground + height, ground], classification=codes)
    write_las("feet.laz", x, y, 100 + np.r_[ground + height, ground] / 0.3048)
    result = urbanchunks.cluster(urbanchunks.ingest("a.laz", resolution=1), k=3)
    urbanchunks.export(result, "b.laz", points="a.laz")
    tops, below = laspy.read("b.laz").cluster.reshape(2, -1)
    assert tops[0] == 255
    assert (tops == read_labels("clusters").ravel())[height > 1].all()
    assert np.mean(below == 0) > 0.99
    assert (
        "--z-unit"
        in run_cli("export", "clusters", "--points", "feet.laz", "-o", "c.laz", exit_code=2).stderr
    )
    Path("urban.zarr").rename("moved.zarr")
    assert (
        "is gone"
        in run_cli("export", "clusters", "--points", "a.laz", "-o", "c.laz", exit_code=2).stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["pdal/1.2-with-color.copc.laz", "pdal/extrabytes.las", "laspy/1_4_w_evlr.laz"]
)
def test_export_points_keeps_all_attributes_of_real_files(real_data, name):
    source = laspy.read(real_data / "formats" / name)
    (west, south, _), (east, north, _) = source.header.mins, source.header.maxs
    cell = max(east - west, north - south) / 9
    ones = np.ones((10, 10), int)
    grid_options = {"west": west - 1, "north": north + 1, "cell_x": cell, "cell_y": cell}
    result = write_labels_as_result(ones, heights_m=ones * 900, crs=None, **grid_options)
    urbanchunks.export(result, "a.laz", points=real_data / "formats" / name)
    copy = laspy.read("a.laz")
    assert_attributes_preserved(source, copy)
    assert len(copy.evlrs or ()) == sum(record.user_id != "copc" for record in source.evlrs or ())


@pytest.mark.slow
def test_export_points_follows_renamed_and_merged_classes(town):
    top = (town[0] - town[1])[:120, :120].ravel()
    rows, columns = np.indices((120, 120)).reshape(2, -1)
    x = np.tile(WEST + columns + 0.5, 3)
    y = np.tile(NORTH - rows - 0.5, 3)
    write_las("a.laz", x, y, np.r_[top, np.minimum(top, 1.2), 0 * top])
    cover = urbanchunks.cover(urbanchunks.ingest("a.laz", resolution=1))
    urbanchunks.export(cover, "cover.laz", points="a.laz")
    before = np.array(laspy.read("cover.laz").cluster)
    assert ((before[: len(top)] == 3) & (before[len(top) : 2 * len(top)] == 1)).sum() > 100
    dutch = urbanchunks.label(cover, "dutch", ["boom=3", "pand=2", "laag=1", "maaiveld=0"])
    merged = urbanchunks.label(dutch, "merged", ["open=laag,maaiveld"])
    for result, classes in (dutch, [3, 2, 1, 0]), (merged, [0, 0, 2, 1]):
        urbanchunks.export(result, "b.laz", points="a.laz", force=True)
        assert laspy.read("b.laz").cluster.tolist() == np.take(classes, before).tolist()
