"""Plain matrices as tables of numbered columns: `.npy`, `.npz`, HDF5 and MATLAB files."""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

import numpy as np

from urbanchunks.engine.data.array_types import get_array_type
from urbanchunks.engine.storage.cf_decoding import CfDecoder
from urbanchunks.engine.storage.features import Features
from urbanchunks.engine.storage.npy_matrix import NpyMatrix, read_npy_header
from urbanchunks.engine.storage.row_reader import RowReader, get_working_dtype, validate_matrix
from urbanchunks.errors import UserError
from urbanchunks.io.hdf5 import check_virtual_sources, import_hdf5_module, list_hdf5_objects
from urbanchunks.io.input_file import InputFile
from urbanchunks.tables.table import (
    ReadRequest,
    Table,
    TableBlock,
    TableColumn,
    TableReadOptions,
    get_block_row_count,
    select_sheet,
)

Shape = tuple[int, ...]
StreamOpener = Callable[[], AbstractContextManager[IO[bytes]]]
_MATLAB_HDF5_SIGNATURE = b"MATLAB 7.3"
# Copies of a matrix that can only be loaded whole: compressed, decompressed and transposed.
_FULL_LOAD_COPY_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class MatrixTable(Table):
    """A matrix that is read from top to bottom."""

    column_count: int
    iter_rows: Callable[[int], Iterator[np.ndarray]]  # yields that many rows at a time

    def replace_data(self, data: object) -> Table:
        """Return this table with the rows of the array `data`."""
        return replace(self, iter_rows=partial(iter_dense_blocks, data), dask_partitions=())

    def iter_blocks(self, request: ReadRequest) -> Iterator[TableBlock]:
        """Yield the rows."""
        import pyarrow as pa

        positions = [column.index for column in request.numeric_columns]
        for rows in self.iter_rows(get_block_row_count(self.column_count)):
            rows = rows.reshape(len(rows), -1).astype(get_working_dtype(rows.dtype), copy=False)
            keys = (pa.array(rows[:, column.index], pa.float64()) for column in request.key_columns)
            yield TableBlock(rows[:, positions], tuple(keys))


def build_matrix_table(
    file: InputFile,
    shape: Shape,
    dtype: np.dtype,
    iter_rows: Callable[[int], Iterator[np.ndarray]],
    *,
    resident_bytes: int = 0,
    reader: RowReader | None = None,
) -> MatrixTable:
    """Describe a matrix of this shape and dtype."""
    import pyarrow as pa

    width = validate_matrix(str(file), shape, dtype)[1]
    names, kind = Features.from_column_count(width).names, pa.float64()
    return MatrixTable(
        file=file,
        columns=tuple(
            TableColumn(n, "number", j, kind, dtype=dtype.str) for j, n in enumerate(names)
        ),
        has_header=False,
        is_matrix=True,
        resident_bytes=resident_bytes,
        reader=reader,
        iter_rows=iter_rows,
        column_count=width,
    )


def wrap_row_reader(file: InputFile, reader: RowReader, resident_bytes: int = 0) -> MatrixTable:
    """Describe a matrix whose rows any task can read."""
    rows = partial(_iter_reader_rows, reader)
    return build_matrix_table(
        file, reader.shape, reader.dtype, rows, resident_bytes=resident_bytes, reader=reader
    )


