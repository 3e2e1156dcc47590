"""`sample`: draw random check points on a map, stratified by mapped class."""

import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import shapely

from urbanchunks.api.arguments.sample import SampleArguments
from urbanchunks.api.command import command
from urbanchunks.api.reference_data import VECTOR_SUFFIXES
from urbanchunks.api.summaries import ExportSummary
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MemoryEstimate
from urbanchunks.engine.runtime.resources import Resources
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.export_transaction import ExportTransaction, split_file_location
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.errors import UserError
from urbanchunks.gis.accuracy.area_estimates import WEIGHT_FIELD
from urbanchunks.gis.accuracy.sampling import allocate_points, draw_cells
from urbanchunks.gis.export.vector_files import (
    VECTOR_FORMATS,
    GeometryMetadata,
    check_vector_destination,
    write_vector_file,
)
from urbanchunks.gis.export.zonal_statistics import VECTOR_LIBRARY_BYTES
from urbanchunks.gis.point_lookup import compute_cell_centres
from urbanchunks.gis.readers.feature_batches import encode_geometries
from urbanchunks.gis.readers.label_raster import check_labels_unedited
from urbanchunks.io.class_names import get_class_names
from urbanchunks.messages import Option
from urbanchunks.redaction import redact
from urbanchunks.results.result import Result

_TASK_CELL_BYTES = 32  # a label, its index, a key and a threshold
_POINT_BYTES = 1000  # as a record, a geometry and a feature


@command(SampleArguments)
def sample(arguments: SampleArguments, resources: Resources) -> ExportSummary:
    """Write random points on a map, with an empty `class` field to fill in for `assess`.

    Returns
    -------
    dict
        `output`, the `count` of points, `classes` (the count in each mapped class), and `notes`.

    Examples
    --------
    >>> import numpy as np, urbanchunks
    >>> header = "ncols 20\\nnrows 20\\nxllcorner 0\\nyllcorner 0\\ncellsize 1"
    >>> np.savetxt("step.asc", 5 + 9 * np.indices((20, 20))[0].clip(max=2), header=header,
    ...            comments="")
    >>> store = urbanchunks.ingest("step.asc", features="elevation")
    >>> urbanchunks.sample(urbanchunks.cluster(store, k=2), "points.gpkg", n=40)["count"]
    40
    """
    opened, location = Result.open(arguments.result), filesystem.resolve_location(arguments.output)
    labels, grid = opened.label_map.labels, opened.label_map.grid
    if grid is None:
        raise UserError(f"Check points need a map, but {arguments.result} is a result of rows.")
    check_labels_unedited(opened.location, opened.label_map)
    _check_destination(location)
    cell_counts = opened.cluster_sizes
    allocation = allocate_points(arguments.n, cell_counts)
    memory_estimate = MemoryEstimate(
        _TASK_CELL_BYTES * math.prod(labels.chunks),
        VECTOR_LIBRARY_BYTES + _POINT_BYTES * arguments.n,
    )
    directory, file_name = split_file_location(location)
    result_files = [f"{opened.location}/{name}" for name in opened.entries]
    destination = ExportTransaction(
        directory, [file_name], force=arguments.force, inputs=result_files
    )
    with Executor(resources) as executor, destination.open_staging_directory() as staging:
        with executor.start_scheduler(memory_estimate, [labels.location]):
            executor.start_stage("Draw points")
            cells = draw_cells(labels, cell_counts, allocation, arguments.seed)
        weights_m2 = cell_counts * grid.cell_m2 / np.maximum(allocation, 1)
        _write_points(staging / "new" / file_name, cells, weights_m2[cells["label"]], grid)
    names = get_class_names(opened.label_map.legend)
    return {
        "result": redact(opened.location),
        "output": redact(location),
        "kind": "points",
        "count": len(cells),
        "classes": dict(zip(names, allocation.tolist(), strict=True)),
        "notes": executor.notes,
    }


def _check_destination(location: str) -> None:
    """Raise `UserError` unless `assess` can read a file of this format."""
    suffixes = [suffix for suffix in VECTOR_FORMATS if suffix in VECTOR_SUFFIXES]
    if filesystem.get_suffix(location) not in suffixes:
        raise UserError(t"{Option('output')} must end in one of {', '.join(suffixes)}: {location}")
    check_vector_destination(location, "points", needs_geometry=False)


def _write_points(path: Path, cells: np.ndarray, weights_m2: np.ndarray, grid: Grid) -> None:
    """Write a point at each cell's centre. The mapped class is omitted, to avoid observer bias."""
    centres = compute_cell_centres(grid, cells["row"], cells["column"])
    table = pa.table(
        {
            "point": np.arange(1, len(cells) + 1, dtype=np.int32),
            "class": pa.nulls(len(cells), pa.string()),
            WEIGHT_FIELD: weights_m2,
            "x": centres[:, 0],
            "y": centres[:, 1],
            "geometry": encode_geometries(shapely.points(centres)),
        }
    )
    write_vector_file(path, iter([table]), GeometryMetadata("Point", grid.crs))
