"""A compression suffix never changes how a file is read."""

import bz2
import gzip
import lzma
from compression import zstd
from pathlib import Path

import numpy as np
import pandas as pd
import pyproj
import pytest
import xarray
from factories import (
    NORTH,
    WEST,
    format_ascii_grid,
    ingest_dataset,
    make_heights,
    write_file,
    write_las,
    write_tif,
)
from numpy.testing import assert_array_equal

from urbanchunks import UserError

CODECS = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}
Z = make_heights()
X, Y = np.meshgrid(WEST + 0.5 + np.arange(10), NORTH - 0.5 - np.arange(12))
TABLE = pd.DataFrame(Z, columns=list("abcdefghij"))
WRITERS = {
    "asc": lambda path: write_file(path, format_ascii_grid(Z)),
    "xyz": lambda path: np.savetxt(path, np.column_stack([X.flat, Y.flat, Z.flat]), "%.2f"),
    "tif": lambda path: write_tif(path, Z, crs=None),
    "las": lambda path: write_las(path, X.ravel(), Y.ravel(), Z.ravel()),
    "laz": lambda path: write_las(path, X.ravel(), Y.ravel(), Z.ravel()),
    "nc": lambda path: (
        xarray.DataArray(Z, {"y": Y[:, 0], "x": X[0]}, name="z")
        .rio.write_crs(28992)
        .to_netcdf(path, engine="scipy")
    ),
    "csv": lambda path: TABLE.to_csv(path, index=False),
    "parquet": TABLE.to_parquet,
    "npy": lambda path: np.save(path, np.asfortranarray(Z)),
}


@pytest.mark.parametrize(
    ("extension", "suffix"),
    [(extension, ".gz") for extension in WRITERS]
    + [("tif", ".bz2"), ("xyz", ".xz"), ("csv", ".zst")],
)
def test_compressed_file_reads_as_original(extension, suffix):
    import rioxarray  # noqa: F401

    Path("data").mkdir()
    WRITERS[extension](f"data/a.{extension}")
    write_file("data/a.prj", pyproj.CRS(28992).to_wkt())
    features = None if extension in ("csv", "parquet", "npy") else "elevation"
    expected = ingest_dataset("data", features)
    for path in list(Path("data").iterdir()):
        Path(f"{path}{suffix}").write_bytes(CODECS[suffix].compress(path.read_bytes()))
        path.unlink()
    actual = ingest_dataset("data", features)
    xarray.testing.assert_equal(actual, expected)
    assert actual.rio.crs == expected.rio.crs


def test_suffix_of_internally_compressed_file_is_ignored():
    TABLE.to_parquet("a.parquet.gz", compression="gzip")
    assert_array_equal(ingest_dataset("a.parquet.gz", None).features, Z)


@pytest.mark.parametrize("suffix", CODECS)
@pytest.mark.parametrize("extension", ["asc", "tif"])
def test_truncated_compressed_file_is_rejected(extension, suffix):
    path = WRITERS[extension](f"a.{extension}")
    write_file(f"b.{extension}{suffix}", CODECS[suffix].compress(path.read_bytes())[:-40])
    with pytest.raises(UserError, match=f"b.{extension}{suffix}"):
        ingest_dataset(f"b.{extension}{suffix}")
