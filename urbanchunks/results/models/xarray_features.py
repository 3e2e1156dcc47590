"""Conversion of an xarray's columns to a model's features.

An array from `open_store` is validated and preprocessed as `urbanchunks.predict` does for its
store. Any other array contains raw columns, as a DataFrame does.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from urbanchunks.engine.data.array_types import is_grid
from urbanchunks.engine.data.store_tracking import get_store_features
from urbanchunks.engine.data.xarray_adapter import get_feature_names
from urbanchunks.engine.storage.features import Features
from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.engine.storage.row_reader import get_working_dtype
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.gis.features.compatibility import check_features_match, requires_preprocessing
from urbanchunks.messages import Option
from urbanchunks.tables.column_selection import select_model_columns
from urbanchunks.tables.preprocessing import apply_preprocessing
from urbanchunks.tables.readers.in_memory import describe_columns

if TYPE_CHECKING:
    import xarray

type RowTransform = Callable[[np.ndarray], np.ndarray]


def match_features(
    expected: Features, array: xarray.DataArray, dimension: Hashable
) -> RowTransform:
    """Return the function that converts rows of `array` to the `expected` features."""
    if array.attrs.get("scaled"):
        raise UserError(
            t"A model applies its own scale, but these features are already scaled. "
            t"Open the store without {Option('scaled', True)}."
        )
    names = get_feature_names(array, dimension)
    if stored := get_store_features(array):
        return _match_store_features(expected, stored, names, has_grid=is_grid(array))
    if array.name == "features" and expected.preprocessing.changes_values:
        raise UserError(
            "The array `features` has no recipe, so it may already be transformed. Open its store "
            "with urbanchunks.open_store or, if its values are raw, rename the array."
        )
    preprocessing = expected.preprocessing
    if names and (expected.recipe.input_kind != "matrix" or set(names) >= set(expected.names)):
        preprocessing = replace(preprocessing, n_unnamed=None)  # matches columns by name
    return _match_raw_columns(preprocessing, names, array.sizes[dimension])


def _match_store_features(
    expected: Features, stored: Features, names: list[str] | None, *, has_grid: bool
) -> RowTransform:
    """Match the features `names`, which may be a subset or a permutation of the `stored` ones."""
    if names is None or (stored.preprocessing.changes_values and set(names) != set(stored.names)):
        raise UserError(
            f"The `feature` coordinate must contain the store's features "
            f"({format_names(stored.names)}),"
            f" got {format_names(names) if names else 'no names'}."
        )
    store_indices = {name: index for index, name in enumerate(stored.names)}
    order = sorted(range(len(names)), key=lambda i: store_indices.get(names[i], len(store_indices)))
    actual = replace(stored, names=[names[index] for index in order])
    if requires_preprocessing(expected, actual, has_grid=has_grid):
        header = actual.names if actual.recipe.input_kind == "table" else None
        indices = _find_column_indices(expected.preprocessing, header, len(names))
        return partial(_preprocess_columns, expected.preprocessing, [order[i] for i in indices])
    check_features_match(expected, actual, "the dataset")
    return np.asarray if actual.names == names else partial(np.take, indices=order, axis=1)


def _match_raw_columns(
    preprocessing: Preprocessing, names: list[str] | None, column_count: int
) -> RowTransform:
    indices = _find_column_indices(preprocessing, names, column_count)
    return partial(_preprocess_columns, preprocessing, indices)


def _find_column_indices(
    preprocessing: Preprocessing, names: list[str] | None, column_count: int
) -> list[int]:
    columns = select_model_columns(
        [describe_columns(names, column_count)], preprocessing
    ).table_columns[0]
    return [columns[name].index for name in preprocessing.columns]


def _preprocess_columns(
    preprocessing: Preprocessing, indices: list[int], rows: np.ndarray
) -> np.ndarray:
    values = rows[:, indices].astype(get_working_dtype(rows.dtype), copy=False)
    return apply_preprocessing(preprocessing, values)
