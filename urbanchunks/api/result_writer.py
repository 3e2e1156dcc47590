"""Writes a result directory: its maps, tables and report."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from urbanchunks import __version__
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.tasks import import_in_background
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.engine.storage.inventory import SCRATCH_DIRECTORY, FileEntries
from urbanchunks.engine.storage.label_map import LabelMap
from urbanchunks.engine.storage.output_kinds import RESULT
from urbanchunks.engine.storage.output_transaction import OutputTransaction
from urbanchunks.engine.storage.source import SampleSource, check_source_unchanged
from urbanchunks.engine.storage.store import Store
from urbanchunks.gis.export.heights import add_elevation_layer
from urbanchunks.gis.export.zonal_statistics import write_zonal_statistics
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.report import pages
from urbanchunks.results.cluster_table import write_cluster_table
from urbanchunks.results.labelling_output import LabellingOutput
from urbanchunks.results.legend import ClusterSummary, summarise_clusters
from urbanchunks.results.models.base import Model
from urbanchunks.results.run import Provenance, Run
from urbanchunks.results.summary import describe_grid

if TYPE_CHECKING:
    from urbanchunks.engine.storage.keys import KeyColumns
    from urbanchunks.gis.readers.zones import Zones
    from urbanchunks.report.polygon_map import PolygonMap
    from urbanchunks.report.viewer import MapViewer
    from urbanchunks.report.zone_table import ZoneTable
    from urbanchunks.results.label_table import ResultKeyColumns

_MAP_MODULE_NAMES = "pyproj", "urbanchunks.results.map_files", "urbanchunks.report.viewer"
_DISTRIBUTED_DRIVER_THREADS = 2  # encode tiles in the driver when workers are remote
# Of the rows: a fifth of the average cluster, at the largest k allowed.
_OUTLIER_CLUSTER_FRACTION = 5e-5


def clear_partial_result(transaction: OutputTransaction) -> str:
    """Delete an interrupted run's partial result, and return the directory for its arrays."""
    for name in filesystem.list_entry_sizes(transaction.staging).keys() - {SCRATCH_DIRECTORY}:
        filesystem.remove(f"{transaction.staging}/{name}")
    return f"{transaction.staging}/result.zarr"


def label_and_write_result(
    transaction: OutputTransaction,
    executor: Executor,
    source: SampleSource,
    model: Model,
    provenance: Provenance,
    *,
    memberships: bool = False,
    zones: Zones | None = None,
) -> None:
    """Label `source` with `model`, and write the result. `provenance` holds any fit's metrics."""
    executor.start_stage("Label samples")
    with import_in_background(_MAP_MODULE_NAMES if source.grid else ()):
        labelling_output = model.label_source(
            source, clear_partial_result(transaction), writes_memberships=memberships
        )
    label_map = add_elevation_layer(labelling_output.label_map, source.store)
    labelling_output = replace(labelling_output, label_map=label_map)
    check_source_unchanged(source)
    if provenance.algorithm and not source.grid:
        _log_outlier_clusters(labelling_output.cluster_sizes, source)
    n_features, store = len(source.features.names), source.store
    provenance = replace(
        provenance,
        store=source.location if source.display_name == source.location else None,
        store_stamp=source.fingerprint,
        sources=store.sources if store else [source.location],
        ingest_notes=store.notes if store else [],
        n_features=n_features,
        original_bytes=int(labelling_output.cluster_sizes.sum())
        * n_features
        * source.stored_dtype.itemsize,
        m=model.m,
        objective=labelling_output.objective,
        quality=labelling_output.quality.validity_indices if labelling_output.quality else {},
        passes=provenance.passes + 1,
        corrections=[*model.original_model.describe_corrections(), *provenance.corrections],
    )
    model = replace(model, legend=labelling_output.label_map.legend)
    write_result(
        transaction,
        executor,
        labelling_output,
        provenance,
        model=model,
        store=store,
        zones=zones,
        keys=store.keys if store else None,
    )


def _log_outlier_clusters(cluster_sizes: np.ndarray, source: SampleSource) -> None:
    """Suggest robust scaling if some clusters contain only a few outliers."""
    tiny = cluster_sizes[cluster_sizes < _OUTLIER_CLUSTER_FRACTION * cluster_sizes.sum()]
    if tiny.sum() and not source.features.preprocessing.lower_bounds:
        log_note(
            t"{len(tiny)} of the {len(cluster_sizes)} clusters hold only {tiny.sum():,} rows "
            t"in all. If those are outliers, ingest the input with {Option('scale', 'robust')}."
        )


