"""Districts from a map of cover."""

import numpy as np
import pytest
import zarr
from factories import NORTH, WEST, ingest_dataset, read_labels
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import urbanchunks
from urbanchunks import UserError
from urbanchunks.gis.features import colours
from urbanchunks.gis.features.base import CentreProfile
from urbanchunks.gis.features.form import UrbanFormFamily


@pytest.mark.parametrize(("features", "box", "step"), [("form", 35, 5), ("form:42", 21, 3)])
def test_form_features_equal_box_filter_applied_twice(town_cover, features, box, step):
    labels = read_labels(town_cover)
    height = zarr.open(f"{town_cover}/result.zarr/height", mode="r")[:] / 10
    store = ingest_dataset(town_cover, features)
    rows = ((NORTH - store.y.values) // 2).astype(int)
    columns = ((store.x.values - WEST) // 2).astype(int)
    assert abs(store.x.values[1] - store.x.values[0]) == 2 * step

    def pool_cells(cells):
        with np.errstate(invalid="ignore"):
            return np.divide(*(c.reshape(350, 2, 350, 2).sum((1, 3)) for c in (cells, labels >= 0)))

    def sum_window(cells):
        sums = np.pad(np.nan_to_num(cells).astype(float), 2 * box)
        for _ in range(2):
            sums = ndimage.uniform_filter(sums, box)
        return sums[np.ix_(rows + 2 * box, columns + 2 * box)]

    building = pool_cells(labels == 2)
    area = sum_window(np.isfinite(building))
    fraction, volume = (
        sum_window(building) / area,
        sum_window(pool_cells((labels == 2) * height)) / area,
    )
    large = sum_window(ndimage.binary_opening(building > 0.5, np.ones((9, 9)))) / area
    mean_height = np.minimum(volume / np.maximum(fraction, 1e-9), 30) * np.minimum(
        fraction / 0.1, 1
    )
    expected = np.stack(
        [fraction, sum_window(pool_cells(labels == 3)) / area, mean_height, abs(large) ** 0.5]
    )
    valid = np.isfinite(store.features.values)
    assert valid.mean() > 0.95
    assert_allclose(store.features.values[valid], expected[valid], atol=2e-3)


def test_districts_are_described_and_independent_of_area(town_cover):
    full = ingest_dataset(town_cover, "form").load()
    result = urbanchunks.cluster("out.zarr", k=4)
    assert "town.tif" in full.notes
    assert "ground is estimated" in full.notes
    texts = [cluster["description"] for cluster in result.clusters]
    assert any("large buildings" in text for text in texts)
    assert any("% built" in text and "large" not in text for text in texts)
    part = ingest_dataset(
        town_cover, "form", area=(WEST + 300, NORTH - 600, WEST + 520, NORTH - 410)
    )
    assert_array_equal(part.features, full.features.sel(x=part.x, y=part.y))


def test_form_accepts_user_named_clusters(town_store):
    clusters = urbanchunks.cluster(town_store, k=3)
    urbanchunks.label(clusters, "named", ["open=0", "Buildings=1", "trees=2"])
    fractions = ingest_dataset("named", "form").features.sel(
        feature=["building_share", "tree_share"]
    )
    assert_allclose(
        fractions.mean(["y", "x"]), [c["share"] for c in clusters.clusters[1:]], atol=0.01
    )


def test_form_describes_cluster_centres():
    def describe_centre(*centre):
        return UrbanFormFamily.describe_cluster(
            CentreProfile(
                dict(zip(UrbanFormFamily((2, 2), 70, True).feature_names, centre, strict=True))
            )
        )

    assert describe_centre(0.01, 0.8, 0.5, 0) == ("dense trees", colours.TREE)
    assert describe_centre(0.3, 0.05, 8, 0.1) == (
        "30% built, 8 m high, few trees",
        colours.BUILDING,
    )
    assert describe_centre(0.05, 0.4, 3, 0).text == "5% built, 6 m high, many trees"


def test_form_rejects_invalid_input(town_cover, town_store, town_tif):
    for features in ("form:5", "form:nan", "form:wide", "form:501"):
        with pytest.raises(UserError, match="from 10 to 500 m"):
            ingest_dataset(town_cover, features)
    with pytest.raises(UserError, match="features='form'"):
        ingest_dataset(town_cover, "terrain")
    with pytest.raises(UserError, match="urbanchunks cover"):
        ingest_dataset(town_tif, "form")
    with pytest.raises(UserError, match="urbanchunks label"):
        ingest_dataset(urbanchunks.cluster(town_store).location, "form")
