"""Reduces one block of rows to sums and counts, so that the database receives fewer rows."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa


def aggregate_block(keys: Sequence[pa.Array], values: np.ndarray) -> list[pa.Array]:
    """Return the keys, the row counts, and the sums and counts of each column of `values`.

    `keys` are dictionary-encoded, or int32 or dates. Equal keys may remain in several rows.
    """
    codes = _combine_codes(keys)
    row_counts = np.bincount(codes)
    groups = np.flatnonzero(row_counts)
    representatives = np.empty(len(row_counts), np.intp)
    representatives[codes] = np.arange(len(codes))
    arrays = [*(key.take(representatives[groups]) for key in keys), pa.array(row_counts[groups])]
    for column in values.T:
        is_missing = np.isnan(column)
        counts = (row_counts - np.bincount(codes[is_missing], minlength=len(row_counts)))[groups]
        sums = np.bincount(codes, np.where(is_missing, 0, column) if is_missing.any() else column)
        arrays += [pa.array(sums[groups], mask=counts == 0), pa.array(counts)]
    return arrays


def _combine_codes(keys: Sequence[pa.Array]) -> np.ndarray:
    """Return a code for each row's keys, or each row's index if there could be as many codes."""
    codes = list(map(_compute_codes, keys))
    sizes = [int(each.max()) + 1 for each in codes]
    if math.prod(sizes) > len(keys[0]):
        return np.arange(len(keys[0]))
    combined = codes[0].astype(np.intp)
    for each, size in zip(codes[1:], sizes[1:], strict=True):
        combined *= size
        combined += each
    return combined


def _compute_codes(key: pa.Array) -> np.ndarray:
    """Return integers from 0, which are equal only for equal values."""
    integers = key.indices if pa.types.is_dictionary(key.type) else key.view(pa.int32())
    if integers.null_count:
        integers = integers.dictionary_encode(null_encoding="encode").indices
    codes = np.asarray(integers)
    return np.asarray(codes - codes.min())