def write_result(
    transaction: OutputTransaction,
    executor: Executor,
    labelling_output: LabellingOutput,
    provenance: Provenance,
    *,
    model: Model | None = None,
    store: Store | None = None,
    keys: KeyColumns | ResultKeyColumns | None = None,
    zones: Zones | None = None,
) -> None:
    """Write all result files for a label map whose chunks are in `transaction.staging`."""
    label_map = labelling_output.label_map
    grid = labelling_output.label_map.grid
    clusters = summarise_clusters(labelling_output)
    executor.start_stage("Write the map" if grid else "Write the result")
    for array in label_map.arrays.values():
        array.check_chunk_sizes()
    label_map.write_metadata()
    if model:
        filesystem.write_json(f"{transaction.staging}/model.json", model.to_json(), indent=1)
    names = model.features.names if model and labelling_output.quality else []
    worker_files: FileEntries = {}
    with transaction.open_local_directory() as directory:
        write_cluster_table(directory / "clusters.csv", clusters, names)
        viewer = zone_rows = polygon_map = None
        if grid:
            viewer = write_map_files(directory, grid, labelling_output, store, executor)
            zone_rows = (
                _write_zones(directory, grid, labelling_output, zones, executor) if zones else None
            )
        elif keys or (model and model.features.recipe.input_kind == "table"):
            worker_files = _write_label_table(
                directory, transaction.staging, label_map, keys, executor
            )
            if keys and keys.geometry:
                polygon_map = _write_label_layer(directory, label_map, keys, store)
        provenance = replace(
            provenance,
            zone_source={"file": zones.location, "layer": zones.layer_name} if zones else None,
        )
        run = _build_run(labelling_output, clusters, provenance, executor)
        pages.write_run_report(
            directory / "report.html",
            run,
            model,
            labelling_output,
            viewer=viewer,
            zones=zone_rows,
            polygon_map=polygon_map,
        )
    RESULT.write_metadata(
        transaction.staging, replace(run, **executor.measure_job_usage()).to_json(), worker_files
    )


def write_map_files(
    directory: Path,
    grid: Grid,
    labelling_output: LabellingOutput,
    store: Store | None,
    executor: Executor,
) -> MapViewer:
    """Write the GeoTIFFs, and return the report's map. `store` gives its hillshade."""
    from urbanchunks.report.viewer import build_map_viewer
    from urbanchunks.results.map_files import write_maps

    threads = executor.thread_count or _DISTRIBUTED_DRIVER_THREADS
    stored = write_maps(
        directory,
        grid,
        labelling_output.label_map,
        summarise_clusters(labelling_output),
        threads=threads,
    )
    return build_map_viewer(
        grid, labelling_output, stored, store.arrays.get("elevation") if store else None
    )


def _write_zones(
    directory: Path,
    grid: Grid,
    labelling_output: LabellingOutput,
    zones: Zones,
    executor: Executor,
) -> ZoneTable:
    from urbanchunks.report.zone_table import build_zone_table

    summary = write_zonal_statistics(directory, zones, labelling_output.label_map, grid, executor)
    return build_zone_table(summary, summarise_clusters(labelling_output), grid)


def _write_label_table(
    directory: Path,
    staging: str,
    label_map: LabelMap,
    keys: KeyColumns | ResultKeyColumns | None,
    executor: Executor,
) -> FileEntries:
    """Write the labels beside their keys, and return the files that the workers wrote."""
    from urbanchunks.results import label_partitions, label_table

    labels = label_table.LabelColumns.from_label_map(label_map)
    if (
        executor.is_remote
        and labels.row_count > label_partitions.MAX_UNPARTITIONED_ROWS
        and not isinstance(keys, label_table.ResultKeyColumns)  # they can only be read in order
        and not (keys and keys.geometry)  # written to one file
    ):
        return label_partitions.write_label_partitions(staging, labels, keys)
    label_table.write_label_tables(directory, labels, keys)
    return {}


def _write_label_layer(
    directory: Path, label_map: LabelMap, keys: KeyColumns | ResultKeyColumns, store: Store | None
) -> PolygonMap | None:
    from urbanchunks.report.polygon_map import build_polygon_map
    from urbanchunks.results.label_layer import write_label_layer

    write_label_layer(directory, label_map, keys, store)
    return build_polygon_map(label_map, keys)


def _build_run(
    labelling_output: LabellingOutput,
    clusters: list[ClusterSummary],
    provenance: Provenance,
    executor: Executor,
) -> Run:
    label_map, count = labelling_output.label_map, int(labelling_output.cluster_sizes.sum())
    centre_bytes = labelling_output.quality.means.nbytes if labelling_output.quality else 0
    return Run(
        **vars(provenance),
        urbanchunks=__version__,
        k=len(clusters),
        n_samples=count,
        missing_share=1 - count / math.prod(label_map.labels.shape),
        summary_bytes=centre_bytes + count * np.dtype(label_map.labels.dtype).itemsize,
        clusters=[cluster.to_json() for cluster in clusters],
        notes=executor.notes,
        arrays={name: array.to_json() for name, array in label_map.arrays.items()},
        grid=label_map.grid.to_json() if label_map.grid else None,
        **describe_grid(label_map.grid),
        **executor.measure_job_usage(),
        bytes_read=executor.measure_bytes_read(),
    )
