"""The search on small data, which must take milliseconds: one start, and a few swaps."""

from dataclasses import replace

import numpy as np

from urbanchunks.engine.clustering.init.kmeans_plusplus import (
    propose_kmeans_swap,
    select_distinct_seeds,
)
from urbanchunks.engine.clustering.init.local_search import run_hartigan
from urbanchunks.engine.clustering.weighted_sample import WeightedSample
from urbanchunks.engine.kernels.panels import STRIP_FEATURES

# A pass costs about (features + 8) (k + 8) for each row. Up to this, it is under a millisecond.
_COST_OVERHEAD = 8
_MAX_PASS_COST = 2e7
_TRIAL_TOL = 3e-4  # a relative decrease at which a swap can be evaluated
_MIN_SWAP_GAIN = 0.01  # of an average cluster's objective: a swap that gains less has failed
_MAX_FAILED_SWAPS = 2  # the search stops after this many; each costs about a fifth of the fit
_SEED_GROWTH_RATE = 1.0  # each batch doubles the seeds, since swaps correct poor seeds more cheaply


def is_applicable(sample: WeightedSample, k: int) -> bool:
    """Return whether a pass over `sample` with `k` centres is within `_MAX_PASS_COST`."""
    rows, n_features = sample.values.shape
    return rows * (n_features + _COST_OVERHEAD) * (k + _COST_OVERHEAD) <= _MAX_PASS_COST


def search_centres(sample: WeightedSample, k: int, rng: np.random.Generator) -> np.ndarray:
    """Return the minimum that k-means++ leads to, after swaps for as long as they help."""
    if sample.values.shape[1] <= STRIP_FEATURES:  # one copy, so that no pass has to transpose
        sample = replace(sample, values=np.asfortranarray(sample.values))
    best = run_hartigan(
        sample, select_distinct_seeds(sample, k, rng, _SEED_GROWTH_RATE), _TRIAL_TOL
    )
    failure_count = 0
    while k > 1 and best.objective > 0 and failure_count < _MAX_FAILED_SWAPS:
        trial = run_hartigan(sample, propose_kmeans_swap(sample, best.centres, rng)[0], _TRIAL_TOL)
        failure_count += not trial.objective < best.objective * (1 - _MIN_SWAP_GAIN / k)
        if trial.objective < best.objective:
            best = trial
    return run_hartigan(sample, best.centres).centres
