"""Stratified estimators of area and accuracy from random points (Olofsson et al. 2014).

Each label of the map is a stratum.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

WEIGHT_FIELD = "weight_m2"  # of a point: the mapped area that it represents
MIN_POINTS = 30  # the usual minimum for a normal approximation
_Z_95 = 1.96


@dataclass(frozen=True)
class CheckPoints:
    """Points on labelled cells. Each field has an element for each point."""

    cell_centres: np.ndarray  # (point, 2): x and y in the map's CRS
    labels: np.ndarray
    class_indices: np.ndarray  # of the reference classes
    weights: np.ndarray  # within a label, inversely proportional to the inclusion probability

    def select_points(self, indices: np.ndarray) -> CheckPoints:
        """Return a copy of the points at `indices`."""
        return CheckPoints(*(values[indices] for values in vars(self).values()))


class Interval(NamedTuple):
    """Estimates, and the half-widths of their 95% confidence intervals."""

    estimate: np.ndarray
    half_width: np.ndarray


@dataclass(frozen=True)
class StratifiedEstimate:
    """The estimated area of each class within each label. Matrices are (label, class)."""

    areas_m2: np.ndarray
    variances: np.ndarray  # of `areas_m2`
    is_match: np.ndarray  # whether the label counts as the class
    point_counts: np.ndarray  # (label,)

    @classmethod
    def from_points(
        cls, points: CheckPoints, mapped_m2: np.ndarray, is_match: np.ndarray, *, is_small: bool
    ) -> StratifiedEstimate:
        """Estimate from `points`, and the area of each label. One with no points stays as mapped.

        The paper's variance is 0 where a label's points all agree, and undefined for one point.
        With `is_small`, or under two points, it comes from fractions with add-one smoothing: one
        more point of the class, and one of another.
        """
        counts, sums, squared_sums = _sum_weights(points, is_match.shape)
        fractions = np.where(counts > 0, sums / np.maximum(counts, 1), is_match)
        added = np.where(is_small | (counts < 2), 1, 0)
        totals = counts + 2 * added
        centres = (sums + added) / totals
        other_squared_sums = squared_sums.sum(axis=1, keepdims=True) - squared_sums
        residual_sums = (squared_sums + added) * (1 - centres) ** 2
        residual_sums += (other_squared_sums + added) * centres**2
        variances = residual_sums / (totals * np.where(added, counts.clip(1), counts - 1))
        areas_m2 = mapped_m2[:, None]
        return cls(areas_m2 * fractions, areas_m2**2 * variances, is_match, counts[:, 0])

    def estimate_class_areas(self) -> Interval:
        """Return the area of each class in square metres, adjusted for the map's errors."""
        return Interval(self.areas_m2.sum(axis=0), _Z_95 * np.sqrt(self.variances.sum(axis=0)))

    def select_sampled_labels(self) -> StratifiedEstimate:
        """Return the estimate for the labels that have points, since only those measure errors."""
        return StratifiedEstimate(*(v[self.point_counts > 0] for v in vars(self).values()))

    @property
    def confusion_m2(self) -> np.ndarray:
        """The area by (reference class, mapped class)."""
        return np.asarray(self.areas_m2.T @ self.is_match)

    def compute_accuracy_half_widths(self) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the half-widths for the accuracy, and for each class's precision and recall."""
        matrix = self.confusion_m2
        reference_m2, mapped_m2 = (
            np.where(totals > 0, totals, np.inf) for totals in (matrix.sum(1), matrix.sum(0))
        )
        agreed = self.variances.sum(axis=0, where=self.is_match)
        omitted = self.variances.sum(axis=0, where=~self.is_match)
        recall = np.diag(matrix) / reference_m2
        return (
            float(_Z_95 * np.sqrt(agreed.sum()) / matrix.sum()),
            _Z_95 * np.sqrt(agreed) / mapped_m2,
            _Z_95 * np.sqrt((1 - recall) ** 2 * agreed + recall**2 * omitted) / reference_m2,
        )


def _sum_weights(points: CheckPoints, shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Return each label's point count, and sums of weights and their squares by (label, class).

    The weights are scaled to a mean of 1 within each label.
    """
    counts = np.bincount(points.labels, minlength=shape[0])
    totals = np.bincount(points.labels, points.weights, shape[0])
    weights = points.weights * counts[points.labels] / totals[points.labels]
    pairs = np.ravel_multi_index((points.labels, points.class_indices), shape)
    sums = (np.bincount(pairs, w, math.prod(shape)).reshape(shape) for w in (weights, weights**2))
    return counts[:, None], *sums
