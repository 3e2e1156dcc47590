"""Kernels that find the ground under a surface. NaN is missing."""

import numpy as np

from urbanchunks.engine.kernels.jit import inline, kernel, subroutine
from urbanchunks.engine.kernels.signatures import Array1D, Array2D, Array3D

# One level neighbour is not enough, or the ground region would grow onto flat roofs.
_MIN_GROUND_VOTES = np.float32(2)
PLANE_RADIUS = 3  # of the window to which a plane is fitted
_PLANE_WEIGHTS = np.exp(-0.5 * np.arange(-PLANE_RADIUS, PLANE_RADIUS + 1) ** 2)
_SLOPE_PENALTY = 0.01  # makes a plane level across seeds that are collinear


@kernel
def compute_block_minima(
    cells: Array2D[np.float32], block_rows: int, block_columns: int, out: Array2D[np.float32]
) -> None:
    """Set `out` to the minimum of each block of `block_rows` x `block_columns` cells."""
    minima = np.empty(cells.shape[1], np.float32)
    for i in range(out.shape[0]):
        for j in range(len(minima)):
            minima[j] = np.inf
        for row in range(i * block_rows, (i + 1) * block_rows):
            for j in range(len(minima)):
                minima[j] = cells[row, j] if cells[row, j] < minima[j] else minima[j]
        for j in range(out.shape[1]):
            value = minima[np.uintp(j * block_columns)]
            for column in range(j * block_columns + 1, (j + 1) * block_columns):
                value = min(value, minima[np.uintp(column)])
            out[i, j] = value if value < np.inf else np.nan


@kernel
def compute_block_means(
    cells: Array2D[np.float32], block_rows: int, block_columns: int, out: Array2D[np.float32]
) -> None:
    """Set `out` to the mean of each block of `block_rows` x `block_columns` cells."""
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            total, count = 0.0, 0.0
            for row in range(i * block_rows, (i + 1) * block_rows):
                for column in range(j * block_columns, (j + 1) * block_columns):
                    value = cells[np.uintp(row), np.uintp(column)]
                    total += 0.0 if np.isnan(value) else value
                    count += not np.isnan(value)
            out[i, j] = total / count


@inline
def _compute_shifted_maximum(
    flat: np.ndarray, near_offset: int, far_offset: int, out: np.ndarray
) -> None:
    for i in range(len(flat) - far_offset):
        a, b, c = flat[np.uintp(i)], flat[np.uintp(i + near_offset)], flat[np.uintp(i + far_offset)]
        a = a if a > b else b
        out[np.uintp(i)] = a if a > c else c


