"""The base class of reference data, and its cross-tabulation with a label map."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from urbanchunks.engine.data import reduction
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MemoryEstimate
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.engine.storage.label_map import LabelMap
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.gis.accuracy.area_estimates import CheckPoints
from urbanchunks.gis.accuracy.class_codes import infer_class_names
from urbanchunks.gis.accuracy.label_burner import LabelBurner
from urbanchunks.io.class_names import normalise_class_name
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

MAX_REFERENCE_CLASSES = 1000  # more values than this are measurements or identifiers
_MAX_PENDING_COUNTS = 16  # waiting to be merged


@dataclass(frozen=True)
class CodeLabelCounts:
    """Sample counts by reference code: one for each of k labels, then one for unlabelled."""

    by_code: dict[int, np.ndarray] = field(default_factory=dict)
    conflict_count: int = 0  # samples with several reference classes

    @classmethod
    def from_pairs(cls, labels: np.ndarray, codes: np.ndarray, k: int) -> CodeLabelCounts:
        """Count (label, code) pairs. `labels` may hold the fill value; `codes` are integers."""
        if not codes.size:
            return cls()
        low, high = int(codes.min()), int(codes.max())
        if high - low < MAX_REFERENCE_CLASSES:
            present = np.arange(low, high + 1)
            bin_indices = codes.astype(np.intp) - low
        else:
            present, bin_indices = np.unique(codes, return_inverse=True)
            _check_class_count(len(present))
        bin_indices *= k + 1
        bin_indices += np.minimum(labels, k)
        counts = np.bincount(bin_indices.ravel(), minlength=len(present) * (k + 1)).reshape(
            -1, k + 1
        )
        return cls(
            {int(present[index]): counts[index].copy() for index in np.flatnonzero(counts.any(1))}
        )

    def __add__(self, other: CodeLabelCounts) -> CodeLabelCounts:
        merged = dict(self.by_code)
        for code, counts in other.by_code.items():
            merged[code] = merged.get(code, 0) + counts
        return CodeLabelCounts(merged, self.conflict_count + other.conflict_count)


def _check_class_count(class_count: int) -> None:
    if class_count > MAX_REFERENCE_CLASSES:
        raise UserError(
            t"The truth has over {MAX_REFERENCE_CLASSES:,} different values, so they are not "
            t"classes. See {Option('field')}."
        )


@dataclass(frozen=True)
class ContingencyTable:
    """Sample counts by label and reference class."""

    counts: np.ndarray  # (label, class)
    class_names: list[str]  # of the classes
    sample_unit: str  # what was counted: cells, points or rows
    unlabelled_count: int = 0  # samples with a class but no label, which are not in `counts`
    has_same_legend: bool = False  # whether the reference is a result with the same clusters
    name_by_code: Mapping[int, str] = field(default_factory=dict)  # of the codes that have a class

    @property
    def majority_classes(self) -> list[str | None]:
        """Each label's most frequent class, or None if it has no reference samples."""
        return [self.class_names[row.argmax()] if row.any() else None for row in self.counts]


