"""Decoding of stored values by the CF conventions: nodata values, valid range, scale and offset."""

import base64
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from urbanchunks.engine.storage.row_reader import get_working_dtype
from urbanchunks.errors import UserError

NODATA_ATTRIBUTES = ("_FillValue", "missing_value")
RANGE_ATTRIBUTES = ("valid_min", "valid_max", "valid_range")

_UNBOUNDED = (-math.inf, math.inf)
_NUMBER_PATTERN = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|\binf)|nan", re.I)
_BASE64_FLOAT_PATTERN = re.compile(r"[A-Za-z0-9+/]{11}=")  # as xarray writes them in zarr format 3


def parse_attribute(value: object) -> list[float]:
    """Return the numbers in an attribute. GDAL reports attributes as text, such as `{0,100}`."""
    if isinstance(value, str) and _BASE64_FLOAT_PATTERN.fullmatch(value):
        value = np.frombuffer(base64.b64decode(value), "<f8")
    if (array := np.asarray(value)).dtype.kind in "biuf":
        return [float(number) for number in array.flat]
    return [float(number) for number in _NUMBER_PATTERN.findall(str(value))]


def _read_attribute(attributes: Mapping[str, object], name: str) -> list[float]:
    value = attributes.get(name)
    values = parse_attribute(value)
    if value is not None and not values:
        raise UserError(f"The attribute {name} must be a number, got {value!r}.")
    return values


def _get_integer_dtype(
    attributes: Mapping[str, object], stored_dtype: np.dtype | None
) -> str | None:
    """Return the dtype that the attribute `_Unsigned` gives to stored integers, if any."""
    setting = np.asarray(attributes.get("_Unsigned")).astype(str).flat[0].lower()
    kind = {"true": "u", "false": "i"}.get(setting)
    if kind and stored_dtype is not None and stored_dtype.kind in "iu":
        return f"{kind}{stored_dtype.itemsize}"
    return None


def _wrap_integer(number: float, dtype: str | None) -> float:
    """Return the value of `dtype` that has the same bits as `number`, such as 255 for -1."""
    if dtype is None or not float(number).is_integer():
        return number
    limits = np.iinfo(dtype)
    has_same_width = -(2 ** (limits.bits - 1)) <= number < 2**limits.bits
    return float(
        (int(number) - limits.min) % 2**limits.bits + limits.min if has_same_width else number
    )


@dataclass(frozen=True)
class CfDecoder:
    """Converts stored values to physical values.

    `nodata_values` and `valid_range` refer to stored values, before `scale` and `offset` apply.
    """

    nodata_values: tuple[float, ...] = ()
    valid_range: tuple[float, float] = _UNBOUNDED
    scale: float = 1.0
    offset: float = 0.0
    integer_dtype: str | None = None  # the stored integers' actual dtype, if `_Unsigned` changes it

    @classmethod
    def from_attributes(
        cls,
        attributes: Mapping[str, object],
        extra_nodata_values: Iterable[float] = (),
        stored_dtype: np.dtype | None = None,
    ) -> Self:
        """Create a decoder from a variable's CF `attributes` and any `extra_nodata_values`."""
        nodata_values = [n for name in NODATA_ATTRIBUTES for n in _read_attribute(attributes, name)]
        integer_dtype = _get_integer_dtype(attributes, stored_dtype)
        nodata_values, minimum, maximum, bounds = (
            [_wrap_integer(number, integer_dtype) for number in numbers]
            for numbers in (
                [*nodata_values, *extra_nodata_values],
                *(_read_attribute(attributes, name) for name in RANGE_ATTRIBUTES),
            )
        )
        scale = _read_attribute(attributes, "scale_factor") or [1.0]
        offset = _read_attribute(attributes, "add_offset") or [0.0]
        if len(scale) > 1 or len(offset) > 1:
            raise UserError("The attributes scale_factor and add_offset must be single numbers.")
        return cls(
            tuple(dict.fromkeys(filter(math.isfinite, nodata_values))),
            (max([-math.inf, *minimum, *bounds[:1]]), min([math.inf, *maximum, *bounds[1:]])),
            scale[0],
            offset[0],
            integer_dtype,
        )

    @property
    def is_packed(self) -> bool:
        """Whether there is a scale or an offset."""
        return (self.scale, self.offset) != (1, 0)

    def get_decoded_dtype(self, stored_dtype: np.dtype) -> np.dtype:
        """Return the dtype that `decode` produces."""
        if self.is_packed:
            return np.dtype("f8")
        return stored_dtype if self == CfDecoder() else get_working_dtype(stored_dtype)

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """Return the physical values, with NaN for missing ones. `stored` is not modified."""
        if self == CfDecoder():
            return stored
        stored = self.apply_signedness(stored)
        values = stored.astype(self.get_decoded_dtype(stored.dtype))
        values[self.find_missing(stored, values)] = np.nan
        return self.unpack(values)

    def apply_signedness(self, stored: np.ndarray) -> np.ndarray:
        """Return `stored` as the integer type that `_Unsigned` declares."""
        return stored.astype(self.integer_dtype, copy=False) if self.integer_dtype else stored

    @np.errstate(over="ignore")
    def find_missing(self, stored: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the mask of missing elements. `values` is `stored` cast to a float dtype."""
        # Attributes are float64, so floats are compared at the lower of the two precisions.
        floats = stored if stored.dtype.str[1:] == "f4" else values
        if self.valid_range == _UNBOUNDED:
            is_missing = np.zeros_like(values, bool)
        else:
            is_missing = (floats < self.valid_range[0]) | (floats > self.valid_range[1])
        for nodata_value in self.nodata_values:
            is_missing |= (floats if stored.dtype.kind == "f" else stored) == nodata_value
        return is_missing

    def unpack(self, values: np.ndarray) -> np.ndarray:
        """Apply the scale and offset in float64, and keep the dtype. May overwrite `values`."""
        if not self.is_packed:
            return values
        unpacked = values.astype(np.float64, copy=False)
        unpacked *= self.scale
        unpacked += self.offset
        return unpacked.astype(values.dtype, copy=False)
