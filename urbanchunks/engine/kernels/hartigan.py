"""Kernels for the search: greedy seeding, swaps, and moves of single rows by Hartigan's rule."""

import numpy as np

from urbanchunks.engine.kernels import panels, simd
from urbanchunks.engine.kernels.jit import borrow_arrays, inline, kernel, subroutine
from urbanchunks.engine.kernels.membership import find_two_nearest
from urbanchunks.engine.kernels.panels import Array, load_partial
from urbanchunks.engine.kernels.reassignment import compute_squared_distance, load_difference
from urbanchunks.engine.kernels.signatures import Array1D, Array2D
from urbanchunks.engine.kernels.simd import load, store, where

# A row counts as its cluster's only member if at most this fraction of the weight would remain.
_MIN_REMAINING_FRACTION = 1e-9


@inline
def _compute_gain(squared_distances: Array, c: int, state: Array) -> float:
    total, lanes = simd.broadcast(squared_distances, 0), simd.get_lane_count(squared_distances)
    for i in range(0, squared_distances.shape[1], lanes):
        count = min(lanes, squared_distances.shape[1] - i)
        reduction = load_partial(state, 0, i, count) - load_partial(squared_distances, c, i, count)
        total += simd.maximum(reduction, 0) * load_partial(state, 1, i, count)
    return simd.reduce_sum(total)


@kernel
def select_greedy_candidates[T: np.floating](
    squared_distances: Array2D[T], state: Array2D[T], max_count: int
) -> Array:
    """Greedily select up to `max_count` candidates, each by its reduction of the objective.

    `squared_distances` is (candidates, rows). `state[0]` is each row's squared distance to its
    nearest centre, and is updated in place. `state[1]` is its weight.
    """
    gains = np.array(
        [_compute_gain(squared_distances, c, state) for c in range(len(squared_distances))]
    )
    selected = np.empty(max_count, np.int64)
    for count in range(max_count):
        best = -1
        # Lazy greedy: gains never increase, so a recomputed gain that is still largest is the best.
        while best != gains.argmax():
            best = int(gains.argmax())
            gains[best] = _compute_gain(squared_distances, best, state)
        if not gains[best] > 0:
            return selected[:count]
        selected[count], gains[best] = best, 0
        for i in range(squared_distances.shape[1]):
            state[0, i] = min(state[0, i], squared_distances[best, i])
    return selected


@kernel
def find_nearest_centres[T: np.floating](
    squared_distances: Array2D[T], neighbour_count: int
) -> Array:
    """Return each row's `neighbour_count` nearest centres, nearest first.

    `squared_distances` is (centres, rows).
    """
    k, n = squared_distances.shape
    nearest_labels = np.zeros((n, neighbour_count), np.int32)
    distances, worst = (
        np.full((n, neighbour_count), np.inf, squared_distances.dtype),
        np.full(n, np.inf, squared_distances.dtype),
    )
    for j in range(k):
        for i in range(n):
            if squared_distances[j, i] < worst[i]:
                position = neighbour_count - 1
                while position and squared_distances[j, i] < distances[i, position - 1]:
                    distances[i, position], nearest_labels[i, position] = (
                        distances[i, position - 1],
                        nearest_labels[i, position - 1],
                    )
                    position -= 1
                distances[i, position], nearest_labels[i, position] = squared_distances[j, i], j
                worst[i] = distances[i, neighbour_count - 1]
    return nearest_labels


@inline
def _update_mean(
    x: Array, i: int, origin_and_scale: Array, centres: Array, j: int, weight_fraction: float
) -> None:
    for f in range(0, x.shape[1], simd.get_lane_count(x)):
        store(
            centres,
            j,
            f,
            load(centres, j, f)
            + weight_fraction * load_difference(x, i, origin_and_scale, centres, j, f, 0),
        )


