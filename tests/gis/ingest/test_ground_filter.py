"""The estimated ground, on synthetic surfaces whose true ground is known."""

import numpy as np
import pytest
from factories import NORTH, WEST, ingest_dataset, make_transform, write_las, write_tif
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from urbanchunks.gis.ingest import ground as grounding
from urbanchunks.gis.ingest.grid_rays import dilate_mask, interpolate_gaps
from urbanchunks.gis.kernels.ground import fit_local_planes, open_progressively


def estimate_ground(surface, cell=1.0):
    return ingest_dataset(
        write_tif("a.tif", surface.astype("f4"), make_transform(cell_m=cell)), "terrain"
    ).ground.values


@pytest.mark.slow
@pytest.mark.parametrize("cell", [0.5, 2.0])
@pytest.mark.parametrize(("relief_m", "close_m"), [(0, 0.2), (12, 0.3), (40, 0.5)])
def test_ground_filter_handles_hills_and_large_buildings(cell, relief_m, close_m):
    y, x = np.mgrid[0:500:cell, 0:500:cell]
    ground = 100 + 0.03 * x + relief_m * np.exp(-((x - 130) ** 2 + (y - 130) ** 2) / 2 / 70**2)
    hall = (abs(x - 370) < 70) & (abs(y - 370) < 60)
    error = estimate_ground(np.where(hall, ground[hall].max() + 5, ground), cell) - ground
    assert np.abs(error)[8:-8, 8:-8].max() < close_m
    assert np.abs(error).mean() < 0.1


@pytest.mark.slow
def test_ground_filter_removes_wide_roof_at_3_cm():
    y, x = np.ogrid[0:80:0.03, 0:80:0.03]
    roof = (abs(x - 40) < 30) & (abs(y - 40) < 30)
    path = write_tif("a.tif", np.where(roof, 28, 20).astype("f4"), make_transform(cell_m=0.03))
    assert np.abs(ingest_dataset(path, "neighbourhood:1", step=0.3).ground - 20).max() < 0.01


def test_ground_filter_retains_embankment_joined_to_hillside():
    y, x = np.mgrid[0:300:2.0, 0:400:2.0]
    valley = 30 - 8 * np.exp(-(((x - 200) / 70) ** 2))
    ground = np.maximum(valley, 30 - 0.6 * np.maximum(abs(y - 150) - 12, 0))
    assert np.abs(estimate_ground(ground, 2.0) - ground)[70:80].max() < 0.3


def generate_district(rng, side_m=240, cell=2.0, max_slope=0.0):
    """Return the surface and ground of rotated rows of houses among trees, on a tilted plane."""
    y, x = np.mgrid[0:side_m:cell, 0:side_m:cell]
    angle, aspect = rng.uniform(0, 2 * np.pi, 2)
    ground = 300 + max_slope * (np.cos(aspect) * x + np.sin(aspect) * y)
    u, v = np.cos(angle) * x + np.sin(angle) * y, np.sin(angle) * x - np.cos(angle) * y
    houses, count = ndimage.label((u % 32 < 12) & (v % 50 < 30))
    roofs = np.r_[0, ndimage.maximum(ground, houses, range(1, count + 1)) + 5][houses]
    crowns = ndimage.gaussian_filter(rng.normal(size=x.shape), 4 / cell)
    trees = (crowns > crowns.std()) * rng.uniform(8, 14, x.shape)
    return np.maximum(roofs, ground + trees) + rng.normal(0, 0.04, x.shape), ground


def compute_wrong_fraction(estimate, ground, tolerance_m=1.0):
    return np.mean(~(abs(estimate - ground) < tolerance_m))


@pytest.mark.parametrize("slope", [0, 0.1, 0.25, 0.45])
def test_ground_filter_follows_built_slopes_to_the_edges(slope):
    surface, ground = generate_district(np.random.default_rng(1), max_slope=slope)
    assert compute_wrong_fraction(estimate_ground(surface, 2.0), ground) < 0.03


@pytest.mark.parametrize("seed", range(4))
def test_ground_filter_is_stable_under_cropping(seed):
    rng = np.random.default_rng(seed)
    surface, ground = generate_district(rng, max_slope=rng.uniform(0, 0.2))
    crop = tuple(slice(start, start + 50) for start in rng.integers(0, 70, 2))
    assert compute_wrong_fraction(estimate_ground(surface[crop], 2.0), ground[crop]) < 0.03


