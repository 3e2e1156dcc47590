"""`change`: the loss and gain of trees and buildings between two results of `cover`."""

import logging
import math
from dataclasses import replace
from functools import partial

import numpy as np

from urbanchunks.api.arguments.change import ChangeArguments
from urbanchunks.api.command import command
from urbanchunks.api.output_paths import check_output_not_nested
from urbanchunks.api.result_writer import clear_partial_result, write_result
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MB, MemoryEstimate
from urbanchunks.engine.runtime.resources import Resources
from urbanchunks.engine.storage.chunked_array import ChunkedArray, ChunkIndex, get_fill_value
from urbanchunks.engine.storage.label_map import LabelMap
from urbanchunks.engine.storage.output_kinds import RESULT
from urbanchunks.engine.storage.output_transaction import OutputTransaction
from urbanchunks.formatting import format_area
from urbanchunks.gis.change.detection import LEGEND, UNCHANGED_LABEL, ChangeDetector
from urbanchunks.gis.change.registration import MAX_SHIFT_M, estimate_shift
from urbanchunks.gis.change.surveys import Shift, Survey, SurveyPair
from urbanchunks.gis.export.zonal_statistics import add_zonal_memory, read_zones
from urbanchunks.gis.readers.label_raster import check_labels_unedited
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.results.labelling import label_chunks
from urbanchunks.results.labelling_output import LabellingOutput
from urbanchunks.results.relabel import Relabelling
from urbanchunks.results.result import Result
from urbanchunks.results.run import Provenance

_MEMORY_ESTIMATE = MemoryEstimate(task_bytes=110 * MB, driver_bytes=60 * MB)


@command(ChangeArguments)
def change(arguments: ChangeArguments, resources: Resources) -> Result:
    """Map the loss and gain of trees and buildings between two results of `cover`.

    Returns
    -------
    Result
        Its labels are 0 `unchanged`, 1 `tree_loss`, 2 `tree_gain`, 3 `building_loss`,
        4 `building_gain` and 5 `building_raised`, on the grid of the coarser input. Its `shift_m`
        is the offset that was removed: east, north and up.

    Examples
    --------
    >>> import urbanchunks
    >>> from urbanchunks.gis.synthetic_town import generate_town, write_ascii_grid
    >>> for name, west in ("old", 0), ("new", 3):
    ...     write_ascii_grid(f"{name}.asc", generate_town(200)[0], west, south=0, cell_m=1)
    ...     _ = urbanchunks.cover(urbanchunks.ingest(f"{name}.asc", f"{name}.zarr"), name)
    >>> result = urbanchunks.change("old", "new")
    >>> result.shift_m, result.clusters[0]["share"]
    ([3.0, 0.0, 0.0], 1.0)
    """
    results = Result.open(arguments.before), Result.open(arguments.after)
    with (
        Executor(resources) as executor,
        OutputTransaction(arguments.output, RESULT, arguments.force) as transaction,
    ):
        for result in results:
            check_output_not_nested(transaction, result)
        pair = _open_surveys(results)
        grid, sieve = pair.reference.grid, Relabelling.from_min_area(LEGEND, arguments.min_area)
        sieve_estimate = sieve.estimate_memory(
            grid, math.prod(pair.reference.labels.chunks), writes_memberships=False
        )
        zones = read_zones(arguments.zones, grid, layer_name=arguments.sheet)
        transaction.begin("change")
        with executor.start_scheduler(
            add_zonal_memory(_MEMORY_ESTIMATE.combine_sequential(sieve_estimate), zones),
            [*(result.location for result in results), transaction.plan_file],
        ):
            executor.start_stage("Align the surveys")
            shift = Shift(*arguments.shift) if arguments.shift else _estimate_shift(pair)
            executor.start_stage("Compare the surveys")
            detector = ChangeDetector.from_pair(pair, shift, arguments.min_height)
            output = _label_changes(detector, pair.list_common_chunks(shift), sieve, transaction)
            _log_comparison(pair, shift, int(output.cluster_sizes.sum()), results, arguments)
            provenance = _build_provenance(results, shift, arguments.title)
            store = results[pair.reference is pair.after].find_store()  # for the hillshade
            write_result(transaction, executor, output, provenance, store=store, zones=zones)
    return Result.open(transaction.location)


