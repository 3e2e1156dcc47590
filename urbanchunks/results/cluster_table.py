"""`clusters.csv`: a row for each cluster."""

from itertools import chain
from pathlib import Path

import numpy as np

from urbanchunks.io.csv_writer import write_csv_rows
from urbanchunks.results.legend import ClusterSummary


def write_cluster_table(
    path: Path, clusters: list[ClusterSummary], feature_names: list[str]
) -> None:
    """Write each cluster's name if any, its size, its area, and each feature's mean and spread."""
    has_names = any(cluster.entry.name for cluster in clusters)
    header = ["cluster", "description", *["name"] * has_names, "size", "share", "area_m2"]
    header += [f"{name}_{statistic}" for name in feature_names for statistic in ("mean", "std")]
    rows = (
        [c.number, c.entry.description, *[c.entry.name] * has_names, c.size, c.share, c.area_m2]
        + np.column_stack([c.means, c.spreads]).ravel().tolist()
        for c in clusters
    )
    write_csv_rows(path, chain([header], rows))
