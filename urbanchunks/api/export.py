"""`export`: a result as polygons, as a table of zones, or on the points of a cloud."""

from dataclasses import replace
from typing import cast

from urbanchunks.api.arguments.export import ExportArguments
from urbanchunks.api.command import command
from urbanchunks.api.export_jobs import CloudExport, ExportJob, PolygonExport, ZoneExport
from urbanchunks.api.summaries import ExportSummary
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.resources import Resources
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.export_transaction import ExportTransaction
from urbanchunks.errors import UserError
from urbanchunks.gis.readers.label_raster import check_labels_unedited
from urbanchunks.options.converters import to_list
from urbanchunks.redaction import redact
from urbanchunks.results.relabel import Relabelling
from urbanchunks.results.result import Result


@command(ExportArguments)
def export(arguments: ExportArguments, resources: Resources) -> ExportSummary:
    """Write a map's class polygons, each zone's classes, or each point's class.

    Returns
    -------
    dict
        `output`, `kind` (polygons, zones or points), their `count`, and `notes`. For points,
        `classes` has the number in each.

    Examples
    --------
    >>> import urbanchunks
    >>> from urbanchunks.gis.synthetic_town import generate_town
    >>> import numpy as np
    >>> header = "ncols 60\\nnrows 60\\nxllcorner 0\\nyllcorner 0\\ncellsize 1"
    >>> np.savetxt("town.asc", generate_town(60)[0], header=header, comments="")
    >>> result = urbanchunks.cluster(urbanchunks.ingest("town.asc"), k=3)
    >>> urbanchunks.export(result, "clusters.gpkg", min_area=10)["kind"]
    'polygons'
    """
    opened, location = Result.open(arguments.result), filesystem.resolve_location(arguments.output)
    check_labels_unedited(opened.location, opened.label_map)
    label_map = replace(opened.label_map, memberships=None, layers={})
    if label_map.grid is None:
        raise UserError(
            f"{arguments.result} is of rows, not a map, and its directory has each row's label."
        )
    sieve = (
        None
        if arguments.min_area is None
        else Relabelling.from_min_area(label_map.legend, arguments.min_area)
    )
    if sieve:
        sieve.get_min_region_cells(label_map.grid)
    with Executor(resources) as executor:
        job: ExportJob
        if arguments.points is not None:
            clouds = to_list(arguments.points)
            job = CloudExport(opened, location, executor, clouds, arguments.z_unit)
        elif arguments.zones is not None:
            job = ZoneExport(opened, location, executor, arguments.zones, arguments.sheet)
        else:
            job = PolygonExport(opened, location, executor)
        result_files = [f"{opened.location}/{name}" for name in opened.entries]
        destination = ExportTransaction(
            job.output_directory,
            job.file_names,
            force=arguments.force,
            inputs=[*result_files, *job.input_locations],
        )
        with destination.open_staging_directory() as staging:
            if sieve:
                memory_estimate = sieve.estimate_memory(
                    label_map.grid, label_map.labels.chunk_bytes, writes_memberships=False
                )
                with executor.start_scheduler(
                    memory_estimate, [label_map.labels.location, str(staging)]
                ):
                    executor.start_stage("Remove small regions")
                    label_map = sieve.apply(label_map, str(staging / "sieved")).label_map
            metrics = job.write_files(label_map, staging / "new")
    metadata = {"result": redact(opened.location), "output": redact(location)}
    return cast(ExportSummary, metadata | metrics | {"notes": executor.notes})
