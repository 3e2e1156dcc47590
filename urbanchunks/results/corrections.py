"""Corrections of a map by the user's polygons or raster, and descriptions of their effect."""

from dataclasses import dataclass, replace

import numpy as np

from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.chunked_array import ChunkedArray, get_fill_value
from urbanchunks.engine.storage.label_map import Legend, get_label_dtype
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names, select_area_format
from urbanchunks.gis.accuracy.label_burner import LabelBurner
from urbanchunks.gis.accuracy.reference_data import CoverageReferenceData
from urbanchunks.io.class_names import get_class_names, normalise_class_name
from urbanchunks.messages import Message, Option, build_message
from urbanchunks.notes import log_note
from urbanchunks.results.class_assignment import append_class
from urbanchunks.results.legend import format_label
from urbanchunks.results.relabel import Relabelling


@dataclass(frozen=True)
class Overwrite:
    """The user's classes as labels on the map's grid, and the cells that they change."""

    location: str  # of the user's file
    relabelling: Relabelling  # with any new classes
    labels: ChunkedArray  # the fill value where the user gives no class
    cell_counts: np.ndarray  # (label before, label after), in the legend of `relabelling`

    @classmethod
    def from_reference_data(
        cls,
        correction: CoverageReferenceData,
        relabelling: Relabelling,
        scratch_location: str,
        executor: Executor,
    ) -> Overwrite:
        """Match the classes of `correction` to labels, and write those at `scratch_location`."""
        table, old_map = correction.cross_tabulate(executor), correction.label_map
        relabelling, label_by_name = _match_classes(table.class_names, old_map.legend, relabelling)
        counts = np.zeros((len(relabelling.legend),) * 2, np.int64)
        pairs = np.ix_(relabelling.class_by_label, list(label_by_name.values()))
        np.add.at(counts, pairs, table.counts)
        dtype = get_label_dtype(len(relabelling.legend))
        shape, chunks = old_map.labels.shape, old_map.labels.chunks
        labels = ChunkedArray(scratch_location, shape, chunks, dtype, "C", get_fill_value(dtype))
        filesystem.remove(scratch_location)  # an interrupted run's
        codes = {c: label_by_name[n] for c, n in table.name_by_code.items() if n in label_by_name}
        correction.burn_labels(LabelBurner(labels, codes), executor)
        return cls(correction.location, replace(relabelling, had_overwrite=True), labels, counts)

    @property
    def size_changes(self) -> np.ndarray:
        """The number of cells that each label gains."""
        return np.asarray(self.cell_counts.sum(axis=0) - self.cell_counts.sum(axis=1))

    def describe_changes(self, cell_m2: float) -> Message:
        """Return a sentence that gives the changed areas, largest first."""
        names = get_class_names(self.relabelling.legend)
        areas_m2 = self.cell_counts * cell_m2
        np.fill_diagonal(areas_m2, 0)
        format_area = select_area_format(areas_m2.flat)
        changes = [
            f"{format_area(areas_m2[old, new])} from {names[old]} to {names[new]}"
            for old, new in sorted(np.argwhere(areas_m2), key=lambda pair: -areas_m2[*pair])
        ]
        effect = format_names(changes) or "no cell"
        return build_message(t"{Option('overwrite')} with {self.location} changed {effect}.")


def _match_classes(
    class_names: list[str], old_legend: Legend, relabelling: Relabelling
) -> tuple[Relabelling, dict[str, int]]:
    """Return `relabelling` with the classes that it lacks, and the new label of each name."""
    label_by_name = {}
    for name in class_names:
        is_code = name.lstrip("-").isdecimal()
        if (label := _find_label(name, old_legend)) is not None:
            label = relabelling.class_by_label[label]
        elif is_code:
            raise UserError(
                t"{Option('overwrite')} has the code {name}, but the result's labels are 0 to "
                t"{len(old_legend) - 1}. Name it, as in {Option('classes', {'water': name})}."
            )
        elif (label := _find_label(name, relabelling.legend)) is None:
            log_note(f"The result has no class {name!r}, so it is added.")
            label, relabelling = len(relabelling.legend), append_class(relabelling, name)
        if is_code:
            log_note(
                t"The codes of {Option('overwrite')} are taken as the result's label numbers. "
                t"If they are not, use {Option('classes')}."
            )
        label_by_name[name] = label
    return relabelling, label_by_name


def _find_label(name: str, legend: Legend) -> int | None:
    """Return the label that has `name` in a table or a map's legend, or else as its number."""
    spellings = [
        *((class_name, label) for label, class_name in enumerate(get_class_names(legend))),
        *((format_label(label, entry), label) for label, entry in enumerate(legend)),
        *((str(label), label) for label in range(len(legend))),
    ]
    exact = (label for spelling, label in spellings if spelling == name)
    key = normalise_class_name(name)
    similar = (label for spelling, label in spellings if normalise_class_name(spelling) == key)
    return next(exact, next(similar, None))


def describe_sieve(relabelling: Relabelling, size_changes: np.ndarray, cell_m2: float) -> Message:
    """Return a sentence that gives the area that each label gained or lost in sieving."""
    format_area = select_area_format(abs(size_changes) * cell_m2)
    changes = [
        f"{name} {'+' if count > 0 else '-'}{format_area(abs(count) * cell_m2)}"
        for name, count in zip(get_class_names(relabelling.legend), size_changes, strict=True)
        if count
    ]
    effect = f"the areas: {format_names(changes)}" if changes else "no class's area"
    return build_message(t"{Option('min_area', relabelling.min_area_m2)} changed {effect}.")