@pytest.mark.parametrize(
    ("count", "side_cells", "depths_m"),
    [(1, 3, (10, 10)), (3, 10, (5, 40)), (140, 1, (5, 40)), (60, 2, (37, 37))],
)
def test_ground_filter_confines_pits(count, side_cells, depths_m):
    rng = np.random.default_rng(count)
    surface, ground = generate_district(rng, max_slope=0.05)
    is_pit = np.zeros(surface.shape, bool)
    for row, column in rng.integers(0, len(surface) - side_cells, (count, 2)):
        pit = np.s_[row : row + side_cells, column : column + side_cells]
        surface[pit], is_pit[pit] = ground[pit] - rng.uniform(*depths_m), True
    is_clear = ~ndimage.binary_dilation(is_pit, iterations=side_cells)
    assert compute_wrong_fraction(estimate_ground(surface, 2.0)[is_clear], ground[is_clear]) < 0.04


@pytest.mark.parametrize(("fraction", "depths_m"), [(0.02, (5, 40)), (0.06, (10, 10))])
def test_dense_pits_in_raster_are_dropped(fraction, depths_m):
    rng = np.random.default_rng(0)
    surface, ground = generate_district(rng, 120, 1.0, 0.05)
    is_pit = rng.random(surface.shape) < fraction
    surface[is_pit] = ground[is_pit] - rng.uniform(*depths_m, is_pit.sum())
    store = ingest_dataset(write_tif("a.tif", surface.astype("f4")), "terrain")
    assert "many pits" in store.notes
    assert np.isnan(store.elevation.values[is_pit]).mean() > 0.97
    assert compute_wrong_fraction(store.ground.values[~is_pit], ground[~is_pit]) < 0.03
    assert np.isfinite(ingest_dataset("a.tif", "terrain", outliers="keep").elevation).all()


@pytest.mark.parametrize(
    ("canopy_m", "side_cells", "depth_m"), [(25, 2, 40), (25, 8, 60), (0, 8, 20)]
)
def test_ground_filter_confines_deep_pit_in_small_plot(canopy_m, side_cells, depth_m):
    rng = np.random.default_rng(0)
    surface = 300 + canopy_m * rng.uniform(0.6, 1, (48, 48)) + rng.normal(0, 0.03, (48, 48))
    surface[4::16, 4::16] = 300
    expected = estimate_ground(surface)
    surface[22 : 22 + side_cells, 22 : 22 + side_cells] = 300 - depth_m
    is_clear = surface > 299
    assert compute_wrong_fraction(estimate_ground(surface)[is_clear], expected[is_clear]) < 0.01


def test_ground_filter_ignores_low_points_in_a_cloud():
    rng = np.random.default_rng(0)
    surface = generate_district(rng, 96, 0.5)[0]
    y, x = (0.5 * axis.ravel() + 0.25 for axis in np.indices(surface.shape))
    z = surface.ravel().copy()
    cluster = np.flatnonzero((abs(x - 50) < 1.5) & (abs(y - 50) < 1.5))[::2]
    z[cluster] = 300 - rng.uniform(15, 25, len(cluster))
    z[rng.choice(len(z), 25)] = 300 - rng.uniform(5, 40, 25)
    expected, ground = (
        ingest_dataset(
            write_las("a.las", x + WEST, NORTH - y, heights),
            "terrain",
            resolution=1,
            outliers="keep",
        ).ground.values
        for heights in (surface.ravel(), z)
    )
    assert_allclose(ground, expected, atol=0.5)


@pytest.mark.parametrize(("count", "depths_m"), [(100, (3, 60)), (40, (2, 5)), (12, (20, 20.3))])
def test_ground_filter_ignores_low_noise_under_canopy(count, depths_m):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 60, (2, 20_000))
    heights = rng.uniform(8, 20, len(x)) * (rng.random(len(x)) > 0.05)
    heights[:count] = -rng.uniform(*depths_m, count)
    path = write_las("a.las", x + WEST, NORTH - y, 300 + 0.2 * x + heights)
    ground = ingest_dataset(path, "terrain", resolution=1).ground.values
    assert compute_wrong_fraction(ground, 300 + 0.2 * (np.arange(ground.shape[1]) + 0.5)) < 0.03


def test_ground_filter_confines_corrupt_row():
    surface, ground = generate_district(np.random.default_rng(0), 120)
    surface[31] = 270
    is_clear = abs(np.arange(len(surface)) - 31) > 1
    assert compute_wrong_fraction(estimate_ground(surface, 2.0)[is_clear], ground[is_clear]) < 0.01


def test_cloud_ground_is_independent_of_chunk_boundaries(monkeypatch):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 60, (2, 6000))
    z = 300 + rng.uniform(8, 20, len(x)) * (rng.random(len(x)) > 0.04)
    path = write_las("a.las", x + WEST, NORTH - y, z)
    expected = ingest_dataset(path, "terrain", resolution=1).ground
    monkeypatch.setattr(grounding, "CHUNK_SIDE", 16)
    assert_array_equal(ingest_dataset(path, "terrain", resolution=1).ground, expected)


