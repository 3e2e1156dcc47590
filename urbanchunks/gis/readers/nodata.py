"""Decoding and validation of raster values: nodata, scale and offset, and elevation range."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from urbanchunks.engine.storage.cf_decoding import (
    NODATA_ATTRIBUTES,
    RANGE_ATTRIBUTES,
    CfDecoder,
    parse_attribute,
)
from urbanchunks.errors import UserError
from urbanchunks.gis.crs import has_depth_axis
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.io.nodata import RASTER_NODATA_VALUES
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

MAX_VALID_MAGNITUDE = 9.99e29  # magnitudes from 1e30 are nodata
MIN_ELEVATION_M = -500.0
MAX_ELEVATION_M = 9000.0
MAX_TYPICAL_CLASS_COUNT = 64  # CORINE has 44


@dataclass(frozen=True)
class BandEncoding:
    """The decoding of one band's raw values: nodata, scale and offset."""

    decoder: CfDecoder
    nodata_tag: float | None  # the first nodata value that the file declares
    masks_sentinels: bool  # whether `RASTER_NODATA_VALUES` are missing too

    @classmethod
    def from_metadata(
        cls,
        read_options: SurfaceReadOptions,
        *,
        nodata_tag: float | None = None,
        attributes: Mapping[str, object] | None = None,
        scale_and_offset: tuple[float, float] = (1.0, 0.0),
        crs: str | None = None,
        stored_dtype: np.dtype | None = None,
    ) -> BandEncoding:
        """Combine `nodata_tag`, CF `attributes`, `scale_and_offset` and `read_options`."""
        attributes = attributes or {}
        # A raster's tags are free text, so only those that contain numbers are CF attributes.
        names = (*NODATA_ATTRIBUTES, *RANGE_ATTRIBUTES)
        numeric = {name: n for name in names if (n := parse_attribute(attributes.get(name)))}
        tags = [] if nodata_tag is None else [nodata_tag]
        tags += [value for name in NODATA_ATTRIBUTES for value in numeric.pop(name, ())]
        decoder = CfDecoder.from_attributes(
            numeric | {"_Unsigned": attributes.get("_Unsigned")},
            _select_nodata_values(tags, read_options, scale_and_offset),
            stored_dtype,
        )
        is_depth = str(attributes.get("positive")).lower() == "down" or has_depth_axis(crs)
        sign = -1 if is_depth and read_options.is_elevation else 1
        valid_range = (
            max(-MAX_VALID_MAGNITUDE, decoder.valid_range[0]),
            min(MAX_VALID_MAGNITUDE, decoder.valid_range[1]),
        )
        scale, offset = (sign * number for number in scale_and_offset)
        return cls(
            replace(decoder, valid_range=valid_range, scale=scale, offset=offset),
            nodata_tag=tags[0] if tags else None,
            masks_sentinels=read_options.is_elevation
            or not (tags or read_options.nodata == "none"),
        )

    def mask_nodata(self, raw: np.ndarray) -> np.ndarray:
        """Return `raw` as float32, with NaN for nodata. May overwrite `raw`."""
        raw = self.decoder.apply_signedness(raw)
        with np.errstate(over="ignore"):
            values = raw.astype(np.float32, copy=False)
        missing = self.decoder.find_missing(raw, values)
        if self.masks_sentinels and np.fmin.reduce(values, axis=None) <= max(RASTER_NODATA_VALUES):
            missing |= np.isin(values, RASTER_NODATA_VALUES)
        values[missing] = np.nan
        return values

    def unpack(self, values: np.ndarray) -> np.ndarray:
        """Return the masked `values` with the scale and offset applied."""
        return self.decoder.unpack(values)


def _select_nodata_values(
    tags: list[float], read_options: SurfaceReadOptions, scale_and_offset: tuple[float, float]
) -> list[float]:
    """Return `tags` and the user's value. "none" overrides all tags but impossible heights."""
    if not isinstance(read_options.nodata, str):
        return tags if read_options.nodata is None else [*tags, read_options.nodata]
    values = np.array(tags, float)
    is_retained = ~(np.abs(values) < MAX_VALID_MAGNITUDE)
    if read_options.is_elevation:
        scale, offset = scale_and_offset
        is_retained |= np.isin(values, RASTER_NODATA_VALUES)
        is_retained |= is_elevation_out_of_range(values * scale + offset)
    for value in values[~is_retained]:
        log_note(f"Cells of {value:g} are read as data, although a file tags them as nodata.")
    return list(values[is_retained].tolist())


def is_elevation_out_of_range(heights_m: np.ndarray) -> np.ndarray:
    """Return the mask of `heights_m` outside `MIN_ELEVATION_M` to `MAX_ELEVATION_M`."""
    return (heights_m < MIN_ELEVATION_M) | (heights_m > MAX_ELEVATION_M)


def check_elevation_range(heights_m: np.ndarray, name: object) -> None:
    """Raise `UserError` if `heights_m` is outside `MIN_ELEVATION_M` to `MAX_ELEVATION_M`."""
    if not heights_m.size:
        return
    low, high = np.fmin.reduce(heights_m, axis=None), np.fmax.reduce(heights_m, axis=None)
    if low < MIN_ELEVATION_M or high > MAX_ELEVATION_M:
        raise UserError(
            t"{name} has a height of {low if low < MIN_ELEVATION_M else high:,.0f} m, which is "
            t"impossible. Give its unit with {Option('z_unit')} (mm, cm, ft or us-ft), or its "
            t"nodata value with {Option('nodata')}. If the values are not heights, use "
            t"{Option('features', 'bands')}."
        )
