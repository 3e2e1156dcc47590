"""Training surveys: each plot as other scanners, point densities and cell sizes would record it."""

import itertools
import zlib
from collections.abc import Iterator

import numpy as np

from cover_training.sites import BUILDING, OPEN, TREE, UNKNOWN, Site
from cover_training.surveys import CLOUD, HIGHEST, LAST_RETURN, SMOOTHED, Survey, simulate_survey
from cover_training.synthetic_buildings import add_synthetic_buildings
from urbanchunks.engine.storage.grid import Grid

_CELL_SIZES_M = (1, 2, 0.5, 2, 1, 3, 1.5, 2, 1, 2.5, 5)
_TOWN_VARIANT_COUNT, _WOODLAND_VARIANT_COUNT = 20, 10  # of each site
_MAX_SIDE_CELLS = 150
_MAX_NOISE_M = 0.08
_HEIGHT_FACTORS = (0.75, 1.3)
_MIN_SPLIT_FRACTION = 0.1
_LEAFLESS_FRACTIONS = (-0.3, 0.6)  # clipped at 0, so that a third of the surveys are unchanged
_MIN_LAST_RETURN_POINTS_PER_CELL = 4  # with fewer, the highest point also misses the canopy


def simulate_training_surveys(site: Site, plots: list[np.ndarray]) -> Iterator[Survey]:
    """Yield a cloud and DSMs for each of several random variants of a site."""
    rng = np.random.default_rng(zlib.crc32(site.name.encode()))
    variant_count = _TOWN_VARIANT_COUNT if site.has_buildings else _WOODLAND_VARIANT_COUNT
    cell_sizes_m = itertools.cycle(c for c in _CELL_SIZES_M if _count_cell_points(plots[0], c) > 1)
    for index in range(2 * variant_count):
        plot, cell_m = plots[index % len(plots)], next(cell_sizes_m)
        points_per_cell = _count_cell_points(plot, cell_m)
        points = _crop_points(plot, _MAX_SIDE_CELLS * cell_m, rng)
        if index >= variant_count:
            points = add_synthetic_buildings(points, rng)
        points = _transform_points(points, rng)
        if points_per_cell >= _MIN_LAST_RETURN_POINTS_PER_CELL:
            leafless_fraction = max(rng.uniform(*_LEAFLESS_FRACTIONS), 0)
            yield simulate_survey(
                _extend_pulses(points, leafless_fraction, rng), LAST_RETURN, cell_m
            )
        points = _thin_points(points, points_per_cell ** -(rng.random() ** 1.5), rng)
        points = _merge_returns(points, min(rng.uniform(_MIN_SPLIT_FRACTION, 1.3), 1), rng)
        yield simulate_survey(points, CLOUD, cell_m)
        yield simulate_survey(points, SMOOTHED if index % 4 == 2 else HIGHEST, cell_m)


def average_survey(survey: Survey) -> Survey:
    """Return a DSM resampled to twice its cell size, as producers derive their coarser products."""
    rows, columns = (size // 2 for size in survey.reference.shape)

    def average_cells(cells: np.ndarray) -> np.ndarray:
        return cells[: 2 * rows, : 2 * columns].reshape(rows, 2, columns, 2).mean(axis=(1, 3))

    codes = np.array([TREE, BUILDING, OPEN, UNKNOWN])  # the first wins a tie
    reference = codes[
        np.argmax([average_cells(survey.reference == code) for code in codes], axis=0)
    ]
    grid = survey.grid
    grid = Grid(grid.west, grid.north, 2 * grid.cell_x, 2 * grid.cell_y, rows, columns)
    layers = {name: average_cells(cells) for name, cells in survey.layers.items()}
    return Survey(f"averaged {survey.kind}", grid, layers, reference)


def _count_cell_points(points: np.ndarray, cell_m: float) -> float:
    """Return the mean number of points in a cell of the bounding box."""
    return len(points) * cell_m**2 / (np.ptp(points["x"]) * np.ptp(points["y"]))


def _crop_points(points: np.ndarray, side_m: float, rng: np.random.Generator) -> np.ndarray:
    """Return a copy of the points in a random square."""
    for axis in "xy":
        start = points[axis].min() + rng.random() * max(np.ptp(points[axis]) - side_m, 0)
        points = points.compress((points[axis] >= start) & (points[axis] < start + side_m))
    return points


def _transform_points(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rotate the points, scale their heights, and add noise."""
    positions = points["x"] + 1j * points["y"]
    centre = positions.mean()
    positions = centre + (positions - centre) * np.exp(2j * np.pi * rng.random())
    points["x"], points["y"] = positions.real, positions.imag
    height_factor = rng.uniform(*_HEIGHT_FACTORS)
    points["z"] *= height_factor
    points["ground"] *= height_factor
    points["z"] += rng.normal(0, _MAX_NOISE_M * rng.random() ** 2, len(points))
    return points


def _select_pulses(points: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Return the mask of the points that belong to a random `fraction` of the pulses."""
    return rng.random(points["pulse"].max() + 1)[points["pulse"]] < fraction


def _extend_pulses(points: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Give `fraction` of the pulses that end in a tree a return from the ground, as in winter."""
    is_last = points["return_number"] >= points["number_of_returns"]
    is_extended = is_last & (points["reference"] == TREE) & _select_pulses(points, fraction, rng)
    ground_points = points.compress(is_extended)
    ground_points["z"], ground_points["reference"] = ground_points["ground"], OPEN
    points = np.concatenate([points, ground_points])
    indices = np.flatnonzero(is_extended)
    points["number_of_returns"][indices] = points["return_number"][indices] + 1
    return points


def _thin_points(points: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Keep `fraction` of the pulses, as a sparser survey does, or of the points, as a tool does."""
    if rng.random() < 0.5:
        return points.compress(_select_pulses(points, fraction, rng))
    return points.compress(rng.random(len(points)) < fraction)


def _merge_returns(
    points: np.ndarray, split_fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Reduce all but `split_fraction` of the pulses to their first return."""
    is_split = _select_pulses(points, split_fraction, rng)
    points["number_of_returns"][~is_split] = 1
    return points.compress(is_split | (points["return_number"] <= 1))
