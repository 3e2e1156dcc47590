"""Applies the reshaping steps in order: the join, one-hot encoding, and grouping."""

from dataclasses import replace

from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.engine.storage.schemas import Grouping
from urbanchunks.messages import Option
from urbanchunks.tables.column_selection import (
    ColumnSelection,
    check_feature_count,
    select_columns,
    select_model_columns,
)
from urbanchunks.tables.merged_schema import MergedSchema
from urbanchunks.tables.options import TableOptions
from urbanchunks.tables.readers.registry import has_cells
from urbanchunks.tables.reshaping import database, plan
from urbanchunks.tables.reshaping.categories import encode_tables, find_categories
from urbanchunks.tables.reshaping.grouping import RowGrouper
from urbanchunks.tables.reshaping.join import join_tables
from urbanchunks.tables.table import Table
from urbanchunks.tables.units import find_common_units

_OPTION_NAMES = ("join", "categorical", "group_by", "pivot", "time_zone", "aggregate")


class Reshaper:
    """Selects the columns of raw tables, and reshapes them. The constructor reads no rows.

    `tables` and `selection` describe the raw columns until `run` replaces them.
    """

    def __init__(
        self, tables: list[Table], options: TableOptions, memory_budget_bytes: int
    ) -> None:
        self.options, self.model = options, options.model_preprocessing
        self.join_keys = options.join or self._get_model_join_keys(tables)
        for table in tables:
            if not has_cells(table):
                options.check_unset(f"{table.file}, which is a matrix or a store", *_OPTION_NAMES)
        self.tables: list[Table] = (
            [join_tables(tables, self.join_keys, memory_budget_bytes)] if self.join_keys else tables
        )
        self.grouping: Grouping | None = None
        self.categorical_names: list[str] = []
        self.selection = (
            self._select_model_columns(self.model) if self.model else self._select_columns()
        )
        if self.grouping:
            options.check_unset(t"the groups of {Option('group_by')}", "keep", "sample_weight")
        find_common_units(self.tables, self.selection)  # which grouping would hide

    def _get_model_join_keys(self, tables: list[Table]) -> tuple[str, str] | None:
        """Return the model's join, unless the input is already joined."""
        if self.model and self.model.join_keys and len(tables) > 1:
            is_joined = all(plan.has_columns(table, self.model.source_columns) for table in tables)
            return None if is_joined else self.model.join_keys
        return None

    def _select_columns(self) -> ColumnSelection:
        schema = MergedSchema(self.tables, ())
        self.grouping = plan.resolve_grouping(schema, self.options)
        self.categorical_names = plan.resolve_categorical_columns(schema, self.options)
        key_names = [key.column for key in self.grouping.all_keys] if self.grouping else []
        return select_columns(schema, self.options, {*key_names, *self.categorical_names})

    def _select_model_columns(self, model: Preprocessing) -> ColumnSelection:
        keep, columns = self.options.keep, self.options.columns
        if not plan.needs_reshaping(self.tables[0], model):
            return select_model_columns(self.tables, model, keep=keep, columns=columns)
        self.grouping, self.categorical_names = model.grouping, list(model.categories)
        return plan.select_source_columns(self.tables, model, keep=keep, columns=columns)

    @property
    def derives_features(self) -> bool:
        """Whether the features are only known after `run`."""
        return bool(self.grouping or self.categorical_names)

    @property
    def task_bytes(self) -> int:
        """The memory that grouping adds to a task."""
        return database.MEMORY_LIMIT_BYTES + database.LIBRARY_BYTES if self.grouping else 0

    def run(self, stage_runner: StageRunner, preprocessing: Preprocessing) -> Preprocessing:
        """Encode and group the tables. Return `preprocessing` with those steps."""
        if self.categorical_names:
            categories = preprocessing.categories or find_categories(
                stage_runner.executor, self.tables, self.selection, self.categorical_names
            )
            self.tables, self.selection = encode_tables(self.tables, self.selection, categories)
            preprocessing = replace(preprocessing, categories=categories)
        if self.grouping:
            preprocessing = self._group_rows(stage_runner, self.grouping, preprocessing)
        if self.model:
            self.selection = replace(self.selection, features=list(self.model.columns))
        check_feature_count(self.selection, self.tables[0])
        return preprocessing

    def _group_rows(
        self, stage_runner: StageRunner, grouping: Grouping, preprocessing: Preprocessing
    ) -> Preprocessing:
        raw = replace(preprocessing, columns=tuple(self.selection.features), grouping=None)
        grouper = RowGrouper(
            self.tables, self.selection, grouping, raw, is_prediction=self.model is not None
        )
        table, self.selection = grouper.run(stage_runner)
        self.tables = [table]
        return replace(
            preprocessing,
            grouping=grouper.grouping,
            nodata_exceptions=grouper.preprocessing.nodata_exceptions,
        )
