"""Kernels that label single rows, and move them between the sums of clusters.

`row_state` is the listed rows; their candidate masks, with a bit for each centre that may be nearer
than the assigned one; and every row's label, old label (-1 for none) and weight (empty for none).
`model` is each feature's origin and scale; the centres; two arrays that add up to the clusters'
offset sums; and the cluster totals.
"""

import numpy as np

from urbanchunks.engine.kernels import panels, simd
from urbanchunks.engine.kernels.buffers import allocate_aligned
from urbanchunks.engine.kernels.jit import borrow_arrays, inline, kernel
from urbanchunks.engine.kernels.panels import Array, Vec
from urbanchunks.engine.kernels.signatures import Array1D, Array2D
from urbanchunks.engine.kernels.simd import load, store
from urbanchunks.engine.kernels.widening import UNENCODED, Conversion, widen_row

WORD_BITS = 64
# Columns of `cluster_totals`, which has a row for each cluster.
WEIGHT_SUM, OBJECTIVE, SAMPLE_COUNT, UNFLUSHED_COUNT, N_TOTALS = range(5)
_FLUSH_ROWS = 256  # rows per partial sum, which bounds the float32 rounding error


@inline
def load_difference(
    x: Array, i: int, origin_and_scale: Array, centres: Array, j: int, f: int, prefetch_address: int
) -> Vec:
    """Return one vector of row `i` minus centre `j`, starting at feature `f`.

    Prefetches the same features of the row at `prefetch_address`.
    """
    for line in range(0, simd.VECTOR_BYTES, simd.CACHE_LINE_BYTES):
        simd.prefetch_l1(prefetch_address + f * x.itemsize + line)
    values = panels.load_partial(x, i, f, min(simd.get_lane_count(x), x.shape[1] - f))
    return (values - load(origin_and_scale, 0, f)) * load(origin_and_scale, 1, f) - load(
        centres, j, f
    )


@inline
def compute_squared_distance(
    x: Array, i: int, origin_and_scale: Array, centres: Array, j: int, prefetch_address: int
) -> float:
    """Return row i's squared distance from centre j."""
    total = simd.broadcast(x, 0)
    for f in range(0, x.shape[1], simd.get_lane_count(x)):
        difference = load_difference(x, i, origin_and_scale, centres, j, f, prefetch_address)
        total += difference * difference
    return simd.reduce_sum(total)


@inline
def _find_nearest_candidate(
    x: Array,
    i: int,
    origin_and_scale: Array,
    centres: Array,
    current_label: int,
    candidate_masks: Array,
    mask_index: int,
    prefetch_address: int,
) -> int:
    """Return the nearest of `current_label` and the candidates. Ties take the lower label."""
    best, min_distance = current_label, np.inf
    for j in range(len(centres)):
        if j == current_label or (
            candidate_masks[mask_index, j // WORD_BITS] >> np.uint64(j % WORD_BITS)
        ) & np.uint64(1):
            distance = compute_squared_distance(
                x, i, origin_and_scale, centres, j, prefetch_address
            )
            if distance < min_distance:
                best, min_distance = j, distance
    return best


@inline
def _accumulate_row(
    x: Array,
    i: int,
    origin_and_scale: Array,
    centres: Array,
    j: int,
    weight: float,
    partial_sums: Array,
    offset_sums: Array,
    cluster_totals: Array,
    prefetch_address: int,
) -> None:
    total = simd.broadcast(x, 0)
    for f in range(0, x.shape[1], simd.get_lane_count(x)):
        difference = load_difference(x, i, origin_and_scale, centres, j, f, prefetch_address)
        total += difference * difference
        store(partial_sums, j, f, load(partial_sums, j, f) + weight * difference)
    cluster_totals[j, WEIGHT_SUM] += weight
    cluster_totals[j, OBJECTIVE] += np.float64(weight) * simd.reduce_sum(total)
    cluster_totals[j, SAMPLE_COUNT] += np.sign(weight)
    cluster_totals[j, UNFLUSHED_COUNT] += 1
    if cluster_totals[j, UNFLUSHED_COUNT] == _FLUSH_ROWS:
        cluster_totals[j, UNFLUSHED_COUNT] = 0
        for f in range(x.shape[1]):
            offset_sums[j, f] += partial_sums[j, f]
            partial_sums[j, f] = 0


@inline
def _reassign_row(
    x: Array,
    i: int,
    position: int,
    row_state: tuple[Array, ...],
    model: tuple[Array, ...],
    prefetch_address: int,
) -> None:
    """Label row `i` of `x`, which is at `position` in the list of rows, and update the sums."""
    rows, candidate_masks, labels, old_labels, weights = row_state
    origin_and_scale, centres, partial_sums, offset_sums, cluster_totals = model
    sample_index, is_ambiguous = rows[position], np.uint64(0)
    for word_index in range(candidate_masks.shape[1]):
        is_ambiguous |= candidate_masks[position, word_index]
    if is_ambiguous:
        label = np.intp(labels[sample_index])
        labels[sample_index] = _find_nearest_candidate(
            x, i, origin_and_scale, centres, label, candidate_masks, position, prefetch_address
        )
    sample_weight = weights[sample_index] if len(weights) else x.dtype.type(1)
    if labels[sample_index] != old_labels[sample_index] and sample_weight > 0:
        for j, weight in (
            (labels[sample_index], sample_weight),
            (old_labels[sample_index], -sample_weight),
        ):
            if j >= 0:
                _accumulate_row(
                    x,
                    i,
                    origin_and_scale,
                    centres,
                    j,
                    weight,
                    partial_sums,
                    offset_sums,
                    cluster_totals,
                    prefetch_address,
                )


@kernel
def reassign_rows[T: np.floating](
    x: Array2D[T],
    conversion: Conversion,
    first_row: int,
    row_state: tuple[
        Array1D[np.int64], Array2D[np.uint64], Array1D[np.int16], Array1D[np.int16], Array1D[T]
    ],
    model: tuple[Array2D[T], Array2D[T], Array2D[T], Array2D[np.float64], Array2D[np.float64]],
) -> int:
    """Label the listed rows, and move each from its old cluster's sums to its new cluster's.

    `x` starts at row `first_row`. Returns how many of the listed rows it holds.
    """
    buffer = allocate_aligned(x.dtype, 1, x.shape[1])
    x, row_state, model = borrow_arrays((x, row_state, model))
    rows, address = row_state[0], np.intp(x.ctypes.data) - first_row * x.strides[0]
    for position, sample_index in enumerate(rows):
        if sample_index - first_row >= len(x):
            return position
        source, i = x, sample_index - first_row
        prefetch_address = address + rows[min(position + 1, len(rows) - 1)] * x.strides[0]
        if conversion[0] != UNENCODED:
            for offset in range(0, x.strides[0], simd.CACHE_LINE_BYTES):
                simd.prefetch_l2(prefetch_address + offset)
            widen_row(address + sample_index * x.strides[0], x.shape[1], conversion, buffer, 0)
            source, i, prefetch_address = buffer, np.intp(0), np.intp(buffer.ctypes.data)
        _reassign_row(source, i, position, row_state, model, prefetch_address)
    return len(rows)
