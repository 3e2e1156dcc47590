"""The ways in which the fused kernel adds a panel's samples to their clusters' sums."""

import numpy as np

from urbanchunks.engine.kernels import panels, simd, stacks
from urbanchunks.engine.kernels.assignment_layout import AssignmentScratch
from urbanchunks.engine.kernels.jit import inline, subroutine
from urbanchunks.engine.kernels.panels import Array, Span, Vec
from urbanchunks.engine.kernels.simd import load, store, where


@subroutine
def flush_sums(partial_sums: Array, out: Array, register_lanes: int) -> None:
    """Add `partial_sums` to the float64 `out` and reset them, summing `register_lanes` lanes."""
    for j in range(partial_sums.shape[0]):
        if register_lanes == 1:
            for f in range(partial_sums.shape[1]):
                out[j, f] += partial_sums[j, f]
        else:
            for f in range(partial_sums.shape[1]):
                out[j, np.uintp(f) // np.uintp(register_lanes)] += partial_sums[j, f]
        for f in range(partial_sums.shape[1]):
            partial_sums[j, f] = 0


@inline
def accumulate_by_column(
    n_features: int, is_fuzzy: bool, label: Vec, weight: Vec, scratch: AssignmentScratch
) -> None:
    for j in range(scratch.sums.shape[0]):
        if is_fuzzy:
            w = load(scratch.memberships, j, 0) * load(scratch.squared_distances, j, 0) * weight
        else:
            w = where(label == j, weight, 0)
        panels.accumulate_columns(scratch.strip, n_features, scratch.centres, j, w, scratch.sums)


@inline
def accumulate_by_membership(
    x: Array,
    is_transposed: bool,
    span: Span,
    stack_height: int | None,
    weight: Vec,
    scratch: AssignmentScratch,
    cluster_totals: Array,
    prefetch_address: int,
    prefetch_stride: int,
) -> None:
    memberships = scratch.memberships[: cluster_totals.shape[1]]
    for j in range(len(memberships)):
        w = load(memberships, j, 0) * load(scratch.squared_distances, j, 0) * weight
        store(memberships, j, 0, w)
        cluster_totals[0, j] += simd.reduce_sum(w)
    if stack_height is not None:
        stacks.accumulate_fuzzy_rows(scratch.stack, memberships, scratch.sums)
    else:
        panels.accumulate_fuzzy_rows(
            x,
            is_transposed,
            span,
            scratch.origin_and_scale,
            scratch.strip,
            memberships,
            scratch.sums,
            prefetch_address,
            prefetch_stride,
        )


@inline
def accumulate_by_label(
    x: Array,
    is_transposed: bool,
    span: Span,
    stack_height: int | None,
    weight: Vec,
    min_squared_distance: Vec,
    scratch: AssignmentScratch,
    cluster_totals: Array,
    prefetch_address: int,
    prefetch_stride: int,
) -> None:
    linked_lists, row, centres = scratch.linked_lists, scratch.lane_buffer, scratch.centres
    for j in range(cluster_totals.shape[1]):
        linked_lists[0, j] = -1
    store(row, 0, 0, weight)
    store(row, 1, 0, weight * simd.sqrt(min_squared_distance))
    for i in range(span[1]):
        if row[0, i] > 0:
            label = np.uintp(linked_lists[2, i])
            linked_lists[1, i], linked_lists[0, label] = linked_lists[0, label], i
            cluster_totals[0, label] += row[0, i]
            cluster_totals[1, label] += row[1, i]
    if stack_height is not None:
        for i in range(span[1]):
            if row[0, i] > 0:
                stacks.accumulate_row(
                    scratch.stack,
                    i,
                    centres,
                    linked_lists[2, i],
                    row[0, i],
                    scratch.sums,
                    scratch.squared_sums,
                )
    else:
        panels.accumulate_labelled_rows(
            x,
            is_transposed,
            span,
            scratch.origin_and_scale,
            centres,
            scratch.strip,
            linked_lists,
            row,
            scratch.sums,
            scratch.squared_sums,
            prefetch_address,
            prefetch_stride,
        )
