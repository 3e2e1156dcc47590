"""HDF5 datasets whose values are in other files."""

from pathlib import Path

import numpy as np
import pytest
from factories import ingest_dataset, require_h5py
from numpy.testing import assert_array_equal

from urbanchunks import UserError

ROWS = np.random.default_rng(0).normal(size=(20, 3))


@pytest.mark.parametrize("link", ["virtual", "external"])
def test_linked_dataset_reads_its_source(link):
    require_h5py()
    import h5py

    Path("data").mkdir()
    with h5py.File("data/source.h5", "w") as source:
        source["rows"] = ROWS
    with h5py.File("data/a.h5", "w") as root:
        if link == "external":
            root["rows"] = h5py.ExternalLink("source.h5", "rows")
        else:
            layout = h5py.VirtualLayout(ROWS.shape, ROWS.dtype)
            layout[:] = h5py.VirtualSource("source.h5", "rows", ROWS.shape)
            root.create_virtual_dataset("rows", layout)
    assert_array_equal(ingest_dataset("data/a.h5", None).features, ROWS)
    Path("data/source.h5").unlink()
    with pytest.raises(UserError, match="rows in source.h5"):
        ingest_dataset("data/a.h5", None)
