"""Maps each table format to the function that opens it."""

from collections.abc import Callable

from urbanchunks.io.input_file import InputFile
from urbanchunks.tables.readers import (
    csv,
    delta,
    excel,
    feather,
    in_memory,
    matrix,
    parquet,
    store,
    vector,
)
from urbanchunks.tables.readers.arrow import TypedTable
from urbanchunks.tables.readers.text_table import TextTable
from urbanchunks.tables.table import Table, TableReadOptions

TABLE_OPENERS: dict[str, Callable[[InputFile, TableReadOptions], Table]] = {
    "csv": csv.open_csv,
    "xlsx": excel.open_workbook,
    "parquet": parquet.open_parquet,
    "delta": delta.open_delta,
    "feather": feather.open_feather,
    "vector": vector.open_vector_table,
    "npy": matrix.open_npy,
    "npz": matrix.open_npz,
    "hdf5": matrix.open_hdf5,
    "mat": matrix.open_mat,
    "zarr": store.open_zarr,
    "memory": in_memory.open_in_memory_table,
}


def has_cells(table: Table) -> bool:
    """Return whether any column of `table` can be read as keys, unlike a matrix or a store."""
    return isinstance(table, TextTable | TypedTable)
