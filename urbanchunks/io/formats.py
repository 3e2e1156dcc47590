"""The input formats and their suffixes."""

KINDS_BY_SUFFIX = {
    suffix: kind
    for kind, suffixes in {
        "asc": ".asc",
        "gdal": ".tif .tiff .vrt .nc .nc4 .img .jp2 .dem .bil .bsq .flt .hgt .grd .dt1 .dt2 .sdat",
        "las": ".las .laz .copc",
        "xyz": ".xyz",
        "npy": ".npy",
        "npz": ".npz",
        "hdf5": ".h5 .hdf5",
        "mat": ".mat",
        "csv": ".csv .tsv",
        "xlsx": ".xlsx .xlsm",
        "parquet": ".parquet .pq .parq",
        "feather": ".feather .arrow",
        "vector": ".gpkg .shp .geojson .fgb",
        "zip": ".zip",
    }.items()
    for suffix in suffixes.split()
}
SIDECAR_SUFFIXES = {".prj", ".tfw", ".tifw", ".wld", ".xml", ".aux", ".ovr", ".msk", ".hdr", ".lax"}
SIDECAR_SUFFIXES |= {".qml", ".md", ".pdf", ".html", ".db", ".ini", ".lock"}
SIDECAR_SUFFIXES |= {
    ".dbf",
    ".shx",
    ".cpg",
    ".sbn",
    ".sbx",
    ".qix",
    ".qmd",
    ".gpkg-wal",
    ".gpkg-shm",
}
# Any file may have one of these suffixes after its own.
SIGNATURES_BY_COMPRESSION_SUFFIX = {
    ".gz": b"\x1f\x8b",
    ".bz2": b"BZh",
    ".xz": b"\xfd7zXZ",
    ".zst": b"\x28\xb5\x2f\xfd",
}
NETCDF_SUFFIXES = (".nc", ".nc4")
SURFACE_KINDS = {"asc", "gdal", "las", "netcdf", "xyz"}
# In a directory with these kinds, a workbook or a vector file is probably metadata.
DATA_KINDS = {"csv", "parquet", "delta", "npy", "zarr"}
