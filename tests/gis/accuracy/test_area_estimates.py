"""The stratified estimators' bias and coverage, by simulation on a synthetic population."""

import numpy as np
import pytest

from urbanchunks.gis.accuracy.area_estimates import CheckPoints, StratifiedEstimate

CELL_COUNT = 100_000
TRIAL_COUNT = 600
# Each row is a label, with the fraction of each reference class.
CONFUSION = np.array([[0.88, 0.04, 0.08], [0.05, 0.85, 0.1], [0.12, 0.08, 0.8]])


def draw_classes(rng, labels):
    return (rng.random(len(labels))[:, None] > CONFUSION.cumsum(axis=1)[labels]).sum(axis=1)


def simulate(allocation, *, is_small=False, relabelled_fraction=0.0):
    """Return the areas' mean error as a fraction of the map, and their intervals' coverage."""
    rng = np.random.default_rng(0)
    strata = rng.choice(3, CELL_COUNT, p=[0.65, 0.25, 0.1])
    classes = draw_classes(rng, strata)
    labels = np.where(rng.random(CELL_COUNT) < relabelled_fraction, classes, strata)
    members = [np.flatnonzero(strata == stratum) for stratum in range(3)]
    weights = np.repeat(np.bincount(strata) / np.maximum(allocation, 1), allocation)
    mapped_m2, true_m2 = np.bincount(labels).astype(float), np.bincount(classes)
    errors, half_widths = np.empty((2, TRIAL_COUNT, 3))
    for trial in range(TRIAL_COUNT):
        cells = np.concatenate(list(map(rng.choice, members, allocation, strict=True)))
        points = CheckPoints(cells, labels[cells], classes[cells], weights)
        areas_m2, half_widths[trial] = StratifiedEstimate.from_points(
            points, mapped_m2, np.eye(3, dtype=bool), is_small=is_small
        ).estimate_class_areas()
        errors[trial] = areas_m2 - true_m2
    return errors.mean(axis=0) / CELL_COUNT, (np.abs(errors) <= half_widths).mean(axis=0)


@pytest.mark.parametrize("relabelled_fraction", [0, 0.3])
def test_intervals_cover_true_areas_even_if_map_changed_after_sampling(relabelled_fraction):
    bias, coverage = simulate([200, 100, 100], relabelled_fraction=relabelled_fraction)
    assert np.abs(bias).max() < 0.003
    assert coverage == pytest.approx([0.95] * 3, abs=0.03)


@pytest.mark.parametrize("allocation", [[15, 9, 6], [28, 1, 1], [20, 10, 0]])
def test_small_sample_intervals_cover_true_areas(allocation):
    assert simulate(allocation, is_small=True)[1].min() > 0.93


def test_unadjusted_intervals_are_too_narrow_for_small_samples():
    assert simulate([15, 9, 6])[1].min() < 0.9
