"""`assess`: measure a result's agreement with reference data, and adjust its areas."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from urbanchunks.api.arguments.assess import AssessArguments
from urbanchunks.api.command import command
from urbanchunks.api.layer_names import select_layer_names
from urbanchunks.api.reference_data import open_reference_data
from urbanchunks.api.summaries import Assessment
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MB, MemoryEstimate
from urbanchunks.engine.runtime.resources import Resources
from urbanchunks.engine.storage.documents import JsonObject
from urbanchunks.engine.storage.output_kinds import ASSESSMENT
from urbanchunks.engine.storage.output_transaction import OutputTransaction
from urbanchunks.errors import UserError
from urbanchunks.gis.accuracy.area_estimates import MIN_POINTS
from urbanchunks.gis.accuracy.assessment import WeightedAccuracy, measure_accuracy
from urbanchunks.gis.accuracy.confusion_matrix import ConfusionMatrix
from urbanchunks.gis.accuracy.reference_data import ReferenceData
from urbanchunks.gis.export.zonal_statistics import (
    ZoneSummary,
    add_zonal_memory,
    read_zones,
    write_zonal_statistics,
)
from urbanchunks.gis.point_lookup import compute_cell_indices
from urbanchunks.gis.readers.label_raster import check_labels_unedited
from urbanchunks.io.csv_writer import write_csv_rows
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.redaction import redact
from urbanchunks.results.labelling_output import LabellingOutput
from urbanchunks.results.result import Result

if TYPE_CHECKING:
    from urbanchunks.gis.accuracy.zone_estimates import ZoneEstimates
    from urbanchunks.gis.readers.zones import Zones
    from urbanchunks.report.viewer import MapViewer

_MAP_MEMORY_ESTIMATE = MemoryEstimate(task_bytes=16 * MB, driver_bytes=40 * MB)


@command(AssessArguments)
def assess(arguments: AssessArguments, resources: Resources) -> Assessment:
    """Measure a result's accuracy against reference data, or its change from another result.

    Classes match by name, and LAS codes by their standard meaning. A cluster with no name counts
    as its commonest class. Points are weighted by the area of their mapped class.

    Returns
    -------
    dict
        `accuracy`, `kappa`, `classes` (by name: `precision`, `recall`, `iou`, `f1`, `in_truth`
        and `in_result`), and `matrix`, of shape (classes, classes) with a row for each class in
        the truth and a column for each in the result. With points, each class also has its
        adjusted `area_m2`, and `area_ci95_m2`, the half-width of its 95% confidence interval.
        docs/reference/exports.md has the other keys.

    Examples
    --------
    >>> import numpy as np, urbanchunks
    >>> np.save("x.npy", np.array([[0.0], [1.0], [10.0], [11.0], [30.0]]))
    >>> two = urbanchunks.cluster("x.npy", "two", k=2)
    >>> three = urbanchunks.cluster("x.npy", "three", k=3)
    >>> urbanchunks.assess(two, three)["accuracy"]
    0.6
    """
    opened = Result.open(arguments.result)
    check_labels_unedited(opened.location, opened.label_map)
    with Executor(resources) as executor:
        if arguments.output is None:
            with tempfile.TemporaryDirectory() as directory:  # for zones.csv
                return _compute_assessment(arguments, opened, executor, Path(directory))
        with OutputTransaction(arguments.output, ASSESSMENT, arguments.force) as transaction:
            transaction.begin("assess")
            with transaction.open_local_directory() as output_directory:
                assessment = _compute_assessment(arguments, opened, executor, output_directory)
            assessment["output"] = redact(transaction.location)
            ASSESSMENT.write_metadata(transaction.staging, dict(assessment))
            return assessment


def _compute_assessment(
    arguments: AssessArguments, result: Result, executor: Executor, output_directory: Path
) -> Assessment:
    """Return the summary. Write any `zones.csv` and, if there is an output, the other files."""
    grid = result.label_map.grid
    truth_layer, zone_layer = select_layer_names(arguments.sheet, arguments.truth, arguments.zones)
    truth = open_reference_data(
        arguments.truth,
        result.label_map,
        field=arguments.field,
        sheet=truth_layer,
        classes=arguments.classes,
        model=result.model,
    )
    zones, zone_results = read_zones(arguments.zones, grid, layer_name=zone_layer), None
    memory_estimate = truth.estimate_memory()
    if arguments.output and grid:
        memory_estimate = memory_estimate.combine_sequential(_MAP_MEMORY_ESTIMATE)
    with executor.start_scheduler(add_zonal_memory(memory_estimate, zones), truth.worker_locations):
        table = truth.cross_tabulate(executor)
        accuracy = measure_accuracy(
            truth, table, result.cluster_sizes, unweighted=arguments.unweighted
        )
        summary = {"result": redact(result.location), "truth": redact(truth.location)}
        metrics = accuracy.to_json() | _check_training_points(result, truth)
        if zones:
            zone_results = _assess_zones(zones, accuracy, truth, executor, output_directory)
            metrics["zones"] = zone_results[1].to_json(zone_results[0].names)
        cell_m2 = grid.cell_m2 if grid and table.sample_unit == "cells" else None
        metrics |= {"cell_m2": cell_m2, "notes": executor.notes}
        assessment = cast(Assessment, summary | metrics)
        if arguments.output:
            from urbanchunks.report.assessment_page import write_assessment_report

            _write_class_table(output_directory / "classes.csv", assessment["classes"])
            write_assessment_report(
                output_directory / "report.html",
                assessment,
                result,
                _build_viewer(result, executor),
                zone_results,
                arguments.title or result.report_title,
            )
    return assessment


def _build_viewer(result: Result, executor: Executor) -> MapViewer | None:
    """Return the report's map, from a temporary copy of `labels.tif`."""
    from urbanchunks.api.result_writer import write_map_files

    label_map = replace(result.label_map, memberships=None, layers={})
    if not label_map.grid:
        return None
    executor.start_stage("Write the map")
    output = LabellingOutput(label_map, result.cluster_sizes)
    with tempfile.TemporaryDirectory() as directory:
        return write_map_files(Path(directory), label_map.grid, output, None, executor)