@kernel
def move_rows[T: np.floating](
    x: Array2D[T],
    rows: Array1D[np.int64],
    weights: Array1D[np.float64],
    origin_and_scale: Array2D[T],
    centres: Array2D[T],
    weight_sums: Array1D[np.float64],
    candidate_labels: Array2D[np.int32],
    labels: Array1D[np.int32],
    is_stale: Array1D[np.bool_],
    gains: Array1D[np.float64],
) -> None:
    """Move each of `rows` in turn to the best of its `candidate_labels`, by Hartigan's rule.

    `centres` remain the means of their rows. A row is skipped unless `is_stale` is set for one of
    its candidates. Half of each move's gain is added to the `gains` of each of its two clusters.
    """
    x, origin_and_scale, centres = borrow_arrays((x, origin_and_scale, centres))
    for position, i in enumerate(rows):
        current_label, weight, has_stale_candidate = labels[i], weights[i], False
        for j in candidate_labels[i]:
            has_stale_candidate |= is_stale[j]
        remaining_weight = weight_sums[current_label] - weight
        if (
            not has_stale_candidate
            or remaining_weight <= _MIN_REMAINING_FRACTION * weight_sums[current_label]
        ):
            continue
        prefetch_address = (
            np.intp(x.ctypes.data) + rows[min(position + 1, len(rows) - 1)] * x.strides[0]
        )
        stay_cost = (
            compute_squared_distance(
                x, i, origin_and_scale, centres, current_label, prefetch_address
            )
            * weight_sums[current_label]
            / remaining_weight
        )
        best, min_cost = current_label, stay_cost
        for j in candidate_labels[i]:
            if j != current_label:
                cost = (
                    compute_squared_distance(x, i, origin_and_scale, centres, j, prefetch_address)
                    * weight_sums[j]
                    / (weight_sums[j] + weight)
                )
                if cost < min_cost:
                    best, min_cost = j, cost
        if best != current_label:
            for j, change in ((current_label, -weight), (best, weight)):
                weight_sums[j] += change
                gains[j] += weight * (stay_cost - min_cost) / 2
                _update_mean(x, i, origin_and_scale, centres, j, change / weight_sums[j])
            labels[i] = best


@inline
def _try_move_row(
    x: Array,
    i: int,
    weight: float,
    origin_and_scale: Array,
    means: Array,
    weight_sums: Array,
    source_label: int,
    target_label: int,
) -> float:
    """Move row `i` to `target_label` if that lowers the objective, and return the gain."""
    remaining_weight, stay_cost, join_cost = weight_sums[source_label] - weight, 0.0, 0.0
    if remaining_weight <= _MIN_REMAINING_FRACTION * weight_sums[source_label]:
        return 0.0
    for f in range(x.shape[1]):
        value = (x[i, f] - origin_and_scale[0, f]) * origin_and_scale[1, f]
        source_offset, target_offset = (
            value - means[source_label, f],
            value - means[target_label, f],
        )
        stay_cost += source_offset * source_offset
        join_cost += target_offset * target_offset
    gain = weight * (
        stay_cost * weight_sums[source_label] / remaining_weight
        - join_cost * weight_sums[target_label] / (weight_sums[target_label] + weight)
    )
    if not gain > 0:
        return 0.0
    weight_sums[source_label], weight_sums[target_label] = (
        remaining_weight,
        weight_sums[target_label] + weight,
    )
    for j, weight_fraction in (
        (source_label, -weight / remaining_weight),
        (target_label, weight / weight_sums[target_label]),
    ):
        for f in range(x.shape[1]):
            means[j, f] += weight_fraction * (
                (x[i, f] - origin_and_scale[0, f]) * origin_and_scale[1, f] - means[j, f]
            )
    return gain


@subroutine
def _refresh_centre(
    j: int, means: Array, weight_sums: Array, mean_weight: float, centres: Array, factors: Array
) -> None:
    factors[j, 0] = weight_sums[j] / max(weight_sums[j] - mean_weight, mean_weight)
    factors[j, 1] = weight_sums[j] / (weight_sums[j] + mean_weight)
    for f in range(means.shape[1]):
        centres[j, f] = means[j, f]


