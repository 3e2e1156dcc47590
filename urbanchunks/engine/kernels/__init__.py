"""Compiled loops over plain arrays. They release the GIL and use no files and no dask."""
