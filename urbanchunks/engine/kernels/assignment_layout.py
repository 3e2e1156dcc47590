"""The modes, working arrays and outputs of the fused assignment kernel."""

from typing import NamedTuple

from urbanchunks.engine.kernels.panels import Array

# Values of `sum_mode`: how samples are summed into clusters.
NO_SUMS, SUM_BY_COLUMN, SUM_BY_ROW, DESCRIBE = range(4)
# Values of `matrix_kind`: the contents of the per-sample matrix.
SQUARED_DISTANCES, MEMBERSHIPS = range(2)
# Indices into `totals`.
(
    OBJECTIVE,
    SAMPLE_COUNT,
    MEMBERSHIP_CHANGE,
    HARD_OBJECTIVE,
    SILHOUETTE,
    PARTITION,
    ENTROPY,
    N_TOTALS,
) = range(8)


class AssignmentScratch(NamedTuple):
    """Working arrays in the data's dtype, aligned to cache lines."""

    origin_and_scale: Array  # (2, padded features): the origin and the scale
    centres: Array  # (k, padded features) shifted and scaled; k previous centres may follow
    squared_centre_norms: Array  # for each row of `centres`, if there is a stack
    strip: Array  # (STRIP_FEATURES, lanes)
    stack: Array  # (lanes, padded features) for long rows, else no rows
    squared_distances: Array  # (2k, lanes)
    memberships: Array  # (2k, lanes)
    lane_buffer: Array  # (2, lanes)
    sums: Array  # (k, padded features), or a register for each feature and the weight
    squared_sums: Array  # like sums, or no rows
    linked_lists: Array  # (3, k + lanes) int32: see `accumulate_labelled_rows`; labels last


class AssignmentOutputs(NamedTuple):
    """Kernel outputs: float64 sums, then per-sample arrays, which are empty unless requested."""

    totals: Array
    sums: Array
    squared_sums: Array
    cluster_totals: Array  # (2, k): weights, and weighted distances
    labels: Array
    nearest_squared_distances: Array  # (2, samples): to the nearest and second-nearest centres
    matrix: Array  # (k, samples)
