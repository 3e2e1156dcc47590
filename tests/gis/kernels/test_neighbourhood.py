"""The sorting network behind `neighbourhood:N`."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from urbanchunks.gis.features.neighbourhood import NeighbourhoodFamily

lengths, steps = st.integers(1, 40), st.integers(1, 5)


@given(
    st.sampled_from([1, 2, 7, 8, 9, 31, 64, 100, 129, 1000, 1025]), lengths, lengths, steps, steps
)
def test_features_equal_numpy_sort(count, row_count, column_count, row_step, column_step):
    family = NeighbourhoodFamily((1.0, 2.0), count)
    row_halo, column_halo = family.halo_cells
    shape = row_count + 2 * row_halo, column_count + 2 * column_halo
    heights = np.random.default_rng(count).integers(-32 * 128, 479 * 128, shape).astype("f4") / 128
    layers = {"elevation": heights, "ground": np.zeros_like(heights)}
    actual = family.packing.unpack(family.compute_features(layers, (row_step, column_step)))
    rows, columns = np.mgrid[:row_count:row_step, :column_count:column_step]
    offsets = family.offsets[:, :, None, None]
    neighbours = heights[rows + row_halo + offsets[:, 0], columns + column_halo + offsets[:, 1]]
    assert_array_equal(actual, np.sort(neighbours, axis=0))
