"""A synthetic town on hilly terrain, for examples that need no survey data."""

from pathlib import Path

import numpy as np

GROUND, BUILDING, TREE = range(3)
_BLOCK_SIZE_M, _STREET_WIDTH_M = 100, 16


def generate_town(size_cells: int, cell_m: float = 1.0, seed: int = 0) -> tuple[np.ndarray, ...]:
    """Return a square surface, the ground under it, and each cell's land-cover class."""
    rng = np.random.default_rng(seed)
    axis = (np.arange(size_cells, dtype=np.float32) + 0.5) * cell_m
    y, x = axis[:, None], axis[None, :]
    ground = 40 + 12 * np.sin(x / 170) * np.cos(y / 230) + 0.01 * x
    height = np.zeros((size_cells, size_cells), np.float32)
    cover = np.full((size_cells, size_cells), GROUND, np.uint8)
    side = round(_BLOCK_SIZE_M / cell_m)
    for row in range(0, size_cells, side):
        for column in range(0, size_cells, side):
            part = np.s_[row : row + side, column : column + side]
            v, u = y[part[0]] - row * cell_m, x[:, part[1]] - column * cell_m
            district = (
                np.sin(row * cell_m / 260 + 1) + np.cos(column * cell_m / 310) + rng.normal(0, 0.4)
            )
            roofs, trees = _generate_block(u, v, district, rng)
            built = roofs > 0
            level = ground[part].mean() - ground[part]
            height[part] = np.where(built, roofs + level, trees)
            cover[part] = np.where(built, BUILDING, np.where(trees > 0, TREE, GROUND))
    surface = ground + height + rng.normal(0, 0.02, ground.shape)
    # A pond.
    surface[np.hypot(x - axis[size_cells // 3], 1.6 * (y - axis[size_cells * 2 // 3])) < 18] = (
        np.nan
    )
    return surface.astype(np.float32), ground, cover


def _generate_block(
    u: np.ndarray, v: np.ndarray, density_score: float, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Return the roof and crown heights of one block: a park, terraces or towers."""
    plot = (u > _STREET_WIDTH_M) & (v > _STREET_WIDTH_M)
    if density_score > 1.1:
        roofs = plot * (u % 42 > 18) * (v % 42 > 18) * rng.uniform(20, 55)
    elif density_score > -0.6:
        offset_m = (v - _STREET_WIDTH_M) % 42
        roofs = plot * (u < 96) * (offset_m < 13) * (rng.uniform(9, 12) - 0.5 * abs(offset_m - 6.5))
    else:
        roofs = 0 * u * v
    trees = np.zeros(roofs.shape)
    for east, south, radius in rng.uniform(
        (20, 20, 3), (92, 92, 8), (40 if density_score <= -0.6 else 9, 3)
    ):
        crown = 1 - ((u - east) ** 2 + (v - south) ** 2) / radius**2
        trees = np.maximum(trees, np.where(crown > 0, radius * (1.2 + crown), 0))
    return roofs, trees * (1 + rng.normal(0, 0.12, trees.shape))


def write_ascii_grid(
    path: Path | str, surface: np.ndarray, west: float, south: float, cell_m: float
) -> None:
    """Write a surface as an ESRI ASCII grid."""
    header = (
        f"ncols {surface.shape[1]}\nnrows {surface.shape[0]}\nxllcorner {west:.12g}\n"
        f"yllcorner {south:.12g}\ncellsize {cell_m:.12g}\nNODATA_value -9999"
    )
    np.savetxt(path, np.nan_to_num(surface, nan=-9999), "%.2f", header=header, comments="")
