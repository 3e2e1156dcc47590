"""`python -m urbanchunks`."""

from urbanchunks.cli.main import program

raise SystemExit(program())
