"""The peak memory that a fit or a labelling pass takes."""

from urbanchunks.engine.clustering.convergence import get_anderson_history_length
from urbanchunks.engine.clustering.coreset import get_pilot_size
from urbanchunks.engine.clustering.methods.base import ClusteringMethod
from urbanchunks.engine.clustering.sketch import projection
from urbanchunks.engine.data.reduction import count_pending_results, count_task_results, get_fan_in
from urbanchunks.engine.limits import SKETCH_CHUNK_BYTES, get_max_sample_rows
from urbanchunks.engine.runtime.memory import MB, MemoryEstimate
from urbanchunks.engine.storage.source import SampleSource

_ROW_OUTPUT_BYTES = 48  # a row's label, distances and draw, within a task
_ROW_SEARCH_BYTES = 160  # a sampled row's distances to the candidates of a swap
_ADJUSTED_CHUNK_COPIES = 3  # clipped, and then imputed or converted to float64 original units
_K_SELECTION_BYTES_PER_PAIR = 25  # k selection stores a merge cost for each pair of centres
# Counts of parameter-sized arrays. A task holds its kernel's arrays, in addition to its partial
# results. The driver holds those of the current step, the previous step and each step in the
# acceleration history.
_TASK_PARAMETER_COPIES = 6
_DRIVER_PARAMETER_COPIES = 9
_COPIES_PER_HISTORY_STEP = 7


def estimate_clustering_memory(
    source: SampleSource,
    method: ClusteringMethod,
    k: int,
    *,
    with_memberships: bool = False,
    is_fitting: bool = True,
    is_selecting_k: bool = False,
) -> MemoryEstimate:
    """Return the memory that clustering or labelling a source takes."""
    n_features = len(source.features.names)
    dtype = source.dtype
    row_bytes = n_features * dtype.itemsize
    parameter_bytes = method.estimate_parameter_bytes(k, n_features)
    copies = source.chunk_copy_count + method.chunk_copies
    copies += _ADJUSTED_CHUNK_COPIES * source.features.preprocessing.is_adjusted_on_read
    per_row = copies * row_bytes + _ROW_OUTPUT_BYTES + with_memberships * k * (dtype.itemsize + 8)
    chunk_bytes = source.chunk_rows * row_bytes
    task_copies = _TASK_PARAMETER_COPIES + count_task_results(len(source.chunk_ids), chunk_bytes)
    task_bytes = source.chunk_rows * per_row + task_copies * parameter_bytes + 8 * MB
    pending_bytes = (
        count_pending_results(len(source.chunk_ids), get_fan_in(n_features)) * parameter_bytes
    )
    # Labelling also accumulates sums of squares.
    labelling_bytes = 2 * pending_bytes + _DRIVER_PARAMETER_COPIES * parameter_bytes
    if not is_fitting:
        return MemoryEstimate(task_bytes, labelling_bytes + 40 * MB)
    rows = source.chunk_rows * len(source.chunk_ids)
    coreset_rows, pilot_rows = (
        min(rows, get_row_limit(n_features, dtype, k))
        for get_row_limit in (get_max_sample_rows, get_pilot_size)
    )
    resident_bytes = (coreset_rows + pilot_rows) * row_bytes + coreset_rows * _ROW_SEARCH_BYTES
    parameter_copies = (
        _DRIVER_PARAMETER_COPIES
        + _COPIES_PER_HISTORY_STEP * get_anderson_history_length(k * n_features * 8)
    )
    # The sample is held twice while its pieces are joined, which is before any iteration.
    fit_bytes = resident_bytes + max(
        coreset_rows * row_bytes + 2 * parameter_bytes,
        parameter_copies * parameter_bytes + pending_bytes,
    )
    fit_bytes += is_selecting_k * _K_SELECTION_BYTES_PER_PAIR * k * k
    if projection.is_large_enough_to_sketch(n_features, rows):
        task_bytes += 3 * SKETCH_CHUNK_BYTES
    return MemoryEstimate(task_bytes, max(fit_bytes, labelling_bytes) + 40 * MB)
