"""`assess` against scikit-learn's metrics, for every kind of truth."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio.transform
import shapely
from affine import Affine
from factories import (
    NORTH,
    WEST,
    make_blobs,
    make_transform,
    read_labels,
    write_file,
    write_las,
    write_tif,
)
from in_process import run_cli, run_cli_json
from result_factories import (
    COVER_CLASSES,
    compute_cell_centres,
    make_cell_box,
    make_label_patches,
    write_labels_as_result,
    write_layer,
)
from sklearn import metrics

import urbanchunks
from urbanchunks.api.assess import assess
from urbanchunks.errors import UserError

LABELS = make_label_patches()
LABELS[16:32, 13:26] = -1  # a whole chunk
TRUE = np.where(
    np.random.default_rng(1).random(LABELS.shape) < 0.7, LABELS, make_label_patches(seed=2)
)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return write_labels_as_result(LABELS, path=str(tmp_path_factory.mktemp("assess") / "result"))


def assert_matches_sklearn(
    assessment, true, mapped, true_names=COVER_CLASSES, mapped_names=COVER_CLASSES, weights=None
):
    is_valid = (true >= 0) & (mapped >= 0)
    pair = np.array(true_names)[true[is_valid]], np.array(mapped_names)[mapped[is_valid]]
    names = list(assessment["classes"])
    options = {"sample_weight": None if weights is None else weights[is_valid]}
    assert set(names) == {*pair[0], *pair[1]}
    assert assessment["matrix"] == metrics.confusion_matrix(*pair, labels=names).tolist()
    assert assessment["accuracy"] == pytest.approx(metrics.accuracy_score(*pair, **options))
    assert assessment["kappa"] == pytest.approx(metrics.cohen_kappa_score(*pair, **options))
    for name, score in {
        "precision": metrics.precision_score,
        "recall": metrics.recall_score,
        "iou": metrics.jaccard_score,
        "f1": metrics.f1_score,
    }.items():
        expected = score(*pair, labels=names, average=None, zero_division=0, **options)
        assert [c[name] for c in assessment["classes"].values()] == pytest.approx(expected)


def write_class_raster(path, codes, transform, names=COVER_CLASSES, **options):
    write_tif(path, codes.astype("u1"), transform, nodata=255, **options)
    categories = "".join(f"<Category>{name}</Category>" for name in names)
    band = f'<PAMRasterBand band="1"><CategoryNames>{categories}</CategoryNames></PAMRasterBand>'
    write_file(f"{path}.aux.xml", f"<PAMDataset>{band}</PAMDataset>")
    return path


def test_assess_returns_change_matrix_for_another_result(result):
    names = ["Trees", "water", "building", "ground"]
    other = write_labels_as_result(
        TRUE[5:, 7:], names, chunks=(9, 30), west=WEST + 14, north=NORTH - 10
    )
    assessment = run_cli_json("assess", result, "--truth", other)
    assert_matches_sklearn(assessment, TRUE[5:, 7:], LABELS[5:, 7:], ["tree", *names[1:]])
    assert "no class water" in " ".join(assessment["notes"])
    assert assess(result, f"{other}/labels.tif")["matrix"] == assessment["matrix"]
    assert "Truth \\ result" in run_cli("assess", result, "--truth", other).stdout


def test_assess_maps_unnamed_clusters_to_majority_class(result):
    clusters = np.where(TRUE < 0, -1, (3 - TRUE) * 2 + np.indices(TRUE.shape)[0] % 2)
    assessment = assess(write_labels_as_result(clusters, [None] * 9), result)
    assert_matches_sklearn(assessment, LABELS, TRUE)
    assert assessment["matched"] == [*np.repeat(COVER_CLASSES[::-1], 2), None]
    assert "commonest class" in " ".join(assessment["notes"])


def test_assess_matches_results_of_one_model_by_label():
    changed = np.where(TRUE == 1, 0, TRUE)
    Path(write_labels_as_result(changed, [None] * 4)).rename("later")
    names = [f"cluster_{j}" for j in range(4)]
    assert_matches_sklearn(
        assess(write_labels_as_result(LABELS, [None] * 4), "later"), changed, LABELS, names, names
    )


@pytest.mark.slow
def test_assess_compares_table_results():
    np.save("x.npy", make_blobs([300] * 4, 2, spread=2)[0])
    np.save("y.npy", make_blobs([30] * 4, 2)[0])
    for name, data, k in (("many", "x.npy", 6), ("few", "x.npy", 3), ("other", "y.npy", 3)):
        urbanchunks.cluster(data, name, k=k)
    assessment = assess("many", "few")
    names = [f"cluster_{j}" for j in range(3)]
    assert_matches_sklearn(
        assessment, read_labels("few"), read_labels("many"), names, assessment["matched"]
    )
    with pytest.raises(UserError, match="1,200 rows, and .* 120 rows"):
        assess("many", "other")
    with pytest.raises(UserError, match="is another result"):
        assess("many", "x.npy")


@pytest.mark.parametrize("grid", ["same", "finer", "south-up", "turned", "degrees"])
def test_assess_resamples_class_raster_from_any_grid(result, grid, monkeypatch):
    monkeypatch.setattr("urbanchunks.gis.accuracy.grids._MAX_READ_CELLS", 500)
    crs = "EPSG:27700"
    codes = make_label_patches((130, 150), seed=3, side=9)
    transform = {
        "same": make_transform(WEST - 6, NORTH + 4, 2),
        "finer": make_transform(WEST + 10.1, NORTH - 0.1, 0.5),
        "south-up": Affine(3, 0, WEST + 0.5, 0, 3, NORTH - 70.5),
        "turned": make_transform(WEST + 20.3, NORTH + 20) @ Affine.rotation(20),
    }.get(grid)
    x, y = compute_cell_centres(LABELS.shape)
    if grid == "degrees":
        crs = "EPSG:4326"
        x, y = pyproj.Transformer.from_crs(27700, 4326, always_xy=True).transform(x, y)
        transform = make_transform(x.min() + 1.03e-4, y.max() + 1.7e-5, 1.1e-5)
    rows, columns = np.reshape(
        rasterio.transform.rowcol(transform, x.ravel(), y.ravel()), (2, *x.shape)
    )
    inside = (rows >= 0) & (rows < 130) & (columns >= 0) & (columns < 150)
    true = np.where(inside, codes[rows * inside, columns * inside], -1)
    assert_matches_sklearn(
        assess(result, write_class_raster("a.tif", codes, transform, crs=crs)), true, LABELS
    )


def test_assess_counts_overlapping_cells_once(result):
    write_class_raster("tiles/a.tif", TRUE[:, :30], make_transform(cell_m=2))
    write_class_raster("tiles/b.tif", TRUE[:, 20:], make_transform(WEST + 40, cell_m=2))
    assert_matches_sklearn(assess(result, "tiles"), TRUE, LABELS)


def test_assess_names_codes_from_classes_or_attribute_table(result):
    write_tif(
        "a.tif", np.where(TRUE < 0, -9999, TRUE * 1000 + 10).astype("f4"), make_transform(cell_m=2)
    )
    inferred = assess(result, "a.tif")
    assert_matches_sklearn(inferred, TRUE, LABELS, *[["10", "1010", "2010", "3010"]] * 2)
    assert "classes={" in " ".join(inferred["notes"])
    arguments = "--classes", "ground=10,1010", "building=2010", "tree=3010"
    explicit = run_cli_json("assess", result, "--truth", "a.tif", *arguments)
    assert_matches_sklearn(explicit, TRUE, LABELS, ["ground", "ground", "building", "tree"])
    fields = "".join(
        f'<FieldDefn index="{j}"><Name>{name}</Name><Type>{kind}</Type><Usage>0</Usage></FieldDefn>'
        for j, (name, kind) in enumerate([("Value", 0), ("Cover", 2)])
    )
    rows = "".join(
        f'<Row index="{j}"><F>{j * 1000 + 10}</F><F>{name}</F></Row>'
        for j, name in enumerate(COVER_CLASSES)
    )
    table = f"<GDALRasterAttributeTable>{fields}{rows}</GDALRasterAttributeTable>"
    write_file(
        "a.tif.aux.xml", f'<PAMDataset><PAMRasterBand band="1">{table}</PAMRasterBand></PAMDataset>'
    )
    assert_matches_sklearn(assess(result, "a.tif"), TRUE, LABELS)


@pytest.mark.parametrize("codes", [[0, 1, 2, 3], [2, 3, 6, 5], [0, 3, 2, 1], [2, 3, 5, 6]])
def test_assess_infers_cover_or_las_codes_only_if_map_agrees(result, codes):
    write_tif("a.tif", np.array([*codes, 255], "u1")[TRUE], make_transform(cell_m=2), nodata=255)
    names = COVER_CLASSES if codes[3] in (3, 5) else list(map(str, codes))
    assert_matches_sklearn(assess(result, "a.tif"), TRUE, LABELS, names, names)


@pytest.mark.slow
def test_assess_rejects_reordered_rows():
    frame = pd.DataFrame({"site": list("abcdef"), "city": "A", "noise": [1.0, 2, 3, 7, 8, 9]})
    for name, rows in ("first", frame), ("again", frame), ("sorted", frame[::-1]):
        urbanchunks.cluster(rows.reset_index(drop=True), name, k=2)
    assert assess("first", "again")["accuracy"] == 1
    with pytest.raises(UserError, match="key 'site'"):
        assess("first", "sorted")


@pytest.mark.slow
def test_assess_prefers_smallest_overlapping_polygon(result):
    shapes = [
        make_cell_box(5, 5, 20, 30),
        make_cell_box(-9, 0, 30, 45),
        shapely.Point(WEST + 70, NORTH - 70).buffer(15),
    ]
    kinds = ["Building", "ground ", "tree"]
    fields = {"id": [1, 2, 3, 4], "owner": list("abcd"), "use": [*kinds, None]}
    write_layer("truth.gpkg", [*shapes, make_cell_box(0, 0, 2, 2)], fields)
    true = np.full(LABELS.shape, -1)
    for shape, code in ((shapes[1], 0), (shapes[0], 2), (shapes[2], 3)):
        true[shapely.contains_xy(shape, *compute_cell_centres(LABELS.shape))] = code
    assessment = assess(result, "truth.gpkg", field="use")
    assert_matches_sklearn(assessment, true, LABELS)
    assert all(text in " ".join(assessment["notes"]) for text in ("smallest", "have no class"))
    with pytest.raises(UserError, match="`field`. Its fields are id, owner, use"):
        assess(result, "truth.gpkg")


@pytest.mark.parametrize("path", ["points.gpkg", "points.csv"])
def test_assess_weighs_each_point_by_mapped_area(result, path):
    rng = np.random.default_rng(0)
    cells = rng.integers(0, LABELS.size, 500)
    true = rng.integers(0, 4, 500)
    x, y = (axis.ravel()[cells] for axis in compute_cell_centres(LABELS.shape))
    x, y = pyproj.Transformer.from_crs(27700, 4326, always_xy=True).transform(x, y)
    names = [COVER_CLASSES[code] for code in true]
    write_layer("points.gpkg", shapely.points(x, y), {"class": names}, "EPSG:4326")
    write_file(
        "points.csv",
        "Lat,Lon,class\n" + "".join(map("{},{},{}\n".format, y, x, names, strict=False)),
    )
    mapped = LABELS.ravel()[cells]
    assert_matches_sklearn(assess(result, path, unweighted=True), true, mapped)
    assessment = assess(result, path)
    weights = np.bincount(LABELS[LABELS >= 0]) / np.bincount(mapped[mapped >= 0])
    assert_matches_sklearn(assessment, true, mapped, weights=weights[mapped])
    assert assessment["unit"] == "points"
    assert assessment["unlabelled"] == np.sum(LABELS.ravel()[cells] < 0)


def test_assess_uses_highest_point_per_cell(result):
    x, y = (axis.ravel() for axis in compute_cell_centres(LABELS.shape))
    codes = np.array([11, 4, 6, 5, 1])[TRUE.ravel()]
    write_las("clouds/tops.laz", x, y, 0 * x + 20, classification=codes)
    layers = np.repeat([[10, 90], [2, 18]], len(x), axis=1)  # the ground, and noise above
    write_las(
        "clouds/rest.las",
        np.tile(x, 2),
        np.tile(y, 2),
        layers[0],
        None,
        1,
        classification=layers[1],
    )
    assessment = assess(result, "clouds")
    assert_matches_sklearn(assessment, TRUE, LABELS)
    assert "code (1) names no class" in " ".join(assessment["notes"])
    assert_matches_sklearn(
        assess(result, "clouds", classes={"tree": [1]}), np.where(TRUE < 0, 3, TRUE), LABELS
    )


def test_assess_rejects_invalid_reference_data(result):
    write_tif("heights.tif", np.full((9, 9), 1.5, "f4"))
    write_tif("photo.tif", np.ones((3, 9, 9), "u1"))
    write_tif("far.tif", np.ones((9, 9), "u1"), make_transform(0, 100))
    write_layer("far.gpkg", [shapely.box(0, 0, 9, 9)], {"class": ["tree"]})
    write_layer(
        "ids.gpkg", make_cell_box(0, np.arange(20), 5, np.arange(20) + 1), {"id": range(20)}
    )
    write_las("raw.laz", [WEST + 1], [NORTH - 1], [0])
    for truth, message in {
        "heights.tif": "fractions",
        "photo.tif": "3 bands",
        "far.tif": "no class to any",
        "far.gpkg": "lies on the map",
        "ids.gpkg": "--field",
        "raw.laz": "is classified",
        "nowhere.tif": "Cannot find",
    }.items():
        assert message in run_cli("assess", result, "--truth", truth, exit_code=2).stderr