@dataclass(frozen=True, kw_only=True)
class ReferenceData(ABC):
    """Reference data, opened for one label map."""

    location: str
    label_map: LabelMap
    # The user's names, by code or name.
    class_name_overrides: Mapping[str, str] = field(default_factory=dict)
    # The map's classes, by the normalised names that they had before `label`.
    class_aliases: Mapping[str, str] = field(default_factory=dict)
    infers_class_names: bool = True  # of numeric codes, from their agreement with the map

    @property
    def k(self) -> int:
        """The number of labels."""
        return len(self.label_map.legend)

    @property
    def grid(self) -> Grid:
        """The label map's grid."""
        assert self.label_map.grid
        return self.label_map.grid

    @property
    def worker_locations(self) -> list[str]:
        """The locations that remote workers must be able to read."""
        return [self.label_map.labels.location, self.location]

    @abstractmethod
    def estimate_memory(self) -> MemoryEstimate:
        """Return the memory that `cross_tabulate` takes."""

    @abstractmethod
    def count_samples(self, executor: Executor) -> CodeLabelCounts:
        """Count the samples by code and label."""

    @abstractmethod
    def get_class_name(self, code: int) -> str | None:
        """Return the class that a code stands for, or None if it is no class."""

    @property
    def sample_unit(self) -> str:
        """The unit of the sample counts: cells, points or rows."""
        return "cells" if self.label_map.grid else "rows"

    def format_code(self, code: int) -> str:
        """Return a code as the user would see it in the file."""
        return str(code)

    def read_check_points(self, class_index_by_code: Mapping[int, int]) -> CheckPoints:
        """Return the points that have a label and a class, if `sample_unit` is points."""
        raise NotImplementedError

    def cross_tabulate(self, executor: Executor) -> ContingencyTable:
        """Count the samples that have both a label and a class.

        Call this inside `executor.start_scheduler`.
        """
        executor.start_stage("Compare with the map")
        counts = self.count_samples(executor)
        by_name = dict[str, np.ndarray]()
        unnamed, name_by_code = {}, {}
        for code, name in self._match_class_names(counts).items():
            column = counts.by_code[code]
            if name:
                by_name[name] = by_name.get(name, 0) + column
                name_by_code[code] = name
            else:
                unnamed[self.format_code(code)] = int(column[:-1].sum())
        table = replace(self._build_contingency_table(by_name), name_by_code=name_by_code)
        self._log_warnings(table, counts.conflict_count, unnamed)
        return table

    def _match_class_names(self, counts: CodeLabelCounts) -> dict[int, str | None]:
        """Return each code's class: the user's name for it, or else its alias or its own name."""
        overrides, names, used_aliases = self.class_name_overrides, {}, {}
        unused_overrides = set(overrides)
        for code, name in sorted(self._resolve_class_names(counts).items()):
            code_text = self.format_code(code)
            unused_overrides -= {code_text, name}
            if override := overrides.get(code_text, overrides.get(name or "")):
                name = override
            elif alias := self.class_aliases.get(normalise_class_name(name or "")):
                used_aliases[name], name = alias, alias
            names[code] = name
        if unused_overrides:
            log_note(
                t"{Option('classes')} names {format_names(sorted(unused_overrides))}, "
                t"which the truth lacks on this map."
            )
        if matches := [f"{name} as {alias}" for name, alias in used_aliases.items()]:
            log_note(
                t"Classes that label renamed or merged count as their new class: "
                t"{format_names(matches)}. To change that, use {Option('classes')}."
            )
        return names

    def _resolve_class_names(self, counts: CodeLabelCounts) -> dict[int, str | None]:
        """Return the class name of each code, inferred if the reference has only numbers."""
        names = {code: self.get_class_name(code) for code in counts.by_code}
        numeric_codes = {
            code: int(name) for code, name in names.items() if name and name.isdecimal()
        }
        if (
            not self.infers_class_names
            or len(numeric_codes) < len(names)
            or self.class_name_overrides.keys() >= set(names.values())
        ):
            return names
        counts_by_code = {numeric_codes[code]: n[:-1] for code, n in counts.by_code.items()}
        inferred_names = infer_class_names(counts_by_code, self.label_map.legend)
        return {code: inferred_names.get(numeric_codes[code], name) for code, name in names.items()}

    def _build_contingency_table(self, counts_by_class: dict[str, np.ndarray]) -> ContingencyTable:
        labelled_counts = {
            name: column[:-1] for name, column in counts_by_class.items() if column[:-1].any()
        }
        if not labelled_counts:
            raise UserError(
                f"{self.location} gives no class to any labelled sample. Check that it is "
                "classified, and that it covers the same place, in the CRS that it declares."
            )
        _check_class_count(len(labelled_counts) - self.k)
        unlabelled = sum(int(column[-1]) for column in counts_by_class.values())
        return ContingencyTable(
            np.column_stack(list(labelled_counts.values())),
            list(labelled_counts),
            self.sample_unit,
            unlabelled,
        )

    def _log_warnings(
        self, table: ContingencyTable, conflict_count: int, unnamed_counts: dict[str, int]
    ) -> None:
        if conflict_count:
            log_note(
                f"{conflict_count:,} cells lie in polygons of different classes. "
                "The smallest counts."
            )
        if excluded_count := sum(unnamed_counts.values()):
            log_note(
                t"Left out {excluded_count:,} {table.sample_unit} whose code "
                t"({format_names(list(unnamed_counts))}) names no class. To count one, name it "
                t"with {Option('classes')}."
            )
        if table.unlabelled_count:
            log_note(
                f"Left out {table.unlabelled_count:,} {table.sample_unit} "
                "that have a class but no label, because the result has no data there."
            )

    def _estimate_counting_memory(
        self, task_bytes: int, class_count: int, driver_bytes: int = 0
    ) -> MemoryEstimate:
        """Estimate the memory of tasks that each count up to `class_count` classes."""
        counts = 8 * (self.k + 1) * class_count
        return MemoryEstimate(task_bytes + 3 * counts, driver_bytes + _MAX_PENDING_COUNTS * counts)

    def _sum_job_counts(
        self, job_ids: Sequence[int], count_job: Callable[[int], CodeLabelCounts], job_bytes: int
    ) -> CodeLabelCounts:
        """Add up the counts of jobs that each read about `job_bytes` bytes."""
        if not job_ids:
            return CodeLabelCounts()
        return reduction.reduce_chunks(
            "count-truth", job_ids, count_job, operator.add, chunk_bytes=job_bytes
        )


class CoverageReferenceData(ReferenceData):
    """Reference data that gives classes to areas of the map: polygons or rasters."""

    @abstractmethod
    def burn_labels(self, burner: LabelBurner, executor: Executor) -> None:
        """Pass the code of each cell that has one to `burner`."""


def drop_code(counts: CodeLabelCounts, code: int) -> CodeLabelCounts:
    """Return `counts` without `code`, which marks samples with no reference class."""
    return replace(counts, by_code={c: n for c, n in counts.by_code.items() if c != code})
