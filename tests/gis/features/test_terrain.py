"""The ground, the features, and the choice of cells."""

from pathlib import Path

import numpy as np
import pyproj
import pytest
import shapely
from factories import (
    NORTH,
    WEST,
    ingest_dataset,
    make_transform,
    read_labels,
    write_polygons,
    write_tif,
)
from numpy.testing import assert_allclose, assert_array_equal

import urbanchunks
from urbanchunks import UserError


def test_dtm_supports_other_grid_and_partial_coverage(town, town_tif):
    _, ground, cover = town
    coarse = np.where(cover == 1, np.nan, ground)[1::3, 1:351:3].astype("f4")
    store = ingest_dataset(
        town_tif, "terrain", dtm=write_tif("bare.tif", coarse + 0.0, make_transform(cell_m=3))
    )
    error = np.abs(store.ground.values - ground)
    assert np.nanmax(error[:-3, :320]) < 0.5
    assert np.nanquantile(error, 0.99) < 0.5
    assert 48 < float(store.notes.partition("misses ")[2].partition("%")[0]) < 52


@pytest.mark.parametrize("method", ["kmeans", "fcm"])
def test_default_clusters_separate_ground_roofs_and_trees(town, town_store, method):
    urbanchunks.cluster(town_store, method=method)
    labels, counts = read_labels("clusters"), np.zeros((5, 3))
    assert_array_equal(labels < 0, np.isnan(town[0]))
    np.add.at(counts, (labels[labels >= 0], town[2][labels >= 0]), 1)
    assert counts.max(axis=1).sum() / counts.sum() > 0.97


def test_cluster_colours_and_heights_follow_cover_type(town, town_store):
    surface, ground, cover = town
    result, labels = urbanchunks.cluster(town_store), read_labels("clusters")
    for j, cluster in enumerate(result.clusters):
        kind = np.bincount(cover[labels == j]).argmax()
        (red, green, _) = bytes.fromhex(cluster["colour"][1:])
        assert [min(red, green) > 200, red > green + 50, green > red][kind]
        if kind:
            height_m = float(cluster["description"].partition(" m high")[0])
            assert height_m == pytest.approx((surface - ground)[labels == j].mean(), abs=0.8)


def test_model_of_earlier_feature_revision_is_rejected():
    released = Path(__file__).parents[2] / "format-1"
    again = urbanchunks.ingest(released / "synthetic.zarr", columns="capped_height,roughness")
    with pytest.raises(UserError, match="another release"):
        urbanchunks.predict(released / "clusters", again, "out")


def test_neighbourhood_is_sorted_nearest_heights():
    z = np.random.default_rng(0).uniform(1, 9, (20, 30)).astype("f4")
    z[5, 5] = np.nan
    write_tif("bare.tif", np.ones_like(z))
    for size in (21, 37):  # whole rings, so there are no ties
        features = ingest_dataset(
            write_tif("a.tif", z), f"neighbourhood:{size}", dtm="bare.tif"
        ).features
        assert np.isnan(features[:, 5, 5]).all()
        for row, column in [(10, 20), (5, 6), (0, 0), (19, 12)]:
            rows, columns = np.indices(z.shape)
            near = z[(rows - row) ** 2 + (columns - column) ** 2 <= {21: 5, 37: 10}[size]] - 1
            assert_allclose(
                features[:, row, column], np.nanquantile(near, np.linspace(0, 1, size)), atol=0.008
            )


@pytest.mark.slow
@pytest.mark.parametrize("features", ["terrain", "neighbourhood:40", "elevation"])
def test_clipped_cells_equal_unclipped_cells(town_tif, features):
    """The clipped store's chunks fall elsewhere, so this also shows that there are no seams."""
    full = ingest_dataset(town_tif, features)
    part = ingest_dataset(
        town_tif, features, area=f"{WEST + 333},{NORTH - 650},{WEST + 690},{NORTH - 401}"
    )
    assert part.elevation.shape == (249, 357)
    for name in full.data_vars:
        assert_array_equal(part[name], full[name].sel(x=part.x, y=part.y))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.gpkg", "a.shp", "a.geojson"])
def test_area_supports_polygons_in_other_crs(town_tif, name):
    disc = shapely.Point(WEST + 500, NORTH - 200).buffer(120)
    move = pyproj.Transformer.from_crs(27700, 4326, always_xy=True).transform
    write_polygons(
        name, [shapely.transform(disc, move, interleaved=False)], ["borough"], "EPSG:4326"
    )
    store = ingest_dataset(town_tif, "terrain", area=name)
    inside = shapely.contains_xy(disc, *np.meshgrid(store.x, store.y))
    assert (np.isfinite(store.features[0]) != inside).sum() < 20
    assert inside.sum() == pytest.approx(disc.area, rel=0.01)


def test_area_reads_only_tiles_within_halo(town_tif):
    write_tif(
        "far.tif", np.full((9, 9), 1e6, "f4"), make_transform(WEST + 5000)
    )  # refused, if it were read
    area = (WEST, NORTH - 50, WEST + 50, NORTH)
    assert ingest_dataset([town_tif, "far.tif"], "terrain", area=area).elevation.shape == (50, 50)
    with pytest.raises(UserError, match="outside"):
        ingest_dataset(town_tif, area="0,0,10,10")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "step"), [("terrain", 5), ("neighbourhood:40", 4), ("elevation", 25)]
)
def test_step_retains_full_resolution_samples(town_tif, features, step):
    full = ingest_dataset(town_tif, features)
    subsampled = ingest_dataset(town_tif, features, step=step)
    assert subsampled.rio.transform() == make_transform(cell_m=step)
    assert_array_equal(subsampled.features, full.features[:, step // 2 :: step, step // 2 :: step])


def test_ingest_accepts_store_as_input(town_tif, town_store):
    assert ingest_dataset(town_store, "neighbourhood:9").equals(
        ingest_dataset(town_tif, "neighbourhood:9")
    )


def test_store_input_retains_metres_and_provides_dtm(town_tif, town_store):
    full = urbanchunks.open_store(town_store)
    assert_array_equal(ingest_dataset(town_store, z_unit="ft").elevation, full.elevation)
    assert_array_equal(ingest_dataset(town_tif, "terrain", dtm=town_store).ground, full.ground)


def test_ingest_rejects_subsampled_store(town_tif):
    with pytest.raises(UserError, match="`step`"):
        ingest_dataset(urbanchunks.ingest(town_tif, step=5), "neighbourhood:9")
