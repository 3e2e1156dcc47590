"""`cover`: classify a surface into ground, low objects, buildings and trees."""

import logging
from typing import TYPE_CHECKING

from urbanchunks.api.arguments.cover import CoverArguments
from urbanchunks.api.command import command
from urbanchunks.api.layer_names import select_layer_names
from urbanchunks.api.output_paths import check_output_not_nested
from urbanchunks.api.result_writer import label_and_write_result
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.resources import Resources
from urbanchunks.engine.storage.filesystem import Location, resolve_location
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.engine.storage.output_kinds import RESULT
from urbanchunks.engine.storage.output_transaction import OutputTransaction
from urbanchunks.engine.storage.source import SampleSource, open_source
from urbanchunks.gis.export.zonal_statistics import add_zonal_memory, read_zones
from urbanchunks.gis.landcover.passes import LAND_COVER_MEMORY
from urbanchunks.notes import log_note
from urbanchunks.results.models.landcover import (
    LandCoverModel,
    get_surface_arrays,
    iter_surface_warnings,
)
from urbanchunks.results.result import Result
from urbanchunks.results.run import Provenance

if TYPE_CHECKING:
    from urbanchunks.results.footprints import Footprints
    from urbanchunks.results.training_points import TrainingPoints


@command(CoverArguments)
def cover(arguments: CoverArguments, resources: Resources) -> Result:
    """Map a surface as 0 `ground`, 1 `low`, 2 `building` and 3 `tree`.

    Returns
    -------
    Result
        Its `labels` are (y, x), and its model works with `predict`.

    Examples
    --------
    >>> import urbanchunks
    >>> from urbanchunks.gis.synthetic_town import generate_town, write_ascii_grid
    >>> write_ascii_grid("town.asc", generate_town(200)[0], west=0, south=0, cell_m=1)
    >>> result = urbanchunks.cover(urbanchunks.ingest("town.asc"))
    >>> [cluster["name"] for cluster in result.clusters]
    ['ground', 'low', 'building', 'tree']
    """
    with (
        Executor(resources) as executor,
        OutputTransaction(arguments.output, RESULT, arguments.force) as transaction,
    ):
        source = open_source(arguments.store)
        check_output_not_nested(transaction, source)
        grid, layers = get_surface_arrays(source)
        point_layer, footprint_layer, zone_layer = select_layer_names(
            arguments.sheet, arguments.train, arguments.buildings, arguments.zones
        )
        points = _read_points(arguments, grid, point_layer)
        footprints = _read_footprints(arguments.buildings, grid, footprint_layer)
        zones = read_zones(arguments.zones, grid, layer_name=zone_layer)
        memory_estimate = add_zonal_memory(LAND_COVER_MEMORY, zones)
        if footprints:
            memory_estimate = memory_estimate.combine_sequential(footprints.estimate_memory())
        provenance = Provenance(method="cover", report_title=arguments.title)
        transaction.begin("cover")
        with executor.start_scheduler(memory_estimate, [source.location, transaction.plan_file]):
            executor.start_stage("Prepare the model")
            model = LandCoverModel.from_source(source, float(arguments.tree_height))
            _log_surface_warnings(model, source)
            if points:
                model = model.adapt_to_points(source, points)
            if footprints:
                mask_location = f"{transaction.scratch}/footprints"
                mask = footprints.write_mask(mask_location, layers["elevation"])
                model = model.add_footprints(source, mask)
                provenance.corrections.append(footprints.describe_use(model.footprint_coverage))
            label_and_write_result(transaction, executor, source, model, provenance, zones=zones)
    return Result.open(transaction.location)


def _read_points(
    arguments: CoverArguments, grid: Grid, layer_name: str | None
) -> TrainingPoints | None:
    if arguments.train is None:
        return None
    from urbanchunks.results.training_points import TrainingPoints

    return TrainingPoints.read(
        resolve_location(arguments.train),
        grid,
        field=arguments.field,
        layer_name=layer_name,
        classes=arguments.classes,
    )


def _read_footprints(
    location: Location | None, grid: Grid, layer_name: str | None
) -> Footprints | None:
    if location is None:
        return None
    from urbanchunks.results.footprints import Footprints

    return Footprints.read(resolve_location(location), grid, layer_name)


def _log_surface_warnings(model: LandCoverModel, source: SampleSource) -> None:
    for warning in iter_surface_warnings(model, source):
        log_note(
            f"With {warning} and no return counts, many trees in a town look like roofs. "
            "Check the map with `urbanchunks assess`.",
            logging.WARNING,
        )
