"""Readers of rasters, point clouds and vector layers."""
