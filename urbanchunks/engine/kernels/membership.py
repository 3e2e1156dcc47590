"""Computation of labels and fuzzy memberships from a panel's squared distances."""

import math
from typing import Any

import numpy as np

from urbanchunks.engine.kernels import simd
from urbanchunks.engine.kernels.jit import inline
from urbanchunks.engine.kernels.simd import load, store, where

Vec = Any

# Taylor coefficients, highest first. float32 needs only the last few.
_LOG2_COEFFICIENTS = np.array([2 / math.log(2) / (2 * n + 1) for n in range(10)][::-1])
_EXP2_COEFFICIENTS = np.array([math.log(2) ** n / math.factorial(n) for n in range(13)][::-1])
# Smaller memberships count as 0, which keeps slow subnormal numbers out of the sums.
_MIN_MEMBERSHIP_LOG2 = -48.0
_MIN_NORMAL_LOG2 = -125.0


@inline
def _evaluate_polynomial(coefficients: np.ndarray, float32_term_count: int, v: Vec) -> Vec:
    first = (
        len(coefficients) - float32_term_count
        if simd.get_lane_count(v) * 4 == simd.VECTOR_BYTES
        else 0
    )
    result = simd.broadcast(v, coefficients[first])
    for n in range(first + 1, len(coefficients)):
        result = result * v + coefficients[n]
    return result


@inline
def log2(v: Vec) -> Vec:
    """Return log2 of positive lanes, and NaN for 0."""
    integer_part = simd.floor_log2(v * math.sqrt(2))
    power_of_two = simd.exp2_integer(integer_part)
    s = (v - power_of_two) / (v + power_of_two)
    return integer_part + s * _evaluate_polynomial(_LOG2_COEFFICIENTS, 4, s * s)


@inline
def exp2(v: Vec, min_log2: float) -> Vec:
    """Return 2 ** v, or 0 for lanes that are NaN or at most `min_log2`."""
    logarithm = simd.maximum(v, min_log2)  # `min_log2` where `v` is NaN
    integer_part = simd.rint(logarithm)
    result = simd.exp2_integer(integer_part) * _evaluate_polynomial(
        _EXP2_COEFFICIENTS, 7, logarithm - integer_part
    )
    return where(logarithm == min_log2, 0, result)


@inline
def _compute_power(base: Vec, exponent: float, min_log2: float) -> Vec:
    """Return base ** exponent for lanes in [0, 1], or 0 below 2 ** min_log2."""
    if exponent == 1:
        return base
    if exponent == int(exponent) and exponent <= 4:
        square = base * base
        result = square if exponent == 2 else square * (base if exponent == 3 else square)
        return where(result < 2.0**min_log2, 0, result)
    return exp2(log2(base) * exponent, min_log2)


@inline
def find_two_nearest(squared_distances: np.ndarray, first_row: int, k: int) -> tuple[Vec, Vec, Vec]:
    """Return the label, its squared distance and the second smallest. Ties take the lower label."""
    label, best = simd.broadcast(squared_distances, 0), load(squared_distances, first_row, 0)
    second = simd.broadcast(squared_distances, np.inf)
    for j in range(1, k):
        distance = load(squared_distances, first_row + j, 0)
        label = where(distance < best, j, label)
        second = simd.minimum(second, simd.maximum(distance, best))
        best = simd.minimum(distance, best)
    return label, best, second


@inline
def compute_memberships(
    squared_distances: np.ndarray,
    first_row: int,
    k: int,
    min_squared_distance: Vec,
    m: float,
    memberships: np.ndarray,
) -> tuple[Vec, Vec]:
    """Compute Bezdek's memberships from `first_row` on, relative to each sample's nearest centre.

    Overwrites `squared_distances[j]` with r_j = min_squared_distance / squared_distances[j] and
    sets `memberships[j]` to r_j^(1/(m-1)), both in [0, 1] for any m. Returns
    t = 1 / sum(memberships) and t^(m-1). Then u_j = memberships[j] * t,
    u_j^m = u_j * r_j * t^(m-1), and the sample adds min_squared_distance * t^(m-1) to the
    objective.
    """
    exponent = 1 / (m - 1)
    if abs(exponent - np.rint(exponent)) < 1e-12 * exponent:
        exponent = np.rint(exponent)
    total = simd.broadcast(squared_distances, 0)
    for j in range(first_row, first_row + k):
        distance = load(squared_distances, j, 0)
        ratio = where(min_squared_distance < distance, min_squared_distance / distance, 1)
        relative_membership = _compute_power(ratio, exponent, _MIN_MEMBERSHIP_LOG2)
        store(squared_distances, j, 0, ratio)
        store(memberships, j, 0, relative_membership)
        total += relative_membership
    inverse = 1 / total
    return inverse, _compute_power(inverse, m - 1, _MIN_NORMAL_LOG2)
