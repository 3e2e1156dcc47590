"""Converts raw tables in memory to a model's features, without writing a store."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from urbanchunks.engine.data.array_types import get_array_type, is_data
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.resources import Resources
from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage.features import Features
from urbanchunks.io.input_file import InputFile
from urbanchunks.tables.ingest_setup import open_tables
from urbanchunks.tables.options import TableOptions
from urbanchunks.tables.preprocessing import apply_preprocessing
from urbanchunks.tables.readers.in_memory import InMemoryInput
from urbanchunks.tables.reshaping.pipeline import Reshaper
from urbanchunks.tables.table import ReadRequest
from urbanchunks.tables.units import check_model_units, check_no_fractions, find_common_units

_TABLE_TYPES = ("pandas", "dask_frame", "arrow")


def iter_feature_blocks(
    features: Features, data: object
) -> Iterator[tuple[np.ndarray, dict[str, pa.Array]]]:
    """Yield blocks of the features of `data`. If its rows were grouped, each has the keys."""
    options = TableOptions(model_features=features)
    tables = open_tables(_wrap_inputs(data, options.is_join), options)
    # Partitions are computed here, since remote workers cannot reach the temporary directory.
    reshaper = Reshaper([replace(table, dask_partitions=()) for table in tables], options, 0)
    with ExitStack() as stack:
        if reshaper.derives_features:
            executor = stack.enter_context(Executor(Resources(progress=False)))
            directory = stack.enter_context(TemporaryDirectory(prefix="urbanchunks-"))
            reshaper.run(StageRunner(executor, directory), features.preprocessing)
        yield from _iter_reshaped_blocks(reshaper, features)


def _wrap_inputs(data: object, is_join: bool) -> list[InputFile]:
    tables = data if is_join and isinstance(data, list | tuple) else ()
    if tables and all(get_array_type(table) in _TABLE_TYPES for table in tables):
        return list(map(InMemoryInput.from_data, tables))
    return [InMemoryInput.from_data(data if is_data(data) else np.asarray(data, float))]


def _iter_reshaped_blocks(
    reshaper: Reshaper, features: Features
) -> Iterator[tuple[np.ndarray, dict[str, pa.Array]]]:
    preprocessing, selection = features.preprocessing, reshaper.selection
    units = find_common_units(reshaper.tables, selection)
    unsigned = check_model_units(preprocessing, units, "the data")
    key_names = selection.keys if reshaper.grouping else []
    for table, columns in zip(reshaper.tables, selection.table_columns, strict=True):
        numeric_columns, key_columns = (
            tuple(columns[name] for name in names) for names in (preprocessing.columns, key_names)
        )
        request = ReadRequest(numeric_columns, key_columns, allows_totals=True)
        for values, arrays in table.iter_blocks(request):
            check_no_fractions(preprocessing, unsigned, values, "the data")
            keys = {c.name: a.cast(c.arrow_type) for c, a in zip(key_columns, arrays, strict=True)}
            yield apply_preprocessing(preprocessing, values), keys
