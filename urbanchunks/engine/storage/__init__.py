"""Stored formats: chunked arrays, schemas, checksums and output transactions."""
