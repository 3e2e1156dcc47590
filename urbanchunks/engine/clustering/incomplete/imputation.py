"""Hot-deck imputation, for the stages that need whole rows: sampling, seeding and choosing k.

A column's median can lie between its groups, where rows filled with it would form false groups.
"""

import numpy as np

from urbanchunks.engine.kernels.incomplete import compute_partial_distances

_DONOR_COUNT_RANGE = (32, 1024)
_MAX_COMPARED_VALUES = 1 << 27  # between rows and donors, which bounds the time for a chunk
_BLOCK_VALUES = 1 << 17  # in each temporary array
_NEIGHBOUR_COUNT = 16  # if none has a value, the donor's group lacks it and the median is used


def impute_hot_deck(values: np.ndarray, medians: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return `values` with each NaN replaced from a similar row, unless its row is all NaN.

    Rows are compared in the features that they have, multiplied by `factors`.
    """
    missing_counts, d = np.count_nonzero(np.isnan(values), axis=1), values.shape[1]
    incomplete = np.flatnonzero((missing_counts > 0) & (missing_counts < d))
    if not len(incomplete):
        return values
    compared_rows = max(len(incomplete), _DONOR_COUNT_RANGE[1])
    donor_count = np.clip(_MAX_COMPARED_VALUES // (compared_rows * d), *_DONOR_COUNT_RANGE)
    candidates = np.flatnonzero(missing_counts < d)
    donor_indices = np.random.default_rng(0).choice(
        candidates, min(donor_count, len(candidates)), replace=False
    )
    donors = _complete_donors(values[donor_indices].astype(float), medians, factors)
    imputed, step = values.copy(order="K"), _BLOCK_VALUES // max(donors.shape) + 1
    for start in range(0, len(incomplete), step):
        rows = values[indices := incomplete[start : start + step]]
        nearest = compute_partial_distances(rows, donors, factors).argmin(axis=1)
        imputed[indices] = np.where(np.isnan(rows), donors[nearest], rows)
    return imputed


def _complete_donors(donors: np.ndarray, medians: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Replace each NaN with the value of the nearest donor that has one, or else the median."""
    completed = np.where(np.isnan(donors), medians, donors)
    incomplete = np.flatnonzero(np.isnan(donors).any(axis=1))
    rows = donors[incomplete]
    distances = compute_partial_distances(rows, completed, factors)
    count = min(_NEIGHBOUR_COUNT, len(donors))
    for neighbours in np.argpartition(distances, range(count))[:, :count].T:
        rows = np.where(np.isnan(rows), donors[neighbours], rows)
    completed[incomplete] = np.where(np.isnan(rows), medians, rows)
    return completed