def _check_training_points(result: Result, truth: ReferenceData) -> JsonObject:
    """Log and return the number of reference points in cells that trained the result's model."""
    model = result.model and result.model.original_model
    training_points: Sequence[tuple[float, float]] = getattr(model, "training_points", ())
    if not training_points or truth.sample_unit != "points":
        return {}
    grid, checked_centres = truth.grid, truth.read_check_points({}).cell_centres
    training_cells, checked_cells = (
        np.dot((grid.columns, 1), compute_cell_indices(grid, *coordinates.T))
        for coordinates in (np.array(training_points), checked_centres)
    )
    if count := int(np.isin(checked_cells, training_cells).sum()):
        log_note(
            t"{count:,} of the {len(checked_cells):,} points also trained the model, so the "
            t"figures are optimistic. Draw others, with another {Option('seed')} for sample.",
            logging.WARNING,
        )
    return {"training_point_count": count}


def _assess_zones(
    zones: Zones,
    accuracy: ConfusionMatrix | WeightedAccuracy,
    truth: ReferenceData,
    executor: Executor,
    output_directory: Path,
) -> tuple[ZoneSummary, ZoneEstimates]:
    from urbanchunks.gis.accuracy.zone_estimates import ZoneEstimator

    if not isinstance(accuracy, WeightedAccuracy):
        raise UserError(
            t"{Option('zones')} needs a truth of random points that are weighted by area, such as "
            t"those that sample draws."
        )
    executor.start_stage("Add up the zones")
    estimator = ZoneEstimator(accuracy)
    summary = write_zonal_statistics(
        output_directory, zones, truth.label_map, truth.grid, executor, estimator.append_columns
    )
    estimates = estimator.estimate_areas(summary)
    if small_count := np.sum(estimates.point_counts < MIN_POINTS):
        log_note(
            f"{small_count:,} zone(s) have fewer than {MIN_POINTS} points, so their areas are not "
            "adjusted."
        )
    return summary, estimates


def _write_class_table(path: Path, classes: Mapping[str, Mapping[str, object]]) -> None:
    header = ["class", *next(iter(classes.values()))]
    write_csv_rows(path, [header, *([name, *row.values()] for name, row in classes.items())])
