"""Durations as text: `0:12:30`, or with days, as pandas and Python write them."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_PATTERN = (
    r"^\s*(?:(?P<days>-?\d+) days?,? \+?)?"
    r"(?P<hours>\d+):(?P<minutes>\d\d):(?P<seconds>\d\d(?:\.\d+)?)\s*$"
)
_SECONDS_PER_FIELD = (86_400, 3600, 60, 1)


def are_durations(cells: Iterable[str]) -> bool:
    """Return whether all `cells` are durations."""
    return all(re.match(_PATTERN, cell) for cell in cells)


def parse_durations(cells: pa.Array) -> np.ndarray:
    """Return each cell in seconds, or NaN if it is not a duration."""
    fields = pc.extract_regex(cells, _PATTERN).flatten()
    counts = [np.asarray(pc.utf8_lpad(field, 1, "0").cast(pa.float64())) for field in fields]
    return np.asarray(np.dot(_SECONDS_PER_FIELD, counts))
