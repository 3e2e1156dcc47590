"""`cover`, on synthetic towns and woods."""

import json
from pathlib import Path

import numpy as np
import pytest
import zarr
from factories import NORTH, WEST, make_transform, read_labels, write_las, write_tif
from numpy.testing import assert_array_equal

import urbanchunks
from urbanchunks import UserError
from urbanchunks.cli.main import main
from urbanchunks.engine.storage.grid import Grid, Window
from urbanchunks.gis.landcover.classifier import LandcoverClassifier
from urbanchunks.gis.landcover.network_scorer import (
    CROWN_INPUTS_BY_SURVEY_TYPE,
    build_scorers,
    load_default_networks,
)
from urbanchunks.gis.synthetic_town import generate_town

TRUTHS = np.array([0, 2, 1, 2, -1])  # what each class is in the synthetic town; last, no label


def classify_surface(surface, cell=1.0, **options):
    source = write_tif("a.tif", surface.astype("f4"), make_transform(cell_m=cell))
    urbanchunks.cover(urbanchunks.ingest(source, force=True, **options), force=True)
    return read_labels("cover")


def test_cover_classifies_town_and_model_reproduces_map(town, town_store, town_cover):
    surface, ground, truth = town
    result, labels = urbanchunks.Result.open(town_cover), read_labels(town_cover)
    assert [c["name"] for c in result.clusters] == ["ground", "low", "building", "tree"]
    assert_array_equal(labels < 0, np.isnan(surface))
    assert (TRUTHS[labels] == truth)[labels >= 0].mean() > 0.98
    height = zarr.open(f"{town_cover}/result.zarr/height", mode="r")[:]
    assert np.median(np.abs(height / 10 - (surface - ground))[labels == 2]) < 0.3
    assert_array_equal(height == 65535, labels < 0)
    assert main(["predict", town_cover, town_store, "-o", "again", "--dashboard", "off"]) == 0
    assert_array_equal(read_labels("again"), labels)


@pytest.mark.parametrize(("cell", "cells"), [(0.2, 1000), (2.0, 300)])
def test_cover_supports_other_cell_sizes(cell, cells):
    surface, _, truth = generate_town(cells, cell, seed=1)
    labels = classify_surface(surface, cell)
    for kind in range(3):
        assert (TRUTHS[labels] == kind)[(truth == kind) & (labels >= 0)].mean() > 0.8


def test_cover_does_not_split_single_class(town):
    surface, ground, truth = (part[:300, :300] for part in town)
    assert (classify_surface(np.where(truth == 2, ground, surface)) == 3).mean() < 0.002
    rng = np.random.default_rng(0)
    canopy = 20 + rng.normal(0, 2, (100, 100))
    wood = classify_surface(np.where(rng.random(canopy.shape) < 0.05, 0, canopy) + 50, cell=5)
    assert not (wood == 2).any()
    assert (wood == 3).mean() > 0.9


@pytest.mark.parametrize("shape", [(1, 1), (3, 40)])
def test_cover_handles_surface_without_tall_cells(shape):
    assert_array_equal(classify_surface(np.full(shape, 7.0)), np.zeros(shape))


@pytest.mark.parametrize(("cell", "survey"), [(1, "surface"), (0.2, "depths"), (3, "returns")])
def test_window_labels_match_full_grid(cell, survey):
    rng, full_window = np.random.default_rng(0), Window(0, 0, 500, 520)
    surface, ground, _ = (part[:500] for part in generate_town(520, cell))
    fraction = rng.random(full_window.shape, "f4")
    surface = np.where(fraction > 0.97, np.nan, surface + fraction**8 * 3)
    layers = {"elevation": surface, "ground": ground.astype("f4"), "multiple_returns": fraction}
    layers["lowest"] = surface - fraction

    def read(name, window):
        cells, part = np.full(window.shape, np.nan, "f4"), window.intersect(full_window)
        cells[part.to_slices(window)] = layers[name][part.to_slices(full_window)]
        return cells

    scorers = build_scorers(load_default_networks())
    classifier = LandcoverClassifier(Grid(7, 3, cell, cell, *full_window.shape), survey, scorers)
    part = Window(231, 217, 37, 60)

    def read_part_inputs(window):
        features = classifier.read_features(read, window)
        indices = classifier.upsample_to_window(window, np.arange(features.surface.size))
        names = CROWN_INPUTS_BY_SURVEY_TYPE[survey]
        return features.gather_inputs(names, indices[part.to_slices(window)].ravel())

    assert np.isfinite(read_part_inputs(part)).all()
    assert_array_equal(read_part_inputs(part), read_part_inputs(full_window))
    small, large = (classifier.classify_window(read, window)[0] for window in (part, full_window))
    assert_array_equal(small, large[part.to_slices(full_window)])


