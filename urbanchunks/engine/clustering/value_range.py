"""Errors for values whose squared distances overflow or underflow the working precision."""

import numpy as np

from urbanchunks.errors import UserError
from urbanchunks.messages import Message

# Estimators raise these errors too and have no ingest options, so only commands name the flags.
_NODATA_HINT = Message(keyword_text="", flag_text=" (ingest --nodata)")
_SCALE_HINT = Message(keyword_text="", flag_text=" (ingest --scale standard)")


def make_overflow_error(
    cause: str = "Some values are too large: squared distances overflow",
) -> UserError:
    """Return the error for squared distances that overflow."""
    return UserError(t"{cause}. Rescale the samples, or set nodata values to NaN{_NODATA_HINT}.")


def check_value_range(values: np.ndarray, factors: np.ndarray, dtype: np.dtype) -> None:
    """Raise `UserError` if squared distances between rows of `values` overflow or underflow."""
    limits = np.finfo(dtype)
    with np.errstate(over="ignore"):
        extent = float(((values.max(axis=0).astype(float) - values.min(axis=0)) * factors).max())
    if extent > np.sqrt(limits.max):
        raise make_overflow_error(
            f"The samples' range, {extent:.2g}, is too large: squared distances overflow {dtype}"
        )
    # Below this, the squares of differences a thousandth of the extent lose precision.
    if 0 < extent < np.sqrt(limits.tiny / limits.eps):
        raise UserError(
            t"The samples differ by {extent:.2g}, too little: squared distances underflow {dtype}. "
            t"Rescale the samples{_SCALE_HINT}."
        )
