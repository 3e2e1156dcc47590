"""Cloud-optimised GeoTIFFs, in one write of the tiles that hold data.

GDAL's COG driver copies from a finished file and visits every tile of the bounding box, gaps too.
So GDAL only encodes the tags here, for an image of one pixel. They are then laid out with our
tiles as that driver documents: every directory, every index of tiles, then the tiles themselves
from the coarsest level to the finest.
"""

import struct
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

import numpy as np
from isal import isal_zlib

from urbanchunks.gis.export.pyramid import EncodedTile, PyramidLevel, TileIndex, iter_encoded_tiles

# Tags and types, by their numbers in TIFF 6.0, BigTIFF, GeoTIFF and GDAL.
_TAG_SUBFILE_TYPE = 254
_TAG_IMAGE_WIDTH = 256
_TAG_IMAGE_LENGTH = 257
_TAG_COMPRESSION = 259
_TAG_TILE_OFFSETS = 324
_TAG_TILE_BYTE_COUNTS = 325
# Geotransform, CRS and band names.
_FULL_RESOLUTION_ONLY_TAGS = {
    33550,
    33922,
    34264,
    34735,
    34736,
    34737,
    42112,
}
_TYPE_LONG = 4
_TYPE_LONG8 = 16
_TYPE_BYTES = {1: 1, 2: 1, 3: 2, _TYPE_LONG: 4, 5: 8, 12: 8, _TYPE_LONG8: 8}
_UNCOMPRESSED = b"\x01\x00"
_STRUCTURAL_METADATA = (
    "LAYOUT=IFDS_BEFORE_DATA",
    "BLOCK_ORDER=ROW_MAJOR",
    "BLOCK_LEADER=SIZE_AS_UINT4",
    "BLOCK_TRAILER=LAST_4_BYTES_REPEATED",
    "KNOWN_INCOMPATIBLE_EDITION=NO",
    " ",  # padding, so that GDAL can overwrite NO with YES
)
# 7% below the 32-bit offset limit, to allow for tags and incompressible tiles.
_BIGTIFF_THRESHOLD_BYTES = 4 * 10**9


class _TiffTag(NamedTuple):
    field_type: int
    value_count: int
    value: bytes = b""  # empty for an index of tiles, which is filled in as they are written

    @property
    def size_bytes(self) -> int:
        return self.value_count * _TYPE_BYTES[self.field_type]


class _TiffVariant(NamedTuple):
    """Classic TIFF or BigTIFF."""

    magic: bytes
    offset_type: int
    offset_struct: struct.Struct
    tag_count_struct: struct.Struct


_CLASSIC_TIFF = _TiffVariant(b"II*\0", _TYPE_LONG, struct.Struct("<I"), struct.Struct("<H"))
_BIGTIFF = _TiffVariant(b"II+\0\x08\0\0\0", _TYPE_LONG8, struct.Struct("<Q"), struct.Struct("<Q"))
_UINT32 = struct.Struct("<I")


@dataclass(frozen=True)
class CogLevel:
    """The byte ranges of one pyramid level's tiles in a COG file."""

    path: Path
    level: PyramidLevel
    byte_ranges: dict[TileIndex, tuple[int, int]]  # offset and size

    @property
    def size_bytes(self) -> int:
        """The total size of the level's tiles in bytes."""
        return sum(size for _, size in self.byte_ranges.values())

    def read_tile(self, tile_index: TileIndex) -> bytes:
        """Return a tile's bytes as they are in the file."""
        offset, size = self.byte_ranges[tile_index]
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.read(size)


def compress_deflate(values: np.ndarray) -> bytes:
    """Return `values` as a zlib stream.

    On labels, ISA-L is four times as fast as zlib at the same compression ratio.
    """
    return isal_zlib.compress(_to_bytes(values), 1)


def _to_bytes(values: np.ndarray) -> memoryview:
    return np.ascontiguousarray(values).data.cast("B")


