"""`label`: name, merge and recolour a result's clusters, correct its map, and sieve regions."""

import math
from dataclasses import fields, replace
from typing import TYPE_CHECKING

from urbanchunks.api.arguments.label import TRUTH_OPTION, LabelArguments
from urbanchunks.api.command import command
from urbanchunks.api.layer_names import select_layer_names
from urbanchunks.api.reference_data import open_reference_data
from urbanchunks.api.result_writer import clear_partial_result, write_result
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MemoryEstimate
from urbanchunks.engine.runtime.resources import Resources
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.documents import JsonObject
from urbanchunks.engine.storage.export_transaction import split_file_location
from urbanchunks.engine.storage.label_map import LabelMap, Legend
from urbanchunks.engine.storage.output_kinds import RESULT
from urbanchunks.engine.storage.output_transaction import OutputTransaction
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.gis.accuracy.assessment import measure_accuracy
from urbanchunks.gis.accuracy.confusion_matrix import build_confusion_matrix
from urbanchunks.gis.accuracy.reference_data import (
    ContingencyTable,
    CoverageReferenceData,
    ReferenceData,
)
from urbanchunks.gis.export.zonal_statistics import add_zonal_memory, read_zones
from urbanchunks.gis.readers.label_raster import check_labels_unedited
from urbanchunks.messages import Option
from urbanchunks.notes import capture_notes, log_note
from urbanchunks.results.class_assignment import NamedClass, build_relabelling, parse_class_specs
from urbanchunks.results.class_profiles import pool_profiles
from urbanchunks.results.corrections import Overwrite, describe_sieve
from urbanchunks.results.labelling_output import LabellingOutput
from urbanchunks.results.models.base import Model
from urbanchunks.results.models.relabelled import RelabelledModel
from urbanchunks.results.relabel import Relabelling
from urbanchunks.results.result import Result
from urbanchunks.results.run import Provenance

if TYPE_CHECKING:
    from urbanchunks.engine.storage.keys import KeyColumns
    from urbanchunks.gis.readers.zones import Zones
    from urbanchunks.results.label_table import ResultKeyColumns


@command(LabelArguments)
def label(arguments: LabelArguments, resources: Resources) -> Result:
    """Turn a result's clusters into named classes, or correct its map, in a new result.

    Returns
    -------
    Result
        Its model has the names too, and `predict` applies them.

    Examples
    --------
    >>> import numpy as np, urbanchunks
    >>> np.save("x.npy", np.array([[0.0], [5.0], [9.0]]))
    >>> clusters = urbanchunks.cluster("x.npy", k=3)
    >>> named = urbanchunks.label(clusters, "named", {"high": [1, 2], "low": 0})
    >>> named.labels.values.tolist()
    [1.0, 0.0, 0.0]
    """
    old = Result.open(arguments.result)
    with (
        Executor(resources) as executor,
        OutputTransaction(arguments.output, RESULT, arguments.force) as transaction,
    ):
        job = _LabelJob(arguments, old, executor)
        zones = _read_zones(arguments.zones, job.zone_layer, old)
        transaction.begin("label")
        locations = [old.location, transaction.plan_file, *job.reference_locations]
        with executor.start_scheduler(add_zonal_memory(job.estimate_memory(), zones), locations):
            labelling_output, provenance = job.write_labels(transaction)
            write_result(
                transaction,
                executor,
                labelling_output,
                provenance,
                model=job.build_model(),
                store=old.find_store(),
                keys=None if old.label_map.grid else _find_row_keys(old),
                zones=zones,
            )
    return Result.open(transaction.location)