@kernel
def run_hartigan[T: np.floating](
    x: Array2D[T],
    is_transposed: bool,
    weights: Array1D[np.float64],
    labels: Array2D[T],
    origin_and_scale: Array2D[T],
    means: Array2D[np.float64],
    weight_sums: Array1D[np.float64],
    objective: float,
    tol: float,
    max_iter: int,
    scratch: tuple[Array2D[T], Array2D[T], Array2D[T], Array2D[T]],
) -> tuple[float, int]:
    """Run Hartigan passes over all centres, until one gains at most `tol` times the objective.

    Returns the total gain and the number of passes. `labels` is (1, rows) in the dtype of `x`.
    `means` is (k, features) in float64, shifted and scaled by `origin_and_scale`.
    """
    x, weights, labels, origin_and_scale, means, weight_sums = borrow_arrays(
        (x, weights, labels, origin_and_scale, means, weight_sums)
    )
    centres, strip, squared, row = borrow_arrays(scratch)
    rows, lanes, total = x.T if is_transposed else x, simd.get_lane_count(x), 0.0
    mean_weight = 0.0
    for j in range(len(weight_sums)):
        mean_weight += weight_sums[j]
    mean_weight /= len(rows)
    # Each cluster's cost factors for a row of `mean_weight`: to stay, and to join.
    factors = np.empty((len(weight_sums), 2), x.dtype)
    for j in range(len(weight_sums)):
        _refresh_centre(j, means, weight_sums, mean_weight, centres, factors)
    for pass_count in range(1, max_iter + 1):
        pass_gain = 0.0
        for first in range(0, len(rows), lanes):
            count = min(lanes, len(rows) - first)
            panels.compute_panel_distances(
                x, is_transposed, (first, count), origin_and_scale, centres, strip, squared, 0, 0
            )
            current_labels = load_partial(labels, 0, first, count)
            for j in range(len(weight_sums)):
                factor = where(current_labels == j, simd.broadcast(x, factors[j, 0]), factors[j, 1])
                store(squared, j, 0, load(squared, j, 0) * factor)
            best = find_two_nearest(squared, 0, len(weight_sums))[0]
            if not simd.reduce_max(where(best == current_labels, simd.broadcast(x, 0), 1)) > 0:
                continue
            store(row, 0, 0, best)
            for i in range(first, first + count):
                source_label, target_label = int(labels[0, i]), int(row[0, i - first])
                if source_label == target_label:
                    continue
                gain = _try_move_row(
                    rows,
                    i,
                    weights[i],
                    origin_and_scale,
                    means,
                    weight_sums,
                    source_label,
                    target_label,
                )
                if gain > 0:
                    pass_gain, labels[0, i] = pass_gain + gain, target_label
                    _refresh_centre(source_label, means, weight_sums, mean_weight, centres, factors)
                    _refresh_centre(target_label, means, weight_sums, mean_weight, centres, factors)
        total += pass_gain
        if pass_gain <= tol * max(objective - total, 0):
            return total, pass_count
    return total, max_iter


@kernel
def compute_swap_gains[T: np.floating](
    squared_distances: Array2D[T],
    weights: Array1D[T],
    labels: Array1D[np.int32],
    nearest_squared_distances: Array1D[T],
    second_squared_distances: Array1D[T],
    k: int,
) -> Array:
    """Return (candidates, k): the immediate gain of replacing each centre by each candidate."""
    swap_gains, removal_costs = np.zeros((len(squared_distances), k)), np.zeros(k)
    for i in range(len(labels)):
        removal_costs[labels[i]] += weights[i] * (
            second_squared_distances[i] - nearest_squared_distances[i]
        )
    for c in range(len(squared_distances)):
        gain = 0.0
        for i in range(len(labels)):
            gain += weights[i] * max(nearest_squared_distances[i] - squared_distances[c, i], 0)
            recovered_cost = max(
                second_squared_distances[i]
                - max(squared_distances[c, i], nearest_squared_distances[i]),
                0,
            )
            swap_gains[c, np.uintp(labels[i])] += weights[i] * recovered_cost
        for j in range(k):
            swap_gains[c, j] += gain - removal_costs[j]
    return swap_gains