@pytest.mark.parametrize("cell", [1.0, 2.0])
@pytest.mark.parametrize(("slope", "angle"), [(0.6, 0), (0.7, 0.5), (1.2, 2), (-0.5, 1)])
def test_ground_filter_retains_bare_valleys_and_ridges(cell, slope, angle):
    y, x = (np.indices((100, 100)) - 50) * cell
    ground = 500 + slope * abs(np.cos(angle) * x + np.sin(angle) * y)
    surface = ground + np.random.default_rng(0).normal(0, 0.03, x.shape)
    assert compute_wrong_fraction(estimate_ground(surface, cell), ground) < 0.03


def test_ground_filter_retains_top_of_cliff():
    surface, ground = generate_district(np.random.default_rng(0), 320, max_slope=0.03)
    step = 9 * (np.arange(160) < 80)
    assert compute_wrong_fraction(estimate_ground(surface + step, 2.0), ground + step) < 0.05


@pytest.mark.parametrize(
    ("start_m", "side_m", "roughness_m"), [(64, 170, 0), (64, 170, 0.7), (30, 240, 0), (0, 90, 0)]
)
def test_ground_filter_removes_large_and_corner_roofs(start_m, side_m, roughness_m):
    y, x = np.mgrid[0:300:2.0, 0:300:2.0]
    ground = 50 + 0.02 * x
    roof = (np.minimum(x, y) >= start_m) & (np.maximum(x, y) < start_m + side_m)
    surface = ground + roof * np.random.default_rng(0).normal(9, roughness_m, x.shape)
    assert compute_wrong_fraction(estimate_ground(surface, 2.0), ground, 2.0) == 0


@pytest.mark.slow
@pytest.mark.parametrize("cell", [2.0, 10.0])
def test_ground_filter_is_independent_of_tiling_and_area(cell, monkeypatch):
    rng = np.random.default_rng(0)
    surface = generate_district(rng, 700 * cell, cell, 0.1)[0][:200]
    surface += 300 * ndimage.gaussian_filter(rng.normal(size=surface.shape), 20)
    surface[rng.random(surface.shape) < 0.01] -= 20
    surface[50:150, 300:380], surface[20:90, 100:190] = np.nan, surface[20:90, 100:190].max() + 5
    expected = estimate_ground(surface, cell)
    monkeypatch.setattr(grounding, "_TILE_SIDE_BLOCKS", 128)
    assert_array_equal(estimate_ground(surface, cell), expected)
    area = (WEST + 0.1, NORTH - 199.9 * cell, WEST + 39.9 * cell, NORTH - 0.1)
    assert_array_equal(ingest_dataset("a.tif", "terrain", area=area).ground, expected[:, :40])


def test_plane_fit_matches_least_squares():
    rng = np.random.default_rng(0)
    seeds = rng.uniform(-0.5, 0.5, (3, 7, 7)).astype("f4")
    seeds[0] = np.where(rng.random((7, 7)) < 0.3, np.nan, 100 + 9 * seeds[0])
    planes, offsets = np.zeros_like(seeds), np.indices((7, 7)) - 3
    fit_local_planes(seeds, planes)
    is_seed = np.isfinite(seeds[0])
    weights = np.exp(-(offsets**2).sum(axis=0) / 2)[is_seed]
    design = np.c_[np.ones(is_seed.sum()), (offsets + seeds[1:])[:, is_seed].T]
    normal = design.T * weights @ design + np.diag([0, 0.01, 0.01]) * weights.sum()
    expected = np.linalg.solve(normal, design.T * weights @ seeds[0, is_seed])
    assert_allclose(planes[:, 3, 3], expected, atol=1e-4)


def test_interpolation_is_exact_on_a_plane():
    y, x = np.indices((60, 60), np.float32)
    plane = 2 * y - 3 * x
    holed = np.where(np.hypot(y - 30, x - 30) < 8, np.nan, plane)
    assert_allclose(interpolate_gaps(holed, 16, extrapolate=False), plane, atol=1e-4)


@pytest.mark.parametrize("radius", [1, 3, 10])
def test_dilation_matches_scipy(radius):
    mask, inner = np.random.default_rng(0).random((70, 81)) < 0.004, np.s_[10:-10, 10:-10]
    expected = ndimage.maximum_filter(mask, 2 * radius + 1)
    assert_array_equal(dilate_mask(mask, radius)[inner], expected[inner])


def test_opening_matches_scipy():
    z = np.random.default_rng(0).uniform(0, 9, (70, 81)).astype("f4")
    radii, inner = np.array([1, 2, 5, 12]), np.s_[24:-24, 24:-24]
    excess = np.zeros_like(z)
    open_progressively(z.ravel(), z.shape[1], radii, np.full(4, 3, "f4"), excess.ravel())
    steps = np.stack([z, *(ndimage.grey_opening(z, 2 * radius + 1) for radius in radii)])
    assert_array_equal(excess[inner], (-np.diff(steps, axis=0) - 3).max(axis=0).clip(0)[inner])
