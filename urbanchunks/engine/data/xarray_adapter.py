"""xarray input: which dimensions are the features, and which index the samples."""

from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING

from urbanchunks.engine.data.adapters import DuckArray, EstimatorInput, adapt_input
from urbanchunks.engine.data.array_types import (
    find_feature_dimension,
    find_grid_dimensions,
    get_array_type,
    is_grid,
    is_unnamed,
)
from urbanchunks.engine.data.store_tracking import find_store_data
from urbanchunks.engine.limits import SAMPLE_BYTES
from urbanchunks.errors import UserError

if TYPE_CHECKING:
    import xarray


def adapt_xarray(
    x: xarray.DataArray | xarray.Dataset, weights: DuckArray, k: int, feature_dim: Hashable = None
) -> EstimatorInput:
    """Wrap a DataArray or Dataset as samples. On a grid, each cell is one sample."""
    array, dimension = to_feature_array(x, feature_dim)
    template = array.isel({dimension: 0}, drop=True)
    if get_array_type(weights) == "data_array":
        weights = weights.transpose(*template.dims).data
    estimator_input = find_store_data(array, array.dims.index(dimension), weights)
    estimator_input = estimator_input or adapt_input(
        array.transpose(..., dimension).data, weights, k
    )
    return replace(
        estimator_input, template=template, feature_names=get_feature_names(array, dimension)
    )


def to_feature_array(
    data: xarray.DataArray | xarray.Dataset, feature_dim: Hashable = None
) -> tuple[xarray.DataArray, Hashable]:
    """Return `data` as one array with a single feature dimension, and that dimension."""
    import xarray

    if isinstance(data, xarray.Dataset) and "features" in data:
        data = data["features"]
    if feature_dim is not None and feature_dim not in list(data.dims):
        raise UserError(
            f"feature_dim must be one of the dimensions {tuple(data.dims)}, got {feature_dim!r}."
        )
    if isinstance(data, xarray.Dataset):
        return _stack_variables(data, feature_dim), "feature"
    if feature_dim is not None:
        return _chunk_if_large(data), feature_dim
    if "feature" in data.coords and not data["feature"].ndim:  # after selecting one feature
        data = data.expand_dims("feature")
    array = _chunk_if_large(data)
    if grid := _get_ordered_grid_dimensions(array):
        feature_dimensions = [name for name in array.dims if name not in grid]
        return (
            (array, feature_dimensions[0])
            if len(feature_dimensions) == 1
            else (_flatten_feature_dimensions(array, grid), "feature")
        )
    return array, find_feature_dimension(array)


def get_feature_names(array: xarray.DataArray, dimension: Hashable) -> list[str] | None:
    """Return the coordinate of the feature `dimension`, if it consists of strings."""
    names = array[dimension].values.tolist() if dimension in array.coords else []
    return names if names and all(isinstance(name, str) for name in names) else None


def _chunk_if_large(array: xarray.DataArray) -> xarray.DataArray:
    """Chunk a file-backed `array` larger than `SAMPLE_BYTES`, so that it is not loaded whole."""
    storage_keys = {"preferred_chunks", "source"} & array.encoding.keys()
    if array.chunks is not None or not storage_keys or array.nbytes <= SAMPLE_BYTES:
        return array
    grid = _get_ordered_grid_dimensions(array)
    return array.chunk({dim: "auto" if dim in (grid or array.dims) else -1 for dim in array.dims})


def _get_ordered_grid_dimensions(array: xarray.DataArray) -> list[Hashable]:
    """Return the two grid dimensions in the order of `array.dims`, or [] if it is not a grid."""
    grid = find_grid_dimensions(array)
    return [dim for dim in array.dims if dim in grid]


def _find_sample_dimensions(dataset: xarray.Dataset, feature_dim: Hashable) -> list[Hashable]:
    """Return the dimensions that index the samples, or [] if only the variables are features."""
    variables = list(dataset.data_vars.values())
    if feature_dim is None and is_grid(dataset):
        return next(filter(None, map(_get_ordered_grid_dimensions, variables)))
    largest = max(variables, key=lambda variable: (feature_dim in variable.dims, variable.size))
    if feature_dim is None:
        if largest.ndim == 1 or (len(variables) > 1 and all(map(is_unnamed, largest.dims))):
            return []
        feature_dim = find_feature_dimension(largest)
    return [name for name in largest.dims if name != feature_dim]


def _stack_variables(dataset: xarray.Dataset, feature_dim: Hashable) -> xarray.DataArray:
    """Stack the variables as features, omitting those such as time bounds that have no samples."""
    import xarray

    sample_dimensions = _find_sample_dimensions(dataset, feature_dim)
    variables = {
        name: _chunk_if_large(variable)
        for name, variable in dataset.data_vars.items()
        if set(sample_dimensions) <= set(variable.dims)
    }
    if not sample_dimensions or all(
        variable.ndim == len(sample_dimensions) for variable in variables.values()
    ):
        stacked = dataset[[]].assign(variables).to_dataarray("feature")
    else:
        cubes = [
            _flatten_feature_dimensions(variable, sample_dimensions)
            for variable in variables.values()
        ]
        stacked = cubes[0] if len(cubes) == 1 else xarray.concat(cubes, "feature")
    if mapping := next(iter(variables.values())).encoding.get("grid_mapping"):
        stacked.encoding["grid_mapping"] = mapping
    return stacked


def _flatten_feature_dimensions(
    array: xarray.DataArray, sample_dimensions: list[Hashable]
) -> xarray.DataArray:
    """Return `array` as (feature, *sample_dimensions), with all other dimensions flattened."""
    array = array.transpose(..., *sample_dimensions)
    cell = array.isel({name: 0 for name in array.dims if name not in sample_dimensions}, drop=True)
    cube = type(array)(
        array.data.reshape(-1, *cell.shape), cell.coords, ("feature", *sample_dimensions)
    )
    cube.encoding = dict(array.encoding)
    return cube