class _LabelJob:
    """The validated inputs of `label`. `step` is final after `write_labels`."""

    def __init__(self, arguments: LabelArguments, old: Result, executor: Executor) -> None:
        self._arguments, self._old, self._executor = arguments, old, executor
        overwrite = arguments.overwrite and filesystem.resolve_location(arguments.overwrite)
        if not overwrite or split_file_location(overwrite) != (old.location, "labels.tif"):
            check_labels_unedited(old.location, old.label_map)
        self._named_classes = parse_class_specs(arguments.names, old.label_map.legend)
        _check_arguments(arguments, old, has_names=bool(self._named_classes))
        self.step = self._build_step([])
        self._reference_layer, self.zone_layer = select_layer_names(
            arguments.sheet, arguments.truth or overwrite, arguments.zones
        )
        self._truth = (
            self._open_reference_data(old.label_map, old.model) if arguments.truth else None
        )
        self._correction = self._open_correction() if overwrite else None
        self._reference_data = self._truth or self._correction

    @property
    def reference_locations(self) -> list[str]:
        return self._reference_data.worker_locations if self._reference_data else []

    def estimate_memory(self) -> MemoryEstimate:
        old_map = self._old.label_map
        estimate = self.step.estimate_memory(
            old_map.grid,
            math.prod(old_map.labels.chunks),
            writes_memberships=bool(old_map.memberships),
        )
        if self._reference_data:
            return estimate.combine_sequential(self._reference_data.estimate_memory())
        return estimate

    def write_labels(self, transaction: OutputTransaction) -> tuple[LabellingOutput, Provenance]:
        """Write the new label map's chunks, and return it with its provenance."""
        old, executor = self._old, self._executor
        table = overwrite = None
        if self._truth:
            table = self._truth.cross_tabulate(executor)
            self.step = self._build_step(_infer_classes(table, old.label_map.legend))
        _log_unnamed_clusters(self.step)
        if self._correction:
            overwrite = Overwrite.from_reference_data(
                self._correction, self.step, f"{transaction.scratch}/overwrite", executor
            )
            self.step = overwrite.relabelling
        executor.start_stage("Label samples")
        output = self.step.apply(
            old.label_map,
            clear_partial_result(transaction),
            overwrite.labels if overwrite else None,
        )
        corrections = self._log_corrections(output, overwrite)
        output = replace(output, quality=pool_profiles(old, self.step))
        if corrections and output.quality:
            log_note("The profiles describe each class's cells before the corrections.")
        return output, replace(
            _derive_provenance(old),
            report_title=self._arguments.title or old.report_title,
            corrections=[*old.corrections, *corrections],
            accuracy=self._measure_accuracy(table, output) if table else None,
        )

    def build_model(self) -> Model | None:
        """Return the old result's model followed by `step`, or None if it has no model."""
        return self._old.model and RelabelledModel.from_base_model(self._old.model, self.step)

    def _build_step(self, inferred_classes: list[NamedClass]) -> Relabelling:
        return build_relabelling(
            [*self._named_classes, *inferred_classes],
            self._old.label_map.legend,
            self._old.cluster_sizes.tolist(),
            self._arguments.min_area,
        )

    def _open_reference_data(self, label_map: LabelMap, model: Model | None) -> ReferenceData:
        arguments = self._arguments
        return open_reference_data(
            arguments.truth or arguments.overwrite or (),
            label_map,
            field=arguments.field,
            sheet=self._reference_layer,
            classes=arguments.classes,
            model=model,
            is_correction=not arguments.truth,
        )

    def _open_correction(self) -> CoverageReferenceData:
        correction = self._open_reference_data(self._old.label_map, self._old.model)
        if not isinstance(correction, CoverageReferenceData):
            raise UserError(
                t"{Option('overwrite')} needs polygons or a raster, but {correction.location} has "
                t"points."
            )
        return correction

    def _log_corrections(self, output: LabellingOutput, overwrite: Overwrite | None) -> list[str]:
        """Log the areas that overwriting and sieving changed, and return those notes."""
        grid, messages = output.label_map.grid, []
        size_changes = output.cluster_sizes - self.step.sum_by_class(self._old.cluster_sizes)
        if grid and overwrite:
            messages.append(overwrite.describe_changes(grid.cell_m2))
            size_changes -= overwrite.size_changes
        if grid and self.step.min_area_m2:
            messages.append(describe_sieve(self.step, size_changes, grid.cell_m2))
        for message in messages:
            log_note(message)
        return [message.render(self._executor.resources.option_syntax) for message in messages]

    def _measure_accuracy(self, table: ContingencyTable, output: LabellingOutput) -> JsonObject:
        """Return the new labels' accuracy, given the `table` of the old labels."""
        assert self._truth
        model = self.build_model()
        has_new_aliases = model and model.get_class_aliases() != self._truth.class_aliases
        if self.step.min_area_m2 or has_new_aliases:
            truth = self._open_reference_data(output.label_map, model)
            table = truth.cross_tabulate(self._executor)
        else:
            truth = replace(self._truth, label_map=output.label_map)
            table = replace(
                table, counts=self.step.sum_by_class(table.counts), has_same_legend=False
            )
        accuracy = measure_accuracy(
            truth, table, output.cluster_sizes, unweighted=self._arguments.unweighted
        )
        return accuracy.to_json() | {"truth": truth.location}


