"""Ingest of arrays and tables: a sample is a row."""

import logging
from dataclasses import dataclass
from functools import partial

import numpy as np

from urbanchunks.engine.limits import CHUNK_BYTES, MAX_FEATURES
from urbanchunks.engine.runtime.memory import MB, MemoryEstimate
from urbanchunks.engine.runtime.stages import StageRunner, estimate_driver_bytes
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.keys import KeyColumns
from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.io import sample_writer
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.tables import ingest_notes, ingest_setup, profiling
from urbanchunks.tables.column_selection import ColumnSelection
from urbanchunks.tables.ingest_statistics import (
    bound_outliers,
    check_sentinel_values,
    fit_preprocessing,
    weigh_indicators,
)
from urbanchunks.tables.options import TableOptions
from urbanchunks.tables.preprocessing import apply_preprocessing
from urbanchunks.tables.profiling import ColumnQuantiles, TableProfile
from urbanchunks.tables.reshaping.long_format import log_pivot_suggestion
from urbanchunks.tables.reshaping.pipeline import Reshaper
from urbanchunks.tables.sample_weights import write_weights
from urbanchunks.tables.table import Table
from urbanchunks.tables.tiling import TiledTables
from urbanchunks.tables.units import check_model_units, check_no_fractions, find_common_units

# Measured, with a margin: a task's blocks and their copies, and the driver's overhead.
_TABLE_TASK_BYTES, _MATRIX_TASK_BYTES = 4 * CHUNK_BYTES, 3 * CHUNK_BYTES
_PROFILE_BYTES, _BYTES_PER_COLUMN = 60 * MB, 2000


@dataclass(frozen=True)
class IngestedRows:
    """The arrays and metadata of a store ingested from tables or matrices."""

    feature_names: list[str]
    scale_factors: list[float]
    input_kind: str  # "table" or "matrix"
    arrays: dict[str, ChunkedArray]  # `features`, and perhaps `weights`
    preprocessing: Preprocessing
    keys: KeyColumns | None


