"""Steps between tiles that only touch."""

import numpy as np
import pytest
from affine import Affine
from factories import NORTH, WEST, ingest_dataset, make_transform, write_las, write_tif
from numpy.testing import assert_array_equal

from urbanchunks import UserError
from urbanchunks.gis.synthetic_town import generate_town

TOWN, GROUND = (layer.astype("f4") for layer in generate_town(160)[:2])
Y, X = np.indices(TOWN.shape)


def write_halves(values, second_values, is_vertical=True, margin=0):
    """Write `values` up to the middle, and `second_values` from `margin` cells before it."""
    axis, start = (-1 if is_vertical else -2), 80 - margin
    translation = Affine.translation(*((start, 0) if is_vertical else (0, start)))
    write_tif("tiles/a.tif", values.take(range(80), axis))
    second = second_values.take(range(start, 160), axis)
    write_tif("tiles/b.tif", second, make_transform() @ translation)


@pytest.mark.parametrize(("is_vertical", "margin"), [(True, 0), (False, 0), (True, 1)])
@pytest.mark.parametrize(
    ("factor", "offset_m", "message"),
    [(1, 47, r"4[67]\.\d m below.*datums"), (1, -6, r"[56]\.\d m above"), (3.2808, 0, "units\\.")],
)
def test_step_between_adjacent_rasters_is_rejected(is_vertical, margin, factor, offset_m, message):
    second = TOWN * factor + offset_m
    write_halves(TOWN, second, is_vertical, margin)
    with pytest.raises(UserError, match=rf"a\.tif is about .*{message}.*overlaps='accept'"):
        ingest_dataset("tiles")
    expected = np.where((X if is_vertical else Y) < 80, TOWN, second)
    assert_array_equal(ingest_dataset("tiles", overlaps="accept").elevation, expected)


@pytest.mark.parametrize("heights", [TOWN, TOWN + np.float32(3) * X], ids=["town", "steep slope"])
def test_continuous_rasters_are_accepted(heights):
    write_halves(heights.astype("f4"), heights.astype("f4"))
    assert "edge" not in ingest_dataset("tiles").notes


def test_feet_near_sea_level_are_rejected():
    heights = TOWN - GROUND + np.float32(0.5)
    write_halves(heights, heights / 0.3048)
    with pytest.raises(UserError, match="different units"):
        ingest_dataset("tiles")


@pytest.mark.parametrize(
    "second", [TOWN - GROUND, (TOWN + 30) / 0.3048], ids=["normalised", "feet and datum"]
)
def test_other_conversions_between_adjacent_rasters_are_rejected(second):
    write_halves(TOWN, second)
    with pytest.raises(UserError, match="common edge"):
        ingest_dataset("tiles")


@pytest.mark.parametrize(("first", "second"), [(TOWN, GROUND), (GROUND, GROUND)])
def test_step_that_no_object_crosses_is_accepted_with_warning(first, second):
    write_halves(first, second + 50)
    assert "check their positions" in ingest_dataset("tiles").notes


def test_tide_between_rasters_is_accepted_with_warning():
    water = np.random.default_rng(0).normal(-1, 0.05, X.shape).astype("f4")
    write_halves(water, water + 4)
    assert "tide" in ingest_dataset("tiles").notes


@pytest.mark.parametrize("corner", list(np.ndindex(2, 2)))
def test_step_is_real_if_other_seams_join_its_tiles(corner):
    row, column = corner
    distances = abs(Y - 79.5)
    is_corner = (row == Y // 80) & (column == X // 80)

    def write_quarters(heights):
        for i, j in np.ndindex(2, 2):
            quarter = heights[80 * i :, 80 * j :][:80, :80].astype("f4")
            write_tif(f"tiles/{i}{j}.tif", quarter, make_transform(WEST + 80 * j, NORTH - 80 * i))

    write_quarters(TOWN + is_corner * np.minimum(distances, 12))  # a ramp up to a quay
    assert "edge" not in ingest_dataset("tiles").notes
    write_quarters(TOWN + is_corner * 12)
    with pytest.raises(UserError, match=rf"{row}{column}\.tif"):
        ingest_dataset("tiles")


def test_step_between_adjacent_clouds_is_rejected():
    def write_cloud(name, mask, offset_m):
        mask &= np.isfinite(TOWN)
        write_las(name, WEST + X[mask] + 0.5, NORTH - Y[mask] - 0.5, TOWN[mask] + offset_m)

    write_cloud("tiles/a.las", X < 80, 0)
    write_cloud("tiles/b.las", X >= 80, 0)
    assert ingest_dataset("tiles", resolution=1).elevation.shape == TOWN.shape
    write_cloud("tiles/b.las", X >= 80, 47)
    with pytest.raises(UserError, match=r"a\.las is about 4[67]\.\d m below .*b\.las"):
        ingest_dataset("tiles", resolution=1)


def test_step_between_adjacent_images_is_rejected():
    image = np.stack([TOWN * 20, TOWN * 30])
    write_halves(image, image + 1)
    assert ingest_dataset("tiles", "bands").features.shape == image.shape
    write_halves(image, image + np.array([0, 1000], "f4")[:, None, None])
    with pytest.raises(UserError, match=r"below .*b\.tif in band_2.*overlaps='accept'"):
        ingest_dataset("tiles", "bands")


def test_step_between_unrelated_images_is_accepted_with_warning():
    first, second = np.random.default_rng(0).random((2, 2, *X.shape), "f4")
    write_halves(first, second + 10)
    assert "where they meet" in ingest_dataset("tiles", "bands").notes
