"""Gaussian mixtures beside scikit-learn's, and cosine K-Means beside faiss's spherical mode."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import urbanchunks
from bench.data import BenchmarkInputs
from bench.timing import format_speedup, print_table, time_call


def generate_gaussians(
    rows: int, features: int, k: int, spread: float, seed: int = 0
) -> np.ndarray:
    """Return synthetic, shuffled rows from k tilted Gaussians whose means have this spread."""
    rng = np.random.default_rng(seed)
    groups = rng.choice(k, rows, p=rng.dirichlet([5] * k))
    x = rng.standard_normal((rows, features))
    for group in range(k):
        mixing_matrix = (
            np.eye(features) + rng.normal(size=(features, features)) * 0.5 / features**0.5
        )
        x[groups == group] = x[groups == group] @ mixing_matrix + rng.normal(size=features) * spread
    return x


def build_mixture_row(x: np.ndarray, k: int) -> list[Any]:
    """Time both default fits, and score both mixtures with scikit-learn."""
    from sklearn.mixture import GaussianMixture

    urbanchunks.GaussianMixture(k, random_state=0).fit(x[:100_000])
    measured = time_call(urbanchunks.GaussianMixture(k, random_state=0).fit, x, repeats=3)
    peer_measured = time_call(GaussianMixture(k, random_state=0).fit, x)
    scorer, peer_score = peer_measured.value, peer_measured.value.score(x)
    scorer.means_, scorer.weights_ = measured.value.means_, measured.value.weights_
    scorer.precisions_cholesky_ = np.linalg.cholesky(measured.value.precisions_)
    scores = f"{scorer.score(x):.5f}", f"{peer_score:.5f}"
    return [
        measured.seconds,
        peer_measured.seconds,
        format_speedup(peer_measured.seconds, measured.seconds),
        *scores,
    ]


def build_cosine_row(x: np.ndarray, k: int) -> list[Any]:
    """Time both default fits with labels, from rows of any length, and recompute the objectives."""
    import faiss

    def fit_spherical() -> np.ndarray:
        unit = x.copy()
        faiss.normalize_L2(unit)
        model = faiss.Kmeans(x.shape[1], k, spherical=True, seed=0)
        model.train(unit)
        model.assign(unit)
        return np.asarray(model.centroids)

    model = urbanchunks.KMeans(k, metric="cosine", random_state=0)
    measured, peer_measured = (
        time_call(model.fit, x, repeats=3),
        time_call(fit_spherical, repeats=3),
    )
    lengths = np.linalg.norm(x, axis=1)
    cosines = [
        f"{((x @ centres.astype(x.dtype).T).max(axis=1) / lengths).mean(dtype=float):.5f}"
        for centres in (model.cluster_centers_, peer_measured.value)
    ]
    return [
        measured.seconds,
        peer_measured.seconds,
        format_speedup(peer_measured.seconds, measured.seconds),
        *cosines,
    ]


def run_benchmarks(inputs: BenchmarkInputs) -> None:
    """Print both tables."""
    rows = 200_000 if inputs.quick else 2_000_000

    def iter_mixture_rows() -> Iterator[list[Any]]:
        for name, spread in (("Apart", 8), ("Overlapping", 2)):
            yield [name, *build_mixture_row(generate_gaussians(rows, 5, 10, spread), 10)]

    header = "Ours, s | Theirs, s | Ratio | Our {0} | Their {0}"
    title = f"Mixtures against scikit-learn, {rows:,} x 5, k = 10"
    print_table(title, "Groups | " + header.format("log-likelihood"), iter_mixture_rows())
    x = generate_gaussians(rows // 4, 128, 40, 0.5).astype("f4")
    title = f"Cosine K-Means against faiss, {len(x):,} x 128"
    print_table(
        title,
        "k | " + header.format("mean cosine"),
        ([k, *build_cosine_row(x, k)] for k in inputs.ks),
    )
