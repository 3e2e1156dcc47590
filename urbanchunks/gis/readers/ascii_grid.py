"""ESRI ASCII grids. Text has no random access, so each file is parsed once into scratch chunks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from affine import Affine

from urbanchunks.engine.limits import CHUNK_SIDE
from urbanchunks.engine.storage.chunked_array import ChunkedArray, get_balanced_chunk_size
from urbanchunks.engine.storage.grid import Window
from urbanchunks.errors import UserError
from urbanchunks.gis import crs
from urbanchunks.gis.readers.nodata import BandEncoding
from urbanchunks.gis.readers.nodata_check import NodataCheck
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.gis.readers.sidecars import read_sidecars
from urbanchunks.gis.readers.tile import DecodeJob, Tile
from urbanchunks.io.input_file import InputFile

_HEADER_KEYS = b"ncols|nrows|[xy]ll(?:corner|center|centre)|cellsize|dx|dy|nodata_value|nodata"
_HEADER_ENTRY_PATTERN = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*(%b)[ \t]+(\S+)" % _HEADER_KEYS, re.IGNORECASE
)
_BLOCK_BYTES = 4 << 20
_MAX_STRIP_CELLS = 4 << 20


@dataclass(frozen=True)
class AsciiGridReader:
    """An ASCII grid's values, readable once `decode` has run."""

    file: InputFile
    data_offset_bytes: int
    nodata_token: bytes | None  # a nodata value that is not a number, such as null
    encoding: BandEncoding
    nodata_check: NodataCheck
    scratch_array: ChunkedArray

    def read_window(self, window: Window) -> np.ndarray:
        """Return the values in `window` as (band, row, column), with one band."""
        return self.scratch_array.read_window(window)[None]

    def decode(self) -> None:
        """Parse the file into its scratch chunks."""
        (rows, columns) = self.scratch_array.shape
        (strip_rows, step) = self.scratch_array.chunks
        buffered: list[np.ndarray] = []
        count = written_rows = 0
        has_decimals = False
        for values, block_has_decimals in self._iter_parsed_blocks():
            buffered.append(values)
            count = count + len(values)
            has_decimals = has_decimals or block_has_decimals
            while (
                written_rows < rows
                and count >= (end := min(written_rows + strip_rows, rows)) * columns
            ):
                flat = buffered[0] if len(buffered) == 1 else np.concatenate(buffered)
                size = (end - written_rows) * columns
                strip = self.encoding.mask_nodata(flat[:size])
                buffered = [flat[size:]]
                window = Window(written_rows, 0, end - written_rows, columns)
                self.nodata_check.check_window(
                    strip.reshape(1, *window.shape), window, is_float=has_decimals
                )
                strip = self.encoding.unpack(strip)
                for j, first_column in enumerate(range(0, columns, step)):
                    part = strip.reshape(-1, columns)[:, first_column : first_column + step]
                    self.scratch_array.write_chunk((written_rows // strip_rows, j), part)
                written_rows = end
            if count > rows * columns:
                raise UserError(
                    f"{self.file} has too many values: more follow the end of row {rows}, "
                    f"though its header gives {rows} rows of {columns}."
                )
        if written_rows < rows:
            raise UserError(
                f"{self.file} has too few values: {count:,} of {rows * columns:,}. They stop at "
                f"row {count // columns + 1}, column {count % columns + 1}."
            )

    def _iter_parsed_blocks(self) -> Iterator[tuple[np.ndarray, bool]]:
        from urbanchunks.gis.kernels.number_parser import parse_numbers

        count = 0
        remainder = b""
        columns = self.scratch_array.shape[1]
        with self.file.open() as stream:
            stream.read(self.data_offset_bytes)
            while (block := stream.read(_BLOCK_BYTES)) or remainder:
                text = remainder + (block or b"\n")
                # Carry over a token that may continue. One of 64 bytes is rejected below.
                remainder = re.split(rb"[\x00-\x20]", text[-64:])[-1]
                if self.nodata_token:
                    text = re.sub(rb"(?<!\S)%b(?=\s)" % re.escape(self.nodata_token), b"nan", text)
                body = np.frombuffer(text, np.uint8, len(text) - len(remainder))
                if len(remainder) == 64:  # only then might the body not end in whitespace
                    body = np.append(body, np.uint8(ord("\n")))
                values = np.empty(len(body) // 2 + 1, np.float32)
                parsed_count, error_offset, block_has_decimals = parse_numbers(body, values)
                if error_offset < 0 and len(remainder) == 64:
                    error_offset = len(text) - 64
                if error_offset >= 0:
                    row, column = divmod(count + parsed_count, columns)
                    token = (
                        text[error_offset : error_offset + 30].split()[0].decode(errors="replace")
                    )
                    raise UserError(
                        f"{self.file} has {token!r}, which is not a number, "
                        f"at row {row + 1}, column {column + 1}."
                    )
                count += parsed_count
                yield values[:parsed_count], block_has_decimals


def open_asc(file: InputFile, read_options: SurfaceReadOptions) -> Tile:
    """Read an ASCII grid's header and its sidecars."""
    with file.open() as stream:
        head = stream.read(4096)
    header: dict[str, float] = {}
    start, nodata_token = 0, None
    while entry := _HEADER_ENTRY_PATTERN.match(head, start):
        key = entry[1].decode().lower()
        text = entry[2].decode(errors="replace")
        try:
            header[key.replace("centre", "center")] = float(text.replace(",", "."))
        except ValueError:
            if not key.startswith("nodata"):
                raise UserError(f"{file} has {text!r} for {key}, which is not a number.") from None
            header[key], nodata_token = np.nan, entry[2]
        start = entry.end()

    def get_header_value(*keys: str) -> float:
        for key in keys:
            if key in header:
                return header[key]
        raise UserError(
            f"{file} is not an ESRI ASCII grid in plain text: it has no {keys[0]} line."
        )

    columns = get_header_value("ncols")
    rows = get_header_value("nrows")
    dx = get_header_value("cellsize", "dx")
    dy = get_header_value("cellsize", "dy")
    if not all(size >= 1 and size.is_integer() for size in (rows, columns)) or not min(dx, dy) > 0:
        raise UserError(
            f"{file} has a header with {rows:g} rows, {columns:g} columns, cells of {dx:g}."
        )
    west = get_header_value("xllcorner", "xllcenter") - ("xllcorner" not in header) * dx / 2
    south = get_header_value("yllcorner", "yllcenter") - ("yllcorner" not in header) * dy / 2
    shape = int(rows), int(columns)
    strip_rows = get_balanced_chunk_size(
        shape[0], max(1, min(CHUNK_SIDE, _MAX_STRIP_CELLS // shape[1]))
    )
    chunks = strip_rows, get_balanced_chunk_size(shape[1], CHUNK_SIDE**2 // strip_rows)
    sidecars = read_sidecars(file, read_options)
    encoding = sidecars.build_encoding(
        read_options, header.get("nodata_value", header.get("nodata"))
    )
    scratch_array = ChunkedArray(read_options.scratch_directory, shape, chunks)
    nodata_check = NodataCheck(file, shape, encoding, read_options)
    reader = AsciiGridReader(file, start, nodata_token, encoding, nodata_check, scratch_array)
    tile = Tile(
        file,
        Affine(dx, 0, west, 0, -dy, south + rows * dy),
        shape,
        sidecars.crs,
        ("band_1",),
        reader,
        z_unit_m=read_options.resolve_z_unit_m(sidecars.unit, sidecars.crs, file),
        decode_jobs=(DecodeJob(Window(0, 0, *shape), reader.decode),),
        vertical_datum=crs.get_vertical_datum(sidecars.crs),
    )
    if (
        rows * columns > _MAX_STRIP_CELLS
        and 2 * rows * columns - 1 > file.measure_content_bytes() - start
    ):
        raise UserError(f"{file} has too few values for {shape[0]:,} rows of {shape[1]:,}.")
    return tile
