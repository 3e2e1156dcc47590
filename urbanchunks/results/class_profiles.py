"""The feature profiles of classes, pooled from those of the clusters that they merge."""

import csv
import io

import numpy as np

from urbanchunks.engine.clustering.metrics import ClusterMetrics
from urbanchunks.engine.storage import filesystem
from urbanchunks.notes import log_note
from urbanchunks.results.relabel import Relabelling
from urbanchunks.results.result import Result


def pool_profiles(source_result: Result, relabelling: Relabelling) -> ClusterMetrics | None:
    """Return each class's feature means and standard deviations, or None if they are unknown."""
    profiles = _read_profiles(source_result)
    if profiles is None or source_result.model is None:
        return None
    classes = np.array(relabelling.class_by_label)
    preprocessing = source_result.model.features.preprocessing
    has_unknown_counts = preprocessing.weight_column or preprocessing.has_incomplete_rows
    if has_unknown_counts and np.bincount(classes).max() > 1:
        log_note("Merged classes have no profiles, since the rows have weights or missing values.")
        return None
    sum_by_class = relabelling.sum_by_class
    sizes, (means, deviations) = source_result.cluster_sizes, profiles
    weights = sizes[:, None] * np.isfinite(means)
    with np.errstate(invalid="ignore"):
        pooled_means = sum_by_class(np.nan_to_num(weights * means)) / sum_by_class(weights)
        squares = deviations**2 + (means - pooled_means[classes]) ** 2
        variances = sum_by_class(np.nan_to_num(weights * squares)) / sum_by_class(weights)
    return ClusterMetrics(sum_by_class(sizes), pooled_means, np.sqrt(variances), {})


def _read_profiles(result: Result) -> np.ndarray | None:
    """Return the means and standard deviations in `clusters.csv`, as (2, label, feature)."""
    location = f"{result.location}/clusters.csv"
    try:
        text = filesystem.read_byte_array(location).tobytes().decode("utf-8-sig")
        header, *rows = csv.reader(io.StringIO(text, newline=""))
        start = header.index("area_m2") + 1
        if start == len(header) or result.model is None:
            return None
        rows.sort(key=lambda row: int(row[0]))
        values = np.array([[float(cell or "nan") for cell in row[start:]] for row in rows])
        return np.moveaxis(values.reshape(result.k, len(result.model.features.names), 2), 2, 0)
    except FileNotFoundError, ValueError, IndexError:
        log_note(f"The classes have no profiles, since {location} is missing or was edited.")
        return None
