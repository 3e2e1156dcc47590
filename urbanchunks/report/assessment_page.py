"""`report.html` for `assess`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from urbanchunks.engine.storage.export_transaction import split_file_location
from urbanchunks.gis.accuracy.area_estimates import MIN_POINTS
from urbanchunks.redaction import redact, redact_all
from urbanchunks.report.pages import build_map_context
from urbanchunks.report.paths import remove_directories
from urbanchunks.report.rendering import render_page
from urbanchunks.results.labelling_output import LabellingOutput
from urbanchunks.results.legend import summarise_clusters
from urbanchunks.results.result import Result
from urbanchunks.results.run import get_default_title

if TYPE_CHECKING:
    from urbanchunks.gis.accuracy.zone_estimates import ZoneEstimates
    from urbanchunks.gis.export.zonal_statistics import ZoneSummary
    from urbanchunks.report.viewer import MapViewer

_MAX_CLASS_COLUMNS = 12


def write_assessment_report(
    path: Path,
    assessment: Mapping[str, object],
    result: Result,
    viewer: MapViewer | None,
    zones: tuple[ZoneSummary, ZoneEstimates] | None,
    report_title: str | None,
) -> None:
    """Write the adjusted areas, the map, the zone table, the accuracy and the provenance."""
    colours = {entry.name: entry.colour for entry in result.label_map.legend}
    model, grid, zone_table = result.model, result.label_map.grid, None
    clusters = summarise_clusters(LabellingOutput(result.label_map, result.cluster_sizes))
    if zones and grid:
        from urbanchunks.report.zone_table import build_zone_table

        zone_table = build_zone_table(zones[0], clusters, grid)
    render_page(
        path,
        "assessment.html",
        report_title=report_title,
        run=remove_directories(redact_all(result.to_json() | {"accuracy": dict(assessment)})),
        name=split_file_location(redact(result.location))[1],
        title=model.title if model else get_default_title(result.method),
        recipe=model and model.features.recipe,
        colours=colours,
        min_points=MIN_POINTS,
        is_assessment=True,
        **build_map_context(viewer, clusters, zone_table),
        **(_build_adjusted_context(zones[1]) if zones else {}),
    )


def _build_adjusted_context(estimates: ZoneEstimates) -> dict[str, object]:
    """Return each zone's adjusted shares of the largest classes."""
    largest = np.argsort(-estimates.mapped_m2.sum(axis=0), kind="stable")[:_MAX_CLASS_COLUMNS]
    indices = np.sort(largest)
    shares = [
        estimates.compute_fractions(areas_m2)[:, indices]
        for areas_m2 in (estimates.area_m2, estimates.area_ci95_m2)
    ]
    return {
        "zone_class_names": [estimates.class_names[index] for index in indices],
        "mapped_shares": estimates.mapped_fraction.tolist(),
        "point_counts": estimates.point_counts.tolist(),
        "adjusted_shares": np.stack(shares, axis=-1).tolist(),
    }
