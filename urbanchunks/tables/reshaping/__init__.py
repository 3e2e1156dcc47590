"""Joins, one-hot encoding and aggregation: steps that turn input tables into other tables."""
