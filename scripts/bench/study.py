"""Each method's clusters against the classes that the surveys' producers gave their points."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import laspy
import numpy as np
from sklearn.metrics import adjusted_mutual_info_score
from sklearn.metrics.cluster import contingency_matrix

import urbanchunks
from bench.data import BenchmarkInputs
from bench.timing import print_table

ESTIMATORS = ("KMeans", "FuzzyCMeans", "MiniBatchFuzzyCMeans", "GaussianMixture")
SEEDS = range(3)
# The cell size in metres, and the classes of trees. The Dutch surveys leave them in class 1.
SITES = {
    "montpellier": (1, (4, 5)),
    "delft": (1, (1,)),
    "amsterdam": (1, (1,)),
    "breton-town": (3, (4, 5)),
    "seville": (2, (4, 5)),
}
GROUND, BUILDING, NOISE = 2, 6, (7, 12, 18, 65, 66)


def prepare_site(clouds: Path, work_directory: Path, site: str) -> tuple[Any, np.ndarray]:
    """Return a site's terrain features, made without its classes, and each cell's true class."""
    (cell_m, trees), directory, points = SITES[site], work_directory / site, []
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    for path in sorted((clouds / site).glob("*.laz")):
        cloud = laspy.read(path)
        cloud.points = cloud.points[~np.isin(cloud.classification, NOISE)]
        points.append(np.column_stack([cloud.x, cloud.y, cloud.z, cloud.classification]))
        cloud.classification[:] = 1
        cloud.write(directory / f"{path.stem}.las")
    store = urbanchunks.ingest(
        sorted(directory.iterdir()), directory / "site.zarr", resolution=cell_m
    )
    dataset = urbanchunks.open_store(store, scaled=True)
    all_points = np.concatenate(points)
    x, y, _, classes = all_points[np.argsort(all_points[:, 2], kind="stable")].T
    columns, rows = ((axis + 1e-6).astype(int) for axis in ~dataset.rio.transform() @ (x, y))
    top = np.zeros(dataset.elevation.shape)
    top[rows, columns] = classes  # the highest point comes last
    return dataset, np.select([top == GROUND, top == BUILDING, np.isin(top, trees)], [0, 1, 2], -1)


def compute_scores(dataset: Any, truth: np.ndarray, k: int) -> np.ndarray:
    """Return each method's purity and adjusted mutual information, as means over the seeds."""
    metrics = np.empty((len(ESTIMATORS), len(SEEDS), 2))
    for estimator_index, seed in np.ndindex(metrics.shape[:2]):
        model = getattr(urbanchunks, ESTIMATORS[estimator_index])(k, random_state=seed)
        labels = model.fit(dataset).labels_.values
        is_labelled = (truth >= 0) & (labels >= 0)
        pair = truth[is_labelled], labels[is_labelled]
        purity = contingency_matrix(*pair).max(axis=0).sum() / is_labelled.sum()
        metrics[estimator_index, seed] = purity, adjusted_mutual_info_score(*pair)
    return metrics.mean(axis=1)


def report_study(clouds: Path, work_directory: Path) -> None:
    """Print a table for each k."""
    sites = {site: prepare_site(clouds, work_directory, site) for site in SITES}

    def iter_rows(k: int) -> Iterator[list[str]]:
        metrics = {site: compute_scores(*data, k) for site, data in sites.items()}
        metrics["mean"] = np.mean(list(metrics.values()), axis=0)
        for site, pairs in metrics.items():
            yield [
                site,
                *(
                    f"{purity:.1%} / {mutual_information:.2f}"
                    for purity, mutual_information in pairs
                ),
            ]

    for k in (3, 5, 10):
        title = f"Purity / adjusted mutual information, k = {k}"
        print_table(title, " | ".join(["Site", *ESTIMATORS]), iter_rows(k))


def run_benchmarks(inputs: BenchmarkInputs) -> None:
    """Run the study, if the surveys are available."""
    if real_directory := os.environ.get("URBANCHUNKS_REAL_DATA"):
        report_study(Path(real_directory, "clouds"), inputs.directory / "study")
    else:
        print("\nThe study needs the surveys in URBANCHUNKS_REAL_DATA.")
