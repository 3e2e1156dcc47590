"""The accuracy of a label map: by sample counts or, for points, weighted by mapped area."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from urbanchunks.formatting import format_names
from urbanchunks.gis.accuracy.area_estimates import MIN_POINTS, CheckPoints, StratifiedEstimate
from urbanchunks.gis.accuracy.confusion_matrix import ConfusionMatrix, build_confusion_matrix
from urbanchunks.gis.accuracy.reference_data import ContingencyTable, ReferenceData
from urbanchunks.io.class_names import get_class_names
from urbanchunks.messages import Option
from urbanchunks.notes import log_note


@dataclass(frozen=True)
class WeightedAccuracy:
    """A confusion matrix of random points, which are weighted by their labels' areas."""

    matrix: ConfusionMatrix
    points: CheckPoints
    mapped_m2: np.ndarray  # (label,)

    def to_json(self) -> dict[str, Any]:
        """Return the metrics and the adjusted areas, with 95% confidence intervals."""
        is_match = self.matrix.is_match
        estimate = StratifiedEstimate.from_points(
            self.points, self.mapped_m2, is_match, is_small=False
        )
        sampled, areas = estimate.select_sampled_labels(), estimate.estimate_class_areas()
        overall, precision, recall = sampled.compute_accuracy_half_widths()
        class_metrics = {
            "precision_ci95": precision,
            "recall_ci95": recall,
            "mapped_m2": self.mapped_m2 @ is_match,
            "area_m2": areas.estimate,
            "area_ci95_m2": areas.half_width,
        }
        return self.matrix.to_json(sampled.confusion_m2, class_metrics) | {
            "accuracy_ci95": overall,
            "mapped_m2": float(self.mapped_m2.sum()),
        }


def measure_accuracy(
    reference_data: ReferenceData,
    table: ContingencyTable,
    cell_counts: np.ndarray,
    *,
    unweighted: bool,
) -> ConfusionMatrix | WeightedAccuracy:
    """Return the accuracy from the `table` of `reference_data`, and each label's cell count."""
    legend = reference_data.label_map.legend
    matrix = build_confusion_matrix(table, legend)
    if unweighted or table.sample_unit != "points":
        return matrix
    if len(table.class_names) == 1 < np.count_nonzero(table.counts.any(axis=1)):
        log_note(
            f"Every point has the class {table.class_names[0]!r}, so they are not a random sample "
            "of the map. Each has the same weight, and only that class's recall is meaningful."
        )
        return matrix
    points = reference_data.read_check_points(matrix.class_index_by_code)
    if (points.weights == 1).all():  # those of `sample` have their own, and are random
        log_note(
            t"Points are weighted by mapped area, which assumes that they are random within each "
            t"mapped class. If they are not, use {Option('unweighted', True)}."
        )
    _log_small_strata(table.counts.sum(axis=1), cell_counts, get_class_names(legend))
    return WeightedAccuracy(matrix, points, cell_counts * reference_data.grid.cell_m2)


def _log_small_strata(point_counts: np.ndarray, cell_counts: np.ndarray, names: list[str]) -> None:
    if unsampled := [names[j] for j in np.flatnonzero((point_counts == 0) & (cell_counts > 0))]:
        log_note(
            f"No point is on cells mapped as {format_names(unsampled)}. The accuracy excludes "
            "them, and the areas count them as mapped, with wider intervals."
        )
    is_small = (point_counts > 0) & (point_counts < np.minimum(MIN_POINTS, cell_counts))
    if small := [f"{names[j]} ({point_counts[j]})" for j in np.flatnonzero(is_small)]:
        log_note(
            f"These mapped classes have fewer than {MIN_POINTS} points, so the overall intervals "
            f"may be too narrow: {format_names(small)}."
        )
