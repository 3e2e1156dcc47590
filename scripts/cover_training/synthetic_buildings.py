"""Synthetic buildings, inserted into real clouds because few sites have houses among trees."""

import numpy as np
from scipy.spatial import KDTree

from cover_training.sites import BUILDING, OPEN, TREE

_AREA_PER_BUILDING_M2 = (700, 2500)
_MAX_CLEARING_M = 5.0  # of felled trees around a building
_OVERHANG_PROBABILITY = 0.3
# The beta distribution of a roof's fraction of pulses that keep several returns. Glass keeps most.
_SPLIT_PULSE_BETA = (0.6, 2.0)


def add_synthetic_buildings(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Move the points at random locations onto the roofs of rectangular buildings."""
    xy = np.column_stack([points["x"], points["y"]])
    point_index, street_angle = KDTree(xy, balanced_tree=False), rng.uniform(0, np.pi)
    for _ in range(round(np.ptp(xy, axis=0).prod() / rng.uniform(*_AREA_PER_BUILDING_M2)) + 1):
        centre = rng.uniform(xy.min(axis=0), xy.max(axis=0))
        half_width_m = 3 + rng.exponential(2.5)
        half_length_m = half_width_m * rng.uniform(1, 2.2)
        radius_m = np.hypot(half_width_m, half_length_m) + _MAX_CLEARING_M
        indices = np.array(point_index.query_ball_point(centre, radius_m), int)
        if len(indices):
            angle = street_angle + rng.normal(0, 0.3) + rng.integers(2) * np.pi / 2
            offsets = (xy[indices] - centre) @ (1, 1j) * np.exp(1j * angle)
            points[indices] = _build(points[indices], offsets, half_length_m, half_width_m, rng)
    return points


def _build(
    points: np.ndarray,
    offsets: np.ndarray,
    half_length_m: float,
    half_width_m: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return `points` with one building, whose ridge is along the real axis of `offsets`."""
    to_gable_m, to_eave_m = half_length_m - abs(offsets.real), half_width_m - abs(offsets.imag)
    to_wall_m = np.minimum(to_gable_m, to_eave_m)
    if rng.random() > _OVERHANG_PROBABILITY:
        is_felled = (points["reference"] == TREE) & (to_wall_m > -rng.uniform(0, _MAX_CLEARING_M))
        points["z"][is_felled] = points["ground"][is_felled]
        points["reference"][is_felled], points["number_of_returns"][is_felled] = OPEN, 1
    slope = rng.choice([0, rng.uniform(0.15, 0.5), rng.uniform(0.5, 1.2)], p=[0.2, 0.3, 0.5])
    rise_m = np.minimum(slope * (to_eave_m if rng.random() < 0.6 else to_wall_m), 6)
    roof = np.median(points["ground"]) + 2.5 + rng.exponential(3.5) + rise_m
    for _ in range(rng.poisson(half_length_m / 3)):  # chimneys, dormers and plant rooms
        part = offsets - complex(*rng.uniform(-1, 1, 2) * (half_length_m, half_width_m))
        is_part = np.maximum(abs(part.real), abs(part.imag)) < 0.3 + rng.exponential(0.7)
        if is_part.any():
            roof[is_part] = roof[is_part].max() + rng.uniform(0, 1)
    is_roof = (to_wall_m > 0) & (points["z"] < roof)
    points["z"][is_roof] = rng.normal(roof[is_roof], 0.03)
    points["reference"][is_roof] = BUILDING
    is_single = rng.random(len(points)) > rng.beta(*_SPLIT_PULSE_BETA)
    points["number_of_returns"][is_roof & is_single] = 1
    return points
