"""Prediction for in-memory data."""

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from urbanchunks.engine.data.array_types import XARRAY_TYPES, OutputArray, get_array_type
from urbanchunks.engine.data.xarray_adapter import to_feature_array
from urbanchunks.engine.storage.features import Features
from urbanchunks.errors import UserError
from urbanchunks.messages import Option
from urbanchunks.results.models.xarray_features import RowTransform, match_features
from urbanchunks.tables.prediction import iter_feature_blocks

if TYPE_CHECKING:
    import pandas
    import xarray

type RowLabeller = Callable[[np.ndarray], np.ndarray]


def predict_labels(
    data: Any, features: Features, label_rows: RowLabeller
) -> OutputArray | pandas.Series:
    """Convert `data` to the model's features, and label it with `label_rows`."""
    if isinstance(data, str | os.PathLike):
        raise UserError("A model's predict takes data. For files, use urbanchunks.predict.")
    if weight := features.recipe.smoothing_weight:
        raise UserError(
            t"The model was fitted with {Option('smooth', weight)}, so it needs each row's "
            t"polygon. Give urbanchunks.predict a layer of polygons."
        )
    array_type = get_array_type(data)
    if array_type in XARRAY_TYPES:
        return _label_xarray(data, features, label_rows)
    if array_type == "dask_array" and data.ndim == 2:
        label_chunk = partial(_label_chunk, features, label_rows)
        rows = data.rechunk({1: -1})
        labels: OutputArray = rows.map_blocks(label_chunk, drop_axis=1, meta=np.empty(0, np.int32))
        return labels
    return _label_table(features, label_rows, data)


def _label_chunk(features: Features, label_rows: RowLabeller, chunk: np.ndarray) -> np.ndarray:
    return _label_table(features, label_rows, chunk) if chunk.shape[0] else np.empty(0, np.int32)


def _label_table(
    features: Features, label_rows: RowLabeller, data: object
) -> np.ndarray | pandas.Series:
    """Return the label of each row or, if the model groups the rows, of each group by its keys."""
    blocks = [(label_rows(rows), keys) for rows, keys in iter_feature_blocks(features, data)]
    labels = np.concatenate([np.empty(0, np.int32), *(labels for labels, _ in blocks)])
    if not (key_tables := [pa.table(keys) for _, keys in blocks if keys]):
        return labels
    groups = pa.concat_tables(key_tables).to_pandas()
    return groups.set_index(list(groups)).assign(label=labels)["label"]


def _label_xarray(
    data: xarray.DataArray | xarray.Dataset, features: Features, label_rows: RowLabeller
) -> xarray.DataArray:
    import xarray

    array, dimension = to_feature_array(data)
    labels: xarray.DataArray = xarray.apply_ufunc(
        partial(_label_block, match_features(features, array, dimension), label_rows),
        array,
        input_core_dims=[[dimension]],
        dask="parallelized",
        output_dtypes=[np.int32],
        dask_gufunc_kwargs={"allow_rechunk": True},
        keep_attrs=True,
    )
    labels.attrs = {}  # the attributes describe the features; coordinate attributes are kept
    return labels.rename("labels")


def _label_block(transform: RowTransform, label_rows: RowLabeller, block: np.ndarray) -> np.ndarray:
    return label_rows(transform(block.reshape(-1, block.shape[-1]))).reshape(block.shape[:-1])
