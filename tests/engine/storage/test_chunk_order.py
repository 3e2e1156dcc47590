"""The order of a map's chunks in a pass."""

from itertools import product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from urbanchunks.engine.storage.chunk_order import order_chunk_ids
from urbanchunks.engine.storage.chunked_array import ChunkedArray


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 19)), unique=True))
def test_order_has_each_chunk_once_for_any_input_order(indices):
    array = ChunkedArray("unused", (100, 200), (10, 10))
    chunk_ids = order_chunk_ids(array, indices)
    assert sorted(map(array.get_chunk_index, chunk_ids)) == sorted(indices)
    assert order_chunk_ids(array, reversed(indices)) == chunk_ids


def test_consecutive_chunks_have_few_neighbours():
    array = ChunkedArray("unused", (100, 100), (1, 1))
    chunk_ids = order_chunk_ids(array, product(range(100), repeat=2))
    steps = list(product((-1, 0, 1), repeat=2))
    read_count = sum(
        len({(i // 100 + down, i % 100 + right) for i in block for down, right in steps})
        for block in np.split(np.array(chunk_ids), 100)
    )
    assert read_count < 1.7 * len(chunk_ids)  # strips of rows would read 3 times as many
