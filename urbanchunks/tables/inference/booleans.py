"""Booleans as text, as spreadsheets, databases and surveys write them."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

_WORD_PAIRS = (  # false, then true
    *(("false", "true"), ("f", "t"), ("no", "yes"), ("n", "y")),
    *(("falsch", "wahr"), ("faux", "vrai"), ("falso", "verdadero"), ("nein", "ja"), ("non", "oui")),
)


def are_booleans(cells: Iterable[str]) -> bool:
    """Return whether all `cells` are words of one pair, such as `Yes` and `No`."""
    words = set(map(str.lower, cells))
    return any(words.issubset(pair) for pair in _WORD_PAIRS)


def replace_booleans(cells: pa.Array) -> pa.Array:
    """Return `cells` with `0` or `1` for each boolean."""
    words = [word for pair in _WORD_PAIRS for word in pair]
    indices = pc.index_in(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), pa.array(words))
    return pc.coalesce(pa.array(["0", "1"] * len(_WORD_PAIRS)).take(indices), cells)
