"""Array annotations, and the numba signature that a kernel's annotations declare."""

from collections.abc import Callable, Sequence
from typing import TypeVar, get_args, get_origin

import numba
import numpy as np

type Array1D[T: np.generic] = np.ndarray[tuple[int], np.dtype[T]]
type Array2D[T: np.generic] = np.ndarray[tuple[int, int], np.dtype[T]]
type Array3D[T: np.generic] = np.ndarray[tuple[int, int, int], np.dtype[T]]

_DIMENSION_COUNTS: dict[object, int] = {Array1D: 1, Array2D: 2, Array3D: 3}
_SCALAR_TYPES: dict[object, numba.types.Type] = {
    bool: numba.boolean,
    int: numba.int64,
    float: numba.float64,
}


def build_signature(
    function: Callable[..., object], dtype: np.dtype, arguments: Sequence[object] = ()
) -> tuple[numba.types.Type, ...]:
    """Return the argument types of `function`, with `dtype` for its type parameter.

    The first argument is read-only and may have any strides, so that mapped files, views and
    ordinary arrays share one compiled variant. Other arrays are writable and C-contiguous.

    A value in `arguments` gives the type where the annotation does not: for optional parameters,
    record arrays and named tuples. Without `arguments`, each optional parameter is `None`.
    """
    annotations = [value for name, value in function.__annotations__.items() if name != "return"]
    values = arguments or [None] * len(annotations)
    first_type, *other_types = (
        _convert_annotation(annotation, dtype) or numba.typeof(value)
        for annotation, value in zip(annotations, values, strict=True)
    )
    return first_type.copy(layout="A", readonly=True), *other_types


def _convert_annotation(annotation: object, dtype: np.dtype) -> numba.types.Type | None:
    origin, parameters = get_origin(annotation), get_args(annotation)
    if origin in _DIMENSION_COUNTS:
        element = dtype if isinstance(parameters[0], TypeVar) else np.dtype(parameters[0])
        return numba.types.Array(numba.from_dtype(element), _DIMENSION_COUNTS[origin], "C")
    if origin is tuple:
        return numba.types.Tuple([_convert_annotation(item, dtype) for item in parameters])
    return _SCALAR_TYPES.get(annotation)