def write_cog(
    path: Path, template: bytes, levels: list[PyramidLevel], thread_count: int
) -> list[CogLevel]:
    """Write a pyramid with the tags of `template`, a little-endian TIFF with the same tiling."""
    tags = _parse_tags(template)
    max_bytes = sum(
        len(entry.chunks_by_tile) * entry.tile_bytes + 8 * _count_tiles(entry) for entry in levels
    )
    variant = _BIGTIFF if max_bytes > _BIGTIFF_THRESHOLD_BYTES else _CLASSIC_TIFF
    with path.open("wb") as file, tempfile.TemporaryFile(dir=path.parent) as spool:
        if tags[_TAG_COMPRESSION].value == _UNCOMPRESSED:
            tiles = iter_encoded_tiles(levels, _to_bytes, thread_count)
            sizes = {
                (entry.decimation, tile): entry.tile_bytes
                for entry in levels
                for tile in entry.chunks_by_tile
            }
        else:  # a tile's offset depends on the compressed sizes of all preceding tiles
            sizes = _spool_tiles(spool, iter_encoded_tiles(levels, compress_deflate, thread_count))
            tiles = _iter_spooled_tiles(spool, sizes)
        indexes = _write_header(
            file, variant, [_build_ifd(tags, entry, variant) for entry in levels]
        )
        byte_ranges = _compute_byte_ranges(levels, sizes, start_offset=file.tell())
        for decimation, tile, data in tiles:
            file.seek(byte_ranges[decimation][tile][0] - _UINT32.size)
            file.writelines([_UINT32.pack(len(data)), data, data[-_UINT32.size :]])
        cog_levels = [CogLevel(path, level, byte_ranges[level.decimation]) for level in levels]
        for entry, index in zip(cog_levels, indexes, strict=True):
            _write_tile_index(file, variant, entry, index)
    return cog_levels


def _spool_tiles(
    spool_file: IO[bytes], tiles: Iterable[EncodedTile]
) -> dict[tuple[int, TileIndex], int]:
    return {(decimation, tile): spool_file.write(data) for decimation, tile, data in tiles}


def _iter_spooled_tiles(
    spool_file: IO[bytes], tile_sizes: dict[tuple[int, TileIndex], int]
) -> Iterator[EncodedTile]:
    spool_file.seek(0)
    for (decimation, tile), size in tile_sizes.items():
        yield EncodedTile(decimation, tile, spool_file.read(size))


def _compute_byte_ranges(
    levels: list[PyramidLevel], tile_sizes: dict[tuple[int, TileIndex], int], *, start_offset: int
) -> dict[int, dict[TileIndex, tuple[int, int]]]:
    """Return each tile's offset and size, allowing for its 4-byte leader and trailer."""
    byte_ranges: dict[int, dict[TileIndex, tuple[int, int]]] = {
        level.decimation: {} for level in levels
    }
    for level in reversed(levels):
        for tile in level.chunks_by_tile:
            size = tile_sizes[level.decimation, tile]
            byte_ranges[level.decimation][tile] = start_offset + _UINT32.size, size
            start_offset += size + 2 * _UINT32.size
    return byte_ranges


def _parse_tags(tiff: bytes) -> dict[int, _TiffTag]:
    (start,) = _UINT32.unpack_from(tiff, len(_CLASSIC_TIFF.magic))
    (count,) = _CLASSIC_TIFF.tag_count_struct.unpack_from(tiff, start)
    tags = {}
    for code, field_type, length, field in struct.iter_unpack(
        "<HHI4s", tiff[start + 2 :][: 12 * count]
    ):
        size = _TiffTag(field_type, length).size_bytes
        (offset,) = _UINT32.unpack(field)
        tags[code] = _TiffTag(
            field_type, length, field[:size] if size <= 4 else tiff[offset : offset + size]
        )
    return tags


