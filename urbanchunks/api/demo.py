"""`demo`: run ingest and clustering end to end on a synthetic town."""

import tempfile
from pathlib import Path

from urbanchunks.api.arguments.cluster import ClusterArguments
from urbanchunks.api.arguments.demo import DemoArguments
from urbanchunks.api.arguments.ingest import IngestArguments
from urbanchunks.api.cluster import cluster
from urbanchunks.api.command import command, run_command
from urbanchunks.api.ingest import ingest
from urbanchunks.engine.runtime.resources import Resources
from urbanchunks.engine.storage.output_kinds import RESULT
from urbanchunks.engine.storage.output_transaction import OutputTransaction
from urbanchunks.gis.synthetic_town import generate_town, write_ascii_grid
from urbanchunks.results.result import Result

_TILE_CELLS = 500


@command(DemoArguments)
def demo(arguments: DemoArguments, resources: Resources) -> Result:
    """Make four synthetic tiles, ingest them and cluster them, into the directory `output`."""
    directory, force = Path(arguments.output), arguments.force
    OutputTransaction(directory / "clusters", RESULT, force).check_location()
    directory.mkdir(parents=True, exist_ok=True)
    surface = generate_town(2 * _TILE_CELLS)[0]
    with tempfile.TemporaryDirectory(prefix="synthetic-tiles-", dir=directory) as tiles:
        for row in (0, _TILE_CELLS):
            for column in (0, _TILE_CELLS):
                part = surface[row : row + _TILE_CELLS, column : column + _TILE_CELLS]
                path = Path(tiles, f"synthetic_{row}_{column}.asc")
                write_ascii_grid(path, part, 500_000 + column, 200_500 - row, 1.0)
        ingest_arguments = IngestArguments(
            tiles, directory / "urban.zarr", crs="EPSG:27700", force=force
        )
        store = run_command(ingest, ingest_arguments, resources)
    return run_command(
        cluster,
        ClusterArguments(store, directory / "clusters", force=force, title=arguments.title),
        resources,
    )
