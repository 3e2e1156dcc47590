"""How a chunk's values become bytes: packing into integers, and compression."""

from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from numcodecs import Blosc

type Compression = Literal["lz4", "zstd"]

PACKED_DTYPE = "<u2"
PACKED_NODATA = 65535
# Higher levels save little space, and take much longer.
_COMPRESSION_LEVELS: dict[Compression, int] = {"lz4": 5, "zstd": 1}
_BYTE_SHUFFLE = 1


class Packing(NamedTuple):
    """CF packing into uint16: value = stored * `scale_factor` + `add_offset`, in `units`.

    A packed sample is missing in all of its features, or in none.
    """

    scale_factor: float
    add_offset: float
    units: str

    def pack(self, values: np.ndarray) -> np.ndarray:
        """Return `values` rounded to the nearest step, and clipped to the representable range."""
        steps = np.clip(
            np.rint((values - self.add_offset) / self.scale_factor), 0, PACKED_NODATA - 1
        )
        return np.where(np.isnan(steps), PACKED_NODATA, steps).astype(PACKED_DTYPE)

    def unpack(self, stored: np.ndarray) -> np.ndarray:
        """Return the float32 values, with NaN for missing ones."""
        values = stored * np.float32(self.scale_factor)
        values += self.add_offset
        values[stored == PACKED_NODATA] = np.nan
        return values


def get_codec_config(compression: Compression) -> dict[str, str | int]:
    """Return the `compressor` entry of `.zarray`. Blosc is the one LZ4 codec in rasterio's GDAL."""
    return {
        "id": "blosc",
        "cname": compression,
        "clevel": _COMPRESSION_LEVELS[compression],
        "shuffle": _BYTE_SHUFFLE,
        "blocksize": 0,
    }


def create_codec(compression: Compression) -> Blosc:
    """Return the codec, which runs on the calling thread unless that is the main one."""
    import numcodecs

    return numcodecs.get_codec(get_codec_config(compression))