def test_cover_uses_available_cloud_layers():
    surface, ground, truth = (part[:120, :120].ravel() for part in generate_town(200))
    y, x = (axis.ravel() + 0.5 for axis in np.indices((120, 120)))
    top, under = np.isfinite(surface), np.isfinite(surface) & (truth == 2)
    points = [np.r_[a[top], b[under]] for a, b in ((x, x), (-y, -y), (surface, ground))]
    counts = np.r_[1 + under[top], np.full(under.sum(), 2)]
    stray = np.r_[2, np.ones(len(counts) - 1, int)]
    for survey, returns in (("depths", stray), ("returns", counts)):
        write_las(
            "a.las", points[0] + WEST, points[1] + NORTH, points[2], number_of_returns=returns
        )
        result = urbanchunks.cover(
            urbanchunks.ingest("a.las", resolution=1, force=True), force=True
        )
        assert result.model.survey == survey
        assert (TRUTHS[read_labels("cover").ravel()] == truth)[top].mean() > 0.98
    raster = urbanchunks.ingest(write_tif("a.tif", np.ones((9, 9), "f4")), "raster.zarr")
    with pytest.raises(UserError, match="needs a point cloud's multiple_returns"):
        urbanchunks.predict("cover", raster, "out")


def test_cover_classifies_tile_without_return_counts_as_if_alone():
    surface, ground, truth = (part[:120, :120].ravel() for part in generate_town(200))
    y, x = (axis.ravel() + 0.5 for axis in np.indices((120, 120)))
    top, under = np.isfinite(surface), np.isfinite(surface) & (truth == 2)
    x, y, z = (np.r_[a[top], b[under]] for a, b in ((x, x), (-y, -y), (surface, ground)))
    west_counts = np.r_[1 + under[top], np.full(under.sum(), 2)]
    write_las("t/west.las", x + WEST, y + NORTH, z, number_of_returns=west_counts)
    east_counts = np.ones(len(x), int)
    write_las("t/east.las", x + WEST + 120, y + NORTH, z, number_of_returns=east_counts)
    store = urbanchunks.ingest("t", resolution=1)
    assert "east.las, have no pulse with several returns" in " ".join(store.summary["notes"])
    assert "spikiness" in urbanchunks.open_store(store.location).feature
    copy = urbanchunks.ingest(store.location, "copy.zarr")
    assert "spikiness" in urbanchunks.open_store(copy.location).feature
    assert urbanchunks.cover(store).model.survey == "returns"
    for name, labels in zip(("west", "east"), np.hsplit(read_labels("cover"), 2), strict=True):
        alone = urbanchunks.ingest(f"t/{name}.las", resolution=1, force=True)
        urbanchunks.cover(alone, name)
        assert (labels == read_labels(name)).ravel()[under].mean() > 0.95, name
        assert (TRUTHS[labels.ravel()] == truth)[top].mean() > 0.98, name


@pytest.mark.parametrize("has_counts_elsewhere", [False, True])
def test_cover_finds_rectangular_wood_in_cloud_of_single_returns(has_counts_elsewhere):
    rng = np.random.default_rng(0)
    y, x = (axis.ravel() / 2 + 0.25 for axis in np.indices((140, 400)))
    is_wood, is_roof = ((abs(x - 30) < 18) & (abs(y - row) < 11) for row in (18, 52))
    z = 50 + 8 * is_roof + is_wood * rng.normal(15, 1.8, len(x)) + rng.normal(0, 0.03, len(x))
    counts = 1 + (x > 150) * has_counts_elsewhere
    path = write_las("a.las", x + WEST, NORTH - y, z, number_of_returns=counts)
    urbanchunks.cover(urbanchunks.ingest(path, resolution=1))
    labels = read_labels("cover")[y.astype(int), x.astype(int)]
    assert (labels[is_wood] == 3).mean() > 0.95
    assert (labels[is_roof] == 2).mean() > 0.95


def test_cover_rejects_invalid_input(town_cover, town_store):
    small = write_tif("a.tif", np.ones((9, 9), "f4"), make_transform(cell_m=2))
    with pytest.raises(UserError, match="features='terrain'"):
        urbanchunks.cover(urbanchunks.ingest(small, "plain.zarr", features="elevation"))
    with pytest.raises(UserError, match="for 1 m cells"):
        urbanchunks.predict(town_cover, urbanchunks.ingest(small), "out")
    with pytest.raises(UserError, match="fuzzy"):
        urbanchunks.predict(town_cover, town_store, "out", memberships=True)
    model = json.loads(Path(town_cover, "model.json").read_text())
    network = model["networks"]["surface"]
    for key, value in [
        ("weights", {"links": 1}),
        ("networks", {"surface": network}),
        ("networks", {"surface": network, "gaps": network}),
        ("networks", model["networks"] | {"surface": network | {"hidden_biases": [0]}}),
    ]:
        Path("model.json").write_text(json.dumps(model | {key: value}))
        with pytest.raises(UserError, match=f"not a whole.*{key}"):
            urbanchunks.predict("model.json", town_store, "out")


def test_cover_accepts_store_from_earlier_release():
    result = urbanchunks.cover(Path(__file__).parents[2] / "format-1" / "synthetic.zarr")
    assert all(cluster["size"] for cluster in result.clusters if cluster["name"] != "low")