def _count_tile_columns(level: PyramidLevel) -> int:
    return -(-level.shape[1] // level.tile_side)


def _count_tiles(level: PyramidLevel) -> int:
    return -(-level.shape[0] // level.tile_side) * _count_tile_columns(level)


def _build_ifd(
    tags: dict[int, _TiffTag], level: PyramidLevel, variant: _TiffVariant
) -> dict[int, _TiffTag]:
    long_values = {_TAG_IMAGE_LENGTH: level.shape[0], _TAG_IMAGE_WIDTH: level.shape[1]}
    if level.decimation > 1:
        tags = {code: tag for code, tag in tags.items() if code not in _FULL_RESOLUTION_ONLY_TAGS}
        long_values[_TAG_SUBFILE_TYPE] = 1
    level_tags = {
        code: _TiffTag(_TYPE_LONG, 1, _UINT32.pack(value)) for code, value in long_values.items()
    }
    level_tags[_TAG_TILE_OFFSETS] = _TiffTag(variant.offset_type, _count_tiles(level))
    level_tags[_TAG_TILE_BYTE_COUNTS] = _TiffTag(_TYPE_LONG, _count_tiles(level))
    return dict(sorted((tags | level_tags).items()))


def _write_header(
    file: BinaryIO, variant: _TiffVariant, ifds: list[dict[int, _TiffTag]]
) -> list[dict[int, int]]:
    """Write the TIFF header and `ifds`, and return each IFD's value offsets by tag."""
    metadata = "\n".join(_STRUCTURAL_METADATA)
    width = variant.offset_struct.size
    metadata_block = f"GDAL_STRUCTURAL_METADATA_SIZE={len(metadata):06} bytes\n{metadata}".encode()
    ifd_offsets = [_align_to_word(len(variant.magic) + width + len(metadata_block))]
    for tags in ifds:
        ifd_offsets.append(
            ifd_offsets[-1] + variant.tag_count_struct.size + len(tags) * (4 + 2 * width) + width
        )
    end = ifd_offsets.pop()
    value_offsets = [dict[int, int]() for _ in ifds]
    # Values too long for their entries follow the directories, the indexes of tiles last.
    for is_tile_index in (False, True):
        for tags, tag_offsets in zip(ifds, value_offsets, strict=True):
            for code, tag in tags.items():
                if (
                    tag.size_bytes > width
                    and (code in (_TAG_TILE_OFFSETS, _TAG_TILE_BYTE_COUNTS)) == is_tile_index
                ):
                    tag_offsets[code] = end
                    end = _align_to_word(end + tag.size_bytes)
                    file.seek(tag_offsets[code])
                    file.write(tag.value)
    file.seek(0)
    file.write(
        (variant.magic + variant.offset_struct.pack(ifd_offsets[0]) + metadata_block).ljust(
            ifd_offsets[0], b"\0"
        )
    )
    for tags, tag_offsets, next_ifd_offset in zip(
        ifds, value_offsets, [*ifd_offsets[1:], 0], strict=True
    ):
        file.write(variant.tag_count_struct.pack(len(tags)))
        for code, tag in tags.items():
            file.write(
                struct.pack("<HH", code, tag.field_type)
                + variant.offset_struct.pack(tag.value_count)
            )
            field = (
                variant.offset_struct.pack(tag_offsets[code]) if code in tag_offsets else tag.value
            )
            tag_offsets.setdefault(code, file.tell())
            file.write(field.ljust(width, b"\0"))
        file.write(variant.offset_struct.pack(next_ifd_offset))
    file.seek(end)  # what is never written reads as 0, which in a tile index marks a sparse tile
    return value_offsets


def _align_to_word(offset: int) -> int:
    return offset + offset % 2


def _write_tile_index(
    file: BinaryIO, variant: _TiffVariant, cog_level: CogLevel, tag_offsets: dict[int, int]
) -> None:
    for field_index, (code, field_struct) in enumerate(
        ((_TAG_TILE_OFFSETS, variant.offset_struct), (_TAG_TILE_BYTE_COUNTS, _UINT32))
    ):
        for (row, column), byte_range in cog_level.byte_ranges.items():
            file.seek(
                tag_offsets[code]
                + (row * _count_tile_columns(cog_level.level) + column) * field_struct.size
            )
            file.write(field_struct.pack(byte_range[field_index]))