def _iter_reader_rows(reader: RowReader, rows_per_block: int) -> Iterator[np.ndarray]:
    rows_per_block = -(-rows_per_block // reader.native_chunk_rows) * reader.native_chunk_rows
    for start in range(0, reader.shape[0], rows_per_block):
        yield reader.read(start, min(start + rows_per_block, reader.shape[0]))


def iter_dense_blocks(matrix: Any, rows_per_block: int) -> Iterator[np.ndarray]:
    """Yield the rows of an array or a scipy sparse matrix, in dense blocks."""
    is_sparse = get_array_type(matrix) == "sparse"
    matrix = matrix.tocsr() if is_sparse else matrix
    for start in range(0, matrix.shape[0], rows_per_block):
        rows = matrix[start : start + rows_per_block]
        if np.ma.isMaskedArray(rows):
            rows = np.ma.filled(rows.astype(get_working_dtype(rows.dtype)), np.nan)
        yield rows.toarray() if is_sparse else np.asarray(rows)


def _select_matrix(
    file: InputFile, shapes: dict[str, Shape], read_options: TableReadOptions
) -> str:
    """Return the name of the requested matrix, or of the only one that is not a vector."""
    matrices = [name for name, shape in shapes.items() if len(shape) == 2 and min(shape) > 1]
    arrays = [name for name, shape in shapes.items() if math.prod(shape) > 1]
    names = shapes if read_options.sheet is not None else matrices or arrays
    requested_name = read_options.sheet and read_options.sheet.lstrip("/")
    return select_sheet(file, {name: name for name in names}, requested_name, "matrix")


@contextmanager
def _open_stream(file: InputFile, format_name: str) -> Iterator[IO[bytes]]:
    with file.open() as stream:
        try:
            yield stream
        except UserError:
            raise
        except (OSError, ValueError, TypeError, IndexError, zipfile.BadZipFile) as error:
            raise UserError(f"Cannot read {file} as {format_name}: {error}") from error


def open_npy(file: InputFile, read_options: TableReadOptions) -> Table:
    """Open a `.npy` file."""
    if file.is_packed:
        return _open_npy_stream(file, partial(_open_stream, file, "a .npy file"))
    return wrap_row_reader(file, NpyMatrix.open(file.location))


def open_npz(file: InputFile, read_options: TableReadOptions) -> Table:
    """Open an array in a `.npz` file, or the sparse matrix that scipy saved as one."""
    with _open_stream(file, "a .npz file") as stream, zipfile.ZipFile(stream) as archive:
        headers = {
            n.removesuffix(".npy"): read_npy_header(archive.open(n)) for n in archive.namelist()
        }
        if {"format", "shape", "data"} <= headers.keys():
            size = _FULL_LOAD_COPY_COUNT * sum(entry.file_size for entry in archive.infolist())
            shape = tuple(np.load(archive.open("shape.npy")).tolist())
            rows = partial(_iter_sparse_rows, file)
            return build_matrix_table(file, shape, headers["data"][2], rows, resident_bytes=size)
    shapes = {name: shape for name, (shape, _, dtype) in headers.items() if dtype.kind in "biuf"}
    name = _select_matrix(file, shapes, read_options)
    return _open_npy_stream(file, partial(_open_npz_member, file, name))


@contextmanager
def _open_npz_member(file: InputFile, name: str) -> Iterator[IO[bytes]]:
    with _open_stream(file, "a .npz file") as stream, zipfile.ZipFile(stream) as archive:
        yield archive.open(f"{name}.npy")


def _open_npy_stream(file: InputFile, open_stream: StreamOpener) -> Table:
    with open_stream() as stream:
        shape, is_fortran_order, dtype = read_npy_header(stream)
    resident_bytes = is_fortran_order * math.prod(shape) * dtype.itemsize
    rows = partial(_iter_npy_rows, open_stream)
    return build_matrix_table(file, shape, dtype, rows, resident_bytes=resident_bytes)


def _iter_sparse_rows(file: InputFile, rows_per_block: int) -> Iterator[np.ndarray]:
    import scipy.sparse

    with _open_stream(file, "a sparse matrix") as stream:
        yield from iter_dense_blocks(scipy.sparse.load_npz(stream), rows_per_block)


def _iter_npy_rows(open_stream: StreamOpener, rows_per_block: int) -> Iterator[np.ndarray]:
    with open_stream() as stream:
        (rows, *rest), is_fortran_order, dtype = read_npy_header(stream)
        if is_fortran_order:
            matrix = np.frombuffer(stream.read(), dtype).reshape((rows, *rest), order="F")
            yield from iter_dense_blocks(matrix, rows_per_block)
            return
        for count in (
            min(rows_per_block, rows - start) for start in range(0, rows, rows_per_block)
        ):
            data = stream.read(count * math.prod(rest) * dtype.itemsize)
            yield np.frombuffer(data, dtype).reshape(count, *rest)


@contextmanager
def _open_hdf5_file(file: InputFile) -> Iterator[Any]:
    """Open `file` with h5py: by path if possible, since only then can it follow links to files."""
    with (
        _open_stream(file, "HDF5") as stream,
        import_hdf5_module("h5py", file).File(file.local_path or stream) as root,
    ):
        yield root


def open_hdf5(file: InputFile, read_options: TableReadOptions, *, is_matlab: bool = False) -> Table:
    """Open a dataset in an HDF5 file. MATLAB stores its matrices transposed."""
    with _open_hdf5_file(file) as root:
        names = list_hdf5_objects(root, file)
        if any("pandas_type" in root[name].attrs for name in names):
            raise UserError(f"{file} holds a pandas table. Save it with to_parquet instead.")
        numeric = [n for n in names if getattr(root[n], "dtype", np.dtype("O")).kind in "biuf"]
        name = _select_matrix(
            file, {name: root[name].shape or () for name in numeric}, read_options
        )
        dataset = root[name]
        check_virtual_sources(dataset, file)
        shape, chunks = (
            s[::-1] if is_matlab else s for s in (dataset.shape, dataset.chunks or (1,))
        )
        dtype = CfDecoder.from_attributes(
            dataset.attrs, stored_dtype=dataset.dtype
        ).get_decoded_dtype(dataset.dtype)
    resident_bytes = 2 * chunks[0] * math.prod(shape[1:]) * dtype.itemsize
    rows = partial(_iter_hdf5_rows, file, name, is_matlab, chunks[0])
    return build_matrix_table(file, shape, dtype, rows, resident_bytes=resident_bytes)


def _iter_hdf5_rows(
    file: InputFile, name: str, is_transposed: bool, native_chunk_rows: int, rows_per_block: int
) -> Iterator[np.ndarray]:
    with _open_hdf5_file(file) as root:
        dataset, stride = root[name], -(-rows_per_block // native_chunk_rows) * native_chunk_rows
        decoder = CfDecoder.from_attributes(dataset.attrs, stored_dtype=dataset.dtype)
        for start in range(0, dataset.shape[-1 if is_transposed else 0], stride):
            rows = (
                dataset[..., start : start + stride].T
                if is_transposed
                else dataset[start : start + stride]
            )
            yield from map(decoder.decode, iter_dense_blocks(rows, rows_per_block))


def open_mat(file: InputFile, read_options: TableReadOptions) -> Table:
    """Open a variable in a MATLAB file. Before version 7.3, it can only be loaded whole."""
    import scipy.io

    with _open_stream(file, "a MATLAB file") as stream:
        if stream.read(len(_MATLAB_HDF5_SIGNATURE)) == _MATLAB_HDF5_SIGNATURE:
            return open_hdf5(file, read_options, is_matlab=True)
        try:
            variables = {name: (shape, kind) for name, shape, kind in scipy.io.whosmat(stream)}
        except scipy.io.matlab.MatReadError as error:
            raise ValueError(error) from error
    others = ("char", "cell", "struct", "object", "function", "opaque", "unknown")
    shapes = {name: shape for name, (shape, kind) in variables.items() if kind not in others}
    name = _select_matrix(file, shapes, read_options)
    shape, kind = variables[name]
    dtype = np.dtype("f8" if kind in ("sparse", "logical") else kind)
    size = 8 * file.size_bytes if kind == "sparse" else math.prod(shape) * dtype.itemsize
    rows = partial(_iter_mat_rows, file, name)
    return build_matrix_table(file, shape, dtype, rows, resident_bytes=_FULL_LOAD_COPY_COUNT * size)


def _iter_mat_rows(file: InputFile, name: str, rows_per_block: int) -> Iterator[np.ndarray]:
    import scipy.io

    with _open_stream(file, "a MATLAB file") as stream:
        matrix = scipy.io.loadmat(stream, variable_names=[name])[name]
    # Its header does not say if it is complex.
    validate_matrix(str(file), matrix.shape, matrix.dtype)
    yield from iter_dense_blocks(matrix, rows_per_block)
