"""The metadata that links the features from `open_store` to their store.

The recipe is a JSON attribute, so it survives indexing, `compute` and saving. The reference that
lets estimators read the store directly is in `encoding`, which xarray does not save. It applies
only while the dask array keeps its name, which any selection, arithmetic or assignment changes.
"""

import json
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Self
from uuid import uuid4

import numpy as np

from urbanchunks.engine.data.adapters import EstimatorInput
from urbanchunks.engine.data.source_samples import open_samples
from urbanchunks.engine.storage.features import Features
from urbanchunks.engine.storage.source import SampleSource

if TYPE_CHECKING:
    import dask.array
    import xarray

_FEATURES_ATTRIBUTE = "urbanchunks_features"
_REFERENCE_KEY = "urbanchunks_store"


@dataclass(frozen=True, eq=False, repr=False)
class _StoreReference:
    source: SampleSource
    unscaled_features: dask.array.Array  # with the feature axis last
    features_name: str  # of the dask array that `open_store` returned
    weights_name: str | None  # of the dask array of the store's weights

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # it is immutable, and copying its chunk list would be slow


def link_features_to_store(
    dataset: xarray.Dataset, source: SampleSource, *, scaled: bool
) -> dask.array.Array:
    """Link `dataset["features"]` to `source`, and return the dask array that it must contain."""
    features = dataset["features"]
    features.attrs[_FEATURES_ATTRIBUTE] = json.dumps(source.features.to_json())
    array: dask.array.Array = features.data
    axis = features.dims.index("feature")
    if scaled:
        factors = np.array(source.features.scale, array.dtype)
        multiply = partial(np.multiply, factors.reshape(-1, *[1] * (array.ndim - 1 - axis)))
        meta = np.empty((0,) * array.ndim, array.dtype)
        array = array.map_blocks(multiply, name=f"features-{uuid4().hex}", meta=meta)
    else:
        unit_scale = [1.0] * len(source.features.scale)
        source = replace(source, features=replace(source.features, scale=unit_scale))
    if source.features.recipe.smoothing_weight:  # its samples are not `features`
        return array
    weights_name = dataset["weights"].data.name if "weights" in dataset else None
    unscaled = features.transpose(..., "feature").data
    features.encoding[_REFERENCE_KEY] = _StoreReference(source, unscaled, array.name, weights_name)
    return array


def get_store_features(array: xarray.DataArray) -> Features | None:
    """Return the names and recipe of the store that `array` came from, if there is one."""
    document = array.attrs.get(_FEATURES_ATTRIBUTE)
    return None if document is None else Features.from_json(json.loads(document))


def find_store_data(
    array: xarray.DataArray, feature_axis: int, weights: object
) -> EstimatorInput | None:
    """Return the store's samples, if `array` and any `weights` are the store's, unmodified."""
    reference: _StoreReference | None = array.encoding.get(_REFERENCE_KEY)
    if reference is None or getattr(array.data, "name", None) != reference.features_name:
        return None
    source = reference.source
    if feature_axis != (0 if source.grid else 1):
        return None
    if weights is None and source.store:
        arrays = {name: item for name, item in source.store.arrays.items() if name != "weights"}
        source = replace(source, store=replace(source.store, arrays=arrays))
    elif getattr(weights, "name", "") != reference.weights_name:
        return None
    return EstimatorInput(
        open_samples(source),
        reference.unscaled_features,
        source.order,
        padded_chunk_shape=source.chunks,
    )
