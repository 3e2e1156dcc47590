"""Isolated points and cells are dropped, and real things that look alike are kept."""

import numpy as np
import pytest
from factories import NORTH, WEST, ingest_dataset, make_transform, write_las, write_tif
from numpy.testing import assert_array_equal

from urbanchunks import UserError

SIDE = 80


def generate_terrain(slope=0.02, density=4):
    """Return (x, y, z) of open ground around a house, across the corner of four blocks of cells."""
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, SIDE, (2, int(density * SIDE**2)))
    roof = (abs(x - 20) < 8) & (abs(y - 60) < 6)
    return np.stack([x, y, 20 + slope * x + 8 * roof + rng.normal(0, 0.03, len(x))])


def ingest_cloud(name, points, **fields):
    x, y, z = points
    return write_las(name, x + 256 * 2000 - 40, y + 256 * 800 - 40, z, **fields)


def generate_noise(slope):
    x, y = [40.3, 39.5, 5, 70, 79.5, 20, 60, 10], [40.2, 20, 5, 70, 40, 60, 10, 30]
    return np.array([x, y, 20 + slope * np.array(x) + [-13, -5, -9, -900, -6, -15, 12_000, 150]])


@pytest.mark.parametrize("slope", [0.02, 0.4])
def test_outlier_filter_matches_clean_cloud_for_any_file_split(slope):
    clean, dirty = (
        generate_terrain(slope),
        np.hstack([generate_terrain(slope), generate_noise(slope)]),
    )
    expected = ingest_dataset(ingest_cloud("clean.las", clean), "terrain")
    assert "isolated" not in expected.notes
    west = dirty[0] < 60.1
    store = ingest_dataset(
        [ingest_cloud("w.las", dirty[:, west]), ingest_cloud("e.las", dirty[:, ~west])], "terrain"
    )
    assert store.equals(expected)
    assert "Dropped 8 isolated" in store.notes


def test_outliers_keep_retains_points():
    ingest_cloud("a.las", np.hstack([generate_terrain(), generate_noise(0.02)[:, :1]]))
    assert np.nanmin(ingest_dataset("a.las", outliers="keep").lowest) == pytest.approx(7.806)
    ingest_cloud("b.las", np.hstack([generate_terrain(), generate_noise(0.02)]))
    with pytest.raises(UserError, match=r"b\.las.*impossible"):
        ingest_dataset("b.las", outliers="keep")


@pytest.mark.parametrize(
    ("ground_share", "canopy_m", "returns"), [(0.03, 0.1, 0), (0.005, 2, 0), (0.0005, 12, 2)]
)
def test_outlier_filter_retains_ground_returns_under_canopy(ground_share, canopy_m, returns):
    rng, points = np.random.default_rng(1), generate_terrain(0.1)
    hidden = rng.random(points.shape[1]) > ground_share
    points[2] += hidden * (12 + rng.uniform(0, canopy_m, len(hidden)))
    store = ingest_dataset(
        ingest_cloud("a.las", points, number_of_returns=np.full(len(hidden), returns))
    )
    assert points.shape[1] - np.nansum(store.density) <= 0.02 * np.sum(~hidden)


def test_outlier_filter_retains_wires_and_masts():
    along, up = np.arange(0, SIDE, 3.0), np.arange(22, 170, 4.0)
    wire = [along, along / 2, np.full_like(along, 75)]
    mast = [np.full_like(up, 60.5), np.full_like(up, 60.5), up]
    store = ingest_dataset(ingest_cloud("a.las", np.hstack([generate_terrain(), wire, mast])))
    assert "isolated" not in store.notes
    assert np.nanmax(store.elevation) == up[-1]


def test_outlier_filter_drops_raster_pits_at_any_tile_boundary(town):
    clean = town[0][:90, :600].copy()
    pits = (np.array([0, 20, 45, 70, 50]), np.array([0, 99, 100, 511, 300]))
    dirty = clean.copy()
    dirty[pits], clean[pits] = town[1][pits] + [-13, -6, -30, -800, 12_000], np.nan
    write_tif("t/a.tif", dirty[:, :100])
    write_tif("t/b.tif", dirty[:, 100:], make_transform(WEST + 100, NORTH))
    store = ingest_dataset("t", "terrain")
    assert store.equals(ingest_dataset(write_tif("clean.tif", clean), "terrain"))
    assert "Dropped 5 isolated" in store.notes
    assert_array_equal(
        ingest_dataset("t/a.tif", "terrain", outliers="keep").elevation, dirty[:, :100]
    )
