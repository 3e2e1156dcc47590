"""Inference of a text table's header, number format, column types and total rows."""