class TableIngest:
    """Concatenates the rows of the inputs into a store. The constructor reads only headers."""

    def __init__(
        self, inputs: list[InputFile], options: TableOptions, memory_budget_bytes: int
    ) -> None:
        ingest_setup.validate_table_options(inputs, options)
        self.options = options
        self.model_preprocessing = options.model_preprocessing
        self.skipped_files = ingest_setup.find_companion_files(inputs)
        skipped_files = set(self.skipped_files)
        self.data_files = [file for file in inputs if file not in skipped_files]
        tables = list(ingest_setup.open_tables(self.data_files, options))
        self.is_matrix = tables[0].is_matrix
        self.reshaper = Reshaper(tables, options, memory_budget_bytes)
        self.preprocessing = ingest_setup.build_initial_preprocessing(self.tables[0], options)
        if not self.reshaper.derives_features:
            self._add_selected_columns()

    @property
    def tables(self) -> list[Table]:
        """The tables, after the reshaping steps that have run."""
        return self.reshaper.tables

    @property
    def selection(self) -> ColumnSelection:
        """The columns of `tables`."""
        return self.reshaper.selection

    @property
    def max_feature_count(self) -> int:
        """An upper bound that is known before `run`."""
        return MAX_FEATURES if self.reshaper.derives_features else len(self.selection.features)

    def _add_selected_columns(self) -> None:
        table, units = self.tables[0], find_common_units(self.tables, self.selection)
        self.preprocessing = ingest_setup.add_selected_columns(
            self.preprocessing, table, self.selection, units, self.options
        )
        self.unsigned_percentages = check_model_units(self.preprocessing, units, str(table.file))

    @property
    def memory_estimate(self) -> MemoryEstimate:
        """The estimated memory use of `run`."""
        resident_bytes = (
            max(table.resident_bytes for table in self.tables) + self.reshaper.task_bytes
        )
        driver_bytes = estimate_driver_bytes(len(self.data_files)) + _BYTES_PER_COLUMN * len(
            self.selection.features
        )
        if self.is_matrix and not self._needs_profile and self.preprocessing.is_identity:
            return MemoryEstimate(_MATRIX_TASK_BYTES + resident_bytes, driver_bytes)
        return MemoryEstimate(_TABLE_TASK_BYTES + resident_bytes, driver_bytes + _PROFILE_BYTES)

    def run(self, stage_runner: StageRunner, staging_directory: str) -> IngestedRows:
        """Read the inputs, fit the preprocessing, and write the arrays to `staging_directory`."""
        ingest_notes.log_input_notes(self.skipped_files, self.tables, self.selection)
        is_prediction = self.model_preprocessing is not None
        if self.reshaper.derives_features:
            self.preprocessing = self.reshaper.run(stage_runner, self.preprocessing)
            self._add_selected_columns()
        tiled = TiledTables(self.tables, self.selection, stage_runner, staging_directory)
        if tiled.code_cells:
            self._drop_code_columns(tiled.code_cells)
        if not is_prediction:
            log_pivot_suggestion(self.tables[0], self.selection, tiled.row_count)
        profile, quantiles = self._profile_columns(tiled, stage_runner)
        features, scale_factors = self._write_features(
            tiled, profile, quantiles, stage_runner, staging_directory
        )
        ingest_notes.log_missing_values(self.preprocessing, profile, features)
        arrays = {"features": features}
        if weight := self.selection.weight_column:
            column = tiled.stack_columns([weight])
            arrays["weights"] = write_weights(
                column, self.preprocessing, features, stage_runner, staging_directory
            )
        if (keys := tiled.get_keys(staging_directory)) and keys.names:
            ingest_notes.log_key_columns(keys.names, is_prediction=is_prediction)
        kind = "matrix" if self.is_matrix else "table"
        names = list(self.preprocessing.columns)
        return IngestedRows(names, scale_factors, kind, arrays, self.preprocessing, keys)

    def _drop_code_columns(self, code_cells: dict[str, str]) -> None:
        """Leave out the features that have a code below the rows that gave their types."""
        columns = format_names(
            [f"{name!r} (such as {cell!r})" for name, cell in code_cells.items()]
        )
        self.selection.features = [n for n in self.selection.features if n not in code_cells]
        remedy = t"If those are missing values, add them to {Option('gaps')}."
        if not self.selection.features:
            raise UserError(t"Each column of numbers also has codes: {columns}. {remedy}")
        log_note(t"Left out the columns {columns}, which have codes. {remedy}", logging.WARNING)
        self._add_selected_columns()

    def _profile_columns(
        self, tiled_tables: TiledTables, stage_runner: StageRunner
    ) -> tuple[TableProfile | None, ColumnQuantiles | None]:
        """Profile the columns if necessary, and fit the preprocessing unless a model has it."""
        if not self._needs_profile:
            return None, None
        profile = profiling.profile_columns(
            tiled_tables.stack_columns(self.selection.features), self.preprocessing, stage_runner
        )
        if self.model_preprocessing:
            check_sentinel_values(self.preprocessing, profile, is_prediction=True)
            extremes, source = np.array([profile.minima, profile.maxima]), str(self.tables[0].file)
            check_no_fractions(self.preprocessing, self.unsigned_percentages, extremes, source)
            return profile, None
        self.preprocessing, quantiles = fit_preprocessing(
            self.preprocessing,
            profile,
            self.selection.explicit_features,
            is_robust=self.options.scale == "robust",
        )
        return profile, quantiles

    def _write_features(
        self,
        tiled_tables: TiledTables,
        profile: TableProfile | None,
        quantiles: ColumnQuantiles | None,
        stage_runner: StageRunner,
        staging_directory: str,
    ) -> tuple[ChunkedArray, list[float]]:
        """Write the features, and return them with their scale factors."""
        names = list(self.preprocessing.columns)
        scale = self.options.scale
        indices_by_field, categories = (
            self._group_list_features(names),
            self.preprocessing.categories,
        )
        indicators = [indices_by_field.pop(name) for name in categories if name in indices_by_field]
        vectors = [each for each in indices_by_field.values() if scale == "auto" and len(each) > 1]
        if scale == "auto":
            has_one_unit = self.is_matrix or any(len(vector) == len(names) for vector in vectors)
            scale = "none" if has_one_unit or self.preprocessing.normalise else "standard"
        features, factors = sample_writer.write_rows(
            stage_runner,
            staging_directory,
            tiled_tables.stack_columns(names),
            scale != "none" and not self.model_preprocessing,
            self.options.compression,
            None
            if self.preprocessing.is_identity
            else partial(apply_preprocessing, self.preprocessing),
            keeps_incomplete_rows=self.preprocessing.missing_policy == "marginalise",
        )
        deviations = 1 / np.array(factors)
        if quantiles and scale == "robust":
            spread = quantiles.get_quantiles(0.75) - quantiles.get_quantiles(0.25)
            factors = np.divide(1, spread, out=np.array(factors), where=spread > 0).tolist()
        elif profile and quantiles and scale == "standard":
            if self.options.scale == "auto":
                self.preprocessing, factors = bound_outliers(
                    self.preprocessing,
                    profile,
                    quantiles,
                    factors,
                    set().union(*vectors, *indicators),
                )
                ingest_notes.log_outlier_bounds(self.preprocessing)
            ingest_notes.log_heavy_tails(names, quantiles, factors)
            factors = quantiles.pool_scale_factors(factors, vectors)
        if quantiles and scale != "none":
            factors = weigh_indicators(factors, deviations, indicators)
        return features, factors

    def _group_list_features(self, names: list[str]) -> dict[str, list[int]]:
        """Return the positions of the features that come from each column of lists."""
        vectors: dict[str, list[int]] = {}
        for j, name in enumerate(names):
            if field := self.selection.get_list_field(name):
                vectors.setdefault(field, []).append(j)
        return vectors

    @property
    def _needs_profile(self) -> bool:
        needs_statistics = (
            self.preprocessing.missing_policy != "skip" or self.options.scale == "robust"
        )
        return not self.is_matrix or (needs_statistics and not self.model_preprocessing)
