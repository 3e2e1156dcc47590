"""The other implementations. Each takes data in memory."""

from typing import Any

import numpy as np

Array = np.ndarray
CentresAndIterations = tuple[Array, int]
SUBSAMPLE_STRIDE = 16  # as many rows as our own sample of a narrow matrix or a sketch


def import_estimator(name: str) -> Any:
    """Import one of the scikit-learn style peers."""
    if name == "intelex":
        from sklearnex.cluster import KMeans

        return KMeans
    import sklearn.cluster

    return sklearn.cluster.MiniBatchKMeans if name == "minibatch" else sklearn.cluster.KMeans


def draw_subsample(x: Array) -> Array:
    """Return a random 1/`SUBSAMPLE_STRIDE` of the rows of `x`."""
    count = len(x) // SUBSAMPLE_STRIDE
    return x[np.sort(np.random.default_rng(0).choice(len(x), count, replace=False))]


def fit_with_defaults(name: str, x: Array, k: int, seed: int) -> Array:
    """Fit at the peer's defaults, label every sample, and return the centres."""
    if name == "faiss":
        import faiss

        model = faiss.Kmeans(x.shape[1], k, seed=seed)
        model.train(x)
        model.assign(x)
        return model.centroids
    model = import_estimator(name)(k, random_state=seed)
    if name == "subsample":
        model.fit(draw_subsample(x)).predict(x)
    else:
        model.fit(x)
    return model.cluster_centers_


def run_lloyd(name: str, x: Any, start: Array, iterations: int) -> CentresAndIterations:
    """Run Lloyd's iterations from `start`. dask-ml takes a dask array."""
    k, start = len(start), start.astype(x.dtype)
    if name == "faiss":
        import faiss

        model = faiss.Kmeans(x.shape[1], k, niter=iterations, max_points_per_centroid=len(x))
        model.train(x, init_centroids=start)
        return model.centroids, len(model.obj)
    if name == "dask-ml":
        from dask_ml.cluster import KMeans

        model = KMeans(k, init=start, max_iter=iterations, tol=0).fit(x)
    else:
        model = import_estimator(name)(
            k, init=start, n_init=1, max_iter=iterations, tol=0, copy_x=False
        )
        model.fit(x)
    return model.cluster_centers_, model.n_iter_


def run_skfuzzy_fcm(x: Array, k: int, m: float, iterations: int) -> CentresAndIterations:
    """Run scikit-fuzzy's iterations, from its own random memberships."""
    from skfuzzy.cluster import cmeans

    centres, *_, iteration_count, _ = cmeans(x.T, k, m, error=0, maxiter=iterations, seed=0)
    return centres, iteration_count


def run_numpy_fcm(x: Array, start: Array, m: float, iterations: int) -> CentresAndIterations:
    """Run FCM as matrix products on cache-sized blocks, a thread for each core."""
    from concurrent.futures import ThreadPoolExecutor

    from dask.system import CPU_COUNT
    from threadpoolctl import threadpool_limits

    rows = max(512, min(2**19 // x.shape[1], 2**17 // len(start)))
    norms = np.einsum("ij,ij->i", x, x)

    def sum_block(offset: int) -> Array:
        block = x[offset : offset + rows]
        u = (-2 * centres) @ block.T
        u += norms[offset : offset + rows]
        u += (centres**2).sum(axis=1)[:, None]
        np.maximum(u, 1e-12, out=u)
        np.reciprocal(u, out=u) if m == 2 else np.power(u, -1 / (m - 1), out=u)
        u /= u.sum(axis=0)
        u **= m
        return np.column_stack([u @ block, u.sum(axis=1)]).astype(float)

    centres = start.astype(x.dtype)
    with threadpool_limits(1), ThreadPoolExecutor(CPU_COUNT) as pool:
        for _ in range(iterations):
            sums = sum(pool.map(sum_block, range(0, len(x), rows)))
            centres = (sums[:, :-1] / sums[:, -1:]).astype(x.dtype)
    return centres, iterations


def compute_objectives(x: Array, fits: list[Array], m: float = 1.0) -> list[float]:
    """Recompute the objective of each set of centres in float64, independently of urbanchunks."""
    origin, totals = np.mean(fits[0], axis=0), np.zeros(len(fits))
    centres, ends = np.concatenate(fits) - origin, np.cumsum([len(fit) for fit in fits])[:-1]
    centre_norms, rows = (centres**2).sum(axis=1)[:, None], max(512, 2**18 // len(centres))
    for offset in range(0, len(x), rows):
        block = x[offset : offset + rows] - origin
        norms, products = (
            np.einsum("ij,ij->i", block, block),
            (-2 * centres) @ block.T + centre_norms,
        )
        for fit_index, part in enumerate(np.split(products, ends)):
            nearest = np.maximum(part.min(axis=0) + norms, 1e-300)
            if m > 1:
                ratios = nearest / np.maximum(part + norms, 1e-300)
                nearest *= (ratios ** (1 / (m - 1))).sum(axis=0) ** (1 - m)
            totals[fit_index] += np.nansum(nearest)
    return totals.tolist()
