"""Classification of in-memory inputs: their array library, and the roles of xarray dimensions.

`ingest`, the estimators and `Model.predict` all use these functions, so that they interpret an
object in the same way. No optional library is imported.
"""

import re
import sys
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Literal

import numpy as np

from urbanchunks.errors import UserError

if TYPE_CHECKING:
    import dask.array
    import xarray

type ArrayType = Literal[
    "numpy",
    "sparse",
    "pandas",
    "dask_array",
    "dask_frame",
    "zarr",
    "data_array",
    "dataset",
    "arrow",
]
type SpatialAxis = Literal["x", "y"]
type OutputArray = np.ndarray | dask.array.Array | xarray.DataArray

XARRAY_TYPES: tuple[ArrayType, ...] = ("data_array", "dataset")
LAZY_TYPES: tuple[ArrayType, ...] = ("dask_array", "dask_frame", "zarr")

_CLASS_NAMES: dict[ArrayType, tuple[str, tuple[str, ...]]] = {
    "numpy": ("numpy", ("ndarray",)),
    "sparse": ("scipy.sparse", ("spmatrix", "sparray")),
    "pandas": ("pandas", ("DataFrame", "Series", "Index")),
    "dask_array": ("dask.array", ("Array",)),
    "dask_frame": ("dask.dataframe", ("DataFrame", "Series")),
    "zarr": ("zarr", ("Array",)),
    "data_array": ("xarray", ("DataArray",)),
    "dataset": ("xarray", ("Dataset",)),
}
_FEATURE_DIMENSIONS = ("feature", "band", "variable")
_SAMPLE_DIMENSIONS = ("sample", "samples")
# Matched against a dimension's name and its CF attributes `axis`, `standard_name` and `units`.
_AXIS_PATTERNS: dict[SpatialAxis, re.Pattern[str]] = {
    "x": re.compile(r"x|r?lon|long(itude)?|east(ing)?|projection_x_coordinate|degrees?_east", re.I),
    "y": re.compile(r"y|r?lat|latitude|north(ing)?|projection_y_coordinate|degrees?_north", re.I),
}
_LONGITUDE_PATTERN = re.compile(r"lon|long(itude)?|degrees?_east", re.I)


def get_array_type(value: object) -> ArrayType | None:
    """Return the type of `value`, or None if it belongs to none of the supported libraries."""
    for array_type, (module_name, class_names) in _CLASS_NAMES.items():
        # An instance can exist only if its library has been imported.
        module = sys.modules.get(module_name)
        if isinstance(value, tuple(getattr(module, name, ()) for name in class_names)):
            return array_type
    # The Arrow PyCapsule interface, which pyarrow's and polars' tables implement.
    return "arrow" if hasattr(value, "__arrow_c_stream__") else None


def is_data(value: object) -> bool:
    """Return whether `value` is an array or a data frame, rather than one or more paths."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "US"
    return get_array_type(value) == "arrow" or hasattr(value, "shape")


def is_grid(value: object) -> bool:
    """Return whether `value` is an xarray object whose samples are the cells of a grid."""
    if get_array_type(value) not in XARRAY_TYPES:
        return False
    variables = getattr(value, "data_vars", {None: value})
    return any(map(find_grid_dimensions, variables.values()))


def get_spatial_axis(
    dimension: Hashable, attributes: Mapping[Hashable, object] | None = None
) -> SpatialAxis | None:
    """Return the axis that a dimension's name or CF `attributes` identify, if any."""
    for axis, pattern in _AXIS_PATTERNS.items():
        if _matches_dimension(pattern, dimension, attributes or {}):
            return axis
    return None


def is_longitude(dimension: Hashable, attributes: Mapping[Hashable, object]) -> bool:
    """Return whether a dimension's name or CF `attributes` identify it as longitude."""
    return _matches_dimension(_LONGITUDE_PATTERN, dimension, attributes)


def _matches_dimension(
    pattern: re.Pattern[str], dimension: Hashable, attributes: Mapping[Hashable, object]
) -> bool:
    labels = [dimension, *map(attributes.get, ("axis", "standard_name", "units"))]
    return any(pattern.fullmatch(str(label)) for label in labels)


def find_grid_dimensions(array: xarray.DataArray) -> tuple[Hashable, ...]:
    """Return the (y, x) dimensions of `array`, or an empty tuple if it is not a grid.

    If they are not identified by name or attributes, they are the two dimensions that remain
    after time and features are excluded.
    """
    declared = tuple(array.attrs.get("spatial:dimensions", ()))[-2:]  # GeoZarr's attribute
    if len(set(declared) & set(array.dims)) == 2:
        return declared
    axes = {name: get_spatial_axis(name, array[name].attrs) for name in array.dims}
    y_names, x_names = ([name for name in axes if axes[name] == axis] for axis in "yx")
    if len(y_names) == len(x_names) == 1:
        return (*y_names, *x_names)
    remaining = tuple(name for name in array.dims if name not in ("time", *_FEATURE_DIMENSIONS))
    return remaining if array.ndim > len(remaining) == 2 else ()


def is_unnamed(dimension: Hashable) -> bool:
    """Return whether `dimension` has one of xarray's default names."""
    return str(dimension).startswith("dim_")


def find_feature_dimension(array: xarray.DataArray) -> Hashable:
    """Return the feature dimension of an `array` that is not a grid, if the names identify it."""
    for name in _FEATURE_DIMENSIONS:
        if name in array.dims:
            return name
    candidates = [name for name in array.dims if name not in _SAMPLE_DIMENSIONS] or [*array.dims]
    if len(candidates) == 1 or is_unnamed(candidates[-1]):
        return candidates[-1]
    raise UserError(
        f"The dimensions {array.dims} are ambiguous: any of them could index the features. Name "
        f"that one in an estimator's feature_dim, such as feature_dim={candidates[0]!r}, or "
        "rename it to 'feature'."
    )