@subroutine
def _dilate(
    flat: np.ndarray, scratch: np.ndarray, radius: int, width: int
) -> tuple[np.ndarray, ...]:
    """Compute the maximum of the square of side 2 * `radius` + 1 with each cell at its top left.

    Each pass up to triples the window along one axis. Returns the result and the spare buffer.
    """
    for step in (1, width):
        span = 1
        while span <= 2 * radius:
            growth = min(2 * span, 2 * radius + 1 - span)
            _compute_shifted_maximum(flat, growth // 2 * step, growth * step, scratch)
            flat, scratch, span = scratch, flat, span + growth
    return flat, scratch


@kernel
def open_progressively(
    heights: Array1D[np.float32],
    width: int,
    radii: Array1D[np.int64],
    height_thresholds: Array1D[np.float32],
    excess: Array1D[np.float32],
) -> None:
    """Open the flattened `heights` with a square window for each of the increasing `radii`.

    Raises `excess` to the most by which any one step lowers a cell beyond its entry in
    `height_thresholds`. That is valid only at least twice the largest radius from the edges.
    """
    missing, buffers = np.empty(len(heights), np.bool_), np.empty((4, len(heights)), np.float32)
    last, depths, scratch, opened = buffers[0], buffers[1], buffers[2], buffers[3]
    for i in range(len(last)):  # np.where would double the compile time
        last[i], missing[i], scratch[i], opened[i] = heights[i], np.isnan(heights[i]), 0, 0
        depths[i] = np.float32(-np.inf) if missing[i] else -last[i]  # so that eroding is dilating
    for radius_index, radius in enumerate(radii):
        depths, scratch = _dilate(
            depths, scratch, radius - (radii[radius_index - 1] if radius_index else 0), width
        )
        # Each dilation moves the values north-west, by its radius.
        corner, drop = radius * (width + 1), height_thresholds[radius_index]
        for i in range(len(last) - corner):
            depth = depths[np.uintp(i)]
            opened[np.uintp(i)] = np.float32(-np.inf) if missing[np.uintp(i + corner)] else -depth
        opened, scratch = _dilate(opened, scratch, radius, width)
        for i in range(len(last) - 2 * corner):
            index, value = np.uintp(i + 2 * corner), opened[np.uintp(i)]
            step_excess = last[index] - value - drop
            excess[index] = step_excess if step_excess > excess[index] else excess[index]
            last[index] = value


@inline
def _count_ground_votes(
    z: np.ndarray, object_mask: np.ndarray, i: int, step: int, limits: tuple[float, ...]
) -> np.float32:
    """Return 2 if cell `i` continues the slope of the ground `step` away, 1 if level with it."""
    height, near = z[np.uintp(i)], z[np.uintp(i + step)]
    rise, before, after = (
        height - near,
        near - z[np.uintp(i + 2 * step)],
        z[np.uintp(i - step)] - height,
    )
    level, bend = limits
    votes = np.float32(1) if abs(rise) < level else np.float32(0)
    votes = np.float32(2) if (abs(rise - before) < bend) & (abs(rise - after) < bend) else votes
    return np.float32(0) if object_mask[np.uintp(i + step)] else votes


@inline
def _is_ground_continuation(
    z: np.ndarray, object_mask: np.ndarray, i: int, width: int, limits: tuple[float, ...]
) -> bool:
    votes = _count_ground_votes(z, object_mask, i, 1, limits) + _count_ground_votes(
        z, object_mask, i, -1, limits
    )
    votes += _count_ground_votes(z, object_mask, i, width - 1, limits) + _count_ground_votes(
        z, object_mask, i, 1 - width, limits
    )
    votes += _count_ground_votes(z, object_mask, i, width, limits) + _count_ground_votes(
        z, object_mask, i, -width, limits
    )
    votes += _count_ground_votes(z, object_mask, i, width + 1, limits) + _count_ground_votes(
        z, object_mask, i, -width - 1, limits
    )
    return object_mask[np.uintp(i)] & (votes >= _MIN_GROUND_VOTES)


@kernel
def grow_ground(
    tolerances: Array1D[np.float32],
    z: Array1D[np.float32],
    width: int,
    marked: Array1D[np.bool_],
    iteration_count: int,
) -> None:
    """Clear `marked` where the ground continues smoothly into it, one cell per iteration.

    `tolerances` are the largest level rise, and the largest change of rise along a slope.
    """
    limits, margin = (tolerances[0], tolerances[1]), 2 * width + 2
    joining = np.zeros(len(z), np.bool_)
    for i in range(margin, len(z) - margin):
        joining[np.uintp(i)] = _is_ground_continuation(z, marked, i, width, limits)
    queue, start, end = np.empty(len(z), np.int32), 0, 0
    for i in range(len(z)):
        queue[end] = i
        end += joining[i]
    for _ in range(iteration_count):
        front, start = queue[start:end], end
        for i in front:
            marked[i] = False
        for i in front:
            for step in (1, -1, width - 1, width, width + 1, 1 - width, -width, -width - 1):
                index = i + step
                is_pending = (
                    margin <= index < len(z) - margin and marked[index] and not joining[index]
                )
                if is_pending and _is_ground_continuation(z, marked, index, width, limits):
                    joining[index], queue[end] = True, index
                    end += 1


@kernel
def select_block_minima(keys: Array2D[np.float32], side: int, out: Array2D[np.int64]) -> None:
    """Set `out` to the flat index of each square block's minimum, or its first cell if none."""
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            minimum, index = np.float32(np.inf), (i * keys.shape[1] + j) * side
            for row in range(i * side, (i + 1) * side):
                for column in range(j * side, (j + 1) * side):
                    key = keys[np.uintp(row), np.uintp(column)]
                    index = row * keys.shape[1] + column if key < minimum else index
                    minimum = key if key < minimum else minimum
            out[i, j] = index


@kernel
def fit_local_planes(seeds: Array3D[np.float32], out: Array3D[np.float32]) -> None:
    """Fit a plane to the seeds around each cell, by Gaussian-weighted least squares.

    `seeds` holds each cell's height, and its row and column offsets from the cell's centre. `out`
    receives the height at the centre, and the slopes per row and per column. Its margin of
    `PLANE_RADIUS` is not written.
    """
    # The weights are separable, so the moments are summed along rows and then along columns. The
    # names are those of the moments: `xz` is the weighted sum of column offset times height.
    row_sums = np.empty((seeds.shape[1], seeds.shape[2], 9))
    for i in range(seeds.shape[1]):
        for j in range(PLANE_RADIUS, seeds.shape[2] - PLANE_RADIUS):
            n = y = x = z = yy = xx = yx = yz = xz = 0.0
            for tap in range(2 * PLANE_RADIUS + 1):
                column = np.uintp(j + tap - PLANE_RADIUS)
                height, dy = seeds[0, i, column], seeds[1, i, column]
                if np.isnan(height):
                    continue
                w, dx = _PLANE_WEIGHTS[tap], seeds[2, i, column] + (tap - PLANE_RADIUS)
                wy, wx = w * dy, w * dx
                n, y, x, z = n + w, y + wy, x + wx, z + w * height
                yy, xx, yx = yy + wy * dy, xx + wx * dx, yx + wy * dx
                yz, xz = yz + wy * height, xz + wx * height
            for index, moment in enumerate((n, y, x, z, yy, xx, yx, yz, xz)):
                row_sums[i, j, np.uintp(index)] = moment
    for i in range(PLANE_RADIUS, seeds.shape[1] - PLANE_RADIUS):
        for j in range(PLANE_RADIUS, seeds.shape[2] - PLANE_RADIUS):
            n = y = x = z = yy = xx = yx = yz = xz = 0.0
            for tap in range(2 * PLANE_RADIUS + 1):
                w, shift = _PLANE_WEIGHTS[tap], tap - PLANE_RADIUS
                sums = row_sums[np.uintp(i + shift), np.uintp(j)]
                wn, wy, wx, wz = w * sums[0], w * sums[1], w * sums[2], w * sums[3]
                n, y, x, z = n + wn, y + (wy + shift * wn), x + wx, z + wz
                yy, xx = yy + (w * sums[4] + shift * (2 * wy + shift * wn)), xx + w * sums[5]
                yx, yz = yx + (w * sums[6] + shift * wx), yz + (w * sums[7] + shift * wz)
                xz += w * sums[8]
            y, x, z = y / n, x / n, z / n
            yy, xx = yy / n - y * y + _SLOPE_PENALTY, xx / n - x * x + _SLOPE_PENALTY
            yx, yz, xz = yx / n - y * x, yz / n - y * z, xz / n - x * z
            row_slope = (yz * xx - xz * yx) / (yy * xx - yx * yx)
            column_slope = (xz - row_slope * yx) / xx
            out[0, i, j] = z - row_slope * y - column_slope * x
            out[1, i, j], out[2, i, j] = row_slope, column_slope


@kernel
def interpolate_along_lines(
    distances: Array3D[np.uint8],
    steps: Array1D[np.int64],
    radius: int,
    extrapolate: bool,
    heights: Array1D[np.float32],
) -> None:
    """Fill the missing `heights` by linear interpolation between seeds on opposite sides.

    That is exact on any plane. `distances` is (line, side, cell): the number of `steps` to the
    first seed, which must be under `radius`. With `extrapolate`, a cell with no such pair uses its
    one-sided seeds.
    """
    for i in range(len(heights)):
        if not distances[0, 0, i]:
            continue
        two_sided = two_sided_weight = one_sided = one_sided_weight = 0.0
        for line in range(len(steps)):
            a, b = np.int64(distances[line, 0, i]), np.int64(distances[line, 1, i])
            step, length = steps[line], 1 if line < 2 else 2  # squared
            if a < radius and b < radius:
                first, second = heights[np.uintp(i + a * step)], heights[np.uintp(i - b * step)]
                weight = 1 / (a * b * length * (a + b))
                two_sided += (first * b + second * a) * weight
                two_sided_weight += (a + b) * weight
            elif a < radius or b < radius:
                offset = a if a < b else -b
                weight = 1 / (offset * offset * length)
                one_sided += heights[np.uintp(i + offset * step)] * weight
                one_sided_weight += weight
        if two_sided_weight:
            heights[i] = two_sided / two_sided_weight
        elif extrapolate:
            heights[i] = one_sided / one_sided_weight


@inline
def _interpolate_linear(value: float, neighbour_value: float, fraction: float) -> float:
    return value if np.isnan(neighbour_value) else value + fraction * (neighbour_value - value)


@inline
def _locate_cell(cell: int, cells: int) -> tuple[int, int, np.float32]:
    """Return a cell's block, the nearer adjacent block, and that block's interpolation weight."""
    block, offset = cell // cells + 1, (cell % cells + 0.5) / cells - 0.5
    return block, block - 1 if offset < 0 else block + 1, np.float32(abs(offset))


@kernel
def upsample_bilinear_minimum(
    blocks: Array2D[np.float32],
    block_shape: tuple[int, int],
    first_cell_offset: tuple[int, int],
    lowest: Array2D[np.float32],
) -> None:
    """Set `lowest` to its minimum with the bilinear surface through the block centres.

    `blocks` has a halo of one, and `first_cell_offset` is the first cell's offset in its block.
    """
    interpolated_rows = np.empty((len(blocks), lowest.shape[1]), np.float32)
    column_weights = [
        _locate_cell(first_cell_offset[1] + j, block_shape[1]) for j in range(lowest.shape[1])
    ]
    for i in range(len(blocks)):
        for j, (nearest_column, side, fraction) in enumerate(column_weights):
            interpolated_rows[i, j] = _interpolate_linear(
                blocks[i, np.uintp(nearest_column)], blocks[i, np.uintp(side)], fraction
            )
    for i in range(len(lowest)):
        nearest_column, side, fraction = _locate_cell(first_cell_offset[0] + i, block_shape[0])
        for j in range(lowest.shape[1]):
            ground = _interpolate_linear(
                interpolated_rows[nearest_column, j], interpolated_rows[side, j], fraction
            )
            lowest[i, j] = ground if ground < lowest[i, j] else lowest[i, j]
