"""The texture kernels against plain numpy and scipy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from urbanchunks.gis.kernels import landcover, textures

AROUND = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
Z = np.random.default_rng(0).uniform(0, 6, (90, 101)).astype("f4")


def saturate_values(x):
    return x / np.sqrt(1 + x * x)


def apply_stencil(kernel, scale):
    out = np.zeros(Z.size, "f4")
    kernel(np.array([Z.shape[1], 1]), Z.ravel(), scale, out)
    return out.reshape(Z.shape)[1:-1, 1:-1]


def test_stencils_match_reference():
    moved = {step: np.roll(Z, step, (0, 1)) for step in AROUND}
    bend = np.min([abs(moved[i, j] + moved[-i, -j] - 2 * Z) for i, j in AROUND], axis=0)
    step = np.min([abs(other - Z) for other in moved.values()], axis=0)
    for kernel, scale, expected in [
        (textures.compute_curvature, 2.0, bend),
        (textures.compute_min_height_difference, 2.0, step),
        (textures.compute_top_hat, 2.0, Z - ndimage.grey_opening(Z, 2)),
        (textures.compute_top_hat, -2.0, ndimage.grey_closing(Z, 2) - Z),
        (landcover.compute_local_minimum, 2.0, ndimage.minimum_filter(Z, 3)),
    ]:
        assert_allclose(
            apply_stencil(kernel, scale), saturate_values(expected / 2)[1:-1, 1:-1], atol=1e-5
        )


def test_plane_residual_and_level_fraction_match_reference():
    windows = np.lib.stride_tricks.sliding_window_view(Z.astype(float), (3, 3)).reshape(-1, 9)
    design = np.column_stack([np.ones(9), *np.indices((3, 3)).reshape(2, 9)])
    residuals = np.sqrt(np.linalg.lstsq(design, windows.T)[1] / 9)
    actual = apply_stencil(landcover.compute_plane_residual, 2.0).ravel()
    assert_allclose(actual, residuals / 2, atol=1e-4)
    level_counts = (abs(windows - windows[:, [4]]) < 1.5).sum(axis=1) - 1
    assert_array_equal(
        apply_stencil(landcover.compute_level_fraction, 1.5).ravel(), level_counts / 8
    )


@pytest.mark.parametrize("step", [1, 3])
def test_smoothing_and_mean_field_match_naive_iteration(step):
    z = np.where(np.random.default_rng(1).random(Z.shape) < 0.1, np.nan, Z)
    weight = z**2 / (z**2 + 6) + 0.01
    shifts = [(i * step, j * step) for i, j in AROUND]
    links = [
        np.nan_to_num(
            np.minimum(weight, np.roll(weight, s, (0, 1))) / (1 + (np.roll(z, s, (0, 1)) - z) ** 2)
        )
        for s in shifts
    ]

    def sum_neighbours(values):
        return sum(w * np.roll(values, s, (0, 1)) for w, s in zip(links, shifts, strict=True))

    mean, opinion = Z, saturate_values(Z - 3)
    for _ in range(8):
        mean = (0.1 * mean + sum_neighbours(mean)) / (0.1 + sum(links))
    for _ in range(4):
        opinion = saturate_values(Z - 3 + sum_neighbours(opinion))
    steps, inner = np.array([step * Z.shape[1], step]), (slice(8 * step, -8 * step),) * 2
    actual = textures.compute_edge_weights(steps, z.ravel(), z.ravel(), 1.0)
    planes = Z.reshape(1, -1).copy()
    textures.smooth_within_objects(steps, actual, 8, planes)
    assert_allclose(planes.reshape(Z.shape)[inner], mean[inner], atol=1e-4)
    voted = textures.run_mean_field(steps, actual, 4, Z.ravel() - 3).reshape(Z.shape)
    assert_allclose(voted[inner], opinion[inner], atol=1e-3)


def test_sums_match_reference():
    integers = Z.round()[:, :100].copy()
    boxes = ndimage.correlate(integers, np.ones((5, 7)))
    assert_array_equal(
        landcover.compute_box_sums(np.array([2, 3]), integers)[2:-2, 3:-3], boxes[2:-2, 3:-3]
    )
    blocks = integers.reshape(30, 3, 25, 4).sum(axis=(1, 3))
    assert_array_equal(landcover.compute_block_sums(np.array([3, 4]), integers), blocks)
