"""Compiled loops over grids, polygons and points."""