def _open_surveys(results: tuple[Result, Result]) -> SurveyPair:
    for result in results:
        check_labels_unedited(result.location, result.label_map)
    pair = SurveyPair(*(Survey.from_label_map(r.location, r.label_map) for r in results))
    if bool(pair.before.grid.crs) != bool(pair.after.grid.crs):
        log_note("Only one of the maps has a CRS, so the other is taken to be in the same one.")
    before, after = (result.label_map.layers.get("elevation") for result in results)
    if before and after:
        return SurveyPair(replace(pair.before, surface=before), replace(pair.after, surface=after))
    log_note(
        f"{results[bool(before)].location} is from an earlier release and has no elevations, so "
        "heights above ground are compared. Errors in the ground can then look like change. To "
        "avoid that, run `urbanchunks cover` again.",
        logging.WARNING,
    )
    return pair


def _estimate_shift(pair: SurveyPair) -> Shift:
    shift, is_matched = estimate_shift(pair)
    if not is_matched:
        log_note(
            t"The surfaces do not match at any horizontal shift up to {MAX_SHIFT_M:g} m, so none "
            t"is removed. Check their CRSs, or give the shift with {Option('shift')}.",
            logging.WARNING,
        )
    return shift


def _label_changes(
    detector: ChangeDetector,
    chunk_indices: list[ChunkIndex],
    sieve: Relabelling,
    transaction: OutputTransaction,
) -> LabellingOutput:
    """Write the labels, without the regions of change that `sieve` removes."""
    reference = detector.pair.reference

    def create_layout(root: str) -> LabelMap:
        layout = reference.labels.shape, reference.labels.chunks, "|u1"
        labels = ChunkedArray(f"{root}/labels", *layout, fill_value=get_fill_value("|u1"))
        return LabelMap(labels, reference.grid, LEGEND)

    result_layout = create_layout(clear_partial_result(transaction))
    if sieve.min_area_m2 is None:
        return label_chunks("label-change", result_layout, chunk_indices, detector)
    scratch_layout = create_layout(f"{transaction.scratch}/unsieved")
    unsieved = label_chunks("label-change", scratch_layout, chunk_indices, detector).label_map
    sieved = sieve.apply(unsieved, f"{transaction.scratch}/sieved").label_map
    task = partial(_reset_sieved_cells, unsieved.labels, sieved.labels)
    return label_chunks("reset-sieved-cells", result_layout, chunk_indices, task)


def _reset_sieved_cells(
    unsieved: ChunkedArray, sieved: ChunkedArray, chunk_index: ChunkIndex
) -> dict[str, np.ndarray]:
    """Label as unchanged the cells that the sieve merged, so that it never adds any change."""
    labels = unsieved.read_chunk(chunk_index)
    return {"labels": np.where(labels == sieved.read_chunk(chunk_index), labels, UNCHANGED_LABEL)}


def _log_comparison(
    pair: SurveyPair,
    shift: Shift,
    common_count: int,
    results: tuple[Result, Result],
    arguments: ChangeArguments,
) -> None:
    """Log what was compared, and how. Raise UserError if `common_count` is 0."""
    if not common_count:
        raise pair.build_no_overlap_error()
    grid = pair.reference.grid
    before_area, after_area = (
        format_area(sum(cluster["area_m2"] or 0 for cluster in result.clusters))
        for result in results
    )
    log_note(
        f"The earlier survey maps {before_area} and the later one {after_area}. They are compared "
        f"on the {format_area(common_count * grid.cell_m2)} that both map, in cells of "
        f"{grid.cell_m[1]:.3g} m."
    )
    log_note(
        f"The later survey is shifted by {shift.east_m:.2f} m east, {shift.north_m:.2f} m north "
        f"and {shift.up_m:.2f} m up ({'as given' if arguments.shift else 'estimated'}). That "
        "shift is removed."
    )
    area_text = f", over at least {arguments.min_area:g} m²" if arguments.min_area else ""
    log_note(f"A change needs a rise or fall of at least {arguments.min_height:g} m{area_text}.")


def _build_provenance(
    results: tuple[Result, Result], shift: Shift, title: str | None
) -> Provenance:
    named_results = list(zip(("Earlier survey", "Later survey"), results, strict=True))
    return Provenance(
        method="change",
        report_title=title,
        sources=[result.location for result in results],
        ingest_notes=[f"{name}: {text}" for name, r in named_results for text in r.ingest_notes],
        corrections=[f"{name}: {text}" for name, r in named_results for text in r.corrections],
        shift_m=list(shift),
        passes=1,
    )
