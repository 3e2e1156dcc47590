"""The E step of Gaussians with full covariances, for rows in which NaN marks a missing value.

With the precision matrix P, the missing features M have the conditional covariance inv(P[M, M]).
So each row factorises a matrix only as large as its count of missing values.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from urbanchunks.engine.kernels.jit import borrow_arrays, inline, kernel
from urbanchunks.engine.kernels.signatures import Array1D, Array2D


class _Gaussian(NamedTuple):
    mean: np.ndarray
    precision_cholesky: np.ndarray
    precision: np.ndarray


class _Scratch(NamedTuple):
    offset: np.ndarray  # (d,)
    missing: np.ndarray  # (d,), starting with the indices of the missing features
    covariance: np.ndarray  # (d, d), starting with their conditional covariance
    gradient: np.ndarray  # (d,)


@inline
def _invert_block(precision: np.ndarray, missing: np.ndarray, m: int, block: np.ndarray) -> float:
    """Invert the first `m` `missing` rows and columns into `block`. Return its log determinant."""
    for a in range(m):
        for b in range(m):
            block[a, b] = precision[missing[a], missing[b]]
    log_determinant = 0.0
    for p in range(m):  # Gauss-Jordan elimination, which needs no pivoting if positive definite
        inverse = 1 / block[p, p]
        log_determinant += math.log(inverse)
        block[p, p] = 1
        for b in range(m):
            block[p, b] *= inverse
        for a in range(m):
            if a != p:
                multiple, block[a, p] = block[a, p], 0
                for b in range(m):
                    block[a, b] -= multiple * block[p, b]
    return log_determinant


@inline
def _complete_offset(row: np.ndarray, gaussian: _Gaussian, scratch: _Scratch) -> tuple[int, float]:
    """Set `scratch.offset` to the expected `row` - mean, and fill `missing` and `covariance`.

    Returns the count of missing values, and the log determinant of their covariance.
    """
    offset, missing, m = scratch.offset, scratch.missing, 0
    for f in range(len(row)):
        is_missing = math.isnan(row[f])
        offset[f] = 0.0 if is_missing else row[f] - gaussian.mean[f]
        missing[np.uintp(m)] = f
        m += is_missing
    log_determinant = _invert_block(gaussian.precision, missing, m, scratch.covariance)
    for a in range(m):
        gradient = 0.0
        for f in range(len(row)):
            gradient += gaussian.precision[missing[a], f] * offset[f]
        scratch.gradient[a] = gradient
    for a in range(m):
        for b in range(m):
            offset[missing[a]] -= scratch.covariance[a, b] * scratch.gradient[b]
    return m, log_determinant


@kernel
def _compute_deviances(
    rows: Array2D[np.float64], gaussian: _Gaussian, scratch: _Scratch, out: Array1D[np.float64]
) -> None:
    rows, gaussian, scratch = borrow_arrays((rows, gaussian, scratch))
    for i in range(len(rows)):
        deviance = -_complete_offset(rows[i], gaussian, scratch)[1]
        for a in range(rows.shape[1]):
            whitened = 0.0
            for b in range(a + 1):
                whitened += gaussian.precision_cholesky[a, b] * scratch.offset[b]
            deviance += whitened * whitened
        out[i] = deviance


@kernel
def _add_moments(
    rows: Array2D[np.float64],
    weights: Array1D[np.float64],
    gaussian: _Gaussian,
    scratch: _Scratch,
    offsets: Array1D[np.float64],
    products: Array2D[np.float64],
) -> None:
    rows, gaussian, scratch = borrow_arrays((rows, gaussian, scratch))
    for i in range(len(rows)):
        if weights[i] > 0:
            m, _ = _complete_offset(rows[i], gaussian, scratch)
            for a in range(rows.shape[1]):
                weighted = weights[i] * scratch.offset[a]
                offsets[a] += weighted
                for b in range(rows.shape[1]):
                    products[a, b] += weighted * scratch.offset[b]
            for a in range(m):
                for b in range(m):
                    term = weights[i] * scratch.covariance[a, b]
                    products[scratch.missing[a], scratch.missing[b]] += term


def _iter_components(
    means: np.ndarray, precision_cholesky: np.ndarray
) -> Iterator[tuple[_Gaussian, _Scratch]]:
    d = means.shape[1]
    scratch = _Scratch(np.empty(d), np.empty(d, np.uintp), np.empty((d, d)), np.empty(d))
    for mean, factor in zip(means, precision_cholesky, strict=True):
        precision = np.einsum("fa,fb->ab", factor, factor, order="C")
        yield _Gaussian(mean.copy(), factor.copy(), precision), scratch


def compute_marginal_deviances(
    rows: np.ndarray, means: np.ndarray, precision_cholesky: np.ndarray
) -> np.ndarray:
    """Return (n, k) squared Mahalanobis distances plus log determinants, in observed features."""
    deviances = np.empty((len(means), len(rows)))
    for j, arguments in enumerate(_iter_components(means, precision_cholesky)):
        _compute_deviances(rows, *arguments, deviances[j])
    return np.asarray(deviances.T - 2 * np.log(np.einsum("kff->kf", precision_cholesky)).sum(1))


def sum_expected_moments(
    rows: np.ndarray, means: np.ndarray, precision_cholesky: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the expected sums of x - mean, and of its outer products, for (n, k) `weights`."""
    offsets, products = np.zeros(means.shape), np.zeros(precision_cholesky.shape)
    for j, arguments in enumerate(_iter_components(means, precision_cholesky)):
        _add_moments(rows, weights[:, j].copy(), *arguments, offsets[j], products[j])
    return offsets, products