def _check_arguments(arguments: LabelArguments, old: Result, *, has_names: bool) -> None:
    overwrite, reference = Option("overwrite"), arguments.truth or arguments.overwrite
    if not (has_names or reference or arguments.min_area is not None):
        raise UserError(
            t"There is nothing to do. Give names, {TRUTH_OPTION}, {overwrite} or "
            t"{Option('min_area')}."
        )
    if (arguments.field or arguments.classes) and not reference:
        raise UserError(
            t"{Option('field')} and {Option('classes')} need {TRUTH_OPTION} or {overwrite}."
        )
    if arguments.truth and arguments.overwrite:
        raise UserError(
            t"{TRUTH_OPTION} and {overwrite} would share {Option('field')}, {Option('sheet')} and "
            t"{Option('classes')}. Run label once for each."
        )
    if arguments.overwrite and not old.label_map.grid:
        raise UserError(t"{overwrite} needs a map, but these samples are rows.")


def _read_zones(
    location: filesystem.Location | None, layer_name: str | None, old: Result
) -> Zones | None:
    """Return the zones at `location`, or else those that `old` was made with."""
    grid = old.label_map.grid
    if location is not None or "zones.csv" not in old.entries:
        return read_zones(location, grid, layer_name=layer_name)
    reason = "the result does not record their file"
    if source := old.zone_source:
        try:
            return read_zones(source["file"], grid, layer_name=source["layer"])
        except UserError as error:
            reason = str(error).removesuffix(".")
    log_note(t"The result's zones are omitted: {reason}. Give them with {Option('zones')}.")
    return None


def _infer_classes(table: ContingencyTable, legend: Legend) -> list[NamedClass]:
    """Assign each label the reference class of the same name, or else its majority class."""
    with capture_notes():  # the final assessment logs them
        accuracy = build_confusion_matrix(
            replace(table, has_same_legend=False), legend, keep_names=True
        )
    if any(
        name not in (None, entry.name)
        for name, entry in zip(accuracy.matched_classes, legend, strict=True)
    ):
        log_note("The names come from the truth, so the accuracy against it is optimistic.")
    return [
        NamedClass(
            name, tuple(j for j, match in enumerate(accuracy.matched_classes) if match == name)
        )
        for name in accuracy.class_names
    ]


def _log_unnamed_clusters(relabelling: Relabelling) -> None:
    unnamed = {
        old: new
        for old, new in enumerate(relabelling.class_by_label)
        if not relabelling.legend[new].name
    }
    if 0 < len(unnamed) < len(relabelling.class_by_label):
        moved = [f"{old} is now {new}" for old, new in unnamed.items() if old != new]
        log_note(
            f"{len(unnamed)} cluster(s) have no name, and follow the classes"
            + (f": {format_names(moved)}." if moved else ".")
        )


def _derive_provenance(source_result: Result) -> Provenance:
    """Return the provenance of a one-pass result made from `source_result`, with no fit metrics."""
    retained_fields = Provenance(
        **{value.name: getattr(source_result, value.name) for value in fields(Provenance)}
    )
    return replace(
        retained_fields,
        made_from=source_result.location,
        passes=1,
        quality={},
        history=[],
        k_scores=None,
        accuracy=None,
    )


def _find_row_keys(source_result: Result) -> KeyColumns | ResultKeyColumns | None:
    """Return the store's key columns, which are exact, or else those of `source_result`."""
    from urbanchunks.results.label_table import ResultKeyColumns

    store = source_result.find_store()
    return store.keys if store else ResultKeyColumns.from_result(source_result.location)
