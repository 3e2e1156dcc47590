"""`cover`: its warnings about coarse surfaces, and its results on released stores."""

from pathlib import Path

import numpy as np
import pytest
from factories import make_transform, read_labels, write_tif
from numpy.testing import assert_array_equal

import urbanchunks
from urbanchunks.gis.synthetic_town import generate_town

TESTS_DIRECTORY = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell_m", "rounding_m", "expected_warnings"),
    [(1, 0.01, []), (1, 0.5, ["heights rounded to 0.5 m"]), (3, 0.01, ["3 m cells"])],
)
def test_cover_warns_of_coarse_cells_and_rounded_heights(
    town, cell_m, rounding_m, expected_warnings
):
    write_tif(
        "a.tif",
        np.round(town[0][:150, :150] / rounding_m) * rounding_m,
        make_transform(cell_m=cell_m),
    )
    notes = urbanchunks.cover(urbanchunks.ingest("a.tif")).notes
    assert [
        note.removeprefix("With ").partition(" and no return")[0] for note in notes
    ] == expected_warnings


def test_cover_recovers_true_classes_from_format_1_store():
    # The fixture is this town, with heights rounded to 0.01 m.
    surface, _, true_cover = generate_town(24, cell_m=2.0)
    expected = np.array([0, 2, 3])[true_cover]  # the labels of ground, building and tree
    expected[np.isnan(surface)] = -1
    result = urbanchunks.cover(TESTS_DIRECTORY / "format-1" / "synthetic.zarr")
    assert_array_equal(read_labels(result.location), expected)
    assert [cluster["name"] for cluster in result.clusters] == ["ground", "low", "building", "tree"]
    expected_sizes = np.bincount(expected[expected >= 0]).tolist()
    assert [cluster["size"] for cluster in result.clusters] == expected_sizes


def test_cover_reproduces_released_labels_from_format_2_store():
    result = urbanchunks.cover(TESTS_DIRECTORY / "format-2" / "synthetic.zarr")
    expected = read_labels(TESTS_DIRECTORY / "format-2" / "cover")
    assert_array_equal(read_labels(result.location), expected)
