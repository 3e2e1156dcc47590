"""The centre search for large k and many features, where restarts and swaps cost too many passes.

It starts from a `CentreTree`. Each round makes one pass, to list every point's nearest few centres.
Points then move among those by Hartigan's rule, which finds lower minima than Lloyd's when clusters
are small. Last, pairs of clusters merge wherever splitting another gains more.
"""

from dataclasses import replace

import numpy as np

from urbanchunks.engine.clustering.init.partition import HartiganPartition, merge_and_split_clusters
from urbanchunks.engine.clustering.passes import find_nearest_centres
from urbanchunks.engine.clustering.weighted_sample import WeightedSample

# Above these limits, a pass costs 100 times as much as evaluating each sample's candidates.
_MIN_CLUSTERS = 128
_MIN_CENTRE_VALUES = 16384
# Farther centres rarely become a sample's nearest before the next round recomputes the candidates.
_CANDIDATES_PER_SAMPLE = 6
# These limits are low because each repetition gains only a fraction of the previous one's gain.
_MAX_ROUNDS, _MAX_HARTIGAN_PASSES = 12, 6
_ROUND_TOL, _HARTIGAN_TOL = 8e-3, 5e-4  # rounds and passes stop below these relative gains


def is_applicable(k: int, n_features: int) -> bool:
    """Return whether `k` and `n_features` are large enough for this search."""
    return k >= _MIN_CLUSTERS and k * n_features >= _MIN_CENTRE_VALUES


def improve_centres(
    sample: WeightedSample, centres: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return centres near a good minimum, starting from `centres`."""
    sample = replace(sample, values=np.ascontiguousarray(sample.values))
    for _ in range(_MAX_ROUNDS):
        candidate_labels, squared_distances = find_nearest_centres(
            sample, centres, _CANDIDATES_PER_SAMPLE
        )
        partition, objective = HartiganPartition.from_labels(
            sample, centres, candidate_labels[:, 0].copy()
        )
        order = rng.permutation(len(candidate_labels))
        gain = partition.reassign_samples(
            candidate_labels, order, _MAX_HARTIGAN_PASSES, _HARTIGAN_TOL * objective
        ).sum()
        centres, split_gain = merge_and_split_clusters(partition, order, squared_distances)
        if gain + split_gain <= _ROUND_TOL * objective:
            break
    return centres
