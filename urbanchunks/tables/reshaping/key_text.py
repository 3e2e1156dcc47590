"""The canonical text of join keys, group keys and categories, which is equal in every format."""

import math
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

KEY_TEXT_TYPE = pa.dictionary(pa.int32(), pa.string())
_BOOLEANS = ("true", "false")


def encode_keys(cells: pa.Array, missing_tokens: Iterable[str] = ()) -> pa.DictionaryArray:
    """Return `cells` as `KEY_TEXT_TYPE`, whose dictionary may have nulls and duplicates.

    Outer spaces are removed, `7.0` becomes `7`, and `TRUE` becomes `true`. Empty cells, NaN and
    the lower-case `missing_tokens` become null.
    """
    encoded = cells.dictionary_encode()
    if len(encoded.dictionary) > len(cells):  # as for a batch of a large Parquet row group
        encoded = pa.DictionaryArray.from_arrays(np.arange(len(cells)), cells.dictionary_decode())
    texts = pc.utf8_trim_whitespace(encoded.dictionary.cast(pa.string()))
    if pc.any(pc.ends_with(texts, ".0")).as_py():
        texts = pc.replace_substring_regex(texts, r"^(-?\d+)\.0$", r"\1")
    lower = pc.utf8_lower(texts)
    texts = pc.if_else(pc.is_in(lower, pa.array(_BOOLEANS)), lower, texts)
    is_nan = encoded.dictionary.is_null(nan_is_null=True)
    is_missing = pc.or_kleene(is_nan, pc.is_in(lower, pa.array(["", *missing_tokens])))
    return pa.DictionaryArray.from_arrays(
        encoded.indices.cast(pa.int32()), pc.if_else(is_missing, None, texts), safe=False
    )


def sort_keys(texts: Iterable[str]) -> tuple[str, ...]:
    """Return the numbers in `texts` by value, and then the other texts."""
    return tuple(sorted(texts, key=lambda text: (_parse_sort_value(text), text)))


def _parse_sort_value(text: str) -> float:
    try:
        return min(math.inf, float(text))  # which is infinity for NaN
    except ValueError:
        return math.inf
